"""Estimates the distortion that given quantization parameters cause, from the calibration statistics alone.

For one activation channel, with the sensitivities of `calibration.activations`:

    rounding error = rounding sensitivity × scale² / 12
    overshoot      = max(min(peak, bound) − clip range, 0)        for each kept peak; the bound is from `value_bounds`
    depth          = 2 × overshoot / peak
    clipping error = Σ over kept peaks of ½ (clipping sensitivity × depth^p)² × extrapolation / samples

The clipping error is summed over both sides of zero. The extrapolation, at least 1, stands for the samples whose peaks
were not kept (see `ScaleGroup.clipping_error`).

The depth is 1 where the sample is clipped at half its peak, which is where the sensitivity was measured. Range setting
by mean squared error, as in ACIQ (Banner et al., 2019), balances the same two terms, but in the tensor itself and for
an assumed distribution. Here both are measured, and weighted by their effect on the model's output.

For one output channel of a layer whose input channels i have the equalization scales s:

    weight scale = max |w[i] × s[i]| / qmax, or more where a narrow accumulator limits the weights' sums
    weight error = the output's rounding sensitivity × weight scale² / 12 × Σ variance(x[i]) / s[i]²

Weight errors add noise to the layer's output, and the last two factors are its variance. Its mean goes into the bias.
The output's rounding sensitivity is the distortion for each unit of noise variance there, so it serves for this noise
too, on the assumption that both kinds are correlated alike between positions.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from edgekit.graph import Graph, Node
from edgekit.graph.ops import Interval
from edgekit.graph.qparams import ACTIVATION_LEVELS
from edgekit.graph.weight_limits import NarrowAccumulator
from edgekit.quantize.calibration.activations import UNIFORM_NOISE_DIVISOR
from edgekit.quantize.calibration.statistics import Statistics

_FEATURE_MAP_CLIPPING_EXPONENT = 1.5
"""The exponent p where a channel has many positions. A heuristic between 1 and 2: a deeper clip takes more from each
value, and also reaches more values. With one value a channel, p is exactly 1."""
_CLIP_FRACTIONS = np.geomspace(1, 0.18, 8)
"""The shares of a channel's observed range that outlier clipping tries. A heuristic: each is 0.78 of the one before."""
_MIN_PROBE_LOG_RATIO = 0.1
"""Keeps the interpolation between the probes finite for the widest channel, where both have the same scale."""
_PEAK_SUM_OVER_RMS = 7.5
"""A row's largest accumulator sum, over its weights' root mean square. Two layers of FastestDet had about 8."""
_INT16_ERROR_SHARE = 128.0**-2
"""Of a tensor's rounding error in 8 bits. Its symmetric 16-bit form has at least 128 levels for each of those."""


@dataclass
class _ChannelArrays:
    """The last axis of each is the channel."""

    equalization_ids: np.ndarray
    rounding_sensitivity: np.ndarray
    """[probe, channel]: at a scale that fits the channel, and at one that fits the tensor."""
    probe_scales: np.ndarray
    """[probe, channel]"""
    peaks: np.ndarray
    """[fold, side, slot, channel]"""
    clipping_sensitivity: np.ndarray
    """[fold, side, slot, channel]"""
    is_feature_map: np.ndarray
    """Whether the channel has more than one position in a sample."""
    bounds: np.ndarray
    """[side, channel]: the magnitude that a clip range need not exceed."""
    reserved_peaks: np.ndarray
    """The value that a clip range must reach."""


