"""The error of one output, as a whole and slice by slice."""

import numpy as np

from edgekit.report.accuracy import DeadSlices, OutputError

_MAX_DB = 200.0
_DEAD_DB = 3.0
_STUCK_DB = 20.0
_MIN_SLICE_VALUES = 8
_MIN_SLICE_PEAK = 0.05  # scores of classes that never occur round to zero, and do no harm


def snr_db(signal: np.ndarray | float, noise: np.ndarray | float) -> np.ndarray:
    """From two sums of squares."""
    tiny = 1e-300
    decibels = 10 * (np.log10(np.maximum(signal, tiny)) - np.log10(np.maximum(noise, tiny)))
    return np.where(np.equal(noise, 0), _MAX_DB, decibels.clip(-_MAX_DB, _MAX_DB))


class _Slices:
    """Totals for each position along one axis. A large half of an output can hide the loss of a small half."""

    def __init__(self, axis: int, length: int) -> None:
        self.axis = axis
        self.values = 0
        self.signal, self.noise, self.peak = np.zeros((3, length))
        self.low, self.high = np.full(length, np.inf), np.full(length, -np.inf)

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        others = tuple(axis for axis in range(expected.ndim) if axis != self.axis)
        self.values += expected.size // len(self.signal)
        self.signal += np.square(expected).sum(others)
        self.noise += np.square(actual - expected).sum(others)
        self.peak = np.maximum(self.peak, np.abs(expected).max(others))
        self.low = np.minimum(self.low, actual.min(others))
        self.high = np.maximum(self.high, actual.max(others))

    def dead(self) -> DeadSlices | None:
        limit = np.where(self.low == self.high, _STUCK_DB, _DEAD_DB)
        where = np.flatnonzero((snr_db(self.signal, self.noise) < limit) & (self.peak >= _MIN_SLICE_PEAK))
        if not where.size or self.values < _MIN_SLICE_VALUES:
            return None
        return DeadSlices(axis=self.axis, length=len(self.signal), count=where.size, first=where[0], last=where[-1])


class SignalTally:
    def __init__(self, name: str) -> None:
        self._name = name
        self._signal = self._noise = self._max_abs = 0.0
        self._slices: list[_Slices] = []
        self._first: tuple[np.ndarray, np.ndarray] | None = None
        self._expected_change = self._actual_change = 0.0

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        expected, actual = (np.atleast_1d(values).astype(np.float64) for values in (expected, actual))
        if not expected.size:
            return
        if self._first is None:
            self._first = expected[0], actual[0]
            self._slices = [_Slices(axis, length) for axis, length in enumerate(expected.shape) if axis and length > 1]
        self._signal += np.square(expected).sum()
        self._noise += np.square(actual - expected).sum()
        self._max_abs = max(self._max_abs, np.abs(actual - expected).max())
        if expected.shape[1:] != self._first[0].shape:  # the batch is on another axis
            return
        self._expected_change += np.square(expected - self._first[0]).sum()
        self._actual_change += np.square(actual - self._first[1]).sum()
        for slices in self._slices:
            slices.add(expected, actual)

    def result(self) -> OutputError:
        dead = [found for slices in self._slices if (found := slices.dead())]
        return OutputError(
            name=self._name,
            snr_db=float(snr_db(self._signal, self._noise)),
            max_abs=self._max_abs,
            dead=max(dead, key=lambda found: found.count / found.length, default=None),
            # A change under 1% is within one int8 step.
            constant=bool(self._actual_change == 0 and self._expected_change > 1e-4 * self._signal),
        )
