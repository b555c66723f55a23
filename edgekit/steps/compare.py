"""Run files beside the float model on the same data, and judge the difference."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from edgekit.data import Batch, Data, Preprocessing
from edgekit.data.labels import check_indices
from edgekit.errors import InputError
from edgekit.manifest import Manifest, Port
from edgekit.metrics.classification import ClassTally
from edgekit.metrics.signal import SignalTally
from edgekit.progress import track
from edgekit.report.accuracy import Accuracy

DEFAULT_MAX_DROP = 5.0
MIN_SNR_DB = 10.0
ANY_LOSS = 50.0
"""A `max_drop` this large accepts a collapse too."""

_BATCH_SIZE = 8
_SMALL_VALUES, _SMALL_BATCH_SIZE = 4096, 64
"""With so few values in a sample, handling a batch takes longer than running it."""
_MAX_DEAD_SHARE = 0.1
_MAX_RANGE_RATIO = 16

Reference = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


class Runner(Protocol):
    manifest: Manifest

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]: ...


def looks_like_classifier(outputs: Sequence[Port | np.ndarray | Sequence[int]]) -> bool:
    """Whether these outputs (ports, arrays or shapes) are one row of scores per sample. An embedding passes too."""
    if len(outputs) != 1:
        return False
    shape = outputs[0].shape if isinstance(outputs[0], Port | np.ndarray) else outputs[0]
    return len(shape) >= 2 and shape[1] > 1 and math.prod(shape[2:]) == 1


def compare(
    runs: Mapping[str, Runner],
    data: Data,
    reference: Reference | None,
    *,
    classifier: bool,
    labels: Sequence[str] | None = None,
) -> tuple[Accuracy, dict[str, Accuracy]]:
    """One pass over `data`. Returns the reference's accuracy and each file's. `labels` are the classes' names."""
    names = labels or data.classes
    files = {name: _FileTally(name, run, data, classifier, names) for name, run in runs.items()}
    own = ClassTally(names)
    size = min((_batch_size(run.manifest) for run in runs.values()), default=_BATCH_SIZE)
    samples = 0
    for batch in track(data.batches(size), "Validating", data.count and math.ceil(data.count / size)):
        samples += len(batch)
        expected = reference(batch.inputs) if reference else None
        if expected is not None:
            if any(np.isnan(values).any() for values in expected):
                raise InputError(f"the float model gives NaN for {batch.names[0]} or a sample just after it")
            if classifier:
                own.add(np.nan_to_num(expected[0]), None, batch.labels, batch.names)
        for file in files.values():
            file.add(batch, expected)
    if not samples:
        raise InputError(f"{data.source} is empty")
    accuracies = {name: file.result(samples) for name, file in files.items()}
    return own.result().model_copy(update={"samples": samples}), accuracies


def file_inputs(manifest: Manifest, inputs: Sequence[np.ndarray], used: Preprocessing | None) -> list[np.ndarray]:
    """The model's inputs as a file takes them: raw pixels where it normalizes them itself."""
    converted = list(inputs)
    for index, port in enumerate(manifest.inputs):
        if port.pixels and converted[index].dtype.kind == "f":
            preprocessing = used or Preprocessing.model_validate(manifest.preprocessing)
            converted[index] = preprocessing.to_pixels(converted[index])
    return converted


def _batch_size(manifest: Manifest) -> int:
    first = manifest.inputs[0].shape
    if first and min(first) >= 0:
        return max(first[0], 1)
    values = sum(abs(math.prod(port.shape)) for port in (*manifest.inputs, *manifest.outputs))
    has_tokens = any(port.dtype in ("int32", "int64") for port in manifest.inputs)  # few, however large the model
    return _SMALL_BATCH_SIZE if values <= _SMALL_VALUES and not has_tokens else _BATCH_SIZE


