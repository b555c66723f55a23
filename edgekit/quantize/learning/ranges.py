"""Learned ranges: tunes the activations' scales and the layers' biases together, by gradient descent on the distortion.

The range search sets each range alone, from a second-order estimate. That is a poor guide where the error is large, as
in an all-int8 MobileNetV3. Here the whole fake-quantized graph runs, so that what one tensor's clipping costs is seen
after all that the later ones can make up for. The scales get their gradients as in LSQ (Esser et al., 2020).

Each scale group has one multiplier, and so has each equalization scale (see `equalization.groups`). So the result
still lowers to a file. Weights of 8 bits are floats meanwhile, and absorb the new equalization scales afterwards.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from math import log

import numpy as np
import torch
from torch import Tensor, nn

from edgekit.graph import Graph, QParams
from edgekit.progress import track
from edgekit.quantize.calibration.statistics import Statistics
from edgekit.quantize.equalization.groups import FIXED_ID
from edgekit.quantize.equalization.range_search import ChosenRanges
from edgekit.quantize.executor import Executor
from edgekit.quantize.learning.samples import STEP_SAMPLES, Feeds, draw_batches, sample_count
from edgekit.quantize.learning.trainable import TrainableConstant, TrainableGraph

_LEARNING_RATE = 0.02
"""Adam's first steps change a scale by this share. It falls to zero. From MobileNetV3-Small."""
_BIAS_UNIT = 0.15
"""What a bias moves, in standard deviations of its layer's result, for each unit that a scale's logarithm moves."""
_WARMUP_STEPS = 10
_MAX_LOG_MULTIPLIER = log(8)
"""A heuristic: it keeps the scales far from the limits of the kernels' arithmetic."""


class _RangeMultipliers(nn.Module):
    """The logarithms of what multiplies each scale group's scale, and each equalization scale."""

    def __init__(self, graph: Graph, statistics: Statistics, ranges: ChosenRanges, unequalized: Collection[str]):
        super().__init__()
        self._ids = ranges.groups.equalization_ids
        scale_groups = [names for group in ranges.groups.equalization_groups for names in group]
        self._group_of = {name: index for index, names in enumerate(scale_groups) for name in names}
        id_count = max(ids.max() for ids in self._ids.values()) + 1
        self.scales = nn.Parameter(torch.zeros(len(scale_groups)))
        self.equalization = nn.Parameter(torch.zeros(id_count))

        self._scale_limits = torch.tensor([-1.0, 1.0])[:, None].repeat(1, len(scale_groups)) * _MAX_LOG_MULTIPLIER
        self._equalization_limits = torch.tensor([-1.0, 0.0])[:, None].repeat(1, id_count) * _MAX_LOG_MULTIPLIER
        # Saturation may stand for a clip, so no range grows beyond a bound, and no equalization scale beyond 1.
        for name, qparams in ranges.qparams.items():
            if np.isfinite(ranges.bounds[name][1]):
                self._scale_limits[1, self._group_of[name]] = 0
            if qparams.equalization_scale is not None:
                room = -np.log(qparams.equalization_scale.ravel()).clip(-_MAX_LOG_MULTIPLIER, 0)
                self._equalization_limits[1, self._ids[name]] = torch.tensor(room)
        # The ports' ranges stay, and so does the room for scores that the samples never reach.
        kept = {*graph.inputs, *graph.outputs.values()}
        kept |= {name for name in self._ids if statistics.activations[name].reserved_peaks.any()}
        for name in self._ids.keys() & kept:
            self._scale_limits[:, self._group_of[name]] = 0
        for name in self._ids.keys() & {*kept, *unequalized}:
            self._equalization_limits[:, self._ids[name]] = 0
        self._equalization_limits[:, FIXED_ID] = 0

    @torch.no_grad()
    def clamp(self) -> None:
        self.scales.clamp_(*self._scale_limits)
        self.equalization.clamp_(*self._equalization_limits)

    def logarithms(self, graph: Graph, origins: Mapping[str, str]) -> dict[str, Tensor]:
        """Return each tensor's sum of the two, shaped to broadcast against it."""
        return {
            name: (self.scales[self._group_of[origin]] + self.equalization[self._ids[origin]]).view(
                graph[name].along_channels(self._ids[origin]).shape
            )
            for name, origin in origins.items()
        }

    @torch.no_grad()
    def applied(self, graph: Graph, name: str, origin: str) -> QParams:
        qparams, by_channel = graph[name].qparams, self.equalization[self._ids[origin]].exp().numpy()
        qparams = replace(qparams, scale=qparams.scale * self.scales[self._group_of[origin]].exp().numpy())
        if (by_channel == 1).all():
            return qparams
        before = 1 if qparams.equalization_scale is None else qparams.equalization_scale
        return replace(qparams, equalization_scale=before * graph[name].along_channels(by_channel))


