"""Quantizes by one precision plan, and keeps each technique only if the validation split does not show it to do harm.

Bias correction is measured both on and off, except that `--fast` leaves it off, and without a validation split it stays
on. The other techniques are put to the test, one at a time and greedily, only where the result fails and the estimates
cannot be trusted. All of that is done with 8-bit weights: float would not mend the error of fewer bits.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import numpy as np

from edgekit.graph import Graph
from edgekit.quantize.mixed_precision.plan import PrecisionPlan
from edgekit.quantize.quantizer import IN_8_BITS, Quantizer, Techniques
from edgekit.quantize.repair.validation_set import MeasuredError, ValidationSet
from edgekit.quantize.weights.dynamic import inputs_by_sensitivity
from edgekit.quantize.weights.storage import is_low_bit

UNEXPLAINED_ERROR_RATIO = 3.0
"""Estimates were mostly within a factor of two of measurements. An error this many times larger has another cause."""
WORTHWHILE_ERROR_RATIO = 0.8
"""A heuristic: a change that may cost size or speed must bring the distortion down to this share."""
_MAX_LINEAR_ERROR = 0.2
"""A heuristic: a second-order estimate above this is beyond where gradients are a guide."""

_ABLATIONS: tuple[dict[str, Any], ...] = (
    {"float_weights": "float16"},
    {"float_weights": "float32"},
    {"compensate_rounding": False},
    {"equalize": False},
    {"clip_outliers": False},
)
_LOWER_CLIPPING_PENALTIES = (0.4, 0.15)
"""They were measured to lower strict MobileNetV3-Small's KL divergence from 0.45 to 0.26."""
_PER_ROW_SHARES = (0, 0.04, 0.12, 0.3)
"""A heuristic: in a transformer, a few feed-forward layers have nearly all the outliers."""


@dataclass(frozen=True)
class QuantizationTrial:
    plan: PrecisionPlan
    techniques: Techniques
    simulated: Graph
    lowered: Graph
    measured: MeasuredError | None
    """None without a validation split. The trial then counts as passed."""

    @property
    def distortion(self) -> float:
        return self.measured.distortion if self.measured else 0.0

    @property
    def mean_root_distortion(self) -> float:
        """The chance that an answer changes grows with the root. So one ruined sample cannot decide a comparison."""
        return float(np.sqrt(self.measured.sample_distortions).mean()) if self.measured else 0.0

    @property
    def error_to_tolerance(self) -> float:
        return self.measured.error_to_tolerance if self.measured else 0.0

    @property
    def passes(self) -> bool:
        return self.error_to_tolerance <= 1


def try_plan(quantizer: Quantizer, validation_set: ValidationSet | None, plan: PrecisionPlan) -> QuantizationTrial:
    """The result depends only on the plan and the samples, so a recipe that stores the plan gives the same file."""
    for techniques in _fastest_first(quantizer, validation_set, plan):
        best = try_techniques(quantizer, validation_set, plan, techniques)
        if best.passes:
            return best
    estimate = quantizer.estimate_error(plan)
    changes: list[tuple[dict[str, Any], float]] = []  # each with the share of the distortion that it must get below
    if best.distortion > UNEXPLAINED_ERROR_RATIO * estimate:
        changes += [(ablation, WORTHWHILE_ERROR_RATIO) for ablation in _ABLATIONS]
        if any(node.op == "dynamic_linear" for node in best.lowered.nodes):
            changes.insert(0, ({"dynamic": False}, WORTHWHILE_ERROR_RATIO))
    if estimate > _MAX_LINEAR_ERROR:
        changes += [({"clipping_penalty": penalty}, 1.0) for penalty in _LOWER_CLIPPING_PENALTIES]
    for change, required_ratio in changes:
        other = try_techniques(quantizer, validation_set, plan, replace(best.techniques, **change))
        if other.distortion < required_ratio * best.distortion:
            best = other
        if best.passes:
            break
    return best


def with_low_bit_weights(
    quantizer: Quantizer, validation_set: ValidationSet | None, trial: QuantizationTrial
) -> QuantizationTrial:
    """Return the trial with the recipe's storage in place of 8 bits."""
    if not is_low_bit(quantizer.recipe.storage):
        return trial
    techniques = replace(trial.techniques, low_bit=True, compensate_rounding=True)
    return try_techniques(quantizer, validation_set, trial.plan, techniques)


def _fastest_first(
    quantizer: Quantizer, validation_set: ValidationSet | None, plan: PrecisionPlan
) -> Iterator[Techniques]:
    """Where all layers are dynamic, ever more of their inputs get a range for each row. At last all do."""
    if validation_set and quantizer.rules.has_fast_per_tensor_dynamic and quantizer.is_all_float(plan):
        inputs = inputs_by_sensitivity(quantizer.graph, quantizer.statistics, quantizer.rules)
        for count in dict.fromkeys(ceil(share * len(inputs)) for share in _PER_ROW_SHARES):
            if inputs[count:]:
                yield replace(IN_8_BITS, per_tensor_inputs=frozenset(inputs[count:]))
    yield IN_8_BITS


def try_techniques(
    quantizer: Quantizer, validation_set: ValidationSet | None, plan: PrecisionPlan, techniques: Techniques
) -> QuantizationTrial:
    """Return the better of the trials with and without bias correction."""

    def trial(simulated: Graph, correct_biases: bool) -> QuantizationTrial:
        used = replace(techniques, correct_biases=correct_biases)
        lowered = quantizer.lower(simulated, used)
        measured = validation_set.measure(lowered) if validation_set else None
        return QuantizationTrial(plan, used, simulated, lowered, measured)

    uncorrected = quantizer.simulate(plan, replace(techniques, correct_biases=False))
    if quantizer.recipe.fast or quantizer.is_all_float(plan):
        return trial(uncorrected, correct_biases=False)
    corrected = trial(quantizer.correct_biases(uncorrected), correct_biases=True)
    if validation_set is None:
        return corrected
    return min(corrected, trial(uncorrected, correct_biases=False), key=lambda each: each.distortion)
