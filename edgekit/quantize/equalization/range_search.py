"""Chooses the activations' quantization parameters by a grid search, for one equalization group at a time.

Over the equalization strength, whether outliers are clipped, and the margin around the range, it minimizes

    rounding error + clipping error + the weight error of the layers that read the group + the cost of rescaling

all in units of distortion at the model's output (see `error_model`). A range never clips the samples that set it, so
the activations' errors are found by two-fold cross-validation. The winning options are then applied to all samples.

Last, a scale group without an upper bound gets headroom for values that calibration did not see: its scale grows by up
to 2 times, the more the smaller its rounding error is. The errors in `ChosenRanges` are those before this.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from edgekit.graph import Graph, Kind, Node, QParams, Tensor
from edgekit.graph.ops import Interval
from edgekit.graph.qparams import INT8_MAX, INT8_OFFSET
from edgekit.quantize.calibration.activations import UNIFORM_NOISE_DIVISOR
from edgekit.quantize.calibration.statistics import Statistics
from edgekit.quantize.equalization.error_model import ScaleGroup, WeightErrorModel, model_scale_group
from edgekit.quantize.equalization.groups import FIXED_ID, TensorGroups, find_groups
from edgekit.quantize.equalization.scales import GroupQParams, compute_qparams
from edgekit.quantize.equalization.value_bounds import value_bounds
from edgekit.quantize.formats import FormatRules

_MIN_CLIPPING_BENEFIT = 1e-5
"""Clipping outliers raises the worst error to lower the mean, so it must save this much distortion. A heuristic: it is
about a thousandth of the repair's `DISTORTION_TOLERANCE`."""
_HEADROOM_ERROR_SHARE, _HEADROOM_QUANTILE, _MAX_HEADROOM = 0.2, 0.75, 2.0
"""A scale may grow until it adds this share of the error of the group at this quantile, and by this much at most.
Heuristics: groups with a small error get up to one spare bit, and the total error hardly grows."""
_LOW_MAGNITUDE = 0.1
"""A heuristic. A sigmoid counts as saturated below −8, where it gives 3.4e-4. But an output that stays under 0.1 has a
scale below 0.1 / 255 = 3.9e-4, and can resolve such values. Its input is then not bounded by the saturation range."""
_BOTH_FOLDS = [0, 1]


@dataclass(frozen=True)
class RangeOption:
    clip_outliers: bool
    margin: float
    """Multiplies the range."""


@dataclass(frozen=True)
class RangeSearchGrid:
    """Every strength is tried with every range option. A tie goes to the first, which is plain min-max."""

    strengths: tuple[float, ...]
    ranges: tuple[RangeOption, ...]

    def without_equalization(self) -> "RangeSearchGrid":
        return replace(self, strengths=(0.0,))

    def without_clipping(self) -> "RangeSearchGrid":
        return replace(self, ranges=(RangeOption(False, max(option.margin for option in self.ranges)),))


# Heuristics: a few points that span the useful values. SmoothQuant's usual strengths are 0.5 and 0.75.
FULL_SEARCH = RangeSearchGrid(
    strengths=(0.0, 0.5, 0.75, 1.0),
    ranges=(
        RangeOption(False, 1.0),
        RangeOption(False, 1.25),
        RangeOption(False, 1.6),
        RangeOption(True, 1.0),
        RangeOption(True, 1.3),
    ),
)
FAST_SEARCH = RangeSearchGrid(strengths=(0.0, 0.75), ranges=(RangeOption(False, 1.0), RangeOption(False, 1.4)))


@dataclass
class ChosenRanges:
    """The quantization parameters of each activation, and the distortion that they are estimated to cause."""

    groups: TensorGroups
    bounds: Mapping[str, Interval]
    costly_to_equalize: list[str] = field(default_factory=list)
    """The tensors that are not equalized, and would need an operator of their own for it."""
    qparams: dict[str, QParams] = field(default_factory=dict)
    tensor_errors: dict[str, float] = field(default_factory=dict)
    """From rounding and clipping each activation. It is zero for one that only copies quantized values."""
    weight_errors: dict[str, float] = field(default_factory=dict)
    """From rounding each layer's weights."""
    requantization_errors: dict[str, float] = field(default_factory=dict)
    """For each activation that only copies: the error of rounding it anew, if its node were to run in float."""

    @property
    def total_error(self) -> float:
        return sum(self.tensor_errors.values()) + sum(self.weight_errors.values())


