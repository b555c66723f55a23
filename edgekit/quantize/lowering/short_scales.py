"""Rounds integer layers' scales and biases to the 11 significant bits of float16, so that files can store them so.

Beside few-bit weights they are a tenth of a file. A scale moves by 0.05% at most, and no quantized weight changes.
"""

from dataclasses import replace

import numpy as np

from edgekit.graph import Graph, Kind, Node
from edgekit.graph.packing import rounded_to_float16
from edgekit.graph.passes import graph_pass
from edgekit.graph.qparams import quantize_bias

_MAX_RELATIVE_ERROR = 2.0**-11
"""That of float16, unless a layer's scales lie so far apart that some become subnormal."""
_MAX_BIAS_ERROR = 1 / 8
"""In scales of the layer's output. A heuristic: that is a quarter of the largest error of rounding the output."""


@graph_pass
def shorten_scales_and_biases(graph: Graph) -> Graph:
    def shorten(new: Graph, node: Node) -> str | None:
        if node.kind is not Kind.WEIGHTED or node.synthetic or new[node.inputs[0]].quantization is None:
            return None
        x, weight, bias = (new[name] for name in node.inputs)
        qparams = replace(weight.qparams, scale=rounded_to_float16(weight.qparams.scale))
        if not np.allclose(qparams.scale, weight.qparams.scale, rtol=_MAX_RELATIVE_ERROR, atol=0):
            return None
        unit, result = qparams.scale.ravel() * x.qparams.scale, new[node.output].quantization
        short_bias = rounded_to_float16(quantize_bias(bias.values, unit)) * unit
        is_harmless = result and np.abs(short_bias - bias.values).max() <= _MAX_BIAS_ERROR * result.scale
        short_weight = new.constant(qparams.dequantize(weight.quantized_values), qparams)
        return new.add_variant(node, x.name, short_weight, short_bias if is_harmless else bias.name)

    return graph.rewritten(shorten)
