"""Quantized 1×1 convs and linear layers whose weights are mostly zero, in runs of four input channels (1×4 sparsity).

It is a sparse-by-dense matrix product (SpMM), as in Elsen et al., Fast sparse ConvNets (2020). Each run of four
weights is one K group. Every output channel has its own list of non-zero K groups, in compressed sparse row (CSR)
form, and the zeros are neither stored nor multiplied. So a vector's lanes cannot be output channels. They are pixels:

    for each pixel tile:
        transpose its input from [pixel, K group] to [K group, pixel]
        for each output channel block:
            for each of its channels:
                for each non-zero K group of the channel:
                    accumulators[all pixels] += input[K group, all pixels] · broadcast(its four weights)
            transpose the accumulators from [channel, pixel] to [pixel, channel], and run the epilogue

All channels share one loop, which takes `K_UNROLL` K groups at a time as an accumulation group. K groups that are left
over, or that would overflow an int16 together, go through a second loop as *singles*.

Few-bit weights (see `codebook`) are decoded into the workspace, for one output channel block at a time.
"""

from math import ceil
from typing import NamedTuple

import numpy as np

from edgekit.exporters.native.builder import I32, FunctionBuilder, Int, Value
from edgekit.exporters.native.isa.description import Isa
from edgekit.exporters.native.isa.k_order import is_block_sparse
from edgekit.exporters.native.isa.multiply_accumulate import K_UNROLL
from edgekit.exporters.native.isa.vector_unit import LANE_BYTES, LOOKUP_ENTRIES, MAX_LANES
from edgekit.exporters.native.kernels.base import BlockPointers, KernelContext
from edgekit.exporters.native.kernels.codebook import Codebook, IndexDecoder
from edgekit.exporters.native.kernels.epilogue import BlockedKernel, Epilogue, EpilogueEmitter
from edgekit.exporters.native.kernels.k_groups import ConvFilter, find_k_groups
from edgekit.exporters.native.layout import BlockedView, Buffer, item_bytes
from edgekit.graph.sizes import is_open, typical

_EPILOGUE_PIXELS = MAX_LANES
"""In one iteration: whole vectors of them on every ISA."""
_CODEBOOK_VECTOR_BYTES = LOOKUP_ENTRIES
"""The same on every ISA, so that they share the entries. Decoding is too small a part of the work to need more."""


def suits_sparse_kernel(filter: ConvFilter) -> bool:
    is_plain_1x1 = filter.is_pointwise and filter.groups == 1 and not any(filter.pads)
    return is_plain_1x1 and is_block_sparse(filter.weights_oihw[:, :, 0, 0])


class _SparseTables(NamedTuple):
    """Pointers to the CSR matrix. It has one entry for each non-zero K group.

    Its output channels are in their stored order, block × lanes + lane, which includes the unused lanes.
    """

    starts: Value
    """int32: for each channel, the first entry of its full accumulation groups and of its singles. Then the end."""
    input_rows: Value
    """For each entry, its row of the transposed input."""
    weights: Value
    """For each entry, `kr` int8, or their indices into the codebook."""
    initial: Value
    """int32, for each channel."""


