"""Symmetric 8-bit weights, with a scale for each output channel:  scale = max |w| / qmax,  q ≈ w / scale, by `gptq`.

qmax is 127, but 64 for ONNX's matrix kernels, and for native layers that meet a narrow accumulator without the limit
below (see `formats`).

A kernel that adds products in an accumulator narrower than 32 bits is fastest while, in each accumulator, the positive
weights and the negative weights each sum to at most a limit. `exporters.native.isa.int16_accumulator` has the numbers.
The limit only buys speed, as the compiler is exact without it, so `layers` sets it only where the speed matters.

A2Q (Colbert et al., 2023) keeps such a bound on the weights' ℓ1 norm by training. Here it is kept after training: the
scale grows until the unrounded weights fit, and rounding then clips each weight to what is left of its accumulator's
budget.
"""

from dataclasses import dataclass

import numpy as np

from edgekit.graph.weight_limits import NarrowAccumulator
from edgekit.quantize.weights.gptq import round_with_compensation

MIN_WEIGHT_SCALE = np.full(1, 1e-30, np.float32)
"""For a kernel that sets no limit of its own. It is the scale of a row of zeros."""
_MAX_TERMS_FOR_SCALE_SEARCH = 49
"""A heuristic: up to a 7×7 depthwise filter. In longer rows the rounding errors average out, whatever the scale."""
_SCALE_MULTIPLIERS = np.linspace(1, 1.3, 32)
"""A heuristic: each is a new draw of the rounding errors, and the last gives up less than half a bit."""


@dataclass(frozen=True)
class RowLimits:
    """What a layer's kernel requires of each row of weights."""

    qmax: int
    min_scale: np.ndarray
    """Broadcasts to [group, output]."""
    accumulator: NarrowAccumulator | None = None
    taps: int = 1
    """The filter's height × width, which decides the accumulator of each term."""


def round_to_int8(
    weights: np.ndarray, covariance: np.ndarray | None, limits: RowLimits
) -> tuple[np.ndarray, np.ndarray]:
    """Return the quantized weights, as floats, and a scale for each [group, output]."""
    scale = np.maximum(np.abs(weights).max(-1) / limits.qmax, limits.min_scale)
    if limits.accumulator is not None:
        return _round_within_accumulators(weights, covariance, scale, limits, limits.accumulator)
    if covariance is not None and weights.shape[-1] <= _MAX_TERMS_FOR_SCALE_SEARCH:
        return _round_at_best_scale(weights, covariance, scale, limits.qmax)
    scale = scale.astype(np.float32)
    return _round(weights / scale[..., None], covariance, limits.qmax), scale


def _round(scaled: np.ndarray, covariance: np.ndarray | None, qmax: int) -> np.ndarray:
    return round_with_compensation(scaled, covariance, lambda target, _: np.rint(target).clip(-qmax, qmax))


def _round_at_best_scale(
    weights: np.ndarray, covariance: np.ndarray, finest_scale: np.ndarray, qmax: int
) -> tuple[np.ndarray, np.ndarray]:
    """Try several scales for each row. A short row's few errors do not average out, so one of them is far better."""
    groups, outputs, terms = weights.shape
    scales = (finest_scale[..., None] * _SCALE_MULTIPLIERS).astype(np.float32)  # [group, output, trial]
    scaled = (weights[:, :, None] / scales[..., None]).reshape(groups, -1, terms)  # each trial is a row
    quantized = _round(scaled, covariance, qmax)
    residual = quantized - scaled
    errors = ((residual @ covariance) * residual).sum(-1).reshape(scales.shape) * scales**2
    best = errors.argmin(-1)[..., None]
    best_quantized = np.take_along_axis(quantized.reshape(groups, outputs, -1, terms), best[..., None], 2)
    return best_quantized[:, :, 0], np.take_along_axis(scales, best, 2)[..., 0]


def _round_within_accumulators(
    weights: np.ndarray,
    covariance: np.ndarray | None,
    finest_scale: np.ndarray,
    limits: RowLimits,
    accumulator: NarrowAccumulator,
) -> tuple[np.ndarray, np.ndarray]:
    sums = accumulator.partial_sums(weights, limits.taps)
    unrounded_limit = accumulator.limit - 1  # a heuristic: one unit to spare, as rounding may raise a sum
    scale = np.maximum(finest_scale, sums.peak / unrounded_limit).astype(np.float32)
    # A term has one accumulator index for all rows, or one for each row where sparse rows skip different blocks. The
    # first goes with a slice of all rows, and the second is paired with the rows' numbers. Both select [sign, row].
    is_same_for_all_rows = sums.accumulator.ndim == 1
    rows = slice(None) if is_same_for_all_rows else np.arange(scale.size)
    # [sign, accumulator, row]: how much more the negative and the positive weights may sum to.
    budget = np.full((2, sums.accumulator.max() + 1, scale.size), accumulator.limit, np.float32)

    def round_within_budget(target: np.ndarray, term: int) -> np.ndarray:
        negative, positive = budget[:, sums.accumulator[term], rows]
        q = np.rint(target).ravel().clip(-np.minimum(negative, limits.qmax), np.minimum(positive, limits.qmax))
        budget[:, sums.accumulator[term], rows] = negative + q.clip(max=0), positive - q.clip(min=0)
        return q.reshape(target.shape)

    return round_with_compensation(weights / scale[..., None], covariance, round_within_budget), scale
