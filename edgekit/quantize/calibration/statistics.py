"""The calibration pass: runs the float graph forwards and backwards, once for each sample, and collects `Statistics`.

The backward pass starts from a random direction at the outputs. It is drawn so that, for a tensor with the gradient g,
a small error δ in that tensor causes a distortion of E[½ (g·δ)²] (see `distortion`). So one pass gives the sensitivity
of every channel of every tensor, and later stages compare their options without running the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np
import torch

from edgekit.data import Batch, IndexedData
from edgekit.errors import InputError
from edgekit.graph import Graph, Kind
from edgekit.progress import track
from edgekit.quantize.calibration.activations import ActivationStatistics
from edgekit.quantize.calibration.distortion import Distortion
from edgekit.quantize.calibration.layer_inputs import LayerInputStatistics, sample_patches
from edgekit.quantize.calibration.layer_means import WeightedLayerMean
from edgekit.quantize.calibration.score_ranges import reserve_score_ranges
from edgekit.quantize.executor import Executor, batch_size
from edgekit.tasks.outputs import example_count, join_batches
from edgekit.tasks.task import Task

_MAX_BIAS_SAMPLES, _MAX_BIAS_ELEMENTS = 32, 32_000_000
"""Limits on memory. Bias correction holds all its samples at once, and its largest tensor stays within 128 MB."""


@dataclass
class Statistics:
    data: IndexedData
    """The calibration split."""
    distortion: Distortion
    activations: dict[str, ActivationStatistics]
    """For each float activation, by name."""
    layer_inputs: dict[str, LayerInputStatistics]
    """For each layer, by name."""
    bias_batches: list[tuple[np.ndarray, ...]]
    """The first batches of the model's inputs, on which biases are corrected."""
    layer_means: dict[str, WeightedLayerMean]
    """For each layer, on `bias_batches`."""
    held_out: IndexedData | None = None
    """Samples that the statistics are not from."""
    weight_errors: dict[str, float] = field(default_factory=dict)
    """What `weights.sensitivity` has measured so far."""

    @property
    def samples(self) -> int:
        return len(self.data)

    def rounding_sensitivity(self, tensor: str, per_tensor_scale: bool = False) -> np.ndarray:
        """Return each channel's rounding sensitivity, as `activations` defines it.

        It was measured at a scale that fits the channel, or with `per_tensor_scale` at one that fits the tensor.
        """
        return self.activations[tensor].squared_probe_effects[int(per_tensor_scale)] / (2 * self.samples)

    def observed_range(self, tensor: str) -> tuple[float, float]:
        """Return the tensor's least and greatest value, widened to include zero."""
        below, above = self.activations[tensor].observed_ranges.max(1)
        return -float(below), float(above)

    def needed_range(self, tensor: str) -> tuple[float, float]:
        """Return the observed range, with the room that is reserved for scores."""
        low, high = self.observed_range(tensor)
        return low, max(high, float(self.activations[tensor].reserved_peaks.max()))

    def max_magnitude(self, tensor: str) -> float:
        return max(map(abs, self.observed_range(tensor)))


def collect_statistics(
    graph: Graph, data: IndexedData, seed: int = 0, has_class_names: bool = False, task: Task | None = None
) -> Statistics:
    statistics = _StatisticsCollector(graph, data, seed, has_class_names, task).collect()
    if task and task.gives_scores:
        reserve_score_ranges(graph, statistics.activations)
    return statistics


def require_finite(outputs: Sequence[np.ndarray], batch: Batch) -> None:
    if not all(np.isfinite(values).all() for values in outputs):
        raise InputError(f"the float model gives NaN or infinity for one of {', '.join(batch.names)}")


class _BatchPlace(NamedTuple):
    start: int
    """The number of samples before it."""
    samples: int
    fold: int


