"""Gives a model integer inputs and outputs: raw uint8 pixels, or int8 values with a scale and a zero point."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from edgekit.graph import Graph, Node, QParams, compose
from edgekit.graph.ops import Interval
from edgekit.graph.passes import graph_pass
from edgekit.graph.qparams import INT8_MAX, INT16_MAX

_OUTPUT_MARGIN = 1.25
"""Around the observed range of an output that was computed in float. A heuristic: it costs a third of a bit."""
_NORMALIZATION_WEIGHT = 64
"""The quantized weight of the normalizing conv. A power of two makes its scale exact, and every kernel takes 64."""
_PIXELS = QParams.affine(1.0)
_PIXELS_IN_16_BITS = QParams.symmetric(2.0**-7, INT16_MAX)


@graph_pass
def with_pixel_input(graph: Graph, mean: Sequence[float], std: Sequence[float], on_integers: bool) -> Graph:
    """Make the input uint8, and compute (pixel / 255 − mean) / std in the graph, if asked `on_integers`.

    It is not folded into the first conv, since that conv's zero padding must come after it.
    """
    (pixels,) = graph.inputs
    scale, shift = 1 / (255 * np.array(std)), -np.array(mean) / std

    channels_last = graph[pixels].shape[1] != len(mean)
    along_channels = (-1,) if channels_last else (-1, 1, 1)

    def normalize(new: Graph, qparams: QParams | None) -> str:
        if qparams is not None and on_integers:
            nchw = new.add("transpose", pixels, perm=(0, 3, 1, 2), quantization=_PIXELS) if channels_last else pixels
            if qparams.is_16_bit:
                nchw = new.add("convert", nchw, quantization=_PIXELS_IN_16_BITS)
            result = compose.channel_affine(new, nchw, scale, shift, quantization=qparams)
            weight_qparams = QParams.symmetric(scale.reshape(-1, 1, 1, 1) / _NORMALIZATION_WEIGHT, INT8_MAX)
            new.update(new.nodes[-1].inputs[1], quantization=weight_qparams)
            return new.add("transpose", result, perm=(0, 2, 3, 1), quantization=qparams) if channels_last else result
        scaled = new.add("mul", new.add("convert", pixels), scale.reshape(along_channels))
        real = new.add("add", scaled, shift.reshape(along_channels))
        return real if qparams is None else new.add("convert", real, quantization=qparams)

    normalized_by_precision: dict[str, str] = {}

    def read_normalized(new: Graph, node: Node) -> str | None:
        if pixels not in node.inputs:
            return None
        qparams = new[node.output].quantization if node.op == "convert" else None
        precision = "int8" if qparams else "float32"
        if precision not in normalized_by_precision:
            normalized_by_precision[precision] = normalize(new, qparams)
        normalized = normalized_by_precision[precision]
        if qparams:  # the node only quantized the input
            return normalized
        return new.add_variant(node, *(normalized if x == pixels else x for x in node.inputs))

    result = graph.rewritten(read_normalized)
    result.update(pixels, quantization=_PIXELS)
    return result


@graph_pass
def with_quantized_inputs(graph: Graph, observed_ranges: Mapping[str, Interval]) -> Graph:
    """Make these inputs arrive quantized: as the graph would have quantized them, or else by their observed range."""
    qparams = {name: QParams.covering(observed) for name, observed in observed_ranges.items()}
    qparams |= {node.inputs[0]: graph[node.output].qparams for node in _quantizing_nodes(graph, qparams)}
    return with_stated_inputs(graph, qparams)


def _quantizing_nodes(graph: Graph, inputs: Collection[str]) -> list[Node]:
    return [node for node in graph.nodes if node.op == "convert" and node.inputs[0] in inputs]


@graph_pass
def with_stated_inputs(graph: Graph, qparams: Mapping[str, QParams]) -> Graph:
    """Make these inputs arrive quantized by these parameters, which are the graph's own where it quantizes them."""
    dropped = {node.output for node in _quantizing_nodes(graph, qparams)}
    float_consumers = {node.output for node in graph.nodes if any(x in qparams for x in node.inputs)}

    def read_quantized(new: Graph, node: Node) -> str | None:
        if node.output in dropped:
            return node.inputs[0]
        if node.output not in float_consumers:
            return None
        return new.add_variant(node, *(new.add("convert", x) if x in qparams else x for x in node.inputs))

    result = graph.rewritten(read_quantized)
    for name, each in qparams.items():
        result.update(name, quantization=each)
    return result


@graph_pass
def with_quantized_outputs(graph: Graph, observed_ranges: Mapping[str, Interval]) -> Graph:
    """Leave these outputs, given by port, quantized: as they already were, or else by their observed range."""
    qparams = {port: QParams.covering(np.multiply(each, _OUTPUT_MARGIN)) for port, each in observed_ranges.items()}
    return with_stated_outputs(graph, qparams)


@graph_pass
def with_stated_outputs(graph: Graph, qparams: Mapping[str, QParams]) -> Graph:
    """Leave these outputs, given by port, quantized: as they already were, or else by these parameters."""
    graph, producers = replace(graph.copy(), module=""), graph.producers()
    for port, stated in qparams.items():
        last = producers.get(graph.outputs[port])
        if last and last.op == "convert":
            graph.outputs[port] = last.inputs[0]
        else:
            graph.outputs[port] = graph.add("convert", graph.outputs[port], quantization=stated)
    return graph.pruned()
