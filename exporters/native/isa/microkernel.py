"""The GEMM microkernel: the inner loop that keeps a register tile of mr pixels × nr output channels in registers.

    for each K group:
        load the weights of nr channels                     consecutive in the packed weights
        for each pixel of the tile:
            load its kr activations, and broadcast them
            accumulators[pixel, :] += activations · weights

The terms are those of BLIS (Van Zee and van de Geijn, 2015) and XNNPACK. Unlike theirs, mr and nr are not fixed: a
cost model chooses them for each layer. nr is always a whole number of channel blocks. It also chooses BLIS's two cache
block sizes: mc pixels (a *pixel tile*) and kc products (a *K slice*). `kernels.conv` shows the loops over them.

`Microkernel` works for a `MultiplyAccumulate` of any shape. The conv kernel sees only *pixel vectors*, which each hold
one channel block of one pixel, and never the layout of accumulators or of packed weights. An ISA subclasses it to
change the cost model or the loads.

The costs are heuristics in rough cycles. They only rank tiles.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from edgekit.exporters.native.isa.caches import L1_WEIGHT_BYTES
from edgekit.exporters.native.isa.multiply_accumulate import MultiplyAccumulate, PartialSum
from edgekit.exporters.native.isa.segment_loads import Address, SegmentLoads, count_loads
from edgekit.exporters.native.isa.vector_unit import VECTORS_PER_STORE

if TYPE_CHECKING:
    from edgekit.exporters.native.builder import FunctionBuilder, Value

MAX_MC, _MAX_NR_BLOCKS = 16, 8
"""The bounds of the search for a tiling. A heuristic: a longer, thinner tile gains little in 32 registers."""
_MAX_SLOWDOWN_TO_SHARE = 1.15
"""A heuristic: how much slower a layer may be estimated to run, for a library to store its weights only once."""
_ACCUMULATORS_TO_HIDE_LATENCY = 8
"""Two multipliers with a latency of four cycles need this many independent sums to stay busy."""


@dataclass(frozen=True)
class GemmShape:
    """What the choice of a tiling depends on."""

    pixels: int
    """Evenly spaced output pixels that one sequence of pixel tiles covers."""
    pixel_stride_bytes: int
    """Between the inputs of neighbouring output pixels."""
    blocks: int
    """Output channel blocks."""
    conv_groups: int
    k_groups: int
    """For each output channel."""
    max_nr_blocks: int = _MAX_NR_BLOCKS


class GemmTiling(NamedTuple):
    mr: int
    nr_blocks: int
    mc: int
    """The pixels that share one epilogue: a multiple of mr, and usually mr itself. It is at most `MAX_MC`."""


@dataclass(frozen=True)
class PackedWeights:
    """A layer's weights as one *panel* for each nr output channels. Within a panel, K groups are consecutive."""

    panels: list[bytes]
    dtype: str
    block_bytes: int
    """Of one K group of one channel block."""
    accumulation_group_size: int
    block_stride_bytes: int | None = None
    """Set where a panel has all the K groups of one channel block, and then those of the next."""

    def k_group_bytes(self, blocks: int) -> int:
        """Return the distance from one K group to the next, in a panel of so many blocks."""
        return self.block_bytes if self.block_stride_bytes else blocks * self.block_bytes