@dataclass
class ScaleGroup(_ChannelArrays):
    """The error model of the tensors that share one scale. Their channels lie end to end."""

    tensor_channels: dict[str, slice]
    """Where each tensor's channels lie."""
    samples: int

    def rounding_error(self, scale: np.ndarray) -> np.ndarray:
        """Return each channel's distortion at its effective scale.

        A coarser scale rounds more values alike, so the sensitivity is interpolated between the probes' scales, on a
        log axis. At the coarse end it is the larger of both probes' values, so that it never falls as the scale grows.
        """
        log_fine, log_coarse = np.log(self.probe_scales)
        coarseness = ((np.log(scale + 1e-30) - log_fine) / (log_coarse - log_fine + _MIN_PROBE_LOG_RATIO)).clip(0, 1)
        fine, coarse = self.rounding_sensitivity[0], self.rounding_sensitivity.max(0)
        return (fine * (1 - coarseness) + coarse * coarseness) * scale**2 / UNIFORM_NOISE_DIVISOR

    def clipping_error(self, clip_range: np.ndarray, folds: list[int]) -> np.ndarray:
        """Return each channel's mean distortion on the samples of these folds. `clip_range` is [side, channel]."""
        peaks = self.peaks[folds]  # [fold, side, slot, channel], as are the next arrays
        overshoot = (np.minimum(peaks, self.bounds[:, None]) - clip_range[:, None].astype(np.float32)).clip(min=0)
        depth = 2 * overshoot / np.maximum(peaks, 1e-30)
        errors = np.square(self.clipping_sensitivity[folds] * depth**self._clipping_exponent) / 2

        # Only the highest peaks were kept. Where the clip reaches the lowest of them, it reaches other samples too.
        # A heuristic: each dropped sample counts as the mean kept one, times least overshoot / greatest overshoot. That
        # ratio is 0 until the clip reaches every kept peak, and nears 1 where it cuts them all alike.
        samples_per_fold, slots = self.samples / 2, peaks.shape[2]
        dropped_per_kept = max(samples_per_fold / slots - 1, 0)
        least_overshoot, greatest_overshoot = overshoot.min(2), overshoot.max(2)  # [fold, side, channel]
        extrapolation = 1 + dropped_per_kept * least_overshoot / np.maximum(greatest_overshoot, 1e-30)
        fold_totals = errors.sum(2) * extrapolation  # [fold, side, channel]
        by_side = fold_totals.mean(0) / samples_per_fold  # [side, channel]
        return by_side.sum(0)

    def clip_ranges(self, folds: list[int], clip_outliers: bool, is_symmetric: bool) -> np.ndarray:
        """Return each channel's range on these folds, as [side, channel]: min-max, or else the one with least error."""
        observed = np.minimum(self.peaks[folds].max((0, 2)), self.bounds)
        if not clip_outliers:
            return observed
        # Only feature maps are clipped, and never on a bounded side: values gather there, and have no gradient.
        may_clip = np.isinf(self.bounds) & self.is_feature_map
        options = np.stack([observed * np.where(may_clip, fraction, 1) for fraction in _CLIP_FRACTIONS])
        widths = 2 * options.max(1) if is_symmetric else options.sum(1)
        errors = [
            self.rounding_error(width / ACTIVATION_LEVELS) + self.clipping_error(option, folds)
            for option, width in zip(options, widths, strict=True)
        ]
        return np.take_along_axis(options, np.argmin(errors, 0)[None, None], 0)[0]

    @cached_property
    def _clipping_exponent(self) -> np.ndarray:
        return np.where(self.is_feature_map, _FEATURE_MAP_CLIPPING_EXPONENT, 1.0).astype(np.float32)