class RangeLearner:
    """`graph` has the quantization parameters of `ranges`. `teacher` is the float model."""

    def __init__(
        self,
        graph: Graph,
        teacher: Graph,
        statistics: Statistics,
        ranges: ChosenRanges,
        keep_exact: Collection[str],
        seed: int,
    ) -> None:
        self._graph, self._teacher, self._statistics, self._ranges = graph, Executor(teacher), statistics, ranges
        self._random = torch.Generator().manual_seed(seed)
        self._student = TrainableGraph(graph, dict(self._biases(keep_exact)))
        self._origins = self._origins_in(graph)
        # Rounded weights cannot absorb other equalization scales.
        rounded_inputs = [layer.inputs[0] for layer in graph.layers() if graph[layer.inputs[1]].quantization]
        unequalized = [*ranges.costly_to_equalize, *(self._origins.get(x, x) for x in rounded_inputs)]
        self._multipliers = _RangeMultipliers(teacher, statistics, ranges, unequalized)

    def learn(self, steps: int) -> None:
        parameters = [*self._student.parameters(), *self._multipliers.parameters()]
        optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.99), eps=1e-20, fused=True)
        batches = draw_batches(self._graph, self._statistics.data, steps * STEP_SAMPLES, self._random)
        drawn = 0
        for step in track(range(steps), "Learning the ranges"):
            while drawn < (step + 1) * STEP_SAMPLES:
                feeds = next(batches)
                self._add_gradients(feeds)
                drawn += sample_count(feeds)
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.nan_to_num_(0, 0, 0)
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / _WARMUP_STEPS, 1 - step / steps)
            optimizer.step()
            optimizer.zero_grad()
            self._multipliers.clamp()

    def applied_to(self, graph: Graph) -> Graph:
        """Return a copy with the learned biases and scales. It may lack conversions that the learner's graph has."""
        graph = self._student.with_constants(graph)
        for name, origin in self._origins_in(graph).items():
            graph.update(name, quantization=self._multipliers.applied(graph, name, origin))
        return graph

    @torch.enable_grad()
    def _add_gradients(self, feeds: Feeds) -> None:
        with torch.no_grad():
            expected = self._teacher(*feeds.values())
        self._student.executor.log_multipliers = self._multipliers.logarithms(self._graph, self._origins)
        inputs = [x.numpy() for x in feeds.values()]
        loss = self._statistics.distortion.loss(inputs, expected, self._student(*feeds.values()), self._random)
        if loss.requires_grad:
            loss.backward()

    def _biases(self, keep_exact: Collection[str]) -> Iterator[tuple[str, TrainableConstant]]:
        for layer in self._graph.layers():
            if not layer.synthetic and layer.output not in keep_exact:
                inputs = self._statistics.layer_inputs[layer.output]
                weight, bias = (self._graph[name] for name in layer.inputs[1:])
                rows = weight.values.reshape(len(inputs.mean), -1, inputs.terms)
                deviation = np.sqrt(np.einsum("got,gt->go", np.square(rows), inputs.variance)).ravel()
                yield bias.name, TrainableConstant(bias.values, _BIAS_UNIT * deviation)

    def _origins_in(self, graph: Graph) -> dict[str, str]:
        """Return, for each quantized activation, the float model's tensor that it is or was converted from."""
        origins = {name: name for name in self._ranges.qparams}
        for node in graph.nodes:
            if node.op == "convert" and node.inputs[0] in origins:
                origins.setdefault(node.output, origins[node.inputs[0]])
        return {name: origin for name, origin in origins.items() if graph[name].quantization}
