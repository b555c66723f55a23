"""Rounding weights to fewer values than int8 has.

Every form ends as int8 codes with a scale per output channel, so it suits integer and float arithmetic alike. The
exporters see how few distinct codes there are. Weights come as [group, output, term], and exact zeros stay zero.
"""

from collections.abc import Callable

import numpy as np

from edgekit.quantize import codebooks
from edgekit.quantize.rounding import compensated

Levels = Callable[[np.ndarray, np.ndarray, int], np.ndarray]
"""From points, their masses and a count, to sorted levels."""

VECTOR = 4
_SCALE_TRIALS = np.geomspace(0.7, 2.0, 16)


def _importance(weights: np.ndarray, covariance: np.ndarray | None) -> np.ndarray:
    """Of each weight's error: its input's variance. Zeros have none, being exact."""
    variance = np.ones(weights.shape[::2]) if covariance is None else np.einsum("gii->gi", covariance)
    variance = variance / np.maximum(variance.mean(), 1e-30) + 1e-3
    return (variance[:, None] * (weights != 0)).astype(np.float32)


def _row_sizes(weights: np.ndarray, importance: np.ndarray) -> np.ndarray:
    squares = (importance * weights.astype(np.float64) ** 2).sum(-1) / np.maximum(importance.sum(-1), 1e-30)
    return np.sqrt(squares).clip(1e-30).astype(np.float32)


def uniform(points: np.ndarray, mass: np.ndarray, count: int) -> np.ndarray:
    """Evenly spaced levels that include zero, or just ±1, at the step with the least error."""
    codes = np.array([-1, 1]) if count == 2 else np.arange(count) - count // 2
    trials = [codes * step for step in np.geomspace(0.05, 1, 40) * np.abs(points).max() / codes.max()]
    return min(trials, key=lambda levels: mass @ (points - levels[codebooks.nearest(levels, points)]) ** 2)


def round_to_levels(
    weights: np.ndarray, covariance: np.ndarray | None, fit: Levels, bits: int, limit: int, least_scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Codes within ±limit from one table of 2^bits, and a scale of at least `least_scale` for each row."""
    importance = _importance(weights, covariance)
    sizes = _row_sizes(weights, importance)
    # A few zeros need a level of their own. Many are stored as a mask, beside the table.
    zeros = 1 - np.count_nonzero(weights) / weights.size
    count = 2**bits - (0 < zeros < 1 / bits and bits > 1 and fit is not uniform)
    levels = fit(*codebooks.histogram(weights / sizes[..., None], importance), count)
    largest = min(limit, 2 ** (bits - 1)) if fit is uniform else limit
    step = np.abs(levels).max() / largest
    table = np.unique(np.rint(levels / step)).astype(np.float32)

    def snap(values: np.ndarray, _: int = 0) -> np.ndarray:
        return table[codebooks.nearest(table, values)]

    scales = np.maximum(sizes * np.float32(step) * _SCALE_TRIALS[:, None, None], least_scale).astype(np.float32)
    errors = [(importance * (snap(weights / s[..., None]) * s[..., None] - weights) ** 2).sum(-1) for s in scales]
    scale = np.take_along_axis(scales, np.argmin(errors, axis=0)[None], 0)[0]
    if bits == 1:  # the least-squares scale is known, and is exact for weights that were trained binary
        mean = (importance * np.abs(weights)).sum(-1) / np.maximum(importance.sum(-1), 1e-30)
        scale = np.maximum(mean / np.abs(table).mean(), least_scale).astype(np.float32)
    codes = compensated(weights / scale[..., None], covariance, snap)
    if bits > 2:  # least-squares levels shrink every row a little, which adds up over many layers
        seen = weights if covariance is None else weights @ covariance
        gain = (seen * weights).sum(-1) / np.maximum((seen * codes).sum(-1) * scale, 1e-30)
        scale = (scale * gain.clip(1, 1.3)).astype(np.float32)
    return codes, scale


def round_to_vectors(
    weights: np.ndarray, covariance: np.ndarray | None, limit: int, least_scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Product quantization: each four weights of a row become one of at most 256 vectors."""
    importance = _importance(weights, covariance)
    sizes = _row_sizes(weights, importance)
    vectors, weighting = (weights / sizes[..., None]).reshape(-1, VECTOR), importance.reshape(-1, VECTOR)
    live = weighting.any(axis=1)
    centres = codebooks.vector_k_means(vectors[live], weighting[live], min(256 - (not live.all()), live.sum() // 8 + 1))
    step = np.abs(centres).max() / limit
    chosen = np.rint(centres / step)[codebooks.nearest_vectors(centres, vectors, weighting)]
    codes = chosen.reshape(weights.shape) * (weights != 0)
    scale = (sizes * step).astype(np.float32)
    # A row too faint for the kernels' smallest scale is as good as zero.
    return codes * (scale >= least_scale)[..., None], np.maximum(scale, least_scale).astype(np.float32)
