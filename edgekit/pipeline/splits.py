"""The second stage: the calibration samples, split by what they may be used for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from edgekit.data import Data, IndexedData, spool
from edgekit.data.sequences import Rollout
from edgekit.errors import InputError
from edgekit.pipeline.sequence_splits import split_sequences
from edgekit.recipe import Recipe
from edgekit.tasks.verdict import MIN_DISTINCT_SAMPLES

HELD_OUT_DIVISOR = 5
"""The validation and the test split each get a fifth, as in the usual 60/20/20."""
_MIN_HELD_OUT = 2
"""One sample shows no variation."""
_MAX_HELD_OUT = 50
"""A heuristic: it gives the mean KL to about a fifth, and the quantizer runs the validation split many times."""


@dataclass(frozen=True)
class Splits:
    """No sample is in two splits, so the reported figures come from samples that chose nothing."""

    calibration: IndexedData
    validation: IndexedData
    """Decides between the quantizer's results. It is empty where there is nothing to decide."""
    test: IndexedData
    distinct_samples: int
    is_noise: bool = False

    @classmethod
    def unsplit(cls, samples: IndexedData, is_noise: bool = False) -> "Splits":
        """For a file whose accuracy no sample can flatter, or does not matter."""
        return cls(samples, samples[:0], samples, len(samples), is_noise)


@contextmanager
def split_samples(
    data: Data, recipe: Recipe, is_noise: bool = False, rollout: Rollout | None = None
) -> Iterator[Splits]:
    """Draw the recipe's number of samples at random, drop copies, and split them. They last until the block ends.

    A model with state needs its `rollout`.
    """
    if rollout:
        calibration, validation, test = split_sequences(data, rollout, recipe.samples, recipe.seed)
        yield Splits(calibration, validation, test, len({*calibration.fingerprints(), *test.fingerprints()}), is_noise)
        return
    quantizes = recipe.precision == "int8"
    held_out_splits = 2 if quantizes or recipe.held_back else 1
    most_held_out = recipe.held_back or _MAX_HELD_OUT
    with spool(data, recipe.samples + held_out_splits * most_held_out, recipe.seed) as drawn:
        samples = _without_copies(drawn)
        if len(samples) <= held_out_splits:
            if quantizes:
                raise InputError(
                    f"{data.source} has {len(samples)} sample(s) that differ: int8 needs {MIN_DISTINCT_SAMPLES} or more"
                )
            yield Splits.unsplit(samples, is_noise)
            return
        size = min(_held_out_size(len(samples), held_out_splits, recipe), most_held_out)
        yield Splits(
            calibration=samples[held_out_splits * size :][: recipe.samples],
            validation=samples[size : held_out_splits * size],
            test=samples[:size],
            distinct_samples=len(samples),
            is_noise=is_noise,
        )


@contextmanager
def unsplit_samples(data: Data, recipe: Recipe, is_noise: bool) -> Iterator[Splits]:
    """For a model that came quantized. No sample chooses anything, so all that are drawn test its files."""
    with spool(data, recipe.samples, recipe.seed) as drawn:
        yield Splits.unsplit(_without_copies(drawn), is_noise)


def split_off_test(samples: IndexedData, most_test_samples: int, seed: int) -> Splits:
    """For a job that scores or trains on all the samples that it does not report on, and validates on none."""
    order = np.random.default_rng(seed).permutation(len(samples))
    size = min(round(len(samples) / HELD_OUT_DIVISOR), most_test_samples)
    return Splits(samples[order[size:]], samples[:0], samples[order[:size]], len(samples))


def _without_copies(samples: IndexedData) -> IndexedData:
    last_row_of = {fingerprint: row for row, fingerprint in enumerate(samples.fingerprints())}
    return samples[sorted(last_row_of.values())]


def _held_out_size(count: int, held_out_splits: int, recipe: Recipe) -> int:
    fewest = _MIN_HELD_OUT if count >= (held_out_splits + 1) * _MIN_HELD_OUT else 1
    left_by_calibration = (count - recipe.samples) // held_out_splits if recipe.held_back else 0
    return max(count // HELD_OUT_DIVISOR, left_by_calibration, fewest)
