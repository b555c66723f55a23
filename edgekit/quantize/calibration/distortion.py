"""The distortion D: one number for how far a quantized graph's outputs are from the float model's.

It needs no labels. With y the float outputs and ŷ the quantized ones, it is the sum of the terms that apply:

    class probabilities   KL(softmax y ‖ softmax ŷ)
    other values          mean of (ŷ − y)² / σ², over each output's values and then over the outputs
    scores in 0..1        also SIGNAL_TOLERANCE × Σ (ŷ − y)² / Σ slope² / SCORE_TOLERANCE², for each output
    a task's decisions    0.02 × its `DecisionError` / the mean mass of a sample

σ² is the variance between samples, so the second term is a noise-to-signal ratio. The third sums over the scores that
could cross a decision threshold, with slope = 4y(1 − y), and Σ slope² averaged over example samples. Its quotient is
the squared error of a score at 0.5 (see `tasks.decisions`), scaled so that the two tolerances count alike. The last
is for boxes, masks and text. It takes the place of the third, and leaves the second a twentieth of its weight.
A classifier has the first alone, unless it is sure of nearly all the examples.

A model's state counts as other values in the estimate, which sees one step. It does not count in a measurement, which
runs whole sequences and so sees what its errors lead to.

`measure` computes D from outputs. `random_directions` lets one backward pass estimate it for an error anywhere in the
graph. To second order D = ½ eᵀHe for an output error e, where H is the Fisher matrix for classes, and diagonal
otherwise. Draw v with E[vvᵀ] = H and back-propagate it. A tensor with the Jacobian J then gets the gradient g = Jᵀv,
and for any small error δ in that tensor

    E[½ (g·δ)²] = ½ δᵀ(JᵀHJ)δ ≈ D.

This is the Gauss-Newton, or Fisher, sensitivity, sampled with random signs as in Hutchinson's estimator (1989). BRECQ
(Li et al., 2021) keeps only the Fisher matrix's diagonal, whereas this keeps the cross terms between the positions of a
channel. HAWQ-V2 (Dong et al., 2020) takes the trace of the training loss's Hessian instead, which needs labels and a
second backward pass.
"""

from collections.abc import Sequence
from math import prod
from typing import TypeVar

import numpy as np
import torch

from edgekit.graph import Graph
from edgekit.tasks import open_axes
from edgekit.tasks.decisions import score_slopes
from edgekit.tasks.outputs import OutputKind, Outputs, RowKind, is_saturated, log_probabilities, non_padding_mask
from edgekit.tasks.signal import carries_signal, signal_power
from edgekit.tasks.task import DecisionError, Task

SIGNAL_TOLERANCE = 0.005
"""The noise-to-signal ratio that the default allows. A chosen target: 23 dB, or a cosine similarity of 0.9975."""
SCORE_TOLERANCE = 0.012
"""The RMS error allowed in a score of 0.5. A chosen target: scores near a threshold move by under 0.01 on average."""
MIN_DECISION_MASS = 1.0
"""That of one box over the threshold, one character, or two pixels that are tied between two classes."""

_DECISION_DISTORTION = 0.02
"""The distortion of a task's decision error at its tolerance. It is the KL divergence that a classifier may have."""
_BACKGROUND_SHARE = 0.05
"""A heuristic: the other values still count a little, for classes and objects that calibration does not see."""
_MIN_RELATIVE_VARIANCE = 1e-7
"""No slice's variance counts as less than this share of its output's. A heuristic, which bounds the slice's weight."""
_MAX_RANGE_IN_DEVIATIONS = 10
"""A slice's standard deviation counts as at least its range over this. A heuristic: a slice that is seldom active has
a small variance, but its signal is not small."""
_MAX_DISTORTION = 1e6
"""Stands for NaN and infinity, so that means and comparisons still work."""
_MIN_PROBABILITY = 1e-6
"""Keeps the Fisher matrix's 1 / p finite."""
_MIN_LOSS = 1e-12
"""Keeps the gradient of its root finite."""

_Array = TypeVar("_Array", np.ndarray, torch.Tensor)


