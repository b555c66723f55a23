"""Reads a TFLite file from any tool, and runs its operators in torch so that they can be traced."""

import struct
from collections.abc import Collection, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx.traceback import annotate
from torch.utils._pytree import tree_leaves, tree_map

from edgekit.capture import limits, tflite_layers  # noqa: F401  (it fills OPERATORS)
from edgekit.capture.fake_quantization import EIGHT_BIT_TYPES, rounded
from edgekit.capture.locations import UnsupportedOperators
from edgekit.capture.stored import MODEL_ERRORS, StoredModel, named_leaves
from edgekit.capture.stored_cuts import StoredOperator, find_tensors, needed_operators
from edgekit.capture.tflite_arithmetic import with_fused_activation
from edgekit.capture.tflite_flatbuffer import NO_TENSOR, SourceTensor, TfliteFlatbuffer, TfliteOperator
from edgekit.capture.tflite_moves import MOVES
from edgekit.capture.tflite_node import LAYOUTS, OPERATORS, TO_NCHW, Layout, TfliteNode, Value, as_value
from edgekit.capture.tflite_runner import TfliteRunner
from edgekit.capture.tflite_sizes import MAX_SIZE_ELEMENTS, SIZE_READERS, evaluate_sizes
from edgekit.errors import InputError
from edgekit.graph.source_quantization import IntegerPort, SourceQuantization
from edgekit.manifest import MANIFEST_KEY, Manifest, TflitePorts

_DECODERS = ("DEQUANTIZE", "DENSIFY")
_HYBRID_PRODUCTS = ("FULLY_CONNECTED", "BATCH_MATMUL")
"""Given floats and an integer weight, these quantize each row of their input on each call."""
_UNSUPPORTED_TYPES = ("string", "resource", "variant")


def read_tflite(path: Path, cut: Sequence[str] | None = None) -> "TfliteModel":
    """`cut` names the tensors or modules to take as outputs. The operators after them may be any."""
    limits.check_weight_bytes(path.stat().st_size, str(path))
    try:
        return TfliteModel(path, cut)
    except InputError:
        raise
    except (OSError, AttributeError, ArithmeticError, struct.error, *MODEL_ERRORS) as error:
        raise InputError(f"{path} is not a whole TFLite file: {error}") from error


