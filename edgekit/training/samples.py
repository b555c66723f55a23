"""Training data as tensors."""

import hashlib
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgekit.data import Data, IndexedData, Preprocessing, open_data, spool
from edgekit.errors import InputError
from edgekit.progress import track
from edgekit.training.objective import UNLABELLED, Inputs

MEMORY_LIMIT_BYTES = 1_000_000_000
"""A heuristic: it leaves room on a small machine, and holds about 6,600 RGB images of 224×224."""
_READ_BATCH_SIZE = 256
"""A heuristic: it only sets how much is decoded at once, and how often the progress bar moves."""
_CACHED_VALUES, _LARGE_BATCH_SIZE = 620_000, 64
"""Four photos' inputs. In larger batches the activations leave a CPU's cache, and MobileNetV2 takes twice as long."""
_DIGEST_SAMPLES = 8
"""A heuristic: enough to tell data sets apart, without decoding a large one."""


def open_indexed(
    data: Any,
    stack: ExitStack,
    preprocessing: Preprocessing | None,
    classes: Sequence[str] | int | None,
    **options: Any,
) -> IndexedData:
    """Open a DATA argument for random access."""
    return indexed(open_data(data, preprocessing, classes, **options), stack)


def indexed(data: Data, stack: ExitStack) -> IndexedData:
    """Give the data random access. An iterable is written to a temporary file, which `stack` deletes."""
    return data if isinstance(data, IndexedData) else stack.enter_context(spool(data, sys.maxsize))


@contextmanager
def explaining_data_errors(data: IndexedData) -> Iterator[None]:
    """Wrap a model's first run on `data`. A failure most likely means that the two do not fit, and is reported so."""
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        shapes = " and ".join(map(str, data.sample_shapes))
        raise InputError(f"the model fails on samples of shape {shapes} from {data.source}: {error}") from error


class Samples:
    """A data set as batches of tensors, for `fit` and `top1`. `data` is what `edgekit.data.open_data` returns.

    Data of up to 1 GB is decoded once and kept in memory. Larger data is decoded again for every batch.
    """

    def __init__(self, data: IndexedData) -> None:
        self.data = data
        self.labels = data.labels
        self._in_memory: list[np.ndarray] | None = None
        first = data.take([0], raw=True).inputs
        sample_bytes = sum(values.nbytes for values in first)
        if len(data) * sample_bytes <= MEMORY_LIMIT_BYTES:
            self._in_memory = [np.empty((len(data), *values.shape[1:]), values.dtype) for values in first]
            for start in track(range(0, len(data), _READ_BATCH_SIZE), f"Reading {data.source}"):
                rows = slice(start, start + _READ_BATCH_SIZE)
                for stored, values in zip(self._in_memory, data.take(rows, raw=True).inputs, strict=True):
                    stored[rows] = values

    def __len__(self) -> int:
        return len(self.data)

    def take(self, rows: np.ndarray, device: torch.device) -> tuple[Inputs, Tensor | None]:
        """Return the preprocessed inputs and the labels of the samples at these indices. Labels may be None."""
        labels = None if self.labels is None else torch.from_numpy(self.labels[rows]).to(device)
        return tuple(torch.from_numpy(values).to(device) for values in self._arrays(rows)), labels

    def _arrays(self, rows: np.ndarray) -> list[np.ndarray]:
        if self._in_memory:
            arrays = [stored[rows] for stored in self._in_memory]
        else:
            arrays = list(self.data.take(rows, raw=True).inputs)
        if self.data.preprocessing:
            arrays[0] = self.data.preprocessing.normalize(arrays[0])
        return arrays

    def in_order(
        self, size: int | None, device: torch.device, rows: np.ndarray | None = None
    ) -> Iterator[tuple[Inputs, Tensor | None]]:
        """Yield all the samples, or these `rows`, in batches of at most `size`. None takes a size that runs fast."""
        if size is None:
            fitting = _CACHED_VALUES // sum(map(math.prod, self.data.sample_shapes))
            size = min(max(fitting, 1), _LARGE_BATCH_SIZE) if device.type == "cpu" else _LARGE_BATCH_SIZE
        rows = np.arange(len(self)) if rows is None else rows
        for start in range(0, len(rows), size):
            yield self.take(rows[start : start + size], device)

    def digest(self) -> str:
        """Return a hash of the number of samples, their labels and a few of their inputs."""
        rows = np.linspace(0, len(self) - 1, _DIGEST_SAMPLES).astype(int)
        parts = [np.array(len(self)), *self.data.take(rows).inputs]
        if self.labels is not None:
            parts.append(self.labels)
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


class JoinedSamples(Samples):
    """Several data sets as one. Where only some have labels, the samples of the others get `UNLABELLED`."""

    def __init__(self, parts: Sequence[Samples]) -> None:
        self.data = parts[0].data
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        labels = [np.full(len(part), UNLABELLED) if part.labels is None else part.labels for part in parts]
        self.labels = np.concatenate(labels) if any(part.labels is not None for part in parts) else None

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _arrays(self, rows: np.ndarray) -> list[np.ndarray]:
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        by_part = [
            self._parts[owner]._arrays(rows[owners == owner] - self._starts[owner]) for owner in np.unique(owners)
        ]
        positions = np.argsort(np.argsort(owners, kind="stable"))
        return [np.concatenate(pieces)[positions] for pieces in zip(*by_part, strict=True)]

    def digest(self) -> str:
        return hashlib.sha256("".join(part.digest() for part in self._parts).encode()).hexdigest()
