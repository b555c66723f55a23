"""TFLite files in LiteRT, or in tflite-runtime where there is no LiteRT."""

from __future__ import annotations

import importlib
from typing import Any, Callable, Sequence

import numpy as np

from .engine import Engine, Refusal

_PACKAGES = {"ai_edge_litert": "LiteRT", "tflite_runtime": "tflite-runtime"}
_BOOKKEEPING = {"DELEGATE", "RESHAPE", "SQUEEZE", "EXPAND_DIMS"}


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
        self._outputs = [port["index"] for port in self._interpreter.get_output_details()]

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

    def plan(self) -> list[dict[str, Any]]:
        """The nodes that run, in order. Each XNNPACK partition is one node, DELEGATE."""
        # Partitions are listed after the nodes that they replace, so they win here.
        producers = {tensor: node for node in self._interpreter._get_ops_details() for tensor in node["outputs"]}
        ordered: dict[int, dict[str, Any]] = {}
        pending = [producers[tensor] for tensor in self._outputs if tensor in producers]
        while pending:
            sources = [producers[tensor] for tensor in pending[-1]["inputs"] if tensor in producers]
            waiting = [node for node in sources if node["index"] not in ordered]
            if waiting:
                pending.extend(reversed(waiting))
            else:
                node = pending.pop()
                ordered[node["index"]] = node
        return list(ordered.values())

    def _tensor_names(self) -> dict[int, str]:
        return {tensor["index"]: tensor["name"] for tensor in self._interpreter.get_tensor_details()}

    def slow_operators(self) -> list[dict[str, str]]:
        names = self._tensor_names()
        return [
            {"name": names[node["outputs"][0]], "operator": node["op_name"], "reason": "runs outside XNNPACK"}
            for node in self.plan()
            if node["op_name"] not in _BOOKKEEPING
        ]

    def time_layers(self, inputs: Sequence[np.ndarray], runs: int) -> list[dict[str, Any]] | str:
        return f"{self.runtime} has no per-layer profiler"


ENGINE = TFLiteEngine
