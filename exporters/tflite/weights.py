"""Writes a layer's weight as int2, int4, int8, float16 or float32, dense or sparse: the encodings that stay fast."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edgekit.exporters.encodings import BLOCK_LENGTH, suits_float16, worth_decoding
from edgekit.exporters.tflite.builder import TfliteBuilder, TfliteTensor
from edgekit.graph import Graph, Node, QParams, Tensor, packing

Arrange = Callable[[np.ndarray], np.ndarray]
"""From PyTorch's order of a weight's axes to the operator's."""

_DENSIFY_BYTES = 400
"""About what a DENSIFY operator and its tensor add to a file."""
_MAX_SPARSE_DENSITY = 0.8
"""A shortcut: above this density, the indices take about as much as the zeros would."""


def packed_bits(graph: Graph, layer: Node) -> int | None:
    """Return the width of an integer layer's weights, if they are smallest packed in a FULLY_CONNECTED."""
    weight = graph[layer.inputs[1]]
    if weight.store_dense:
        return None
    values = weight.quantized_values
    bits = packing.fewest_bits(values, packing.xnnpack_bits(graph, layer))
    may_be_sparse = layer.op == "conv" or graph[layer.output].quantization is None  # see `integer_weight`
    sparse = _smallest_sparse(np.moveaxis(values, 1, -1)) if bits and may_be_sparse else None
    return None if bits and sparse and 8 * sparse.size_bytes < bits * values.size else bits


def integer_weight(builder: TfliteBuilder, weight: Tensor, arrange: Arrange, scale_axis: int) -> TfliteTensor:
    quantized = arrange(weight.quantized_values)
    if weight.store_int4:
        return builder.packed_constant(quantized, 4, weight.qparams)
    if weight.store_dense or quantized.ndim == 2:  # LiteRT cannot load DENSIFY before an int8 FULLY_CONNECTED
        return builder.constant(quantized, weight.quantization, scale_axis)
    if len(weight.shape) == 2 and _smallest_sparse(quantized):
        # Nor before the conv that stands for a linear layer with a float result, unless that conv is all float.
        return float_weight(builder, weight, arrange, scale_axis)
    return _stored(builder, quantized, True, weight.quantization, scale_axis)


def float_weight(builder: TfliteBuilder, weight: Tensor, arrange: Arrange, scale_axis: int) -> TfliteTensor:
    may_encode = not weight.store_dense
    if weight.quantization is not None:
        stored = _stored(builder, arrange(weight.quantized_values), may_encode, weight.quantization, scale_axis)
    elif suits_float16(weight):
        stored = _stored(builder, arrange(weight.values).astype(np.float16), may_encode)
    else:
        return _stored(builder, arrange(weight.values), may_encode)
    version = 5 if weight.quantization else 3  # for per-channel int8, and for float16
    return builder.operator("DEQUANTIZE", [stored], builder.tensor(stored.shape, "float32"), version=version)


@dataclass(frozen=True)
class _CsrEncoding:
    """Compressed sparse rows, of single values or of blocks, in the schema's terms."""

    order: tuple[int, ...]
    """The axes as they are traversed. Rows lie along the last."""
    block_length: int
    segments: np.ndarray
    indices: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, order: tuple[int, ...], block_length: int) -> "_CsrEncoding":
        blocks = values.transpose(order).reshape(-1, values.shape[order[-1]] // block_length, block_length)
        is_nonzero = np.asarray(blocks.any(axis=2))
        segments = np.concatenate([[0], is_nonzero.sum(axis=1).cumsum()])
        return cls(order, block_length, _narrowest(segments), _narrowest(is_nonzero.nonzero()[1]), blocks[is_nonzero])

    @property
    def size_bytes(self) -> int:
        return self.segments.nbytes + self.indices.nbytes + self.values.nbytes + _DENSIFY_BYTES

    def parameters(self, shape: tuple[int, ...]) -> Any:
        def dense(size: int) -> Any:
            return schema.DimensionMetadataT(schema.DimensionType.DENSE, size)

        rows = schema.DimensionMetadataT(
            schema.DimensionType.SPARSE_CSR, 0, *_index_vector(self.segments), *_index_vector(self.indices)
        )
        axes = [*(dense(shape[axis]) for axis in self.order[:-1]), rows]
        if self.block_length == 1:
            return schema.SparsityParametersT(list(self.order), None, axes)
        return schema.SparsityParametersT(
            [*self.order, len(shape)], [self.order[-1]], [*axes, dense(self.block_length)]
        )


def _stored(
    builder: TfliteBuilder, values: np.ndarray, may_encode: bool, qparams: QParams | None = None, axis: int = 0
) -> TfliteTensor:
    sparse = _smallest_sparse(values) if may_encode else None
    if sparse is None:
        return builder.constant(values, qparams, axis)
    # Scales go on the dense tensor only, or they would be stored twice.
    packed = builder.tensor(values.shape, values.dtype.name)
    builder.tensors[packed.index].buffer = builder.buffer(sparse.values.tobytes())
    builder.tensors[packed.index].sparsity = sparse.parameters(values.shape)
    packed = replace(packed, dtype="sparse")  # DENSIFY has only version 1, also for int8
    return builder.operator("DENSIFY", [packed], builder.tensor(values.shape, values.dtype.name, qparams, axis))


def _smallest_sparse(values: np.ndarray) -> _CsrEncoding | None:
    if not 0 < np.count_nonzero(values) < _MAX_SPARSE_DENSITY * values.size:
        return None
    axes = tuple(range(values.ndim))
    # Rows along the outputs have one-byte indices where there are few outputs and many inputs.
    layouts = [(axes, 1), ((*axes[1:], 0), 1)]
    if values.shape[-1] % BLOCK_LENGTH == 0:
        layouts.append((axes, BLOCK_LENGTH))
    best = min(
        (_CsrEncoding.of(values, order, block_length) for order, block_length in layouts),
        key=lambda each: each.size_bytes,
    )
    return best if worth_decoding(best.size_bytes, values.nbytes) else None


def _narrowest(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(next(t for t in (np.uint8, np.uint16, np.int32) if numbers.max() <= np.iinfo(t).max))


def _index_vector(numbers: np.ndarray) -> tuple[int, Any]:
    name = f"{numbers.dtype.name.capitalize()}Vector"
    return getattr(schema.SparseIndexVector, name), getattr(schema, f"{name}T")(numbers)
