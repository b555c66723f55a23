"""Following each channel from the layer that makes it to the layers that read it.

The model runs once. Beside every tensor goes a tensor of channel numbers, on which views, splits, concats and
shuffles are simply repeated. An operator that is not understood pins the channels that reach it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from edgekit.compress.common import Weighted, groups_of, is_depthwise
from edgekit.training.objective import Inputs

_ELEMENTWISE = {
    *("relu", "relu6", "hardtanh", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish", "hardsigmoid"),
    *("sigmoid", "tanh", "softplus", "clamp", "clip", "neg", "abs", "dropout", "dropout1d", "dropout2d"),
    *("clone", "contiguous", "to", "float", "detach"),
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "div", "truediv", "maximum", "minimum"),
}
_MOVES = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "movedim"),
    *("expand", "expand_as", "chunk", "split", "narrow", "getitem", "channel_shuffle"),
}
_CONCATS = {"cat", "concat", "concatenate"}
_REDUCTIONS = {"mean", "sum", "amax"}
_SPATIAL = {f"{a}{kind}_pool{n}d" for a in ("", "adaptive_") for kind in ("max", "avg") for n in (1, 2)} | {
    "interpolate"
}
_PINNED = 0

Role = Literal["makes", "scales", "reads"]


class Slot(NamedTuple):
    """Where a channel touches a layer's tensors. Norms and depthwise convolutions only scale it."""

    layer: str
    role: Role
    group: int
    position: int


@dataclass
class Family:
    """Layers whose widths can only change together, by one factor."""

    widths: dict[str, int] = field(default_factory=dict)
    channels: list[list[Slot]] = field(default_factory=list)
    multiples: list[tuple[int, int]] = field(default_factory=list)
    """Counts of these channels, each with the number that it must stay a multiple of."""
    pinned: str | None = None
    """Why they cannot change."""


class _Sets:
    """Union-find."""

    def __init__(self) -> None:
        self._parent: dict[int, int] = {}

    def find(self, item: int) -> int:
        while (parent := self._parent.get(item, item)) != item:
            self._parent[item] = item = self._parent.get(parent, parent)
        return item

    def join(self, items: Iterable[int]) -> None:
        roots = [self.find(item) for item in items]
        self._parent.update(dict.fromkeys(roots, min(roots, default=0)))


def _compact(ids: Tensor) -> Tensor:
    """Shrink to 1 each axis along which the channel stays the same."""
    for axis in reversed(range(ids.ndim)):
        if ids.shape[axis] > 1:
            first = ids.narrow(axis, 0, 1)
            ids = first if ids.stride(axis) == 0 or torch.equal(ids, first.expand_as(ids)) else ids
    return ids.clone()


