"""Quantizes the weights of the layers that compute in int8, and those of any layer that gets fewer than 8 bits.

With s the equalization scales of the layer's input channels, and μ the mean of its inputs:

    q     ≈ (w × s) / scale            the kernel reads x / s, so its weights absorb s
    ŵ     = q × scale / s              the graph keeps real values, and 1 / s in the weight's `QParams`
    bias −= (ŵ − w)·μ                  analytic bias correction (Nagel et al., Data-Free Quantization, 2019)

The paper derives μ from batch norm parameters. Here it is measured.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from edgekit.graph import Graph, Node, QParams
from edgekit.graph.passes import graph_pass
from edgekit.progress import track
from edgekit.quantize.calibration.layer_inputs import LayerInputStatistics
from edgekit.quantize.calibration.statistics import Statistics
from edgekit.quantize.formats import FormatRules
from edgekit.quantize.weights.int8_rounding import MIN_WEIGHT_SCALE, RowLimits
from edgekit.quantize.weights.storage import is_low_bit, quantize_rows

_MAX_ACCUMULATOR_UNITS = 2**23
"""The most that a bias or an output scale may be, in the accumulator's unit: input scale × weight scale.

For the bias: float32 holds whole numbers exactly up to 2^24, and this is far from overflowing an int32. For the output
scale it keeps the requantization multiplier at 2^−23 or more. Using the same number for that is a heuristic.
"""


def layers_with_shared_weights(graph: Graph) -> list[Node]:
    uses = Counter(layer.inputs[1] for layer in graph.layers())
    return [layer for layer in graph.layers() if uses[layer.inputs[1]] > 1]


@graph_pass
def quantize_weights(
    graph: Graph,
    statistics: Statistics | None,
    rules: FormatRules,
    storages: Mapping[str, str],
    compensate: bool = True,
) -> Graph:
    """Give each layer in `storages` a quantized weight and a corrected bias of its own.

    Layers that share a weight are rounded to nearest, so that they get equal values, which files store once.
    """
    graph, shared = graph.copy(), layers_with_shared_weights(graph)
    for index, node in enumerate(track(graph.nodes[:], "Rounding weights")):
        if node.output in storages:
            weight, bias = (graph[name].values for name in node.inputs[1:])
            inputs = statistics.layer_inputs[node.output] if statistics else None
            guide = inputs if compensate and node not in shared else None
            rounded, qparams = quantize_layer(graph, node, weight, guide, rules, storages[node.output])
            if inputs:
                bias = bias - inputs.mean_output_error((rounded - weight).reshape(len(inputs.mean), -1, inputs.terms))
            graph.module = node.module
            operands = (node.inputs[0], graph.constant(rounded, qparams), graph.constant(bias))
            graph.nodes[index] = replace(node, inputs=operands)
    return graph.pruned()


def quantize_layer(
    graph: Graph, layer: Node, weight: np.ndarray, inputs: LayerInputStatistics | None, rules: FormatRules, storage: str
) -> tuple[np.ndarray, QParams]:
    """Return the rounded weight as real values, and its quantization parameters. `inputs` guide the compensation."""
    groups, inputs_per_group = layer.attrs.get("groups", 1), weight.shape[1]
    limits, x_qparams = _row_limits(graph, layer, rules, storage), graph[layer.inputs[0]].quantization
    equalization_scale = x_qparams.equalization_scale if x_qparams else None
    channel_scales = np.ones((groups, inputs_per_group), np.float32)
    if equalization_scale is not None:
        channel_scales = equalization_scale.reshape(groups, inputs_per_group)
    term_scales = channel_scales.repeat(limits.taps, 1)

    rows = weight.reshape(groups, -1, term_scales.shape[1])
    covariance = inputs.regularized_covariance(term_scales) if inputs else None
    quantized, scale = quantize_rows(rows * term_scales[:, None], covariance, storage, limits)

    filter_axes = [1] * (weight.ndim - 2)
    inverse_scales = None
    if equalization_scale is not None:
        rows_per_group = len(weight) // groups if groups > 1 else 1  # with one group, one row broadcasts to all
        inverse_scales = (1 / channel_scales).repeat(rows_per_group, 0).reshape(-1, inputs_per_group, *filter_axes)
    qparams = QParams.symmetric(scale.reshape(-1, 1, *filter_axes), limits.qmax, inverse_scales)
    return qparams.dequantize(quantized.reshape(weight.shape)), qparams


def _row_limits(graph: Graph, layer: Node, rules: FormatRules, storage: str) -> RowLimits:
    x, weight, bias = (graph[name] for name in layer.inputs)
    # A nearly dead channel must not get so small a scale that its quantized bias, or the multiplier that requantizes
    # its accumulator, leaves the kernels' range.
    output_qparams = graph[layer.output].quantization
    output_scale = 1e-12 if output_qparams is None else output_qparams.effective_scale.ravel()
    largest_to_express = np.maximum(np.abs(bias.values), output_scale)
    min_scale = np.full_like(bias.values, MIN_WEIGHT_SCALE)
    if x.quantization:
        min_scale = largest_to_express / (x.qparams.scale * _MAX_ACCUMULATOR_UNITS)

    return RowLimits(
        qmax=rules.weight_qmax(graph, layer, is_low_bit(storage)),
        min_scale=min_scale.reshape(layer.attrs.get("groups", 1), -1),
        accumulator=rules.narrow_accumulator(graph, layer),
        taps=weight.values[0, 0].size,
    )
