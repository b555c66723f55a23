"""LiteRT's per-operator profiler. Python has no interface to it, so this calls the wheel's C library."""

from __future__ import annotations

import contextlib
import ctypes
import os
import statistics
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from .engine import Refusal

SUPPORTED_VERSION = "2.4."  # the C interface still changes between minor versions

_CPU_ACCELERATOR = 1
_PLAIN_OPERATOR, _XNNPACK_OPERATOR = 2, 8


class _Event(ctypes.Structure):
    """`ProfiledEventData` of litert_profiler_event.h."""

    _fields_ = (
        ("tag", ctypes.c_char_p),
        ("kind", c_int),
        ("start_us", c_uint64),
        ("elapsed_us", c_uint64),
        ("memory", c_size_t * 6),
        ("node", c_uint64),
        ("subgraph", c_uint64),
        ("source", c_int),
    )


class _Library(contextlib.ExitStack):
    """Calls LiteRT's functions, and destroys on leaving what they created."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._functions = ctypes.CDLL(os.path.join(folder, "libLiteRt.so"))

    def call(self, name: str, *arguments: Any) -> None:
        status = self._functions["LiteRt" + name](*arguments)
        if status:
            raise Refusal(f"LiteRt{name} failed with status {status}")

    def get(self, name: str, *arguments: Any, kind: Any = c_void_p) -> Any:
        """Call a function that returns its result through its last argument."""
        result = kind()
        self.call(name, *arguments, byref(result))
        return result

    def create(self, name: str, *arguments: Any, destroy: str) -> c_void_p:
        created = self.get("Create" + name, *arguments)
        self.callback(self._functions["LiteRtDestroy" + destroy], created)
        return created


def profile_operators(folder: str, path: str, threads: int, runs: int) -> list[dict[str, Any]]:
    """Each kernel's name and median ms, in the order they run. `node` is its index, or None inside XNNPACK."""
    with _Library(folder) as litert:
        environment = litert.create("Environment", 0, None, destroy="Environment")
        model = litert.create("ModelFromFile", environment, os.fsencode(path), destroy="Model")
        options = litert.create("Options", destroy="Options")
        litert.call("SetOptionsHardwareAccelerators", options, _CPU_ACCELERATOR)
        settings = {
            b"runtime_options_string": b"enable_profiling = true",
            b"cpu_options": b"num_threads = %d" % threads,
        }
        for identifier, text in settings.items():
            # LiteRT wants a function to free the text with. Python owns it, so that one must do nothing to it.
            opaque = litert.get("CreateOpaqueOptions", identifier, text, ctypes.CDLL(None).strlen)
            litert.call("AddOpaqueOptions", options, opaque)
        compiled = litert.create("CompiledModel", environment, model, options, destroy="CompiledModel")
        signature = litert.get("GetModelSignature", model, c_size_t(0))
        buffers = [_buffers(litert, environment, compiled, signature, side) for side in ("Input", "Output")]
        profiler = litert.get("CompiledModelGetProfiler", compiled)

        traces = []
        for _ in range(runs):
            litert.call("ResetProfiler", profiler)
            litert.call("StartProfiler", profiler)
            litert.call("RunCompiledModel", compiled, c_size_t(0), *buffers[0], *buffers[1])
            events = (_Event * litert.get("GetNumProfilerEvents", profiler, kind=c_int).value)()
            litert.call("GetProfilerEvents", profiler, len(events), events)
            traces.append([_read(event) for event in events if event.kind in (_PLAIN_OPERATOR, _XNNPACK_OPERATOR)])
    return [dict(same[0], ms=statistics.median(event["ms"] for event in same)) for same in zip(*traces)]


def _read(event: _Event) -> dict[str, Any]:
    node = event.node if event.kind == _PLAIN_OPERATOR else None
    return {"operator": event.tag.decode(), "node": node, "ms": event.elapsed_us / 1000}


def _buffers(litert: _Library, environment: Any, compiled: Any, signature: Any, side: str) -> tuple[c_size_t, Any]:
    count = litert.get(f"GetNumSignature{side}s", signature, kind=c_size_t)
    buffers = (c_void_p * count.value)()
    for index in range(count.value):
        tensor = litert.get(f"GetSignature{side}TensorByIndex", signature, c_size_t(index))
        tensor_type = litert.get("GetRankedTensorType", tensor, kind=c_uint64 * 64)  # opaque, with room to spare
        needs = litert.get(f"GetCompiledModel{side}BufferRequirements", compiled, c_size_t(0), c_size_t(index))
        buffer = litert.create(
            "ManagedTensorBufferFromRequirements", environment, tensor_type, needs, destroy="TensorBuffer"
        )
        litert.call("ClearTensorBuffer", buffer)
        buffers[index] = buffer
    return count, buffers
