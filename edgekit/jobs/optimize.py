"""From budgets for accuracy, size, latency and RAM to the best file that keeps to them."""

import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import cast, get_args

from edgekit.budgets import quantities
from edgekit.budgets.checks import check_timed, one_format
from edgekit.budgets.clock import Clock
from edgekit.errors import InputError
from edgekit.files import needs_temporary_folder
from edgekit.manifest import Format
from edgekit.optimization.budget import Budget
from edgekit.optimization.evaluator import CandidateEvaluator
from edgekit.optimization.final_check import verify_chosen
from edgekit.optimization.inputs import SearchInputs
from edgekit.optimization.space import search_space_for
from edgekit.optimization.strategy import CoordinateSearch, OutOfTime
from edgekit.options.declaration import DefaultText, takes_options
from edgekit.options.export import OptimizeOptions
from edgekit.options.shared import Names
from edgekit.output import OutputFolder
from edgekit.pipeline.build import build
from edgekit.pipeline.calibrate import NEEDS_SAMPLES
from edgekit.pipeline.conversion import REQUANTIZE
from edgekit.pipeline.formats import accelerator_format
from edgekit.pipeline.prepare import check_recipe, prepare
from edgekit.pipeline.publish import EXPORT_FILES, claim_export, publish
from edgekit.pipeline.source import Source, load_source, source_files
from edgekit.recipe import Recipe
from edgekit.results.report import Report
from edgekit.results.tradeoff import Goal, Structure, TradeOff
from edgekit.runtimes.targets import open_target
from edgekit.tasks.verdict import check_max_drop, drop_limit

CHECKPOINT = "optimized.safetensors"
_TASKS_OF_ANY_SIZE = ("classify", "tag", "embed", "regress")
"""Their answers do not depend on the size of the image."""

# These are heuristics.
_HELD_OUT_VALUES, _MIN_HELD_OUT, _MAX_HELD_OUT = 30_000_000, 50, 1000
"""The smaller the samples, the more of them every candidate can be run on: about 200 photos of 224 pixels."""
_SHORT_TUNING_SHARE, _LONG_TUNING_SHARE = 0.025, 0.45
"""Of the time: for fine-tuning each restructured model, and for the best one again."""
_MIN_SHORT_TUNING_STEPS = 100
"""Fewer hardly change which model is the best, and their time is better spent on more candidates."""
_LONG_TUNING_EPOCHS = 20
_LEARNING_SHARE, _LEARNING_SHARE_BESIDE_TUNING, _MIN_LEARNING_SECONDS = 0.25, 0.1, 1
"""Of the time: for learning the best candidate's rounding and ranges."""
_USABLE_SHARE = 0.95


