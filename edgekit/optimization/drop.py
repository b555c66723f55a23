"""Estimates a classifier's top-1 drop from few samples.

Counting changed answers is too noisy to steer by: fifty samples have about three. The errors in the scores are far
steadier. So they are resampled: the error that each sample has in its five likeliest classes is added to every other
sample's five likeliest scores, and the answers that change are counted over all those pairs. Without labels, a
changed answer costs the float model's probability of its own answer less that of the new one.

A model is far surer of the samples that it was trained on than of new ones, while a file's errors are as large on both.
So where its scores are saturated, they are also scaled down, to stand for samples at every distance from a boundary.
"""

import math

import numpy as np

from edgekit.tasks.outputs import are_probabilities, is_saturated, log_probabilities

_TOP_CLASSES = 5
_MAX_RESAMPLED_ERRORS = 200
"""Bounds the work, which is their number times the samples'."""
_LABELS_TO_COUNT = 300
"""A heuristic: with this many labelled samples, counting is steady enough."""
_SATURATED_TEMPERATURE = 3
"""A heuristic: without it, the one or two least certain samples make up nearly all of the KL."""


def expected_drop(
    reference: np.ndarray, scores: np.ndarray, labels: np.ndarray | None, test_samples: int
) -> tuple[float, float]:
    """Return the drop in points, and the standard error with which `test_samples` like these will measure it."""
    before, after = _log_probabilities(reference, scores)
    if labels is not None and len(labels) >= _LABELS_TO_COUNT:
        changes = (before.argmax(1) == labels).astype(float) - (after.argmax(1) == labels)
        standard_error = float(changes.std()) * math.sqrt(1 / test_samples + 1 / len(labels))
        return 100 * float(changes.mean()), 100 * standard_error

    top_classes = np.argsort(-before, axis=1)[:, :_TOP_CLASSES]
    answer_left_top = (after.argmax(1)[:, None] != top_classes).all(1)
    before = _centred(np.take_along_axis(before, top_classes, 1))
    after = _centred(np.take_along_axis(after, top_classes, 1))
    # An error that only scales the scores changes no answer, so the least-squares gain is taken out.
    gain = max(float((before * after).sum() / max((before * before).sum(), 1e-30)), 1e-3)
    errors = (after / gain - before)[:_MAX_RESAMPLED_ERRORS]

    losses, changed = _resample(before[:, None], errors, answer_left_top)
    # A check with labels counts each changed answer as a whole sample or none.
    variance = losses.var() if labels is None else changed.mean()
    if is_saturated(reference):
        losses, _ = _resample(before[:, None] * _margin_factors(losses.shape), errors, answer_left_top)
    return 100 * float(losses.mean()), 100 * math.sqrt(variance / test_samples)


def softened_kl(reference: np.ndarray, scores: np.ndarray) -> float:
    """Return the mean KL divergence at a temperature, which ranks candidates where the scores are saturated."""
    before, after = (
        log_probabilities(each / _SATURATED_TEMPERATURE, already_probabilities=False)
        for each in _log_probabilities(reference, scores)
    )
    return float((np.exp(before) * (before - after)).sum(1).mean())


def _log_probabilities(reference: np.ndarray, scores: np.ndarray) -> list[np.ndarray]:
    given_as_probabilities = are_probabilities(reference)
    return [log_probabilities(x.reshape(len(x), -1).astype(float), given_as_probabilities) for x in (reference, scores)]


def _resample(scores: np.ndarray, errors: np.ndarray, answer_left_top: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's loss and whether its answer changed, as [sample, error]. `scores` start with the largest."""
    probabilities = np.exp(scores - scores[..., :1])
    probabilities /= probabilities.sum(2, keepdims=True)
    answers = (scores + errors).argmax(2)
    kept = np.take_along_axis(probabilities, answers[..., None], 2)[..., 0]
    return probabilities[..., 0] - kept * ~answer_left_top[:, None], answers > 0


def _margin_factors(shape: tuple[int, ...]) -> np.ndarray:
    """A heuristic: their density grows linearly from 0 to 1, as most new samples are easy ones too."""
    quantiles = (np.arange(math.prod(shape)) + 0.5) / math.prod(shape)
    return np.sqrt(np.random.default_rng(0).permutation(quantiles)).reshape(*shape, 1)


def _centred(rows: np.ndarray) -> np.ndarray:
    return rows - rows.mean(1, keepdims=True)
