"""Makes the changed models that `optimize` tries: narrower, factorized, sparse, and fine-tuned if there is data."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from edgekit import compress
from edgekit.budgets.journal import Journal
from edgekit.compress.calibration import CalibrationSamples
from edgekit.errors import InputError
from edgekit.manifest import COMPILED_FORMATS
from edgekit.models import resolve, save_checkpoint
from edgekit.models.card import update_card
from edgekit.optimization.inputs import SearchInputs, Side
from edgekit.options.shared import ScheduleOptions
from edgekit.pipeline.source_model import SourceModel
from edgekit.results.tradeoff import Structure
from edgekit.training import Distillation, Objective, Samples, Schedule, fit
from edgekit.training.defaults import FINE_TUNING, schedule_for
from edgekit.training.distillation import adapt_teacher_inputs
from edgekit.training.pace import seconds_per_step
from edgekit.training.scores import mean_loss
from edgekit.training.self_distillation import SelfDistillation

_MAX_VALIDATION_SAMPLES = 256
"""A heuristic: they are run at every record of a fine-tuning."""
_CHANNEL_MULTIPLE_FOR_RAM = 4
"""The first layers have the largest tensors and few channels, so the usual 8 would leave them as they are."""


@dataclass(frozen=True)
class Restructurer:
    inputs: SearchInputs
    journal: Journal

    def checkpoint(self, structure: Structure) -> Path:
        return self.journal.path("tuned" if structure.steps else "changed", structure, ".safetensors")

    def model(self, structure: Structure) -> SourceModel:
        path = self.checkpoint(structure)
        if not path.exists():
            snapshot = path.with_suffix(".resume")
            module = self._fine_tuned(structure, snapshot) if structure.steps else self._compressed(structure)
            save_checkpoint(module, path)
            snapshot.unlink(missing_ok=True)
        # It is loaded as a recipe loads it, so that the two cannot differ.
        module = resolve(self.inputs.prepared.model.module, path).module
        return self.inputs.model(structure.side).with_module(module)

    def seconds_per_step(self) -> float:
        objective = self._objective(self._copy(None), None)
        return seconds_per_step(objective, self.inputs.training_samples(None), self._schedule(None))

    def steps_per_epoch(self) -> int:
        return self._schedule(None).steps_per_epoch(len(self.inputs.training_samples(None)))

    def remove_untrained_checkpoints(self, kept: Structure) -> None:
        """They are large, and soon made again."""
        for path in set(self.journal.folder.glob("changed-*.safetensors")) - {self.checkpoint(kept)}:
            path.unlink()

    def _copy(self, side: Side) -> nn.Module:
        model = self.inputs.model(side)
        module = resolve(model.module).module
        update_card(module, preprocessing=model.preprocessing, labels=model.labels)
        return module

    def _compressed(self, structure: Structure) -> nn.Module:
        recipe = self.inputs.prepared.recipe
        module = self._copy(structure.side)
        samples = CalibrationSamples(module, self.inputs.splits(structure.side).calibration, seed=recipe.seed)
        if structure.macs:
            module = _changed_module(compress.prune_channels(module, data=samples, macs=structure.macs))
        if structure.channels:
            pruned = compress.prune_channels(module, structure.channels, samples, align=_CHANNEL_MULTIPLE_FOR_RAM)
            module = _changed_module(pruned)
        if structure.rank_error:
            module = _changed_module(compress.factorize(module, data=samples, error=structure.rank_error))
        if structure.sparsity:
            pattern = "1x4" if recipe.to[0] in COMPILED_FORMATS else "unstructured"
            pruned = compress.prune_weights(module, structure.sparsity, samples, pattern=pattern, scope="global")
            module = _changed_module(pruned)
        return module

    def _objective(self, student: nn.Module, side: Side) -> Objective:
        teacher = self._copy(None)
        adapt_teacher_inputs(teacher, self.inputs.training_samples(side).data)
        return Distillation(student, teacher) if self.inputs.is_classifier else SelfDistillation(student, teacher)

    def _schedule(self, side: Side, steps: int | None = None) -> Schedule:
        data = self.inputs.training_samples(side).data
        augment = "shift" if data.holds_images else "none"
        options = ScheduleOptions(steps=steps, augment=augment, seed=self.inputs.prepared.recipe.seed)
        return schedule_for(data, FINE_TUNING, options)

    def _fine_tuned(self, structure: Structure, snapshot: Path) -> nn.Module:
        """The model stays as it was unless it comes nearer to the original on the validation split."""
        side = structure.side
        student = self.model(structure.model_copy(update={"steps": 0})).module
        objective = self._objective(student, side)
        validation = Samples(self.inputs.splits(side).validation[:_MAX_VALIDATION_SAMPLES])

        def score(_: nn.Module) -> float:
            return -mean_loss(objective, validation, batch_size=32, use_labels=False)

        schedule = self._schedule(side, structure.steps)
        fit(objective, self.inputs.training_samples(side), schedule, score, snapshot, quiet=True)
        return student


def _changed_module(result: compress.Compressed) -> nn.Module:
    if not result.changed:
        raise InputError("no layer could be changed")
    return result.module
