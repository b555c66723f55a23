"""The layers of a TFLite file."""

from collections import defaultdict
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edgekit.exporters.readers import UNPACKING_STEPS, LayerWork, module_of
from edgekit.manifest import MANIFEST_KEY

_OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPE_NAMES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}

_LAYER_OPERATORS = ("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
WEIGHT_INPUTS = {
    **dict.fromkeys((*_LAYER_OPERATORS, "CONV_3D", "CONV_3D_TRANSPOSE", "EMBEDDING_LOOKUP"), slice(1, 2)),
    **dict.fromkeys(("RNN", "SVDF", "UNIDIRECTIONAL_SEQUENCE_RNN"), slice(1, 3)),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": slice(1, 9),
}
"""By operator: the operands that are weights if they are constant."""
_UNCOUNTED_NAME_PARTS = ("CONV_3D", "CUSTOM", "LSTM", "RNN", "STABLEHLO", "SVDF")
"""An operator with one of these in its name may have products inside that are not counted here."""


@dataclass(frozen=True)
class SubgraphOperator:
    name: str
    inputs: list[int]
    output: int
    """Inputs and the first output are indices into its subgraph's `tensors`."""
    options: Any
    module: str


class TfliteReader:
    def __init__(self, path: Path) -> None:
        model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
        self.subgraphs = [TfliteSubgraph(model, graph) for graph in model.subgraphs]
        self._is_edgekits = any(entry.name == MANIFEST_KEY.encode() for entry in model.metadata or ())

    def layer_work(self) -> list[LayerWork] | None:
        """Return each layer's work, or None if the graph has products that are not counted."""
        main, *called = self.subgraphs
        names = {operator.name for operator in main.operators}
        if (called and not self._is_edgekits) or any(part in name for name in names for part in _UNCOUNTED_NAME_PARTS):
            return None
        # edgekit stores the typical shapes. Other tools store an open length as 1, which is right only for the batch.
        if main.has_open_sizes() and not self._is_edgekits:
            return [replace(work, macs=None) for work in main.layer_work(runs=1)]
        return main.layer_work(runs=1) + [work for body in called for work in body.layer_work(body.step_count())]


class TfliteSubgraph:
    def __init__(self, model: Any, graph: Any) -> None:
        self._model, self._graph = model, graph
        self.tensors = graph.tensors or []
        self._names = [(tensor.name or b"").decode(errors="replace") for tensor in self.tensors]
        # edgekit's names end in their operator's position, and stay in the file where an output has a port's name.
        self._names_by_position = {name.rpartition("#")[2]: name for name in self._names if "#" in name}
        stored = enumerate(graph.operators or ())
        self.operators = [self._operator(each, position) for position, each in stored if _integers(each.outputs)]
        self._consumers = defaultdict(list)
        for operator in self.operators:
            for tensor in operator.inputs:
                self._consumers[tensor].append(operator)

    def _operator(self, stored: Any, position: int) -> SubgraphOperator:
        code = self._model.operatorCodes[stored.opcodeIndex]
        # Codes under 127 may be in the older one-byte field alone.
        name = _OPERATOR_NAMES.get(max(code.builtinCode, code.deprecatedBuiltinCode), "CUSTOM")
        inputs, output = _integers(stored.inputs), int(stored.outputs[0])
        node_name = self._names_by_position.get(str(position), self._names[output])
        return SubgraphOperator(name, inputs, output, stored.builtinOptions, module_of(node_name))

    def shape(self, tensor: int) -> list[int]:
        return _integers(self.tensors[tensor].shape)

    def dtype(self, tensor: int) -> str:
        return _TYPE_NAMES[self.tensors[tensor].type]

    def content(self, tensor: int) -> np.ndarray | None:
        """Return a constant's bytes, or None for a tensor that is computed."""
        data = self._model.buffers[self.tensors[tensor].buffer].data
        return data if data is not None and len(data) else None

    def is_unpacked(self, lookup: SubgraphOperator) -> bool:
        operators = [lookup]
        for step in UNPACKING_STEPS:
            operators = [x for each in operators for x in self._consumers[each.output] if x.name.lower() == step]
        return bool(operators)

    def has_open_sizes(self) -> bool:
        return any(-1 in _integers(self.tensors[x].shapeSignature)[1:] for x in self._graph.inputs)

    def step_count(self) -> int:
        """Return how often one of edgekit's loop bodies computes a recurrent step: once for each row that it reads."""
        return next((self.shape(each.inputs[0])[0] for each in self.operators if each.name == "GATHER"), 0)

    def layer_work(self, runs: int) -> list[LayerWork]:
        layers = [operator for operator in self.operators if operator.name in _LAYER_OPERATORS]
        return [LayerWork(runs * self._macs(layer), self._is_int8(layer)) for layer in layers]

    def _macs(self, layer: SubgraphOperator) -> int:
        x, weight = self.shape(_activation(layer)), self.shape(layer.inputs[1])
        outputs = prod(self.shape(layer.output))
        match layer.name:
            case "DEPTHWISE_CONV_2D":  # the weight is (1, height, width, outputs)
                return outputs * prod(weight[1:3])
            case "TRANSPOSE_CONV":  # the weight is (outputs, height, width, inputs)
                return prod(x) * prod(weight[:3])
            case "BATCH_MATMUL":
                is_transposed = layer.options is not None and layer.options.adjX
                return outputs * x[-2 if is_transposed else -1]
            case _:  # the weight has one row for each output channel
                return outputs * prod(weight[1:])

    def _is_int8(self, layer: SubgraphOperator) -> bool:
        """Tell whether the layer's kernel multiplies 8-bit integers.

        Given float input and integer weights, the kernel quantizes its input on each run (dynamic-range quantization).
        Weights that are only stored as integers pass a DEQUANTIZE, so the layer gets floats. Kernels unpack int4
        and int2.
        """
        has_integer_weight = self.dtype(layer.inputs[1]) in ("int8", "uint8", "int4", "int2")
        return has_integer_weight and self.dtype(_activation(layer)) in ("int8", "uint8", "float32")


def _activation(layer: SubgraphOperator) -> int:
    return layer.inputs[2 if layer.name == "TRANSPOSE_CONV" else 0]


def _integers(vector: np.ndarray | None) -> list[int]:
    return [] if vector is None else [int(value) for value in vector]
