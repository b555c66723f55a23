"""Lossless encodings of a weight's values, and the search for the smallest.

The encoding is found from the values alone, and not from the storage that was asked for. The values say more: a layer
may use fewer levels than its bit width allows, and a model that was pruned, clustered or binarized elsewhere has zeros
or a codebook that no option declares.
"""

from dataclasses import dataclass

import numpy as np

from edgekit.exporters import huffman
from edgekit.graph import Tensor

BLOCK_LENGTH = 4
"""The length of a block of zeros in 1×4 sparsity, and of a product-quantized vector."""

NIBBLE_LEVELS, NIBBLE_OFFSET = 16, 8
"""How many values four bits hold, and what makes a signed one non-negative."""

_MAX_CODEBOOK_ENTRIES = 256
"""An index fits one byte."""
MAX_HUFFMAN_SYMBOLS = 64
"""Only few-bit weights get Huffman codes. They would shrink most int8 weights too, but hide them from other tools."""
_MAX_HUFFMAN_SHARE = 0.8
"""Of the size with fixed-width indices. A heuristic: it takes three times as long to decode, in five times the RAM."""
_DECODER_BYTES = 600
"""About what the operators and tables of one decoding stage add to an ONNX file."""
_MIN_ENCODED_BYTES = 2 * _DECODER_BYTES
_MAX_ENCODED_SHARE = 0.85
"""A heuristic: decoding slows loading and hides the weights from other tools, so it must save more than a little."""
_MAX_MASKED_DENSITY = 0.9
"""A shortcut: above this density, a mask cannot reach `_MAX_ENCODED_SHARE`."""
_PRECHECK_ROWS = 4096
"""A shortcut: an ordinary weight shows too many distinct values in its first rows, which spares sorting them all."""
_MIN_FLOAT16_VALUES = 64
"""A heuristic: fewer would save no more bytes than the conversion's operator takes."""


def worth_decoding(encoded_bytes: float, plain_bytes: int) -> bool:
    return encoded_bytes < _MAX_ENCODED_SHARE * plain_bytes


def suits_float16(weight: Tensor) -> bool:
    """Whether a float weight may be stored as float16, without any loss and with some gain."""
    if weight.store_dense or weight.size < _MIN_FLOAT16_VALUES or weight.values.dtype != np.float32:
        return False
    with np.errstate(over="ignore"):
        return np.array_equal(weight.values.astype(np.float16), weight.values)


def has_four_bits(table: Tensor) -> bool:
    return table.qparams.qmax < NIBBLE_OFFSET


def packed_rows(table: Tensor) -> np.ndarray:
    """Return a 4-bit table as int8, each byte being 16 × high + (low + 8).

    The first half of a row is in the low nibbles, and the second in the high ones. So a row that has been gathered is
    unpacked by a few whole-vector float operators, which every runtime has.
    """
    low, high = np.split(np.pad(table.quantized_values, ((0, 0), (0, table.shape[1] % 2))), 2, axis=1)
    return NIBBLE_LEVELS * high + (low + NIBBLE_OFFSET)


@dataclass(frozen=True)
class PlainValues:
    values: np.ndarray

    @property
    def size_bytes(self) -> int:
        return self.values.nbytes


@dataclass(frozen=True)
class BitPacked:
    """Integers of under 8 bits, split into bit planes of 4, 2 and 1 bits, so that none crosses a byte."""

    planes: "dict[int, Encoding]"
    """The packed bytes of each plane, by its width. The first has the lowest bits."""
    count: int

    @property
    def size_bytes(self) -> int:
        return sum(plane.size_bytes + _DECODER_BYTES for plane in self.planes.values())


@dataclass(frozen=True)
class CodebookEncoded:
    """The values are `entries[indices]`, flattened. An entry is one value or a block of them."""

    entries: np.ndarray
    indices: BitPacked | PlainValues

    @property
    def size_bytes(self) -> int:
        return self.entries.nbytes + self.indices.size_bytes + _DECODER_BYTES


@dataclass(frozen=True)
class HuffmanLevel:
    """As `huffman.Level`, with the values in place of their symbols."""

    width: int
    entries: np.ndarray
    bits: BitPacked


@dataclass(frozen=True)
class HuffmanCoded:
    levels: list[HuffmanLevel]
    """From the root down."""
    size_bytes: int


@dataclass(frozen=True)
class BitmaskEncoded:
    """One bit for each block of values, and the blocks that are not all zero."""

    mask: BitPacked
    block_length: int
    nonzero_blocks: "Encoding"
    dtype: np.dtype

    @property
    def size_bytes(self) -> int:
        return self.mask.size_bytes + self.nonzero_blocks.size_bytes + _DECODER_BYTES


Encoding = PlainValues | CodebookEncoded | HuffmanCoded | BitmaskEncoded


