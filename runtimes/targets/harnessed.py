"""Targets that have a Python, and run the harness in it."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgekit.manifest import Manifest
from edgekit.runtimes import ports
from edgekit.runtimes.targets.base import Target
from edgekit.runtimes.targets.connection import Connection

_handles = itertools.count()


class RemoteEngine:
    """Stands for an engine in the harness."""

    def __init__(self, connection: Connection, path: Path, there: str, manifest: Manifest, threads: int) -> None:
        self._connection, self._path, self.handle = connection, path, next(_handles)
        opened = connection.call(
            "open",
            f"loading {path}",
            handle=self.handle,
            file_format=manifest.format,
            path=there,
            threads=threads,
            interface=ports.interface(manifest),
        )
        self.runtime: str = opened["runtime"]
        self.input_shapes: list[list[int | None]] = opened["input_shapes"]
        self.load_ms: float = opened["load_ms"]
        self.memory_before: int | None = opened["before"]

    def call(self, method: str, **arguments: Any) -> Any:
        return self._connection.call(method, f"running {self._path}", handle=self.handle, **arguments)

    def ask(self, question: str, *arguments: Any) -> Any:
        return self.call("ask", question=question, arguments=arguments)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.ask("run", inputs)


class HarnessedTarget(Target):
    def __init__(self, connection: Connection, shares_files: bool) -> None:
        self.name, self._connection, self._shares_files = connection.process.name, connection, shares_files

    def _place(self, path: Path) -> str:
        """The file's path on the target."""
        if self._shares_files:
            return str(path.resolve())
        return self._connection.call("store", f"sending {path}", content=path.read_bytes())

    @contextlib.contextmanager
    def open_engine(self, path: Path, manifest: Manifest, threads: int) -> Iterator[RemoteEngine]:
        engine = RemoteEngine(self._connection, path, self._place(path), manifest, threads)
        try:
            yield engine
        finally:
            if self._connection.process.alive:
                engine.call("close")

    def close(self) -> None:
        self._connection.close()
