"""Prepares a graph's weights for the exporters' sparse and packed encodings, or forbids those."""

from collections.abc import Callable
from math import prod

import numpy as np

from edgekit.graph import Graph, Node, QParams, compose, packing
from edgekit.graph.passes import graph_pass
from edgekit.quantize.formats import FormatRules

_MAX_SPARSE_DENSITY = 0.4
"""TFLite stores an index byte beside each nonzero int8 weight. At this density, that saves a fifth of the size."""


@graph_pass
def store_weights_densely(graph: Graph) -> Graph:
    graph = graph.copy()
    for layer in graph.layers():
        graph.update(layer.inputs[1], store_dense=True)
    return graph


@graph_pass
def store_weights_for_strict(graph: Graph, rules: FormatRules, may_pack: bool = True) -> Graph:
    """Forbid every encoding but int4 in convs, where the rules have that.

    A linear layer becomes a conv to get int4, and where only convs may have a scale for each output.
    """

    def has_int4(graph: Graph, layer: Node) -> bool:
        x, weight, _ = (graph[name] for name in layer.inputs)
        if x.quantization is None or x.qparams.is_16_bit or graph[layer.output].quantization is None:
            return False
        return may_pack and bool(packing.fewest_bits(weight.quantized_values, rules.stored_bits(graph, layer)))

    needs_convs = rules.accelerator is not None and not rules.accelerator.takes_per_channel_linear
    graph = store_weights_densely(_linear_to_conv(graph, lambda new, layer: needs_convs or has_int4(new, layer)))
    for layer in graph.layers():
        graph.update(layer.inputs[1], store_int4=has_int4(graph, layer))
    return graph


@graph_pass
def sparse_linear_to_conv(graph: Graph) -> Graph:
    """Turn sparse int8 linear layers into 1×1 convs, since LiteRT loads a sparse int8 weight only for a conv."""

    def is_sparse(graph: Graph, layer: Node) -> bool:
        weight = graph[layer.inputs[1]]
        return not weight.store_dense and int(np.count_nonzero(weight.values)) <= _MAX_SPARSE_DENSITY * weight.size

    return _linear_to_conv(graph, is_sparse)


def _linear_to_conv(graph: Graph, is_chosen: Callable[[Graph, Node], bool]) -> Graph:
    """Turn the chosen linear layers into 1×1 convs, if they read and write integers with one scale."""

    def to_conv(new: Graph, node: Node) -> str | None:
        if node.op != "linear" or not is_chosen(new, node):
            return None
        x, weight, result = new[node.inputs[0]], new[node.inputs[1]], new[node.output]
        if not all(tensor.quantization and tensor.qparams.is_per_tensor for tensor in (x, result)):
            return None
        shape_nchw = (prod(x.shape[:-1]), x.shape[-1], 1, 1)
        x_nchw = new.add("reshape", x.name, shape=shape_nchw, quantization=x.quantization)
        qparams = QParams.symmetric(weight.qparams.scale[..., None, None], weight.qparams.qmax)
        operands = (x_nchw, new.constant(weight.values[..., None, None], qparams), node.inputs[2])
        y = new.add("conv", *operands, groups=1, clip=node.clip, quantization=result.quantization, **compose.POINTWISE)
        return new.add("reshape", y, shape=result.shape, quantization=result.quantization)

    return graph.rewritten(to_conv)
