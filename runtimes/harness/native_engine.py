"""Native files, called through ctypes."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import shutil
import statistics
import tempfile
import weakref
from typing import Any, Callable, Sequence

import numpy as np

from .engine import Engine, Refusal
from .timing import time_once

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int
_SIGNATURES: dict[str, list[Any]] = {
    "arena_size": [ctypes.c_size_t, _INT],
    "run": [_INT, _POINTER, _POINTER, _POINTER],
    "pool_create": [_POINTER, _POINTER, _INT],
    "pool_run": [_INT, _POINTER, _POINTER, _POINTER],
    "pool_destroy": [None, _POINTER],
    "steps": [_INT],
    "step_name": [ctypes.c_char_p, _INT],
    "run_step": [_INT, _POINTER, _POINTER, _POINTER, _INT],
}


def check_status(status: int, cpus: list[str]) -> None:
    if status == 1:
        raise Refusal(f"this CPU lacks the instructions of {' and '.join(cpus)}: export again with another --cpu")
    if status:
        raise Refusal(f"the library returned status {status}")


def _addresses(arrays: Sequence[np.ndarray]) -> Any:
    addresses: Any = (_POINTER * len(arrays))(*[array.ctypes.data for array in arrays])
    addresses.arrays = arrays  # keeps them alive
    return addresses


class NativeEngine(Engine):
    def __init__(self, path: str, threads: int, interface: dict[str, Any]) -> None:
        self.runtime, self._interface = self.import_runtime(), interface
        self.input_shapes = [shape for shape, _ in interface["inputs"]]
        # The loader would return the old library for a path that it has seen, and crash if the file were rewritten.
        # It is written through this handle: ext4 sends a file that is opened again and truncated straight to the disk.
        with open(path, "rb") as original, tempfile.NamedTemporaryFile(suffix=".so") as copy:
            shutil.copyfileobj(original, copy)
            copy.flush()
            self._library = ctypes.CDLL(copy.name)
        cleanups: list[Callable[[], object]] = [functools.partial(_ctypes.dlclose, self._library._handle)]
        self._arena = np.zeros(self._function("arena_size")(threads), np.uint8)
        weakref.finalize(self, _clean_up, cleanups, self._arena).atexit = False
        self._run, self._context = self._function("run"), self._arena.ctypes.data
        if threads > 1:
            pool = self._function("pool_create")(self._context, threads)
            if not pool:
                raise Refusal(f"cannot start {threads} threads")
            cleanups.insert(0, functools.partial(self._function("pool_destroy"), pool))
            self._run, self._context = functools.partial(_pool_last, self._function("pool_run")), pool

    @staticmethod
    def import_runtime() -> str:
        return "native code"

    def _function(self, name: str) -> Any:
        symbol = f"{self._interface['prefix']}_{name}"
        if not hasattr(self._library, symbol):
            raise Refusal(f"the library has no {symbol}" + ", so it runs on one thread" * name.startswith("pool"))
        function = getattr(self._library, symbol)
        function.restype, *function.argtypes = _SIGNATURES[name]
        return function

    def _new_outputs(self) -> list[np.ndarray]:
        return [np.empty(shape, dtype) for shape, dtype in self._interface["outputs"]]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = self._new_outputs()
        check_status(self._run(_addresses(inputs), _addresses(outputs), self._context), self._interface["cpus"])
        return outputs

    def bind(self, inputs: Sequence[np.ndarray]) -> Callable[[], object]:
        arguments = _addresses(inputs), _addresses(self._new_outputs()), self._context
        return lambda: check_status(self._run(*arguments), self._interface["cpus"])

    def slow_operators(self) -> list[dict[str, str]]:
        return []

    def time_layers(self, inputs: Sequence[np.ndarray], runs: int) -> list[dict[str, Any]] | str:
        arena = np.zeros(self._function("arena_size")(1), np.uint8)
        arguments = _addresses(inputs), _addresses(self._new_outputs()), arena.ctypes.data
        steps = [functools.partial(self._function("run_step"), *arguments, n) for n in range(self._function("steps")())]
        times = zip(*[[time_once(step) for step in steps] for _ in range(runs)])
        names = [self._function("step_name")(n).decode(errors="replace") for n in range(len(steps))]
        return [describe_step(name, statistics.median(ms)) for name, ms in zip(names, times)]


def describe_step(name: str, ms: float) -> dict[str, Any]:
    suffix = name.rpartition("#")[2] if "#" in name else "kernel"
    return {"name": name, "operator": suffix.rstrip("0123456789_"), "ms": ms}


def _pool_last(pool_run: Any, inputs: Any, outputs: Any, pool: int) -> int:
    return pool_run(pool, inputs, outputs)


def _clean_up(cleanups: list[Callable[[], object]], arena: np.ndarray) -> None:
    """Holds the arena until the pool's threads have left it."""
    for cleanup in cleanups:
        cleanup()


ENGINE = NativeEngine
