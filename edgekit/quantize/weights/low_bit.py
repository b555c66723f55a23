"""Weights of fewer than 8 bits:  w ≈ scale[row] × codebook[index],  with one codebook of int8 values for the layer.

The result is ordinary int8 weights that have few distinct values, so it suits integer and float kernels alike, and an
exporter's lossless encoding (`exporters.encodings`) packs it. A codebook minimizes Σ importance × (w − ŵ)² over the
normalized rows, a weight's importance being its input's variance.

    uniform               evenly spaced levels, with the range that has the least squared error
    binary                ±1, scaled by each row's mean |w| (Rastegari et al., XNOR-Net, 2016)
    codebook              k-means, as in Deep Compression (Han et al., 2016), but with no retraining
    entropy-coded         evenly spaced levels with no end, as close as a code of the given mean length allows. That has
                          less error than the best codebook of as many bits (Gish and Pierce, 1968).
    product quantization  k-means on runs of four weights (Jégou et al., 2011), with one codebook for all the runs of a
                          layer (Stock et al., 2020), and no fine-tuning
"""

from collections.abc import Callable

import numpy as np

from edgekit.exporters.encodings import MAX_HUFFMAN_SYMBOLS, index_bytes
from edgekit.quantize.weights import codebooks
from edgekit.quantize.weights.gptq import round_with_compensation
from edgekit.quantize.weights.int8_rounding import RowLimits

FitLevels = Callable[[np.ndarray, np.ndarray, int], np.ndarray]
"""From a histogram's points and masses, and a count, to that many sorted levels."""

SUBVECTOR_LENGTH, _MAX_SUBVECTORS = 4, 256
"""One byte indexes four weights: 2 bits a weight. The exporters' encodings look for runs of this length."""
_MIN_SUBVECTORS_PER_CENTROID = 8
"""A heuristic that keeps a small layer's codebook smaller than its indices."""
_SCALE_MULTIPLIERS = np.geomspace(0.7, 2.0, 16)
"""Tried on each row's scale. A heuristic: rows with heavy tails want a larger scale than their RMS suggests."""
_MIN_IMPORTANCE = 1e-3
"""Relative to the mean. A heuristic, so that an input which calibration never saw vary still counts a little."""
_MAX_GAIN_CORRECTION = 1.3
"""A heuristic bound. At 3 bits a row loses a few percent of its gain, so a larger correction would fit noise."""
ENTROPY_CODED_STEPS = np.geomspace(0.1, 2, 48)
"""Between levels, in a row's RMS: from about 5.4 bits a weight to 1.5."""
_MAX_ENTROPY_CODED = (MAX_HUFFMAN_SYMBOLS - 1) // 2
_RATE_TOLERANCE, _MAX_ROUNDINGS = 0.02, 4
"""Compensation adds to the entropy, so a layer is rounded again until it is at most this many bits under its rate."""


