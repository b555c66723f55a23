"""Dynamic quantization of the linear layers that would otherwise compute in float.

The kernel rounds its input to the range that it has in each call. With a range for each row, outliers in a few tokens
harm no others. ONNX Runtime has a fast kernel only for one range over the whole tensor, so there only the inputs that
would cause the most error get one for each row.

Outliers in a few channels would still set the range. So where there are statistics, a mul ahead of the layer moves some
of each channel's magnitude into the weights, as in SmoothQuant (Xiao et al., 2023):

    s = (magnitude of x / RMS of the weights)^α,  for each input channel;    y = (w × s) · (x / s)

That makes the weights' rounding coarser. So each input takes the α with the least rounding noise of both at its layers'
outputs. If that gains little, there is no mul. Nor is there for few-bit weights, which come rounded already: where
their input would need one, it gets a range for each row instead.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edgekit.graph import Graph, Node, QParams
from edgekit.graph.passes import graph_pass
from edgekit.graph.qparams import ACTIVATION_LEVELS
from edgekit.quantize.calibration.activations import UNIFORM_NOISE_DIVISOR
from edgekit.quantize.calibration.distortion import SIGNAL_TOLERANCE
from edgekit.quantize.calibration.statistics import Statistics
from edgekit.quantize.formats import FormatRules, can_be_dynamic, is_large_linear, suits_dynamic_quantization
from edgekit.quantize.weights.int8_rounding import MIN_WEIGHT_SCALE, RowLimits, round_to_int8

_MIN_MAGNITUDE_SHARE = 0.05
"""No channel counts as smaller than this share of the mean. A heuristic: other samples may wake a silent one."""
_ALPHAS = (0.25, 0.5, 0.75)
_WORTHWHILE_NOISE_RATIO, _MIN_SAVED_DISTORTION = 0.7, SIGNAL_TOLERANCE / 20
"""Heuristics: the mul takes time, so it must bring the noise down to this share, and matter at the model's outputs."""
_ROW_PEAK_IN_DEVIATIONS = 3
"""A heuristic: a typical token's range is that of the channels' means, this many standard deviations wider."""
_COMPENSATED_NOISE_SHARE = 0.5
"""A heuristic for what GPTQ leaves of the weights' rounding noise."""


class _Smoothing(NamedTuple):
    scales: np.ndarray
    width: float
    """Of the smoothed input's range."""


def dynamic_layers(graph: Graph, keep_exact: Collection[str]) -> list[Node]:
    """Return the float layers to quantize dynamically. In a transformer, its head is among them."""
    is_candidate = is_large_linear if suits_dynamic_quantization(graph) else can_be_dynamic
    candidates = (node for node in graph.nodes if is_candidate(graph, node) and node.output not in keep_exact)
    return [node for node in candidates if graph[node.inputs[0]].quantization is None]


def multiplying_floats(graph: Graph, float32: Collection[str]) -> set[str]:
    """Return those of a plan's float nodes that do not become dynamic."""
    return set(float32) - {layer.output for layer in dynamic_layers(graph, keep_exact=())}


def inputs_by_sensitivity(graph: Graph, statistics: Statistics, rules: FormatRules) -> list[str]:
    """Return the dynamic layers' inputs, by the falling error that one range for all their tokens would cause."""
    errors = {}
    for x, readers in _readers_by_input(graph, dynamic_layers(graph, keep_exact=())).items():
        errors[x] = _input_error(_smoothing(graph, readers, statistics, rules, per_row=False), readers, statistics)
    return sorted(errors, key=errors.__getitem__, reverse=True)


def _readers_by_input(graph: Graph, layers: list[Node]) -> dict[str, list[Node]]:
    """Return the inputs that can be smoothed. Layers that share a weight must round it alike, so that files store it
    once, and the statistics of four axes are not by the last one."""
    weight_uses, readers = Counter(layer.inputs[1] for layer in layers), defaultdict(list)
    for layer in layers:
        if weight_uses[layer.inputs[1]] == 1 and len(graph[layer.inputs[0]].shape) != 4:
            readers[layer.inputs[0]].append(layer)
    return readers


