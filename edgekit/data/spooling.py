"""A bounded sample of any data, kept on disk so that it can be read again."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO

import numpy as np

from edgekit.data.dataset import Data, IndexedData
from edgekit.data.disk import DiskArray
from edgekit.data.labels import Labels
from edgekit.errors import InputError
from edgekit.progress import track

_BATCH_SIZE = 16


@contextmanager
def spool(data: Data, limit: int, seed: int = 0) -> Iterator[IndexedData]:
    """A uniform sample of at most `limit` samples, shuffled. The same data and seed give the same sample."""
    if limit < 1:
        raise InputError(f"at least one sample is needed, not {limit}")
    random = np.random.default_rng(seed)
    if isinstance(data, IndexedData):
        data = data[np.sort(random.permutation(data.count)[:limit])]
    with ExitStack() as stack:
        try:
            files = [stack.enter_context(tempfile.TemporaryFile()) for _ in data.sample_shapes]
            sample = _fill(files, data, limit, random)
        except OSError as error:
            raise InputError(f"cannot keep a sample of {data.source} in {tempfile.gettempdir()}: {error}") from error
        yield sample[random.permutation(sample.count)]


def _fill(files: Sequence[IO[bytes]], data: Data, limit: int, random: np.random.Generator) -> IndexedData:
    """Reservoir sampling, with one fixed-size slot per sample in each input's file."""
    kept: dict[int, tuple[str, int]] = {}
    dtypes: list[np.dtype] = []
    seen = 0
    total = None if data.count is None else -(-data.count // _BATCH_SIZE)
    for batch in track(data.raw_batches(_BATCH_SIZE), f"Reading {data.source}", total):
        dtypes = [values.dtype for values in batch.inputs]
        for row, name in enumerate(batch.names):
            slot = seen if seen < limit else int(random.integers(seen + 1))
            seen += 1
            if slot < limit:
                kept[slot] = (name, 0 if batch.labels is None else batch.labels[row])
                for file, values in zip(files, batch.inputs, strict=True):
                    file.seek(slot * values[row].nbytes)
                    file.write(values[row].tobytes())
    if not kept:
        raise InputError(f"{data.source} is empty")
    columns = []
    for file, shape, dtype in zip(files, data.sample_shapes, dtypes, strict=True):
        file.seek(0)
        columns.append(DiskArray(file, (len(kept), *shape), dtype))
    names, indices = zip(*kept.values(), strict=True)
    classes = data.classes or [str(i) for i in range(max(indices) + 1)]
    labels = Labels(np.array(indices, np.int64), classes) if data.labelled else None
    return IndexedData(data.source, columns, labels, data.preprocessing, names, data.notes)
