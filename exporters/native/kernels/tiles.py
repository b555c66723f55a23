"""How many pixels and planes a conv works on at once."""

from itertools import product
from math import ceil
from typing import NamedTuple

from edgekit.exporters.native.cpus import Cpu
from edgekit.exporters.native.kernels.base import GROUP, LEAST_STRIP_WIDTH
from edgekit.exporters.native.kernels.products import Arithmetic

_MOST_PIXELS, _MOST_PLANES = 16, 8
_BUSY_SUMS = 8
"""Independent sums that it takes to hide the latency of the multipliers."""
CACHED_WEIGHT_BYTES = 16_000


class Tile(NamedTuple):
    pixels: int
    planes: int
    pass_pixels: int
    """Summed in one pass over the weights. The epilogue waits for all the tile's pixels."""


def choose_tile(
    cpu: Cpu,
    arithmetic: Arithmetic,
    *,
    span: int,
    row: int,
    planes: int,
    groups: int,
    steps: int,
    adjacent_pixels: bool,
) -> Tile:
    """The tile with the least estimated time. Tiles cover `span` pixels, and must fit a strip of one `row`."""
    dot, steps = arithmetic.dot, ceil(steps / groups)

    def data_loads(pixels: int) -> int:
        return ceil(pixels / GROUP) if cpu.lane_operands and adjacent_pixels else pixels

    def fits(tile: Tile) -> bool:
        sums = tile.pass_pixels * tile.planes
        if dot.prefers_weights_in_memory and tile.pass_pixels == 1 < span:
            # Only an ungrouped conv takes its weights a stretch at a time.
            cached = groups == 1 or tile.planes * steps * cpu.vector_bytes <= CACHED_WEIGHT_BYTES
            return cached and tile.planes <= 6 and tile.pixels <= 8
        if dot.prefers_weights_in_memory:  # totals are touched once a run, so half of them may live on the stack
            return 1.5 * sums + tile.planes + 2 <= cpu.registers
        data = (ceil(tile.pixels / GROUP) + 2 if cpu.lane_operands else 1) + bool(dot.partial_registers)
        return sums * (1 + dot.partial_registers) + tile.planes + data <= cpu.registers

    def block_cycles(tile: Tile, count: int) -> float:
        sums, loads = tile.pass_pixels * count, count + data_loads(tile.pass_pixels)
        if dot.prefers_weights_in_memory:
            crowded = 1 if count <= 4 and tile.pass_pixels == 1 else 1.08
            step = crowded * (2.25 * sums + tile.pass_pixels) / 3.5
        else:
            step = max(sums, loads, _BUSY_SUMS / (1 + dot.partial_registers)) / 2 + loads / 8
        return (
            tile.pixels // tile.pass_pixels * steps * step + count * (3 * ceil(tile.pixels / GROUP) + tile.pixels) + 4
        )

    def cycles(tile: Tile) -> float:
        whole, rest = divmod(planes, tile.planes)
        return ceil(span / tile.pixels) * (
            whole * block_cycles(tile, tile.planes) + bool(rest) * block_cycles(tile, rest)
        )

    most_pixels = min(row if row >= LEAST_STRIP_WIDTH else span, _MOST_PIXELS)
    sizes = [*product(range(1, most_pixels + 1), range(1, min(max(planes // groups, 1), _MOST_PLANES) + 1))]
    tiles = [Tile(pixels, count, pixels) for pixels, count in sizes]
    tiles += [Tile(pixels, count, 1) for pixels, count in sizes if dot.prefers_weights_in_memory]
    return min(filter(fits, tiles), key=cycles)
