"""What NEON is on both ARM architectures: the dot product of cores that have no instruction for it, and widening.

A multiply takes eight bytes of each operand, and keeps each product in an int16 of its own. So a partial sum is two
vectors, for the lower and the upper two lanes. Pairwise additions then sum each lane's four int16 to an int32.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from edgekit.exporters.native.isa.int16_accumulator import Int16DotProduct
from edgekit.exporters.native.isa.multiply_accumulate import PartialSum
from edgekit.exporters.native.isa.vector_unit import MAGIC_BIAS

if TYPE_CHECKING:
    from edgekit.exporters.native.builder import FunctionBuilder, Value

HALF_BYTES = 8


def split_halves(code: FunctionBuilder, vector: Value) -> list[Value]:
    return [code.shuffle(vector, half) for half in np.split(np.arange(2 * HALF_BYTES), 2)]


def widen(code: FunctionBuilder, quantized: Value) -> list[Value]:
    """ZIP puts each byte into the low bits of the magic bias. Shifts and conversions would each have but one pipe."""
    floats = code.vector("float32", 4)
    bias = code.filled(floats, MAGIC_BIAS)
    bias_high_half = code.filled(code.vector("int16", 8), int(np.float32(MAGIC_BIAS).view(np.int32)) >> 16)

    def zips(low: Value, high: Value) -> list[Value]:
        count = low.type.count
        interleaved = np.arange(2 * count).reshape(2, count).T.ravel()
        return [code.optimization_barrier(code.shuffle(low, half, high)) for half in np.split(interleaved, 2)]

    int16s = zips(quantized, code.optimization_barrier(code.zeros(quantized.type)))
    biased = [x for half in int16s for x in zips(code.reinterpret(half, "int16"), bias_high_half)]
    return [code.fsub(code.bitcast(x, floats), bias) for x in biased]


class NeonDotProduct(Int16DotProduct):
    temporary_registers = 2
    has_signed_activations = True
    multiply_long: str
    """The name of the intrinsic. Each architecture's subclass also has the additions, as `finish`."""

    def multiply(
        self, code: FunctionBuilder, accumulator: Value, partial: PartialSum | None, activations: Value, weights: Value
    ) -> PartialSum:
        halves = zip(self.halves(code, activations), self.halves(code, weights), strict=True)
        products = [code.intrinsic(self.multiply_long, code.vector("int16", HALF_BYTES), *pair) for pair in halves]
        return products if partial is None else [code.add(*pair) for pair in zip(partial, products, strict=True)]

    def halves(self, code: FunctionBuilder, operand: Value) -> list[Value]:
        # LLVM would narrow a broadcast to 64 bits, and then could not use SMULL2 and SMLAL2 for the upper halves.
        return split_halves(code, code.optimization_barrier(operand))