@dataclass
class _GroupChoice:
    group: ScaleGroup
    qparams: GroupQParams
    channel_errors: np.ndarray


def choose_ranges(
    graph: Graph,
    statistics: Statistics,
    rules: FormatRules,
    *,
    quantized_tensors: Collection[str],
    int16_tensors: Collection[str],
    int8_nodes: Collection[Node],
    equalized_through: Collection[str],
    unequalized: Collection[str],
    rescaling_costs: Mapping[str, float],
    low_bit_qmax: Mapping[str, int],
    clipping_penalty: float,
    search: RangeSearchGrid,
) -> ChosenRanges:
    """Choose the quantization parameters of `quantized_tensors`.

    Those in `int16_tensors` get 8-bit parameters too, but chosen for the 16 bits that they will have.
    `rescaling_costs` has the tensors whose equalization would need an operator of its own, with that operator's time in
    units of distortion. `low_bit_qmax` has the largest quantized weight of each layer with fewer than 8 bits.
    """
    low_magnitude = {x for x in statistics.activations if statistics.max_magnitude(x) < _LOW_MAGNITUDE}
    bounds = value_bounds(graph, low_magnitude)
    found = find_groups(graph, rules, quantized_tensors, int8_nodes, equalized_through, unequalized, bounds)
    copies = {node.output for node in int8_nodes if node.kind is Kind.MOVE}
    layers_reading: dict[str, list[WeightErrorModel]] = defaultdict(list)
    for node in int8_nodes:
        if node.kind is Kind.WEIGHTED:
            qmax = low_bit_qmax.get(node.output) or rules.weight_qmax(graph, node)
            accumulator = rules.narrow_accumulator(graph, node)
            layers_reading[node.inputs[0]].append(WeightErrorModel(graph, statistics, node, qmax, accumulator))

    choices: list[_GroupChoice] = []
    for equalization_group in found.equalization_groups:
        tensors = [name for names in equalization_group for name in names]
        ids = _renumbered({name: found.equalization_ids[name] for name in tensors})
        scale_groups = [
            model_scale_group(
                graph, statistics, {x: ids[x] for x in names}, bounds, copies, int16_tensors, clipping_penalty
            )
            for names in equalization_group
        ]
        rescaling_cost = sum(rescaling_costs.get(name, 0.0) for name in tensors)
        choices += _search_equalization_group(rules, scale_groups, layers_reading, rescaling_cost, search)

    chosen = ChosenRanges(found, bounds)
    group_errors = [choice.channel_errors.sum() for choice in choices]
    headroom_error = _HEADROOM_ERROR_SHARE * np.quantile(group_errors or [0], _HEADROOM_QUANTILE)
    for choice in choices:
        scale = choice.qparams.scale * _headroom(choice, headroom_error)
        for name, channels in choice.group.tensor_channels.items():
            equalization_scale = choice.qparams.equalization_scale[channels]
            zero_point = choice.qparams.zero_point[channels]
            qparams = _tensor_qparams(graph[name], scale, zero_point, equalization_scale)
            chosen.qparams[name] = _signed(qparams) if rules.symmetric_activations else qparams
            chosen.tensor_errors[name] = float(choice.channel_errors[channels].sum())
            if name in copies:
                sensitivity = statistics.rounding_sensitivity(name, per_tensor_scale=True)
                squared_scales = choice.qparams.effective_scale[channels] ** 2
                chosen.requantization_errors[name] = float(sensitivity @ squared_scales / UNIFORM_NOISE_DIVISOR)
            for layer in layers_reading[name]:
                chosen.weight_errors[layer.layer_name] = layer.error(equalization_scale)
    chosen.costly_to_equalize = [x for x in rescaling_costs if chosen.qparams[x].equalization_scale is None]
    return chosen


