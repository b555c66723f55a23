"""Collects the nodes and initializers of one ONNX graph."""

from collections.abc import Collection, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from edgekit.graph import Shape
from edgekit.graph.sizes import Size, is_open, smallest

_SIZE_OPERATORS = {"add": "Add", "mul": "Mul", "floordiv": "Div", "minimum": "Min", "maximum": "Max"}


class OnnxBuilder:
    def __init__(self, port_names: Collection[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.value_infos: list[onnx.ValueInfoProto] = []
        self.opset = 13
        """The lowest with per-channel scales. Raise it before using anything newer."""
        self.module = ""
        """The user's module that the next nodes belong to."""
        # Values are named often and read by nobody, so their names are short.
        self._names = (name for name in map("v{:x}".format, count()) if name not in port_names)
        self._constants: dict[tuple[Any, ...], str] = {}
        self._folded: set[str] = set()
        """The values that are known as the file loads."""
        self._shared: dict[tuple[Any, ...], list[str]] = {}
        self._input_axes: dict[int, tuple[str, int]] = {}
        """For each open size, an input and its axis of that length."""
        self._lengths: dict[int, str] = {}

    def declare_input(self, name: str, shape: Shape) -> None:
        for axis, length in enumerate(shape):
            if is_open(length):
                self._input_axes.setdefault(length, (name, axis))

    def constant(self, values: ArrayLike, dtype: Any = None) -> str:
        """Return the name of an initializer. Equal constants are stored once."""
        array = np.asarray(values, dtype)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = next(self._names)
            self.initializers.append(numpy_helper.from_array(array, self._constants[key]))
            self._folded.add(self._constants[key])
        return self._constants[key]

    def integers(self, values: Any) -> str:
        """Return an int64 scalar or vector. Open lengths in it are computed from the inputs' shapes."""
        if not is_open(values):
            return self.constant(values, np.int64)
        if isinstance(values, Size):
            return self.shared_node("Squeeze", self._length(values))[0]
        parts = [self._length(length) for length in values]
        return parts[0] if len(parts) == 1 else self.shared_node("Concat", *parts, axis=0)[0]

    def _length(self, length: int) -> str:
        """Return a vector of one element."""
        if not isinstance(length, Size):
            return self.integers([length])
        if length not in self._lengths:
            self._lengths[length] = self._computed(length)
        return self._lengths[length]

    def _computed(self, size: Size) -> str:
        if size in self._input_axes:
            name, axis = self._input_axes[size]
            return self.node("Gather", *self.shared_node("Shape", name), self.integers([axis]))
        left, right = map(self._length, size.operands)
        if size.op == "floordiv" and min(map(smallest, size.operands)) < 0:  # Div rounds towards zero
            left = self.node("Sub", left, self.node("Mod", left, right))
        return self.node(_SIZE_OPERATORS[size.op], left, right)

    def node(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or next(self._names)
        # Runtimes fuse these two into their neighbours, and fold constants away. Only the other nodes need a name.
        is_fused = op_type in ("QuantizeLinear", "DequantizeLinear")
        if not is_fused and self._folded.issuperset(inputs):
            self._folded.add(output)
        name = None if is_fused or output in self._folded else f"{self.module}#{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def add_output(self) -> str:
        """Give the last node one more output, and return its name."""
        self.nodes[-1].output.append(next(self._names))
        return self.nodes[-1].output[-1]

    def shared_node(self, op_type: str, *inputs: str, output_count: int = 1, **attributes: Any) -> list[str]:
        """Add a node unless this method has added the same one before, and return its outputs."""
        key = (op_type, inputs, *attributes.items())
        if key not in self._shared:
            first = self.node(op_type, *inputs, **attributes)
            self._shared[key] = [first, *(self.add_output() for _ in range(output_count - 1))]
        return self._shared[key]

    def slice(self, x: str, axis: int, start: int, stop: int, step: int = 1) -> str:
        return self.node("Slice", x, *(self.integers([value]) for value in (start, stop, axis, step)))

    def compress(self, x: str, condition: str, count: int) -> str:
        """Keep `count` of a vector's int32s. ONNX Runtime folds no node whose size the file leaves it to find out."""
        kept = self.node("Compress", x, condition, axis=0)
        self.value_infos.append(helper.make_tensor_value_info(kept, onnx.TensorProto.INT32, [count]))
        return kept

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.node("Reshape", x, self.integers(shape))

    def cast(self, x: str, dtype: Any) -> str:
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
