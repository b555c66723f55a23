"""What `optimize` works from: the source model, and its data by purpose and by image size."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
import torch

from edgekit.data import Data, IndexedData
from edgekit.data.labels import Labels
from edgekit.optimization.training_data import open_training_data
from edgekit.options.export import OptimizeOptions
from edgekit.pipeline.compare import Reference, infer_outputs
from edgekit.pipeline.datasets import open_calibration_data
from edgekit.pipeline.prepare import Prepared, open_test_data
from edgekit.pipeline.source_model import SourceModel
from edgekit.pipeline.splits import Splits, split_samples
from edgekit.tasks.outputs import is_saturated
from edgekit.training.self_distillation import resize_images

Side = int | None
"""The images' shorter side. None is the model's own."""


@dataclass(frozen=True)
class ValidationSplit:
    model: SourceModel
    at: Callable[[Side], IndexedData]
    """Gives the same samples at every size."""
    only_ranks: bool = False
    """Whether they may be unlike the task's samples, and so say nothing of its drop."""

    @cached_property
    def scores(self) -> np.ndarray:
        """The source model's first output."""
        return np.concatenate([self.model.predict(batch.inputs)[0] for batch in self.at(None).batches(8)])


class SearchInputs:
    """Data is read when it is first needed at a size, and stays open as long as `stack`."""

    def __init__(self, prepared: Prepared, options: OptimizeOptions, stack: ExitStack) -> None:
        task = prepared.captured.task
        self.outputs = infer_outputs(
            prepared.splits.calibration,
            prepared.model.predict,
            task=task.spec if task else None,
            open_axes=prepared.captured.open_axes,
        )
        self.prepared = replace(prepared, outputs=self.outputs)
        has_classes = (
            bool(prepared.model.labels or prepared.source.data.labelled) or prepared.recipe.max_drop is not None
        )
        self.is_classifier = self.outputs.classifies(has_classes) and not prepared.metric
        """One row of numbers for each sample may also be an embedding."""
        self.gives_logits = self.is_classifier and self.outputs.gives_logits(has_classes)
        self._options, self._stack = options, stack
        self._splits: dict[Side, Splits] = {None: prepared.splits}
        self.validation = ValidationSplit(prepared.model, lambda side: self.splits(side).validation)
        """That of the calibration samples."""
        self.training = self.training_validation = self.unlabelled_validation = None
        if options.fine_tunes:  # what is wrong with the training data must show before the first candidate
            saturated = self.is_saturated_on(self.validation)
            self.training = open_training_data(prepared, options, self.is_classifier, saturated, stack)
            self.training_validation = self._split_of(self.training.held_out)
            self.unlabelled_validation = self._split_of(self.training.held_out_unlabelled, only_ranks=True)

    def model(self, side: Side) -> SourceModel:
        model = self.prepared.model
        if side is None or model.preprocessing is None:
            return model
        own = model.preprocessing
        height, width = (round(length * side / min(own.size)) for length in own.size)
        return replace(model, preprocessing=own.with_size(height, width), inputs=())

    def splits(self, side: Side) -> Splits:
        """Each split has the same samples at every size."""
        if side not in self._splits:
            data = open_calibration_data(self.model(side), self._options.calib)
            self._splits[side] = self._stack.enter_context(split_samples(data, self.prepared.recipe))
        return self._splits[side]

    @property
    def validation_splits(self) -> list[ValidationSplit]:
        return [self.validation, *filter(None, [self.training_validation, self.unlabelled_validation])]

    def is_saturated_on(self, split: ValidationSplit) -> bool:
        return self.is_classifier and is_saturated(split.scores)

    def _split_of(self, data: IndexedData | None, only_ranks: bool = False) -> ValidationSplit | None:
        if data is None:
            return None
        return ValidationSplit(self.prepared.model, cache(partial(self._resized, data)), only_ranks)

    def _resized(self, data: IndexedData, side: Side) -> IndexedData:
        """Scale the images as fine-tuning does, after they were cropped for the model's own size."""
        preprocessing = self.model(side).preprocessing
        if side is None or preprocessing is None:
            return data
        images = resize_images(torch.tensor(data.take(slice(None)).inputs[0]), preprocessing.size)
        labels = None if data.labels is None else Labels(data.labels, data.classes or [])
        return IndexedData(data.source, [images.numpy()], labels)

    def test_data(self, side: Side) -> Data:
        if side is None:
            return self.prepared.test_data
        if self.prepared.val is None:
            return self.splits(side).test
        return open_test_data(self.model(side), self._options.val, self.prepared.captured)

    def reference(self, full_size: Data, side: Side) -> Reference:
        """Return the source model's outputs for `full_size`, for one pass over the same samples at this side."""
        predict = self.prepared.model.predict
        if side is None:
            return predict
        assert isinstance(full_size, IndexedData)
        return reference_by_position(lambda rows: predict(full_size.take(rows).inputs))

    def cache_key(self) -> tuple[object, ...]:
        """Return all that a candidate depends on, but for the budgets."""
        prepared = self.prepared
        graph, device = prepared.captured.graph, prepared.device
        digest = hashlib.sha256(repr(graph.nodes).encode())
        for tensor in graph.tensors.values():
            if tensor.data is not None:
                digest.update(tensor.data.tobytes())
        for split in (prepared.splits.calibration, *(each.at(None) for each in self.validation_splits)):
            digest.update(b"".join(split.fingerprints()))
            if split.labels is not None:
                digest.update(split.labels.tobytes())
        return (
            digest.hexdigest(),
            self.training.mixture.samples.digest() if self.training else None,
            (prepared.model.preprocessing, prepared.model.labels, self.is_classifier),
            prepared.captured.task.spec.model_dump() if prepared.captured.task else None,
            prepared.model.task.decoder_file.read_bytes() if prepared.model.task.decoder_file else None,
            prepared.recipe.model_dump(exclude={"max_drop", "max_ram", "weights"}),
            prepared.recipe.max_ram is not None,  # only then do candidates have an arena
            (device.name, device.cpu().model, device.runtime(prepared.recipe.to[0])),
            prepared.metric.float_score if prepared.metric else None,
        )


def reference_by_position(outputs_for: Callable[[slice], list[np.ndarray]]) -> Reference:
    """Return a reference for one pass in order, which goes by the samples' positions rather than their values."""
    position = 0

    def reference(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        nonlocal position
        rows = slice(position, position + len(inputs[0]))
        position = rows.stop
        return outputs_for(rows)

    return reference
