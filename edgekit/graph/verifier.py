"""The invariants of a graph, which passes and exporters rely on without checking.

`first_violation` covers those that hold between any two passes. `first_per_tensor_violation` adds those of a graph
that is lowered for a format with one scale per activation, such as ONNX and TFLite.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from math import prod
from weakref import WeakSet

import numpy as np

from edgekit.graph import cells, sizes
from edgekit.graph.ir import Graph, Node, Tensor
from edgekit.graph.ops import OPS, Kind, Shape
from edgekit.graph.qparams import INT16_MAX, QParams

Violations = Iterator[str]
"""Only the first is ever taken, so each check may assume that the checks before it passed."""

_MAX_ROUNDING_RESIDUE = 1e-3
"""In scales. Float32 rounding moves a quantized value of 255 by about 3e-5, and a wrong value is off by up to 0.5."""

_valid_tensors: WeakSet[Tensor] = WeakSet()
"""Tensors are immutable and most outlive many passes, so each is checked once."""


class InvalidGraph(AssertionError):
    """A fault in edgekit, never in the user's model."""


def verify(graph: Graph) -> None:
    """Raise `InvalidGraph` unless the graph is valid."""
    violation = first_violation(graph)
    if violation:
        raise InvalidGraph(violation)


def first_violation(graph: Graph) -> str | None:
    """Describe the first invariant that the graph breaks, or return None if it is valid."""
    return next(chain(_check_definitions(graph), _check_tensors(graph), _check_nodes(graph)), None)


def first_per_tensor_violation(graph: Graph) -> str | None:
    """Like `first_violation`, for a graph that an exporter with per-tensor quantization is about to write."""
    return first_violation(graph) or next(_check_per_tensor_lowering(graph), None)


def _check_definitions(graph: Graph) -> Violations:
    """Every tensor is defined once, as an input, a constant or a node's output, before anything reads it."""
    defined = {name for name, tensor in graph.tensors.items() if tensor.data is not None}

    def define(name: str) -> Violations:
        if name in defined:
            yield f"`{name}` is defined twice"
        if name not in graph.tensors:
            yield f"`{name}` is missing from the graph's tensors"
        defined.add(name)

    for name in graph.inputs:
        yield from define(name)
    for node in graph.nodes:
        for name in node.inputs:
            if name not in defined:
                yield f"`{node.output}` reads `{name}` before it is defined"
        yield from define(node.output)
    for port, name in graph.outputs.items():
        if name not in defined:
            yield f"nothing computes the output `{port}`"


def _check_tensors(graph: Graph) -> Violations:
    for name, tensor in graph.tensors.items():
        if tensor.name != name:
            yield f"the tensor `{tensor.name}` is stored under the name `{name}`"
        if tensor not in _valid_tensors:
            yield from (f"`{name}` {violation}" for violation in _check_tensor(tensor))
            _valid_tensors.add(tensor)


def _check_tensor(tensor: Tensor) -> Violations:
    data, qparams = tensor.data, tensor.quantization
    if data is not None and data.shape != tensor.shape:
        yield f"has the shape {tensor.shape}, but data of the shape {data.shape}"
    if data is not None and data.dtype != tensor.dtype:
        yield f"has the dtype {tensor.dtype}, but {data.dtype} data"
    if qparams is None:
        return
    if tensor.dtype != "float32":
        yield f"is quantized, but stands for {tensor.dtype} values"
    yield from _check_qparams(qparams, tensor.shape)
    if data is not None:
        residue = np.abs(qparams.round_trip(np.nan_to_num(data)) - data)
        if not (residue <= _MAX_ROUNDING_RESIDUE * qparams.effective_scale).all():
            yield "has values that its quantization parameters cannot represent"


def _check_qparams(qparams: QParams, shape: Shape) -> Violations:
    scales = {"a scale": qparams.scale}
    if qparams.equalization_scale is not None:
        scales["an equalization scale"] = qparams.equalization_scale
    for what, array in (scales | {"a zero point": qparams.zero_point}).items():
        if not _broadcasts_to(array.shape, shape):
            yield f"has {what} of the shape {array.shape}, which does not broadcast to {shape}"
    for what, array in scales.items():
        if not (np.isfinite(array) & (array > 0)).all():
            yield f"has {what} that is not finite and positive"
    is_uint8 = 0 <= qparams.qmin < qparams.qmax <= 255
    is_int8 = -128 <= qparams.qmin < qparams.qmax <= 127
    is_symmetric_int16 = -qparams.qmin == qparams.qmax == INT16_MAX and not qparams.zero_point.any()
    if not (is_uint8 or is_int8 or is_symmetric_int16):
        yield f"has the quantized range {qparams.qmin}..{qparams.qmax}, which does not fit 8 bits"
    if ((qparams.zero_point < qparams.qmin) | (qparams.zero_point > qparams.qmax)).any():
        yield f"has a zero point outside {qparams.qmin}..{qparams.qmax}"


