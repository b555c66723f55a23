"""Converts a model that came quantized, with its own scales, zero points and integer weights. It needs no samples.

`graph.source_quantization` describes the graph that it starts from.
"""

from dataclasses import replace

import numpy as np

from edgekit.errors import InputError
from edgekit.graph import Graph, Node, rewrites
from edgekit.graph.passes import graph_pass
from edgekit.graph.source_quantization import SourceQuantization
from edgekit.manifest import Format
from edgekit.quantize.accelerator_limits import check_accelerator_scales
from edgekit.quantize.formats import rules_for
from edgekit.quantize.lowering import ports
from edgekit.quantize.lowering.channel_padding import pad_depthwise_channels
from edgekit.quantize.lowering.dead_channels import remove_dead_channels
from edgekit.quantize.lowering.decomposition import decompose_integer_ops
from edgekit.quantize.lowering.integer_constants import with_integer_constants
from edgekit.quantize.lowering.qdq_fusion import fuse_conversions
from edgekit.quantize.lowering.sparsity import store_weights_for_strict
from edgekit.recipe import Recipe

_FLOAT_MODULES_NAMED = 5


def converted_graph(graph: Graph, source: SourceQuantization, format: Format, recipe: Recipe) -> Graph:
    """Return the graph as the format's exporter writes it.

    A node for which the format has no integer kernel computes in float, between the file's own roundings.
    """
    rules = rules_for(format, recipe.cpu)
    # What was all integers must stay so in a file for TFLite Micro, however slow its kernels are elsewhere.
    rules = rules.for_strict(recipe.accelerator) if recipe.strict or rules.strict_needs_dense_weights else rules
    graph = remove_dead_channels(with_integer_constants(graph, source))
    graph = fuse_conversions(graph, replace(rules, quantizes_constant_arrays=True))
    float_nodes = _float_nodes(graph)
    if recipe.strict and float_nodes:
        modules = [*dict.fromkeys(f"{node.op} in `{node.module}`" for node in float_nodes)][:_FLOAT_MODULES_NAMED]
        raise InputError(f"--strict cannot be met: in {format}, these stay in float: {', '.join(modules)}")
    if not rules.per_channel_activations:
        graph = decompose_integer_ops(graph, rules, equalized_through=())
    check_accelerator_scales(graph, recipe)
    graph = pad_depthwise_channels(graph, rules.depthwise_channel_multiple)
    if rules.strict_needs_dense_weights and not float_nodes and (recipe.strict or not source.has_packed_products):
        graph = store_weights_for_strict(graph, rules)
    graph = ports.with_stated_inputs(graph, {name: port.qparams for name, port in source.inputs.items()})
    if recipe.nms:  # it replaces the outputs
        return graph
    return ports.with_stated_outputs(graph, {name: port.qparams for name, port in source.outputs.items()})


def _float_nodes(graph: Graph) -> list[Node]:
    def is_float(node: Node) -> bool:
        reads_integers = any(graph[x].quantization for x in graph.activations(node))
        return graph[node.output].dtype == "float32" and not (graph[node.output].quantization or reads_integers)

    return [node for node in graph.nodes if is_float(node)]


@graph_pass
def dequantized_graph(graph: Graph) -> Graph:
    """Return the model in float32. Each rounding leaves its saturation, which is how such files often write a ReLU."""

    def saturate(new: Graph, node: Node) -> str | None:
        if node.op != "convert":
            return None
        qparams = graph[node.output].quantization
        if qparams is None:
            return node.inputs[0]
        low, high = qparams.dequantize(np.array([qparams.qmin, qparams.qmax])).tolist()
        producer = producers.get(original_inputs[node.output])
        if producer and producer.op in ("sigmoid", "softmax", "tanh"):  # only their last level is cut off
            return node.inputs[0]
        return new.add("clip", node.inputs[0], clip=(low, high))

    producers, original_inputs = graph.producers(), {node.output: node.inputs[0] for node in graph.nodes}
    return remove_dead_channels(rewrites.simplify(graph.rewritten(saturate)))
