"""The interface that every data source has: `Data`, its random-access form `IndexedData`, and their `Batch`."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from edgekit.data.labels import Labels
from edgekit.data.preprocessing import Preprocessing
from edgekit.errors import InputError
from edgekit.manifest import ANY_SIZE

Item = TypeVar("Item")

GUESSED_SCALE_NOTE = "no preprocessing is known, so uint8 images are scaled to 0..1"
READ_BATCH_SIZE = 16
"""For passes that only read the data. Any size gives the same result, and a small one needs little memory."""


@dataclass(frozen=True)
class Batch:
    """Some samples, ready to be passed to a model. `len(batch)` is their number."""

    inputs: tuple[np.ndarray, ...]
    """One array per input of the model, in PyTorch's layout. Floats are float32; integers keep their type."""
    labels: np.ndarray | None
    """Each sample's class index, or None for unlabelled data."""
    names: list[str]
    """Each sample's path, or its position."""
    targets: list[Any] | None = None
    """Each sample's boxes, mask, text, tags, numbers or image, if those were asked for. One without any has None."""
    starts: np.ndarray | None = None
    """For a model with state, whose samples are steps: whether each begins a sequence."""

    def __len__(self) -> int:
        return len(self.names)

    def rows(self, chosen: slice) -> "Batch":
        def part(values: Any) -> Any:
            return None if values is None else values[chosen]

        return Batch(tuple(map(part, self.inputs)), *map(part, (self.labels, self.names, self.targets, self.starts)))

    def fingerprints(self) -> list[bytes]:
        """Return a hash of each sample's inputs, for finding duplicates."""
        samples = (b"".join(values[row].tobytes() for values in self.inputs) for row in range(len(self)))
        return [hashlib.sha256(sample).digest() for sample in samples]


@dataclass(frozen=True)
class Targets:
    """The targets of a data set, which are read one sample at a time."""

    read: Callable[[int], Any]
    """Returns the target of the sample in a row, or None if it has none."""
    classes: list[str] | None = None
    notes: list[str] = field(default_factory=list)