class Trace(TorchFunctionMode):
    """With `widths`, it shows how channels would flow if those layers had that many outputs."""

    def __init__(self, model: nn.Module, inputs: Inputs, widths: Mapping[str, int] | None = None) -> None:
        super().__init__()
        self.macs: dict[str, int] = defaultdict(int)
        self._widths = widths
        self._layers = {
            id(tensor): (name, layer)
            for name, layer in model.named_modules()
            if isinstance(layer, Weighted | _BatchNorm | nn.PReLU)
            for tensor in (*layer.parameters(False), *layer.buffers(False))
        }
        self._ids = WeakIdKeyDictionary()
        self._slots: dict[tuple[str, Role], tuple[Tensor, int]] = {}
        self._next_id = _PINNED + 1
        self._same, self._related = _Sets(), _Sets()
        self._pins: dict[int, str] = {_PINNED: "they are tied to the model's input or to a constant"}
        self._multiples: list[tuple[int, int, int]] = []
        with torch.no_grad(), self:
            output = model(*(x.clone() for x in inputs))
        self._pin(output, "they are an output of the model")

    def families(self) -> list[Family]:
        families: dict[int, Family] = defaultdict(Family)
        channels: dict[int, list[Slot]] = defaultdict(list)
        for (name, role), (ids, groups) in self._slots.items():
            for position, channel in enumerate(ids.tolist()):
                channels[self._same.find(channel)].append(Slot(name, role, position * groups // len(ids), position))
            if role == "makes":
                families[self._related.find(int(ids[0]))].widths[name] = len(ids)
        for channel, slots in channels.items():
            families[self._related.find(channel)].channels.append(slots)
        for channel, count, divisor in self._multiples:
            families[self._related.find(channel)].multiples.append((count, divisor))
        for channel, reason in self._pins.items():
            families[self._related.find(channel)].pinned = reason
        return list(families.values())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").strip("_")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        owner = next((self._layers[id(x)] for x in tensors[1:] if id(x) in self._layers), None)
        if owner and name in ("conv1d", "conv2d", "linear") and tensors[1] is owner[1].weight:
            return self._weighted(func, *owner, args, kwargs)
        if owner and name in ("batch_norm", "prelu"):
            return self._scaling(func, owner[0], tensors[1].numel(), args, kwargs)
        output = func(*args, **kwargs)
        results = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        if name == "setitem" or (results and any(x in self._ids for x in tensors)):
            found = self._follow(name, func, args, kwargs, tensors, results)
            if found is None:
                self._pin(tensors, f"they reach `{name}`")
            for result, ids in zip(results, found or (), strict=False):
                self._ids[result] = _compact(ids)
        return output

    def _follow(
        self, name: str, func: Callable, args: Any, kwargs: Any, tensors: list[Tensor], results: list[Tensor]
    ) -> list[Tensor] | None:
        """The channels of each result, or None if that is unknown."""
        if name in _ELEMENTWISE:
            return self._tie(tensors[:1] if name == "to" else tensors, results[0])
        if name in _CONCATS or (name in _MOVES and (len(tensors) == 1 or name == "expand_as")):
            args, kwargs = tree_map(
                lambda x: self._of(x).expand(x.shape) if isinstance(x, Tensor) else x, (args, kwargs)
            )
            if name == "view":  # the numbers are not laid out as the values are
                func = Tensor.reshape
            moved = [_compact(ids) for ids in tree_leaves(func(*args, **kwargs))]
            if name not in _CONCATS:
                self._note_regrouping(self._of(tensors[0]), moved)
            return moved
        ids = self._of(tensors[0])
        if name in _SPATIAL or name == "pad":
            axes = len(kwargs.get("pad") or args[1]) // 2 if name == "pad" else ids.ndim - 2
            return [ids] * len(results) if math.prod(ids.shape[ids.ndim - axes :]) == 1 else None
        if name in _REDUCTIONS and results[0].ndim:
            reduced = func(ids.double(), *args[1:], **kwargs)
            return [ids.reshape(reduced.shape)] if reduced.numel() == ids.numel() else None
        return None

    def _of(self, x: Tensor) -> Tensor:
        return self._ids[x] if x in self._ids else torch.full((1,) * x.ndim, _PINNED, dtype=torch.int32)

    def _pin(self, values: Any, reason: str) -> None:
        for x in tree_leaves(values):
            if isinstance(x, Tensor) and x in self._ids:
                self._pins.update(dict.fromkeys(self._ids[x].unique().tolist(), reason))

    def _tie(self, operands: list[Tensor], result: Tensor) -> list[Tensor] | None:
        followed = [self._ids[x] for x in operands if x in self._ids]
        if not followed:
            return None
        followed = list(torch.broadcast_tensors(*followed))
        ids = followed[0].reshape((1,) * (result.ndim - followed[0].ndim) + followed[0].shape)
        for x in operands:
            # Scalars and spatial masks are the same for all channels.
            if x not in self._ids and any(min(pair) > 1 for pair in zip(x.shape[::-1], ids.shape[::-1], strict=False)):
                followed.append(torch.full_like(followed[0], _PINNED))
        self._join(followed)
        return [ids]

    def _join(self, parallel: list[Tensor]) -> None:
        if len(parallel) > 1:
            for channels in torch.stack([ids.flatten() for ids in parallel], 1).unique(dim=0).tolist():
                self._same.join(channels)
                self._related.join(channels)

    def _note_regrouping(self, before: Tensor, after: list[Tensor]) -> None:
        """A split or a shuffle deals channels out by position, so their sources must keep their proportions."""
        sizes = [size for size in after[0].shape if size > 1]
        if len(after) > 1 or len(sizes) > 1 or not torch.equal(before.flatten(), after[0].flatten()):
            self._related.join(before.unique().tolist())
            divisor = sizes[0] if len(sizes) > 1 and before.squeeze().ndim == 1 else len(after)
            if divisor > 1 and before.numel() % divisor == 0:
                self._multiples.append((int(before.max()), before.numel(), divisor))

    def _touch(self, name: str, role: Role, x: Tensor, axis: int, groups: int = 1) -> Tensor:
        """Record the channels along `axis` of a layer's input."""
        ids = self._of(x)
        if ids.numel() != ids.shape[axis]:
            self._pin(x, f"{name} reads them along another axis")
            ids = torch.tensor(_PINNED, dtype=torch.int32)
        ids = ids.flatten().expand(x.shape[axis])
        earlier, _ = self._slots.setdefault((name, role), (ids, groups))
        if earlier is not ids:  # a layer that runs twice, or a weight that layers share
            self._join([earlier, ids])
        if groups > 1:
            self._related.join(ids.tolist())
            self._multiples.append((int(ids[0]), len(ids), groups))
        return ids

    def _label(self, output: Tensor, ids: Tensor, axis: int) -> Tensor:
        self._ids[output] = ids.reshape([-1 if each == axis % output.ndim else 1 for each in range(output.ndim)])
        return output

    def _scaling(self, func: Callable, name: str, channels: int, args: Any, kwargs: Any) -> Tensor:
        output = func(*args, **kwargs) if self._widths is None else args[0].clone()
        if channels == 1:  # one slope for all
            self._ids[output] = self._of(args[0])
            return output
        return self._label(output, self._touch(name, "scales", args[0], 1), 1)

    def _weighted(self, func: Callable, name: str, layer: Any, args: Any, kwargs: Any) -> Tensor:
        x, axis, groups = args[0], -1 if isinstance(layer, nn.Linear) else 1, groups_of(layer)
        passes = is_depthwise(layer) and len(layer.weight) == groups
        if self._widths is not None:
            groups = x.shape[1] if passes else groups
            width = groups if passes else self._widths.get(name, len(layer.weight))
            args = (x, x.new_zeros(width, x.shape[axis] // groups, *layer.weight.shape[2:]), None, *args[3:6], groups)
            args = args[:3] if axis == -1 else args
        output = func(*args, **kwargs)
        self.macs[name] += output.numel() * args[1][0].numel()
        if passes:
            return self._label(output, self._touch(name, "scales", x, axis), axis)
        self._touch(name, "reads", x, axis, groups)
        if (name, "makes") not in self._slots:
            ids = torch.arange(self._next_id, self._next_id + output.shape[axis], dtype=torch.int32)
            self._next_id += len(ids)
            self._slots[name, "makes"] = ids, groups
            self._related.join(ids.tolist())
            self._multiples.append((int(ids[0]), len(ids), groups))
        return self._label(output, self._slots[name, "makes"][0], axis)
