"""Tensors, nodes and the graph.

Tensors and nodes are immutable and refer to each other by name. A pass takes a graph and returns a new one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edgekit.graph import sizes
from edgekit.graph.ops import OPS, UNBOUNDED, Interval, Kind, Shape, size
from edgekit.graph.qparams import QParams
from edgekit.manifest import OpenSize

NO_CLIP = UNBOUNDED


@dataclass(frozen=True, eq=False)
class Tensor:
    """An activation, which is computed at run time, or a constant, which has `data`."""

    name: str
    shape: Shape
    dtype: str = "float32"
    """The type of the real values. A quantized tensor is still "float32"."""
    data: np.ndarray | None = None
    """A constant's real values. If it is quantized, they are already rounded to what `quantization` represents."""
    quantization: QParams | None = None
    store_dense: bool = False
    """Files must store this constant value by value, for a runtime that decodes nothing. Otherwise each exporter takes
    the smallest lossless encoding that its format has."""
    store_int4: bool = False
    """Although it is dense, this conv's weight has two values to a byte, which TFLite Micro reads."""

    @property
    def size(self) -> int:
        return size(self.shape)

    @property
    def channel_axis(self) -> int:
        return 1 if len(self.shape) == 4 else len(self.shape) - 1

    @property
    def channels(self) -> int:
        """The length of the channel axis, or 1 if there is none, or it is the batch, or it is open."""
        length = self.shape[self.channel_axis] if self.shape else 1
        return 1 if sizes.is_open(length) else max(length, 1)

    @property
    def open_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, length in enumerate(self.shape) if sizes.is_open(length))

    @property
    def values(self) -> np.ndarray:
        assert self.data is not None, f"{self.name} is not a constant"
        return self.data

    @property
    def qparams(self) -> QParams:
        assert self.quantization is not None, f"{self.name} is not quantized"
        return self.quantization

    @property
    def quantized_values(self) -> np.ndarray:
        return self.qparams.quantize(self.values)

    @property
    def stored_values(self) -> np.ndarray:
        """The values that a file holds: quantized if the constant is, and otherwise real."""
        return self.quantized_values if self.quantization else self.values

    def along_channels(self, values: np.ndarray) -> np.ndarray:
        """Reshape one value per channel so that it broadcasts against this tensor."""
        return values.reshape([-1 if axis == self.channel_axis else 1 for axis in range(len(self.shape))])


@dataclass(frozen=True, eq=False)
class Node:
    """One operator of `OPS`, with one output."""

    op: str
    inputs: tuple[str, ...]
    output: str
    """Also the node's name: the user's module path, `#`, and a suffix."""
    attrs: dict[str, Any] = field(default_factory=dict)
    """The operator's keyword arguments."""
    clip: Interval = NO_CLIP
    """A fused activation, such as (0, 6) for ReLU6. It applies before the result is quantized."""
    synthetic: bool = False
    """A conv that stands for average pooling or a per-channel scale and shift, and is no layer of the source model.
    It adds nothing to the model's MAC count, and its weights are neither compressed nor trained."""

    @property
    def module(self) -> str:
        return self.output.rpartition("#")[0]

    @property
    def kind(self) -> Kind:
        return OPS[self.op].kind


