"""Builds each setting's file through the pipeline, measures it on the target, and keeps the result in the journal."""

import math
import tempfile
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from pydantic import BaseModel

from edgekit.budgets.clock import Clock
from edgekit.budgets.journal import Journal
from edgekit.errors import InputError
from edgekit.files import staged
from edgekit.optimization.accuracy import measure_accuracy
from edgekit.optimization.inputs import SearchInputs
from edgekit.optimization.restructuring import Restructurer
from edgekit.optimization.strategy import OutOfTime
from edgekit.pipeline.build import build
from edgekit.pipeline.calibrate import Calibrated, calibrate
from edgekit.pipeline.capture import capture, with_task
from edgekit.progress import say
from edgekit.quantize import low_bit_weights, pareto_plans
from edgekit.recipe import FASTEST, Recipe, ResolvedPlan
from edgekit.report.tables import candidate_line
from edgekit.results.tradeoff import Candidate, Precision, Setting, Structure
from edgekit.runtimes.arena import arena_bytes
from edgekit.runtimes.micro import TRY_STRICT, MicroError
from edgekit.runtimes.profiler import profile_files

# These are heuristics. They only plan the time, and the final check measures the chosen file again.
_TIMING_SECONDS = 0.6
_MIN_STEPS_PER_EPOCH = 100
"""Little data may be passed over more often."""
_RESTRUCTURING_SLOWDOWN = 2.0
"""Until one is made, a restructured model is taken to need this many times as long as the original."""
_FINAL_BUILD_SLOWDOWN, _FINAL_TIMING_SECONDS = 1.2, 5
_UNKNOWN_TEST_SAMPLES = 1000
_USABLE_SHARE_OF_SPARE_TIME = 0.9


