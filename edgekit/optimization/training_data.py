"""The samples that `optimize` fine-tunes on, and those that it holds out of them to judge by."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgekit.data import IndexedData
from edgekit.data.labels import LabelUse
from edgekit.errors import InputError
from edgekit.options.export import OptimizeOptions
from edgekit.pipeline.prepare import Prepared
from edgekit.pipeline.splits import HELD_OUT_DIVISOR
from edgekit.tasks.verdict import MIN_DISTINCT_SAMPLES
from edgekit.training.estimates import splits
from edgekit.training.mixture import Mixture, without_copies
from edgekit.training.samples import open_indexed

_MAX_HELD_OUT_UNLABELLED = 100
"""A heuristic: enough to rank by, while every candidate is run on them."""


@dataclass(frozen=True)
class TrainingData:
    mixture: Mixture
    held_out: IndexedData | None
    """Without these, a class that `--calib` lacks could be lost unseen."""
    held_out_unlabelled: IndexedData | None
    """On the original's own training samples, a fine-tuned model can seem worse than one that it beats on new ones."""


def open_training_data(
    prepared: Prepared, options: OptimizeOptions, is_classifier: bool, is_saturated: bool, stack: ExitStack
) -> TrainingData:
    """The calibration samples are trained on too. People give one folder for both, so held-out ones are removed."""
    model = prepared.model

    def opened(source: Any, labels: LabelUse) -> IndexedData:
        classes = model.labels or prepared.captured.classes
        data = open_indexed(source, stack, model.preprocessing, classes, inputs=model.input_names, labels=labels)
        data.check_shapes(prepared.source.data.sample_shapes)
        return data

    judges = [prepared.splits.test, prepared.splits.validation]
    if isinstance(prepared.val, IndexedData):
        judges.append(prepared.val)
    calibration = prepared.splits.calibration
    parts, held_out, held_out_unlabelled = [], None, None
    if options.train is not None:
        parts.append(opened(options.train, "strict" if is_classifier else "ignored"))
        held_out = _hold_out(parts[0], _train_split_size(parts[0], prepared), [*judges, calibration], prepared)
    if options.unlabelled is not None:
        unlabelled = opened(options.unlabelled, "ignored")
        size = min(len(unlabelled) // HELD_OUT_DIVISOR, _MAX_HELD_OUT_UNLABELLED) if is_saturated else 0
        held_out_unlabelled = _hold_out(unlabelled, size, [*judges, calibration, *parts], prepared)
        parts.append(unlabelled)

    judges += filter(None, [held_out, held_out_unlabelled])
    first, *others = without_copies([*parts, calibration], judges)
    if len(first) < 2:
        raise InputError(f"{first.source} has nothing to train on but the validation and test samples")
    return TrainingData(Mixture.of(first, others), held_out, held_out_unlabelled)


def _train_split_size(train: IndexedData, prepared: Prepared) -> int:
    """It is 0 where the validation split of `--calib` stands for `train`, or a metric judges."""
    validation = prepared.splits.validation
    if prepared.metric or _has_every_class(validation, train):
        return 0
    wanted = min(len(train) // HELD_OUT_DIVISOR, prepared.recipe.held_back or len(train))
    return wanted - len({*validation.fingerprints()} & {*train.fingerprints()})


def _hold_out(data: IndexedData, size: int, barred: list[IndexedData], prepared: Prepared) -> IndexedData | None:
    """Draw `size` samples that are in none of `barred`, unless they are too few to judge by or would leave none."""
    (unused,) = without_copies([data], barred)
    if not MIN_DISTINCT_SAMPLES <= size < len(unused):
        return None
    _, held_out = next(splits(unused, "holdout", rounds=1, share=size / len(unused), seed=prepared.recipe.seed))
    return held_out


def _has_every_class(validation: IndexedData, train: IndexedData) -> bool:
    if validation.labels is None or train.labels is None:
        return False
    return bool(np.isin(train.labels, validation.labels).all())