def round_to_levels(
    weights: np.ndarray, covariance: np.ndarray | None, limits: RowLimits, fit: FitLevels, bits: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return quantized weights with at most 2^bits distinct values beside zero, and a scale for each row."""
    importance = _importance(weights, covariance)
    row_rms = _row_rms(weights, importance)
    codebook, codebook_scale = _fit_codebook(weights, row_rms, importance, fit, bits, limits.qmax)

    def to_nearest(values: np.ndarray, _term: int = 0) -> np.ndarray:
        return codebook[codebooks.nearest(codebook, values)]

    def row_errors(scale: np.ndarray) -> np.ndarray:
        rounded = to_nearest(weights / scale[..., None]) * scale[..., None]
        return (importance * (rounded - weights) ** 2).sum(-1)

    if bits == 1:  # the least-squares scale has a closed form, which is exact for weights that were trained binary
        mean_magnitude = (importance * np.abs(weights)).sum(-1) / np.maximum(importance.sum(-1), 1e-30)
        scale = np.maximum(mean_magnitude / np.abs(codebook).mean(), limits.min_scale).astype(np.float32)
    else:
        trials = row_rms * np.float32(codebook_scale) * _SCALE_MULTIPLIERS[:, None, None]
        trials = np.maximum(trials, limits.min_scale).astype(np.float32)
        best = np.argmin([row_errors(trial) for trial in trials], axis=0)
        scale = np.take_along_axis(trials, best[None], 0)[0]
    quantized = round_with_compensation(weights / scale[..., None], covariance, to_nearest)
    if bits > 1:  # binary rows keep their least-squares scales
        scale = _gain_corrected_scale(weights, covariance, quantized, scale)
    return quantized, scale


def round_to_rate(
    weights: np.ndarray, covariance: np.ndarray | None, limits: RowLimits, rate: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return quantized weights whose code takes about `rate` bits for each nonzero one, and a scale for each row."""
    is_nonzero = weights != 0
    row_rms, (points, mass) = _row_rms(weights, is_nonzero), normalized_histogram(weights)
    rates = [entropy_coded(points, mass * is_nonzero.sum(), step)[0] for step in ENTROPY_CODED_STEPS]
    step = np.interp(-rate, np.negative(rates), ENTROPY_CODED_STEPS)
    for _ in range(_MAX_ROUNDINGS):
        scale = np.maximum(row_rms * step, limits.min_scale).astype(np.float32)
        quantized = round_with_compensation(weights / scale[..., None], covariance, lambda target, _: _level(target))
        excess = _rate(quantized[is_nonzero]) - rate
        if -_RATE_TOLERANCE <= excess <= 0:
            break
        step *= 2 ** (excess + _RATE_TOLERANCE / 2)
    return quantized, _gain_corrected_scale(weights, covariance, quantized, scale)


def normalized_histogram(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the points and masses of the nonzero weights, each over the RMS of its row."""
    is_nonzero = weights != 0
    return codebooks.histogram(weights / _row_rms(weights, is_nonzero)[..., None], is_nonzero)


def entropy_coded(points: np.ndarray, counts: np.ndarray, step: float) -> tuple[float, float]:
    """Return the bits a weight and the mean squared error, if a histogram is rounded to multiples of `step`."""
    levels = _level(points / step)
    return _rate(levels, counts), float(counts @ (points - levels * step) ** 2 / counts.sum())


def _level(values: np.ndarray) -> np.ndarray:
    return np.rint(values).clip(-_MAX_ENTROPY_CODED, _MAX_ENTROPY_CODED)


def _rate(levels: np.ndarray, counts: np.ndarray | None = None) -> float:
    by_level = np.bincount(levels.astype(int) + _MAX_ENTROPY_CODED, counts)
    return 8 * index_bytes(by_level[by_level > 0])[0] / float(by_level.sum())


def product_quantize(
    weights: np.ndarray, covariance: np.ndarray | None, limits: RowLimits
) -> tuple[np.ndarray, np.ndarray]:
    """Return quantized weights in which each run of four is one of at most 256 vectors, and a scale for each row."""
    importance = _importance(weights, covariance)
    row_rms = _row_rms(weights, importance)
    vectors = (weights / row_rms[..., None]).reshape(-1, SUBVECTOR_LENGTH)
    vector_importance = importance.reshape(-1, SUBVECTOR_LENGTH)
    is_nonzero = vector_importance.any(axis=1)
    available = _MAX_SUBVECTORS if is_nonzero.all() else _MAX_SUBVECTORS - 1  # the zero vector takes one entry
    count = min(available, is_nonzero.sum() // _MIN_SUBVECTORS_PER_CENTROID + 1)
    centroids = codebooks.vector_k_means(vectors[is_nonzero], vector_importance[is_nonzero], count)
    codebook_scale = np.abs(centroids).max() / limits.qmax
    codebook = np.rint(centroids / codebook_scale)
    indices = codebooks.nearest_vectors(centroids, vectors, vector_importance)
    quantized = codebook[indices].reshape(weights.shape) * (weights != 0)
    scale = (row_rms * codebook_scale).astype(np.float32)
    # A row too small for the kernel's least scale is as good as zero.
    return quantized * (scale >= limits.min_scale)[..., None], np.maximum(scale, limits.min_scale).astype(np.float32)


def _importance(weights: np.ndarray, covariance: np.ndarray | None) -> np.ndarray:
    """Return how much each weight's squared error counts: its input's variance, or nothing for an exact zero."""
    groups, _, terms = weights.shape
    variance = np.ones((groups, terms)) if covariance is None else np.einsum("gii->gi", covariance)
    relative = variance / np.maximum(variance.mean(), 1e-30) + _MIN_IMPORTANCE
    return (relative[:, None] * (weights != 0)).astype(np.float32)


def _row_rms(weights: np.ndarray, importance: np.ndarray) -> np.ndarray:
    mean_square = (importance * weights.astype(np.float64) ** 2).sum(-1) / np.maximum(importance.sum(-1), 1e-30)
    return np.sqrt(mean_square).clip(1e-30).astype(np.float32)


def _fit_codebook(
    weights: np.ndarray, row_rms: np.ndarray, importance: np.ndarray, fit: FitLevels, bits: int, qmax: int
) -> tuple[np.ndarray, float]:
    """Return the sorted codebook as whole numbers within ±qmax, and its scale for a row whose RMS is 1."""
    count = 2**bits
    if fit is codebooks.uniform:
        qmax = min(qmax, 2 ** (bits - 1))
    else:
        # Zeros either take an entry of the codebook, or are stored as a bit mask beside it. The mask costs one bit for
        # each weight, and saves `bits` for each zero. A codebook of one bit has no entry to spare.
        zero_share = 1 - np.count_nonzero(weights) / weights.size
        mask_break_even_share = 1 / bits
        if bits > 1 and 0 < zero_share < mask_break_even_share:
            count -= 1
    levels = fit(*codebooks.histogram(weights / row_rms[..., None], importance), count)
    scale = np.abs(levels).max() / qmax
    return np.unique(np.rint(levels / scale)).astype(np.float32), scale


def _gain_corrected_scale(
    weights: np.ndarray, covariance: np.ndarray | None, quantized: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Least-squares levels lower each row's gain a little, which compounds over layers. Rescale so that wᵀCŵ = wᵀCw."""
    weighted = weights if covariance is None else weights @ covariance
    correction = (weighted * weights).sum(-1) / np.maximum((weighted * quantized).sum(-1) * scale, 1e-30)
    return (scale * correction.clip(1, _MAX_GAIN_CORRECTION)).astype(np.float32)
