"""Lossless encodings of a weight's values, and the search for the smallest.

An encoding is found from the values alone, so zeros and codebooks survive every rewrite that keeps them true.
"""

from dataclasses import dataclass

import numpy as np

RUN = 4
"""The length of a block of zeros, and of a product-quantized vector."""

_STEP_BYTES = 600  # about what the operators and tables of one decoding step add to a file
_GLANCE = 4096


def worth_decoding(encoded_bytes: float, plain_bytes: int) -> bool:
    """Decoding slows loading, and hides the weights from other tools."""
    return encoded_bytes < 0.85 * plain_bytes


def fits_float16(values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return values.dtype == np.float32 and np.array_equal(values.astype(np.float16), values)


@dataclass(frozen=True)
class Plain:
    values: np.ndarray

    @property
    def size_bytes(self) -> int:
        return self.values.nbytes


@dataclass(frozen=True)
class Bits:
    """Small whole numbers, in planes of 4, 2 or 1 bits that each fill their bytes."""

    planes: "dict[int, Encoding]"
    """By width, lowest bits first."""
    count: int

    @property
    def size_bytes(self) -> int:
        return sum(plane.size_bytes + _STEP_BYTES for plane in self.planes.values())


@dataclass(frozen=True)
class Table:
    """Rows of `entries`, one after another."""

    entries: np.ndarray
    indices: Bits | Plain

    @property
    def size_bytes(self) -> int:
        return self.entries.nbytes + self.indices.size_bytes + _STEP_BYTES


@dataclass(frozen=True)
class Masked:
    """One bit for each run of values, and the runs that are not all zero."""

    mask: Bits
    run: int
    values: "Encoding"
    dtype: np.dtype

    @property
    def size_bytes(self) -> int:
        return self.mask.size_bytes + self.values.size_bytes + _STEP_BYTES


Encoding = Plain | Table | Masked


def smallest(values: np.ndarray) -> Encoding:
    """For a flat array."""
    runs = [run for run in (1, RUN) if values.size % run == 0]
    candidates = [*(_table(values, run) for run in runs), *(_masked(values, run, nested=True) for run in runs)]
    return _best(values, candidates)


def _best(values: np.ndarray, candidates: list[Table | Masked | None]) -> Encoding:
    worthy = [each for each in candidates if each and worth_decoding(each.size_bytes, values.nbytes)]
    return min(worthy, key=lambda each: each.size_bytes, default=Plain(values))


def _table(values: np.ndarray, run: int) -> Table | None:
    rows = np.ascontiguousarray(values).view(f"V{run * values.itemsize}")
    if values.nbytes < 2 * _STEP_BYTES or len(np.unique(rows[:_GLANCE])) > 256:
        return None
    distinct, indices = np.unique(rows.view(f"u{rows.itemsize}") if rows.itemsize <= 8 else rows, return_inverse=True)
    if len(distinct) > 256:
        return None
    width = max((len(distinct) - 1).bit_length(), 1)
    small = indices.astype(np.uint8)
    return Table(distinct.view(values.dtype).reshape(-1, run), Plain(small) if width == 8 else _bits(small, width))


def _masked(values: np.ndarray, run: int, nested: bool) -> Masked | None:
    rows = values.reshape(-1, run)
    kept = np.asarray(rows.any(axis=1))
    if values.nbytes < 2 * _STEP_BYTES or kept.mean() > 0.9:
        return None
    rest = rows[kept].ravel()
    tables = [_table(rest, length) for length in {1, run}] if nested else []
    return Masked(_bits(kept.astype(np.uint8), 1), run, _best(rest, [*tables]), values.dtype)


def _bits(numbers: np.ndarray, width: int) -> Bits:
    padded = np.pad(numbers, (0, -len(numbers) % 8))
    planes: dict[int, Encoding] = {}
    for bits in (4, 2, 1):
        if width & bits:
            fields = (padded & (2**bits - 1)).reshape(-1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
            packed = fields.sum(axis=1, dtype=np.uint8)
            # In a very sparse mask most bytes are zero, so they get a mask of their own.
            planes[bits] = _best(packed, [_masked(packed, 1, nested=False)])
            padded = padded >> bits
    return Bits(planes, len(numbers))


def byte_fields(bits: int) -> np.ndarray:
    """Row b holds the numbers packed in the byte b."""
    return (np.arange(256, dtype=np.uint8)[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
