"""Translations of operators that move values without changing them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from edgekit.capture.context import BatchIsFixed, Context, Unsupported, Value, shape_of, translates
from edgekit.graph import compose


@translates("alias", "clone", "contiguous", "detach")
def identity(c: Context, x: str, *_: Any, **__: Any) -> str:
    return x


@translates("dropout", "feature_dropout", "alpha_dropout")
def dropout(c: Context, x: str, p: float, train: bool) -> str:
    if train and p:
        raise Unsupported("in training mode")
    return x


@translates("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
def reshape(c: Context, x: str, *_: Any) -> str:
    return c.reshape(x)


@translates("permute")
def permute(c: Context, x: str, dims: Sequence[int]) -> str:
    return c.graph.add("transpose", x, perm=tuple(c.axis(x, dim) for dim in dims))


@translates("transpose", "t")
def transpose(c: Context, x: str, first: int = 0, second: int = -1) -> str:
    perm = list(range(len(c.shape(x))))
    perm[first], perm[second] = perm[second], perm[first]
    return permute(c, x, perm)


def _fixed_axis(c: Context, x: Value, dim: int) -> int:
    if c.shape(x)[dim] < 0:
        raise BatchIsFixed
    return c.axis(x, dim)


@translates("cat", "concat", "concatenate")
def cat(c: Context, parts: Sequence[Value], dim: int = 0) -> str:
    parts = [part for part in parts if 0 not in c.shape(part)]
    return c.graph.add("concat", *map(c.real, parts), axis=_fixed_axis(c, parts[0], dim))


@translates("slice")
def slice_(c: Context, x: str, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> str:
    if c.result_shape == c.shape(x):
        return x
    axis = _fixed_axis(c, x, dim)
    return compose.crop(c.graph, x, axis, *slice(start, end, step).indices(c.shape(x)[axis]))


@translates("select")
def select(c: Context, x: str, dim: int, index: int) -> str:
    axis = _fixed_axis(c, x, dim)
    index %= c.shape(x)[axis]
    return c.reshape(compose.crop(c.graph, x, axis, index, index + 1))


@translates("split", "split_with_sizes", "chunk")
def split(c: Context, x: str, _: Any, dim: int = 0) -> list[str]:
    axis = _fixed_axis(c, x, dim)
    ends = list(accumulate(shape_of(part)[axis] for part in c.result))
    return [compose.crop(c.graph, x, axis, start, end) for start, end in zip([0, *ends], ends, strict=False)]


@translates("channel_shuffle")
def channel_shuffle(c: Context, x: str, groups: int) -> str:
    return compose.take(c.graph, x, 1, np.arange(c.shape(x)[1]).reshape(groups, -1).T.ravel())


@translates("pixel_shuffle")
def pixel_shuffle(c: Context, x: str, block: int) -> str:
    order = np.arange(c.shape(x)[1]).reshape(-1, block * block).T.ravel()
    return compose.depth_to_space(c.graph, compose.take(c.graph, x, 1, order), (block, block))


_NUMPY_PAD_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@translates("pad")
def pad(c: Context, x: str, amounts: Sequence[int], mode: str = "constant", value: float | None = None) -> str:
    rank = len(c.shape(x))
    pads = [(0, 0)] * rank
    for axis, before, after in zip(reversed(range(rank)), amounts[::2], amounts[1::2], strict=False):
        x = compose.crop(c.graph, x, axis, max(-before, 0), c.shape(x)[axis] - max(-after, 0))
        pads[axis] = (max(before, 0), max(after, 0))
        if mode != "constant" and any(pads[axis]):
            indices = np.pad(np.arange(c.shape(x)[axis]), pads[axis], _NUMPY_PAD_MODES[mode])
            x = compose.take(c.graph, x, axis, indices)
    if mode != "constant":
        return x
    padded = c.graph.add("pad", c.real(x), pads=tuple(pads))
    if not value:
        return padded
    inside = np.zeros([length if any(pair) else 1 for length, pair in zip(c.shape(x), pads, strict=True)])
    return c.graph.add("add", padded, np.pad(inside, pads, constant_values=np.clip(value, -1e30, 1e30)))


@translates("constant_pad_nd")
def constant_pad(c: Context, x: str, amounts: Sequence[int], value: float = 0) -> str:
    return pad(c, x, amounts, "constant", value)
