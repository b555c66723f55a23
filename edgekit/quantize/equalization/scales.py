"""Computes the quantization parameters of one equalization group, from its channels' clip ranges and a strength α.

    below[c], above[c]    = the clip range × the margin, within the tensor's bounds     the widest among tied channels
    needed[c]             = max(below[c] / zero_point, above[c] / (255 − zero_point))   the finest scale that covers c
    wanted[c]             = max((needed[c] / max needed)^α, harmless[c]), at most 1
    equalization_scale[c] = max(wanted[c], 2^−9), or 1 where `groups` fixed it          the largest among tied channels
    scale                 = max(needed[c] / equalization_scale[c])

Channels are tied if they must share an equalization scale. harmless[c] is the equalization scale up to which a
channel's rounding error stays a small share of the mean channel's. Zero points are chosen here too, before `needed`.
Symmetric activations have theirs in the middle.

α = 0 is plain per-tensor quantization. α = 1 gives every channel its own full range, and moves all the spread between
channels into the next layer's weights. So α is the migration strength of SmoothQuant (Xiao et al., 2023). Its formula
also divides by the weights' range^(1 − α), and cross-layer equalization (Nagel et al., 2019) uses weight ranges alone.
Here the weights enter through the search for α instead, which `range_search` does for each group.
"""

from dataclasses import dataclass

import numpy as np

from edgekit.graph.qparams import ACTIVATION_LEVELS, INT8_OFFSET
from edgekit.quantize.equalization.error_model import ScaleGroup
from edgekit.quantize.equalization.groups import FIXED_ID
from edgekit.quantize.formats import FormatRules

_ZERO_POINT_OPTIONS = np.unique(np.rint(np.linspace(1, 15.9, 48) ** 2))
"""From 1 to 253. A heuristic: they are dense at the low end, where hard-swish and SiLU have their best zero points."""
_MIN_EQUALIZATION_SCALE = 2.0**-9
"""A heuristic that bounds how far a nearly dead channel is amplified, and its weights in the next layer shrunk."""
_INSENSITIVE_ERROR_SHARE = 0.05
"""A heuristic: a channel that matters little gets more range than it was seen to need, until its rounding error is this
share of the mean channel's. That spares the next layer's weights, and guards against peaks that were not seen."""
_MIN_SCALE = 1e-12
"""The scale of a channel that is always zero."""


@dataclass
class GroupQParams:
    """The quantization parameters of one scale group. The arrays have one entry for each of its channels."""

    scale: float
    zero_point: np.ndarray
    equalization_scale: np.ndarray

    @property
    def effective_scale(self) -> np.ndarray:
        return self.scale * self.equalization_scale

    @property
    def clip_range(self) -> np.ndarray:
        """[side, channel]: the magnitudes at which values saturate."""
        return np.stack([self.zero_point, ACTIVATION_LEVELS - self.zero_point]) * self.scale * self.equalization_scale


def compute_qparams(
    rules: FormatRules, scale_groups: list[ScaleGroup], clip_ranges: list[np.ndarray], strength: float, margin: float
) -> list[GroupQParams]:
    """Return parameters for each scale group that cover `margin` times its clip ranges, which are [side, channel]."""
    id_count = max(group.equalization_ids.max() for group in scale_groups) + 1
    scale_by_id = np.full(id_count, _MIN_EQUALIZATION_SCALE)
    needed_scales, zero_points = [], []
    for group, clip_range in zip(scale_groups, clip_ranges, strict=True):
        ids = group.equalization_ids
        ranges = _ranges_to_cover(group, clip_range, margin, id_count)
        sensitivity = np.bincount(ids, group.rounding_sensitivity[0])[ids]  # summed over the channels of each id
        if rules.symmetric_activations:
            zero_point = np.full(len(ids), INT8_OFFSET)
        elif rules.per_channel_activations and strength > 0 and FIXED_ID not in ids:
            zero_point = _min_max_zero_points(ranges)
        else:
            zero_point = _best_shared_zero_point(ranges, sensitivity, strength)
        needed = _needed_scales(ranges, zero_point)
        # Where scale groups share an equalization scale, the one that wants the largest sets it.
        np.maximum.at(scale_by_id, ids, _wanted_equalization_scales(needed, sensitivity, strength))
        needed_scales.append(needed)
        zero_points.append(zero_point)
    scale_by_id[FIXED_ID] = 1.0

    qparams = []
    for group, needed, zero_point in zip(scale_groups, needed_scales, zero_points, strict=True):
        equalization_scale = scale_by_id[group.equalization_ids]
        qparams.append(GroupQParams(float((needed / equalization_scale).max()), zero_point, equalization_scale))
    return qparams


def _ranges_to_cover(group: ScaleGroup, clip_range: np.ndarray, margin: float, id_count: int) -> np.ndarray:
    """Add the margin, and give the channels that share an equalization scale the widest of their ranges."""
    # A side on which nothing was seen gets a margin too, in proportion to the other side.
    with_margin = np.maximum(clip_range * margin, (margin - 1) * clip_range.mean(0))
    with_margin[1] = np.maximum(with_margin[1], group.reserved_peaks)
    bounded = np.minimum(with_margin, group.bounds)
    range_by_id = np.zeros((2, id_count))
    for side in range(2):
        np.maximum.at(range_by_id[side], group.equalization_ids, bounded[side])
    if range_by_id.any():
        return range_by_id[:, group.equalization_ids]
    unit_range = np.minimum(group.bounds, 1.0).max(1, keepdims=True)  # for a tensor that was always zero
    return unit_range + np.zeros_like(bounded)


def _wanted_equalization_scales(needed: np.ndarray, sensitivity: np.ndarray, strength: float) -> np.ndarray:
    if not sensitivity.any():
        return np.ones(len(needed))
    wanted = (needed / needed.max()) ** strength
    mean_error = np.mean(sensitivity * wanted**2)
    harmless = np.sqrt(_INSENSITIVE_ERROR_SHARE * mean_error / np.maximum(sensitivity, 1e-30))
    return np.maximum(wanted, harmless).clip(max=1)


def _needed_scales(ranges: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
    # A side without any level still holds what rounds to the zero point: half a scale.
    levels_below, levels_above = np.maximum(zero_point, 0.5), np.maximum(ACTIVATION_LEVELS - zero_point, 0.5)
    return np.maximum(ranges[0] / levels_below, ranges[1] / levels_above).clip(min=_MIN_SCALE)


def _min_max_zero_points(ranges: np.ndarray) -> np.ndarray:
    # A trace of the whole tensor's range gives a channel that was always zero the tensor's zero point.
    below, above = ranges + 1e-6 * ranges.max(1, keepdims=True) + 1e-30
    return np.rint(ACTIVATION_LEVELS * below / (below + above))


def _best_shared_zero_point(ranges: np.ndarray, sensitivity: np.ndarray, strength: float) -> np.ndarray:
    """Return, for each channel, the one zero point that has the least rounding error after equalization.

    The min-max zero point suits the widest channel. Once equalized, the narrow channels count too, and they may lie
    differently about zero.
    """
    options = _min_max_zero_points(ranges.max(1, keepdims=True)).astype(np.float64)
    if strength and ranges[0].any():
        options = np.concatenate([options, _ZERO_POINT_OPTIONS])
    needed = _needed_scales(ranges, options[:, None])  # [option, channel]
    effective_scales = needed**strength * needed.max(1, keepdims=True) ** (1 - strength)
    best = np.argmin(effective_scales**2 @ sensitivity)
    return np.full(len(sensitivity), options[best])
