"""Find a classifier that meets a latency budget on a target, train it, and export it."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from torch import nn

from edgekit.budgets import quantities
from edgekit.budgets.checks import LATENCY_MARGIN, check_timed, holds_latency, one_format, with_latency_check
from edgekit.budgets.clock import Clock
from edgekit.budgets.journal import Journal
from edgekit.data import IndexedData, read_labels
from edgekit.errors import InputError
from edgekit.files import needs_temporary_folder
from edgekit.models import load_checkpoint
from edgekit.models.card import update_card
from edgekit.nas.final_network import MAX_CORRECTIONS, FinalNetwork, narrow_trained, narrow_winner
from edgekit.nas.latency import count_features, leave_one_out_errors
from edgekit.nas.proxy import ProxyTask
from edgekit.nas.space import ArchitectureSpace
from edgekit.nas.successive_halving import SuccessiveHalving
from edgekit.nas.timer import NetworkTimer, Timing
from edgekit.options.declaration import takes_options
from edgekit.options.training import SearchOptions
from edgekit.output import OutputFolder
from edgekit.pipeline.build import Built, build
from edgekit.pipeline.calibrate import calibrate
from edgekit.pipeline.prepare import prepare
from edgekit.pipeline.publish import EXPORT_FILES, claim_export, publish
from edgekit.pipeline.source import attach_data
from edgekit.pipeline.source_model import open_source_model
from edgekit.pipeline.verify import verify
from edgekit.progress import say
from edgekit.recipe import FASTEST, Recipe, ResolvedPlan
from edgekit.results.report import Report
from edgekit.results.search import ArchitectureTrial, Search
from edgekit.runtimes.targets import open_target
from edgekit.training import Samples, Supervised, splits
from edgekit.training.defaults import FROM_SCRATCH, schedule_for
from edgekit.training.holdout import fit_classifier, hold_out
from edgekit.training.learner import preprocessing_for_size
from edgekit.training.run import TrainingRun
from edgekit.training.samples import open_indexed
from edgekit.units import format_duration, format_latency

# These are heuristics.
_SURVEY_END, _FIRST_RUNG_END, _SECOND_RUNG_END = 0.12, 0.42, 0.54
"""The share of the time by which each stage is over. NetAdapt and the full training have the rest."""
_MIN_TIMED, _MAX_TIMED = 8, 64
_MAX_PROXY_VALIDATION_SAMPLES = 2000


@takes_options(SearchOptions)
@needs_temporary_folder()
def search(options: SearchOptions) -> Search:
    """Write the checkpoint of the best network found into `out`, with its int8 file. After a kill, it goes on.

    As numbers, `max_latency` is in milliseconds and `time` in seconds. The `holdout` share of `data` is the validation
    split. `val`, or else another such share, is only reported on.
    """
    clock = Clock(quantities.seconds(options.time))
    budget_ms = quantities.latency_ms(options.max_latency)
    format, seed = one_format(options.to), options.schedule.seed
    if budget_ms is None:
        raise InputError("search needs --max-latency")
    if not 0 < options.holdout < 0.5:
        raise InputError(f"search needs a holdout above 0 and below 0.5, not {options.holdout}")
    limit_ms = budget_ms / LATENCY_MARGIN

    with ExitStack() as stack:
        device = stack.enter_context(open_target(options.target))
        check_timed(device, format)
        is_estimate = device.clock_hz is not None
        data, test_data = _open_data(options, stack)
        schedule = schedule_for(data, FROM_SCRATCH, options.schedule)
        training, validation = hold_out(data, options.holdout, seed)
        assert validation is not None
        inputs: list[object] = [options.data, options.val, options.labels]
        run = TrainingRun.start(options.out, "search", inputs)
        folder = OutputFolder(run.checkpoint.parent, "export", inputs)
        folder = claim_export(folder, Recipe(to=[format]), data.classes, data.preprocessing)
        journal = Journal(
            folder.path, training.digest(), schedule, budget_ms, format, options.target, device.cpu().model
        )

        space = ArchitectureSpace(data.sample_shapes[0], len(data.classes or ()))
        timer = NetworkTimer(device, format, training.data, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        timings, predictor_error = _survey(timer, space, limit_ms, journal, clock, seed)
        smallest_ms = timings[0].latency_ms
        if smallest_ms > limit_ms:
            smallest = format_latency(smallest_ms, is_estimate)
            return Search(
                networks_timed=len(timings),
                predictor_error=predictor_error,
                latency_is_estimate=is_estimate,
                failures=[f"no network fits in {format_duration(budget_ms)}: the smallest takes {smallest}"],
            )

        predict = timer.predictor(timings)
        few_to_validate = Samples(validation.data[:: math.ceil(len(validation) / _MAX_PROXY_VALIDATION_SAMPLES)])
        task = ProxyTask(
            training,
            few_to_validate,
            schedule,
            lambda module: predict(count_features(module, space.shape)),
            is_estimate,
        )
        rungs = SuccessiveHalving(task, journal, clock)
        entries, finalists = _run_rungs(rungs, space, limit_ms)
        untrained = journal.path("winner", clock.allowed, ".safetensors")
        final = journal.recall(
            "winner",
            clock.allowed,
            FinalNetwork,
            lambda: narrow_winner(rungs, finalists[0], entries[0].steps, timer, timings, limit_ms, untrained),
        )

        module = load_checkpoint(untrained)
        update_card(module, labels=data.classes, preprocessing=data.preprocessing)
        full_schedule = schedule.model_copy(update={"steps": final.steps})
        # The snapshot stays in the journal, so that a finished training is not done again either.
        snapshot = untrained.with_suffix(".0.resume")
        history = fit_classifier(Supervised(module), training, validation, full_schedule, snapshot)

        trims = [*final.trims]
        with folder.writing(stale=EXPORT_FILES) as scratch:
            for corrections in range(MAX_CORRECTIONS + 1):
                trained = run.finish(module, validation, Samples(test_data), method="float", history=history)
                # Once the fastest plan has missed the budget, the default one is not worth a try.
                plans = [FASTEST] if corrections else [None, FASTEST]
                exported = _export(module, test_data, timer, plans, budget_ms, scratch)
                if holds_latency(exported.latency_ms, budget_ms) or corrections == MAX_CORRECTIONS:
                    break
                module, more_trims = narrow_trained(task, module, limit_ms / exported.latency_ms, final.steps, clock)
                if not more_trims:
                    break
                trims += more_trims
            report = exported.report
            if final.steps < task.full_steps:
                note = f"--time left room for {final.steps} of the {task.full_steps} training steps"
                report = report.with_findings(notes=[note])
            report = publish([exported.built], exported.built.recipe, report, folder)

    return Search(
        networks_timed=len(timings),
        predictor_error=predictor_error,
        latency_is_estimate=is_estimate,
        entries=entries,
        finalists=finalists,
        trims=trims,
        training=trained,
        export=report,
        seconds=clock.spent,
        failures=report.failures,
        notes=report.notes,
    )


def _open_data(options: SearchOptions, stack: ExitStack) -> tuple[IndexedData, IndexedData]:
    """Return the data to work on, and the data to report on."""
    classes = read_labels(options.labels) if options.labels else None
    data = open_indexed(options.data, stack, None, classes)
    if options.size is not None and data.sample_shapes[0][1:] != (options.size, options.size):
        if data.preprocessing is None or isinstance(options.data, Iterator):
            raise InputError("--size needs images that can be read again, not float arrays or an iterator")
        data = open_indexed(options.data, stack, preprocessing_for_size(data.preprocessing, options.size), classes)
    if len(data.sample_shapes) != 1 or len(data.sample_shapes[0]) != 3:
        raise InputError(f"search needs images, but {data.source} has samples of shape {data.sample_shapes}")
    if len(data.classes or ()) < 2:
        raise InputError(f"{data.source} needs labels of two classes or more: give a subfolder per class, or a CSV")
    if options.val is None:
        return next(splits(data, "holdout", 1, options.holdout, options.schedule.seed))
    test_data = open_indexed(options.val, stack, data.preprocessing, data.classes, split="test")
    test_data.check_shapes(data.sample_shapes)
    if not test_data.labelled:
        raise InputError(f"{test_data.source} has no labels to measure accuracy against")
    return data, test_data


def _survey(
    timer: NetworkTimer, space: ArchitectureSpace, limit_ms: float, journal: Journal, clock: Clock, seed: int
) -> tuple[list[Timing], float]:
    """Return the timed networks, the smallest first, and the mean relative error of a predictor fitted to them."""

    def is_enough(count: int) -> bool:
        return count >= (_MIN_TIMED if clock.spent > _SURVEY_END * clock.allowed else _MAX_TIMED)

    say(f"{'estimating' if timer.device.clock_hz else 'timing'} networks on {timer.device.name}")
    timings = journal.recall("timings", (), list[Timing], lambda: timer.survey(space, limit_ms, is_enough, seed))
    networks = [timer.features(timing.architecture) for timing in timings]
    errors = leave_one_out_errors(networks, [timing.latency_ms for timing in timings])
    return timings, fmean(map(abs, errors))


def _run_rungs(
    rungs: SuccessiveHalving, space: ArchitectureSpace, limit_ms: float
) -> tuple[list[ArchitectureTrial], list[ArchitectureTrial]]:
    """With another --time the rungs are run again, though from the trainings that the journal already has."""
    seconds, trials = rungs.clock.allowed, list[ArchitectureTrial]
    entries = rungs.journal.recall(
        "first-rung", seconds, trials, lambda: rungs.first_rung(space, limit_ms, _FIRST_RUNG_END * seconds)
    )
    finalists = rungs.journal.recall(
        "second-rung", seconds, trials, lambda: rungs.second_rung(entries, _SECOND_RUNG_END * seconds)
    )
    return entries, finalists


@dataclass(frozen=True)
class _Exported:
    built: Built
    report: Report

    @property
    def latency_ms(self) -> float:
        profile = self.report.files[0].profile
        assert profile is not None and profile.latency_ms is not None
        return profile.latency_ms


def _export(
    module: nn.Module,
    test_data: IndexedData,
    timer: NetworkTimer,
    plans: Sequence[ResolvedPlan | None],
    budget_ms: float,
    scratch: Path,
) -> _Exported:
    """Build a file by each plan, None being the default, until one keeps to the budget."""
    source = attach_data(open_source_model(module), timer.data)
    with prepare(source, Recipe(to=[timer.format]), timer.device, test_data) as prepared:
        calibrated = calibrate(prepared.captured, prepared.splits)
        for plan in plans:
            recipe = prepared.recipe.model_copy(update={"plans": {timer.format: plan} if plan else {}})
            built = build(calibrated.with_recipe(recipe), timer.format, scratch)
            exported = _Exported(
                built, with_latency_check(verify(prepared, [built]), built.path, timer.device, budget_ms)
            )
            if holds_latency(exported.latency_ms, budget_ms):
                break
    return exported