@dataclass
class _CalibratedStructure:
    calibrated: Calibrated

    @cached_property
    def _plans(self) -> list[ResolvedPlan]:
        captured = self.calibrated.captured
        assert self.calibrated.calibration is not None
        return pareto_plans(captured.graph, self.calibrated.calibration, captured.recipe.to[0], captured.recipe)

    def recipe(self, setting: Setting) -> Recipe:
        recipe = self.calibrated.captured.recipe
        storage = f"mixed-{setting.bits:g}" if setting.bits < 8 else None
        if setting.precision == "exact":
            return recipe.model_copy(update={"precision": "float32", "storage": storage})
        if setting.precision == "float32":
            return recipe.model_copy(update={"precision": "float32", "storage": storage or "int8"})
        return recipe.model_copy(update={"storage": storage, "plans": {recipe.to[0]: self._plan(setting.precision)}})

    def _plan(self, precision: Precision) -> ResolvedPlan:
        if precision == "fastest":
            return FASTEST
        return self._plans[{"default": 0, "wider": len(self._plans) // 2, "widest": -1}[precision]]


class _Evaluation(BaseModel):
    candidate: Candidate
    times_ms: tuple[float, float] | None = None
    """Its own, and the baseline's in the same run. None on an emulator."""
    learning_steps: int | None = None


class _CannotBuild(Exception):
    pass


class CandidateEvaluator:
    def __init__(self, inputs: SearchInputs, out: Path, clock: Clock) -> None:
        self.inputs, self.clock = inputs, clock
        self.journal = Journal(out, *inputs.cache_key())
        self.restructurer = Restructurer(inputs, self.journal)
        self.reserved_seconds = 0.0
        """The time that candidates must leave for what follows the search."""
        self.reserved_for_tuning = 0.0
        """They leave this too, once there is a restructured model to fine-tune."""
        self.learning_seconds = 0.0
        """For each candidate that is learned."""
        self._structures: dict[Structure, _CalibratedStructure] = {}
        self._evaluations: list[_Evaluation] = []
        self._seconds_per_sample = self._seconds_per_step = 0.0

    def evaluate(self, setting: Setting) -> Candidate | None:
        try:
            evaluation = self.journal.recall(
                "candidate", setting, _Evaluation, lambda: self._build_and_measure(setting)
            )
        except _CannotBuild as error:
            say(f"{setting}: {error}")
            return None
        self._evaluations.append(evaluation)
        self._normalize_latencies()
        say(candidate_line(evaluation.candidate))
        return evaluation.candidate

    def calibrated(self, setting: Setting) -> Calibrated:
        """Return the setting's model, with the recipe that gives its file in `export` too."""
        structure = self._calibrate(setting.structure)
        recipe = structure.recipe(setting)
        if setting.learned:
            ((format, plan),) = recipe.plans.items()
            known = (each.learning_steps for each in self._evaluations if each.candidate.setting == setting)
            plans = {format: plan.model_copy(update={"learning_steps": next(known, None)})}
            recipe = recipe.model_copy(update={"plans": plans, "learning_time": self.learning_seconds})
        return structure.calibrated.with_recipe(recipe)

    def measure_pace(self, structure: Structure) -> None:
        """Time a training step of this model, for `tuning_steps`."""
        measure = partial(self.restructurer.seconds_per_step, structure)
        self._seconds_per_step = self.journal.recall("pace", structure, float, measure)

    def tuning_steps(self, seconds: float, epochs: int, after: int = 0) -> int:
        """Return as many as fit into both. A resumed run gets the same answer `after` as many candidates."""
        most = epochs * max(self.restructurer.steps_per_epoch(), _MIN_STEPS_PER_EPOCH)
        steps = max(min(int(seconds / self._seconds_per_step), most), 2)
        return self.journal.recall("steps", (epochs, after, self.clock.allowed), int, lambda: steps)

    def seconds_left_after(self, setting: Setting) -> float:
        """Return what would be left once this candidate is made, without learning, and the chosen file is checked."""
        return self.clock.left - self._seconds_needed(setting)

    def seconds_to_spare(self) -> float:
        """Return the time for training one more restructured model, after its pruning steps and tries at its bits."""
        any_restructured = Setting(structure=Structure(macs=1))
        needed = self._seconds_needed(any_restructured) + 2 * self._evaluations[0].candidate.seconds
        return _USABLE_SHARE_OF_SPARE_TIME * (self.clock.left - needed)

    def _normalize_latencies(self) -> None:
        """Minutes lie between candidates, and a machine's load changes.

        So each was timed side by side with the baseline, the first candidate, and all are scaled to its quietest run.
        """
        timed = [(each.candidate, *each.times_ms) for each in self._evaluations if each.times_ms]
        quietest_ms = min((baseline_ms for _, _, baseline_ms in timed), default=0)
        for candidate, own_ms, baseline_ms in timed:
            candidate.latency_ms = own_ms / baseline_ms * quietest_ms

    def _seconds_needed(self, setting: Setting) -> float:
        """Predict the time for this candidate, and after it for the chosen file and its check."""
        if not self._evaluations:
            return -math.inf  # there must be one candidate
        candidates = [each.candidate for each in self._evaluations]
        first_seconds = candidates[0].seconds
        test_samples = self.inputs.test_data(None).count or _UNKNOWN_TEST_SAMPLES
        final_seconds = (
            _FINAL_BUILD_SLOWDOWN * first_seconds + self._seconds_per_sample * test_samples + _FINAL_TIMING_SECONDS
        )
        if setting.structure in self._structures:
            return final_seconds + first_seconds
        seconds_without_tuning = [
            each.seconds - each.setting.structure.steps * self._seconds_per_step
            for each in candidates
            if each.setting.structure != Structure() and not each.setting.learned
        ]
        restructuring_seconds = max(seconds_without_tuning, default=_RESTRUCTURING_SLOWDOWN * first_seconds)
        return final_seconds + restructuring_seconds + setting.structure.steps * self._seconds_per_step

    def _calibrate(self, structure: Structure) -> _CalibratedStructure:
        if structure in self._structures:
            return self._structures[structure]
        # Statistics are large, so only the original's and the latest are kept.
        self._structures = {key: each for key, each in self._structures.items() if key == Structure()}
        prepared, splits = self.inputs.prepared, self.inputs.splits(structure.side)
        captured = prepared.captured
        if structure != Structure():
            try:
                model = self.restructurer.model(structure)
                captured = capture(model, splits.calibration, prepared.recipe, prepared.device)
                source_task = prepared.captured.task.of_source() if prepared.captured.task else None
                captured = with_task(captured, model, source_task, keeps_outputs=prepared.metric is not None)
            except InputError as error:
                raise _CannotBuild(error) from error
        self._structures[structure] = _CalibratedStructure(calibrate(captured, splits))
        return self._structures[structure]

    def _build_and_measure(self, setting: Setting) -> _Evaluation:
        reserved = self.reserved_seconds + setting.learned * self.learning_seconds
        if any(each.candidate.setting.structure != Structure() for each in self._evaluations):
            reserved += self.reserved_for_tuning
        if self.seconds_left_after(setting) < reserved:
            raise OutOfTime
        started = self.clock.spent
        calibrated = self.calibrated(setting)
        recipe, is_baseline = calibrated.captured.recipe, not self._evaluations
        baseline_folder = self.journal.folder / "first"
        with staged(baseline_folder) if is_baseline else tempfile.TemporaryDirectory() as folder:
            built = build(calibrated, recipe.to[0], Path(folder), layer_errors=False)
            path = built.path
            arena = self._measure_arena(path, is_baseline)
            try:
                candidate = self._measure_accuracy(setting, path)
            except InputError as error:
                if setting.bits == 8:
                    raise
                raise _CannotBuild(error) from error  # the target's runtime may be too old for packed weights
            candidate.arena_bytes = arena
            times_ms = self._time([path] if is_baseline else [path, baseline_folder / path.name])
            if estimated_ms := self._estimate_latency(path):
                candidate.latency_ms, candidate.latency_is_estimate = estimated_ms, True
        with_bit_budget = recipe.with_options(storage="mixed-4")
        weights = low_bit_weights(calibrated.captured.graph, built.format, with_bit_budget, built.plan)
        candidate.weights, candidate.fewest_bits = weights
        candidate.seconds = self.clock.spent - started
        learning_steps = built.plan.learning_steps if built.plan else None
        return _Evaluation(candidate=candidate, times_ms=times_ms, learning_steps=learning_steps)

    def _measure_arena(self, path: Path, is_baseline: bool) -> int | None:
        recipe = self.inputs.prepared.recipe
        try:
            return arena_bytes(path, recipe.to[0]) if recipe.max_ram else None
        except MicroError as error:
            if not is_baseline:
                raise _CannotBuild(error) from error
            advice = "" if recipe.strict else f". {TRY_STRICT}"
            raise InputError(f"--max-ram cannot be met, as the model has no arena: {error}{advice}") from error

    def _measure_accuracy(self, setting: Setting, path: Path) -> Candidate:
        started = self.clock.spent
        candidate = measure_accuracy(self.inputs, setting, path)
        sample_count = sum(len(split.at(None)) for split in self.inputs.validation_splits)
        seconds_per_sample = (self.clock.spent - started) / sample_count
        self._seconds_per_sample = max(self._seconds_per_sample, seconds_per_sample)
        return candidate

    def _time(self, paths: list[Path]) -> tuple[float, float] | None:
        device = self.inputs.prepared.device
        if device.cpu().emulated:
            return None
        profiles = profile_files(paths, device, seconds=_TIMING_SECONDS)
        return profiles[0].median_ms or 0, profiles[-1].median_ms or 0

    def _estimate_latency(self, path: Path) -> float | None:
        """An estimate does not vary with the machine's load, so it needs no baseline beside it."""
        device = self.inputs.prepared.device
        return profile_files([path], device)[0].latency_ms if device.clock_hz else None
