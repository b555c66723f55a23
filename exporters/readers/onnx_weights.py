"""How each weight and table is stored in an ONNX file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.helper import tensor_dtype_to_np_dtype
from onnx.reference import ReferenceEvaluator

from edgekit.exporters.readers import module_of
from edgekit.exporters.readers.onnx_reader import OnnxReader, OnnxScope, weight_names
from edgekit.exporters.readers.weights import StoredWeight, as_four_bits, is_table

_SCALING = {"DequantizeLinear", "Mul", "Cast"}
"""The operators between a weight's quantized or float16 values and its layer."""
_LAYOUT = {"Concat", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_DECODING = _LAYOUT | {"Gather", "Cast", "Mul", "Add", "Sub", "CumSum", "Greater", "Compress", "Where"}
"""The operators that decode sparse, codebook and bit-packed weights, or that rearrange those of another tool."""


@dataclass
class _Decoder:
    """The part of an ONNX graph that computes one constant."""

    graph: OnnxScope
    nodes: dict[str, Any] = field(default_factory=dict)
    """The nodes by their outputs, in running order."""
    initializers: dict[str, Any] = field(default_factory=dict)

    def collect(self, name: str) -> bool:
        """Add all that computes a tensor. Return False if the tensor is not a constant."""
        if name in self.graph.constants:
            self.initializers[name] = self.graph.constants[name]
        elif name not in self.nodes:
            node = self.graph.producers.get(name)
            if node is None or node.op_type not in _DECODING or not all(map(self.collect, node.input)):
                return False
            self.nodes[name] = node
        return True

    def evaluate(self, name: str, opsets: dict[str, int]) -> np.ndarray | None:
        """Return the values, unless they lie outside the file."""
        if any(tensor.external_data for tensor in self.initializers.values()):
            return None
        arrays = {each: onnx.numpy_helper.to_array(tensor) for each, tensor in self.initializers.items()}
        if not self.nodes:
            return arrays[name]
        inputs, outputs = ([onnx.ValueInfoProto(name=each) for each in names] for names in (arrays, [name]))
        graph = onnx.helper.make_graph([*self.nodes.values()], "", inputs, outputs)
        return np.asarray(*ReferenceEvaluator(graph, opsets=opsets).run(None, arrays))

    def encodings(self) -> list[str]:
        """Name the encodings, from the table that the last Gather reads.

        A codebook's table is stored. With a Huffman code it is computed, and Where gives the indices. A sparse
        weight's is computed too, as Concat(zeros, Reshape(nonzero values)), and those may come from a codebook.
        """
        gathers = [node for node in self.nodes.values() if node.op_type == "Gather"]
        if not gathers:
            return []
        table = self.graph.producers.get(gathers[-1].input[0])
        if table is None:
            return ["codebook"]
        indices = self.graph.producers.get(gathers[-1].input[1])
        if indices is not None and indices.op_type == "Where":
            return ["huffman"]
        if not any(node.op_type == "CumSum" for node in self.nodes.values()):
            return ["sparse", "codebook"]
        nonzero_values = self.graph.producers[table.input[1]].input[0]
        return ["sparse"] if nonzero_values in self.initializers else ["sparse", "codebook"]


def read_weights(path: Path) -> Iterator[StoredWeight]:
    file = OnnxReader(path)
    counted: dict[int, onnx.TensorProto] = {}  # by identity, since two branches may use one name
    for graph, node in file.graph.all_nodes():
        for operand in node.input[:1] if _is_lookup(graph, node) else weight_names(node):
            name, decoder = _before_scaling(graph, operand), _Decoder(graph)
            if decoder.collect(name):
                uncounted = {
                    id(tensor): tensor for tensor in decoder.initializers.values() if id(tensor) not in counted
                }
                counted |= uncounted
                size_bytes = sum(map(_stored_bytes, uncounted.values()))
                yield _described(node, decoder, decoder.evaluate(name, file.opsets), size_bytes)


def _described(node: onnx.NodeProto, decoder: _Decoder, values: np.ndarray | None, size_bytes: int) -> StoredWeight:
    described = partial(StoredWeight, module_of(node.name or node.output[0]), node.op_type, size_bytes=size_bytes)
    if node.op_type == "MatMulNBits":
        sizes = {"bits": 4} | {attribute.name: attribute.i for attribute in node.attribute}
        return described(sizes["K"] * sizes["N"], None, f"int{sizes['bits']}")
    if values is None:
        stored = max(decoder.initializers.values(), key=_stored_bytes)
        return described(prod(stored.dims), None, tensor_dtype_to_np_dtype(stored.data_type).name)
    weight = described(values.size, int((values == 0).sum()), " ".join([*decoder.encodings(), values.dtype.name]))
    return as_four_bits(weight, values) if node.op_type == "Gather" and decoder.graph.is_unpacked(node) else weight


def _is_lookup(graph: OnnxScope, node: Any) -> bool:
    if node.op_type != "Gather":
        return False
    table = graph.constants.get(_before_scaling(graph, node.input[0]))
    return table is not None and is_table(table.dims) and not _Decoder(graph).collect(node.input[1])


def _stored_bytes(tensor: Any) -> int:
    return len(tensor.raw_data) or prod(tensor.dims) * tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _before_scaling(graph: OnnxScope, name: str) -> str:
    producer = graph.producers.get(name)
    if producer is not None and producer.op_type in _SCALING:
        return _before_scaling(graph, producer.input[0])
    return name
