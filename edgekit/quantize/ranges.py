"""Grids for activations, judged by the error that they cause at the model's output.

Each family of grids tries several strengths of equalization and several margins around the observed values. A
candidate costs its rounding noise, the noise of the weights that absorb its factors, and its clipping, which is
measured on the fold of samples that did not set the range.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from edgekit.graph import Graph, Kind, Node, Quant
from edgekit.graph.quant import ACTIVATION_LEVELS
from edgekit.quantize.formats import FormatRules
from edgekit.quantize.sharing import Sharing, find_sharing
from edgekit.quantize.statistics import PROBE_LEVELS, Statistics

_TRIM_COST = 1e-5
"""Trimming raises the worst error to lower the mean, which a gain smaller than this is not worth."""
_TRIMS = np.geomspace(1, 0.18, 8)
_ZERO_POINTS = np.unique(np.rint(np.linspace(1, 15.9, 48) ** 2))
_SMALLEST_FACTOR = 2.0**-9
_HEADROOM_SHARE, _MOST_HEADROOM = 0.2, 2.0
_SLACK = 0.05
"""Channels that matter little get more room than they were seen to need, for this share of extra noise."""


@dataclass(frozen=True)
class Search:
    strengths: tuple[float, ...]
    """Of equalization."""
    reaches: tuple[tuple[bool, float], ...]
    """Whether peaks are trimmed, and the margin around what is left."""


THOROUGH = Search((0.0, 0.5, 0.75, 1.0), ((False, 1.0), (False, 1.25), (False, 1.6), (True, 1.0), (True, 1.3)))
QUICK = Search((0.0, 0.75), ((False, 1.0), (False, 1.4)))


@dataclass
class Ranges:
    grids: dict[str, Quant]
    errors: dict[str, float]
    """At the output, from rounding and clipping each tensor."""
    weight_errors: dict[str, float]
    """At the output, from rounding each layer's weights."""


@dataclass
class _Grid:
    """The channels of all the tensors on one grid, end to end."""

    tensors: list[str]
    samples: int
    factor_ids: np.ndarray
    gains: np.ndarray
    probed_steps: np.ndarray
    """[fine or coarse, channel]: the steps at which the gains were measured."""
    peaks: np.ndarray
    pulls: np.ndarray
    room: np.ndarray
    """[side, channel]: how far from zero a range may usefully reach."""
    steepness: np.ndarray
    """How a sample's clipping error grows with the depth of the cut: a deeper cut into a map meets more pixels."""

    @property
    def gain(self) -> np.ndarray:
        return self.gains[0]

    def rounding_error(self, step: np.ndarray) -> np.ndarray:
        fine, coarse = np.log(self.probed_steps)
        share = ((np.log(step + 1e-30) - fine) / (coarse - fine + 0.1)).clip(0, 1)
        return (self.gains[0] * (1 - share) + self.gains.max(0) * share) * step**2 / 12

    def clipping_error(self, reach: np.ndarray, folds: list[int]) -> np.ndarray:
        """[side, channel], on average over the samples of these folds."""
        peaks = self.peaks[folds]
        depth = 2 * (np.minimum(peaks, self.room[:, None]) - reach[:, None].astype(np.float32)).clip(min=0)
        errors = np.square(self.pulls[folds] * (depth / np.maximum(peaks, 1e-30)) ** self.steepness) / 2
        # Only the highest peaks were kept. Where the cut reaches the lowest of them, it reaches other samples too.
        unseen = max(self.samples / 2 / peaks.shape[2] - 1, 0) * depth.min(2) / np.maximum(depth.max(2), 1e-30)
        return (errors.sum(2) * (1 + unseen)).mean(0) / (self.samples / 2)

    def reach(self, folds: list[int], trim: bool) -> np.ndarray:
        """[side, channel]. Trimming gives up a map's rare peaks, where a finer step is worth more."""
        observed = np.minimum(self.peaks[folds].max((0, 2)), self.room)
        if not trim:
            return observed
        # A bounded side is never cut: values gather there, where no gradient would warn of the harm.
        cuttable = np.isinf(self.room) & (self.steepness > 1)
        options = np.stack([observed * np.where(cuttable, share, 1) for share in _TRIMS])
        errors = [
            self.rounding_error(option.sum(0) / ACTIVATION_LEVELS) + self.clipping_error(option, folds).sum(0)
            for option in options
        ]
        return np.take_along_axis(options, np.argmin(errors, 0)[None, None], 0)[0]


@dataclass
class _Design:
    scale: float
    zero_point: np.ndarray
    factor: np.ndarray

    def rounding_error(self, grid: _Grid) -> np.ndarray:
        return grid.rounding_error(self.scale * self.factor)

    def clipping_error(self, grid: _Grid, fold: int) -> np.ndarray:
        reach = np.stack([self.zero_point, ACTIVATION_LEVELS - self.zero_point]) * self.scale * self.factor
        return grid.clipping_error(reach, [fold]).sum(0)


