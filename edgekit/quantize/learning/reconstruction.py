"""Learned rounding: in the graph's order, each layer is fitted to the float model's output, and only then rounded.

The layer reads x̂, which has passed through the rounded layers before it, where the float model's reads x and gives
y = W x. With C the covariance of x̂, and R the same with a ridge:

    W'    = W + (Cov(y, x̂) − W C) R⁻¹        ridge regression towards W, which takes out what it can of x̂'s error
    Ŵ     = W' rounded by `gptq`, with R
    Ŵ    ×= Var(y) / Cov(y, Ŵ x̂)             for each row. Least squares shrinks, and that would compound over layers.
    bias += mean(y − Ŵ x̂)

The objective is AdaRound's asymmetric reconstruction (Nagel et al., 2020). AdaRound, and BRECQ (Li et al., 2021) for a
whole block, minimize it by gradient descent on a relaxed rounding. On a CPU's budget that was measured to gain less
than this closed form, in which a block's later layers make up for its earlier ones. Activations are not rounded here,
which is QDrop (Wei et al., 2022) with all dropped: in 8 bits, their noise is small beside the weights'.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np
import torch

from edgekit.graph import NO_CLIP, Graph, Node
from edgekit.graph.passes import graph_pass
from edgekit.progress import track
from edgekit.quantize.calibration.layer_inputs import LayerInputStatistics, sample_patches
from edgekit.quantize.calibration.statistics import Statistics
from edgekit.quantize.executor import Executor
from edgekit.quantize.formats import FormatRules
from edgekit.quantize.learning.samples import Feeds, can_augment, draw_batches, sample_count
from edgekit.quantize.weights.layers import layers_with_shared_weights, quantize_layer, quantize_weights

_MAX_CACHED_BYTES = 2**30
"""A limit on memory, for the tensors that all samples have at one place in the graph. Beyond it, fewer are used."""
_PATCHES_PER_TERM, _MIN_PATCHES = 64, 10_000
"""Heuristics: the regression needs more than a covariance for rounding does."""
_EXTRA_RIDGE = 0.2
"""Patches of one photo, and of its copies, are much alike. On MobileNetV2, this was a little better than 0.04."""
_LEAST_RIDGE = 1e-6
"""Of the layer's mean variance. A group whose inputs are all dead has no variance for a ridge of its own."""
_LEAST_GAIN, _MOST_GAIN = 0.8, 1.3
"""Heuristics: a larger correction would fit noise."""


class _Moments(LayerInputStatistics):
    """Those of x̂, and what the regression needs of y."""

    def __init__(self, rows: np.ndarray) -> None:
        groups, outputs, terms = rows.shape
        super().__init__(groups, terms)
        self._rows = torch.tensor(rows)
        self._target_sum, self._target_squares = torch.zeros(2, groups, outputs)
        self._cross_sum = torch.zeros(rows.shape)

    @property
    def wanted_patches(self) -> int:
        return max(_MIN_PATCHES, _PATCHES_PER_TERM * self.terms)

    @property
    def ridge_share(self) -> float:
        return super().ridge_share + _EXTRA_RIDGE

    def add_pair(self, patches: torch.Tensor, exact_patches: torch.Tensor) -> None:
        self.add(patches)
        targets = self._rows @ (exact_patches - self._origin[:, :, None])
        self._target_sum += targets.sum(2)
        self._target_squares += targets.square().sum(2)
        self._cross_sum.baddbmm_(targets, (patches - self._origin[:, :, None]).mT)

    @property
    def target_mean(self) -> np.ndarray:
        return ((self._rows @ self._origin[:, :, None])[..., 0] + self._target_sum / self.patch_count).numpy()

    @property
    def target_variance(self) -> np.ndarray:
        return (self._target_squares / self.patch_count - (self._target_sum / self.patch_count) ** 2).numpy()

    @property
    def cross_covariance(self) -> np.ndarray:
        """Cov(y, x̂), as [group, output, term]."""
        return ((self._cross_sum - self._target_sum[..., None] * self._mean_offset[:, None]) / self.patch_count).numpy()


class _Frontier(NamedTuple):
    """One batch's tensors at one place in the graph: all that the rest of it reads."""

    samples: int
    rounded: Feeds
    exact: Feeds


@graph_pass
def reconstruct_layers(
    graph: Graph,
    statistics: Statistics,
    rules: FormatRules,
    storages: Mapping[str, str],
    keep_exact: Collection[str],
    samples: int,
    seed: int,
) -> Graph:
    """Round the layers in `storages`. The layers that follow them are fitted too, and their weights stay floats."""
    after_rounding = graph.downstream(storages)
    layers = [layer for layer in _fittable_layers(graph, keep_exact) if layer.output in after_rounding]
    sources = {layer.output: _source(graph, layer) for layer in layers}
    unfittable = {name: storage for name, storage in storages.items() if name not in sources}
    result = quantize_weights(graph, statistics, rules, unfittable)
    if not layers:
        return result

    live_tensors = _live_tensors(graph, sources)
    bytes_per_sample = 2 * 4 * max(sum(graph[x].size for x in names) for names in live_tensors.values())
    samples = min(samples, ceil(_MAX_CACHED_BYTES / bytes_per_sample))
    samples = samples if can_augment(graph) else min(samples, len(statistics.data))
    random = torch.Generator().manual_seed(seed)
    batches = draw_batches(graph, statistics.data, samples, random)
    frontiers: Iterable[_Frontier] = (_Frontier(sample_count(feeds), feeds, feeds) for feeds in batches)

    teacher = Executor(_without_activation_rounding(graph))
    for layer in track(layers, "Learning the rounding"):
        live = live_tensors[layer.output]
        student = None if after_rounding.isdisjoint(live) else Executor(_without_activation_rounding(result))
        advanced = [_advanced(frontier, live, student, teacher) for frontier in frontiers]
        moments = _moments(graph, layer, sources[layer.output], advanced, random)
        storage = storages.get(layer.output)
        if moments.variance.any() and np.isfinite(moments.cross_covariance).all():
            result.nodes[result.nodes.index(layer)] = _fitted(result, layer, moments, rules, storage)
        elif storage:
            result = quantize_weights(result, statistics, rules, {layer.output: storage})
        frontiers = _drained(advanced)
    return result.pruned()


