"""Convs and linear layers, int8, int16 or float, as loops around the ISA's GEMM microkernel.

M is the output pixels, N the output channels, and K the filter's taps × the input channels (see `k_groups`).

    for each panel of nr output channels:
        for each register tile of mr pixels:         all reuse the panel, from whichever cache it fits in
            accumulators = initial values
            for each K group:                        the microkernel, unrolled `K_UNROLL` times (see `k_loops`)
                accumulators += activations · weights
            epilogue(accumulators)

These are the inner loops of Goto and van de Geijn, Anatomy of high-performance matrix multiplication (2008), except
that activations are read where they lie and never packed, and that K is not blocked. A pixel tile, of mc pixels, is
here just one register tile.

An ISA with few registers may do best with a register tile of one pixel and many channels, as AVX2 does. That loads
every weight again for each pixel, so the weights must come from the L1 cache, and one pixel is too few for an efficient
epilogue. Its tiling then has mc > mr, and the loops are cache-blocked as in BLIS:

    for each panel of nr output channels:
        for each pixel tile of mc pixels:
            for each K slice:                        weights that fit in the L1 cache
                for each register tile of mr pixels:
                    for each K group of the slice:   the sums wait on the stack between slices
                        accumulators += activations · weights
            epilogue(the sums of all mc pixels)

An open number of pixels may not fill its last tile, or even one. Those go through a second copy of the loops, whose
tiles are single pixels.

Few-bit weights (see `codebook`) are decoded one panel at a time, into the thread's workspace, from where all pixel
tiles read them. Where one register tile holds all the pixels, each weight is used once, and is decoded in a register.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np

from edgekit.exporters.native.builder import FunctionBuilder, Int, Value
from edgekit.exporters.native.isa.caches import L2_WEIGHT_BYTES
from edgekit.exporters.native.isa.description import Isa
from edgekit.exporters.native.isa.microkernel import MAX_MC, GemmShape, GemmTiling
from edgekit.exporters.native.kernels.base import KernelContext, RowWindow
from edgekit.exporters.native.kernels.codebook import Codebook
from edgekit.exporters.native.kernels.epilogue import BlockedKernel, Epilogue, EpilogueEmitter, PixelRun, store_runs
from edgekit.exporters.native.kernels.k_groups import ConvFilter, find_k_groups
from edgekit.exporters.native.kernels.k_loops import (
    GroupedKLoop,
    KSlice,
    TileOperands,
    ungrouped_k_slices,
    visited_k_groups,
)
from edgekit.exporters.native.kernels.panels import store_panels
from edgekit.exporters.native.layout import BlockedView, Buffer, repeats, round_up
from edgekit.graph.sizes import is_open, largest, smallest, typical

PixelVectors = list[list[Value]]
"""Sums as [pixel][channel block], one vector each. The microkernel converts them to and from its accumulators."""


class Conv(BlockedKernel):
    def __init__(
        self, name: str, isa: Isa, source: BlockedView, filter: ConvFilter, initial: np.ndarray, epilogue: Epilogue
    ) -> None:
        """`source` must already be padded. `initial` is the int32 value at which each channel's accumulator starts."""
        super().__init__(name, isa, [source], epilogue)
        self.source = source
        self.filter = filter
        self.initial = initial
        self.microkernel = isa.microkernel_for(source.dtype, source.lanes > 1 and repeats(self.target.pixels))
        self.pixel_stride_bytes = source.pixel_bytes * filter.stride[1]
        """From the inputs of one output pixel to those of the next in its row."""

        instruction = self.microkernel.instruction
        k_groups = find_k_groups(instruction, source, filter)
        # The order decides which K groups are summed in one int16, on the ISAs that do so.
        self.k_groups = k_groups.reordered(instruction.order_k_groups(k_groups.weights))
        self.codebook = Codebook.find(filter, instruction.pack_weights(self.k_groups.weights), isa.vector_bytes)
        self._choose_tiling(self.microkernel.choose_tiling)
        self.window = RowWindow(stride=filter.stride[0], extent=filter.extent[0])
        self.weight_bytes = filter.weights_oihw.nbytes
        self.cycles = filter.weights_oihw.size * typical(self.target.pixels) / self.microkernel.macs_per_cycle

    def can_pack_like(self, other: "Conv") -> bool:
        """Return whether the same layer on another ISA has the same packed weights, given the same panel width."""
        is_same_shape = self.microkernel.instruction.channels == other.microkernel.instruction.channels
        return is_same_shape and np.array_equal(self.k_groups.weights, other.k_groups.weights)

    def pack_like(self, other: "Conv") -> None:
        self._choose_tiling(partial(self.microkernel.choose_tiling, nr_blocks=other.tiling.nr_blocks))

    def panels(self) -> list[np.ndarray]:
        """Return each panel's [output channel, K group, kr] weights, with the output channels in their stored order."""
        weights = self.target.arrange(self.k_groups.weights)
        nr_blocks = self.tiling.nr_blocks
        return [np.concatenate(weights[first : first + nr_blocks]) for first in range(0, len(weights), nr_blocks)]

    def _choose_tiling(self, choose: Callable[[GemmShape], GemmTiling]) -> None:
        shape = self._gemm_shape()
        self.tiling, self.workspace = choose(shape), None
        if self.codebook and not self._can_decode_in_registers():
            block_weights = shape.k_groups * self.microkernel.instruction.kr * self.isa.lanes
            self.tiling = choose(replace(shape, max_nr_blocks=max(L2_WEIGHT_BYTES // block_weights, 1)))
            self.workspace = self._panel_workspace(self.codebook)
        tiling = self.tiling
        assert tiling.mc <= min(shape.pixels, MAX_MC), "a pixel tile must fit in its row and any row tile"
        self._needs_single_pixels = is_open(self._pixel_run) and smallest(self.target.width) < tiling.mc
        self.channel_tiles = ceil(len(self.target.blocks) / tiling.nr_blocks)

    def _can_decode_in_registers(self) -> bool:
        """The K loop must advance by whole chunks, and that of a float layer or of a grouped conv does not."""
        takes_whole_chunks = self.microkernel.instruction.is_integer and self.filter.groups == 1
        uses_weights_once = not is_open(self.target.pixels) and self.target.pixels <= self.tiling.mr
        return takes_whole_chunks and uses_weights_once and self.isa.vector_unit.look_up is not None

    def _panel_workspace(self, codebook: Codebook) -> Buffer:
        k_groups = len(self.k_groups)
        if self.filter.groups > 1:
            k_groups = max(len(visited_k_groups(panel)) for panel in self.panels())
        block_bytes = round_up(k_groups * self.microkernel.instruction.kr * self.isa.lanes, codebook.chunk_weights)
        return Buffer(1, self.tiling.nr_blocks, block_bytes, "scratch")

    @property
    def _pixel_run(self) -> int:
        """A pointwise conv's inputs are evenly spaced across rows too, so its tiles may run on into the next row."""
        return self.target.pixels if self.filter.is_pointwise else self.target.width

    def _gemm_shape(self) -> GemmShape:
        # The tiling of an open length must not be chosen for the divisors of its typical value.
        return GemmShape(
            pixels=min(round_up(max(typical(self._pixel_run), 1), MAX_MC), largest(self._pixel_run)),
            pixel_stride_bytes=self.pixel_stride_bytes,
            blocks=len(self.target.blocks),
            conv_groups=self.filter.groups,
            k_groups=ceil(len(self.k_groups) / self.filter.groups),
        )

    def emit(self, context: KernelContext) -> None:
        code, nr_blocks = context.code, self.tiling.nr_blocks
        epilogue = EpilogueEmitter(context, self)
        gemm = _PixelTileEmitter(context, self)

        def emit_panel(panel: Int, blocks: int) -> None:
            of_panel = gemm.prepare_panel(panel, blocks)
            epilogues = [epilogue.for_block(panel * nr_blocks + block, hoists=False) for block in range(blocks)]
            for first_pixel, pixels, inputs in self._pixel_tiles(context):
                sums = gemm.emit(of_panel, pixels, inputs)
                by_block = zip(epilogues, zip(*sums, strict=True), strict=True)
                store_runs([PixelRun(of_block, first_pixel, accumulators) for of_block, accumulators in by_block])

        first_panel, end_panel = context.channel_tiles
        full_panels, remaining_blocks = divmod(len(self.target.blocks), nr_blocks)
        if full_panels:
            for panel in code.range(first_panel, code.min(end_panel, full_panels)):
                emit_panel(panel, nr_blocks)
        if remaining_blocks:  # the last panel is narrower, and has code of its own
            is_ours = code.and_(code.compare(first_panel, "<=", full_panels), code.compare(end_panel, ">", full_panels))
            with code.if_then(is_ours):
                emit_panel(full_panels, remaining_blocks)

    def _pixel_tiles(self, context: KernelContext) -> Iterator[tuple[Int, int, Value]]:
        """Emit the loop over pixel tiles. Yield each one's first output pixel, its size, and the pointer to its inputs.

        The last tile moves back to overlap the one before, as `base` allows.
        """
        code, source = context.code, self.source
        first_row, end_row = context.rows
        if self.filter.is_pointwise:
            for pixel, count in self._tiles_across_rows(code, first_row, end_row):
                yield pixel, count, code.at(context.base(source), pixel * source.pixel_bytes)
            return
        row_stride_bytes = self.filter.stride[0] * source.row_bytes
        for row in code.range(first_row, end_row):
            for column, count in self._tiles_of_row(code):
                offset = row * row_stride_bytes + column * self.pixel_stride_bytes
                yield row * self.target.width + column, count, code.at(context.base(source), offset)

    def _tiles_across_rows(self, code: FunctionBuilder, first_row: Int, end_row: Int) -> Iterator[tuple[Int, int]]:
        width, mc = self.target.width, self.tiling.mc
        end_pixel = end_row * width
        if self._needs_single_pixels:
            yield from self._tiles_and_single_pixels(code, first_row * width, end_pixel)
            return
        last_start = code.max(end_pixel - mc, 0)
        for start in code.range(first_row * width, end_pixel, mc):
            yield code.min(start, last_start), mc

    def _tiles_of_row(self, code: FunctionBuilder) -> Iterator[tuple[Int, int]]:
        width, mc = self.target.width, self.tiling.mc
        if self._needs_single_pixels:
            yield from self._tiles_and_single_pixels(code, 0, code.evaluate(width))
            return
        for start in code.range(0, width, mc):
            yield (start if width % mc == 0 else code.min(start, width - mc)), mc

    def _tiles_and_single_pixels(self, code: FunctionBuilder, first: Int, end: Int) -> Iterator[tuple[Int, int]]:
        """What does not fill a tile goes as single pixels, unless one more tile both fits and is faster."""
        mc = self.tiling.mc
        count = code.max(end - first, 0)
        remainder = count - count // mc * mc
        max_singles = self.microkernel.single_pixels_per_tile(self.tiling, self._gemm_shape())
        takes_singles = code.or_(code.compare(count, "<", mc), code.compare(remainder, "<=", max_singles))
        tiled_end = end - code.choose(takes_singles, remainder, 0)
        for start in code.range(first, tiled_end, mc):
            yield code.min(start, end - mc), mc
        for pixel in code.range(tiled_end, end):
            yield pixel, 1


class _Panel(NamedTuple):
    number: Int
    blocks: int
    weights: Value
    initial: Value | None
    """Both are pointers. A float layer's sums start at zero."""


class _PixelTileEmitter:
    """Stores a conv's packed weights and input offsets as constants, and emits the sums of one pixel tile."""

    def __init__(self, context: KernelContext, conv: Conv) -> None:
        self._code = context.code
        self._conv = conv
        self._microkernel = conv.microkernel
        self._sums_type = conv.microkernel.instruction.accumulator_type(context.code)
        tiling, vector_bytes = conv.tiling, conv.isa.vector_bytes

        offsets = conv.source.block_offsets()[conv.k_groups.blocks] + conv.k_groups.offsets
        grouped = GroupedKLoop(context, offsets, conv.panels()) if conv.filter.groups > 1 else None
        panels = grouped.panels if grouped else conv.panels()
        self._weights = store_panels(context, conv.microkernel, panels, conv.codebook, conv.workspace)
        # A codebook may lack the zero weight of unused lanes. Started at 0, their sums would be slow subnormal floats.
        initial = conv.initial[conv.target.channels]
        self._initial = context.add_table(initial, "int32") if conv.microkernel.instruction.is_integer else None

        self._k_slices: list[KSlice]
        if grouped:
            self._k_slices = [[grouped]]
        else:
            divide = partial(conv.microkernel.k_slices, tiling=tiling, weights=self._weights.packed)
            self._k_slices = ungrouped_k_slices(context, offsets, conv.isa.costs.k_loop_unroll, divide)
        self._spill_area = self._code.stack(tiling.mc * tiling.nr_blocks * vector_bytes, vector_bytes)

    def prepare_panel(self, number: Int, blocks: int) -> _Panel:
        weights, initial = self._weights.fetch_panel(number), self._initial
        if initial is not None:
            initial = self._code.at(initial, number * (self._conv.tiling.nr_blocks * self._conv.isa.vector_bytes))
        return _Panel(number, blocks, weights, initial)

    def emit(self, panel: _Panel, pixels: int, inputs: Value) -> PixelVectors:
        """Emit the sums of a panel's channel blocks, for mc pixels or for one."""
        if pixels > self._conv.tiling.mr:
            return self._emit_cache_blocked(panel, inputs)
        all_of_k = [loop for k_slice in self._k_slices for loop in k_slice]
        return self._emit_register_tile(panel, pixels, inputs, all_of_k)

    def _emit_cache_blocked(self, panel: _Panel, inputs: Value) -> PixelVectors:
        """Emit K slices × register tiles. Each leaves its sums in the spill area, as [pixel, block]."""
        code, conv, tiling = self._code, self._conv, self._conv.tiling
        blocks, vector_bytes = panel.blocks, conv.isa.vector_bytes

        def spill_offsets(first_pixel: Int, pixels: int) -> list[list[Int]]:
            return [
                [first_pixel * (blocks * vector_bytes) + (pixel * blocks + n) * vector_bytes for n in range(blocks)]
                for pixel in range(pixels)
            ]

        def reload(offsets: list[list[Int]]) -> PixelVectors:
            return [[code.read(self._sums_type, self._spill_area, offset) for offset in pixel] for pixel in offsets]

        for number, k_slice in enumerate(self._k_slices):
            # This stays a loop. Unrolled, the tiles would share their loads of weights, and LLVM would spill those.
            for first_pixel in code.range(0, tiling.mc, tiling.mr):
                offsets = spill_offsets(first_pixel, tiling.mr)
                earlier_sums = reload(offsets) if number > 0 else None
                tile_inputs = code.at(inputs, first_pixel * conv.pixel_stride_bytes)
                sums = self._emit_register_tile(panel, tiling.mr, tile_inputs, k_slice, earlier_sums)
                for pixel_sums, pixel_offsets in zip(sums, offsets, strict=True):
                    for vector, offset in zip(pixel_sums, pixel_offsets, strict=True):
                        code.write(vector, self._spill_area, offset)
        return reload(spill_offsets(0, tiling.mc))

    def _emit_register_tile(
        self, panel: _Panel, mr: int, inputs: Value, k_slice: KSlice, earlier_sums: PixelVectors | None = None
    ) -> PixelVectors:
        """Emit one K slice for mr pixels. It adds to `earlier_sums`, or else to the initial values."""
        code, microkernel, weights, blocks = self._code, self._microkernel, self._weights, panel.blocks
        accumulators = microkernel.to_accumulators(code, earlier_sums or [self._initial_sums(panel)] * mr)
        operands = TileOperands(panel.number, inputs, panel.weights, weights.k_group_bytes(blocks))
        for loop in k_slice:
            for addresses, weights_pointer in loop.emit(code, operands, accumulators):
                microkernel.accumulate(
                    code,
                    accumulators,
                    pixels=mr,
                    blocks=blocks,
                    inputs=addresses,
                    pixel_stride_bytes=self._conv.pixel_stride_bytes,
                    weights=weights.packed,
                    load_weights=weights.loader(weights_pointer),
                )
        return microkernel.to_pixel_vectors(code, accumulators, mr, blocks)

    def _initial_sums(self, panel: _Panel) -> list[Value]:
        code, vector_bytes = self._code, self._conv.isa.vector_bytes
        if panel.initial is None:
            return [code.zeros(self._sums_type)] * panel.blocks
        return [code.read(self._sums_type, panel.initial, n * vector_bytes) for n in range(panel.blocks)]