class Column(Protocol):
    """The samples of one input, in memory or on disk, read by an array of row numbers. A NumPy array is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


class RaggedColumn:
    """A `Column` whose samples may differ in shape. `shape` has `ANY_SIZE` where they do."""

    def __init__(
        self, sample_shapes: Sequence[Sequence[int]] | np.ndarray, dtype: Any, read: Callable[[int], np.ndarray]
    ) -> None:
        self.sample_shapes = np.array(sample_shapes, np.int64)
        lengths = np.where(np.ptp(self.sample_shapes, 0), ANY_SIZE, self.sample_shapes[0])
        self.shape = (len(sample_shapes), *lengths.tolist())
        self.dtype = np.dtype(dtype)
        self._read = read

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if len(np.unique(self.sample_shapes[rows], axis=0)) > 1:
            raise InputError("the samples differ in shape, which only export, optimize and validate can take")
        return np.stack([self._read(row) for row in rows.tolist()])


class Data(ABC):
    """A source of samples that is read in batches. `open_data` returns one."""

    source: str
    """The name that messages use for the data: its path, if it has one."""
    count: int | None
    """The number of samples, or None for an iterable of batches."""
    sample_shapes: tuple[tuple[int, ...], ...]
    """Each input's shape, without the batch axis. It has `ANY_SIZE` where samples are known to differ."""
    dtypes: tuple[np.dtype, ...]
    """Each input's type in a batch."""
    labelled: bool
    """Whether batches have class labels."""
    has_targets: bool = False
    """Whether batches have `targets`."""
    classes: list[str] | None
    """The class names that the labels index, where they are known."""
    preprocessing: Preprocessing | None
    """Set for images only. Other arrays reach the model as they are."""
    notes: list[str]
    """Sentences about what was assumed while opening the data, to be shown to the user."""

    @property
    def is_ragged(self) -> bool:
        """Whether the samples are known to differ in shape."""
        return any(ANY_SIZE in shape for shape in self.sample_shapes)

    @property
    def holds_images(self) -> bool:
        """Whether the samples are images, to which `preprocessing` applies."""
        return self.preprocessing is not None

    @property
    def scale_is_guessed(self) -> bool:
        """Whether uint8 arrays are being scaled to 0..1 only because no preprocessing was given."""
        return GUESSED_SCALE_NOTE in self.notes

    def check_scale(self, runs_on: Callable[[tuple[np.ndarray, ...]], bool]) -> None:
        """Refuse a guessed scale if the model accepts uint8 inputs, since it then scales them itself.

        `runs_on` returns whether the model runs on the inputs that it is given.
        """
        if self.scale_is_guessed and runs_on((np.zeros((1, *self.sample_shapes[0]), np.uint8),)):
            raise InputError(
                f"{self.source} holds uint8 images, which would be scaled to 0..1, but the model takes uint8 itself: "
                "give float arrays, which reach it as they are"
            )

    @abstractmethod
    def raw_batches(self, size: int) -> Iterator[Batch]:
        """Yield the same batches as `batches`, but with images still as uint8 pixels."""

    def batches(self, size: int) -> Iterator[Batch]:
        """Yield all samples in order, `size` at a time. A batch is short where the data or a shape ends."""
        return map(self._normalized, self.raw_batches(size))

    def batch_count(self, size: int) -> int | None:
        """Return the number of `batches`, where that is known beforehand."""
        return None

    def fingerprints(self) -> list[bytes]:
        """Return a hash of each sample's inputs, for finding duplicates. This reads all the data."""
        return [fingerprint for batch in self.raw_batches(READ_BATCH_SIZE) for fingerprint in batch.fingerprints()]

    def check_shapes(self, shapes: Sequence[Sequence[int]]) -> None:
        """Refuse data that does not fit inputs of these shapes. They omit the batch; a negative size fits any."""
        if len(shapes) == len(self.sample_shapes) and all(map(_shape_fits, self.sample_shapes, shapes)):
            return
        found, wanted = (" and ".join(map(_describe_shape, each)) for each in (self.sample_shapes, shapes))
        raise InputError(f"{self.source} has samples of shape {found}, but the model takes {wanted}")

    def _normalized(self, batch: Batch) -> Batch:
        if self.preprocessing is None:
            return batch
        return replace(batch, inputs=(self.preprocessing.normalize(batch.inputs[0]),))


