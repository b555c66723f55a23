"""Infers what a model's outputs are, from the float model's values alone. Calibration and the verdict both ask here.

Every output gets an `OutputKind`: which of its values are scores in 0..1, and which axis could hold classes.
A model whose only output is one row of C values for each sample may be a classifier. The first test that holds says
what the row is:

    PROBABILITIES  every row is non-negative and sums to 1
    TAGS           every value is in 0..1
    VALUES         the softmax is not confident: the mean of its maximum is under 1 / C + 0.1
    LOGITS         one value stands out: the median row's maximum is over 1.3 σ √(2 ln C), and some value is under −1
    LIKELY_LOGITS  otherwise

σ √(2 ln C) is about the largest of C Gaussian values. It is taken after removing each column's and each row's mean.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

import numpy as np

from edgekit.manifest import TaskSpec
from edgekit.tasks.open_axes import Axes, fold, join

_MIN_EXAMPLES, _MAX_EXAMPLES = 4, 32
"""Heuristics: how many samples the kinds are inferred from. Large outputs have enough values in a few."""
_MAX_EXAMPLE_VALUES = 2**24
"""This bounds the memory of those samples' outputs to 64 MiB of float32."""

_MIN_CONFIDENCE = 0.1
"""A heuristic: on average, a trained classifier's top probability is at least this far above chance."""
_MIN_PROMINENCE = 1.3
"""It lies between the measured 1.7 to 2.5 of ImageNet classifiers and the 0.8 or so of embeddings."""
_POOLED_FEATURE_FLOOR = -1.0
"""Pooled features also have prominent peaks, but ReLU, hard-swish, SiLU and GELU all keep them above this."""
_PROBABILITY_SUM_TOLERANCE = 1e-3
"""A heuristic: it allows for the rounding of a float16 softmax."""
_SATURATED_CONFIDENCE = 0.97
"""A heuristic, for the mean top probability."""
_MIN_PROBABILITY = 1e-6
"""A heuristic: it keeps the logarithm finite where a probability was rounded to 0."""
_CLASS_AXIS_BY_RANK = {3: 2, 4: 1}
"""PyTorch's conventions: (batch, token, class) and (batch, class, height, width)."""


class RowKind(Enum):
    """What a model's output holds, where that is a single row for each sample."""

    VALUES = auto()  # an embedding or a regression
    TAGS = auto()  # independent scores in 0..1
    LIKELY_LOGITS = auto()  # their softmax is confident, as is that of any large values
    LOGITS = auto()  # one class stands far out from the others
    PROBABILITIES = auto()


@dataclass(frozen=True, eq=False)
class OutputKind:
    """What the values of one output are."""

    scores: np.ndarray
    """True for values that are scores in 0..1, such as a detector's. It broadcasts against a batch."""
    std: float
    """The standard deviation between samples of the values that are not scores."""
    class_axis: int | None
    """The axis along which each pixel or token would have its classes."""
    discrete: bool
    """Whether it holds integers or booleans."""
    open_axes: Axes = ()
    """Those whose length changes from sample to sample."""

    @classmethod
    def of(cls, values: np.ndarray, open_axes: Axes = ()) -> Self:
        values = fold(values, open_axes)
        discrete = values.dtype.kind != "f"
        finite = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
        scores = np.zeros((), bool) if discrete or not finite.size else _find_scores(finite)

        is_other_value = ~np.broadcast_to(scores, finite.shape)[0]
        variances = finite.var(0, dtype=np.float64)[is_other_value]
        std = math.sqrt(variances.mean()) if variances.size else 0.0

        axis = _CLASS_AXIS_BY_RANK.get(values.ndim)
        partly_scores = scores.any() and not scores.all()
        has_classes = axis is not None and values.shape[axis] > 1 and not (discrete or partly_scores)
        return cls(scores, std, axis if has_classes else None, discrete, open_axes)


@dataclass(frozen=True)
class Outputs:
    """What all of a model's outputs are."""

    kinds: tuple[OutputKind, ...]
    row: RowKind | None
    """None unless the model has a single output, of one row for each sample, and may be a classifier."""
    mostly_background: bool = False
    """No answer depends on most of their values, as with a detector's, or the probabilities of rare classes."""

    @classmethod
    def of(cls, outputs: Sequence[np.ndarray], task: TaskSpec | None = None, open_axes: Sequence[Axes] = ()) -> Self:
        """Infer them from the float model's outputs for some samples. Labels and class names play no part."""
        arrays = [np.atleast_1d(values) for values in outputs]
        is_row = not any(open_axes) and single_row_length([values.shape for values in arrays]) is not None
        may_classify = is_row and (task is None or task.name == "classify")
        row = _infer_row(arrays[0]) if may_classify else None
        kinds = map(OutputKind.of, arrays, open_axes or [()] * len(arrays))
        return cls(tuple(kinds), row, task is not None and _is_mostly_background(task))

    @property
    def is_certain_classifier(self) -> bool:
        """Whether the values alone show that the model is a classifier."""
        return self.row in (RowKind.LOGITS, RowKind.PROBABILITIES)

    @property
    def is_likely_classifier(self) -> bool:
        """Whether it is a classifier or looks like one, as does an embedding or a regression with large values."""
        return self.is_certain_classifier or self.row is RowKind.LIKELY_LOGITS

    def classifies(self, named: bool) -> bool:
        """Return whether to optimize for the top class. `named` says that the user gave class names or labels."""
        return self.is_certain_classifier or (named and self.row in (RowKind.VALUES, RowKind.LIKELY_LOGITS))

    def gives_logits(self, named: bool) -> bool:
        """Return whether a training loss may take the softmax of the output."""
        return self.classifies(named) and self.row is not RowKind.PROBABILITIES


