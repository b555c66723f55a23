"""The requests that a target answers."""

from __future__ import annotations

import functools
import os
import platform
import tempfile
from typing import Any

from . import machine, timing


class Service:
    def __init__(self) -> None:
        self._engines: dict[int, Any] = {}

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"result": getattr(self, request["method"])(**request["arguments"])}
        except Exception as error:  # each runtime has its own types, and the host can use only the text
            return {"error": str(error).strip() or type(error).__name__}

    def describe(self) -> dict[str, Any]:
        return machine.describe()

    def runtime(self, file_format: str) -> str:
        return _engine_class(file_format).import_runtime()

    def store(self, content: bytes, replaces: str) -> str:
        if replaces:
            os.remove(replaces)
        descriptor, path = tempfile.mkstemp()
        with open(descriptor, "wb") as file:
            file.write(content)
        return path

    def pin(self, cores: list[int]) -> None:
        """Threads inherit this, so it has to come before the runtimes start theirs."""
        if not hasattr(os, "sched_setaffinity"):
            raise OSError(f"{platform.system()} cannot pin a process to cores")
        if not set(cores) <= set(machine.usable_cores()):
            raise ValueError(f"cannot pin to cores {cores}: the usable ones are {machine.usable_cores()}")
        os.sched_setaffinity(0, cores)

    def open(self, handle: int, file_format: str, path: str, threads: int, interface: dict[str, Any]) -> dict[str, Any]:
        self.runtime(file_format)  # importing is no part of loading

        def load() -> None:
            self._engines[handle] = _engine_class(file_format)(path, threads, interface)

        resident = machine.memory_bytes("VmRSS")
        load_ms = timing.time_once(load)
        engine = self._engines[handle]
        return {"runtime": engine.runtime, "input_shapes": engine.input_shapes, "load_ms": load_ms, "before": resident}

    def close(self, handle: int) -> None:
        del self._engines[handle]

    def ask(self, handle: int, question: str, arguments: list[Any]) -> Any:
        return getattr(self._engines[handle], question)(*arguments)

    def first_run(self, handle: int, inputs: list[Any]) -> dict[str, Any]:
        milliseconds = timing.time_once(self._engines[handle].bind(inputs))
        return {"ms": milliseconds, "peak": machine.memory_bytes("VmHWM")}

    def time(self, handles: list[int], inputs: list[list[Any]], seconds: float) -> dict[str, Any]:
        calls = [self._engines[handle].bind(arrays) for handle, arrays in zip(handles, inputs)]
        before = machine.read_files(machine.SENSORS)
        rounds = timing.interleave([functools.partial(timing.take_turn, call) for call in calls], seconds)
        return {"rounds": rounds, "before": before, "after": machine.read_files(machine.SENSORS)}

    def mark_run(self, handle: int, inputs: list[Any]) -> None:
        """Run once, between two system calls at which the emulator's plugin prints its instruction count."""
        call = self._engines[handle].bind(inputs)
        os.getppid()
        call()
        os.getppid()


def _engine_class(file_format: str) -> Any:
    try:
        from .engine import engine_class
    except ImportError as error:
        raise ImportError(f"NumPy is missing ({str(error).strip().splitlines()[-1]}): pip install numpy") from error
    return engine_class(file_format)
