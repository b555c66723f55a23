"""Makes the changed models that `optimize` tries: narrower, factorized, sparse, and fine-tuned if there is data."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from edgekit.budgets.journal import Journal
from edgekit.compress.calibration import MAX_SAMPLES, CalibrationSamples
from edgekit.compress.stepwise import Compression, FineTuning, Methods
from edgekit.errors import InputError
from edgekit.manifest import COMPILED_FORMATS
from edgekit.models import resolve, save_checkpoint
from edgekit.models.card import update_card
from edgekit.optimization.inputs import SearchInputs, Side
from edgekit.options.shared import ScheduleOptions
from edgekit.options.training import SparsityOptions, StructureOptions
from edgekit.pipeline.source_model import SourceModel
from edgekit.results.tradeoff import Structure
from edgekit.training import Samples
from edgekit.training.defaults import recovery_regime, schedule_for
from edgekit.training.pace import seconds_per_step
from edgekit.training.samples import JoinedSamples
from edgekit.training.snapshot import Snapshots

_MAX_VALIDATION_SAMPLES = 100
"""A heuristic: they are run at every record of a fine-tuning."""
_SCORING_SAMPLES_PER_SOURCE = 128
"""A heuristic: half of `prune`'s, as every candidate pays for them."""
_MIN_TIMED_SECONDS = 2
"""Minutes of training are planned by this, and with photos two steps would mostly time the setup."""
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
            snapshots = Snapshots(path)
            save_checkpoint(self._compressed(structure, snapshots), path)
            snapshots.delete()
        # It is loaded as a recipe loads it, so that the two cannot differ.
        module = resolve(self.inputs.prepared.model.module, path).module
        return self.inputs.model(structure.side).with_module(module)

    def seconds_per_step(self, structure: Structure) -> float:
        tuning = self._fine_tuning(structure, None)
        module = self._copy(None) if structure == Structure() else self.model(structure).module
        objective = tuning.objective(module, self.inputs.prepared.model.module, {})
        return seconds_per_step(objective, tuning.samples, tuning.schedule, _MIN_TIMED_SECONDS)

    def steps_per_epoch(self) -> int:
        tuning = self._fine_tuning(Structure(), None)
        return tuning.schedule.steps_per_epoch(len(tuning.samples))

    def remove_untrained_checkpoints(self, kept: Structure) -> None:
        """They are large, and soon made again."""
        for path in set(self.journal.folder.glob("changed-*.safetensors")) - {self.checkpoint(kept)}:
            path.unlink()

    def _copy(self, side: Side) -> nn.Module:
        model = self.inputs.model(side)
        module = resolve(model.module).module
        update_card(module, preprocessing=model.preprocessing, labels=model.labels)
        return module

    def _compressed(self, structure: Structure, snapshots: Snapshots) -> nn.Module:
        module = self._copy(structure.side)
        compression = Compression(module, self._methods(structure), self._scoring_samples(module, structure.side))
        if structure.steps:
            compression.with_training(self._fine_tuning(structure, snapshots))
        else:
            compression.at_once()
        if not all(outcome.changed for outcome in compression.outcomes.values()):
            raise InputError("no layer could be changed")
        return compression.module

    def _scoring_samples(self, module: nn.Module, side: Side) -> CalibrationSamples:
        """Draw alike from each source of training samples, which include the calibration ones.

        The channels of a class that calibration lacks would seem free to remove, and a refit to few samples overfits.
        """
        calibration, training = self.inputs.splits(side).calibration, self.inputs.training
        sources = training.mixture.sources if training else []
        at_this_size = [data for data in sources if data.preprocessing == calibration.preprocessing] or [calibration]
        count = min(_SCORING_SAMPLES_PER_SOURCE * len(at_this_size), MAX_SAMPLES)
        return CalibrationSamples.of_parts(module, at_this_size, count, self.inputs.prepared.recipe.seed)

    def _methods(self, structure: Structure) -> Methods:
        pattern = "1x4" if self.inputs.prepared.recipe.to[0] in COMPILED_FORMATS else "unstructured"
        return Methods(
            StructureOptions(
                channels=structure.channels or None,
                macs=structure.macs or None,
                parameters=structure.parameters or None,
                align=_CHANNEL_MULTIPLE_FOR_RAM if structure.channels else StructureOptions.align,
                rank_error=structure.rank_error or None,
            ),
            SparsityOptions(structure.sparsity, pattern, "global") if structure.sparsity else SparsityOptions(),
        )

    def _fine_tuning(self, structure: Structure, snapshots: Snapshots | None) -> FineTuning:
        inputs = self.inputs
        assert inputs.training is not None
        training = inputs.training.mixture
        validation = [Samples(split.at(None)[:_MAX_VALIDATION_SAMPLES]) for split in inputs.validation_splits]
        data = training.samples.data
        augment = None if data.holds_images else "none"
        options = ScheduleOptions(steps=structure.steps or None, augment=augment, seed=inputs.prepared.recipe.seed)
        regime = recovery_regime(training.distinct_samples, data, options)
        preprocessing = inputs.model(structure.side).preprocessing
        return FineTuning(
            training.samples,
            schedule_for(training.samples, regime.schedule, options),
            inputs.gives_logits,
            regime,
            snapshots,
            validation=JoinedSamples(validation),
            image_size=preprocessing.size if structure.side and preprocessing else None,
            quiet=True,
        )