def _is_mostly_background(task: TaskSpec) -> bool:
    return task.name in ("detect", "transcribe") or (task.name == "segment" and not task.logits)


def example_count(values_per_sample: int) -> int:
    """Return how many samples' outputs to gather for `Outputs.of`."""
    fit_in_memory = _MAX_EXAMPLE_VALUES // max(values_per_sample, 1)
    return min(max(fit_in_memory, _MIN_EXAMPLES), _MAX_EXAMPLES)


def join_batches(batches: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Concatenate each output over the batches, as examples of its values. Those of another shape are resized."""
    return [join(parts) for parts in zip(*batches, strict=True)]


def single_row_length(shapes: Sequence[Sequence[int]]) -> int | None:
    """Return C if these are the shapes of a single output of (batch, C, 1, ...), as a classifier has, or else None."""
    if len(shapes) != 1 or len(shapes[0]) < 2:
        return None
    _batch, length, *rest = shapes[0]
    return length if length > 1 and math.prod(rest) == 1 else None


def are_probabilities(rows: np.ndarray) -> bool:
    return bool((rows >= 0).all() and np.allclose(rows.sum(axis=1), 1, atol=_PROBABILITY_SUM_TOLERANCE))


def log_probabilities(rows: np.ndarray, already_probabilities: bool) -> np.ndarray:
    """Return the log-softmax of logits, or the renormalized logarithm of probabilities."""
    logits = np.log(np.maximum(rows, _MIN_PROBABILITY)) if already_probabilities else rows
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def is_saturated(scores: np.ndarray) -> bool:
    """Whether a classifier is sure of nearly all these samples, as it is of those that it was trained on."""
    rows = scores.reshape(len(scores), -1).astype(float)
    return bool(np.exp(log_probabilities(rows, are_probabilities(rows)).max(1)).mean() > _SATURATED_CONFIDENCE)


def non_padding_mask(names: Sequence[str], inputs: Sequence[np.ndarray], output: np.ndarray) -> np.ndarray:
    """Return a mask that is False where the output is that of a padding token. It broadcasts against the output."""
    for name, mask in zip(names, inputs, strict=True):
        if name == "attention_mask" and mask.ndim == 2 and output.shape[:2] == mask.shape and output.ndim > 2:
            return (mask != 0).reshape(*mask.shape, *[1] * (output.ndim - 2))
    return np.ones((), bool)


def _infer_row(values: np.ndarray) -> RowKind:
    if values.dtype.kind != "f":
        return RowKind.VALUES
    rows = values.reshape(len(values), -1).astype(np.float64)
    # A masked class has a logit of minus infinity.
    finite = rows[np.isfinite(rows)]
    rows = np.nan_to_num(rows, posinf=finite.max(initial=0), neginf=finite.min(initial=0))
    if are_probabilities(rows):
        return RowKind.PROBABILITIES
    if rows.min() >= 0 and rows.max() <= 1:
        return RowKind.TAGS

    classes = rows.shape[1]
    top_probabilities = np.exp(log_probabilities(rows, already_probabilities=False)).max(1)
    if top_probabilities.mean() < _MIN_CONFIDENCE + 1 / classes:
        return RowKind.VALUES
    return RowKind.LOGITS if has_prominent_logits(rows) else RowKind.LIKELY_LOGITS


def has_prominent_logits(rows: np.ndarray) -> bool:
    """Whether one value stands out in most rows, as a trained classifier's logits do."""
    centred = rows - rows.mean(0)
    centred -= centred.mean(1, keepdims=True)
    gaussian_maximum = centred.std() * math.sqrt(2 * math.log(rows.shape[1]))
    prominent = np.median(centred.max(1)) > _MIN_PROMINENCE * gaussian_maximum
    return bool(prominent and rows.min() < _POOLED_FEATURE_FLOOR)


def _find_scores(values: np.ndarray) -> np.ndarray:
    """Return a mask of the scores: all values if they lie in 0..1, or the slices that do along the shortest axis."""
    if values.min() >= 0 and values.max() <= 1:
        return np.ones((), bool)
    for axis in sorted(range(1, values.ndim), key=lambda axis: values.shape[axis]):
        others = tuple(other for other in range(values.ndim) if other != axis)
        low, high = values.min(others, keepdims=True), values.max(others, keepdims=True)
        scores = (low >= 0) & (high <= 1)
        # Among rectified features, some channels stay under 1 by chance, and others only just pass it.
        by_chance = ((low >= 0) & (high > 1) & (high < 2)).any()
        if (scores & (high > 0)).any() and not by_chance:
            return scores
    return np.zeros((), bool)
