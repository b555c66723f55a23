"""Collects the tensors, buffers and operators of one TFLite model and its subgraphs, and packs them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike

from edgekit.exporters.encodings import pack_bits
from edgekit.graph import QParams, Shape
from edgekit.graph.qparams import INT8_OFFSET
from edgekit.graph.sizes import Size, is_open, typical
from edgekit.manifest import TflitePorts

MAX_KERNEL_RANK = 4
"""Every version of LiteRT's kernels takes this many axes. More need a later operator version, or are refused."""

_ALIGNMENT = 16
_SCHEMA_VERSION, _MAX_DEPRECATED_OPCODE = 3, 127
"""From the flatbuffer schema. An opcode is stored twice, and its older field has one byte."""

# The lowest version of each operator that takes int8. Float needs version 1.
_INT8_VERSIONS = {
    "CONV_2D": 3,
    "DEPTHWISE_CONV_2D": 3,
    "FULLY_CONNECTED": 4,
    "RESHAPE": 1,
    "QUANTIZE": 1,
    "LEAKY_RELU": 1,
    "SHAPE": 1,
}
_USUAL_INT8_VERSION = 2
_INT16_VERSIONS = {
    "CONV_2D": 4,
    "DEPTHWISE_CONV_2D": 5,
    "FULLY_CONNECTED": 7,
    "SUB": 5,
    "MUL": 4,
    "MAXIMUM": 4,
    "MINIMUM": 4,
    "TRANSPOSE": 5,
    "RESHAPE": 1,
    "QUANTIZE": 1,
}
_USUAL_INT16_VERSION = 3
_TRANSPOSE_VERSIONS_BY_RANK = {5: 4, 6: 6}
PACKED_PRODUCT_VERSIONS = {4: 12, 2: 14}
"""Of FULLY_CONNECTED, by its weights' bits. int4 came with version 10, but a runtime from before version 12 would
take the first of its scales for all, and give wrong answers."""
_RUNTIMES = ("tflite-runtime 2.14", "LiteRT 1.2", "LiteRT 2.1.2", "LiteRT 2.1.3")
"""Oldest first."""
_CAST_VERSIONS = {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5}
"""By either of its two types."""
_PLAIN_ARITHMETIC = {
    "add": ("ADD", schema.AddOptionsT()),
    "sub": ("SUB", schema.SubOptionsT()),
    "mul": ("MUL", schema.MulOptionsT()),
    "floordiv": ("FLOOR_DIV", None),
    "minimum": ("MINIMUM", None),
    "maximum": ("MAXIMUM", None),
    "floor": ("FLOOR", None),
    "sigmoid": ("LOGISTIC", None),
    "tanh": ("TANH", None),
}
_OPEN_LENGTH = -1
"""In a shape's signature. RESHAPE infers one such length."""


@dataclass(frozen=True)
class TfliteTensor:
    """A tensor of the file."""

    index: int
    shape: Shape
    """With a batch of 1. It may hold open lengths."""
    dtype: str
    quantization: QParams | None = None


def _consecutive_runs(numbers: Sequence[int]) -> list[list[int]]:
    """Split where a number is not its predecessor plus one."""
    starts = np.flatnonzero(np.diff(numbers) != 1) + 1
    return [run.tolist() for run in np.split(np.array(numbers), starts)]


def _oldest_runtime(operator: str, inputs: Sequence[TfliteTensor], output: TfliteTensor) -> str:
    """The later ones were found by running ai-edge-litert's releases. The operators' versions promise too much."""
    if operator == "FULLY_CONNECTED" and inputs[1].dtype in ("int4", "int2"):
        return "LiteRT 1.2" if inputs[1].dtype == "int4" else "LiteRT 2.1.2"
    if operator == "QUANTIZE" and (inputs[0].dtype, output.dtype) == ("int8", "int16"):
        return "LiteRT 2.1.3"
    return _RUNTIMES[0]


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: flatbuffers.Builder) -> int:
        """The schema wants data on 16 bytes, which the generated packer leaves out."""
        if self.data is not None:
            builder.Prep(_ALIGNMENT, self.data.nbytes)
        return super().Pack(builder)


