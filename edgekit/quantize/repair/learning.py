"""Decides whether to learn the rounding and the ranges, and for how long. Each stays only if it is measured to help.

The effort is one number of steps, which a recipe stores so that it gives the same file again. It is what the time
allows at the measured pace, up to a limit that depends on the time and the samples alone.
"""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from edgekit.quantize.executor import Executor
from edgekit.quantize.learning.samples import STEP_SAMPLES, draw_batches
from edgekit.quantize.quantizer import Quantizer, Techniques
from edgekit.quantize.repair.trials import QuantizationTrial, try_techniques
from edgekit.quantize.repair.validation_set import ValidationSet
from edgekit.quantize.weights.storage import is_low_bit

_DEFAULT_SECONDS = 120
_TOO_LITTLE = "nothing was learned, for lack of time or samples: give a longer --learning-time"

# These are heuristics.
_MIN_ERROR_TO_TOLERANCE = 0.5
"""By default, a result that is further inside its tolerance is not worth the time."""
_MIN_ACTIVATION_SHARE = 0.25
"""Of the distortion. Where few-bit weights cause more than the rest, learned ranges gained nothing on MobileNetV2."""
_STEPS_PER_SECOND, _EPOCHS_PER_SECOND = 5, 0.27
"""The most, however fast the machine: 600 steps, or 32 passes over few samples, in the default time."""
_MIN_STEPS = 10
_RECONSTRUCTION_SAMPLES_PER_STEP, _RECONSTRUCTION_PASSES = 2, 4
"""A sample's time is that of so many forward passes."""
_USABLE_SHARE = 0.85
"""Of the time. The rest is for rounding and measuring the results."""


class Learned(NamedTuple):
    trial: QuantizationTrial
    steps: int | None
    note: str | None


@dataclass(frozen=True)
class Learning:
    quantizer: Quantizer
    validation_set: ValidationSet
    start: QuantizationTrial
    in_8_bits: QuantizationTrial
    """The same plan, with the error of its activations alone."""

    def result(self, cache: dict[Hashable, QuantizationTrial]) -> Learned:
        """`cache` has the results so far for this graph and these samples."""
        steps, quantizer = self._steps(), self.quantizer
        if not steps:
            return Learned(self.start, steps, None if steps is None else _TOO_LITTLE)
        settings = quantizer.recipe.model_dump_json(exclude={"plans", "learning_time"})
        key = (quantizer.format, settings, self.start.plan, steps)
        if key not in cache:
            cache[key] = self._run(steps)
        return Learned(cache[key], steps, self._note(cache[key]))

    def _steps(self) -> int | None:
        """Return the recipe's steps, or those that its time allows. None if there is no cause to learn."""
        recipe, stored = self.quantizer.recipe, self.quantizer.recipe.plans.get(self.quantizer.format)
        if recipe.learning_time == 0 or not (self._learns_rounding or self._learns_ranges):
            return None
        if stored and stored.learning_steps is not None:
            return stored.learning_steps
        if recipe.learning_time is not None:
            return self._steps_within(recipe.learning_time)
        cannot_fall_back = recipe.strict or is_low_bit(recipe.storage)
        if cannot_fall_back and not recipe.fast and self.start.error_to_tolerance > _MIN_ERROR_TO_TOLERANCE:
            return self._steps_within(_DEFAULT_SECONDS)
        return None

    def _run(self, steps: int) -> QuantizationTrial:
        best = self.start
        if self._learns_rounding:
            samples = _RECONSTRUCTION_SAMPLES_PER_STEP * steps
            best = self._better_of(best, replace(best.techniques, reconstruction_samples=samples))
        if self._learns_ranges:
            best = self._better_of(best, replace(best.techniques, range_steps=steps))
        return best

    def _better_of(self, trial: QuantizationTrial, techniques: Techniques) -> QuantizationTrial:
        learned = try_techniques(self.quantizer, self.validation_set, trial.plan, techniques)
        is_better = learned.mean_root_distortion < trial.mean_root_distortion
        return learned if is_better and (learned.passes or not trial.passes) else trial

    def _note(self, trial: QuantizationTrial) -> str:
        efforts = {"rounding": trial.techniques.reconstruction_samples, "ranges": trial.techniques.range_steps}
        kept = " and the ".join(name for name, effort in efforts.items() if effort)
        if not kept:
            return "learning gained nothing on the validation split, and was left out"
        gain = 1 - trial.mean_root_distortion / self.start.mean_root_distortion
        return (
            f"learning the {kept} lowered a validation sample's error by {gain:.0%} on average, and took the mean "
            f"distortion from {self.start.distortion:.3g} to {trial.distortion:.3g}"
        )

    @property
    def _learns_rounding(self) -> bool:
        return bool(self.quantizer.low_bit_storages(self.start.plan))

    @property
    def _learns_ranges(self) -> bool:
        has_ranges = not self.quantizer.is_all_float(self.start.plan)
        return has_ranges and self.in_8_bits.distortion >= _MIN_ACTIVATION_SHARE * self.start.distortion

    def _steps_within(self, seconds: float) -> int:
        graph, data = self.quantizer.graph, self.quantizer.statistics.data
        seconds_per_step = 0.0
        if self._learns_rounding:
            executor, batches = Executor(graph), [*draw_batches(graph, data, STEP_SAMPLES, torch.Generator())]
            seconds_per_sample = _seconds(lambda: [executor(*feeds.values()) for feeds in batches]) / STEP_SAMPLES
            seconds_per_step += _RECONSTRUCTION_SAMPLES_PER_STEP * _RECONSTRUCTION_PASSES * seconds_per_sample
        if self._learns_ranges:
            learner = self.quantizer.range_learner(self.start.plan, self.start.techniques)
            seconds_per_step += _seconds(lambda: learner.learn(steps=1))
        per_second = min(_STEPS_PER_SECOND, _EPOCHS_PER_SECOND * len(data) / STEP_SAMPLES)
        steps = int(seconds * min(per_second, _USABLE_SHARE / seconds_per_step))
        return steps if steps >= _MIN_STEPS else 0


def _seconds(run: Callable[[], object]) -> float:
    """Return the least time of three runs. The first also builds torch's kernels."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)
