"""Gives some nodes of an all-int8 graph int16 activations, as in TFLite's 16x8 scheme. Their weights stay int8.

A 16-bit tensor is symmetric. It reaches as far from zero as its 8-bit form and has the same equalization scales, so the
weights on both sides stay as they are, and a plain requantization converts between the two.
"""

from collections.abc import Collection
from dataclasses import replace

from edgekit.graph import Graph
from edgekit.graph.passes import graph_pass


@graph_pass
def with_int16_activations(graph: Graph, nodes: Collection[str], int8_ports: Collection[str]) -> Graph:
    """The conversions at the model's ports go straight between float and int16, but for the tensors in `int8_ports`."""
    widened, consumers = replace(graph.copy(), nodes=[]), graph.consumers()
    conversions: dict[str, str] = {}

    def in_width(name: str, int16: bool) -> str:
        tensor = widened[name]
        if tensor.data is not None or tensor.quantization is None or tensor.qparams.is_16_bit == int16:
            return name
        if name not in conversions:
            qparams = graph[name].qparams.in_16_bits() if int16 else graph[name].qparams
            conversions[name] = widened.add("convert", name, quantization=qparams)
        return conversions[name]

    for node in graph.nodes:
        widened.module = node.module
        int16 = node.output in nodes
        if node.op == "convert" and node.inputs[0] not in int8_ports:
            neighbours = [each.output for each in consumers[node.output]] or node.inputs
            int16 = all(name in nodes for name in neighbours)
        inputs = tuple(in_width(x, int16) for x in node.inputs)
        widened.nodes.append(replace(node, inputs=inputs))
        if int16 and graph[node.output].quantization:
            widened.update(node.output, quantization=graph[node.output].qparams.in_16_bits())
    return widened