def _broadcasts_to(shape: Shape, target: Shape) -> bool:
    aligned = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(length in (1, wanted) for length, wanted in aligned)


def _check_nodes(graph: Graph) -> Violations:
    for node in graph.nodes:
        yield from (f"`{node.output}` {violation}" for violation in _check_node(graph, node))


def _check_node(graph: Graph, node: Node) -> Violations:
    if node.op not in OPS:
        yield f"has the unknown operator {node.op!r}"
    operands, result = [graph[name] for name in node.inputs], graph[node.output]
    shapes = [operand.shape for operand in operands]
    try:
        shape = tuple(OPS[node.op].shape(*shapes, **node.attrs))
    except (TypeError, ValueError, IndexError):
        yield f"is no valid {node.op} of the shapes {shapes} with the attributes {node.attrs}"
        return
    if result.shape != shape:
        yield f"has the shape {result.shape}, not {shape}"
    dtype = OPS[node.op].result_dtype(operands[0].dtype, node.attrs)
    if result.dtype != dtype:
        yield f"has the dtype {result.dtype}, not {dtype}"
    if not node.clip[0] <= node.clip[1]:
        yield f"clips to the empty interval {node.clip}"
    check_operands = _OPERAND_CHECKS.get(node.op) or _OPERAND_CHECKS.get(node.kind)
    if check_operands:
        yield from check_operands(node, operands, result)


def _check_layer(node: Node, operands: list[Tensor], result: Tensor) -> Violations:
    x, weight, bias = operands
    if weight.data is None or bias.data is None:
        yield "has a weight or a bias that is not a constant"
    groups = node.attrs.get("groups", 1)
    input_channels = x.shape[1] if node.op == "conv" else x.shape[-1]
    if input_channels != weight.shape[1] * groups or weight.shape[0] % groups:
        yield f"has a weight of the shape {weight.shape} for {input_channels} input channels in {groups} group(s)"
    if bias.shape != weight.shape[:1]:
        yield f"has a bias of the shape {bias.shape} for {weight.shape[0]} output channels"
    if bias.quantization:
        yield "has a quantized bias, but exporters quantize biases themselves"
    if weight.quantization and (weight.qparams.zero_point.any() or weight.qparams.qmin != -weight.qparams.qmax):
        yield "has a weight whose quantization is not symmetric"


def _check_elementwise(node: Node, operands: list[Tensor], result: Tensor) -> Violations:
    if not all(_broadcasts_to(operand.shape, result.shape) for operand in operands):
        yield f"has operands that do not broadcast: {[operand.shape for operand in operands]}"
    if len({operand.dtype for operand in operands}) > 1:
        yield f"has operands of different dtypes: {[operand.dtype for operand in operands]}"


def _check_matmul(node: Node, operands: list[Tensor], result: Tensor) -> Violations:
    left, right = operands
    if left.shape[-1] != right.shape[-2]:
        yield f"multiplies matrices of the shapes {left.shape} and {right.shape}"


def _check_reshape(node: Node, operands: list[Tensor], result: Tensor) -> Violations:
    if prod(operands[0].shape) != prod(result.shape):
        yield f"reshapes {operands[0].shape} to {result.shape}"


def _check_transpose(node: Node, operands: list[Tensor], result: Tensor) -> Violations:
    if sorted(node.attrs["perm"]) != list(range(len(operands[0].shape))):
        yield f"has {node.attrs['perm']} as a permutation of {len(operands[0].shape)} axes"


def _check_concat(node: Node, operands: list[Tensor], result: Tensor) -> Violations:
    axis = node.attrs["axis"]
    if len({operand.shape[:axis] + operand.shape[axis + 1 :] for operand in operands}) > 1:
        yield f"concatenates {[operand.shape for operand in operands]} along axis {axis}"


def _check_slice(node: Node, operands: list[Tensor], result: Tensor) -> Violations:
    start, stop, step = (node.attrs[key] for key in ("start", "stop", "step"))
    length = operands[0].shape[node.attrs["axis"]]
    last = start + (result.shape[node.attrs["axis"]] - 1) * step
    if sizes.smallest(start) < 0 or sizes.largest(last - length) >= 0:
        yield f"takes range({start}, {stop}, {step}) from an axis of length {length}"


