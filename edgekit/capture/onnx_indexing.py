"""ONNX's operators that pick values by position, or write into a part of a tensor, as torch operators."""

from math import prod
from typing import Any

import torch
from torch.nn import functional as F

from edgekit.capture.onnx_node import OnnxNode, implements
from edgekit.capture.onnx_sizes import evaluate_constants
from edgekit.capture.onnx_symbolic import is_open

_SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}

implements("NonZero", "Compress")(evaluate_constants)


@implements("Slice")
def _slice(node: OnnxNode) -> Any:
    x, starts, ends = node.tensor(), node.numbers(1, "starts", []), node.numbers(2, "ends", [])
    axes, steps = node.numbers(3, "axes", range(len(starts))), node.numbers(4, "", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step > 0:
            x = _index_along(x, axis, slice(start, end, step))
        elif is_open(x.shape[axis], start, end):  # position i of the reversed axis is position −1 − i
            x = _index_along(x.flip(axis), axis, slice(-1 - start, -1 - end, -step))
        else:  # torch's slices cannot go backwards
            length = x.shape[axis]
            x = x.index_select(axis, torch.tensor(range(length)[max(start, -length) : end : step], dtype=torch.int64))
    return x


def _index_along(x: torch.Tensor, axis: int, index: Any) -> torch.Tensor:
    earlier_axes = (slice(None),) * (axis % x.ndim)
    return x[(*earlier_axes, index)]


@implements("GatherElements")
def _gather_elements(node: OnnxNode) -> Any:
    x, axis = node.tensor(0), node.attribute("axis", 0)
    return x.gather(axis, _non_negative(node.tensor(1), x.shape[axis]))


def _non_negative(indices: torch.Tensor, length: int) -> torch.Tensor:
    return indices.long() + (indices < 0) * length


def _flat_positions(indices: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Turn indices into several axes, which lie along the last axis, into positions in those axes merged."""
    positions, *later = (_non_negative(each, length) for each, length in zip(indices.unbind(-1), shape, strict=True))
    for along_axis, length in zip(later, shape[1:], strict=True):
        positions = positions * length + along_axis
    return positions


@implements("Gather")
def _gather(node: OnnxNode) -> Any:
    x, indices = node.tensor(), node.operands[1]
    if not isinstance(indices, torch.Tensor) and not indices.shape:
        return x.select(node.attribute("axis", 0), *node.numbers(1))
    return _index_along(x, node.attribute("axis", 0), node.tensor(1).long())


@implements("GatherND")
def _gather_nd(node: OnnxNode) -> Any:
    x, indices, axis = node.tensor(0), node.tensor(1), node.attribute("batch_dims", 0)
    if not axis:
        return x[indices.unbind(-1)]
    end = axis + indices.shape[-1]
    rows = x.reshape(*x.shape[:axis], prod(x.shape[axis:end]), -1)
    positions = _flat_positions(indices, x.shape[axis:end]).reshape(*x.shape[:axis], -1, 1)
    picked = rows.gather(axis, positions.expand(*positions.shape[:-1], rows.shape[-1]))
    return picked.reshape(*indices.shape[:-1], *x.shape[end:])


def _scattered(node: OnnxNode, x: torch.Tensor, axis: int, indices: torch.Tensor, updates: torch.Tensor) -> Any:
    reduction = node.attribute("reduction", "none")
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _SCATTER_REDUCTIONS[reduction])


@implements("ScatterElements", "Scatter")
def _scatter_elements(node: OnnxNode) -> Any:
    (x, indices, updates), axis = node.tensors, node.attribute("axis", 0)
    return _scattered(node, x, axis, _non_negative(indices, x.shape[axis]), updates)


@implements("ScatterND")
def _scatter_nd(node: OnnxNode) -> Any:
    x, indices, updates = node.tensors
    if node.attribute("reduction", "none") == "none":
        return x.index_put(indices.unbind(-1), updates)
    indexed_shape = x.shape[: indices.shape[-1]]
    positions = _flat_positions(indices, indexed_shape)
    rows = x.reshape(prod(indexed_shape), -1)
    updates = updates.reshape(-1, rows.shape[1])
    return _scattered(node, rows, 0, positions.reshape(-1, 1).expand(updates.shape), updates).reshape(x.shape)


@implements("OneHot")
def _one_hot(node: OnnxNode) -> Any:
    indices, (depth,), (off, on) = node.tensor().long(), node.numbers(1), node.tensor(2)
    depth = int(depth) if isinstance(depth, float) else depth
    axis = node.attribute("axis", -1) % (indices.ndim + 1)
    classes = torch.arange(depth).reshape(-1, *[1] * (indices.ndim - axis))
    return torch.where(_non_negative(indices, depth).unsqueeze(axis) == classes, on, off)


@implements("ReverseSequence")
def _reverse_sequence(node: OnnxNode) -> Any:
    x, time_axis = node.tensor(), node.attribute("time_axis", 0)
    lengths = node.tensor(1).unsqueeze(time_axis)
    steps = torch.arange(x.shape[time_axis]).unsqueeze(1 - time_axis)
    sources = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return x.gather(time_axis, sources.reshape(*x.shape[:2], *[1] * (x.ndim - 2)).expand(x.shape))


@implements("GridSample")
def _grid_sample(node: OnnxNode) -> Any:
    x, grid = node.tensors
    mode = node.attribute("mode", "linear").removeprefix("bi")
    if x.ndim not in (4, 5) or (x.ndim, mode) == (5, "cubic"):
        raise NotImplementedError("only on 2-D maps, and on 3-D ones unless it is cubic")
    padding, align_corners = node.attribute("padding_mode", "zeros"), bool(node.attribute("align_corners"))
    return F.grid_sample(x, grid, mode if mode == "nearest" else f"bi{mode}", padding, align_corners)
