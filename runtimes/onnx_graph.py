"""Reading the graph that ONNX Runtime really runs: whose each node is, and which ones miss the integer kernels."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import onnx

_ADDED_BY_OPTIMIZER = re.compile(r"^fused |(_nchwc|_token_\d+|_quant)+$")
_NO_ARITHMETIC = {
    "Cast",
    "Flatten",
    "Identity",
    "Reshape",
    "Shape",
    "Squeeze",
    "Unsqueeze",
    "ReorderInput",
    "ReorderOutput",
}
_GIVE_FLOATS = {"DequantizeLinear", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits"}
_FLOAT_TYPES = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE}


class OptimizedGraph:
    def __init__(self, path: Path, graph: bytes, steps: list[dict[str, Any]]) -> None:
        self._graph, self._steps = onnx.load_model_from_string(graph).graph, steps
        self._written = onnx.load_model(path, format="protobuf", load_external_data=False).graph
        nameless: Counter[str] = Counter()
        expanded = [node for node in self._graph.node if not node.name]
        for node in expanded:
            node.name = _stand_in_name(node.op_type, nameless)
        self._origins = self._find_origins({node.name for node in expanded})

    def named_steps(self) -> list[dict[str, Any]]:
        """Each step of the profile, under the name of the file's node that it came from."""
        known = {node.name for node in self._graph.node}
        nameless: Counter[str] = Counter()
        named = []
        for step in self._steps:
            name = step["name"] if step["name"] in known else _stand_in_name(step["operator"], nameless)
            named.append(step | {"name": self._origins.get(name, name)})
        return named

    def _find_origins(self, expanded: set[str]) -> dict[str, str]:
        """For each node's name, the name of the file's node that it stands for.

        A node that the optimizer added, such as a change of layout, counts for the node before it. One that it
        `expanded` out of a larger operator counts for the node after it, which kept that operator's output.
        """
        producers = {tensor: node for node in self._written.node for tensor in node.output}
        written = producers | {node.name: node for node in self._written.node if node.name}
        has_names = any(node.name for node in self._written.node)
        found: dict[str, str] = {}
        for node in self._graph.node:
            names = (node.name, _ADDED_BY_OPTIMIZER.sub("", node.name), *node.output)
            if source := next((written[name] for name in names if name in written), None):
                # A conv that swallowed its activation is named after the activation's output.
                while node.op_type.endswith("Conv") and "Conv" not in source.op_type and source.input[0] in producers:
                    source = producers[source.input[0]]
                if source.name or not has_names:
                    found[node.name] = source.name or source.output[0]
        for nodes, near, far in ((self._graph.node, "input", "output"), (self._graph.node[::-1], "output", "input")):
            owners: dict[str, str] = {}
            for node in nodes:
                neighbour = next((owners[tensor] for tensor in getattr(node, near) if tensor in owners), None)
                if neighbour and (near == "output" or node.name not in expanded):
                    found.setdefault(node.name, neighbour)
                if node.name in found:
                    owners |= dict.fromkeys(getattr(node, far), found[node.name])
        return found

    def slow_operators(self, quantized: bool) -> list[dict[str, str]]:
        constants = {tensor.name for tensor in self._graph.initializer}
        floats = {port.name for port in self._graph.input if port.type.tensor_type.elem_type in _FLOAT_TYPES}
        floats |= {tensor.name for tensor in self._graph.initializer if tensor.data_type in _FLOAT_TYPES}
        slow = []
        for node in self._graph.node:
            reason = None
            if node.op_type == "DequantizeLinear" and node.input[0] in constants:
                reason = "decodes a constant on every run"
            elif _gives_floats(node, floats) and quantized and node.op_type not in _NO_ARITHMETIC | _GIVE_FLOATS:
                reason = None if node.op_type == "QGemm" else "runs in float"
            if _gives_floats(node, floats):
                floats.update(node.output)
            if reason:
                slow.append(
                    {"name": self._origins.get(node.name, node.name), "operator": node.op_type, "reason": reason}
                )
        return slow


def _stand_in_name(operator: str, seen: Counter[str]) -> str:
    """The profiler and the saved graph agree on the order of nameless nodes, and on nothing else about them."""
    seen[operator] += 1
    return f"{operator} {seen[operator]}"


def _gives_floats(node: onnx.NodeProto, floats: set[str]) -> bool:
    """ONNX's own type inference does not know the runtime's fused operators."""
    if node.op_type == "Cast":
        return any(attribute.name == "to" and attribute.i in _FLOAT_TYPES for attribute in node.attribute)
    if node.op_type == "QGemm":
        return len(node.input) < 8 or not node.input[7]  # without an output scale it gives floats
    if node.op_type.endswith("QuantizeLinear") or node.op_type.startswith("QLinear") or node.op_type == "Shape":
        return False
    data = node.input[1:2] if node.op_type == "Where" else node.input[:1]
    return node.op_type in _GIVE_FLOATS or any(tensor in floats for tensor in data)
