"""ONNX files in ONNX Runtime."""

from __future__ import annotations

import functools
import json
import os
import statistics
import tempfile
from typing import Any, Callable, Sequence

import numpy as np

from .engine import Engine, Refusal

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_KERNEL_EVENT = "_kernel_time"


class OnnxEngine(Engine):
    def __init__(self, path: str, threads: int, interface: dict[str, Any]) -> None:
        self.runtime = self.import_runtime()
        self._path, self._threads = path, threads
        self._session = self._create_session()
        self._names = [port.name for port in self._session.get_inputs()]
        self.input_shapes = [
            [size if isinstance(size, int) else None for size in port.shape] for port in self._session.get_inputs()
        ]

    @staticmethod
    def import_runtime() -> str:
        try:
            import onnxruntime
        except ImportError as error:
            raise Refusal(
                f"ONNX Runtime is missing ({error}): pip install onnxruntime. It has no wheel for 32-bit ARM"
            ) from error
        return f"onnxruntime {onnxruntime.__version__}"

    def _create_session(self, **settings: Any) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.log_severity_level = 3
        # Idle workers would go on spinning, and take cores from whatever runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        for name, value in settings.items():
            setattr(options, name, value)
        return onnxruntime.InferenceSession(self._path, options, providers=["CPUExecutionProvider"])

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._session.run(None, dict(zip(self._names, inputs)))

    def bind(self, inputs: Sequence[np.ndarray]) -> Callable[[], object]:
        return functools.partial(self._session.run, None, dict(zip(self._names, inputs)))

    def optimized_graph(self) -> bytes:
        """The file as ONNX Runtime rewrites it for this CPU."""
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "optimized.onnx")
            self._create_session(optimized_model_filepath=path)
            with open(path, "rb") as file:
                return file.read()

    def time_layers(self, inputs: Sequence[np.ndarray], runs: int) -> list[dict[str, Any]]:
        with tempfile.TemporaryDirectory() as folder:
            session = self._create_session(enable_profiling=True, profile_file_prefix=os.path.join(folder, "trace"))
            for _ in range(runs):
                session.run(None, dict(zip(self._names, inputs)))
            with open(session.end_profiling(), encoding="utf-8") as file:
                events = json.load(file)
        microseconds: dict[tuple[str, str], list[int]] = {}
        for event in events:
            if event["cat"] == "Node" and event["name"].endswith(_KERNEL_EVENT):
                node = event["name"][: -len(_KERNEL_EVENT)], event["args"]["op_name"]
                microseconds.setdefault(node, []).append(event["dur"])
        return [
            {"name": name, "operator": operator, "ms": statistics.median(times) / 1000}
            for (name, operator), times in microseconds.items()
        ]


ENGINE = OnnxEngine