class SparseConv(BlockedKernel):
    workspace: Buffer

    def __init__(
        self, name: str, isa: Isa, source: BlockedView, filter: ConvFilter, initial: np.ndarray, epilogue: Epilogue
    ) -> None:
        """`source` must be quantized and contiguous."""
        super().__init__(name, isa, [source], epilogue)
        self.source = source
        self.filter = filter
        self.initial = initial
        self.dot = isa.dot_product
        self.rows = 1  # threads divide the output channels only

        self.k_groups_per_block = isa.lanes // self.dot.kr
        self.k_group_count = len(source.blocks) * self.k_groups_per_block
        self.index_dtype = "uint8" if self.k_group_count <= 256 else "uint16"
        self.tile_pixels = isa.costs.sparse_tile_pixels(self.dot, max(typical(source.pixels), 1), self.k_group_count)
        self.tile_vectors = ceil(self.tile_pixels / isa.lanes)

        self.k_groups = find_k_groups(self.dot, source, filter)
        is_nonzero = np.asarray(self.k_groups.weights.any(2))
        self.codebook = Codebook.find(filter, self.k_groups.weights[is_nonzero], _CODEBOOK_VECTOR_BYTES)
        row_bytes, decoded_bytes = self.tile_vectors * isa.vector_bytes, 0
        if self.codebook:  # a block's entries may start and end anywhere in a chunk
            most_entries = int(self.target.arrange(is_nonzero).sum((1, 2)).max())
            decoded_bytes = most_entries * self.dot.kr + 2 * self.codebook.chunk_weights
        # One row for each K group of the input, one for each output channel of a block, and then its decoded weights.
        workspace_rows = self.k_group_count + isa.lanes + ceil(decoded_bytes / row_bytes)
        self.workspace = Buffer(1, workspace_rows, row_bytes, "scratch")

    def emit(self, context: KernelContext) -> None:
        code, source, lanes = context.code, self.source, self.isa.lanes
        row_bytes = self.workspace.row_bytes
        inputs = context.pointers[self.workspace]  # [K group, pixel], and after it the sums as [channel, pixel]
        sums = code.at(inputs, self.k_group_count * row_bytes)
        epilogue = EpilogueEmitter(context, self)
        source_blocks = BlockPointers(context, source)
        tables = self._add_tables(context)
        decoder = self.codebook and IndexDecoder(context, self.isa.vector_unit, self.codebook)

        for start in code.range(0, source.pixels, self.tile_pixels):
            first_pixel = code.min(start, source.pixels - self.tile_pixels)  # the last tile overlaps the one before
            if is_open(source.pixels):  # with too few, the tile runs on into the room that is kept for larger sizes
                first_pixel = code.max(first_pixel, 0)
            for block in code.range(0, len(source.blocks)):
                block_pixels = code.at(source_blocks[block], first_pixel * source.pixel_bytes)
                block_rows = code.at(inputs, block * (self.k_groups_per_block * row_bytes))
                self._transpose_input(code, block_pixels, block_rows)
            for block in code.range(*context.channel_tiles):
                matrix = tables
                if decoder:
                    matrix = self._decode_block(code, decoder, tables, block, code.at(sums, lanes * row_bytes))
                for lane in code.range(0, lanes):
                    for n, accumulator in enumerate(self._emit_channel(code, matrix, inputs, block * lanes + lane)):
                        code.write(accumulator, sums, lane * row_bytes + n * self.isa.vector_bytes)
                of_block = epilogue.for_block(block)
                for pixel, count in code.chunks(self.tile_pixels, _EPILOGUE_PIXELS):
                    of_block.store(first_pixel + pixel, self._load_by_pixel(code, sums, pixel, count))

    def _decode_block(
        self, code: FunctionBuilder, decoder: IndexDecoder, tables: _SparseTables, block: Int, target: Value
    ) -> _SparseTables:
        """Decode the chunks that hold a block's entries, and return tables that are valid for its channels."""
        codebook = decoder.codebook
        first, end = (code.lookup(tables.starts, 2 * self.isa.lanes * n) * self.dot.kr for n in (block, block + 1))
        first_chunk = first // codebook.chunk_weights
        end_chunk = (end + (codebook.chunk_weights - 1)) // codebook.chunk_weights
        decoder.decode(code.at(tables.weights, first_chunk * codebook.chunk_bytes), end_chunk - first_chunk, target)
        return tables._replace(weights=code.at(target, first_chunk * -codebook.chunk_weights))

    def _load_by_pixel(self, code: FunctionBuilder, sums: Value, first_pixel: Int, pixels: int) -> list[Value]:
        """Load a block's [channel, pixel] sums, and return a vector of channels for each pixel."""
        lanes, row_bytes, sums_type = self.isa.lanes, self.workspace.row_bytes, self.dot.accumulator_type(code)
        start, by_pixel = code.at(sums, first_pixel * LANE_BYTES), []
        for pixel in range(0, pixels, lanes):
            by_channel = [code.read(sums_type, start, pixel * LANE_BYTES + n * row_bytes) for n in range(lanes)]
            by_pixel += self.isa.vector_unit.transpose_lanes(code, by_channel)
        return by_pixel[:pixels]

    def _transpose_input(self, code: FunctionBuilder, source: Value, destination: Value) -> None:
        """Copy one channel block of a tile from [pixel, K group] to [K group, pixel]. A K group moves as one int32.

        The tile is rounded up to whole vectors of pixels, so this may read up to `lanes` − 1 pixels beyond the block.
        """
        vector_bytes, k_groups = self.isa.vector_bytes, self.k_groups_per_block
        int32s = code.vector("int32", self.isa.lanes)
        for vector in code.range(0, self.tile_vectors):
            loaded = [code.read(int32s, source, (vector * k_groups + n) * vector_bytes) for n in range(k_groups)]
            interleaved = code.concat(loaded)
            for k_group in range(k_groups):
                pixels = code.shuffle(interleaved, range(k_group, interleaved.type.count, k_groups))
                code.write(pixels, destination, vector * vector_bytes + k_group * self.workspace.row_bytes)

    def _emit_channel(self, code: FunctionBuilder, tables: _SparseTables, inputs: Value, channel: Int) -> list[Value]:
        """Return one output channel's accumulators for the whole pixel tile. `channel` is in the stored order."""
        isa, operand_type = self.isa, self.dot.operand_type(code)

        def load_entry(entry: Int) -> tuple[Value, Value]:
            """Return the pointer to the entry's row of the input, and its weights in every lane."""
            index = code.read(code.scalar(self.index_dtype), tables.input_rows, entry * item_bytes(self.index_dtype))
            row = code.index(code.zext(index, I32))
            weights = code.splat(code.read(I32, tables.weights, entry * self.dot.kr), isa.lanes)
            return code.at(inputs, row * self.workspace.row_bytes), code.bitcast(weights, operand_type)

        initial = code.read(I32, tables.initial, channel * item_bytes("int32"))
        accumulators = [code.splat(initial, isa.lanes)] * self.tile_vectors
        full_start, singles_start, end = (code.lookup(tables.starts, 2 * channel + n) for n in range(3))
        for start, stop, accumulation_size in ((full_start, singles_start, K_UNROLL), (singles_start, end, 1)):
            for first in code.range(start, stop, accumulation_size, carry=accumulators):
                entries = [load_entry(first + n) for n in range(accumulation_size)]
                for n, accumulator in enumerate(accumulators):
                    operands = [
                        (code.read(operand_type, row, n * isa.vector_bytes), weights) for row, weights in entries
                    ]
                    accumulators[n] = self.dot.accumulate(code, accumulator, operands)
        return accumulators

    def _add_tables(self, context: KernelContext) -> _SparseTables:
        k_groups = self.k_groups
        k_group_in_block = k_groups.offsets // self.dot.kr  # a K group is `kr` bytes
        input_rows = (k_groups.blocks * self.k_groups_per_block + k_group_in_block).ravel()
        weights_by_channel = np.concatenate(self.target.arrange(k_groups.weights))

        starts, entry_rows, entry_weights = [0], [], []
        for weights in weights_by_channel:
            for entries in self._full_and_singles(weights):
                starts.append(starts[-1] + len(entries))
                entry_rows.append(input_rows[entries])
                entry_weights.append(weights[entries])
        packed_weights = np.concatenate(entry_weights).tobytes()
        if self.codebook:
            packed_weights = self.codebook.encode(packed_weights)
        packed_rows = np.concatenate(entry_rows).astype(self.index_dtype).tobytes()
        entries_pointer = context.set_weights(packed_weights + packed_rows)  # ISAs that order them alike share both
        return _SparseTables(
            starts=context.add_table(np.array(starts), "int32"),
            input_rows=context.code.at(entries_pointer, len(packed_weights)),
            weights=entries_pointer,
            initial=context.add_table(self.target.arrange(self.initial), "int32"),
        )

    def _full_and_singles(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Divide one channel's non-zero K groups into those that fill whole accumulation groups, and the rest."""
        nonzero = np.flatnonzero(weights.any(1))
        accumulation_groups = self.dot.accumulation_groups(weights[nonzero], max_size=K_UNROLL)
        full = [members for members in accumulation_groups if len(members) == K_UNROLL]
        full.sort(key=max)  # the order in which they were filled, which walks through the input from start to end
        in_full = [n for members in full for n in members]
        singles = [n for members in accumulation_groups if len(members) < K_UNROLL for n in members]
        return nonzero[in_full], nonzero[singles]
