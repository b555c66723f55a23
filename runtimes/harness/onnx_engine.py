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
_SIZES = ("activation_size", "parameter_size", "output_size")
_TRIVIAL_BYTES = 16384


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

    def optimized_graph(self, runs: int = 0, inputs: Sequence[np.ndarray] = ()) -> dict[str, Any]:
        """The file as ONNX Runtime rewrites it for this CPU, and with `runs` each node's operator and median ms.

        Both come from one session, because the next one would number the nodes that it adds differently.
        """
        with tempfile.TemporaryDirectory() as folder:
            graph, trace = os.path.join(folder, "optimized.onnx"), os.path.join(folder, "trace")
            session = self._create_session(
                optimized_model_filepath=graph, enable_profiling=True, profile_file_prefix=trace
            )
            for _ in range(runs):
                session.run(None, dict(zip(self._names, inputs)))
            with open(session.end_profiling(), encoding="utf-8") as events, open(graph, "rb") as file:
                return {"graph": file.read(), "steps": _steps(json.load(events))}


def _steps(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    microseconds: dict[tuple[str, str], list[int]] = {}
    trivial = set()
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith(_KERNEL_EVENT):
            node = event["name"][: -len(_KERNEL_EVENT)], event["args"]["op_name"]
            microseconds.setdefault(node, []).append(event["dur"])
            if sum(int(event["args"].get(size, _TRIVIAL_BYTES)) for size in _SIZES) < _TRIVIAL_BYTES:
                trivial.add(node)
    medians = {node: statistics.median(times) / 1000 for node, times in microseconds.items()}
    # The profiler counts its own bookkeeping, some microseconds, into every node. A node with no work shows how much.
    overhead = min((medians[node] for node in trivial), default=0)
    return [{"name": name, "operator": kind, "ms": max(ms - overhead, 0)} for (name, kind), ms in medians.items()]


ENGINE = OnnxEngine
