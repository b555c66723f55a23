"""The default schedules of the jobs that train."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

from edgekit.data import IndexedData
from edgekit.options.shared import ScheduleOptions
from edgekit.options.training import DEFAULT_HOLDOUT
from edgekit.training.schedule import Schedule

# Heuristics for AdamW: trained weights should move little, and random ones far within a few epochs.
FINE_TUNING = {"lr": 5e-4, "weight_decay": 0.01}
FROM_SCRATCH = {"lr": 1e-2, "weight_decay": 0.05}


@dataclass(frozen=True)
class Regime:
    """How much of a model trains, and how fast."""

    schedule: Mapping[str, Any]
    frozen_share: float = 0
    """Of the layers, from the input on."""
    freezes_statistics: bool = False
    """Batch norms keep their statistics, which came from far more data."""
    holdout: float = DEFAULT_HOLDOUT
    """Where the model will train on its validation split afterwards."""
    hint_weight: float = 10
    """For a model that learns from its original."""


# Chosen on crops of COCO's objects, the calibration photos and training images of Fashion-MNIST.
_REGIMES_BELOW = {
    1_000: Regime({"lr": 1e-3, "relative_lr": True, "batch_size": 16, "epochs": 6}, 0.5, True, holdout=0.2),
    10_000: Regime({"lr": 3e-3, "relative_lr": True, "batch_size": 32, "epochs": 6}, 0, True),
}
_LITTLE_DATA = max(_REGIMES_BELOW)
_GENTLE_RECOVERY = Regime({"lr": 1e-3, "relative_lr": True, "batch_size": 8}, freezes_statistics=True, hint_weight=100)
"""The outputs of eight samples give a noisy gradient, which undid more than it mended until the hints outweighed it."""
_MIN_PHOTO_SIDE = 64
"""A heuristic: a smaller image is a tight picture of its subject, which a crop would make unlike any real one."""

# Heuristics: little data gets small batches, so that an epoch has several steps, but not too small for batch norm.
_MAX_BATCH_SIZE = 64
_MIN_BATCH_SIZE = 8
_MIN_STEPS_PER_EPOCH = 8


def fine_tuning_regime(sample_count: int, options: ScheduleOptions) -> Regime:
    """Return how to fine-tune a trained classifier on this many samples. The fewer, the less may change."""
    regime = next((regime for limit, regime in _REGIMES_BELOW.items() if sample_count < limit), Regime(FINE_TUNING))
    return replace(regime, frozen_share=0) if _sets_own_pace(options) else regime


def recovery_regime(sample_count: int, data: IndexedData, options: ScheduleOptions) -> Regime:
    """Return how to fine-tune a compressed model on this many samples, which are like those of `data`."""
    if sample_count >= _LITTLE_DATA:
        return Regime(FINE_TUNING)
    holds_photos = data.preprocessing is not None and min(data.preprocessing.size) >= _MIN_PHOTO_SIDE
    augment = "crop" if holds_photos else "shift"
    if _sets_own_pace(options):  # one who trains harder means the model to move, which such heavy hints would hinder
        return Regime(FINE_TUNING | {"batch_size": 8, "augment": augment}, freezes_statistics=True)
    return replace(_GENTLE_RECOVERY, schedule={**_GENTLE_RECOVERY.schedule, "augment": augment})


def _sets_own_pace(options: ScheduleOptions) -> bool:
    return options.lr is not None or options.optimizer == "sgd"


def schedule_for(data: Sized, defaults: Mapping[str, Any], options: ScheduleOptions) -> Schedule:
    """Return the schedule for `data`, with the user's options taking precedence over the job's `defaults`."""
    batch_size = min(_MAX_BATCH_SIZE, max(_MIN_BATCH_SIZE, len(data) // _MIN_STEPS_PER_EPOCH))
    given = {name: value for name, value in vars(options).items() if value is not None}
    if defaults.get("relative_lr") and _sets_own_pace(options):  # a user's rate is absolute, and so is SGD's
        defaults = {**defaults, **FINE_TUNING, "relative_lr": False}
    return Schedule.checked(**{"batch_size": batch_size, "augment": "shift", **defaults, **given})
