"""Where tensors lie. Both kinds of view are descriptions only, so most moves cost nothing at run time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from edgekit.graph import Shape

CACHE_LINE = 64
_ALIASING_BYTES = 2048


def aligned(size: int, unit: int = CACHE_LINE) -> int:
    return -(-size // unit) * unit


def item_bytes(dtype: str) -> int:
    return np.dtype(dtype).itemsize


@dataclass(eq=False)
class Buffer:
    """Planes of rows. The schedule decides how many rows are kept at once, and where."""

    planes: int
    rows: int
    row_bytes: int
    region: str = "arena"
    """Or "scratch", which each thread has its own of, or "inputs", "outputs" or "constants"."""
    start: int = 0
    """In bytes from the region's start. For an input or output, its number."""
    data: np.ndarray | None = None

    @property
    def plane_bytes(self) -> int:
        size = aligned(self.rows * self.row_bytes)
        return size + CACHE_LINE * (size % _ALIASING_BYTES == 0)  # planes must not all compete for one cache set

    @property
    def size_bytes(self) -> int:
        return self.planes * self.plane_bytes


@dataclass(frozen=True, eq=False)
class Strided:
    """As a NumPy view is, with strides in bytes."""

    buffer: Buffer
    dtype: str
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def new(cls, dtype: str, shape: Shape, order: Sequence[int] | None = None, row_unit: int = 1) -> "Strided":
        """Dense, with axes in `order` from the slowest, and the fastest padded to a multiple of `row_unit`."""
        strides, size = [0] * len(shape), item_bytes(dtype)
        for place, axis in enumerate(reversed(range(len(shape)) if order is None else order)):
            strides[axis], size = size, size * (shape[axis] if place else aligned(shape[axis], row_unit))
        return cls(Buffer(1, 1, size), dtype, shape, tuple(strides))

    @property
    def buffers(self) -> list[Buffer]:
        return [self.buffer]

    @property
    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: (self.shape[axis] > 1, -self.strides[axis]))

    def transposed(self, perm: Sequence[int]) -> "Strided":
        return replace(self, shape=tuple(self.shape[a] for a in perm), strides=tuple(self.strides[a] for a in perm))

    def sliced(self, axis: int, start: int, stop: int, step: int = 1) -> "Strided":
        shape, strides = [*self.shape], [*self.strides]
        shape[axis], strides[axis] = len(range(start, stop, step)), strides[axis] * step
        return Strided(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def broadcast(self, shape: Shape) -> "Strided":
        strides = (stride * (length > 1) for stride, length in zip(self.strides, self.shape, strict=True))
        return replace(self, shape=shape, strides=tuple(strides))

    def reshaped(self, shape: Shape) -> "Strided | None":
        """None where the values would have to move."""
        runs: list[list[int]] = []  # [length, stride] of stretches that are evenly spaced, from the fastest
        for length, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if length > 1 and runs and stride == prod(runs[-1]):
                runs[-1][0] *= length
            elif length > 1:
                runs.append([length, stride])
        strides = []
        for length in shape[::-1]:
            if length > 1 and runs[0][0] % length:
                return None
            strides.append(runs[0][1] if runs else item_bytes(self.dtype))
            if length > 1:
                runs = ([[runs[0][0] // length, runs[0][1] * length]] if runs[0][0] > length else []) + runs[1:]
        return replace(self, shape=shape, strides=tuple(strides[::-1]))


@dataclass(frozen=True)
class Plane:
    buffer: Buffer
    number: int
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Planes:
    """Channels in groups of one vector's lanes. Each group is a plane of pixels, which may lie in any buffer.

    Concatenating, slicing and shuffling channels only edits the list of planes and the table of their channels.
    """

    planes: tuple[Plane, ...]
    channels: np.ndarray
    """[plane, lane]: the channel that lies there, or −1."""
    dtype: str
    shape: Shape
    axis: int
    """Of the channels. The other axes count pixels, in their order."""
    pixel_bytes: int

    @classmethod
    def new(cls, channels: np.ndarray, dtype: str, shape: Shape, axis: int) -> "Planes":
        view = cls((), channels, dtype, shape, axis, channels.shape[1] * item_bytes(dtype))
        buffer = Buffer(len(channels), view.height, view.row_bytes)
        return replace(view, planes=tuple(Plane(buffer, number) for number in range(len(channels))))

    @classmethod
    def over(cls, view: Strided, axis: int, lanes: int) -> "Planes | None":
        """The same memory, if its channels are adjacent (or `lanes` is 1) and its pixels evenly spaced."""
        others = [a for a in range(len(view.shape)) if a != axis]
        count, pixels = view.shape[axis], prod(view.shape[a] for a in others)
        flat = view.transposed([*others, axis]).reshaped((pixels, count))
        if flat is None or (lanes > 1 and count > 1 and flat.strides[1] != item_bytes(view.dtype)):
            return None
        channels = in_lanes(np.arange(count), lanes)
        planes = tuple(Plane(view.buffer, 0, view.offset + n * lanes * flat.strides[1]) for n in range(len(channels)))
        pixel_bytes = flat.strides[0] if pixels > 1 else lanes * item_bytes(view.dtype)
        return cls(planes, channels, view.dtype, view.shape, axis, pixel_bytes)

    @property
    def buffers(self) -> list[Buffer]:
        return [*dict.fromkeys(plane.buffer for plane in self.planes)]

    @property
    def pixels(self) -> int:
        return prod(self.shape) // self.shape[self.axis]

    @property
    def width(self) -> int:
        return self.shape[3] if len(self.shape) == 4 and self.axis == 1 else 1

    @property
    def height(self) -> int:
        return self.pixels // self.width

    @property
    def row_bytes(self) -> int:
        return self.width * self.pixel_bytes

    @property
    def is_dense(self) -> bool:
        """Whether a plane's pixels follow each other without gaps."""
        return self.pixel_bytes == self.channels.shape[1] * item_bytes(self.dtype)

    def offsets(self) -> np.ndarray:
        """Of each plane, from the start of the first one's buffer. Known once the schedule has placed the buffers."""
        origin = self.planes[0].buffer.start
        return np.array([p.buffer.start - origin + p.number * p.buffer.plane_bytes + p.offset for p in self.planes])

    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's plane and lane."""
        flat = np.argsort(self.channels, axis=None)[-self.shape[self.axis] :]
        return np.divmod(flat, self.channels.shape[1])

    def spread(self, per_channel: np.ndarray) -> np.ndarray:
        """[channel, ...] to [plane, lane, ...], with zeros in the unused lanes."""
        return np.concatenate([per_channel, np.zeros_like(per_channel[:1])])[self.channels]

    def selected(self, chosen: np.ndarray) -> "Planes":
        """These distinct channels, in this order."""
        renumbered = np.full(self.shape[self.axis] + 1, -1)
        renumbered[chosen] = np.arange(len(chosen))
        channels = renumbered[self.channels]
        used = np.flatnonzero((channels >= 0).any(1))
        shape = (*self.shape[: self.axis], len(chosen), *self.shape[self.axis + 1 :])
        return replace(self, planes=tuple(self.planes[n] for n in used), channels=channels[used], shape=shape)

    def joined(self, other: "Planes") -> "Planes":
        count = self.shape[self.axis]
        channels = np.concatenate([self.channels, np.where(other.channels < 0, -1, other.channels + count)])
        shape = (*self.shape[: self.axis], count + other.shape[self.axis], *self.shape[self.axis + 1 :])
        return replace(self, planes=self.planes + other.planes, channels=channels, shape=shape)


View = Strided | Planes


def in_lanes(channels: np.ndarray, lanes: int) -> np.ndarray:
    return np.pad(channels, (0, -len(channels) % lanes), constant_values=-1).reshape(-1, lanes)


def place(lifetimes: dict[Buffer, tuple[int, int]]) -> int:
    """Give each buffer the lowest start that is free for its lifetime, largest first. Returns the bytes needed."""
    placed: list[Buffer] = []
    for buffer in sorted(lifetimes, key=lambda buffer: -buffer.size_bytes):
        first, last = lifetimes[buffer]
        buffer.start = 0
        for other in sorted(placed, key=lambda other: other.start):
            alive = lifetimes[other][0] <= last and first <= lifetimes[other][1]
            if alive and other.start < buffer.start + buffer.size_bytes:
                buffer.start = max(buffer.start, other.start + other.size_bytes)
        placed.append(buffer)
    return max((buffer.start + buffer.size_bytes for buffer in placed), default=0)