@takes_options(OptimizeOptions)
@needs_temporary_folder()
def optimize(options: OptimizeOptions) -> Report:
    """Write the best file within the budgets into `out`, with the recipe that rebuilds it and a report.

    As numbers, `max_size` and `max_ram` are in bytes, `max_latency` in milliseconds and `time` in seconds. If no
    candidate fits, the nearest is written, and the report has failures. Called again, it reuses every candidate that
    was finished. An `accelerator` makes its own format the default of `to`, and `max_ram` makes it TFLite.
    """
    clock = Clock(quantities.seconds(options.budgets.time))
    recipe = _recipe(options)
    learning_seconds = recipe.learning_time
    if learning_seconds is None:
        share = _LEARNING_SHARE_BESIDE_TUNING if options.fine_tunes else _LEARNING_SHARE
        learning_seconds = 0 if recipe.fast else share * clock.allowed
    recipe = recipe.with_options(learning_time=0)  # only the best candidate is worth that time
    budget = Budget(
        drop_limit(recipe.max_drop),
        quantities.size_bytes(options.budgets.max_size),
        quantities.latency_ms(options.budgets.max_latency),
        recipe.max_ram,
    )
    goal = _goal(options.budgets.goal, budget, recipe)
    data = [options.calib, options.train, options.unlabelled, options.val]
    folder = OutputFolder(
        Path(options.out), "export", [*source_files(options.model, options.source, recipe), *data, options.recipe]
    )
    folder.claim([CHECKPOINT])

    source = load_source(options.model, options.calib, options.source, recipe)
    if source.model.quantization:
        raise InputError(f"{source.model.name} is already quantized: {REQUANTIZE}")
    recipe = recipe.with_options(held_back=recipe.held_back or _held_out_size(source))
    if options.min_input_size is not None and (options.metric or any(isinstance(each, Iterator) for each in data)):
        raise InputError("--min-input-size reads the images again at each size, which a metric or an iterator cannot")
    space = search_space_for(source, recipe, options.min_input_size)
    rewritten = ["recipe.toml", "preprocessing.json"] if space.sides else ["recipe.toml"]
    model = source.model
    folder = claim_export(folder, recipe, model.labels, model.preprocessing, model.task.decoder_file, rewritten)

    with ExitStack() as stack:
        device = stack.enter_context(open_target(options.target))
        if budget.latency_ms or goal == "latency":
            check_timed(device, recipe.to[0])
        prepared = stack.enter_context(prepare(source, recipe, device, options.val, options.metric))
        needs_drop = recipe.max_drop is not None or goal != "accuracy"
        task = prepared.captured.task
        if needs_drop and not (task or prepared.captured.classes or prepared.metric):
            raise InputError(
                f"{source.model.name} is no classifier and has no known task, so it has no metric: give --task, only "
                "--max-size, --max-latency or --max-ram, or in Python a metric"
            )
        if space.sides and task and task.spec.name not in _TASKS_OF_ANY_SIZE:
            raise InputError(f"--min-input-size is for {', '.join(_TASKS_OF_ANY_SIZE)}, not --task {task.spec.name}")
        if prepared.model.open_shapes:  # an iterable's batches are only now known to differ
            space = replace(space, restructurable=False, sides=())
        evaluator = CandidateEvaluator(SearchInputs(prepared, options, stack), folder.path, clock)
        search = CoordinateSearch(space, evaluator.evaluate)
        finished = _run_search(search, evaluator, budget, goal, learning_seconds)
        trade_off = TradeOff(
            goal=goal,
            max_drop=recipe.max_drop,
            max_size_bytes=budget.size_bytes,
            max_latency_ms=budget.latency_ms,
            max_ram_bytes=budget.ram_bytes,
            candidates=search.candidates,
            chosen=search.candidates.index(budget.best(search.candidates, goal)),
        )
        notes = [] if finished else ["the time ran out before the search did: the same command goes on from here"]
        return _write_chosen(evaluator, trade_off, notes, folder)


def _recipe(options: OptimizeOptions) -> Recipe:
    """The search chooses the precision, the storage and the plan, whatever the user's recipe says of them."""
    check_max_drop(options.budgets.max_drop)
    recipe = Recipe.of(options.recipe, options.fast, options.source.weights)
    recipe = recipe.with_options(
        max_drop=options.budgets.max_drop,
        max_ram=quantities.ram_bytes(options.budgets.max_ram),
        nms=options.nms,
        **vars(options.quantization),
    )
    recipe = recipe.with_options(to=[_format(options.to, recipe)])
    recipe = recipe.model_copy(update={"precision": "int8", "storage": None, "plans": {}})
    if options.calib is None:
        raise InputError(NEEDS_SAMPLES)
    check_recipe(recipe, has_metric=options.metric is not None)
    return recipe


def _format(to: Names, recipe: Recipe) -> Format:
    if isinstance(to, DefaultText) and recipe.accelerator:
        return accelerator_format(recipe.accelerator)
    return "tflite" if isinstance(to, DefaultText) and recipe.max_ram else one_format(to)


