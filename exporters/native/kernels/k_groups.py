"""Describes a conv as a GEMM over K = filter taps × input channels, without copying the input (no im2col).

    accumulator[c, pixel] = Σ over K groups g, and r < kr, of weights[c, g, r] × input(pixel, g)[r]

A K group is the `kr` activations that one instruction consumes (see `isa.multiply_accumulate`). They are loaded as
*segments* of adjacent values. A dot product has one segment. There are several only where `kr` exceeds the channels of
a block: an instruction like SMMLA takes eight activations from two blocks of four.

Each segment lies at a constant offset from the pixel's own address, so a list of offsets describes any filter size,
dilation, number of conv groups and order of channels. That is the indirect convolution of Dukhan (2019), with one list
of offsets in place of a list of pointers for each pixel.
"""

from dataclasses import dataclass

import numpy as np

from edgekit.exporters.native.isa.k_order import dense_k_order
from edgekit.exporters.native.isa.multiply_accumulate import MultiplyAccumulate
from edgekit.exporters.native.layout import BlockedView, item_bytes
from edgekit.graph import Shape


@dataclass(frozen=True)
class ConvFilter:
    """A layer's weights, int8, int16 or float32, and how they move over the input. A linear layer is a 1×1 conv."""

    weights_oihw: np.ndarray
    stride: Shape = (1, 1)
    dilation: Shape = (1, 1)
    pads: Shape = (0, 0, 0, 0)
    """Top, left, bottom, right."""
    groups: int = 1
    """Conv groups. `KGroups` covers the inputs of all, with zero weights for those of a channel's other groups."""
    store_dense: bool = False
    """Whether the weights must not be stored as indices into a codebook."""

    @property
    def size(self) -> Shape:
        return self.weights_oihw.shape[2:]

    @property
    def extent(self) -> Shape:
        """The rows and the columns that the dilated filter spans."""
        return tuple(dilation * (taps - 1) + 1 for dilation, taps in zip(self.dilation, self.size, strict=True))

    @property
    def is_pointwise(self) -> bool:
        return self.size == self.stride == (1, 1)


@dataclass(frozen=True)
class KGroups:
    blocks: np.ndarray
    """[K group, segment]: the input channel block that the segment lies in."""
    offsets: np.ndarray
    """[K group, segment]: its offset in bytes within that block, for output pixel 0."""
    weights: np.ndarray
    """[output channel, K group, kr]. They are zero where a segment holds a value that the channel does not use."""

    def __len__(self) -> int:
        return len(self.blocks)

    def reordered(self, order: np.ndarray) -> "KGroups":
        return KGroups(self.blocks[order], self.offsets[order], self.weights[:, order])


def find_k_groups(instruction: MultiplyAccumulate, source: BlockedView, filter: ConvFilter) -> KGroups:
    blocks, offsets, weights = _find_segments(instruction.segment_size, source, filter)

    # The last K group is filled up with segments that have zero weights.
    missing = -len(blocks) % instruction.segments
    blocks, offsets = (np.pad(x, (0, missing), "edge").reshape(-1, instruction.segments) for x in (blocks, offsets))
    weights = np.pad(weights, [(0, 0), (0, missing), (0, 0)]).reshape(len(weights), -1, instruction.kr)

    # A K group whose weights could overflow an int16 by themselves is visited twice, with one addend each time.
    too_large = instruction.overflowing_k_groups(weights)
    addends = instruction.split_weights(weights[:, too_large])
    weights[:, too_large] = addends[0]
    visits = np.concatenate([np.arange(len(blocks)), np.tile(too_large, len(addends) - 1)])
    return KGroups(blocks[visits], offsets[visits], np.concatenate([weights, *addends[1:]], 1))


def _find_segments(size: int, source: BlockedView, filter: ConvFilter) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each segment's channel block and offset, and the weights as [output channel, segment, place in it]."""
    outputs, inputs_per_group, height, width = filter.weights_oihw.shape
    inputs = inputs_per_group * filter.groups

    # Each array here has one entry for each k.
    channel, tap_row, tap_column = np.unravel_index(dense_k_order(inputs, height * width), (inputs, height, width))
    block_of_channel, lane_of_channel = source.locate_channels()
    block, lane = block_of_channel[channel], lane_of_channel[channel]
    row, column = tap_row * filter.dilation[0], tap_column * filter.dilation[1]
    element_bytes = item_bytes(source.dtype)
    row_bytes = source.row_bytes if height > 1 else 0  # only a filter of one row may meet rows of an open length
    value_offset = row * row_bytes + column * source.pixel_bytes + lane * element_bytes

    # Adjacent values are channels of one pixel. In an NCHW image, which has one lane, they are pixels of one row.
    # Either way, a segment starts at every `size`th of them.
    place = (column if source.lanes == 1 else lane) % size
    segment_offset = value_offset - place * element_bytes
    segment, first_k = _number_by_first_appearance(np.stack([block, segment_offset], 1))

    weights = np.zeros((outputs, len(first_k), size), filter.weights_oihw.dtype)
    conv_group, channel_in_group = np.divmod(channel, inputs_per_group)
    for number, group_outputs in enumerate(np.split(np.arange(outputs)[:, None], filter.groups)):
        ks = np.flatnonzero(conv_group == number)
        values = filter.weights_oihw[group_outputs, channel_in_group[ks], tap_row[ks], tap_column[ks]]
        weights[group_outputs, segment[ks], place[ks]] = values
    return block[first_k], segment_offset[first_k], weights


def _number_by_first_appearance(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give equal rows one number, counting in the order in which they appear: c, a, c, b become 0, 1, 0, 2.

    Return each row's number, and for each number the index of its first row.
    """
    _, first_rows, sorted_number = np.unique(rows, return_index=True, return_inverse=True, axis=0)
    first_row_of_each = first_rows[sorted_number]
    first_rows = np.sort(first_rows)
    return np.searchsorted(first_rows, first_row_of_each), first_rows
