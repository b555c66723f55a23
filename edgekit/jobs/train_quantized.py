"""Quantization-aware training. Each format has scales of its own, so the result is the exported files themselves."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from edgekit.distributed import is_main_process
from edgekit.errors import InputError
from edgekit.graph import Graph
from edgekit.models.checkpoint import checkpoint_path
from edgekit.models.locations import files_read
from edgekit.options.training import InitializationOptions, TrainOptions
from edgekit.output import OutputFolder
from edgekit.pipeline.calibrate import calibrate
from edgekit.pipeline.compare import infer_outputs
from edgekit.pipeline.formats import with_default_formats
from edgekit.pipeline.isolation import IsolatedFormats
from edgekit.pipeline.prepare import check_recipe, prepare
from edgekit.pipeline.publish import EXPORT_FILES, claim_export, publish
from edgekit.pipeline.source import attach_data
from edgekit.pipeline.source_model import open_source_model
from edgekit.recipe import Recipe
from edgekit.results.report import Report
from edgekit.runtimes.targets import open_target
from edgekit.training import Samples, Schedule, fit, splits
from edgekit.training.defaults import schedule_for
from edgekit.training.qat import QuantizedModel
from edgekit.training.run import TrainingRun
from edgekit.training.samples import open_indexed
from edgekit.training.scores import mean_loss
from edgekit.training.self_distillation import SelfDistillation

_DEFAULT_SCHEDULE = {"lr": 0.03, "weight_decay": 0, "batch_size": 16}
"""The learning rate is in units of each weight's scale."""


def train_quantized(options: TrainOptions) -> Report:
    """Export the model, and train each format's quantized graph before it is written."""
    recipe, notes = with_default_formats(_recipe(options))
    check_recipe(recipe)
    weights = options.initialization.weights or recipe.weights
    model = open_source_model(options.model, weights)
    inputs = [*files_read([options.model], weights), options.data, options.val, options.qat.recipe]

    with ExitStack() as stack:
        data = open_indexed(
            options.data, stack, model.preprocessing, model.labels, inputs=model.input_names, labels="if_certain"
        )
        schedule = schedule_for(data, _DEFAULT_SCHEDULE, options.schedule)
        test_data = options.val
        if test_data is None:  # the pipeline's own test split would have samples that training has seen
            data, test_data = next(splits(data, "holdout", 1, options.holdout, schedule.seed))
            notes.append(f"checked on {len(test_data)} samples that were split off before calibration and training")
        training, validation = next(splits(data, "holdout", 1, options.holdout, schedule.seed))

        source = attach_data(model, training)
        # Under `accelerate launch` every process trains, and the first one writes the user's folder.
        out = options.out if is_main_process() else stack.enter_context(tempfile.TemporaryDirectory())
        folder = OutputFolder(Path(out), "export", inputs)
        folder = claim_export(folder, recipe, source.model.labels, source.model.preprocessing)
        formats = stack.enter_context(IsolatedFormats(recipe.to, open_target))
        prepared = stack.enter_context(
            prepare(source, formats.available(recipe), formats.device, test_data, trains=True)
        )

        trainer = _GraphTrainer(
            prepared.model.module,
            gives_logits=infer_outputs(training, prepared.model.predict).gives_logits(
                bool(model.labels or data.labelled)
            ),
            biases_only=bool(recipe.storage),  # codebooks must stay as they are
            training=Samples(training),
            validation=Samples(validation),
            schedule=schedule,
            run=TrainingRun(checkpoint_path(Path(options.out)), folder),
        )
        calibrated = calibrate(prepared.captured, prepared.splits)
        with folder.writing(stale=EXPORT_FILES) as scratch:
            files, report = formats.verify(prepared, formats.build(prepared, calibrated, scratch, trainer.train))
            report = report.with_findings(notes=notes + trainer.notes)
            report = publish(files, prepared.recipe.with_options(to=recipe.to), report, folder)
    trainer.run.snapshots.delete()
    return report


def _recipe(options: TrainOptions) -> Recipe:
    weights = options.initialization.weights
    changes_model = options.initialization != InitializationOptions(weights=weights)
    if changes_model or options.all_layers or options.labels or options.estimate or options.freeze:
        raise InputError("qat takes the model as it is: it has no use for the options that change or retrain it")
    recipe = Recipe.of(options.qat.recipe, False, weights)
    if recipe.precision != "int8":
        raise InputError("quantization-aware training needs a recipe whose precision is int8")
    if not 0 < options.holdout < 0.5:
        raise InputError(f"quantization-aware training needs a holdout above 0 and below 0.5, not {options.holdout}")
    qat = options.qat
    return recipe.with_options(to=qat.to, strict=qat.strict or None, accelerator=qat.accelerator)


@dataclass(frozen=True)
class _GraphTrainer:
    """Distils the float model into quantized graphs, and notes what each training gained."""

    float_model: nn.Module
    gives_logits: bool
    biases_only: bool
    training: Samples
    validation: Samples
    schedule: Schedule
    run: TrainingRun
    notes: list[str] = field(default_factory=list)

    def train(self, graph: Graph) -> Graph:
        quantized = QuantizedModel(graph, self.biases_only)
        objective = SelfDistillation(quantized, self.float_model, self.gives_logits)

        def score(_: nn.Module) -> float:
            return -mean_loss(objective, self.validation)

        history = fit(objective, self.training, self.schedule, score, self.run.snapshots.next(), keep_zeros=False)
        before = history.records[0]
        best = history.best or before
        self.notes.append(
            f"quantization-aware training kept step {best.step} of {history.steps}: the loss on "
            f"{len(self.validation)} validation samples "
            f"went from {-(before.score or 0):.4g} to {-(best.score or 0):.4g}"
        )
        return quantized.trained_graph()
