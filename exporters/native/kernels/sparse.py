"""1×1 convs and linear layers whose weights are mostly zero in blocks of four input channels.

Here a vector's lanes are pixels, so each output channel follows its own list of blocks, and the zeros are neither
stored nor multiplied. A tile of the input is turned that way first, and the sums are turned back for the epilogue.
"""

from math import ceil

import numpy as np

from edgekit.exporters.native.code import I8, I16, I32, Code, Int, Value
from edgekit.exporters.native.cpus import Cpu
from edgekit.exporters.native.kernels.base import Call, Kernel, runs
from edgekit.exporters.native.kernels.conv import find_steps
from edgekit.exporters.native.kernels.epilogue import Ending, Epilogue, PlaneTable
from edgekit.exporters.native.kernels.products import Arithmetic, Filter
from edgekit.exporters.native.memory import Buffer, Planes
from edgekit.graph.quant import LANE_BUDGET, LANE_RUN, is_block_sparse

_TILE_BYTES = 29_000
"""Of turned input, which should stay in the first-level cache."""


def is_sparse(filter: Filter) -> bool:
    pointwise = (*filter.weights.shape[2:], *filter.stride, filter.groups) == (1,) * 5
    return pointwise and is_block_sparse(filter.weights[:, :, 0, 0])


