"""How each weight and table is stored in a TFLite file."""

from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from edgekit.exporters.encodings import unpacking_table
from edgekit.exporters.readers.tflite_reader import WEIGHT_INPUTS, SubgraphOperator, TfliteReader, TfliteSubgraph
from edgekit.exporters.readers.weights import StoredWeight, as_four_bits, is_table

_PACKED_BITS = {"int2": 2, "int4": 4, "uint4": 4}


def read_weights(path: Path) -> Iterator[StoredWeight]:
    counted_buffers: set[int] = set()
    for graph in TfliteReader(path).subgraphs:
        decoded_from = {op.output: op.inputs[0] for op in graph.operators if op.name in ("DENSIFY", "DEQUANTIZE")}
        for layer in graph.operators:
            positions = slice(1) if _is_lookup(graph, layer) else WEIGHT_INPUTS.get(layer.name, slice(0))
            for operand in layer.inputs[positions]:
                weight = decoded_from.get(operand, operand)
                weight = decoded_from.get(weight, weight)  # a weight may be both quantized and sparse
                content = graph.content(weight) if weight >= 0 else None  # an optional operand is −1
                if content is not None:
                    yield _described(graph, layer, weight, content, counted_buffers)


def _is_lookup(graph: TfliteSubgraph, layer: SubgraphOperator) -> bool:
    return layer.name == "GATHER" and is_table(graph.shape(layer.inputs[0])) and graph.content(layer.inputs[1]) is None


def _described(
    graph: TfliteSubgraph, layer: SubgraphOperator, index: int, content: np.ndarray, counted_buffers: set[int]
) -> StoredWeight:
    tensor, dtype, count = graph.tensors[index], graph.dtype(index), prod(graph.shape(index))
    if dtype in _PACKED_BITS:
        values = unpacking_table(_PACKED_BITS[dtype])[content].ravel()[:count]
    else:
        values = content.view(dtype if dtype in np.sctypeDict else f"u{max(content.nbytes // count, 1)}")
    content_bytes = 0 if tensor.buffer in counted_buffers else content.nbytes
    counted_buffers.add(tensor.buffer)
    weight = StoredWeight(
        module=layer.module,
        operator=layer.name,
        count=count,
        zeros=count - int(np.count_nonzero(values)),
        encoding=f"sparse {dtype}" if tensor.sparsity else dtype,
        size_bytes=content_bytes + _sparse_index_bytes(tensor),
    )
    return as_four_bits(weight, values) if layer.name == "GATHER" and graph.is_unpacked(layer) else weight


def _sparse_index_bytes(tensor: Any) -> int:
    if not tensor.sparsity:
        return 0
    vectors = [vector for axis in tensor.sparsity.dimMetadata for vector in (axis.arraySegments, axis.arrayIndices)]
    return sum(vector.values.nbytes for vector in vectors if vector)