class IndexedData(Data):
    """Data with random access.

    `take` reads any samples as one batch. `data[a:b]` and `data[indices]` are views of a subset, and read nothing.
    """

    count: int

    def __init__(
        self,
        source: str,
        columns: Sequence[Column],
        labels: Labels | None = None,
        preprocessing: Preprocessing | None = None,
        names: Sequence[str] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self.source = source
        self.count = columns[0].shape[0]
        self.sample_shapes = tuple(tuple(column.shape[1:]) for column in columns)
        self.dtypes = tuple(
            np.dtype(np.float32) if preprocessing or column.dtype.kind == "f" else column.dtype.newbyteorder("=")
            for column in columns
        )
        self.labelled = labels is not None
        self.classes = labels.classes if labels else None
        self.preprocessing = preprocessing
        self.notes = [*notes, *(labels.notes if labels else [])]
        self._columns = columns
        self._labels = labels
        self._targets: Targets | None = None
        self._names = names
        self._rows = np.arange(self.count)
        self._starts: np.ndarray | None = None
        self._fingerprints: dict[int, bytes] = {}  # by row, and shared with every view

    @property
    def labels(self) -> np.ndarray | None:
        """Every sample's class index, or None for unlabelled data."""
        return self._labels.indices[self._rows] if self._labels else None

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, chosen: slice | Sequence[int] | np.ndarray) -> Self:
        view = copy.copy(self)
        view._rows = self._rows[chosen]
        view.count = len(view._rows)
        if self._starts is not None:  # a step that has lost the one before it begins a sequence
            view._starts = self._starts[chosen] | (np.diff(view._rows, prepend=-2) != 1)
        return view

    def with_sequences(self, numbers: np.ndarray) -> Self:
        """Return a view whose samples are steps. Neighbours with the same number are one sequence."""
        view = copy.copy(self)
        view._starts = np.diff(numbers, prepend=-1) != 0
        return view

    def with_targets(self, targets: Targets | None, notes: Sequence[str] = ()) -> Self:
        """Return a view that has these targets in place of its own."""
        view = copy.copy(self)
        view._targets = targets
        view.has_targets = targets is not None
        view.notes = [*self.notes, *notes, *(targets.notes if targets else [])]
        if targets:
            view.classes = targets.classes
        return view

    def take(self, chosen: slice | Sequence[int] | np.ndarray, raw: bool = False) -> Batch:
        """Read the chosen samples as one batch. With `raw`, images stay uint8 pixels."""
        rows = self._rows[chosen]
        names = [self._names[row] if self._names else f"sample {row}" for row in rows.tolist()]
        inputs = tuple(_canonical(column[rows], names, self.source) for column in self._columns)
        targets = [self._targets.read(row) for row in rows.tolist()] if self._targets else None
        starts = None if self._starts is None else self._starts[chosen]
        batch = Batch(inputs, self._labels.indices[rows] if self._labels else None, names, targets, starts)
        return batch if raw else self._normalized(batch)

    def raw_batches(self, size: int) -> Iterator[Batch]:
        return (self.take(rows, raw=True) for rows in self._batch_slices(size))

    def fingerprints(self) -> list[bytes]:
        """Return a hash of each sample's inputs. A sample is read for this only once, whichever view asks."""
        rows = self._rows.tolist()
        unread = self[np.flatnonzero([row not in self._fingerprints for row in rows])]
        if len(unread):
            self._fingerprints.update(zip(unread._rows.tolist(), Data.fingerprints(unread), strict=True))
        return [self._fingerprints[row] for row in rows]

    def batch_count(self, size: int) -> int:
        return sum(1 for _ in self._batch_slices(size))

    def _batch_slices(self, size: int) -> Iterator[slice]:
        """A batch also ends where the samples' shape changes."""
        changes = np.flatnonzero(np.diff(self.shapes(), axis=0).any(1)) + 1 if self.is_ragged else ()
        for first, end in pairwise([0, *changes, self.count]):
            for start in range(first, end, size):
                yield slice(start, min(start + size, end))

    def shapes(self) -> np.ndarray:
        """Return each sample's lengths, as [sample, axis], with the axes of all inputs side by side."""
        by_input = [
            column.sample_shapes[self._rows]
            if isinstance(column, RaggedColumn)
            else np.tile(np.array(column.shape[1:], np.int64), (self.count, 1))
            for column in self._columns
        ]
        return np.concatenate(by_input, 1)


def _describe_shape(shape: Sequence[int]) -> str:
    return str(tuple(length if length > 0 else "any" for length in shape)).replace("'", "")


def _shape_fits(found: Sequence[int], wanted: Sequence[int]) -> bool:
    return len(found) == len(wanted) and all(want < 0 or want == size for size, want in zip(found, wanted, strict=True))


def _canonical(values: np.ndarray, names: Sequence[str], source: str) -> np.ndarray:
    """Return floats as float32 and integers in the machine's byte order. Refuse NaN and infinity."""
    if values.dtype.kind != "f":
        return np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(values, np.float32)
    finite = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
    if not finite.all():
        raise InputError(f"{source}: {names[finite.argmin()]} holds NaN or infinity")
    return values


def leading(batches: Iterator[Item], samples: int, length: Callable[[Item], int]) -> list[Item]:
    """Take batches until they hold this many samples."""
    taken: list[Item] = []
    for batch in batches:
        taken.append(batch)
        samples -= length(batch)
        if samples <= 0:
            break
    return taken