def _fittable_layers(graph: Graph, keep_exact: Collection[str]) -> Iterator[Node]:
    shared = layers_with_shared_weights(graph)
    for layer in graph.layers():
        is_fixed = layer.synthetic or layer in shared or layer.output in keep_exact
        has_covariance = _Moments.keeps_covariance(layer.attrs.get("groups", 1), graph[layer.inputs[1]].values[0].size)
        if has_covariance and not (is_fixed or graph.is_depthwise(layer)):
            yield layer


def _without_activation_rounding(graph: Graph) -> Graph:
    graph = graph.copy()
    for tensor in graph.activation_tensors():
        graph.update(tensor.name, quantization=None)
    return graph


def _source(graph: Graph, layer: Node) -> str:
    """Return the tensor whose patches the layer is fitted on: its input, or the feature map that this is the mean of.

    The layer commutes with the mean. So each pixel is a sample of it, where a whole photo would give only one.
    """
    producers, x = graph.producers(), graph[layer.inputs[0]]
    node = producers.get(x.name)
    while node and node.op in ("reshape", "convert") and node.clip == NO_CLIP:
        node = producers.get(node.inputs[0])
    if node is None or node.op != "mean" or node.attrs["axes"] != (2, 3):
        return x.name
    feature_map = graph[node.inputs[0]]
    reads_one_pixel = x.size == feature_map.channels == graph[layer.inputs[1]].values[0].size
    return feature_map.name if reads_one_pixel and len(feature_map.shape) == 4 else x.name


def _live_tensors(graph: Graph, sources: Mapping[str, str]) -> dict[str, list[str]]:
    """Return, for each layer in `sources`, the tensors from before it that are needed by it or after it."""
    live, by_layer = set(graph.inputs if graph.open_sizes else ()), {}  # open sizes are read from the inputs
    for node in reversed(graph.needed(list(sources))):
        live.discard(node.output)
        live.update(x for x in node.inputs if graph[x].data is None)
        if node.output in sources:
            live.add(sources[node.output])
            by_layer[node.output] = sorted(live)
    return by_layer


@torch.no_grad()
def _advanced(frontier: _Frontier, live: list[str], student: Executor | None, teacher: Executor) -> _Frontier:
    """There is no `student` as long as no rounded layer comes before."""
    exact = dict(zip(live, teacher.run(frontier.exact, live), strict=True))
    rounded = dict(zip(live, student.run(frontier.rounded, live), strict=True)) if student else exact
    return _Frontier(frontier.samples, rounded, exact)


def _drained(frontiers: list[_Frontier]) -> Iterator[_Frontier]:
    """Free each as its successor is made, so that the memory does not double."""
    while frontiers:
        yield frontiers.pop()


def _moments(graph: Graph, layer: Node, source: str, frontiers: list[_Frontier], random: torch.Generator) -> _Moments:
    weight = graph[layer.inputs[1]].values
    moments = _Moments(weight.reshape(layer.attrs.get("groups", 1), -1, weight[0].size))
    per_sample = ceil(moments.wanted_patches / sum(frontier.samples for frontier in frontiers))
    reads_pixels_as_rows = layer.op == "linear" and source != layer.inputs[0]
    for frontier in frontiers:
        state, patches = random.get_state(), []
        for x in (frontier.rounded[source], frontier.exact[source]):
            random.set_state(state)  # for the same positions in both
            x = x.movedim(1, -1) if reads_pixels_as_rows else x
            patches.append(sample_patches(graph, layer, x, frontier.samples, per_sample, random).contiguous())
        moments.add_pair(*patches)
    return moments


def _fitted(graph: Graph, layer: Node, moments: _Moments, rules: FormatRules, storage: str | None) -> Node:
    """Add the layer's new weight and bias to `graph`, and return the layer that reads them."""
    weight, bias = (graph[name].values for name in layer.inputs[1:])
    cross_covariance = moments.cross_covariance
    rows = weight.reshape(cross_covariance.shape)
    unexplained = torch.tensor(cross_covariance - rows @ moments.covariance)
    regularized = torch.tensor(moments.regularized_covariance())
    regularized.diagonal(dim1=1, dim2=2).clamp_(min=_LEAST_RIDGE * float(moments.variance.mean()))
    correction = torch.linalg.solve(regularized, unexplained.mT).mT.numpy()
    weight, qparams = (rows + correction * (rows != 0)).reshape(weight.shape), None
    if storage:
        weight, qparams = quantize_layer(graph, layer, weight, moments, rules, storage)

    explained = (weight.reshape(rows.shape) * cross_covariance).sum(-1)
    gain = np.divide(moments.target_variance, explained, out=np.ones_like(explained), where=explained > 0)
    gain = gain.clip(_LEAST_GAIN, _MOST_GAIN).reshape(-1, *[1] * (weight.ndim - 1))
    weight = weight * gain
    if qparams:
        qparams = replace(qparams, scale=qparams.scale * gain)
        weight = qparams.round_trip(weight)
    bias = bias + moments.target_mean.ravel() - moments.mean_output_error(weight.reshape(rows.shape))
    graph.module = layer.module
    return replace(layer, inputs=(layer.inputs[0], graph.constant(weight, qparams), graph.constant(bias)))
