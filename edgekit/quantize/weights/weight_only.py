"""Weight-only quantization: stores the weights of layers that compute in float as int8 or float16.

The runtime expands them to float32 as it loads the file. Where calibration statistics describe the layer, it gets the
compensated rounding and the analytic bias correction of an int8 layer (see `layers`). Otherwise it is
rounded to nearest.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from edgekit.graph import Graph, Kind, Node, QParams
from edgekit.graph.passes import graph_pass
from edgekit.graph.qparams import INT8_MAX
from edgekit.quantize.calibration.layer_inputs import LayerInputStatistics
from edgekit.quantize.calibration.statistics import Statistics
from edgekit.quantize.weights.int8_rounding import MIN_WEIGHT_SCALE, RowLimits, round_to_int8
from edgekit.quantize.weights.storage import is_low_bit
from edgekit.quantize.weights.tables import round_tables

_MIN_WEIGHTS_TO_SHRINK = 16_384
"""Without a storage option, a smaller float layer keeps its weights exact. A heuristic: it would save under 48 kB."""
_FLOAT_KERNEL_LIMITS = RowLimits(INT8_MAX, min_scale=MIN_WEIGHT_SCALE)


@graph_pass
def shrink_float_weights(
    graph: Graph, statistics: Statistics | None, storage: str | None, keep_exact: Collection[str], calibrated: Graph
) -> Graph:
    """Round the weights of the float layers and tables that are not in `keep_exact`, nor rounded already.

    Without a `storage`, large weights become int8. `calibrated` is the graph on which the statistics were collected.
    """
    if storage != "float16":
        graph = round_tables(graph, keep_exact, four_bits=is_low_bit(storage))
    graph, consumers, calibrated_layers = graph.copy(), graph.consumers(), calibrated.producers()

    def input_statistics(layer: Node) -> LayerInputStatistics | None:
        """There are none for a shared weight, nor for one that absorbed equalization scales and reads other values."""
        weight, original = graph[layer.inputs[1]], calibrated_layers.get(layer.output)
        if statistics is None or original is None or original.op != layer.op or len(consumers[weight.name]) != 1:
            return None
        is_unchanged = np.array_equal(calibrated[original.inputs[1]].values, weight.values)
        return statistics.layer_inputs.get(layer.output) if is_unchanged else None

    for index, node in enumerate(graph.nodes):
        if node.kind is not Kind.WEIGHTED or node.synthetic or node.output in keep_exact:
            continue
        weight = graph[node.inputs[1]]
        if weight.quantization or (storage is None and weight.size < _MIN_WEIGHTS_TO_SHRINK):
            continue
        if storage != "float16":
            graph.nodes[index] = _quantize_weight(graph, node, input_statistics(node))
        elif np.abs(weight.values).max() <= np.finfo(np.float16).max:
            graph.update(weight.name, data=weight.values.astype(np.float16).astype(np.float32))
    return graph.pruned()


def _quantize_weight(graph: Graph, layer: Node, inputs: LayerInputStatistics | None) -> Node:
    """Update the layer's weight in `graph`, and return the layer with its corrected bias."""
    weight = graph[layer.inputs[1]].values
    rows = weight.reshape(layer.attrs.get("groups", 1), -1, weight[0].size)
    covariance = inputs.regularized_covariance() if inputs else None
    quantized, scale = round_to_int8(rows, covariance, _FLOAT_KERNEL_LIMITS)
    qparams = QParams.symmetric(scale.reshape(-1, *[1] * (weight.ndim - 1)), INT8_MAX)
    rounded = qparams.dequantize(quantized.reshape(weight.shape))
    graph.update(layer.inputs[1], data=rounded, quantization=qparams)
    if inputs is None:
        return layer
    graph.module = layer.module
    bias = graph[layer.inputs[2]].values - inputs.mean_output_error(rounded.reshape(rows.shape) - rows)
    return replace(layer, inputs=(*layer.inputs[:2], graph.constant(bias)))
