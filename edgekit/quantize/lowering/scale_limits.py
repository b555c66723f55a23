"""Enlarges activation scales until the runtimes' integer kernels accept them.

A kernel requantizes with a fixed-point multiplier, input scale / output scale, whose range is limited. XNNPACK takes
[2^−10, 2^8) for an add and [2^−8, 2^8) for a global average, and refuses others. The limits here lie one bit inside:

    add, sub, clip   2^−9 ≤ input scale / output scale ≤ 2^7
    mean             2^−7 ≤ input scale / output scale ≤ 2^7
    mul              product of the input scales / output scale ≤ 2^7, or less if the rules say so
    hardswish, silu  the same, for the mul by the gate that `decomposition` makes of them
    data movement    equal scales
    softmax          1 / output scale just above a whole number

A scale only ever grows, so no value is clipped. The rules are applied until none changes a scale.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from edgekit.graph import Graph, Kind, Node, QParams
from edgekit.graph.passes import graph_pass
from edgekit.graph.qparams import ACTIVATION_LEVELS
from edgekit.quantize.formats import MAX_MULTIPLIER

_MIN_MULTIPLIERS = {"add": 2**-9, "sub": 2**-9, "clip": 2**-9, "mean": 2**-7}
_SOFTMAX_EXCESS_LEVELS = 0.01
"""ONNX Runtime's softmax multiplies by floor(1 / scale). With this fraction, float rounding costs no whole level."""


@graph_pass
def with_scales_that_fit(placed: Graph, float32: Collection[str], max_mul_multiplier: float) -> Graph:
    """`placed` has its quantization parameters, and int8 for all nodes but those in `float32`."""
    qparams = {tensor.name: tensor.qparams for tensor in placed.activation_tensors() if tensor.quantization}
    int8_nodes = [node for node in placed.nodes if node.output not in float32]
    graph = placed.copy()
    for name, fitted in fit_scales_to_kernels(placed, int8_nodes, qparams, max_mul_multiplier).items():
        graph.update(name, quantization=fitted)
    return graph


def fit_scales_to_kernels(
    graph: Graph,
    int8_nodes: Collection[Node],
    qparams: Mapping[str, QParams],
    max_mul_multiplier: float = MAX_MULTIPLIER,
) -> dict[str, QParams]:
    scales = {name: float(each.scale) for name, each in qparams.items()}

    def scale_of(name: str) -> float:
        """A constant operand will get min-max parameters."""
        return scales[name] if name in scales else float(QParams.covering(graph[name].values).scale)

    def raise_to(name: str, scale: float) -> None:
        if name in scales:
            scales[name] = max(scales[name], scale)

    for _ in range(len(int8_nodes)):  # each sweep carries a change at least one node further
        before = dict(scales)
        for node in int8_nodes:
            if node.kind is Kind.MOVE:
                tensors = [*graph.activations(node), node.output]
                scales |= dict.fromkeys(tensors, max(scales[x] for x in tensors))
            elif node.op in _MIN_MULTIPLIERS:
                raise_to(node.output, max(map(scale_of, node.inputs)) / MAX_MULTIPLIER)
                for name in node.inputs:
                    raise_to(name, scales[node.output] * _MIN_MULTIPLIERS[node.op])
            elif node.op == "mul":
                raise_to(node.output, scale_of(node.inputs[0]) * scale_of(node.inputs[1]) / max_mul_multiplier)
            elif node.op in ("hardswish", "silu"):
                raise_to(node.output, scale_of(node.inputs[0]) / ACTIVATION_LEVELS / max_mul_multiplier)
            elif node.op == "softmax":
                whole_levels = max(np.floor(1 / scales[node.output] - _SOFTMAX_EXCESS_LEVELS / 2), 1)
                raise_to(node.output, 1 / (whole_levels + _SOFTMAX_EXCESS_LEVELS))
        if scales == before:
            break
    return {name: replace(each, scale=np.asarray(scales[name], np.float32)) for name, each in qparams.items()}
