"""Adapting a model to its data before training: the image size, the input channels and the classes."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from edgekit.data import IndexedData, Preprocessing, imagenet_labels, read_labels
from edgekit.errors import InputError
from edgekit.files import PathLike
from edgekit.models import zoo
from edgekit.models.card import Origin, apply_edit, card_of, update_card
from edgekit.models.edits import NewClassifier
from edgekit.models.source import build_from_origin, names_a_checkpoint, resolve
from edgekit.models.untrained import is_untrained, seeded
from edgekit.options.training import InitializationOptions
from edgekit.training.layers import conv2d_and_linear_layers
from edgekit.training.objective import logits_of
from edgekit.training.samples import Samples, explaining_data_errors, open_indexed
from edgekit.training.scores import classify, evaluating

Model = str | Path | nn.Module

_MAX_IMAGE_SIDE = 12_000
"""A heuristic guard against a mistyped size: one RGB image of this side is 1.7 GB in float32."""
_TRIAL_SAMPLES, _MIN_LEAD = 128, 0.3
"""Heuristics: random weights seldom get this share of the way from chance to a perfect score."""


@dataclass
class Learner:
    """A model that is about to be trained."""

    module: nn.Module
    """edgekit's own copy of the model."""
    from_scratch: bool
    """Whether its weights are random."""
    notes: list[str]
    """What the user must be told, such as that the last layer was replaced."""
    seed: int
    rebuildable: bool
    """Whether it is a zoo model with random weights, which can be built again for any number of classes."""
    new_classifier: str | None = None
    """The name of the last layer, if it was replaced."""

    @classmethod
    def open(cls, model: Model, options: InitializationOptions, seed: int) -> "Learner":
        """Load or build a MODEL argument as `options` say."""
        weights = None if options.weights is None else Path(options.weights)
        is_name = not isinstance(model, nn.Module) and not names_a_checkpoint(str(model))
        name = str(model) if is_name else ""
        if name not in zoo.ZOO and (options.width is not None or options.channels is not None):
            raise InputError("width and channels apply to zoo names only")
        if options.scratch and (weights or not is_name):
            raise InputError("scratch needs a model's name, and no weights")

        width = 1.0 if options.width is None else options.width
        origin = Origin(model=name, width=width, in_channels=options.channels)
        notes: list[str] = []
        with seeded(seed):
            if options.scratch or (name in zoo.SMALL_MODELS and weights is None):
                module = build_from_origin(origin, pretrained=False, seed=seed)
            else:
                resolved = resolve(origin if is_name else model, weights)
                module = resolved.module
                notes = resolved.notes
        if options.size is not None:
            update_card(module, preprocessing=preprocessing_for_size(card_of(module).preprocessing, options.size))
        from_scratch = is_untrained(module)
        rebuildable = from_scratch and name in zoo.ZOO and weights is None
        return cls(module, from_scratch, notes, seed, rebuildable)

    def open_training_data(
        self, data: Any, stack: ExitStack, labels: PathLike | Sequence[str] | None = None
    ) -> IndexedData:
        """Open labelled training data with the model's preprocessing, and adapt the model to its classes."""
        card = card_of(self.module)
        opened = open_indexed(data, stack, card.preprocessing, read_labels(labels) if labels else None)
        if opened.classes is None:
            raise InputError(f"{opened.source} has no labels: put each class's images in a subfolder, or give a CSV")
        can_reopen = isinstance(data, str | Path | tuple | dict)
        # Classes that are numbered from 0 would always pass for some of ImageNet's, so there the count must match.
        may_be_subset = card.labels != imagenet_labels() or len(card.labels or ()) == len(opened.classes)
        if card.labels and not labels and can_reopen and may_be_subset:
            with suppress(InputError):  # keep the model's classes, if the data's are among them
                opened = open_indexed(data, stack, card.preprocessing, card.labels)
        self.adapt_to_classes(opened.classes or [], opened)
        return opened

    def open_test_data(self, val: Any, stack: ExitStack) -> Samples | None:
        """Open the test split, which the user gives as `val`. Of a source with two halves, it is the test half."""
        if val is None:
            return None
        card = card_of(self.module)
        opened = open_indexed(val, stack, card.preprocessing, card.labels, split="test")
        if not opened.labelled:
            raise InputError(f"{opened.source} has no labels to measure accuracy against")
        count_classes(self.module, opened)  # a wrong shape must show before training, not after
        return Samples(opened)

    def adapt_to_classes(self, classes: list[str], data: IndexedData) -> None:
        """Give the model one output for each class, and record the classes and `data`'s preprocessing on its card."""
        if len(classes) < 2:
            raise InputError(f"{data.source} has only one class")
        card = card_of(self.module)
        if self.rebuildable and card.origin:
            origin = card.origin.model_copy(update={"num_classes": len(classes)})
            self.module = build_from_origin(origin, pretrained=False, seed=self.seed)
        else:
            output_count = count_classes(self.module, data)
            # Numbers may stand for the model's own classes. Other names cannot.
            has_other_names = card.labels and card.labels != classes and not all(map(str.isdecimal, classes))
            if output_count != len(classes) or has_other_names:
                self._replace_classifier(output_count, len(classes))

        preprocessing = data.preprocessing
        # Float arrays are not preprocessed. The model's own preprocessing then holds only if it gives their shape.
        if preprocessing is None and card.preprocessing and (card.preprocessing.shape,) == data.sample_shapes:
            preprocessing = card.preprocessing
        update_card(self.module, labels=classes, preprocessing=preprocessing)
        self.notes += data.notes

    def _replace_classifier(self, output_count: int, class_count: int) -> None:
        layers = conv2d_and_linear_layers(self.module)
        candidates = [name for name, layer in layers.items() if len(layer.weight) == output_count]
        if not candidates and output_count == class_count:
            return
        if not candidates:
            raise InputError(f"the model has {output_count} outputs and the data {class_count} classes")
        self.new_classifier = classifier = candidates[-1]
        with seeded(self.seed):
            apply_edit(self.module, NewClassifier(layer=classifier, classes=class_count))
        self.notes.append(f"{classifier} had {output_count} outputs, and starts afresh with {class_count}")


def beats_guessing(module: nn.Module, data: IndexedData) -> bool:
    """Whether the model already knows the classes. Without batch norms, nothing else shows that it was trained."""
    rows = np.random.default_rng(0).permutation(len(data))[:_TRIAL_SAMPLES]
    outcomes = classify(module, Samples(data[rows]))
    chance = 100 / len(outcomes.recalls())
    return outcomes.mean_recall() > chance + _MIN_LEAD * (100 - chance)


def count_classes(module: nn.Module, data: IndexedData) -> int:
    """Return the number of logits that the model gives for the first sample."""
    with explaining_data_errors(data), evaluating(module):
        inputs = map(torch.from_numpy, data.take([0]).inputs)
        return logits_of(module(*inputs)).shape[1]


def preprocessing_for_size(preprocessing: Preprocessing | None, size: int) -> Preprocessing:
    """Check the user's `size`, and return the preprocessing, or else the default one, for square images of it."""
    if not 0 < size <= _MAX_IMAGE_SIDE:
        raise InputError(f"size must be a number of pixels, not {size}")
    return (preprocessing or Preprocessing()).with_size(size, size)