@graph_pass
def quantize_dynamically(
    graph: Graph,
    statistics: Statistics | None,
    rules: FormatRules,
    keep_exact: Collection[str],
    per_tensor: Collection[str] = (),
) -> Graph:
    """The graph's tensors must still have the values that the statistics describe.

    The tensors in `per_tensor` get one range, and all other inputs one for each row.
    """
    layers = dynamic_layers(graph, keep_exact)
    names, readers = {layer.output for layer in layers}, _readers_by_input(graph, layers)
    smoothed: dict[str, tuple[str, np.ndarray]] = {}

    def smooth(new: Graph, x: str, statistics: Statistics) -> tuple[str, np.ndarray]:
        """Layers that read the same tensor share its scales, and so its rounding."""
        if x not in smoothed:
            scales = _smoothing(graph, readers[x], statistics, rules, per_row=x not in per_tensor).scales
            smoothed[x] = (x if (scales == 1).all() else new.add("mul", x, 1 / scales)), scales
        return smoothed[x]

    def with_rounded_weight(new: Graph, node: Node) -> str:
        x = node.inputs[0]
        per_row = x not in per_tensor
        if statistics and not per_row:
            per_row = bool((_smoothing(graph, readers[x], statistics, rules, per_row=False).scales != 1).any())
        return new.add_variant(replace(node, op="dynamic_linear", attrs={"per_row": per_row}))

    def convert(new: Graph, node: Node) -> str | None:
        if node.output not in names:
            return None
        if new[node.inputs[1]].quantization:
            return with_rounded_weight(new, node)
        x, weight, bias = node.inputs[0], new[node.inputs[1]].values, new[node.inputs[2]].values
        scales, inputs = np.ones(weight.shape[1], np.float32), None
        if statistics and any(reader.output == node.output for reader in readers[x]):
            (x, scales), inputs = smooth(new, x, statistics), statistics.layer_inputs[node.output]
        qmax = rules.weight_qmax(new, node)
        limits = RowLimits(qmax, MIN_WEIGHT_SCALE, rules.narrow_accumulator(new, node))
        covariance = inputs.regularized_covariance(scales) if inputs else None
        quantized, row_scales = round_to_int8((weight * scales)[None], covariance, limits)
        qparams = QParams.symmetric(row_scales.reshape(-1, 1), qmax)
        rounded = qparams.dequantize(quantized[0])
        if inputs:
            bias = bias - inputs.mean_output_error((rounded / scales - weight)[None])
        variant = replace(node, op="dynamic_linear", attrs={"per_row": node.inputs[0] not in per_tensor})
        return new.add_variant(variant, x, new.constant(rounded, qparams), bias)

    return graph.rewritten(convert)


def _smoothing(
    graph: Graph, readers: list[Node], statistics: Statistics, rules: FormatRules, per_row: bool
) -> _Smoothing:
    rows = np.concatenate([graph[layer.inputs[1]].values for layer in readers])
    inputs = statistics.layer_inputs[readers[0].output]
    if per_row:
        spread = _ROW_PEAK_IN_DEVIATIONS * np.sqrt(inputs.variance[0])
        extents = np.stack([spread - inputs.mean[0], spread + inputs.mean[0]]).clip(0)
    else:
        extents = statistics.activations[readers[0].inputs[0]].observed_ranges
    column_powers = np.square(rows).sum(0)
    magnitudes, weights = (
        np.maximum(each, _MIN_MAGNITUDE_SHARE * each.mean() + 1e-20)
        for each in (extents.max(0), np.sqrt(column_powers))
    )

    def with_alpha(alpha: float) -> _Smoothing:
        scales = ((magnitudes / weights) ** alpha).astype(np.float32)
        return _Smoothing(scales, float((extents / scales).max(1).sum()))

    def noise(each: _Smoothing) -> float:
        of_input = np.square(each.width / ACTIVATION_LEVELS * each.scales) @ column_powers
        weight_scales = np.abs(rows * each.scales).max(1) / rules.weight_limits.matrix
        of_weights = np.square(weight_scales).sum() * (inputs.variance[0] / np.square(each.scales)).sum()
        return float(of_input + _COMPENSATED_NOISE_SHARE * of_weights)

    best, unsmoothed = min(map(with_alpha, _ALPHAS), key=noise), with_alpha(0)
    is_worthwhile = noise(best) < _WORTHWHILE_NOISE_RATIO * noise(unsmoothed)
    if not per_row:
        saved = _input_error(unsmoothed, readers, statistics) - _input_error(best, readers, statistics)
        is_worthwhile &= saved > _MIN_SAVED_DISTORTION
    return best if is_worthwhile else unsmoothed


def _input_error(smoothing: _Smoothing, readers: list[Node], statistics: Statistics) -> float:
    """Estimate the distortion from rounding the input to one range."""
    variances = np.square(smoothing.width / ACTIVATION_LEVELS * smoothing.scales) / UNIFORM_NOISE_DIVISOR
    return float(statistics.rounding_sensitivity(readers[0].inputs[0]) @ variances)