@dataclass
class _Quantization:
    """The schema's `QuantizationParameters`. Equal vectors are stored once, above all the weights' zero points."""

    scale: np.ndarray
    zero_points: np.ndarray
    axis: int
    vector_offsets: dict[tuple[str, bytes], int]

    def Pack(self, builder: flatbuffers.Builder) -> int:
        scale, zero_points = (self._vector(builder, each) for each in (self.scale, self.zero_points))
        schema.QuantizationParametersStart(builder)
        schema.QuantizationParametersAddScale(builder, scale)
        schema.QuantizationParametersAddZeroPoint(builder, zero_points)
        schema.QuantizationParametersAddQuantizedDimension(builder, self.axis)
        return schema.QuantizationParametersEnd(builder)

    def _vector(self, builder: flatbuffers.Builder, values: np.ndarray) -> int:
        key = (values.dtype.name, values.tobytes())
        if key not in self.vector_offsets:
            self.vector_offsets[key] = builder.CreateNumpyVector(values)
        return self.vector_offsets[key]


@dataclass
class _SharedParts:
    """What all subgraphs of a model refer to by number."""

    buffers: dict[bytes, int] = field(default_factory=lambda: {b"": 0})
    opcodes: dict[tuple[str, int], int] = field(default_factory=dict)
    runtime: str = _RUNTIMES[0]
    called_subgraphs: list[Any] = field(default_factory=list)
    """All but the main one."""
    vector_offsets: dict[tuple[str, bytes], int] = field(default_factory=dict)
    """Filled as the model is packed."""