@dataclass
class Graph:
    """A model as a list of nodes. The methods that add or update are for whoever builds it: an importer, or a pass
    that works on its own copy."""

    inputs: list[str] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)
    """The tensor behind each output's public name."""
    structure: Any = 0
    """How the model nests its outputs, as in the manifest."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    """In topological order."""
    module: str = ""
    """The module path for the names of the nodes and constants that are added next."""
    valid_ranges: dict[str, Interval] = field(default_factory=dict)
    """By input: beyond these an integer would lose digits, or an index leave its table."""
    state: dict[str, str] = field(default_factory=dict)
    """By input: the public name of the output that it takes on the next call."""

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    @property
    def open_sizes(self) -> list[OpenSize]:
        """Those of the inputs' axes, of which all other open lengths are expressions."""
        lengths = sizes.sizes_in([self[x].shape for x in self.inputs])
        return list(dict.fromkeys(each for length in lengths for each in length.open_sizes))

    @property
    def answer_outputs(self) -> dict[str, str]:
        """The outputs other than the state."""
        return {port: name for port, name in self.outputs.items() if port not in self.state.values()}

    @property
    def state_inputs(self) -> list[int]:
        """The positions of the inputs that are state."""
        return [self.inputs.index(name) for name in self.state]

    def sizes_of(self, input_shapes: Sequence[Shape]) -> dict[str, int]:
        """Return the value that each open size has for inputs of these shapes."""
        return {
            declared.open_sizes[0].name: length
            for x, shape in zip(self.inputs, input_shapes, strict=True)
            for declared, length in zip(self[x].shape, shape, strict=True)
            if isinstance(declared, sizes.Size)
        }

    def at(self, values: Mapping[str, int] | None = None) -> "Graph":
        """Return a copy whose open sizes are fixed, by default at their typical values."""
        values = {each.name: each.typical for each in self.open_sizes} | dict(values or {})
        graph = self.copy()
        for name, tensor in self.tensors.items():
            if sizes.is_open(tensor.shape):
                graph.update(name, shape=sizes.at(tensor.shape, values))
        graph.nodes = [replace(node, attrs=sizes.at(node.attrs, values)) for node in self.nodes]
        return graph

    def fresh_name(self, suffix: str) -> str:
        name, count = f"{self.module}#{suffix}", 1
        while name in self.tensors:
            count += 1
            name = f"{self.module}#{suffix}{count}"
        return name

    def input(self, name: str, shape: Shape, dtype: str = "float32") -> str:
        self.tensors[name] = Tensor(name, shape, dtype)
        self.inputs.append(name)
        return name

    def constant(self, data: Any, quantization: QParams | None = None, dtype: str = "float32") -> str:
        name, array = self.fresh_name("const"), np.asarray(data, dtype)
        self.tensors[name] = Tensor(name, array.shape, dtype, array, quantization)
        return name

    def add(
        self,
        op: str,
        *inputs: str | float | np.ndarray,
        name: str | None = None,
        clip: Interval = NO_CLIP,
        quantization: QParams | None = None,
        synthetic: bool = False,
        **attrs: Any,
    ) -> str:
        """Append a node and return its output's name. Numbers and arrays become constants."""
        if OPS[op].kind is Kind.ELEMENTWISE:
            rank = max(len(self[x].shape) for x in inputs if isinstance(x, str))
            inputs = tuple(x if isinstance(x, str) else np.array(x, ndmin=rank) for x in inputs)
        names = tuple(x if isinstance(x, str) else self.constant(x) for x in inputs)
        name = name or self.fresh_name(op)
        shape = OPS[op].shape(*(self[x].shape for x in names), **attrs)
        dtype = OPS[op].result_dtype(self[names[0]].dtype, attrs)
        self.tensors[name] = Tensor(name, tuple(shape), dtype, quantization=quantization)
        self.nodes.append(Node(op, names, name, attrs, clip, synthetic))
        return name

    def add_variant(self, node: Node, *inputs: str | np.ndarray, **changes: Any) -> str:
        """Append a variant of `node` that differs only in what is given, and return its output's name."""
        unchanged = {
            "name": node.output,
            "clip": node.clip,
            "quantization": self[node.output].quantization,
            "synthetic": node.synthetic,
            **node.attrs,
        }
        return self.add(node.op, *(inputs or node.inputs), **(unchanged | changes))

    def update(self, name: str, **changes: Any) -> None:
        """Replace a tensor by a copy with some fields changed."""
        self.tensors[name] = replace(self[name], **changes)

    def copy(self) -> "Graph":
        return replace(
            self, inputs=[*self.inputs], outputs={**self.outputs}, tensors={**self.tensors}, nodes=[*self.nodes]
        )

    def producers(self) -> dict[str, Node]:
        return {node.output: node for node in self.nodes}

    def consumers(self) -> dict[str, list[Node]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                consumers[name].append(node)
        return consumers

    def activations(self, node: Node) -> list[str]:
        """Return the node's inputs that are real numbers computed at run time: neither constants nor indices."""
        return [x for x in node.inputs if self[x].data is None and self[x].dtype == "float32"]

    def activation_tensors(self) -> list[Tensor]:
        """Return all tensors of real numbers that are computed at run time, the graph's inputs included."""
        return [tensor for tensor in self.tensors.values() if tensor.data is None and tensor.dtype == "float32"]

    def layers(self) -> list[Node]:
        """Return the conv and linear nodes."""
        return [node for node in self.nodes if node.kind is Kind.WEIGHTED]

    def macs(self, node: Node) -> int:
        shapes = [sizes.typical(self[x].shape) for x in node.inputs]
        return OPS[node.op].macs_per_output(*shapes, **node.attrs) * self[node.output].size

    def is_depthwise(self, node: Node) -> bool:
        return node.op == "conv" and node.attrs["groups"] == self[node.inputs[0]].channels > 1

    def needed(self, wanted: Sequence[str], given: Sequence[str] = ()) -> list[Node]:
        """Return the nodes that compute `wanted`, where the `given` tensors are already known."""
        missing, nodes = set(wanted) - set(given), []
        for node in reversed(self.nodes):
            if node.output in missing:
                nodes.append(node)
                missing |= set(node.inputs) - set(given)
        return nodes[::-1]

    def downstream(self, names: Iterable[str]) -> set[str]:
        """Return these tensors, and all that are computed from them."""
        found = set(names)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.add(node.output)
        return found

    def pruned(self) -> "Graph":
        """Return a copy without the nodes and tensors that no output needs."""
        nodes = self.needed([*self.outputs.values()])
        used = {*self.inputs, *self.outputs.values()} | {x for node in nodes for x in (*node.inputs, node.output)}
        return replace(self.copy(), nodes=nodes, tensors={x: t for x, t in self.tensors.items() if x in used})

    def rewritten(self, rule: "Callable[[Graph, Node], str | None]") -> "Graph":
        """Build a new graph by offering each node in order to `rule`, together with the new graph so far.

        The rule returns None to keep the node, or adds nodes and returns the tensor that stands for its output.
        """
        graph, renamed = replace(self.copy(), nodes=[]), dict[str, str]()
        for node in self.nodes:
            node = replace(node, inputs=tuple(renamed.get(x, x) for x in node.inputs))
            graph.module = node.module
            result = rule(graph, node)
            if result is None:
                graph.nodes.append(node)
            else:
                renamed[node.output] = result
        graph.outputs = {port: renamed.get(x, x) for port, x in self.outputs.items()}
        return graph.pruned()


def fuses_into_reader(graph: Graph, name: str, producers: dict[str, Node], readers: dict[str, list[Node]]) -> bool:
    """Whether generated code can hand a tensor to its one elementwise reader without storing it.

    Of a reader's operands, only the one computed last can arrive that way.
    """
    if name not in producers or name in graph.outputs.values() or len(readers[name]) != 1:
        return False
    reader = readers[name][0]
    if reader.kind is not Kind.ELEMENTWISE or producers[name].kind not in (Kind.WEIGHTED, Kind.ELEMENTWISE):
        return False
    last_computed = next(x for x in reversed(producers) if x in reader.inputs)
    return last_computed == name and graph[name].shape == graph[reader.output].shape