def _goal(goal: str | None, budget: Budget, recipe: Recipe) -> Goal:
    has_cost_limit = budget.size_bytes or budget.latency_ms or budget.ram_bytes
    if goal not in (None, *get_args(Goal)):
        raise InputError(f"the goal is accuracy, size or latency, not {goal!r}")
    if not has_cost_limit and (recipe.max_drop is None or goal == "accuracy"):
        raise InputError(
            "give a budget: --max-size, --max-latency, --max-ram, or --max-drop for the smallest or fastest file"
        )
    return cast(Goal, goal or ("accuracy" if has_cost_limit else "size"))


def _held_out_size(source: Source) -> int:
    values_per_sample = sum(map(math.prod, source.data.sample_shapes)) or _HELD_OUT_VALUES
    return min(max(_HELD_OUT_VALUES // values_per_sample, _MIN_HELD_OUT), _MAX_HELD_OUT)


def _run_search(
    search: CoordinateSearch, evaluator: CandidateEvaluator, budget: Budget, goal: Goal, learning_seconds: float
) -> bool:
    """Return whether the search came to its end in time."""
    allowed_seconds = evaluator.clock.allowed
    search.fine_tunes = fine_tunes = search.space.restructurable and evaluator.inputs.training is not None
    may_learn = search.space.is_strict or budget.size_bytes is not None or goal == "size"
    evaluator.reserved_seconds = may_learn * learning_seconds

    def fine_tune_best() -> None:
        evaluator.reserved_for_tuning = 0
        best = search.best_restructured(budget, goal)
        if best is None:
            return
        evaluator.measure_pace(best.structure)
        seconds = evaluator.seconds_to_spare() - evaluator.reserved_seconds
        steps = evaluator.tuning_steps(seconds, _LONG_TUNING_EPOCHS, after=len(search.candidates))
        search.fine_tune_best(budget, goal, max(steps, search.tuning_steps))

    def learn_best() -> None:
        evaluator.reserved_seconds = 0
        seconds_left = evaluator.seconds_left_after(budget.best(search.candidates, goal).setting)
        evaluator.learning_seconds = max(min(learning_seconds, _USABLE_SHARE * seconds_left), _MIN_LEARNING_SECONDS)
        search.learn_best(budget, goal)

    if fine_tunes:
        evaluator.measure_pace(Structure())
        steps = evaluator.tuning_steps(_SHORT_TUNING_SHARE * allowed_seconds, epochs=1)
        search.tuning_steps = steps if steps >= _MIN_SHORT_TUNING_STEPS else 0
        evaluator.reserved_for_tuning = _LONG_TUNING_SHARE * allowed_seconds
    finished = _ends_in_time(lambda: search.run(budget, goal))
    if fine_tunes:
        finished &= _ends_in_time(fine_tune_best)
    if learning_seconds:
        finished &= _ends_in_time(learn_best)
    return finished


def _ends_in_time(stage: Callable[[], None]) -> bool:
    try:
        stage()
    except OutOfTime:
        return False
    return True


def _write_chosen(evaluator: CandidateEvaluator, trade_off: TradeOff, notes: list[str], folder: OutputFolder) -> Report:
    setting = trade_off.candidates[trade_off.chosen].setting
    calibrated = evaluator.calibrated(setting)
    recipe = calibrated.captured.recipe
    with folder.writing(stale=[*EXPORT_FILES, CHECKPOINT]) as scratch:
        built = build(calibrated, recipe.to[0], scratch)
        report = verify_chosen(evaluator.inputs, trade_off, built).with_findings(notes=notes)
        if setting.structure != Structure():
            shutil.copyfile(evaluator.restructurer.checkpoint(setting.structure), scratch / CHECKPOINT)
            recipe = recipe.with_options(weights=str(folder.path / CHECKPOINT))
        report = publish([built], recipe, report, folder, evaluator.inputs.prepared.model.task.decoder_file)
    evaluator.restructurer.remove_untrained_checkpoints(kept=setting.structure)
    return report