class Microkernel:
    packs_blocks_apart = False
    """Whether the packed weights are the same for every nr. A register tile then reads one stream for each block."""

    def __init__(self, instruction: MultiplyAccumulate) -> None:
        self.instruction = instruction
        self.vector_unit = instruction.vector_unit
        self._accumulators_per_block = self.vector_unit.lanes // instruction.channels
        self._segment_bytes = instruction.segment_size * np.dtype(instruction.operand_dtype).itemsize
        # A segment of bytes is loaded and broadcast as one integer.
        self._segment_dtype = f"int{8 * self._segment_bytes}" if instruction.is_integer else "float32"
        segments_per_vector = self.vector_unit.vector_bytes // self._segment_bytes
        self._segments_per_load = segments_per_vector if self.vector_unit.multiplies_by_lane else 1

    # Choosing the tiling

    @property
    def macs_per_cycle(self) -> int:
        """A rough peak, at two instructions a cycle."""
        return 2 * self.vector_unit.lanes * self.instruction.kr

    def choose_tiling(self, shape: GemmShape, nr_blocks: int | None = None) -> GemmTiling:
        """Return the tiling with the least estimated time, among those that fit in the registers.

        It has the given `nr_blocks`, unless that would cost too much time.
        """
        feasible = [tiling for tiling in self.candidate_tilings(shape) if self.fits(tiling, shape)]

        def cost(tiling: GemmTiling) -> float:
            return self._layer_cycles(tiling, shape) / (_MAX_SLOWDOWN_TO_SHARE if tiling.nr_blocks == nr_blocks else 1)

        return min(feasible, key=cost)

    def candidate_tilings(self, shape: GemmShape) -> list[GemmTiling]:
        max_mr = min(shape.pixels, MAX_MC)
        blocks_per_conv_group = max(shape.blocks // shape.conv_groups, 1)
        max_nr_blocks = min(blocks_per_conv_group, shape.max_nr_blocks, _MAX_NR_BLOCKS)
        sizes = product(range(1, max_mr + 1), range(1, max_nr_blocks + 1))
        return [GemmTiling(mr, nr_blocks, mc=mr) for mr, nr_blocks in sizes]

    def fits(self, tiling: GemmTiling, shape: GemmShape) -> bool:
        unit, temporaries = self.vector_unit, self.instruction.temporary_registers
        for_sums = self._accumulator_count(tiling.mr, tiling.nr_blocks) * (1 + temporaries)
        for_weights = tiling.nr_blocks * self._accumulators_per_block
        # By lane, the activations of all pixels are loaded at once, and two registers are left for broadcasts.
        for_activations = self._activation_loads(tiling.mr, shape) + 2 if self._segments_per_load > 1 else 1
        for_products = 1 if temporaries else 0
        return for_sums + for_weights + for_activations + for_products <= unit.registers

    def k_group_cycles(self, pixels: int, blocks: int, shape: GemmShape) -> float:
        """Estimate one K group of a register tile. Multiplies and loads, at two a cycle, or latency bound it."""
        multiplies = self._accumulator_count(pixels, blocks)
        activation_loads = self._activation_loads(pixels, shape)
        loads = blocks * self._accumulators_per_block + activation_loads
        latency_bound = _ACCUMULATORS_TO_HIDE_LATENCY / (1 + self.instruction.temporary_registers)
        tie_break = loads / 8  # of equal tiles, prefer that with fewer loads
        return max(multiplies, loads, latency_bound) / 2 + tie_break

    def single_pixels_per_tile(self, tiling: GemmTiling, shape: GemmShape) -> int:
        """Estimate how many pixels can be done one at a time, in the time that one pixel tile takes."""
        single = self._pixel_tile_cycles(tiling._replace(mr=1, mc=1), tiling.nr_blocks, shape)
        return int(self._pixel_tile_cycles(tiling, tiling.nr_blocks, shape) / single)

    def _layer_cycles(self, tiling: GemmTiling, shape: GemmShape) -> float:
        full_panels, remaining_blocks = divmod(shape.blocks, tiling.nr_blocks)
        cycles = full_panels * self._pixel_tile_cycles(tiling, tiling.nr_blocks, shape)
        if remaining_blocks:
            cycles += self._pixel_tile_cycles(tiling, remaining_blocks, shape)
        return ceil(shape.pixels / tiling.mc) * cycles

    def _pixel_tile_cycles(self, tiling: GemmTiling, blocks: int, shape: GemmShape) -> float:
        register_tiles = tiling.mc // tiling.mr
        k_loop = register_tiles * shape.k_groups * self.k_group_cycles(tiling.mr, blocks, shape)
        cycles_per_store, cycles_per_vector, loop_overhead = 3, 1, 4
        epilogue = blocks * (cycles_per_store * ceil(tiling.mc / VECTORS_PER_STORE) + cycles_per_vector * tiling.mc)
        return k_loop + epilogue + loop_overhead

    def _accumulator_count(self, pixels: int, blocks: int) -> int:
        return ceil(pixels / self.instruction.pixels) * blocks * self._accumulators_per_block

    def _activation_loads(self, pixels: int, shape: GemmShape) -> int:
        """Return how many loads bring one K group of so many pixels."""
        stride, size = shape.pixel_stride_bytes, self._segment_bytes
        return count_loads(range(0, pixels * stride, stride), size, self._segments_per_load) * self.instruction.segments

    # Packing weights

    def pack(self, panels: Sequence[np.ndarray], multiple: int = 1) -> PackedWeights:
        """Pack each panel's [output channel, K group, kr] weights.

        Each panel, or each block where those lie apart, is padded to a `multiple` of weights.
        """

        def pack(weights: np.ndarray) -> np.ndarray:
            return np.pad(self.instruction.pack_weights(weights).ravel(), (0, -weights.size % multiple))

        lanes = self.vector_unit.lanes
        is_apart = self.packs_blocks_apart and len({panel.shape[1] for panel in panels}) == 1
        if is_apart:
            packed = [np.stack([pack(block) for block in np.split(panel, len(panel) // lanes)]) for panel in panels]
        else:
            packed = [pack(panel) for panel in panels]
        dtype = packed[0].dtype
        return PackedWeights(
            panels=[panel.tobytes() for panel in packed],
            dtype=dtype.name,
            block_bytes=self.vector_unit.lanes * self.instruction.kr * dtype.itemsize,
            accumulation_group_size=self.instruction.uniform_accumulation_size(panels),
            block_stride_bytes=packed[0][0].nbytes if is_apart else None,
        )

    def k_slices(self, iterations: int, unroll: int, tiling: GemmTiling, weights: PackedWeights) -> list[range]:
        """Divide the K loop's iterations evenly into slices, whose weights stay in L1 between register tiles."""
        if tiling.mc == tiling.mr:
            return [range(iterations)]
        panel_bytes = iterations * unroll * tiling.nr_blocks * weights.block_bytes
        count = max(ceil(panel_bytes / L1_WEIGHT_BYTES), 1)
        return [range(iterations * n // count, iterations * (n + 1) // count) for n in range(count)]

    # Emitting code. Pixel vectors are [pixel][block]. Accumulators are a flat list, to be carried through a loop, in
    # the order [accumulator row, block, part of the block]. For a dot product the two are the same vectors, and the
    # conversions emit nothing. For SMMLA, two pixel vectors (a0 a1 a2 a3) and (b0 b1 b2 b3) are one accumulator row,
    # with the parts (a0 a1 b0 b1) and (a2 a3 b2 b3).

    def to_accumulators(self, code: FunctionBuilder, pixel_vectors: Sequence[Sequence[Value]]) -> list[Value]:
        lanes, instruction = self.vector_unit.lanes, self.instruction
        position_of = np.arange(instruction.pixels * lanes).reshape(instruction.pixels, lanes)  # [pixel, channel]
        accumulators = []
        for pixels in self._accumulator_rows(len(pixel_vectors)):
            for block in range(len(pixel_vectors[0])):
                joined = code.concat([pixel_vectors[pixel][block] for pixel in pixels])
                for part in np.split(position_of, self._accumulators_per_block, axis=1):
                    accumulators.append(code.shuffle(joined, part.ravel()))
        return accumulators

    def to_pixel_vectors(
        self, code: FunctionBuilder, accumulators: Sequence[Value], pixels: int, blocks: int
    ) -> list[list[Value]]:
        per_block, instruction = self._accumulators_per_block, self.instruction
        positions = np.arange(per_block * self.vector_unit.lanes)
        position_of = positions.reshape(per_block, instruction.pixels, -1)  # [part, pixel, channel]

        def pixel_vector(pixel: int, block: int) -> Value:
            row, pixel_in_row = divmod(pixel, instruction.pixels)
            first = (row * blocks + block) * per_block
            parts = code.concat(accumulators[first : first + per_block])
            return code.shuffle(parts, position_of[:, pixel_in_row].ravel())

        return [[pixel_vector(pixel, block) for block in range(blocks)] for pixel in range(pixels)]

    def accumulate(
        self,
        code: FunctionBuilder,
        accumulators: list[Value],
        *,
        pixels: int,
        blocks: int,
        inputs: Sequence[Sequence[Address]],
        pixel_stride_bytes: int,
        weights: PackedWeights,
        load_weights: Callable[[int], Value],
    ) -> None:
        """Emit consecutive K groups, unrolled, and replace `accumulators` by their new values.

        `inputs` is [K group][segment]: the addresses of the first pixel's activations. `load_weights` gives the operand
        so many bytes after the first K group's packed weights. For several K groups, the first one's place in the panel
        must be a multiple of `K_UNROLL`.
        """
        instruction, group_size = self.instruction, weights.accumulation_group_size
        operands_per_k_group = blocks * self._accumulators_per_block
        operand_stride = weights.block_stride_bytes or weights.block_bytes // self._accumulators_per_block

        loads = SegmentLoads(code, self._segment_dtype, self._segments_per_load)
        for first in range(0, len(inputs), group_size):  # one accumulation group
            partials: list[PartialSum | None] = [None] * len(accumulators)
            for k_group, segments in enumerate(inputs[first : first + group_size], first):
                start = k_group * weights.k_group_bytes(blocks)
                weight_operands = [load_weights(start + n * operand_stride) for n in range(operands_per_k_group)]
                for row, activations in enumerate(self._load_activations(loads, segments, pixels, pixel_stride_bytes)):
                    for n, operand in enumerate(weight_operands, row * operands_per_k_group):
                        partials[n] = instruction.multiply(code, accumulators[n], partials[n], activations, operand)
            accumulators[:] = [instruction.finish(code, *pair) for pair in zip(accumulators, partials, strict=True)]

    def _load_activations(
        self, loads: SegmentLoads, segments: Sequence[Address], pixels: int, pixel_stride_bytes: int
    ) -> Iterator[Value]:
        """Yield one K group's activation operand for each accumulator row of a register tile."""
        operand_type = self.instruction.activation_type(loads.code)
        for row in self._accumulator_rows(pixels):
            addresses = [address.plus(pixel * pixel_stride_bytes) for pixel in row for address in segments]
            repeats = operand_type.count // (self.instruction.segment_size * len(addresses))
            yield loads.code.bitcast(loads.gather(addresses * repeats), operand_type)

    def _accumulator_rows(self, pixels: int) -> list[list[int]]:
        """Return the pixels that share each row of accumulators. The last pixel is repeated to fill the last row."""
        size = self.instruction.pixels
        return [[min(first + n, pixels - 1) for n in range(size)] for first in range(0, pixels, size)]