class _StatisticsCollector:
    """All random draws come from one generator, so their order is part of the result. That is why the layer means are
    collected even for `--fast`, which does not use them."""

    def __init__(self, graph: Graph, data: IndexedData, seed: int, has_class_names: bool, task: Task | None) -> None:
        self._graph, self._data = graph, data
        self._executor = Executor(graph)
        self._consumers = graph.consumers()
        self._random = torch.Generator().manual_seed(seed)
        # At most half of the samples, so that each fold gets a batch.
        fixed_batch_size = graph[graph.inputs[0]].shape[0]
        self._batch_size = min(batch_size(graph), max(len(data) // 2, fixed_batch_size, 1))
        self._bias_samples = _bias_sample_count(graph, self._batch_size)
        self._awaiting_gradient: dict[str, torch.Tensor] = {}
        self._statistics = self._empty_statistics(has_class_names, task)

    def collect(self) -> Statistics:
        data, start = self._data, 0
        for number, batch in enumerate(
            track(data.batches(self._batch_size), "Calibrating", data.batch_count(self._batch_size))
        ):
            self._run_batch(batch, _BatchPlace(start, len(batch), fold=number % 2))
            start += len(batch)
        return self._statistics

    def _empty_statistics(self, has_class_names: bool, task: Task | None) -> Statistics:
        graph, data = self._graph, self._data
        output_size = sum(graph[x].size for x in graph.outputs.values())
        example_batches = data[: example_count(output_size)].batches(self._batch_size)
        example_outputs = join_batches([self._executor.predict(batch.inputs) for batch in example_batches])
        return Statistics(
            data=data,
            distortion=Distortion(graph, example_outputs, has_class_names, task),
            activations={tensor.name: ActivationStatistics(tensor.channels) for tensor in graph.activation_tensors()},
            layer_inputs={
                layer.output: LayerInputStatistics(layer.attrs.get("groups", 1), graph[layer.inputs[1]].values[0].size)
                for layer in graph.layers()
            },
            bias_batches=[],
            layer_means={layer.output: WeightedLayerMean(layer) for layer in graph.layers()},
        )

    def _run_batch(self, batch: Batch, place: _BatchPlace) -> None:
        if place.start < self._bias_samples:
            self._statistics.bias_batches.append(batch.inputs)
        feeds = {x: torch.tensor(values) for x, values in zip(self._graph.inputs, batch.inputs, strict=True)}
        with torch.enable_grad():
            outputs = self._executor.run(feeds, list(self._graph.outputs.values()), partial(self._on_value, place))
            require_finite([y.detach().numpy() for y in outputs], batch)
            directions = self._statistics.distortion.random_directions(batch.inputs, outputs, self._random)
            differentiable = [index for index, y in enumerate(outputs) if y.requires_grad]
            torch.autograd.backward([outputs[i] for i in differentiable], [directions[i] for i in differentiable])
        for name, value in list(self._awaiting_gradient.items()):  # nothing differentiable reads these
            self._on_gradient(place, name, torch.zeros_like(value))

    def _on_value(self, place: _BatchPlace, name: str, value: torch.Tensor) -> None:
        if name in self._statistics.activations:
            self._awaiting_gradient[name] = value.detach()
            if not value.requires_grad:
                value.requires_grad_()
            value.register_hook(partial(self._on_gradient, place, name))
        for layer in self._consumers[name]:
            if layer.kind is Kind.WEIGHTED:
                inputs = self._statistics.layer_inputs[layer.output]
                per_sample = ceil(inputs.wanted_patches / len(self._data))
                patches = sample_patches(self._graph, layer, value.detach(), place.samples, per_sample, self._random)
                inputs.add(patches.contiguous())

    def _on_gradient(self, place: _BatchPlace, name: str, gradient: torch.Tensor) -> None:
        value, tensor = self._awaiting_gradient.pop(name), self._graph[name]
        if place.start < self._bias_samples and name in self._statistics.layer_means:
            self._statistics.layer_means[name].add(value, gradient, place.samples, self._random)
        # Where the first axis is not the batch, the samples cannot be told apart, and the batch counts as one.
        rows = len(gradient) if len(tensor.shape) > 1 and tensor.shape[0] == -1 else 1

        def by_sample_position_channel(x: torch.Tensor) -> torch.Tensor:
            x = x.movedim(tensor.channel_axis, -1).reshape(rows, -1, tensor.channels)
            # Beside a singularity, or in a branch that `select` does not take, there can be infinity or NaN.
            return x if x.sum().isfinite() else x.nan_to_num(0, 0, 0)

        self._statistics.activations[name].add(
            by_sample_position_channel(value), by_sample_position_channel(gradient), place.fold, self._random
        )


def _bias_sample_count(graph: Graph, samples_per_batch: int) -> int:
    """Return how many samples correct biases: a whole number of batches."""
    largest_tensor = max(1, *(tensor.size for tensor in graph.tensors.values() if tensor.data is None))
    samples = min(_MAX_BIAS_ELEMENTS // largest_tensor, _MAX_BIAS_SAMPLES)
    return max(samples // samples_per_batch, 1) * samples_per_batch
