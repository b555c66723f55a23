"""The unlabelled samples on which the methods score a model's parts and refit its weights."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from edgekit.capture.calling import parameters_of
from edgekit.compress.outputs import float_outputs
from edgekit.data import Data, open_data, spool
from edgekit.data.folders import Split
from edgekit.data.labels import LabelUse
from edgekit.errors import InputError
from edgekit.models.card import card_of
from edgekit.training.objective import Inputs

MAX_SAMPLES = 256
"""A heuristic: the samples stay in memory, and each costs a forward and a backward pass."""


def open_data_for(model: nn.Module, data: Any, labels: LabelUse = "ignored", split: Split = "train") -> Data:
    """Open a DATA argument with the model's preprocessing, labels and input names."""
    card = card_of(model)
    is_required = parameters_of(model)
    # If `forward` has an optional parameter, an extra array could be either that input or a target.
    input_names = list(is_required) if is_required and all(is_required.values()) else None
    opened = open_data(data, card.preprocessing, card.labels, input_names, split, labels)
    opened.check_scale(lambda pixels: _runs_on(model, tuple(map(torch.tensor, pixels))))
    return opened


def _runs_on(model: nn.Module, inputs: Inputs) -> bool:
    try:
        float_outputs(model, inputs)
    except InputError:
        return False
    return True


class CalibrationSamples:
    """At most `limit` samples of a DATA argument, kept in memory. The model is known to run on them."""

    def __init__(self, model: nn.Module, data: Any, limit: int = MAX_SAMPLES, seed: int = 0) -> None:
        opened = open_data_for(model, data)
        with spool(opened, limit, seed) as subset:
            self._inputs = subset.take(slice(None), raw=True).inputs
        self._preprocessing = opened.preprocessing
        float_outputs(model, self.example)

    @classmethod
    def of(cls, model: nn.Module, data: Any) -> "CalibrationSamples":
        """Read `data`, unless it has been read already."""
        return data if isinstance(data, cls) else cls(model, data)

    @classmethod
    def of_parts(cls, model: nn.Module, parts: Sequence[Data], limit: int, seed: int) -> "CalibrationSamples":
        """Draw an equal share of `limit` from each part. They must be alike in shape and preprocessing."""
        drawn = [cls(model, part, math.ceil(limit / len(parts)), seed) for part in parts]
        drawn[0]._inputs = tuple(map(np.concatenate, zip(*(each._inputs for each in drawn), strict=True)))
        return drawn[0]

    def draw(self, count: int, seed: int) -> "CalibrationSamples":
        """Return at most `count` of the samples, drawn at random."""
        rows = np.random.default_rng(seed).permutation(len(self))[:count]
        drawn = copy.copy(self)
        drawn._inputs = tuple(values[rows] for values in self._inputs)
        return drawn

    def __len__(self) -> int:
        return len(self._inputs[0])

    def batches(self, size: int = 16) -> Iterator[Inputs]:
        for start in range(0, len(self), size):
            arrays = [values[start : start + size] for values in self._inputs]
            if self._preprocessing:
                arrays[0] = self._preprocessing.normalize(arrays[0])
            yield tuple(map(torch.tensor, arrays))

    @property
    def example(self) -> Inputs:
        """The first sample, as a batch of one."""
        return next(self.batches(1))


def example_inputs_for(
    model: nn.Module, samples: CalibrationSamples | None, input_shape: Sequence[int] | None
) -> Inputs:
    """Return a batch of one: the first sample, or else noise of `input_shape` or of the model's image shape."""
    if samples:
        return samples.example
    if input_shape is None:
        card = card_of(model)
        if card.preprocessing is None:
            raise InputError(f"the input of {card.name} is unknown: give data, or one sample's shape")
        input_shape = card.preprocessing.shape
    example = (torch.randn(1, *input_shape, generator=torch.Generator().manual_seed(0)),)
    float_outputs(model, example)
    return example
