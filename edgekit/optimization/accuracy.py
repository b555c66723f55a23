"""Measures a candidate's file on the validation splits."""

from pathlib import Path
from statistics import fmean

import numpy as np

from edgekit.optimization.drop import expected_drop, softened_kl
from edgekit.optimization.inputs import SearchInputs, ValidationSplit, reference_by_position
from edgekit.pipeline.compare import compare
from edgekit.pipeline.file_model import Recorder, Runner
from edgekit.pipeline.verify import metric_drop
from edgekit.results.tradeoff import Candidate, Setting, Structure


def measure_accuracy(inputs: SearchInputs, setting: Setting, path: Path) -> Candidate:
    """Return the candidate with its size, its mean error, its worst expected drop and its failed checks."""
    splits = inputs.validation_splits
    measured = [measure_on_split(inputs, setting, path, split) for split in splits]
    judged = [each for each, split in zip(measured, splits, strict=True) if not split.only_ranks]
    worst = max(judged, key=lambda each: each.drop or 0)
    faults = dict.fromkeys(fault for each in judged for fault in each.faults)
    return worst.model_copy(update={"error": fmean(each.error for each in measured), "faults": [*faults]})


def measure_on_split(inputs: SearchInputs, setting: Setting, path: Path, split: ValidationSplit) -> Candidate:
    prepared, side = inputs.prepared, setting.structure.side
    samples = split.at(side)
    gives_scores = bool(inputs.outputs.row) and not prepared.model.wrapping
    if gives_scores:
        reference = reference_by_position(lambda rows: [split.scores[rows]])
    else:
        reference = inputs.reference(split.at(None), side)
    with prepared.device.open(path) as run:
        recorder = Recorder(run)
        runs: dict[str, Runner] = {path.name: recorder if gives_scores else run}
        compared = compare(runs, samples, reference, outputs=inputs.outputs, task=prepared.captured.file_task)
    accuracy = compared.files[path.name]
    scores = np.nan_to_num(np.concatenate([outputs[0] for outputs in recorder.outputs])) if gives_scores else None

    # A split that only ranks stands beside a saturated one, and their errors are averaged, so they need one scale.
    if scores is not None and (split.only_ranks or inputs.is_saturated_on(split)):
        error = softened_kl(split.scores, scores)
    elif inputs.is_classifier:
        error = accuracy.kl or 0
    elif accuracy.estimated_drop is not None:
        error = accuracy.estimated_drop
    else:
        error = sum(10 ** (-output.judged_snr_db / 10) for output in accuracy.outputs)

    drop, standard_error = None, 0.0
    if prepared.metric:
        drop = metric_drop(prepared, path)
    elif scores is not None:
        drop, standard_error = expected_drop(split.scores, scores, samples.labels, len(prepared.splits.test))
    elif accuracy.drop is not None:
        drop, standard_error = accuracy.drop, accuracy.drop_standard_error

    if accuracy.drop is not None:
        accuracy.drop = 0.0  # the budget is held against the figure above, with its own margin
    has_answers = inputs.is_classifier or accuracy.estimated_drop is not None
    faults = compared.failures(
        path.name,
        None if prepared.metric else prepared.recipe.max_drop,
        predictions_only=has_answers and setting.structure != Structure(),
    )
    return Candidate(
        setting=setting,
        size_bytes=path.stat().st_size,
        error=error,
        drop=drop,
        drop_spread=standard_error,
        faults=faults,
    )
