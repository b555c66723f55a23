"""Opens an export's data, and splits the calibration samples by what they may be used for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgekit.data import Data, IndexedData, open_data, spool
from edgekit.errors import InputError
from edgekit.jobs.subject import Subject
from edgekit.quantize.recipe import Recipe

_HELD_BACK_SHARE = 5
_MOST_HELD_BACK = 50
_STAND_IN_SAMPLES = 6


@dataclass
class Samples:
    """No sample is in two parts, so what is reported never chose anything."""

    calibrating: IndexedData
    choosing: IndexedData
    """For `--max-drop`. Empty without it."""
    checking: IndexedData


def open_for(subject: Subject, source: Any, split: Any, classes: Any = None) -> Data:
    return open_data(source, subject.preprocessing, subject.labels or classes, subject.input_names, split)


def stand_in(subject: Subject, input_shape: Sequence[int] | None) -> Data:
    """Seeded noise, for work that needs the inputs' shape and no real data."""
    if input_shape is None and subject.preprocessing is None:
        raise InputError(f"the input shape of {subject.name} is unknown: give --input-shape, or samples with --calib")
    shape = subject.preprocessing.shape if input_shape is None and subject.preprocessing else input_shape
    return open_data(np.random.default_rng(0).standard_normal((_STAND_IN_SAMPLES, *(shape or ())), np.float32))


@contextmanager
def split_samples(data: Data, recipe: Recipe, choose: bool) -> Iterator[Samples]:
    parts = 2 if choose else 1
    with spool(data, recipe.samples + parts * _MOST_HELD_BACK, recipe.seed) as sample:
        if len(sample) < 1 + parts:
            raise InputError(f"{data.source} has {len(sample)} sample(s): calibrating and checking need {1 + parts}")
        held = int(np.clip(len(sample) // _HELD_BACK_SHARE, 1, _MOST_HELD_BACK))
        yield Samples(sample[parts * held :][: recipe.samples], sample[held : parts * held], sample[:held])