def _check_gather(node: Node, operands: list[Tensor], result: Tensor) -> Violations:
    x, indices = operands
    length = x.shape[node.attrs["axis"]]
    if indices.dtype != "int32":
        yield f"has {indices.dtype} indices, not int32"
    if indices.data is not None and ((indices.data < 0) | (indices.data >= sizes.smallest(length))).any():
        yield f"has an index outside an axis of length {length}"


def _check_embedding(node: Node, operands: list[Tensor], result: Tensor) -> Violations:
    table, indices = operands
    if table.data is None or table.quantization is None or table.qparams.scale.shape != (table.shape[0], 1):
        yield "has a table that is not a constant with a scale for each row"
    if indices.dtype != "int32":
        yield f"has {indices.dtype} indices, not int32"


def _check_recurrent(node: Node, operands: list[Tensor], result: Tensor) -> Violations:
    x, *_ = operands
    cell, hidden = node.attrs["cell"], result.shape[2]
    rows = cells.GATE_COUNTS[cell] * hidden
    state = (x.shape[0], cells.STATE_COUNTS[cell], hidden)
    expected = [x.shape, (rows, x.shape[2]), (rows, hidden), (rows,), (rows,), state, x.shape[:1]]
    if [operand.shape for operand in operands] not in (expected, expected[:-1]):
        yield f"has operands of the shapes {[operand.shape for operand in operands]}, not {expected}"
    if any(operand.data is None for operand in operands[1:5]):
        yield "has a weight or a bias that is not a constant"


def _check_batch_gather(node: Node, operands: list[Tensor], result: Tensor) -> Violations:
    x, indices = operands
    if indices.dtype != "int32" or (len(x.shape), len(indices.shape)) != (3, 2) or x.shape[0] != indices.shape[0]:
        yield f"gathers from the shape {x.shape} by {indices.dtype} indices of the shape {indices.shape}"


def _check_selection(node: Node, operands: list[Tensor], result: Tensor) -> Violations:
    length = operands[0].shape[1 if node.op == "nms" else -1]
    if not 0 < node.attrs["k"] <= sizes.smallest(length):
        yield f"selects {node.attrs['k']} of {length}"


_OPERAND_CHECKS: dict[str | Kind, Callable[[Node, list[Tensor], Tensor], Violations]] = {
    Kind.WEIGHTED: _check_layer,
    Kind.ELEMENTWISE: _check_elementwise,
    "matmul": _check_matmul,
    "reshape": _check_reshape,
    "transpose": _check_transpose,
    "concat": _check_concat,
    "slice": _check_slice,
    "gather": _check_gather,
    "embedding": _check_embedding,
    "recurrent": _check_recurrent,
    "batch_gather": _check_batch_gather,
    "top_k": _check_selection,
    "nms": _check_selection,
}
"""What an operator's shape rule takes for granted."""


def _check_per_tensor_lowering(graph: Graph) -> Violations:
    for name, tensor in graph.tensors.items():
        if tensor.quantization is None:
            continue
        if tensor.qparams.equalization_scale is not None:
            yield f"`{name}` has an equalization scale that was not folded into the weights"
        if tensor.data is None and not tensor.qparams.is_per_tensor:
            yield f"the activation `{name}` has per-channel quantization parameters"
    for node in graph.nodes:
        if node.op != "convert":
            yield from (f"`{node.output}` {violation}" for violation in _check_integer_kernel(graph, node))


def _check_integer_kernel(graph: Graph, node: Node) -> Violations:
    """A node computes wholly in float or wholly on integers, but an integer linear layer may have a float result."""
    result = graph[node.output].quantization
    operands = node.inputs[:2] if node.kind is Kind.WEIGHTED else node.inputs
    operand_qparams = [graph[name].quantization for name in operands if graph[name].dtype == "float32"]
    reads_integers = any(graph[name].quantization for name in graph.activations(node))
    if (reads_integers or result) and not all(operand_qparams):
        yield "computes on integers, but has an operand that is not quantized"
    if reads_integers and result is None and node.op != "linear":
        yield "computes on integers, but its result is not quantized"
    of_one_width = [result, *(operand_qparams[:1] if node.kind is Kind.WEIGHTED else operand_qparams)]
    if len({bool(each and each.is_16_bit) for each in of_one_width}) > 1:
        yield "mixes 16-bit activations with others"
    if result and node.kind is Kind.MOVE and not all(each and each.equals(result) for each in operand_qparams):
        yield "only moves quantized values, but changes their quantization parameters"