class TfliteBuilder:
    """Builds one subgraph. Given a `caller`, it is a further one of that builder's model."""

    def __init__(self, caller: "TfliteBuilder | None" = None) -> None:
        self.tensors: list[Any] = []
        self.operators: list[Any] = []
        self.module: str = caller.module if caller else ""
        """The user's module that the next operators belong to."""
        self._shared: _SharedParts = caller._shared if caller else _SharedParts()
        self._axes: dict[int, tuple[TfliteTensor, int]] = {}
        """For each open length, the first tensor that has it, and on which axis."""
        self._lengths: dict[int, TfliteTensor] = {}

    @property
    def min_runtime(self) -> str:
        """The oldest release that runs the operators so far."""
        return self._shared.runtime

    def buffer(self, content: bytes) -> int:
        """Equal contents are stored once."""
        return self._shared.buffers.setdefault(content, len(self._shared.buffers))

    def tensor(self, shape: Sequence[int], dtype: str, qparams: QParams | None = None, axis: int = 0) -> TfliteTensor:
        """Add a tensor with a batch of 1, and of the typical size. `axis` is the one along which its scales vary."""
        shape = tuple(abs(length) for length in shape)
        tensor = schema.TensorT(shape=typical(list(shape)), type=getattr(schema.TensorType, dtype.upper()))
        tensor.hasRank = not shape  # or else an empty shape would stand for an unknown one
        if is_open(shape):
            tensor.shapeSignature = [_OPEN_LENGTH if is_open(length) else length for length in shape]
        if qparams is not None:
            shift = INT8_OFFSET if dtype == "int8" and not qparams.is_signed else 0
            zero_points = np.full(qparams.scale.size, qparams.zero_point - shift, np.int64)
            tensor.quantization = _Quantization(qparams.scale.ravel(), zero_points, axis, self._shared.vector_offsets)
        self.tensors.append(tensor)
        return TfliteTensor(len(self.tensors) - 1, shape, dtype, qparams)

    def constant(self, values: np.ndarray, qparams: QParams | None = None, axis: int = 0) -> TfliteTensor:
        value = self.tensor(values.shape, values.dtype.name, qparams, axis)
        self.tensors[value.index].buffer = self.buffer(values.tobytes())
        return value

    def packed_constant(self, values: np.ndarray, bits: int, qparams: QParams) -> TfliteTensor:
        """Add an int4 or int2 weight."""
        value = self.tensor(values.shape, f"int{bits}", qparams)
        self.tensors[value.index].buffer = self.buffer(pack_bits(values.ravel().view(np.uint8), bits).tobytes())
        return value

    def input(self, shape: Sequence[int], dtype: str, qparams: QParams | None = None) -> TfliteTensor:
        return self._computed(self.tensor(shape, dtype, qparams))

    def _computed(self, value: TfliteTensor) -> TfliteTensor:
        """Note that later operators may read this tensor's shape."""
        for axis, length in enumerate(value.shape):
            if is_open(length):
                self._axes.setdefault(length, (value, axis))
        return value

    def integers(self, values: Any) -> TfliteTensor:
        """Add an int32 scalar, vector or matrix. Open lengths in it are computed at run time."""
        if not is_open(values):
            return self.constant(np.asarray(values, np.int32))
        if isinstance(values, Size):
            if values not in self._lengths:
                self._lengths[values] = self._length(values)
            return self._lengths[values]
        return self.stack([self.integers(value) for value in values])

    def _length(self, size: Size) -> TfliteTensor:
        """Read it from a tensor if one has it. LiteRT knows such a length before it runs, and can plan memory."""
        if size not in self._axes:
            return self.arithmetic(size.op, *map(self.integers, size.operands))
        (x, axis), result = self._axes[size], self.tensor((), "int32")
        options = schema.ShapeOptionsT(schema.TensorType.INT32)
        shape = self.operator("SHAPE", [x], self.tensor([len(x.shape)], "int32"), options)
        bounds = [self.integers([value]) for value in (axis, axis + 1, 1)]
        return self.operator("STRIDED_SLICE", [shape, *bounds], result, schema.StridedSliceOptionsT(shrinkAxisMask=1))

    def operand(self, real: ArrayLike, qparams: QParams | None) -> TfliteTensor:
        """Add a constant operand: float, or quantized as an activation is."""
        if qparams is None:
            return self.constant(np.asarray(real, np.float32))
        if qparams.is_16_bit:
            return self.constant(qparams.quantize(real), qparams)
        return self.constant((qparams.quantize(real).astype(np.int16) - INT8_OFFSET).astype(np.int8), qparams)

    def like(self, value: TfliteTensor, shape: Sequence[int] | None = None) -> TfliteTensor:
        """Add a tensor of the same type and quantization."""
        return self.tensor(value.shape if shape is None else shape, value.dtype, value.quantization)

    def operator(
        self, name: str, inputs: Sequence[TfliteTensor], output: TfliteTensor, options: Any = None, version: int = 1
    ) -> TfliteTensor:
        if inputs[0].dtype == "int8":
            version = max(version, _INT8_VERSIONS.get(name, _USUAL_INT8_VERSION))
        elif inputs[0].dtype == "int16" and inputs[0].quantization:
            version = max(version, _INT16_VERSIONS.get(name, _USUAL_INT16_VERSION))
        self._shared.runtime = max(self._shared.runtime, _oldest_runtime(name, inputs, output), key=_RUNTIMES.index)
        operator = schema.OperatorT(
            opcodeIndex=self._shared.opcodes.setdefault((name, version), len(self._shared.opcodes)),
            inputs=[value.index for value in inputs],
            outputs=[output.index],
        )
        if options is not None:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self.tensors[output.index].name = f"{self.module}#{len(self.operators)}"
        self.operators.append(operator)
        return self._computed(output)

    def add_output(self, output: TfliteTensor) -> TfliteTensor:
        """Give the last operator one more output."""
        outputs = self.operators[-1].outputs
        self.tensors[output.index].name = f"{self.tensors[outputs[0]].name}_{len(outputs)}"
        outputs.append(output.index)
        return self._computed(output)

    def reshape(self, x: TfliteTensor, shape: Sequence[int]) -> TfliteTensor:
        if tuple(map(abs, shape)) == x.shape:
            return x
        return self.copy(x, shape)

    def copy(self, x: TfliteTensor, shape: Sequence[int]) -> TfliteTensor:
        """Add a RESHAPE, even if it changes nothing. With one open length at most, it stays on XNNPACK."""
        result = self.like(x, shape)
        if not shape:  # an empty constant would not count as one
            return self.operator("RESHAPE", [x], result, schema.ReshapeOptionsT([]))
        lengths = list(result.shape)
        open_axes = [axis for axis, length in enumerate(lengths) if is_open(length)]
        if open_axes:
            lengths[min(open_axes, key=lambda axis: lengths[axis] in self._axes)] = _OPEN_LENGTH
        return self.operator("RESHAPE", [x, self.integers(lengths)], result)

    def arithmetic(self, op: str, x: TfliteTensor, *others: TfliteTensor | float) -> TfliteTensor:
        """Add an elementwise operator on values that are not quantized. The result has the first operand's shape."""
        name, options = _PLAIN_ARITHMETIC[op]
        operands = [y if isinstance(y, TfliteTensor) else self.constant(np.asarray(y, x.dtype)) for y in others]
        return self.operator(name, [x, *operands], self.like(x), options)

    def concat(self, values: Sequence[TfliteTensor], axis: int) -> TfliteTensor:
        shape = list(values[0].shape)
        shape[axis] = sum(value.shape[axis] for value in values)
        return self.operator("CONCATENATION", values, self.like(values[0], shape), schema.ConcatenationOptionsT(axis))

    def gather(self, x: TfliteTensor, indices: TfliteTensor) -> TfliteTensor:
        """Take rows."""
        return self.operator("GATHER", [x, indices], self.like(x, indices.shape + x.shape[1:]), schema.GatherOptionsT())

    def cast(self, x: TfliteTensor, dtype: str) -> TfliteTensor:
        version = max(_CAST_VERSIONS.get(each, 1) for each in (x.dtype, dtype))
        return self.operator("CAST", [x], self.tensor(x.shape, dtype), version=version)

    def stack(self, values: Sequence[TfliteTensor]) -> TfliteTensor:
        result = self.like(values[0], (len(values), *values[0].shape))
        return self.operator("PACK", values, result, schema.PackOptionsT(len(values)))

    def float_range(self, start: int, stop: int, step: int = 1) -> TfliteTensor:
        if not is_open((start, stop)):
            return self.operand(np.arange(start, stop, step), None)
        result = self.tensor([(stop - start) // step], "int32")
        return self.cast(self.operator("RANGE", [self.integers(x) for x in (start, stop, step)], result), "float32")

    def transpose(self, x: TfliteTensor, perm: Sequence[int]) -> TfliteTensor:
        shape = [x.shape[axis] for axis in perm]
        long_axes = [axis for axis in perm if x.shape[axis] != 1]
        has_constant_shape = sum(map(is_open, shape)) <= 1
        if list(perm) == sorted(perm) or (long_axes == sorted(long_axes) and has_constant_shape):  # no value moves
            return self.reshape(x, shape)
        runs = _consecutive_runs([sorted(long_axes).index(axis) for axis in long_axes])
        if len(perm) > max(len(runs), MAX_KERNEL_RANK):  # axes that stay side by side become one
            lengths = [length for length in x.shape if length != 1]
            input_runs = sorted(runs)
            merged = self.reshape(x, [prod(lengths[axis] for axis in run) for run in input_runs])
            return self.reshape(self.transpose(merged, [input_runs.index(run) for run in runs]), shape)
        version = _TRANSPOSE_VERSIONS_BY_RANK.get(len(perm), 1)
        return self.operator("TRANSPOSE", [x, self.integers(perm)], self.like(x, shape), version=version)

    def as_subgraph(self, inputs: Sequence[TfliteTensor], outputs: Sequence[TfliteTensor]) -> int:
        """Finish a subgraph that an operator calls, and return its number."""
        number = len(self._shared.called_subgraphs) + 1
        self._shared.called_subgraphs.append(self._subgraph(inputs, outputs, f"{self.module}#subgraph{number}"))
        return number

    def _subgraph(self, inputs: Iterable[TfliteTensor], outputs: Iterable[TfliteTensor], name: str) -> Any:
        input_indices, output_indices = ([value.index for value in values] for values in (inputs, outputs))
        self._unchain_shared_reshapes(output_indices)
        return schema.SubGraphT(self.tensors, input_indices, output_indices, self.operators, name)

    def _unchain_shared_reshapes(self, outputs: Sequence[int]) -> None:
        """Let no RESHAPE read the result of another that has further uses.

        Outside XNNPACK, a chain of them shares one buffer. LiteRT counts the uses only of its two ends before it lets
        an operator overwrite that, so the other readers of a tensor in between would get wrong values.
        """
        uses = Counter([*outputs, *(index for operator in self.operators for index in operator.inputs)])
        sources: dict[int, int] = {}
        for operator in self.operators:
            if operator.opcodeIndex == self._shared.opcodes.get(("RESHAPE", 1)):
                while (x := operator.inputs[0]) in sources and uses[x] > 1:
                    operator.inputs[0] = sources[x]
                    uses.update({x: -1, sources[x]: 1})
                sources[operator.outputs[0]] = operator.inputs[0]

    def _name_port(self, value: TfliteTensor, name: str) -> None:
        """An operator is known by its output's name. Where a port takes that place, an unused tensor keeps it."""
        operator_name, self.tensors[value.index].name = self.tensors[value.index].name, name
        if operator_name:
            self.tensors[self.tensor([1], "float32").index].name = operator_name

    def pack(
        self,
        inputs: Mapping[str, TfliteTensor],
        outputs: Mapping[str, TfliteTensor],
        metadata: Mapping[str, bytes],
        ports: TflitePorts | None = None,
    ) -> bytes:
        key, names = (ports.signature, ports.signature_names) if ports else ("serving_default", {})
        for name, value in (*inputs.items(), *outputs.items()):
            self._name_port(value, name)
        buffers = self._shared.buffers
        model = schema.ModelT(
            version=_SCHEMA_VERSION,
            description="edgekit",
            operatorCodes=[_operator_code(name, version) for name, version in self._shared.opcodes],
            subgraphs=[self._subgraph(inputs.values(), outputs.values(), "main"), *self._shared.called_subgraphs],
            signatureDefs=[schema.SignatureDefT(_tensor_maps(inputs, names), _tensor_maps(outputs, names), key)],
            metadata=[schema.MetadataT(name, self.buffer(content)) for name, content in metadata.items()],
        )
        model.buffers = [_AlignedBuffer(np.frombuffer(data, np.uint8) if data else None) for data in buffers]
        packer = flatbuffers.Builder(sum(map(len, buffers)) + 2**20)
        packer.Finish(model.Pack(packer), b"TFL3")
        return bytes(packer.Output())


def _operator_code(name: str, version: int) -> Any:
    opcode = getattr(schema.BuiltinOperator, name)
    return schema.OperatorCodeT(min(opcode, _MAX_DEPRECATED_OPCODE), None, version, opcode)


def _tensor_maps(ports: Mapping[str, TfliteTensor], names: Mapping[str, str]) -> list[Any]:
    return [schema.TensorMapT(names.get(name, name), value.index) for name, value in ports.items()]
