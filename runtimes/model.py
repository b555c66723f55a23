"""A file that is called like the PyTorch model it came from."""

import threading
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from edgekit.errors import InputError
from edgekit.manifest import Manifest, Port
from edgekit.runtimes import ports

_PIECES_AT_ONCE = 8
"""A request to a target takes longer than a small model does, and must be answered within the time limit."""


class Runnable(Protocol):
    """A file in its runtime, here or on a target."""

    runtime: str
    input_shapes: list[list[int | None]]

    def run_each(self, pieces: Sequence[Sequence[np.ndarray]]) -> list[list[np.ndarray]]: ...


class LoadedModel:
    """Takes and gives NumPy arrays in the PyTorch model's layout and output structure, at any batch size."""

    def __init__(self, name: str, manifest: Manifest, engine: Runnable) -> None:
        self.name, self.manifest, self.runtime = name, manifest, engine.runtime
        self._engine = engine
        self._lock = threading.Lock()  # an engine has one set of buffers
        self._inputs, self._outputs = manifest.inputs, manifest.outputs
        if len(engine.input_shapes) != len(self._inputs):
            raise InputError(f"{name} has {len(engine.input_shapes)} inputs, but its manifest has {len(self._inputs)}")
        if all(port.shape[:1] == (1,) and ports.batch_axis(port) is None for port in self._inputs + self._outputs):
            self._inputs, self._outputs = _with_open_batch(self._inputs), _with_open_batch(self._outputs)
        self._file_batch = self._find_file_batch()

    def _find_file_batch(self) -> int | None:
        for port, shape in zip(self._inputs, self._engine.input_shapes, strict=True):
            axis = ports.batch_axis(port)
            if axis is not None and (size := shape[ports.file_order(port).index(axis)]) is not None:
                return size // -port.shape[axis]
        return None

    def __repr__(self) -> str:
        return f"<{self.name} in {self.runtime}>"

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        if named:
            names = [port.name for port in self._inputs]
            if sorted(named) != sorted(names[len(positional) :]):
                raise InputError(f"{self.name} takes {names}; got {len(positional)} by position and {list(named)}")
            positional += tuple(named[name] for name in names[len(positional) :])
        return ports.nest(self.manifest.structure, self.run(positional))

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Flat inputs to flat outputs, both in the manifest's order."""
        if len(inputs) != len(self._inputs):
            raise InputError(f"{self.name} takes {[port.name for port in self._inputs]}; got {len(inputs)} inputs")
        arrays = [np.asarray(array) for array in inputs]
        batches = set(map(ports.batch_size, self._inputs, arrays)) - {None}
        if len(batches) > 1:
            raise InputError(f"the inputs of {self.name} differ in batch size: {[array.shape for array in arrays]}")
        batch = batches.pop() if batches else None
        if batch is None or self._file_batch is None or batch == self._file_batch:
            return self._run_each([arrays])[0]
        return self._run_in_pieces(arrays, batch, self._file_batch)

    def _run_each(self, pieces: list[list[np.ndarray]]) -> list[list[np.ndarray]]:
        converted = [list(map(ports.to_file, self._inputs, arrays)) for arrays in pieces]
        try:
            with self._lock:
                results = self._engine.run_each(converted)
        except InputError:
            raise
        except Exception as error:  # each runtime has its own types
            raise InputError(f"{self.runtime} failed to run {self.name}: {error}") from error
        return [list(map(ports.from_file, self._outputs, outputs)) for outputs in results]

    def _run_in_pieces(self, arrays: list[np.ndarray], batch: int, step: int) -> list[np.ndarray]:
        for port in self._outputs:
            if ports.batch_axis(port) is None:
                raise InputError(f"{self.name} takes only batch size {step}: its output `{port.name}` has no batch")
        pieces = [
            [_samples(port, x, start, step) for port, x in zip(self._inputs, arrays, strict=True)]
            for start in range(0, batch, step)
        ]
        results = []
        for first in range(0, len(pieces), _PIECES_AT_ONCE):
            results += self._run_each(pieces[first : first + _PIECES_AT_ONCE])
        return [
            _samples(port, np.concatenate(parts, ports.batch_axis(port)), 0, batch)
            for port, parts in zip(self._outputs, zip(*results, strict=True), strict=True)
        ]


def _with_open_batch(fixed: list[Port]) -> list[Port]:
    return [port.model_copy(update={"shape": (-1, *port.shape[1:])}) for port in fixed]


def _samples(port: Port, array: np.ndarray, start: int, count: int) -> np.ndarray:
    """`count` samples from `start` on. Past the end, the last row repeats."""
    axis = ports.batch_axis(port)
    if axis is None:
        return array
    first, end = -port.shape[axis] * start, -port.shape[axis] * (start + count)
    if end <= array.shape[axis]:
        return array[(slice(None),) * axis + (slice(first, end),)]
    return array.take(range(first, end), axis, mode="clip")
