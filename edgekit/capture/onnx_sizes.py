"""The arithmetic that an ONNX graph does on shapes, worked out with ONNX's reference evaluator while tracing."""

from math import prod
from typing import Any

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

from edgekit.capture.batch import PROBED_BATCHES, at_batch
from edgekit.capture.onnx_call import Call

MAX_SIZE_ELEMENTS = 4096
"""Larger constants are data, not sizes."""

_SIZED_BY = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1, "Range": 1}
_NOT_FOR_SIZES = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "Pad", "Resize", "Upsample")


def evaluate_sizes(call: Call) -> list[np.ndarray] | None:
    """The results, if they are small and do not depend on the input's values."""
    node, operands = call.node, {x: value for x, value in zip(call.node.input, call.operands, strict=True) if x}
    if node.op_type in _NOT_FOR_SIZES or not all(_is_small(x) for x in operands.values()):
        return None
    symbolic = [x for value in operands.values() if value.dtype == object for x in value.flat if not isinstance(x, int)]
    feeds = [
        {x: _at(value, batch) for x, value in operands.items()} for batch in PROBED_BATCHES[: 3 if symbolic else 1]
    ]
    if node.op_type in _SIZED_BY:
        sizes = feeds[-1][node.input[_SIZED_BY[node.op_type]]]
        if abs(prod(sizes.ravel().tolist())) > MAX_SIZE_ELEMENTS:
            return None
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    # Given only a node, the evaluator would assume the newest opset.
    evaluator: Any = ReferenceEvaluator(helper.make_graph([node], "sizes", [], outputs), opsets={"": call.opset})
    results = [[np.asarray(y) for y in evaluator.run(None, feed)] for feed in feeds]
    joined = [_join(probes, symbolic) for probes in zip(*results, strict=True)]
    return None if any(y is None for y in joined) else joined


def _is_small(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size <= MAX_SIZE_ELEMENTS


def _at(value: np.ndarray, batch: int) -> np.ndarray:
    return np.array(at_batch(value.tolist(), batch), np.int64) if value.dtype == object else value


def _join(probes: tuple[np.ndarray, ...], symbolic: list[Any]) -> Any:
    """One array from the results for several batch sizes, if each element is a constant or a multiple of the batch."""
    if all(np.array_equal(probes[0], probe) for probe in probes):
        return probes[0]
    if len({probe.shape for probe in probes}) > 1 or probes[0].dtype.kind != "i":
        return None
    varies, factors = probes[0] != probes[1], probes[0] // PROBED_BATCHES[0]
    for batch, probe in zip(PROBED_BATCHES, probes, strict=True):
        if not np.array_equal(np.where(varies, factors * batch, probes[0]), probe):
            return None
    batch = symbolic[0] // at_batch(symbolic[0], 1)
    joined = probes[0].astype(object)
    for index in np.ndindex(joined.shape):
        if varies[index]:
            joined[index] = batch * int(factors[index])
    return joined
