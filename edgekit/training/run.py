"""The files and the result of a job that trains."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from edgekit.distributed import is_main_process
from edgekit.files import PathLike
from edgekit.models.card import card_of
from edgekit.models.checkpoint import checkpoint_path, save_checkpoint
from edgekit.output import OutputFolder
from edgekit.output.record import Job
from edgekit.results.accuracy import ClassRecall
from edgekit.results.training import Training
from edgekit.training.accelerator import open_accelerator
from edgekit.training.samples import Samples
from edgekit.training.scores import Outcomes, classify
from edgekit.training.snapshot import Snapshots


@dataclass
class TrainingRun:
    """The files of a job that trains: its checkpoint, and a snapshot beside it for each call of `fit`.

    The snapshots let a killed job resume, and are deleted once the checkpoint is written.
    """

    checkpoint: Path
    folder: OutputFolder

    def __post_init__(self) -> None:
        self.snapshots = Snapshots(self.checkpoint)

    @classmethod
    def start(cls, out: PathLike, job: Job, inputs: Sequence[object], digest: str = "") -> "TrainingRun":
        """Claim the checkpoint's name in `out`, or raise if that would overwrite one of the job's `inputs`.

        With a `digest` of the model, data and options, a checkpoint that has another digest is not replaced either.
        """
        checkpoint = checkpoint_path(Path(out))
        run = cls(checkpoint, OutputFolder(checkpoint.parent, job, [*inputs], digest))
        run.folder.claim([checkpoint.name, run.page.name])
        return run

    def save(self, module: nn.Module) -> None:
        """Write the checkpoint, and delete the snapshots."""
        if is_main_process():
            with self.folder.writing() as scratch:
                save_checkpoint(module, scratch / self.checkpoint.name)
        self.snapshots.delete()

    def finish(
        self, module: nn.Module, validation: Samples | Outcomes | None, test: Samples | None, **fields: Any
    ) -> Training:
        """Write the checkpoint, measure it on both splits, and return the result with these further `fields`."""
        self.save(module)  # first, so that a failure in the evaluation cannot lose the training
        card = card_of(module)
        result = Training(
            model=card.name,
            checkpoint=self.checkpoint,
            parameters=sum(parameter.numel() for parameter in module.parameters()),
            **fields,
        )
        with open_accelerator() as accelerator:
            module.to(accelerator.device)
            result.holdout_top1, result.holdout_recalls = _measure(module, validation, card.labels)
            result.val_top1, result.val_recalls = _measure(module, test, card.labels)
            result._module = module.cpu()
            accelerator.wait_for_everyone()
        if card.origin is None:
            result.notes.append("edgekit did not build this module: to load the checkpoint, give it as the weights")
        return result

    @property
    def page(self) -> Path:
        """The report's path. It is named after the checkpoint, as a folder may hold several, and an export too."""
        return self.checkpoint.with_suffix(".training.html")


def _measure(
    module: nn.Module, split: Samples | Outcomes | None, names: list[str] | None
) -> tuple[float | None, list[ClassRecall]]:
    if split is None or split.labels is None:
        return None, []
    outcomes = classify(module, split) if isinstance(split, Samples) else split
    recalls = [
        ClassRecall(name=names[label] if names else str(label), samples=count, recall=recall)
        for label, (count, recall) in outcomes.recalls().items()
    ]
    return outcomes.top1(), recalls