class SparseConv(Kernel):
    def __init__(
        self, name: str, cpu: Cpu, source: Planes, filter: Filter, initial: np.ndarray, ending: Ending
    ) -> None:
        """The source holds integer codes, in dense planes."""
        self.name, self.cpu, self.source, self.filter, self.ending = name, cpu, source, filter, ending
        self.sources, self.target, self.initial = [source, *ending.operands.values()], ending.target, initial
        self.arithmetic, self.parts = Arithmetic(cpu, source.dtype), len(ending.target.planes)

        self.quads = len(source.planes) * cpu.lanes // 4
        spare = cpu.registers - LANE_RUN - 2 - self.arithmetic.dot.partial_registers
        most_vectors = int(np.clip(_TILE_BYTES // (self.quads * cpu.vector_bytes), 4, min(spare, 14)))
        # The last tile overlaps the one before, and each pays about a vector's worth for reading the lists.
        fewest = ceil(source.pixels / (most_vectors * cpu.lanes))
        tiles = min(range(fewest, 2 * fewest + 1), key=lambda n: n * (ceil(source.pixels / n / cpu.lanes) + 0.8))
        self.tile_pixels = ceil(source.pixels / tiles)
        self.vectors = ceil(self.tile_pixels / cpu.lanes)
        self.workspace = Buffer(1, self.quads + cpu.lanes, self.vectors * cpu.vector_bytes, "scratch")

    def emit(self, call: Call) -> None:
        assert self.workspace
        code, cpu, line = call.code, self.cpu, self.workspace.row_bytes
        turned = call.pointers[self.workspace]
        sums = code.at(turned, self.quads * line)
        epilogue, planes = Epilogue(call, cpu, self.ending), PlaneTable(call, self.source)
        # A longer run widens less often, but leaves more of its places empty.
        options = {run: self._lists(run) for run in (LANE_RUN, 2)}
        run = min(options, key=lambda run: len(options[run][1]) * (2 + 1 / run))
        starts, quads, weights = options[run]
        index = I8 if self.quads <= 256 else I16
        tables = call.table(starts, "int32"), call.table(quads, f"uint{index.width}"), call.table(weights)
        initial = call.table(self.ending.target.spread(self.initial), "int32")

        def sum_channel(slot: Int) -> list[Value]:
            totals = [code.splat(code.read(I32, initial, slot * 4), cpu.lanes)] * self.vectors
            for first in code.range(code.entry(tables[0], slot), code.entry(tables[0], slot + 1), run, totals):
                blocks = []
                for n in range(run):
                    quad = code.index(code.zext(code.read(index, tables[1], (first + n) * (index.width // 8)), I32))
                    weight = code.recast(code.splat(code.read(I32, tables[2], (first + n) * 4), cpu.lanes), I8)
                    blocks.append((code.at(turned, quad * line), weight))
                for n, total in enumerate(totals):
                    steps = [(code.read(self.arithmetic.operand, at, n * cpu.vector_bytes), w) for at, w in blocks]
                    totals[n] = self.arithmetic.run(code, total, steps)
            return totals

        for start in code.range(0, self.source.pixels, self.tile_pixels):
            pixel = code.least(start, self.source.pixels - self.tile_pixels)
            for plane in code.range(0, len(self.source.planes)):
                origin = code.at(planes[plane], pixel * self.source.pixel_bytes)
                self._turn(code, origin, code.at(turned, plane * (cpu.lanes // 4 * line)), line)
            for plane in code.range(*call.parts):
                for lane in code.range(0, cpu.lanes):
                    for n, total in enumerate(sum_channel(plane * cpu.lanes + lane)):
                        code.write(total, sums, lane * line + n * cpu.vector_bytes)
                for first, count in runs(code, self.tile_pixels, cpu.lanes):
                    rows = [code.read(self.arithmetic.total, sums, first * 4 + n * line) for n in range(cpu.lanes)]
                    epilogue.store(plane, pixel + first, _transposed(code, rows)[:count])

    def _turn(self, code: Code, origin: Value, end: Value, line: int) -> None:
        """[pixel, quad] to [quad, pixel]"""
        size, count = self.cpu.vector_bytes, self.cpu.lanes // 4
        for n in code.range(0, self.vectors):
            words = code.join([code.read(self.arithmetic.total, origin, (n * count + k) * size) for k in range(count)])
            for quad in range(count):
                code.write(code.pick(words, range(quad, words.type.count, count)), end, n * size + quad * line)

    def _lists(self, run: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where each lane's blocks start, and every block's quad and weights. Lists are padded to whole runs."""
        steps = find_steps(self.arithmetic, self.source, self.filter)
        quads = np.append(steps.planes * (self.cpu.lanes // 4) + steps.within // 4, 0)
        weights = np.pad(self.ending.target.spread(steps.weights), [(0, 0), (0, 0), (0, 1), (0, 0)])
        weights = weights.reshape(-1, *weights.shape[2:])
        lists = [np.array(self._in_runs(blocks, run), int) for blocks in weights]
        chosen = np.concatenate([blocks[order] for blocks, order in zip(weights, lists, strict=True)])
        return np.cumsum([0, *map(len, lists)]), quads[np.concatenate(lists)], chosen

    def _in_runs(self, blocks: np.ndarray, run: int) -> list[int]:
        """The non-zero blocks, each in the first run whose 16-bit lanes have room for it. −1 is a block of zeros."""
        used = np.flatnonzero(blocks.any(1)).tolist()
        if not self.arithmetic.dot.partial_registers:
            return used + [-1] * (-len(used) % run)
        pairs = blocks[used].reshape(-1, 2, 2).astype(int)
        loads = np.concatenate([pairs.clip(min=0).sum(2), -pairs.clip(max=0).sum(2)], 1).tolist()
        found: list[tuple[list[int], list[int]]] = []
        for block, load in zip(used, loads, strict=True):
            for members, total in found[-8:]:
                if len(members) < run and max(joined := [*map(int.__add__, total, load)]) <= LANE_BUDGET:
                    members.append(block)
                    total[:] = joined
                    break
            else:
                found.append(([block], load))
        return [block for members, _ in found for block in members + [-1] * (run - len(members))]


def _transposed(code: Code, rows: list[Value]) -> list[Value]:
    """A square of words: each 4×4 by zipping twice, and then by swapping ever larger corners."""
    lanes, rows = np.arange(len(rows)), [*rows]
    zipped = lanes // 4 * 4 + lanes % 4 // 2 + lanes % 2 * len(rows)
    for first in [*range(0, len(rows), 4)] * 2:
        pairs = [(rows[first + n], rows[first + n + 2]) for n in (0, 1)]
        rows[first : first + 4] = [code.pick(a, zipped + half, b) for a, b in pairs for half in (0, 2)]
    for size in (1 << bit for bit in range(2, len(rows).bit_length() - 1)):
        lower = np.where(lanes & size, lanes - size + len(rows), lanes)
        for n in lanes[lanes & size == 0]:
            rows[n], rows[n + size] = (code.pick(rows[n], lower + shift, rows[n + size]) for shift in (0, size))
    return rows
