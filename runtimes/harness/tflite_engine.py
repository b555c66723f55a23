"""TFLite files in LiteRT, or in tflite-runtime where there is no LiteRT."""

from __future__ import annotations

import importlib
import os
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from . import litert_profiler, xnnpack
from .engine import Engine, Refusal

_PACKAGES = {"ai_edge_litert": "LiteRT", "tflite_runtime": "tflite-runtime"}
_NO_ARITHMETIC = {"RESHAPE", "SQUEEZE", "EXPAND_DIMS"}


def _find_package() -> Any:
    reasons = []
    for name in _PACKAGES:
        try:
            importlib.import_module(f"{name}.interpreter")
        except ImportError as error:
            reasons.append(str(error))
            continue
        if name == "tflite_runtime" and not np.__version__.startswith("1."):
            raise Refusal(f"tflite-runtime cannot load files beside NumPy {np.__version__}: pip install 'numpy<2'")
        return importlib.import_module(name)
    raise Refusal(
        f"LiteRT is missing ({reasons[0]}): pip install ai-edge-litert, or on 32-bit ARM tflite-runtime 'numpy<2'"
    )


class TFLiteEngine(Engine):
    def __init__(self, path: str, threads: int, interface: dict[str, Any]) -> None:
        self.runtime = self.import_runtime()
        self._package, self._path, self._threads = _find_package(), path, threads
        # Given a path the runtime maps the file, and overwriting it would then change or crash a loaded model.
        with open(path, "rb") as file:
            self._interpreter = self._package.interpreter.Interpreter(model_content=file.read(), num_threads=threads)
        self._interpreter.allocate_tensors()
        inputs = self._interpreter.get_input_details()
        self.input_shapes = [port["shape"].tolist() for port in inputs]
        self._inputs = [port["index"] for port in inputs]
        outputs = self._interpreter.get_output_details()
        self.output_types = [(port["shape"].tolist(), np.dtype(port["dtype"]).name) for port in outputs]
        self._outputs = [port["index"] for port in outputs]

    @staticmethod
    def import_runtime() -> str:
        package = _find_package()
        return f"{_PACKAGES[package.__name__]} {package.__version__}"

    def bind(self, inputs: Sequence[np.ndarray]) -> Callable[[], object]:
        for index, array in zip(self._inputs, inputs):
            self._interpreter.set_tensor(index, array)
        return self._interpreter.invoke

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        self.bind(inputs)()
        return [self._interpreter.get_tensor(index) for index in self._outputs]

    def _plan(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The file's nodes that run outside XNNPACK, and those inside it in the order that they run."""
        names = {tensor["index"]: tensor["name"] for tensor in self._interpreter.get_tensor_details()}
        listed = [
            dict(node, name=names.get(node["outputs"][0], ""), operator=node["op_name"])
            for node in self._interpreter._get_ops_details()
        ]
        # Each partition is a DELEGATE node, listed after the nodes that it replaces.
        written = [node for node in listed if node["operator"] != "DELEGATE"]
        running = _ancestors(listed, self._outputs, ())
        partitions = [node for node in running if node["operator"] == "DELEGATE"]
        inside = [node for part in partitions for node in _ancestors(written, part["outputs"], part["inputs"])]
        return [node for node in running if node["operator"] != "DELEGATE"], inside

    def slow_operators(self) -> list[dict[str, str]]:
        return outside_xnnpack(self._plan()[0])

    def time_layers(self, inputs: Sequence[np.ndarray], runs: int) -> list[dict[str, Any]] | str:
        folder = os.path.dirname(self._package.__file__)
        version = litert_profiler.SUPPORTED_VERSION
        if not self.runtime.startswith(f"LiteRT {version}") or not os.path.exists(f"{folder}/libLiteRt.so"):
            return f"they need LiteRT {version}x on Linux, and this is {self.runtime}"
        return self.name_kernels(litert_profiler.profile_operators(folder, self._path, self._threads, runs))

    def name_kernels(self, kernels: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Give each of a profile's kernels the name of its node. Events that time whole partitions are dropped."""
        outside, inside = self._plan()
        by_index = {node["index"]: node for node in outside + inside}
        kernels = [kernel for kernel in kernels if kernel["node"] is None or kernel["node"] in by_index]
        delegated = [kernel["operator"] for kernel in kernels if kernel["node"] is None]
        owners = iter(xnnpack.align([node["operator"] for node in inside], delegated))
        nodes = [inside[next(owners)] if kernel["node"] is None else by_index[kernel["node"]] for kernel in kernels]
        return [dict(kernel, name=node["name"], operator=node["operator"]) for kernel, node in zip(kernels, nodes)]


def _ancestors(nodes: list[dict[str, Any]], tensors: Iterable[int], given: Iterable[int]) -> list[dict[str, Any]]:
    """The nodes that compute `tensors` from the `given` ones. Of two that write one tensor, the later counts."""
    producers = {tensor: node for node in nodes for tensor in node["outputs"]}
    for tensor in given:
        producers.pop(tensor, None)
    found: dict[int, dict[str, Any]] = {}
    pending = list(tensors)
    while pending:
        node = producers.get(pending.pop())
        if node and node["index"] not in found:
            found[node["index"]] = node
            pending.extend(node["inputs"])
    return [found[index] for index in sorted(found)]


def outside_xnnpack(nodes: Iterable[dict[str, Any]]) -> list[dict[str, str]]:
    return [
        {"name": node["name"], "operator": node["operator"], "reason": "runs outside XNNPACK"}
        for node in nodes
        if node["operator"] not in _NO_ARITHMETIC
    ]


ENGINE = TFLiteEngine
