"""Quantized graphs whose weights take few values, with what plain integer arithmetic says they give."""

import functools
from typing import NamedTuple

import numpy as np

from edgekit.graph import QParams
from support.integer_graphs import IntegerGraph


class Levels(NamedTuple):
    """A kind of weights: 2^bits random entries, up to ±largest."""

    bits: int
    largest: int = 32
    has_zero: bool = True
    density: float = 1
    """Of the 1×4 blocks."""


class FewBitGraph(IntegerGraph):
    def weights(self, shape, kind):
        if not isinstance(kind, Levels):
            return super().weights(shape, kind)
        entries = self.random.permutation(np.r_[-kind.largest : 0, 1 : kind.largest + 1])[: 2**kind.bits]
        entries[0] *= not kind.has_zero
        weights = self.random.choice(entries, shape)
        if kind.density < 1:
            weights *= (self.random.random((shape[0], shape[1] // 4, 1, 1)) < kind.density).repeat(4, 1)
        return weights

    def float_conv(self, x, outputs, kind):
        """Its products and sums are small integers, so they are exact as floats."""
        weights = self.weights((outputs, len(self.values[x]), 1, 1), kind)
        weight = self.graph.constant(weights, QParams.symmetric(np.ones((outputs, 1, 1, 1)), 127))
        attrs = {"stride": (1, 1), "pads": (0,) * 4, "dilation": (1, 1), "groups": 1}
        name = self.graph.add("conv", self.graph.add("convert", x), weight, np.zeros(outputs), **attrs)
        self.values[name] = np.einsum("oc,chw->ohw", weights[:, :, 0, 0], self.values[x])
        return name


@functools.cache
def every_few_bit_kernel(widths=(3, 6)):
    """The widths in a workspace and in registers, and each kind of layer. Tiny maps are quick to compile."""
    g = FewBitGraph(0)
    x, pixel = g.input(228, 3, 1), g.input(236, 1, 1)
    results = {f"{bits} bits": g.conv(x, 9, (2, 1), Levels(bits)) for bits in widths}
    results |= {f"{bits} bits, one pixel": g.conv(pixel, 18, kind=Levels(bits)) for bits in widths}
    results |= {
        "binary, several panels": g.conv(x, 131, (2, 1), Levels(1, has_zero=False)),
        "no zero for unused inputs": g.conv(g.input(45, 4, 4), 11, (3, 3), Levels(2, has_zero=False)),
        "three pixels, entries that overflow an int16": g.conv(x, 18, kind=Levels(4, largest=127)),
        "groups": g.conv(x, 39, (2, 1), Levels(3), groups=3),
        "sparse binary": g.conv(x, 21, kind=Levels(1, has_zero=False, density=0.1)),
        "sparse": g.conv(x, 37, kind=Levels(5, largest=80, density=0.3)),
        "float": g.float_conv(x, 18, Levels(3)),
    }
    return g.finish(results)