class TfliteModel(StoredModel):
    """A TFLite graph as a module. Its ports have the file's layout, or PyTorch's where edgekit wrote the file."""

    def __init__(self, path: Path, cut: Sequence[str] | None) -> None:
        file = TfliteFlatbuffer(path)
        metadata = file.metadata
        own = Manifest.model_validate_json(metadata[MANIFEST_KEY]) if MANIFEST_KEY in metadata else None
        port_names = {index: file.tensors[index].name for index in (*file.inputs, *file.outputs)}
        transposed = set()
        if own:
            ports = dict(zip((*file.inputs, *file.outputs), own.inputs + own.outputs, strict=True))
            port_names = {index: port.name for index, port in ports.items()}
            transposed = {index for index, port in ports.items() if port.channels_last}
        outputs = {port_names[index]: index for index in file.outputs} if cut is None else _cut(file, cut, path)
        positions, used = _needed(file, tree_leaves(outputs))
        inputs = [index for index in file.inputs if cut is None or index in used]

        def declared(index: int) -> tuple[list[int | None], str]:
            tensor = file.tensors[index]
            shape = [tensor.shape[axis] for axis in TO_NCHW] if index in transposed else [*tensor.shape]
            return shape, "float32" if tensor.qparams else tensor.dtype

        super().__init__(path, {port_names[index]: declared(index) for index in inputs})
        self._tensors, self._inputs, self._outputs, self._cut = file.tensors, inputs, outputs, cut
        self._transposed = transposed - (set() if cut is None else set(file.outputs))
        self.output_names = list(named_leaves(outputs))
        self._operators = self._load_constants(file, [file.operators[position] for position in positions], used)
        self._wanted_nchw = _wanted_nchw(self._operators)
        self._runner = TfliteRunner(path, inputs, tree_leaves(outputs), None if cut is None else positions)

        self.port_types = {name: file.tensors[index].dtype for index, name in port_names.items()}
        self._keep_metadata(metadata)
        self.appended_archive = file.appended_archive
        if own is None:
            self.tflite_ports = self._tflite_ports(file)

    def _load_constants(
        self, file: TfliteFlatbuffer, operators: Sequence[TfliteOperator], used: set[int]
    ) -> list[TfliteOperator]:
        """Decode the constants to their real values, and return the operators that are left."""
        constants = [self._tensors[index] for index in used if file.is_constant(index)]
        limits.check_weight_bytes(sum(4 * prod(tensor.least_shape) for tensor in constants), str(self.path))
        stored = {index: file.stored_values(index) for index in sorted(used) if file.is_constant(index)}
        computing = []
        for operator in operators:
            if operator.name in _DECODERS and operator.inputs[0] in stored:
                source = operator.inputs[0]
                is_dense_only = operator.name == "DENSIFY"
                stored[operator.outputs[0]] = stored[source] if is_dense_only else self._real(source, stored)
            else:
                computing.append(operator)
        self._check_operators(computing, stored)

        read = {*tree_leaves(self._outputs), *(index for operator in computing for index in operator.inputs)}
        dynamic = {operator.inputs[1] for operator in computing if self._is_hybrid(operator)}
        self._small_constants: dict[int, np.ndarray] = {}
        for index in sorted(read & stored.keys()):
            real = self._real(index, stored, index in dynamic)
            # Small constants stay NumPy arrays, since they may be sizes. Float ones are also weights, to be counted.
            if real.size <= MAX_SIZE_ELEMENTS:
                self._small_constants[index] = real
            if real.size > MAX_SIZE_ELEMENTS or (real.dtype.kind == "f" and real.size > 1):
                self.add_weight(str(index), torch.tensor(real))

        for operator in computing:
            if operator.name == "UNIDIRECTIONAL_SEQUENCE_LSTM":
                self._record_joined_gates(operator.inputs[1:5], stored)
                self._record_joined_gates(operator.inputs[5:9], stored)
            if operator.name == "FULLY_CONNECTED" and self._tensors[operator.inputs[1]].dtype in ("int4", "int2"):
                self._quantization().has_packed_products = True
        computed = [*self._inputs, *(index for operator in computing for index in operator.outputs)]
        if any(self._tensors[index].qparams for index in computed):
            self._record_integer_ports()
        return computing

    def _real(self, index: int, stored: dict[int, np.ndarray], is_dynamic: bool = False) -> np.ndarray:
        tensor = self._tensors[index]
        real = tensor.dequantize(stored[index])
        if tensor.scale is not None and stored[index].itemsize == 1:  # a wider one is a bias
            self._quantization().add_constant(real, tensor.scale, is_dynamic)
        return real

    def _record_joined_gates(self, weights: Sequence[int], stored: dict[int, np.ndarray]) -> None:
        """The graph has one weight for an LSTM's four gates, which each have a scale of their own."""
        gates = [(self._tensors[index], stored[index]) for index in weights if index in stored]
        scales = [np.resize(tensor.scale, len(values)) for tensor, values in gates if tensor.scale is not None]
        if len(scales) == len(weights):
            real = np.concatenate([tensor.dequantize(values) for tensor, values in gates])
            self._quantization().add_constant(real, np.concatenate(scales))

    def _quantization(self) -> SourceQuantization:
        self.quantization = self.quantization or SourceQuantization(dynamic_per_row=True)
        return self.quantization

    def _record_integer_ports(self) -> None:
        def integer_ports(names: Sequence[Any], indices: Sequence[int]) -> dict[str, IntegerPort]:
            tensors = {name: self._tensors[index] for name, index in zip(names, indices, strict=True)}
            return {name: IntegerPort(x.dtype, x.qparams) for name, x in tensors.items() if x.qparams}

        self._quantization().inputs = integer_ports([spec.name for spec in self.inputs], self._inputs)
        self._quantization().outputs = integer_ports(self.output_names, tree_leaves(self._outputs))

    def _is_hybrid(self, operator: TfliteOperator) -> bool:
        return operator.name in _HYBRID_PRODUCTS and self._tensors[operator.inputs[0]].dtype == "float32"

    def _check_operators(self, operators: Sequence[TfliteOperator], constants: Collection[int]) -> None:
        problems = []
        defined = {NO_TENSOR, *constants, *self._inputs}
        for operator in operators:
            results = [self._tensors[index] for index in operator.outputs]
            for result in results:
                limits.check_elements(result.least_shape, f"`{result.name}` of {self.path}")
            if operator.name not in (*OPERATORS, *SIZE_READERS):
                problems.append(f"{operator.name}, in {self._location(operator)}")
            elif unsupported := next(filter(None, map(_unsupported_type, results)), None):
                problems.append(f"{operator.name} on {unsupported}, in {self._location(operator)}")
            for index in set(operator.inputs) - defined:
                if not self._tensors[index].is_variable:
                    raise ValueError(f"nothing computes `{self._tensors[index].name}`")
            defined.update(operator.outputs)
        if problems:
            raise UnsupportedOperators(problems)
        if not defined.issuperset(tree_leaves(self._outputs)):
            raise ValueError("nothing computes one of its outputs")

    def _keep_metadata(self, metadata: dict[str, bytes]) -> None:
        for name, content in metadata.items():
            text = content.decode(errors="replace")
            if text.encode() == content and "\0" not in text:
                self.metadata[name] = text
            else:
                self.binary_metadata[name] = content

    def _tflite_ports(self, file: TfliteFlatbuffer) -> TflitePorts:
        key, names = file.signature or ("serving_default", {})
        return TflitePorts(signature=key, signature_names={file.tensors[x].name: name for x, name in names.items()})

    def _location(self, operator: TfliteOperator) -> str:
        return f"the operator that gives `{self._tensors[operator.outputs[0]].name}`"

    def cut(self, names: Sequence[str]) -> "TfliteModel":
        return read_tflite(self.path, tuple(names))

    def run(self, inputs: Sequence[torch.Tensor | np.ndarray]) -> Any:
        """An input that is a NumPy array counts as a constant."""
        known: dict[int, Any] = {int(index): Value(weight) for index, weight in self.named_weights().items()}
        known |= self._small_constants
        for index, x in zip(self._inputs, inputs, strict=True):
            known[index] = x if isinstance(x, np.ndarray) else self._rounded(index, Value(x, index in self._transposed))
        for operator in self._operators:
            try:
                with annotate({"module": _module_path(self._tensors[operator.outputs[0]])}):
                    known.update(zip(operator.outputs, self._run_operator(operator, known), strict=True))
            except NotImplementedError as reason:
                raise UnsupportedOperators([f"{operator.name} {reason}, in {self._location(operator)}"]) from reason

        def output(index: int) -> torch.Tensor:
            value = as_value(known[index])
            return value.nchw if index in self._transposed else value.in_file_layout

        outputs = tree_map(output, self._outputs)
        return outputs if self._cut or len(outputs) > 1 else outputs[self.output_names[0]]

    def _run_operator(self, operator: TfliteOperator, known: dict[int, Any]) -> Sequence[Any]:
        operands = [known.get(index) for index in operator.inputs]
        inputs = [None if index == NO_TENSOR else self._tensors[index] for index in operator.inputs]
        node = TfliteNode(operator, operands, inputs, [self._tensors[index] for index in operator.outputs])
        sizes = evaluate_sizes(node)
        if sizes is not None:
            return sizes
        node.is_nchw = self._works_in_nchw(node)
        results = OPERATORS[operator.name](node)

        values = []
        for index, y in zip(operator.outputs, results if isinstance(results, list | tuple) else [results], strict=True):
            value = y if isinstance(y, Value) else Value(with_fused_activation(node, y), node.is_nchw)
            values.append(value if _keeps_its_integers(node, self._tensors[index]) else self._rounded(index, value))
        return values

    def _works_in_nchw(self, node: TfliteNode) -> bool:
        layout = LAYOUTS[node.operator.name]
        if layout is not Layout.EITHER:
            return layout is Layout.NCHW
        values = [x for x in node.operands if isinstance(x, Value)]
        if max((value.tensor.ndim for value in values), default=0) != 4:
            return False
        return any(value.is_nchw for value in values) or not self._wanted_nchw.isdisjoint(node.operator.outputs)

    def _rounded(self, index: int, value: Value) -> Value:
        qparams = self._tensors[index].qparams
        return value if qparams is None else Value(rounded(value.tensor, qparams), value.is_nchw)

    def run_file(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run the file in LiteRT, so that an export's check would show a fault in an operator's import."""
        stored = []
        for index, x in zip(self._inputs, inputs, strict=True):
            stored.append(self._tensors[index].quantize(np.moveaxis(x, 1, -1) if index in self._transposed else x))
        outputs = []
        for index, y in zip(tree_leaves(self._outputs), self._runner.run(stored), strict=True):
            real = self._tensors[index].dequantize(y)
            outputs.append(np.moveaxis(real, -1, 1) if index in self._transposed else real)
        return outputs


def _stored_operators(file: TfliteFlatbuffer) -> list[StoredOperator]:
    def names(indices: Sequence[int]) -> list[str]:
        return [file.tensors[index].name for index in indices if index != NO_TENSOR]

    modules = [_module_path(file.tensors[x.outputs[0]]) if x.outputs else "" for x in file.operators]
    return [
        StoredOperator("", module, names(x.inputs), names(x.outputs), x.name in SIZE_READERS)
        for x, module in zip(file.operators, modules, strict=True)
    ]


def _cut(file: TfliteFlatbuffer, names: Sequence[str], path: Path) -> dict[str, Any]:
    """Return the index or indices of the tensors behind each name."""
    inputs, outputs = ([file.tensors[index].name for index in ports] for ports in (file.inputs, file.outputs))
    indices = {tensor.name: index for index, tensor in enumerate(file.tensors)}
    return tree_map(indices.__getitem__, find_tensors(_stored_operators(file), inputs, outputs, names, str(path)))


def _needed(file: TfliteFlatbuffer, outputs: Sequence[int]) -> tuple[list[int], set[int]]:
    """Return the positions of the operators that compute these tensors, and all tensors that they read."""
    positions, names = needed_operators(_stored_operators(file), [file.tensors[index].name for index in outputs])
    return positions, {index for index, tensor in enumerate(file.tensors) if tensor.name in names}


def _wanted_nchw(operators: Sequence[TfliteOperator]) -> set[int]:
    """Return the tensors that reach an operator on NCHW, so that an input is transposed before it is padded."""
    wanted = set[int]()
    for operator in reversed(operators):
        layout = LAYOUTS.get(operator.name)
        if layout is Layout.NCHW or (layout is Layout.EITHER and not wanted.isdisjoint(operator.outputs)):
            wanted.update(operator.inputs)
    return wanted


def _unsupported_type(result: SourceTensor) -> str | None:
    if result.scale is not None and (result.dtype not in EIGHT_BIT_TYPES or result.scale.size > 1):
        return f"quantized {result.dtype} activations"
    return result.dtype if result.dtype in _UNSUPPORTED_TYPES else None


def _keeps_its_integers(node: TfliteNode, result: SourceTensor) -> bool:
    """A second rounding would change nothing, and would keep a padding from folding into its conv."""
    source = node.inputs[1 if node.operator.name == "SPLIT" else 0]
    if node.operator.name not in MOVES or source is None or source.scale is None or source.scale.size > 1:
        return False
    return bool(source.qparams and result.qparams and source.qparams.equals(result.qparams))


def _module_path(result: SourceTensor) -> str:
    """Return the module that an operator came from, by the name of its result.

    That is `model.conv` for `model/conv/Relu;model/conv/BiasAdd`, as TensorFlow names a fused operator's, and
    `features.0` for `features.0#7`, as edgekit does.
    """
    name = result.name.partition(";")[0].partition("#")[0]
    return (name.rpartition("/")[0] or name).replace("/", ".")
