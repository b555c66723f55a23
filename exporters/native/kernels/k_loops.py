"""The forms of a conv's loop over K. They differ in where the offsets of the K groups' activations come from:

    UnrolledKGroups   constants in the code, without a loop: all of a short K, or what a loop leaves over
    StridedKLoop      constants in the code, which advance by one stride in each iteration
    TableKLoop        a table, where the offsets are not that regular
    GroupedKLoop      for a grouped conv, a table for each panel, of only the K groups in which it has weights

An iteration is a multiple of `K_UNROLL` K groups. All `offsets` are [K group, segment], in bytes from a pixel's input
pointer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgekit.exporters.native.builder import FunctionBuilder, Int, Value
from edgekit.exporters.native.isa.multiply_accumulate import K_UNROLL
from edgekit.exporters.native.isa.segment_loads import Address
from edgekit.exporters.native.kernels.base import KernelContext

_MAX_FULLY_UNROLLED_K_GROUPS = 9
"""Up to this many, K needs no loop. An int8 3×3 conv of an RGB image has nine: one for each filter row of each channel,
since a K group is then four adjacent pixels."""


class TileOperands(NamedTuple):
    """What one register tile multiplies."""

    panel: Int
    inputs: Value
    """The pointer of its first pixel."""
    weights: Value
    """The pointer to the panel."""
    k_group_bytes: int
    """Of the panel's weights."""


KIteration = tuple[list[list[Address]], Value]
"""For consecutive K groups: their activations as [K group][segment], and the pointer to their weights."""


class KLoop(ABC):
    @abstractmethod
    def emit(self, code: FunctionBuilder, tile: TileOperands, accumulators: list[Value]) -> Iterator[KIteration]:
        """Emit the loop, which carries the accumulators. The caller emits its body, from what this yields."""


KSlice = list[KLoop]
"""The loops that make up one K slice, in order."""


@dataclass(frozen=True)
class UnrolledKGroups(KLoop):
    first_k_group: int
    offsets: np.ndarray

    def emit(self, code: FunctionBuilder, tile: TileOperands, accumulators: list[Value]) -> Iterator[KIteration]:
        addresses = [_addresses(tile.inputs, segments) for segments in self.offsets]
        yield addresses, code.at(tile.weights, self.first_k_group * tile.k_group_bytes)


@dataclass(frozen=True)
class StridedKLoop(KLoop):
    iterations: range
    offsets: np.ndarray
    """Of iteration 0."""
    stride_bytes: int

    def emit(self, code: FunctionBuilder, tile: TileOperands, accumulators: list[Value]) -> Iterator[KIteration]:
        for iteration in code.range(self.iterations.start, self.iterations.stop, carry=accumulators):
            inputs = code.at(tile.inputs, iteration * self.stride_bytes)
            addresses = [_addresses(inputs, segments) for segments in self.offsets]
            yield addresses, code.at(tile.weights, iteration * (len(self.offsets) * tile.k_group_bytes))


class _OffsetTable:
    def __init__(self, context: KernelContext, offsets: np.ndarray) -> None:
        self._pointer = context.add_table(offsets, "int32")
        self._segments = offsets.shape[1]

    def load_iteration(
        self, code: FunctionBuilder, inputs: Value, first_k_group: Int, size: int = K_UNROLL
    ) -> list[list[Address]]:
        def address(k_group: Int, segment: int) -> Address:
            offset = code.lookup(self._pointer, k_group * self._segments + segment)
            return Address(code.at(inputs, offset), 0)

        return [[address(first_k_group + n, segment) for segment in range(self._segments)] for n in range(size)]


@dataclass(frozen=True)
class TableKLoop(KLoop):
    iterations: range
    table: _OffsetTable

    def emit(self, code: FunctionBuilder, tile: TileOperands, accumulators: list[Value]) -> Iterator[KIteration]:
        for iteration in code.range(self.iterations.start, self.iterations.stop, carry=accumulators):
            addresses = self.table.load_iteration(code, tile.inputs, iteration * K_UNROLL)
            yield addresses, code.at(tile.weights, iteration * (K_UNROLL * tile.k_group_bytes))


def visited_k_groups(panel: np.ndarray) -> np.ndarray:
    """Return those that a grouped conv visits, for a panel's [output channel, K group, kr] weights."""
    return np.flatnonzero(panel.any((0, 2)))


class GroupedKLoop(KLoop):
    """Its length differs between panels and is read at run time, so it is always a single K slice."""

    def __init__(self, context: KernelContext, offsets: np.ndarray, panels: list[np.ndarray]) -> None:
        self.panels: list[np.ndarray] = []
        """The given [output channel, K group, kr] weights, with only the K groups that the loop visits."""
        panel_offsets = []
        for panel in panels:
            used = visited_k_groups(panel)
            self.panels.append(panel[:, used])
            panel_offsets.append(offsets[used])
        self._table = _OffsetTable(context, np.concatenate(panel_offsets))
        self._table_starts = context.add_table(np.cumsum([0, *map(len, panel_offsets)]), "int32")

    def emit(self, code: FunctionBuilder, tile: TileOperands, accumulators: list[Value]) -> Iterator[KIteration]:
        first = code.lookup(self._table_starts, tile.panel)
        count = code.lookup(self._table_starts, tile.panel + 1) - first
        for k_group, size in code.chunks(count, K_UNROLL, carry=accumulators):
            addresses = self._table.load_iteration(code, tile.inputs, first + k_group, size)
            yield addresses, code.at(tile.weights, k_group * tile.k_group_bytes)


def ungrouped_k_slices(
    context: KernelContext, offsets: np.ndarray, strided_unroll: int, divide: Callable[[int, int], list[range]]
) -> list[KSlice]:
    """Choose the loops of a conv with one conv group. `divide` splits so many iterations of a size into K slices."""
    if len(offsets) <= _MAX_FULLY_UNROLLED_K_GROUPS:
        return [[UnrolledKGroups(0, offsets)]]

    slices: list[KSlice]
    for unroll in (strided_unroll, K_UNROLL):
        looped, leftover = np.split(offsets, [len(offsets) // unroll * unroll])
        strides = np.unique(looped[unroll:] - looped[:-unroll])
        parts = divide(len(looped) // unroll, unroll)
        if len(strides) == 1:
            slices = [[StridedKLoop(part, offsets[:unroll], int(strides[0]))] for part in parts]
            break
    else:
        table = _OffsetTable(context, offsets)
        slices = [[TableKLoop(part, table)] for part in parts]
    slices[-1].append(UnrolledKGroups(len(looped), leftover))
    return slices


def _addresses(pointer: Value, offsets: np.ndarray) -> list[Address]:
    return [Address(pointer, int(offset)) for offset in offsets]
