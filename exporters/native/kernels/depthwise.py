"""Depthwise convs, int8 or float, on the ISA's dot product.

    accumulator[c, y, x] = initial[c] + Σ over i, j of weights[c, i, j] × input[c, y × stride + i, x × stride + j]

with padding and dilation left out. A dot product sums four adjacent bytes in each lane, and nothing here sums over
channels. So input rows are first transposed, so that each lane holds a *quad*: four neighbouring pixels of its
channel. One dot product then applies up to four taps of a filter row. A quad starts every two or every four pixels,
whichever the ISA's costs favour. For a 3×3 filter at a stride of 1, with a row (a, b, c), it is every two:

    quad 0 = pixels 0 1 2 3     quad 1 = pixels 2 3 4 5
    output 0 = quad 0 · (a b c 0)
    output 1 = quad 0 · (0 a b c)
    output 2 = quad 1 · (a b c 0)
    output 3 = quad 1 · (0 a b c)

Every four would halve the transposes, but some outputs would straddle two quads and take two dot products:

    quad 0 = pixels 0 1 2 3     quad 1 = pixels 4 5 6 7
    output 2 = quad 0 · (0 0 a b) + quad 1 · (c 0 0 0)

Either pattern repeats every four outputs. In a float layer a quad is a single pixel, and nothing is transposed.

This module has the products and the constants. The loops are in `depthwise_ring`, which transposes each quad once and
stores it, and in `depthwise_direct`, which keeps quads in registers and transposes some again.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from math import ceil, log2
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from edgekit.exporters.native.builder import FunctionBuilder, Int, Value
from edgekit.exporters.native.isa.description import Isa
from edgekit.exporters.native.isa.vector_unit import VECTORS_PER_STORE
from edgekit.exporters.native.kernels.base import RowWindow
from edgekit.exporters.native.kernels.epilogue import BlockedKernel, Epilogue
from edgekit.exporters.native.kernels.k_groups import ConvFilter
from edgekit.exporters.native.layout import BlockedView, Buffer
from edgekit.graph.sizes import typical

COLUMN_UNROLL = VECTORS_PER_STORE
"""Output columns in one iteration. They advance by a whole number of quads, so all iterations have the same code."""
_QUAD_STRIDES = (4, 2)
"""The choices for an int8 layer, in pixels. Both divide `COLUMN_UNROLL`."""
_NO_TAP = -1

Taps = tuple[int, ...]
"""For each pixel of a quad, the filter column that multiplies it, or `_NO_TAP`."""


class _Product(NamedTuple):
    """One dot product of one output, which is one K group."""

    filter_row: int
    quad: int
    taps: Taps


class BlockConstants(NamedTuple):
    """What a channel block loads once, before its rows. LLVM spills what exceeds the registers, as for a 5×5 filter."""

    initial: Value
    padding: Value
    """A quad of stored zero points."""
    weights: dict[tuple[int, Taps], Value]
    """By filter row and taps."""


class Depthwise(BlockedKernel):
    window: RowWindow
    workspace: Buffer

    def __init__(
        self,
        name: str,
        isa: Isa,
        source: BlockedView,
        filter: ConvFilter,
        stored_zero_points: np.ndarray,
        initial: np.ndarray,
        epilogue: Epilogue,
    ) -> None:
        """`source` must be contiguous and not padded, with its channels in the same lanes as the target.

        `stored_zero_points` and `initial` have each channel's padding value and the start of its accumulator.
        """
        super().__init__(name, isa, [source], epilogue)
        self.source = source
        self.filter = filter
        self.stored_zero_points = stored_zero_points
        self.initial = initial
        self.dot = isa.dot_product_for(source.dtype)
        self.window = RowWindow(filter.stride[0], filter.pads[0], filter.extent[0])
        self.weights = np.concatenate(self.dot.split_weights(filter.weights_oihw[:, 0]), 1)
        """[channel, filter row, filter column]. Weights that could overflow an int16 are split into two addends. The
        second follows as further filter rows, which read the same input rows."""

        self.quad_stride = min(_QUAD_STRIDES, key=self._cycles_per_iteration) if self.dot.is_integer else 1
        """Pixels from the start of one quad to that of the next."""
        vectors = len(source.blocks) * typical(self.target.pixels)
        self.cycles = self._cycles_per_iteration(self.quad_stride) * vectors / COLUMN_UNROLL
        self.workspace = self._new_workspace()

    @abstractmethod
    def _new_workspace(self) -> Buffer: ...

    @abstractmethod
    def _transposes_per_iteration(self, quad_stride: int) -> float:
        """Return how many quads are transposed for each `COLUMN_UNROLL` outputs."""

    # Planning

    def _quads_read(self, column: int, quad_stride: int) -> list[tuple[int, Taps]]:
        """Return the quads that cover one filter row at this output column, each with its taps."""
        first_pixel = column * self.filter.stride[1]
        tap_at_pixel = {first_pixel + tap * self.filter.dilation[1]: tap for tap in range(self.filter.size[1])}
        quads = []
        while tap_at_pixel:
            quad = min(tap_at_pixel) // quad_stride
            taps = tuple(tap_at_pixel.pop(quad * quad_stride + n, _NO_TAP) for n in range(self.dot.kr))
            quads.append((quad, taps))
        return quads

    def _cycles_per_iteration(self, quad_stride: int) -> float:
        products_per_row = sum(len(self._quads_read(column, quad_stride)) for column in range(COLUMN_UNROLL))
        products = products_per_row * self.filter.size[0]
        transposes = self._transposes_per_iteration(quad_stride)
        return self.isa.costs.depthwise_cycles(self.dot, products, transposes, outputs=COLUMN_UNROLL)

    def _accumulation_groups(self, column: int) -> list[list[_Product]]:
        """Return the products of one output column, in accumulation groups.

        All channels share the code, so products are summed in int16 only where no channel's weights could overflow it.
        """
        quads = self._quads_read(column, self.quad_stride)
        products = [_Product(row, quad, taps) for row in range(self.weights.shape[1]) for quad, taps in quads]
        with_zero_last = np.pad(self.weights, [(0, 0), (0, 0), (0, 1)])  # which `_NO_TAP` indexes
        weights = np.stack([with_zero_last[:, product.filter_row, product.taps] for product in products], 1)
        return [[products[n] for n in members] for members in self.dot.accumulation_groups(weights)]

    def _emit_sum(
        self, code: FunctionBuilder, column: int, load: Callable[[int, int], Value], constants: BlockConstants
    ) -> Value:
        """Return the accumulator of one column of an iteration. `load` gives a quad, by filter row and number."""

        def operands(product: _Product) -> tuple[Value, Value]:
            row = product.filter_row % self.filter.size[0]  # the addends of split weights read the same input rows
            return load(row, product.quad), constants.weights[product.filter_row, product.taps]

        accumulator = constants.initial
        for products in self._accumulation_groups(column):
            accumulator = self.dot.accumulate(code, accumulator, [operands(product) for product in products])
        return accumulator

    # Constants

    @cached_property
    def _channel_values(self) -> np.ndarray:
        """[channel, value]: the filter row by row, and then the padding, unless all channels have the same."""
        values = self.weights.reshape(len(self.weights), -1)
        if self._has_one_padding:
            return values
        return np.column_stack([values, self.stored_zero_points.astype(values.dtype)])

    @property
    def _has_one_padding(self) -> bool:
        return not self.dot.is_integer or len(np.unique(self.stored_zero_points)) == 1

    @property
    def _vector_widths(self) -> list[int]:
        """How many of each channel's values every stored vector has. The last may have fewer than a lane holds."""
        full, remainder = divmod(self._channel_values.shape[1], self.dot.kr)
        return [self.dot.kr] * full + ([2 ** ceil(log2(remainder))] if remainder else [])

    def _pack_constants(self) -> np.ndarray:
        """Return [block, byte]: if quantized a vector of initial sums, and then the vectors of the channels' values."""
        values, widths = self._channel_values, self._vector_widths
        padded = self.source.arrange(np.pad(values, [(0, 0), (0, sum(widths) - values.shape[1])]))
        parts = np.split(padded, np.cumsum(widths[:-1], dtype=int), axis=2)
        if self.dot.is_integer:
            parts.insert(0, self.source.arrange(self.initial).astype("int32"))
        return np.concatenate([np.ascontiguousarray(part).reshape(len(part), -1).view(np.uint8) for part in parts], 1)

    def _load_constants(self, code: FunctionBuilder, pointer: Value) -> BlockConstants:
        sums_type, operand_type = self.dot.accumulator_type(code), self.dot.operand_type(code)
        initial, padding = code.zeros(sums_type), code.zeros(operand_type)
        if self.dot.is_integer:
            initial, pointer = code.read(sums_type, pointer), code.at(pointer, self.isa.vector_bytes)
            if self._has_one_padding:
                padding = code.filled(operand_type, int(self.stored_zero_points[0]))
            else:
                padding = self._load_values(code, pointer, [self._channel_values.shape[1] - 1] * self.dot.kr)
        patterns = {taps for x in range(COLUMN_UNROLL) for _, taps in self._quads_read(x, self.quad_stride)}

        def load_weights(row: int, taps: Taps) -> Value:
            first = row * self.filter.size[1]
            return self._load_values(code, pointer, [tap if tap == _NO_TAP else first + tap for tap in taps])

        rows = range(self.weights.shape[1])
        weights = {(row, taps): load_weights(row, taps) for row in rows for taps in sorted(patterns)}
        return BlockConstants(initial, padding, weights)

    def _load_values(self, code: FunctionBuilder, pointer: Value, numbers: Sequence[int]) -> Value:
        """Shuffle these of each channel's values to its quad. They may come from several stored vectors."""
        kr = self.dot.kr
        lane_starts = np.arange(self.isa.lanes)[:, None] * kr
        vector_of_value, place_of_value = np.divmod(numbers, kr)  # `_NO_TAP` gives the vector −1
        zero = self.isa.lanes * kr  # the first element of the shuffle's second operand, which is all zeros

        def from_vector(vector: int) -> Value:
            places = np.where(vector_of_value == vector, lane_starts + place_of_value, zero)
            return code.shuffle(self._load_stored_vector(code, pointer, vector), places.ravel())

        return reduce(code.or_, map(from_vector, np.unique(vector_of_value[vector_of_value >= 0]).tolist()))

    def _load_stored_vector(self, code: FunctionBuilder, pointer: Value, number: int) -> Value:
        operand_type, offset = self.dot.operand_type(code), number * self.isa.vector_bytes
        width = self._vector_widths[number]
        if width == self.dot.kr:
            return code.read(operand_type, pointer, offset)
        narrow = code.read(code.vector(f"int{8 * width}", self.isa.lanes), pointer, offset)
        # Without the barrier, LLVM would merge this with the shuffles that follow, into ones that cross lanes.
        return code.optimization_barrier(code.bitcast(code.zext(narrow, self.dot.accumulator_type(code)), operand_type))

    # Transposing. `row` points to where quad 0 starts, which may be in the padding.

    def _load_quad(self, code: FunctionBuilder, row: Value, quad: Int) -> Value:
        """Load [pixel, channel] as [channel, pixel]."""
        pixels = code.read(self.dot.operand_type(code), row, quad * (self.quad_stride * self.source.pixel_bytes))
        return self.isa.vector_unit.transpose_bytes(code, pixels) if self.dot.is_integer else pixels

    def _pixels_inside(self, quad: int) -> np.ndarray:
        columns = np.arange(self.dot.kr) + quad * self.quad_stride - self.filter.pads[1]
        return (columns >= 0) & (columns < self.source.width)

    def _load_padded_quad(self, code: FunctionBuilder, row: Value, quad: int, padding: Value) -> Value:
        """Load a quad that may have pixels in the padding. That reads up to three beyond the row, and replaces them."""
        is_inside = self._pixels_inside(quad)
        if not is_inside.any():
            return padding
        loaded = self._load_quad(code, row, quad)
        return blend(code, np.tile(is_inside, self.isa.lanes), loaded, padding)


def blend(code: FunctionBuilder, takes_first: np.ndarray, first: Value, second: Value) -> Value:
    if takes_first.all():
        return first
    # With a mask that it cannot see, LLVM uses one bitwise select.
    mask = code.optimization_barrier(ir.Constant(first.type, (-1 * takes_first).tolist()))
    return code.or_(code.and_(first, mask), code.and_(second, code.not_(mask)))
