"""The samples that `optimize` fine-tunes on, and those of `--train` that it holds out to judge by."""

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


@dataclass(frozen=True)
class TrainingData:
    mixture: Mixture
    held_out: IndexedData | None
    """Without these, a class that `--calib` lacks could be lost unseen."""


def open_training_data(
    prepared: Prepared, options: OptimizeOptions, is_classifier: bool, stack: ExitStack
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
    parts, held_out = [], None
    if options.train is not None:
        parts.append(opened(options.train, "strict" if is_classifier else "ignored"))
        held_out = _hold_out(parts[0], prepared, barred=[*judges, prepared.splits.calibration])
    if held_out is not None:
        judges.append(held_out)
    if options.unlabelled is not None:
        parts.append(opened(options.unlabelled, "ignored"))

    first, *others = without_copies([*parts, prepared.splits.calibration], judges)
    if len(first) < 2:
        raise InputError(f"{first.source} has nothing to train on but the validation and test samples")
    return TrainingData(Mixture.of(first, others), held_out)


def _hold_out(train: IndexedData, prepared: Prepared, barred: list[IndexedData]) -> IndexedData | None:
    """Return a validation split of `train`, unless that of `--calib` stands for it or a metric judges."""
    validation = prepared.splits.validation
    if prepared.metric or _has_every_class(validation, train):
        return None
    wanted = min(len(train) // HELD_OUT_DIVISOR, prepared.recipe.held_back or len(train))
    size = wanted - len({*validation.fingerprints()} & {*train.fingerprints()})
    (unused,) = without_copies([train], barred)
    if not MIN_DISTINCT_SAMPLES <= size < len(unused):
        return None
    _, held_out = next(splits(unused, "holdout", rounds=1, share=size / len(unused), seed=prepared.recipe.seed))
    return held_out


def _has_every_class(validation: IndexedData, train: IndexedData) -> bool:
    if validation.labels is None or train.labels is None:
        return False
    return bool(np.isin(train.labels, validation.labels).all())
