"""Runs the stages that all of a job's files share, and keeps open what the later stages need."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgekit.data import Data
from edgekit.data.sequences import Rollout
from edgekit.errors import InputError
from edgekit.models import settle
from edgekit.options.shared import Metric
from edgekit.pipeline.calibrate import NEEDS_SAMPLES
from edgekit.pipeline.capture import Captured, HostBuild, capture, decide_task, with_task
from edgekit.pipeline.datasets import check_like_calibration
from edgekit.pipeline.formats import check_formats_fit
from edgekit.pipeline.labelled_data import open_labelled
from edgekit.pipeline.native_choices import host_to_build_for
from edgekit.pipeline.open_sizes import with_open_sizes
from edgekit.pipeline.source import Source
from edgekit.pipeline.source_model import SourceModel
from edgekit.pipeline.splits import Splits, split_samples, unsplit_samples
from edgekit.quantize import check_storage
from edgekit.recipe import Recipe
from edgekit.runtimes.batch_first import state_positions
from edgekit.runtimes.ports import nest
from edgekit.runtimes.targets import Target
from edgekit.tasks.outputs import Outputs

_BATCH_NORM_SAMPLES, _BATCH_NORM_BATCH = 32, 16
"""A heuristic: the statistics need only keep a random network's signal alive."""


@dataclass(frozen=True)
class UserMetric:
    score: Metric
    float_score: float
    """What the source model scores."""


@dataclass(frozen=True)
class Prepared:
    source: Source
    splits: Splits
    captured: Captured
    device: Target
    val: Data | None = None
    """The user's own test data."""
    metric: UserMetric | None = None
    outputs: Outputs | None = None
    """What the model's outputs are. Where it is None, each comparison finds that from its own samples."""
    val_is_read_once: bool = False

    @property
    def model(self) -> SourceModel:
        return self.source.model

    @property
    def recipe(self) -> Recipe:
        return self.captured.recipe

    @property
    def test_data(self) -> Data:
        return self.splits.test if self.val is None else self.val


def check_recipe(recipe: Recipe, has_samples: bool = True, has_metric: bool = False) -> None:
    """Refuse options that contradict each other, before any work is done."""
    check_storage(recipe.storage, recipe.precision)
    check_formats_fit(recipe)
    if not has_samples and (recipe.strict or "int8" in (recipe.input, recipe.output)) and recipe.precision == "int8":
        raise InputError(NEEDS_SAMPLES)
    if recipe.precision != "int8" and (recipe.strict or "int8" in (recipe.input, recipe.output)):
        raise InputError("--strict, and int8 input or output, need --precision int8")
    if recipe.learning_time and (recipe.precision != "int8" or not has_samples):
        raise InputError("--learning-time needs --calib, and --precision int8")
    if recipe.strict and any(override.precision != "int8" for override in recipe.layers):
        raise InputError("--strict allows no float32 layer, but the recipe asks for one")
    if recipe.nms and (recipe.strict or recipe.output == "int8"):
        raise InputError("--nms computes in float, so it cannot go with --strict or --output int8")
    if has_metric and recipe.nms:
        raise InputError("a metric is given the model's own outputs, which --nms replaces: leave out one of them")
    if has_metric and recipe.max_drop is None:
        raise InputError("a metric needs max_drop: how many of its points a file may lose")


@contextmanager
def prepare(
    source: Source,
    recipe: Recipe,
    device: Target,
    val: Any = None,
    metric: Metric | None = None,
    *,
    trains: bool = False,
) -> Iterator[Prepared]:
    """Split the samples, capture the model, and open what its files will be judged by.

    A job that `trains` the quantized graph compares it with the model output by output, as a `metric` does.
    """
    with ExitStack() as stack:
        model = source.model
        state = state_positions(model.interface) if model.interface else []
        if metric and model.wrapping:
            raise InputError("a metric is for a model without state, whose inputs have the batch first")
        rollout = Rollout(model.predict, state) if state else None
        splits = stack.enter_context(
            unsplit_samples(source.data, recipe, source.is_noise)
            if model.quantization and not rollout
            else split_samples(source.data, recipe, source.is_noise, rollout)
        )
        if model.is_untrained_by_name:
            model = _with_batch_norm_statistics(model, splits)
        model = with_open_sizes(model, [splits.calibration, splits.validation, splits.test])
        source = replace(source, model=model)

        captured = capture(model, splits.calibration, recipe, device)
        captured = with_task(captured, model, decide_task(captured, model, splits), trains or metric is not None)
        host = host_to_build_for(captured.recipe, device)
        if host:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            captured = replace(captured, host_build=HostBuild(host.cpu, folder, host.os))

        test_data = None
        if val is not None:
            test_data = open_test_data(model, val, captured)
            check_like_calibration(test_data, source.data, [captured.graph[x].shape for x in captured.graph.inputs])
        user_metric = None
        if metric is not None:
            float_score = metric(lambda *inputs: nest(captured.graph.structure, model.predict(inputs)))
            user_metric = UserMetric(metric, float_score)
        yield Prepared(
            source, splits, captured, device, test_data, user_metric, val_is_read_once=isinstance(val, Iterator)
        )


def open_test_data(model: SourceModel, source: Any, captured: Captured) -> Data:
    shapes = [*captured.output_shapes.values()]
    return open_labelled(source, captured.task, shapes, model.labels, model.preprocessing, model.data_inputs)


def _with_batch_norm_statistics(model: SourceModel, splits: Splits) -> SourceModel:
    batches = splits.calibration[:_BATCH_NORM_SAMPLES].batches(_BATCH_NORM_BATCH)
    return model.with_module(settle(copy.deepcopy(model.module), (batch.inputs for batch in batches)))
