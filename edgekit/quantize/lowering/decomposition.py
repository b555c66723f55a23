"""Composes the integer operators that ONNX Runtime and LiteRT lack from those that they have, and quantizes constants.

    hardswish(x) = x × (clip(x + 3, 0, 6) × 1/6)
    silu(x)      = x × sigmoid(x)
    clip(x)      = x + 0, with the clip fused
    a − b        = a + b × (−1)                      where the runtime has no integer subtraction

Both activations are self-gated: x × gate(x), the gate being the hard sigmoid or the sigmoid. A kernel sees an equalized
tensor as x / s, and gate(x / s) is not gate(x), so equalization normally stops here. At a node in `equalized_through`,
a 1×1 depthwise conv, the *unequalizing conv*, first multiplies each channel by s, and the gate is computed from that.
The product (x / s) × gate(x) is then the equalized output, so s passes through.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from edgekit.graph import OPS, Graph, Kind, Node, QParams, compose
from edgekit.graph.passes import graph_pass
from edgekit.graph.qparams import ACTIVATION_LEVELS, INT8_MAX, INT16_MAX
from edgekit.quantize.formats import FormatRules

_INT16_SIGMOID = QParams.symmetric(2.0**-15, INT16_MAX)
"""The only parameters that TFLite's 16-bit kernel writes."""


@graph_pass
def decompose_integer_ops(graph: Graph, rules: FormatRules, equalized_through: Collection[str]) -> Graph:
    def decompose(new: Graph, node: Node) -> str | None:
        qparams = new[node.output].quantization
        if qparams is None or node.kind is Kind.WEIGHTED or node.op == "convert":
            return None
        x = new.activations(node)[0]
        # The last node of a decomposition takes the place of the original.
        as_output: dict[str, Any] = {"name": node.output, "clip": node.clip, "quantization": qparams}
        fixed_qparams = _fixed_output_qparams(node.op, qparams, rules)
        if node.op == "hardswish":
            return new.add("mul", x, _hardsigmoid(new, x, node.output in equalized_through), **as_output)
        if node.op == "silu":
            return new.add("mul", x, _sigmoid(new, x, node.output in equalized_through, rules), **as_output)
        if node.op == "sub" and rules.lacks_integer_sub:
            return new.add("add", *_addends(new, node, x), **as_output)
        if node.op == "clip":
            zero = _quantized_constant(new, 0.0, x, _zero_qparams(new[x].qparams))
            return new.add("add", x, zero, **as_output)
        if fixed_qparams and not qparams.equals(fixed_qparams):
            return new.add("convert", new.add(node.op, x, quantization=fixed_qparams), **as_output)
        return _with_quantized_constants(new, node, x)

    return graph.rewritten(decompose)


def _fixed_output_qparams(op: str, like: QParams, rules: FormatRules) -> QParams | None:
    return _INT16_SIGMOID if like.is_16_bit and op == "sigmoid" else rules.fixed_output_qparams.get(op)


def _zero_qparams(like: QParams) -> QParams:
    return QParams(like.scale, qmin=like.qmin, qmax=like.qmax)


def _hardsigmoid(graph: Graph, x: str, is_equalized_through: bool) -> str:
    zero_to_one, zero_to_six = (graph[x].qparams.covering_alike(high) for high in (1, 6))
    if is_equalized_through:
        return _unequalizing_conv(graph, x, 1 / 6, 0.5, clip=(0, 1), quantization=zero_to_one)
    relu6 = graph.add("add", x, _quantized_constant(graph, 3.0, x), clip=(0, 6), quantization=zero_to_six)
    return graph.add("mul", relu6, _quantized_constant(graph, 1 / 6, x), quantization=zero_to_one)


def _sigmoid(graph: Graph, x: str, is_equalized_through: bool, rules: FormatRules) -> str:
    like = graph[x].qparams
    if is_equalized_through:
        x = _unequalizing_conv(graph, x, 1, 0, quantization=like.covering_alike(OPS["sigmoid"].saturation_range))
    return graph.add("sigmoid", x, quantization=_fixed_output_qparams("sigmoid", like, rules) or like.covering_alike(1))


def _unequalizing_conv(graph: Graph, x: str, slope: float, offset: float, **options: Any) -> str:
    """Compute slope × x + offset by a depthwise conv that absorbs the equalization scales of `x`.

    Every quantized weight is 127, and the equalization scale goes into the weight's own scale, so nothing is rounded.
    """
    x_qparams = graph[x].qparams
    ones = np.ones(graph[x].channels)
    channel_scales = x_qparams.effective_scale.ravel() * ones  # one for each channel, even if `x` is not equalized
    equalization_scale = channel_scales / x_qparams.scale
    # As in `weights.layers`, the kernel's weight is slope × s = 127 × weight scale, and the weight's `QParams` hold
    # 1 / s, so that its real value is the slope.
    weight_scale = (np.float32(slope) * equalization_scale / INT8_MAX).reshape(-1, 1, 1, 1)
    inverse_scales = slope / INT8_MAX / weight_scale
    weight_qparams = QParams.symmetric(weight_scale, INT8_MAX, equalization_scale=inverse_scales)
    result = compose.channel_affine(graph, x, ones * slope, ones * offset, **options)
    graph.update(graph.nodes[-1].inputs[1], quantization=weight_qparams)
    return result


def _addends(graph: Graph, sub: Node, x: str) -> tuple[str, str]:
    """Return the minuend and the negated subtrahend, with an activation first."""
    minuend, subtrahend = sub.inputs
    minuend_is_constant = graph[minuend].data is not None
    if minuend_is_constant:
        minuend = _quantized_constant(graph, graph[minuend].values, x, graph[minuend].quantization)
    if graph[subtrahend].data is not None:
        negated = _quantized_constant(graph, -graph[subtrahend].values, x)
    else:
        qparams = graph[subtrahend].qparams
        mirrored = replace(qparams, zero_point=ACTIVATION_LEVELS - qparams.zero_point)  # so negation is exact
        negated = graph.add("mul", subtrahend, _quantized_constant(graph, -1.0, x), quantization=mirrored)
    return (negated, minuend) if minuend_is_constant else (minuend, negated)


def _with_quantized_constants(graph: Graph, node: Node, x: str) -> str | None:
    activations = graph.activations(node)
    if node.op == "gather" or len(activations) == len(node.inputs):
        return None
    qparams = graph[node.output].quantization if node.kind is Kind.MOVE else None
    inputs = [
        y if y in activations else _quantized_constant(graph, graph[y].values, x, qparams or graph[y].quantization)
        for y in node.inputs
    ]
    return graph.add_variant(node, *inputs)


def _quantized_constant(graph: Graph, values: np.ndarray | float, beside: str, qparams: QParams | None = None) -> str:
    """Add a constant with the rank of the tensor `beside`. By default it is min-max, which is exact for one number."""
    qparams = qparams or graph[beside].qparams.covering_alike(values)
    return graph.constant(qparams.round_trip(np.array(values, ndmin=len(graph[beside].shape))), qparams)
