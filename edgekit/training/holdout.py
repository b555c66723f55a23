"""Holding out a validation split, and choosing the epoch by it."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from edgekit.data import IndexedData
from edgekit.errors import InputError
from edgekit.results.training import History
from edgekit.training.estimates import splits
from edgekit.training.loop import fit
from edgekit.training.objective import Objective
from edgekit.training.samples import Samples
from edgekit.training.schedule import Schedule
from edgekit.training.scores import Outcomes, classify

_MIN_VALIDATION_SAMPLES = 100
"""A heuristic: with fewer, one sample moves top-1 by over a point, so the best epoch is luck and the last is safer."""


def hold_out(data: IndexedData, share: float, seed: int) -> tuple[Samples, Samples | None]:
    """Return the training split, and a validation split of this share of the data. A share of 0 gives None."""
    if not 0 <= share < 1:
        raise InputError(f"holdout is a share of the data, from 0 to below 1, not {share}")
    if share == 0:
        return Samples(data), None
    training, validation = next(splits(data, "holdout", rounds=1, share=share, seed=seed))
    return Samples(training), Samples(validation)


def can_choose_epoch(validation: Samples) -> bool:
    return len(validation) >= _MIN_VALIDATION_SAMPLES


def fit_classifier(
    objective: Objective,
    training: Samples,
    validation: Samples | None,
    schedule: Schedule,
    snapshot: Path | None,
    metric: Callable[[Outcomes], float] = Outcomes.top1,
) -> History:
    """Train, and keep the epoch with the best validation score, or the last if there are too few labels to tell."""
    if validation is None or validation.labels is None:
        return fit(objective, training, schedule, snapshot=snapshot)

    def score(model: nn.Module) -> float:
        return metric(classify(model, validation))

    return fit(objective, training, schedule, score, snapshot, keep_best=can_choose_epoch(validation))