def smallest_encoding(values: np.ndarray) -> Encoding:
    """Encode a flat array."""
    block_lengths = [length for length in (1, BLOCK_LENGTH) if values.size % length == 0]
    with_codebook = [_with_codebook(values, length) for length in block_lengths]
    with_bitmask = [_with_bitmask(values, length, try_codebook=True) for length in block_lengths]
    return _smallest_of(values, *with_codebook, *with_bitmask)


def index_bytes(counts: np.ndarray) -> tuple[float, np.ndarray | None]:
    """Return the size of the indices of symbols with these counts, and their lengths if a Huffman code pays."""
    bits = _index_bits(len(counts))
    fixed_bytes = float(counts.sum()) * bits / 8 + (1 + bits.bit_count()) * _DECODER_BYTES
    if not 2 < len(counts) <= MAX_HUFFMAN_SYMBOLS:
        return fixed_bytes, None
    lengths = huffman.code_lengths(counts)
    coded_bytes = huffman.size_bytes(counts, lengths)
    return (coded_bytes, lengths) if coded_bytes < _MAX_HUFFMAN_SHARE * fixed_bytes else (fixed_bytes, None)


def pack_bits(integers: np.ndarray, bits: int) -> np.ndarray:
    """Return bytes that hold the low 1, 2 or 4 bits of each uint8. A byte has its first value in the lowest bits."""
    per_byte = 8 // bits
    fields = np.pad(integers, (0, -len(integers) % per_byte)) & (2**bits - 1)
    packed: np.ndarray = (fields.reshape(-1, per_byte) << np.arange(0, 8, bits, dtype=np.uint8)).sum(1, dtype=np.uint8)
    return packed


def unpacking_table(bits: int) -> np.ndarray:
    """Return the table whose row b has the integers of this width that are packed in the byte b."""
    return (np.arange(256, dtype=np.uint8)[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)


def _smallest_of(values: np.ndarray, *candidates: Encoding | None) -> Encoding:
    worthwhile = [each for each in candidates if each and worth_decoding(each.size_bytes, values.nbytes)]
    return min(worthwhile, key=lambda each: each.size_bytes, default=PlainValues(values))


def _with_codebook(values: np.ndarray, block_length: int) -> CodebookEncoded | HuffmanCoded | None:
    blocks = np.ascontiguousarray(values).view(f"V{block_length * values.itemsize}")  # each block as one opaque item
    if values.nbytes < _MIN_ENCODED_BYTES or len(np.unique(blocks[:_PRECHECK_ROWS])) > _MAX_CODEBOOK_ENTRIES:
        return None
    if blocks.itemsize <= 8:  # integers sort faster
        blocks = blocks.view(f"u{blocks.itemsize}")
    distinct, inverse = np.unique(blocks, return_inverse=True)
    if len(distinct) > _MAX_CODEBOOK_ENTRIES:
        return None
    entries, indices = distinct.view(values.dtype).reshape(-1, block_length), inverse.astype(np.uint8)
    size_bytes, lengths = index_bytes(np.bincount(indices)) if block_length == 1 else (0, None)
    if lengths is not None:
        levels = [
            HuffmanLevel(width, entries[ending, 0], _bit_packed(bits, width))
            for width, ending, bits in huffman.levels(indices, lengths)
        ]
        return HuffmanCoded(levels[::-1], round(size_bytes))
    bits = _index_bits(len(distinct))
    return CodebookEncoded(entries, PlainValues(indices) if bits == 8 else _bit_packed(indices, bits))


def _index_bits(symbols: int) -> int:
    return max((symbols - 1).bit_length(), 1)


def _with_bitmask(values: np.ndarray, block_length: int, try_codebook: bool) -> BitmaskEncoded | None:
    blocks = values.reshape(-1, block_length)
    is_nonzero = np.asarray(blocks.any(axis=1))
    if values.nbytes < _MIN_ENCODED_BYTES or is_nonzero.mean() > _MAX_MASKED_DENSITY:
        return None
    nonzero = blocks[is_nonzero].ravel()
    codebooks = [_with_codebook(nonzero, length) for length in sorted({1, block_length})] if try_codebook else []
    mask = _bit_packed(is_nonzero.astype(np.uint8), 1)
    return BitmaskEncoded(mask, block_length, _smallest_of(nonzero, *codebooks), values.dtype)


def _bit_packed(integers: np.ndarray, bits: int) -> BitPacked:
    remaining = np.pad(integers, (0, -len(integers) % 8))
    planes: dict[int, Encoding] = {}
    for width in (4, 2, 1):
        if bits & width:
            packed = pack_bits(remaining, width)
            # In a very sparse mask most bytes are zero, so they get a mask of their own.
            planes[width] = _smallest_of(packed, _with_bitmask(packed, 1, try_codebook=False))
            remaining = remaining >> width
    return BitPacked(planes, len(integers))