class Distortion:
    """The distortion for one model.

    `example_outputs` has one array for each output: the float model's values for some samples, which show its kind.
    """

    def __init__(
        self, graph: Graph, example_outputs: Sequence[np.ndarray], has_class_names: bool, task: Task | None
    ) -> None:
        self.task = task
        self._input_names = graph.inputs
        self._open_axes = [graph[x].open_axes for x in graph.outputs.values()]
        folded = list(map(open_axes.fold, example_outputs, self._open_axes))
        output_count = len(graph.answer_outputs)
        self._state_weights = [_value_weights(values) / len(graph.state) for values in folded[output_count:]]

        example_outputs = example_outputs[:output_count]
        self.outputs = Outputs.of(example_outputs, task.spec if task else None, self._open_axes[:output_count])
        self.has_class_term = self.outputs.is_likely_classifier
        only_classes_matter = self.has_class_term and self.outputs.classifies(has_class_names)
        # Saturated probabilities show no error, so the logits then count as other values too.
        self.has_value_term = not only_classes_matter or (
            self.outputs.row is not RowKind.PROBABILITIES and is_saturated(example_outputs[0])
        )
        self.output_weights = task.output_weights([*graph.answer_outputs]) if task else [1.0] * output_count
        self._value_weights = [
            weight * _value_weights(values) / output_count
            for weight, values in zip(self.output_weights, folded, strict=False)
        ]
        self._score_weights = list(map(_score_weight, self.outputs.kinds, folded))

        self.decision_error = _decision_error(task, example_outputs)
        if task and self.decision_error:
            self._decision_weight = _DECISION_DISTORTION / self.decision_error.masses(example_outputs).mean()
            background_share = _BACKGROUND_SHARE if task.has_comparable_outputs else 0.0
            self._value_weights = [background_share * weights for weights in self._value_weights]
            self._score_weights = [0.0] * output_count

    def random_directions(
        self,
        inputs: Sequence[np.ndarray],
        outputs: Sequence[torch.Tensor],
        random: torch.Generator,
        with_class_term: bool = True,
    ) -> list[torch.Tensor]:
        """Draw v for each output, with E[vvᵀ] = H."""

        def signs(like: torch.Tensor) -> torch.Tensor:
            return torch.randint(0, 2, like.shape, generator=random) * 2.0 - 1

        outputs, states = outputs[: len(self._value_weights)], outputs[len(self._value_weights) :]
        directions = []
        for index, output in enumerate(outputs):
            hessian_diagonal = 2 * self._error_weights(index, inputs, output.detach().numpy())
            directions.append(signs(output) * torch.tensor(np.sqrt(hessian_diagonal), dtype=torch.float32))
        if self.has_class_term and with_class_term:
            directions[0] += self._fisher_direction(outputs[0].detach(), signs(outputs[0]))
        if self.decision_error:
            values, drawn = [y.detach().numpy() for y in outputs], [signs(y).numpy() for y in outputs]
            for direction, own in zip(directions, self.decision_error.directions(values, drawn), strict=True):
                direction += torch.tensor(np.sqrt(self._decision_weight) * own, dtype=torch.float32)
        for state, weights in zip(states, self._state_weights, strict=True):
            directions.append(signs(state) * torch.tensor(np.sqrt(2 * weights), dtype=torch.float32))
        return directions

    def measure(
        self, inputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Return the distortion of each sample."""
        samples = len(inputs[0])
        total = np.zeros(samples)
        with np.errstate(invalid="ignore", over="ignore"):
            for index, (y, y_hat) in enumerate(zip(expected, actual, strict=True)):
                squared_errors = np.where(y_hat == y, 0, np.square(y_hat.astype(np.float64) - y))  # inf − inf is NaN
                weighted = np.atleast_1d(squared_errors * self._error_weights(index, inputs, y))
                total += _sum_per_sample(weighted, samples)
            if self.has_class_term:
                total += self._kl_divergence(expected[0].reshape(samples, -1), actual[0].reshape(samples, -1))
            if self.decision_error:
                total += self._decision_weight * self.decision_error.errors(expected, actual)
        return np.nan_to_num(total, nan=_MAX_DISTORTION).clip(0, _MAX_DISTORTION)

    def loss(
        self,
        inputs: Sequence[np.ndarray],
        expected: Sequence[torch.Tensor],
        actual: Sequence[torch.Tensor],
        random: torch.Generator,
    ) -> torch.Tensor:
        """Return a differentiable stand-in for the distortion, summed over a batch.

        It has only the diagonal of H. For logits it has the variance of their errors: on MobileNetV3-Small, learning
        from all classes left a fifth less KL divergence than learning from that divergence did. Taking the root of each
        sample's loss keeps a few outliers from deciding every step.
        """
        samples, has_logits = len(inputs[0]), self.has_class_term and self.outputs.row is not RowKind.PROBABILITIES
        directions = self.random_directions(inputs, expected, random, with_class_term=not has_logits)
        losses = torch.full((samples,), _MIN_LOSS)
        if has_logits:
            losses = losses + (actual[0] - expected[0]).reshape(samples, -1).var(1) / 2
        for y, y_hat, direction in zip(expected, actual, directions, strict=True):
            if y_hat.requires_grad and direction.any():
                errors = torch.atleast_1d(direction * (y_hat - y)).square() / 2
                losses = losses + _sum_per_sample(errors, samples)
        return losses.sqrt().sum()

    def _kl_divergence(self, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
        are_probabilities = self.outputs.row is RowKind.PROBABILITIES
        log_p = log_probabilities(expected.astype(float), are_probabilities)
        log_q = log_probabilities(actual.astype(float), are_probabilities)
        return (np.exp(log_p) * (log_p - log_q)).sum(1)

    def _error_weights(self, index: int, inputs: Sequence[np.ndarray], expected: np.ndarray) -> np.ndarray:
        """Return the weight of each value's squared error in one output. Padded tokens have none."""
        if not self.has_value_term:
            return np.zeros(())
        weights = self._value_weights[index]
        if weights.ndim > 1 and not _broadcasts(weights, expected):  # the batch is not the first axis
            weights = weights.mean()
        if self._score_weights[index]:
            is_near_threshold = score_slopes(self.outputs.kinds[index], expected) > 0
            weights = weights + self._score_weights[index] * is_near_threshold
        positions = prod(expected.shape[axis] for axis in self._open_axes[index] if axis)
        return weights / positions * non_padding_mask(self._input_names, inputs, expected)

    def _fisher_direction(self, output: torch.Tensor, signs: torch.Tensor) -> torch.Tensor:
        """Return v whose covariance is the Fisher matrix: diag(1 / p) for probabilities, diag(p) − ppᵀ for logits."""
        if self.outputs.row is RowKind.PROBABILITIES:
            return signs / output.clamp(min=_MIN_PROBABILITY).sqrt()
        probabilities = output.softmax(1)
        noise = signs * probabilities.sqrt()
        return noise - probabilities * noise.sum(1, keepdim=True)


def _sum_per_sample(errors: _Array, samples: int) -> _Array:
    """Errors that have no batch axis are shared equally."""
    has_batch_axis = len(errors) % samples == 0
    return errors.reshape(samples, -1).sum(1) if has_batch_axis else errors.sum() / samples


def _decision_error(task: Task | None, examples: Sequence[np.ndarray]) -> DecisionError | None:
    """Return None also where the examples have hardly anything to decide, so that only their values can guide."""
    error = task.decision_error() if task else None
    return error if error and error.masses(examples).sum() >= MIN_DECISION_MASS else None


def _broadcasts(weights: np.ndarray, output: np.ndarray) -> bool:
    return all(own in (1, length) for own, length in zip(weights.shape[1:], output.shape[1:], strict=True))


def _value_weights(values: np.ndarray) -> np.ndarray:
    """Return 1 / (σ² × values per sample) for each value of an output.

    A slice is the values that have one index along one axis. σ² is the least variance of any slice through the value,
    so that a column of small scores counts as much as the box coordinates beside it.
    """
    if not values.size:
        return np.zeros(())
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    variances, powers = values.var(0, keepdims=True), np.square(values).mean(0, keepdims=True)
    output_variance = max(float(signal_power(variances.mean(), powers.mean())), 1e-70)
    least_variance = np.full([1] * values.ndim, output_variance)
    for axis in range(1, values.ndim):
        others = tuple(other for other in range(values.ndim) if other != axis)
        slice_variance = signal_power(variances.mean(others, keepdims=True), powers.mean(others, keepdims=True))
        low, high = values.min(others, keepdims=True), values.max(others, keepdims=True)
        is_judged = carries_signal(low, high, slice_variance, output_variance)
        slice_variance = np.maximum(slice_variance, np.square((high - low) / _MAX_RANGE_IN_DEVIATIONS))
        least_variance = np.minimum(least_variance, np.where(is_judged, slice_variance, output_variance))
    return 1 / (least_variance.clip(min=_MIN_RELATIVE_VARIANCE * output_variance) * values[0].size)


def _score_weight(kind: OutputKind, values: np.ndarray) -> float:
    """Return the weight at which a score error of `SCORE_TOLERANCE` gives a distortion of `SIGNAL_TOLERANCE`."""
    if not kind.scores.any():
        return 0.0
    # Examples without any score near a threshold say only that such scores are rare, so count at least one.
    squared_slopes = max(float(np.square(score_slopes(kind, values)).sum()), 1) / len(values)
    return SIGNAL_TOLERANCE / SCORE_TOLERANCE**2 / squared_slopes
