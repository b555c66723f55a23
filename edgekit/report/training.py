"""The view of a training run: its summary, and a page with its learning curves and each class's recall."""

from dataclasses import dataclass
from pathlib import Path

from edgekit.distributed import is_main_process
from edgekit.files import write_text
from edgekit.output import OutputFolder
from edgekit.report.charts import Axis
from edgekit.report.page import template
from edgekit.report.tables import TextTable
from edgekit.results.training import Training


@dataclass
class LearningCurve:
    title: str
    x: Axis
    y: Axis
    points: list[tuple[int, float]]
    probe_level: float | None = None


def with_training_page(training: Training, path: Path, folder: OutputFolder) -> Training:
    """Write the page, which is at `path` in `folder`, and return the result that names it."""
    training.page = path
    if is_main_process():
        views = {"summary": training_summary(training), "curves": _curves(training), "recalls": _recalls(training)}
        with folder.writing() as scratch:
            write_text(scratch / path.name, template("training.html.jinja").render(training=training, **views))
    return training


def training_summary(training: Training) -> list[tuple[str, str]]:
    history, transfer = training.history, training.transfer
    kept = f", keeping step {history.best.step}" if history.best else ""
    resumed = f", resumed at {history.resumed_at}" if history.resumed_at else ""
    rows = [
        ("model", f"{training.model} ({training.method}), {training.parameters:,} parameters"),
        ("steps", f"{history.steps}{kept}{resumed}"),
    ]
    if training.frozen:
        rows.append(("frozen", f"{len(training.frozen)} modules, from {training.frozen[0]} to {training.frozen[-1]}"))
    if transfer:
        scores = f"linear probe {transfer.probe_score:.2f}%, fine-tuned {transfer.fine_tuned_score:.2f}%"
        refitted = ", fitted again on all the samples" if transfer.refitted else ""
        rows.append((f"held-out {training.metric}", scores))
        rows.append(("kept", f"the {'linear probe' if transfer.kept_probe else 'fine-tuned model'}{refitted}"))
    elif training.holdout_top1 is not None:
        rows.append(("held-out top-1", f"{training.holdout_top1:.2f}%"))
    if training.val_top1 is not None:
        rows.append(("val top-1", f"{training.val_top1:.2f}%"))
    if recalls := training.val_recalls or training.holdout_recalls:
        weakest = min(recalls, key=lambda each: each.recall)
        split = "val" if training.val_recalls else "held-out"
        rows.append(("lowest recall", f"{weakest.name}, {weakest.recall:.0f}% of {weakest.samples:,} {split} samples"))
    if estimate := training.estimate:
        spread = f"{estimate.mean:.2f}% ± {estimate.deviation:.2f} ({len(estimate.scores)} rounds)"
        rows.append((f"{estimate.method} top-1", spread))
    return rows


def _curves(training: Training) -> list[LearningCurve]:
    records = training.history.records
    steps = Axis.covering(0, max(training.history.steps, 4))
    losses = [(record.step, record.loss) for record in records if record.loss is not None]
    scores = [(record.step, record.score) for record in records if record.score is not None]
    loss_axis = Axis.covering(0, max(1e-6, *(loss for _, loss in losses)))
    curves = [LearningCurve("Training loss by step", steps, loss_axis, losses)]
    if scores:
        values = [score for _, score in scores]
        score_axis = Axis.covering(max(min(values) - 1, 0), min(max(values) + 1, 100))
        probe_level = training.transfer.probe_score if training.transfer else None
        curves.append(LearningCurve(f"Held-out {training.metric} (%) by step", steps, score_axis, scores, probe_level))
    return curves


def _recalls(training: Training) -> list[TextTable]:
    """Return a table for each split that has labels, with its weakest class first."""
    tables = []
    for split, recalls in (("Class, on --val", training.val_recalls), ("Class, held out", training.holdout_recalls)):
        ranked = sorted(recalls, key=lambda each: each.recall)
        rows = [[each.name, f"{each.samples:,}", f"{each.recall:.1f}%"] for each in ranked]
        if rows:
            tables.append(TextTable([split, "samples", "recall"], rows))
    return tables