def model_scale_group(
    graph: Graph,
    statistics: Statistics,
    equalization_ids: Mapping[str, np.ndarray],
    bounds: Mapping[str, Interval],
    copies: Collection[str],
    int16_tensors: Collection[str],
    clipping_penalty: float,
) -> ScaleGroup:
    """Build the error model of the tensors in `equalization_ids`.

    `copies` are tensors that only copy quantized values, and so add no error. `clipping_penalty` multiplies the
    clipping sensitivity of feature maps, and so their clipping error by its square.
    """
    parts, tensor_channels, start = [], {}, 0
    for name, ids in equalization_ids.items():
        observed, channels = statistics.activations[name], graph[name].channels
        ones = np.ones(channels, np.float32)
        is_feature_map, adds_error = graph[name].size > channels, name not in copies
        rounding_sensitivity = [statistics.rounding_sensitivity(name, per_tensor) for per_tensor in (False, True)]
        rounding_share = _INT16_ERROR_SHARE if name in int16_tensors else 1
        penalty = clipping_penalty if is_feature_map else 1
        arrays = _ChannelArrays(
            equalization_ids=ids,
            rounding_sensitivity=np.stack(rounding_sensitivity) * adds_error * rounding_share,
            probe_scales=observed.probe_scales,
            peaks=observed.peaks,
            clipping_sensitivity=observed.clipping_sensitivity * adds_error * penalty,
            is_feature_map=np.full(channels, is_feature_map),
            bounds=np.abs(bounds[name], dtype=np.float32)[:, None] * ones,
            reserved_peaks=observed.reserved_peaks,
        )
        parts.append(arrays)
        tensor_channels[name] = slice(start, start + channels)
        start += channels
    names = [field.name for field in fields(_ChannelArrays)]
    joined = {name: np.concatenate([getattr(part, name) for part in parts], -1) for name in names}
    return ScaleGroup(**joined, tensor_channels=tensor_channels, samples=statistics.samples)


class WeightErrorModel:
    """The distortion from rounding a layer's weights, once they have absorbed their input's equalization scales.

    It assumes rounding to nearest at the min-max scale. So it leaves out GPTQ, which lowers the error.
    `weights.bit_allocation` has a separate approximation.
    """

    def __init__(
        self, graph: Graph, statistics: Statistics, layer: Node, qmax: int, accumulator: NarrowAccumulator | None
    ) -> None:
        self.layer_name = layer.output
        weight, groups = graph[layer.inputs[1]].values, layer.attrs.get("groups", 1)
        outputs, inputs_per_group = weight.shape[:2]
        # [group, output, input]: the weight scale that each filter would need on its own.
        filters = weight.reshape(groups, outputs // groups, inputs_per_group, -1)
        self._filter_scales = np.abs(filters).max(-1) / qmax
        # The square of the scale at which such filters would just fill an accumulator.
        self._squared_sum_scales = None
        if accumulator:
            self._squared_sum_scales = np.square(filters * (_PEAK_SUM_OVER_RMS / accumulator.limit)).mean(-1)
        term_variance = statistics.layer_inputs[layer.output].variance
        self._input_variance = term_variance.reshape(groups, inputs_per_group, -1).sum(-1)
        sensitivity = statistics.rounding_sensitivity(layer.output)
        if len(sensitivity) != outputs:  # a linear layer whose features are not its output's channel axis
            sensitivity = np.full(outputs, sensitivity.sum() / outputs)
        self._output_sensitivity = sensitivity.reshape(groups, -1)

    def error(self, equalization_scale: np.ndarray) -> float:
        shape = self._input_variance.shape
        # A scale that all channels share cancels out. That is also the case of a linear layer that works along another
        # axis than the channels, whose scales would not have this shape.
        is_uniform = equalization_scale.min() == equalization_scale.max()
        input_scale = np.ones(shape) if is_uniform else equalization_scale.reshape(shape)
        weight_scale = (self._filter_scales * input_scale[:, None].astype(np.float32)).max(-1)
        if self._squared_sum_scales is not None:
            sum_scale = np.sqrt((self._squared_sum_scales * np.square(input_scale[:, None], dtype=np.float32)).mean(-1))
            weight_scale = np.maximum(weight_scale, sum_scale)
        weight_noise = (self._output_sensitivity * weight_scale**2).sum(1)
        input_power = (self._input_variance / input_scale**2).sum(1)
        return float((weight_noise * input_power).sum() / UNIFORM_NOISE_DIVISOR)