def _renumbered(ids: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Number one equalization group's ids without gaps. `FIXED_ID` stays as it is."""
    used = np.unique(np.concatenate([[FIXED_ID], *ids.values()]))
    return {name: np.searchsorted(used, own) for name, own in ids.items()}


def _search_equalization_group(
    rules: FormatRules,
    scale_groups: list[ScaleGroup],
    layers_reading: Mapping[str, list[WeightErrorModel]],
    rescaling_cost: float,
    search: RangeSearchGrid,
) -> list[_GroupChoice]:
    # By whether outliers are clipped: the clip ranges of every scale group, as set on each fold and on both.
    fold_ranges, full_ranges, is_symmetric = {}, {}, rules.symmetric_activations
    for clip_outliers in {option.clip_outliers for option in search.ranges}:
        fold_ranges[clip_outliers] = [
            [group.clip_ranges([fold], clip_outliers, is_symmetric) for group in scale_groups] for fold in (0, 1)
        ]
        full_ranges[clip_outliers] = [
            group.clip_ranges(_BOTH_FOLDS, clip_outliers, is_symmetric) for group in scale_groups
        ]
    can_equalize = any((group.equalization_ids != FIXED_ID).any() for group in scale_groups)

    candidates = []
    for strength in search.strengths if can_equalize else (0.0,):
        # To save time, the weight error is found only once for each strength, with min-max ranges.
        strength_cost = rescaling_cost if strength else 0.0
        min_max_qparams = compute_qparams(rules, scale_groups, full_ranges[False], strength, margin=1.0)
        for group, qparams in zip(scale_groups, min_max_qparams, strict=True):
            for name, channels in group.tensor_channels.items():
                strength_cost += sum(
                    layer.error(qparams.equalization_scale[channels]) for layer in layers_reading[name]
                )
        for option in search.ranges:
            errors = _cross_validate(rules, scale_groups, fold_ranges[option.clip_outliers], strength, option.margin)
            cost = strength_cost + _MIN_CLIPPING_BENEFIT * option.clip_outliers + sum(map(np.sum, errors))
            candidates.append((cost, strength, option, errors))

    _, strength, option, errors = min(candidates, key=lambda candidate: candidate[0])
    best_qparams = compute_qparams(rules, scale_groups, full_ranges[option.clip_outliers], strength, option.margin)
    return [_GroupChoice(*each) for each in zip(scale_groups, best_qparams, errors, strict=True)]


def _cross_validate(
    rules: FormatRules,
    scale_groups: list[ScaleGroup],
    fold_ranges: list[list[np.ndarray]],
    strength: float,
    margin: float,
) -> list[np.ndarray]:
    """Return each scale group's error by channel, with the parameters set on one fold and the clipping on the other."""
    errors = [np.zeros(len(group.equalization_ids)) for group in scale_groups]
    for fold, clip_ranges in enumerate(fold_ranges):
        all_qparams = compute_qparams(rules, scale_groups, clip_ranges, strength, margin)
        for error, group, qparams in zip(errors, scale_groups, all_qparams, strict=True):
            rounding = group.rounding_error(qparams.effective_scale)
            clipping = group.clipping_error(qparams.clip_range, [1 - fold])
            error += (rounding + clipping) / 2
    return errors


def _headroom(choice: _GroupChoice, allowed_error: float) -> float:
    """Return by how much to enlarge a scale, for the sample that will one day exceed all that calibration saw."""
    if not np.isinf(choice.group.bounds[1]).all():
        return 1
    rounding_error = choice.group.rounding_error(choice.qparams.effective_scale).sum()
    return min(np.sqrt(1 + allowed_error / (rounding_error + 1e-30)), _MAX_HEADROOM)  # the error grows as scale²


def _tensor_qparams(tensor: Tensor, scale: float, zero_point: np.ndarray, equalization_scale: np.ndarray) -> QParams:
    """Keep per-channel arrays only where they differ from plain per-tensor quantization."""
    is_equalized = (equalization_scale != 1).any()
    shares_zero_point = (zero_point == zero_point[0]).all()
    return QParams.affine(
        scale,
        zero_point[0] if shares_zero_point else tensor.along_channels(zero_point),
        tensor.along_channels(equalization_scale.astype(np.float32)) if is_equalized else None,
    )


def _signed(qparams: QParams) -> QParams:
    return replace(qparams, zero_point=qparams.zero_point - INT8_OFFSET, qmin=-INT8_OFFSET, qmax=INT8_MAX)