class _FileTally:
    def __init__(self, name: str, run: Runner, data: Data, classifier: bool, names: Sequence[str] | None) -> None:
        data.check_shapes([[size or -1 for size in port.shape[1:]] for port in run.manifest.inputs])
        self._name, self._run, self._data = name, run, data
        self._classes = ClassTally(names) if classifier else None
        self._signals = [SignalTally(port.name) for port in run.manifest.outputs]
        self._ranges = [(math.inf, -math.inf) for _ in run.manifest.inputs]
        self._not_finite: dict[str, str] = {}
        self._compared = False
        self._assumed = classifier and not names and not data.labelled

    def add(self, batch: Batch, expected: list[np.ndarray] | None) -> None:
        manifest = self._run.manifest
        self._ranges = [
            (min(low, float(values.min())), max(high, float(values.max())))
            for (low, high), values in zip(self._ranges, batch.inputs, strict=True)
        ]
        actual = self._run.run(file_inputs(manifest, batch.inputs, self._data.preprocessing))
        if expected is not None:
            self._check_shapes(actual, expected)
        for index, port in enumerate(manifest.outputs):
            # Infinity is no fault where the float model gives it too, as for masked scores.
            wanted = np.zeros_like(actual[index]) if expected is None else expected[index]
            finite = np.isfinite(actual[index])
            if not (finite | (actual[index] == wanted)).all():
                self._not_finite.setdefault(port.name, batch.names[0])
            if expected is not None:
                finite &= np.isfinite(wanted)
                self._signals[index].add(np.where(finite, wanted, 0), np.where(finite, actual[index], 0))
        self._compared = expected is not None
        if self._classes:
            if batch.labels is not None:
                check_indices(batch.labels, actual[0].shape[1], self._data.source)
            reference = None if expected is None else np.nan_to_num(expected[0])
            self._classes.add(np.nan_to_num(actual[0]), reference, batch.labels, batch.names)

    def _check_shapes(self, actual: list[np.ndarray], expected: list[np.ndarray]) -> None:
        found, wanted = ([values.shape for values in each] for each in (actual, expected))
        if found != wanted:
            raise InputError(f"{self._name} gives outputs of shapes {found}, but the reference gives {wanted}")

    def result(self, samples: int) -> Accuracy:
        accuracy = self._classes.result() if self._classes else Accuracy(samples=samples)
        accuracy.outputs = [signal.result() for signal in self._signals] if self._compared else []
        accuracy.assumed_classifier = self._assumed
        accuracy.problems = [
            *filter(None, map(_range_mismatch, self._run.manifest.inputs, self._ranges)),
            *(f"output `{name}` holds NaN or infinity, first near {at}" for name, at in self._not_finite.items()),
        ]
        return accuracy


def _range_mismatch(port: Port, seen: tuple[float, float]) -> str | None:
    if (calibrated := port.calibrated_range) is None:
        return None
    small, large = sorted(max(map(abs, ends)) for ends in (calibrated, seen))
    if large <= _MAX_RANGE_RATIO * small:
        return None
    return (
        f"range mismatch: input `{port.name}` was calibrated on {calibrated[0]:.3g}..{calibrated[1]:.3g}, but this "
        f"data spans {seen[0]:.3g}..{seen[1]:.3g}; preprocess both in the same way"
    )


def check_max_drop(max_drop: float | None) -> None:
    if max_drop is not None and not 0 <= max_drop <= 100:
        raise InputError(f"--max-drop is in top-1 points, from 0 to 100, not {max_drop}")


def judge(name: str, accuracy: Accuracy, max_drop: float | None = None) -> list[str]:
    """The checks that a file fails, as sentences."""
    limit = DEFAULT_MAX_DROP if max_drop is None else max_drop
    failures = list(accuracy.problems)
    if limit < ANY_LOSS:
        collapse = _collapse(accuracy) if accuracy.agreement is not None else []
        is_signal = accuracy.agreement is None or (accuracy.assumed_classifier and max_drop is None)
        failures += collapse or (_lost_signal(accuracy) if is_signal else [])
    if accuracy.drop is not None and accuracy.drop > limit + 1e-9:
        amount = f"an estimated {accuracy.drop:.1f}" if accuracy.drop_is_estimate else f"{accuracy.drop:.1f}"
        failures.append(f"top-1 accuracy drops by {amount} points, more than the {limit:g} allowed")
    return [f"{name}: {failure}" for failure in failures]


def _collapse(accuracy: Accuracy) -> list[str]:
    """A drop can stay small through a collapse: on few samples, or where the float model is unsure or wrong too."""
    agreement, correlation = accuracy.agreement or 0, accuracy.correlation or 0
    if any(output.constant for output in accuracy.outputs):
        return ["the model has collapsed: it gives the same output for every sample"]
    if correlation < (0.9 if agreement < 50 else 0.5):
        return [
            f"the model has collapsed: {agreement:.1f}% of its answers agree with the float model's, "
            f"and their scores correlate by {correlation:.2f}"
        ]
    return []


def _lost_signal(accuracy: Accuracy) -> list[str]:
    failures = []
    for output in accuracy.outputs:
        if output.snr_db < MIN_SNR_DB:
            fault = f"has a signal-to-noise ratio of {output.snr_db:.1f} dB, under {MIN_SNR_DB:g}"
        elif output.constant:
            fault = "has collapsed: it is the same for every sample"
        elif output.dead and output.dead.count >= _MAX_DEAD_SHARE * output.dead.length:
            fault = f"is partly dead: {output.dead} have lost their signal"
        else:
            continue
        failures.append(f"output `{output.name}` {fault}")
    return failures