def choose_ranges(
    graph: Graph,
    statistics: Statistics,
    rules: FormatRules,
    *,
    tensors: Collection[str],
    nodes: Collection[Node],
    gated: Collection[str] = (),
    pinned: Collection[str] = (),
    factor_costs: Mapping[str, float] = {},
    weight_levels: int | None = None,
    caution: float = 1.0,
    search: Search = THOROUGH,
) -> Ranges:
    """`factor_costs` prices, as output error, the extra operator that a tensor's factors would need.

    A `caution` under 1 discounts the harm of cutting a map's peaks.
    """
    sharing = find_sharing(graph, rules, tensors, nodes, gated, pinned)
    copies = {node.output for node in nodes if node.kind is Kind.MOVE}
    layers: dict[str, list[_WeightNoise]] = {x: [] for x in tensors}
    for node in nodes:
        if node.kind is Kind.WEIGHTED:
            limit = min(weight_levels or 127, rules.limit(graph, node))
            layers[node.inputs[0]].append(_WeightNoise(graph, statistics, node, limit))

    chosen: list[tuple[_Grid, _Design, np.ndarray]] = []
    for family in sharing.families:
        grids = _flatten(graph, statistics, sharing, family, copies, caution)
        extra = sum(factor_costs.get(x, 0.0) for grid in grids for x in grid.tensors)
        chosen += zip(grids, *_best_designs(graph, rules, grids, layers, extra, search), strict=True)

    ranges = Ranges({}, {}, {})
    spare = _HEADROOM_SHARE * np.quantile([error.sum() for *_, error in chosen] or [0], 0.75)
    for grid, design, error in chosen:
        # Some sample will lie beyond all that were seen. A grid that adds little error can afford to wait for it.
        affordable = np.sqrt(1 + spare / (design.rounding_error(grid).sum() + 1e-30))
        scale = design.scale * (min(affordable, _MOST_HEADROOM) if np.isinf(grid.room[1]).all() else 1)
        for name, part in _parts(graph, grid):
            factor, zero_point = design.factor[part], design.zero_point[part]
            ranges.grids[name] = Quant.affine(
                scale,
                graph[name].along_channels(zero_point) if np.ptp(zero_point) else zero_point[0],
                None if (factor == 1).all() else graph[name].along_channels(factor.astype(np.float32)),
            )
            ranges.errors[name] = float(error[part].sum())
            ranges.weight_errors |= {layer.name: layer.error(factor) for layer in layers[name]}
    return ranges


def _parts(graph: Graph, grid: _Grid) -> list[tuple[str, slice]]:
    ends = np.cumsum([graph[x].channels for x in grid.tensors])
    return [(x, slice(end - graph[x].channels, end)) for x, end in zip(grid.tensors, ends, strict=True)]


def _flatten(
    graph: Graph,
    statistics: Statistics,
    sharing: Sharing,
    family: list[list[str]],
    copies: Collection[str],
    caution: float,
) -> list[_Grid]:
    numbers = np.unique(np.concatenate([[0], *(sharing.factor_ids[x] for mates in family for x in mates)]))

    def channels_of(name: str) -> list[np.ndarray]:
        seen, ones = statistics.channels[name], np.ones(graph[name].channels, np.float32)
        reach = seen.peaks.max((0, 2))
        is_map = graph[name].size > graph[name].channels
        rounded = name not in copies  # a copy of codes adds no error
        return [
            np.searchsorted(numbers, sharing.factor_ids[name]),
            np.stack([statistics.gain(name), statistics.gain(name, coarse=True)]) * rounded,
            np.stack([reach.sum(0), reach.max(1).sum() * ones]) / np.mean(PROBE_LEVELS) + 1e-30,
            seen.peaks,
            seen.pulls * rounded * (caution if is_map else 1),
            np.abs(sharing.bounds[name], dtype=np.float32)[:, None] * ones,
            ones * (1.5 if is_map else 1.0),
        ]

    def grid_of(mates: list[str]) -> _Grid:
        columns = (np.concatenate(parts, -1) for parts in zip(*map(channels_of, mates), strict=True))
        return _Grid(mates, statistics.samples, *columns)

    return [*map(grid_of, family)]


