"""What every runtime offers."""

from __future__ import annotations

import abc
import functools
import importlib
from typing import Any, Callable, Sequence

import numpy as np


class Refusal(Exception):
    """A failure whose message is meant for the user as it stands."""


class Engine(abc.ABC):
    """One file, loaded in its runtime. Arrays have the file's own layout, types and batch size."""

    runtime: str
    """Name and version."""
    input_shapes: list[list[int | None]]
    """None where the file leaves a size open."""

    @abc.abstractmethod
    def __init__(self, path: str, threads: int, interface: dict[str, Any]) -> None:
        """`interface` holds what only the manifest knows of a file."""

    @staticmethod
    @abc.abstractmethod
    def import_runtime() -> str:
        """Import the runtime and return its name and version, or refuse with a way to get it."""

    @abc.abstractmethod
    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]: ...

    def run_each(self, pieces: Sequence[Sequence[np.ndarray]]) -> list[list[np.ndarray]]:
        return [self.run(inputs) for inputs in pieces]

    def bind(self, inputs: Sequence[np.ndarray]) -> Callable[[], object]:
        """The call to time: the runtime's work on these inputs, with as little of ours as possible."""
        return functools.partial(self.run, inputs)


def engine_class(file_format: str) -> type[Engine]:
    return importlib.import_module(f".{file_format}_engine", __package__).ENGINE
