"""Training data as tensors."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from edgekit.data import IndexedData
from edgekit.errors import InputError
from edgekit.progress import track
from edgekit.training.objective import Inputs

MEMORY_LIMIT_BYTES = 1_000_000_000
_READ_SIZE = 256


@contextmanager
def trying_on(data: IndexedData) -> Iterator[None]:
    """Around a model's first run, whose failure most likely means that the data does not fit it."""
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        shapes = " and ".join(map(str, data.sample_shapes))
        raise InputError(f"the model fails on samples of shape {shapes} from {data.source}: {error}") from error


class Samples:
    """Random access to `data`. It is decoded once if it fits in the memory limit, and otherwise for every batch."""

    def __init__(self, data: IndexedData) -> None:
        self.data = data
        self._labels = data.labels
        self._held: list[np.ndarray] | None = None
        first = data.take([0], raw=True).inputs
        if len(data) * sum(values.nbytes for values in first) <= MEMORY_LIMIT_BYTES:
            self._held = [np.empty((len(data), *values.shape[1:]), values.dtype) for values in first]
            for start in track(range(0, len(data), _READ_SIZE), f"Reading {data.source}"):
                rows = slice(start, start + _READ_SIZE)
                for held, values in zip(self._held, data.take(rows, raw=True).inputs, strict=True):
                    held[rows] = values

    def __len__(self) -> int:
        return len(self.data)

    def take(self, rows: np.ndarray, device: torch.device) -> tuple[Inputs, Tensor | None]:
        arrays = [held[rows] for held in self._held] if self._held else list(self.data.take(rows, raw=True).inputs)
        if self.data.preprocessing:
            arrays[0] = self.data.preprocessing.normalize(arrays[0])
        labels = None if self._labels is None else torch.from_numpy(self._labels[rows]).to(device)
        return tuple(torch.from_numpy(values).to(device) for values in arrays), labels

    def in_order(self, size: int, device: torch.device) -> Iterator[tuple[Inputs, Tensor | None]]:
        for start in range(0, len(self), size):
            yield self.take(np.arange(start, min(start + size, len(self))), device)

    def digest(self) -> str:
        """Tells data sets apart by their size, their labels and a few samples."""
        some = self.data.take(np.linspace(0, len(self) - 1, 8).astype(int)).inputs
        parts = [np.array(len(self)), *some, *([] if self._labels is None else [self._labels])]
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()
