"""What `optimize` works from: the source model, and its data by purpose and by image size."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from edgekit.data import Data, IndexedData
from edgekit.data.labels import LabelUse
from edgekit.errors import InputError
from edgekit.options.export import OptimizeOptions
from edgekit.pipeline.compare import Reference, infer_outputs
from edgekit.pipeline.datasets import open_calibration_data
from edgekit.pipeline.prepare import Prepared, open_test_data
from edgekit.pipeline.source_model import SourceModel
from edgekit.pipeline.splits import Splits, split_samples
from edgekit.training.mixture import Mixture, without_copies
from edgekit.training.samples import open_indexed

Side = int | None
"""The images' shorter side. None is the model's own."""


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
        self.can_fine_tune = options.fine_tunes
        self._options, self._stack = options, stack
        self._splits: dict[Side, Splits] = {None: prepared.splits}
        # What is wrong with the training data must show before the first candidate.
        self.training = self._open_training_data() if self.can_fine_tune else None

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

    @cached_property
    def validation_scores(self) -> np.ndarray:
        """The source model's first output on the validation split."""
        batches = self.prepared.splits.validation.batches(8)
        return np.concatenate([self.prepared.model.predict(batch.inputs)[0] for batch in batches])

    def cache_key(self) -> tuple[object, ...]:
        """Return all that a candidate depends on, but for the budgets."""
        prepared = self.prepared
        graph, device = prepared.captured.graph, prepared.device
        digest = hashlib.sha256(repr(graph.nodes).encode())
        for tensor in graph.tensors.values():
            if tensor.data is not None:
                digest.update(tensor.data.tobytes())
        for split in (prepared.splits.calibration, prepared.splits.validation):
            digest.update(b"".join(split.fingerprints()))
            if split.labels is not None:
                digest.update(split.labels.tobytes())
        return (
            digest.hexdigest(),
            self.training.samples.digest() if self.training else None,
            (prepared.model.preprocessing, prepared.model.labels, self.is_classifier),
            prepared.captured.task.spec.model_dump() if prepared.captured.task else None,
            prepared.model.task.decoder_file.read_bytes() if prepared.model.task.decoder_file else None,
            prepared.recipe.model_dump(exclude={"max_drop", "max_ram", "weights"}),
            prepared.recipe.max_ram is not None,  # only then do candidates have an arena
            (device.name, device.cpu().model, device.runtime(prepared.recipe.to[0])),
            prepared.metric.float_score if prepared.metric else None,
        )

    def _open_training_data(self) -> Mixture:
        """The calibration samples are trained on too. People give one folder for both, so held-out ones are removed."""
        prepared, model = self.prepared, self.prepared.model
        held_out = [prepared.splits.test, prepared.splits.validation]
        if isinstance(prepared.val, IndexedData):
            held_out.append(prepared.val)
        classes = model.labels or prepared.captured.classes
        uses: list[tuple[Any, LabelUse]] = [
            (self._options.train, "strict" if self.is_classifier else "ignored"),
            (self._options.unlabelled, "ignored"),
        ]
        parts = []
        for source, labels in uses:
            if source is not None:
                data = open_indexed(
                    source, self._stack, model.preprocessing, classes, inputs=model.input_names, labels=labels
                )
                data.check_shapes(prepared.source.data.sample_shapes)
                parts.append(data)
        first, *others = without_copies([*parts, prepared.splits.calibration], held_out)
        if len(first) < 2:
            raise InputError(f"{first.source} has nothing to train on but the validation and test samples")
        return Mixture.of(first, others)


def reference_by_position(outputs_for: Callable[[slice], list[np.ndarray]]) -> Reference:
    """Return a reference for one pass in order, which goes by the samples' positions rather than their values."""
    position = 0

    def reference(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        nonlocal position
        rows = slice(position, position + len(inputs[0]))
        position = rows.stop
        return outputs_for(rows)

    return reference
