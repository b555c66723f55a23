"""Writes a layer's weight in its smallest encoding, with the operators that decode it.

They read only constants, so ONNX Runtime folds them away as it loads the file. All are in opset 13.
"""

import numpy as np

from edgekit.exporters import encodings
from edgekit.exporters.encodings import BitPacked, CodebookEncoded, Encoding, HuffmanCoded, HuffmanLevel, PlainValues
from edgekit.exporters.onnx.builder import OnnxBuilder
from edgekit.graph import Tensor
from edgekit.graph.packing import rounded_to_float16, scaled_float16
from edgekit.graph.qparams import INT8_OFFSET

_MAX_SIGNED_WEIGHT = 64
"""Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits: 2 × 255 × 64 fits, and more saturates."""
_MIN_SHORT_VALUES = 64
"""Fewer scales or biases would save no more bytes as float16 than the operators that convert them take."""


def would_saturate(weight: Tensor) -> bool:
    """Whether a product needs this weight as uint8, with a zero point of 128. Only an imported one is so large."""
    return bool(np.abs(weight.quantized_values.astype(np.int16)).max() > _MAX_SIGNED_WEIGHT)


def _integers(weight: Tensor, is_unsigned: bool) -> np.ndarray:
    values = weight.quantized_values
    return (values.astype(np.int16) + INT8_OFFSET).astype(np.uint8) if is_unsigned else values


def integer_weight(builder: OnnxBuilder, weight: Tensor, is_unsigned: bool = False) -> str:
    """Return the name of the weight's int8 values, or of those plus 128."""
    return _stored(builder, weight, _integers(weight, is_unsigned))


def transposed_integer_weight(builder: OnnxBuilder, weight: Tensor, is_unsigned: bool = False) -> str:
    """Return the name of a matrix's 8-bit values, with a column for each output."""
    values = _integers(weight, is_unsigned)
    encoding = PlainValues(values) if weight.store_dense else encodings.smallest_encoding(values.ravel())
    if isinstance(encoding, PlainValues):
        return builder.constant(values.T)
    return builder.node("Transpose", builder.reshape(_decoded(builder, encoding), values.shape))


def float_weight(builder: OnnxBuilder, weight: Tensor) -> str:
    """Return the name of the weight's float32 values, which the file may hold as int8 or float16."""
    if weight.quantization is not None:
        # Not DequantizeLinear, which ONNX Runtime would repeat on every run.
        quantized = builder.cast(integer_weight(builder, weight), np.float32)
        return builder.node("Mul", quantized, builder.constant(weight.quantization.scale))
    if encodings.suits_float16(weight):
        return builder.cast(_stored(builder, weight, weight.values.astype(np.float16)), np.float32)
    return _stored(builder, weight, weight.values)


def scales_and_biases(b: OnnxBuilder, weight: Tensor, quantized_bias: np.ndarray) -> tuple[str, str]:
    """Return the names of an integer layer's scales and int32 biases. The file holds them as float16 if it can."""

    def is_short(values: np.ndarray) -> bool:
        return values.size >= _MIN_SHORT_VALUES and np.array_equal(rounded_to_float16(values), values)

    def from_float16(values: np.ndarray) -> str:
        halves, factor = scaled_float16(values)
        return b.node("Mul", b.cast(b.constant(halves), np.float32), b.constant(factor))

    scale = weight.qparams.scale.ravel()
    if weight.store_dense or not is_short(scale):
        return b.constant(scale), b.constant(quantized_bias)
    bias = b.cast(from_float16(quantized_bias), np.int32) if is_short(quantized_bias) else b.constant(quantized_bias)
    return from_float16(scale), bias


def _stored(b: OnnxBuilder, weight: Tensor, values: np.ndarray) -> str:
    if weight.store_dense:
        return b.constant(values)
    encoding = encodings.smallest_encoding(values.ravel())
    if values.ndim == 4 and values.shape[1] > 1 and values[0, 0].size > 1:
        values_ohwi = values.transpose(0, 2, 3, 1)  # blocks of zeros run along the input channels
        encoding_ohwi = encodings.smallest_encoding(values_ohwi.ravel())
        if encoding_ohwi.size_bytes < encoding.size_bytes:
            return b.node("Transpose", b.reshape(_decoded(b, encoding_ohwi), values_ohwi.shape), perm=[0, 3, 1, 2])
    if isinstance(encoding, PlainValues):
        return b.constant(values)
    return b.reshape(_decoded(b, encoding), values.shape)


def _decoded(b: OnnxBuilder, encoding: Encoding) -> str:
    """Return the name of the decoded values, which are in order but of any shape."""
    if isinstance(encoding, PlainValues):
        return b.constant(encoding.values)
    if isinstance(encoding, CodebookEncoded):
        # ONNX Runtime gathers single values faster from a flat table.
        entries = encoding.entries[:, 0] if encoding.entries.shape[1] == 1 else encoding.entries
        return b.node("Gather", b.constant(entries), _unpacked(b, encoding.indices))
    if isinstance(encoding, HuffmanCoded):
        return _huffman_decoded(b, encoding.levels)
    # Row 0 of the table is a block of zeros. For a set bit, the running count of set bits is its block's row.
    mask = _unpacked(b, encoding.mask)
    rows = b.node("Mul", b.node("CumSum", mask, b.constant(0, np.int32)), mask)
    blocks = b.reshape(_decoded(b, encoding.nonzero_blocks), (-1, encoding.block_length))
    zero_block = b.constant(np.zeros((1, encoding.block_length), encoding.dtype))
    return b.node("Gather", b.node("Concat", zero_block, blocks, axis=0), rows)


def _huffman_decoded(b: OnnxBuilder, levels: list[HuffmanLevel], branches: str | None = None) -> str:
    """Return the values that get to the first of these levels, given the branch that each has come by."""
    level, *deeper = levels
    numbers = _unpacked(b, level.bits)
    if branches:
        numbers = b.node("Add", b.node("Mul", branches, b.constant(2**level.width, np.int32)), numbers)
    if not deeper:
        return b.node("Gather", b.constant(level.entries), numbers)
    # The table has the deeper values in their order, and then the entries, which negative indices reach.
    zero = b.constant(0, np.int32)
    shifted = b.node("Sub", numbers, b.constant(len(level.entries), np.int32))
    # Not GreaterOrEqual: in opset 13 ONNX Runtime cannot infer its shape, and so would decode on every run.
    goes_on = b.node("Greater", shifted, b.constant(-1, np.int32))
    deeper_values = _huffman_decoded(b, deeper, b.compress(shifted, goes_on, deeper[0].bits.count))
    indices = b.node("Where", goes_on, b.node("CumSum", b.cast(goes_on, np.int32), zero, exclusive=1), shifted)
    return b.node("Gather", b.node("Concat", deeper_values, b.constant(level.entries), axis=0), indices)


def _unpacked(b: OnnxBuilder, integers: BitPacked | PlainValues) -> str:
    """Return the name of the integers, as a flat int32 tensor."""
    if isinstance(integers, PlainValues):
        return b.cast(b.constant(integers.values), np.int32)
    total, shift = "", 0
    for width, plane in integers.planes.items():
        table = b.constant(encodings.unpacking_table(width) << shift)
        fields = b.node("Gather", table, b.cast(_decoded(b, plane), np.int32))
        part = b.cast(b.reshape(fields, (-1,)), np.int32)
        total = b.node("Add", total, part) if total else part
        shift += width
    is_padded = integers.count % 8 != 0
    return b.node("Slice", total, b.integers([0]), b.integers([integers.count])) if is_padded else total