def _best_designs(
    graph: Graph,
    rules: FormatRules,
    grids: list[_Grid],
    layers: "Mapping[str, list[_WeightNoise]]",
    factor_cost: float,
    search: Search,
) -> tuple[list[_Design], list[np.ndarray]]:
    reaches = {
        trim: [[grid.reach(folds, trim) for grid in grids] for folds in ([0], [1], [0, 1])]
        for trim in dict(search.reaches)
    }
    candidates = []
    for strength in search.strengths if any(grid.factor_ids.any() for grid in grids) else (0.0,):
        fixed_cost = factor_cost if strength else 0.0
        for grid, design in zip(grids, _design(rules, grids, reaches[False][2], strength, 1.0), strict=True):
            for name, part in _parts(graph, grid):
                fixed_cost += sum(layer.error(design.factor[part]) for layer in layers[name])
        for trim, margin in search.reaches:
            errors = [np.zeros(len(grid.gain)) for grid in grids]
            for fold in range(2):
                designs = _design(rules, grids, reaches[trim][fold], strength, margin)
                for error, grid, design in zip(errors, grids, designs, strict=True):
                    error += (design.rounding_error(grid) + design.clipping_error(grid, 1 - fold)) / 2
            candidates.append(
                (fixed_cost + _TRIM_COST * trim + sum(map(np.sum, errors)), trim, strength, margin, errors)
            )
    # A tie, as where the output ignores a tensor, goes to the first: the plain range.
    _, trim, strength, margin, errors = min(candidates, key=lambda candidate: candidate[0])
    return _design(rules, grids, reaches[trim][2], strength, margin), errors


def _design(
    rules: FormatRules, grids: list[_Grid], seen: list[np.ndarray], strength: float, margin: float
) -> list[_Design]:
    """Grids that cover `seen`, which has each channel's reach below and above zero."""
    factors = np.full(max(grid.factor_ids.max() for grid in grids) + 1, _SMALLEST_FACTOR)
    needs, zero_points = [], []
    for grid, observed in zip(grids, seen, strict=True):
        widened = np.minimum(np.maximum(observed * margin, (margin - 1) * observed.mean(0)), grid.room)
        reach = np.zeros((2, len(factors)))
        for side in range(2):
            np.maximum.at(reach[side], grid.factor_ids, widened[side])
        reach = (
            reach[:, grid.factor_ids] if reach.any() else np.minimum(grid.room, 1.0).max(1, keepdims=True) + 0 * widened
        )
        gain = np.bincount(grid.factor_ids, grid.gain)[grid.factor_ids]
        own_zero_points = rules.channel_grids and strength > 0 and grid.factor_ids.all()
        zero_point, need = _own_zero_points(reach) if own_zero_points else _common_zero_point(reach, gain, strength)
        wanted = (need / need.max()) ** strength
        roomy = np.sqrt(_SLACK * np.mean(gain * wanted**2) / np.maximum(gain, 1e-30)) if gain.any() else 1.0
        np.maximum.at(factors, grid.factor_ids, np.maximum(wanted, roomy).clip(max=1))
        needs.append(need)
        zero_points.append(zero_point)
    factors[0] = 1.0
    return [
        _Design(float((need / factors[grid.factor_ids]).max()), zero_point, factors[grid.factor_ids])
        for grid, need, zero_point in zip(grids, needs, zero_points, strict=True)
    ]


def _steps_needed(reach: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
    below, above = np.maximum(zero_point, 0.5), np.maximum(ACTIVATION_LEVELS - zero_point, 0.5)
    return np.maximum(reach[0] / below, reach[1] / above).clip(min=1e-12)


def _own_zero_points(reach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # A trace of the whole tensor's reach gives a channel that was always zero somewhere to go.
    below, above = reach + 1e-6 * reach.max(1, keepdims=True) + 1e-30
    zero_point = np.rint(ACTIVATION_LEVELS * below / (below + above))
    return zero_point, _steps_needed(reach, zero_point)


def _common_zero_point(reach: np.ndarray, gain: np.ndarray, strength: float) -> tuple[np.ndarray, np.ndarray]:
    plain, _ = _own_zero_points(reach.max(1, keepdims=True))
    options = np.concatenate([plain, _ZERO_POINTS if strength and reach[0].any() else []])[:, None]
    needs = _steps_needed(reach, options)
    steps = needs**strength * needs.max(1, keepdims=True) ** (1 - strength)
    best = np.argmin(steps**2 @ gain)
    return np.full(len(gain), options[best, 0]), needs[best]


class _WeightNoise:
    """The output error of rounding a layer's weights, once they have absorbed their input's factors."""

    def __init__(self, graph: Graph, statistics: Statistics, node: Node, limit: int) -> None:
        self.name = node.output
        weight, groups = graph[node.inputs[1]].values, node.attrs.get("groups", 1)
        by_group = (groups, len(weight) // groups, weight.shape[1], -1)
        self._steps = np.abs(weight).reshape(by_group).max(-1) / limit
        self._variance = statistics.patches[node.output].variance.reshape(groups, weight.shape[1], -1).sum(-1)
        gain = statistics.gain(node.output)
        self._gain = (gain if len(gain) == len(weight) else np.full(len(weight), gain.sum() / len(weight))).reshape(
            groups, -1
        )

    def error(self, factor: np.ndarray) -> float:
        factor = factor.reshape(self._variance.shape) if np.ptp(factor) else np.ones(self._variance.shape)
        steps = (self._steps * factor[:, None].astype(np.float32)).max(-1)
        return float(((self._gain * steps**2).sum(1) * (self._variance / factor**2).sum(1)).sum() / 12)
