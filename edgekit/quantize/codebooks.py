"""Fitting a few values, or a few short vectors, to a layer's weights."""

import numpy as np

_BINS = 2048
_ITERATIONS = 100
_VECTOR_ITERATIONS = 15
_MAX_VECTORS = 32_768


def histogram(values: np.ndarray, importance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points and their masses, which stand for any number of values."""
    mass, edges = np.histogram(values, _BINS, weights=importance.astype(np.float64))
    moment, _ = np.histogram(values, edges, weights=importance.astype(np.float64) * values)
    return moment[mass > 0] / mass[mass > 0], mass[mass > 0] / mass.sum()


def nearest(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The index of each value's nearest level. The levels are sorted."""
    return np.searchsorted((levels[1:] + levels[:-1]) / 2, values)


def k_means(points: np.ndarray, mass: np.ndarray, count: int) -> np.ndarray:
    """Lloyd's algorithm. It starts from levels as dense as the cube root of the mass, which is best for many."""
    if len(points) <= count:
        return points
    spread = np.cumsum(np.cbrt(mass))
    levels = np.interp((np.arange(count) + 0.5) / count * spread[-1], spread, points)
    for _ in range(_ITERATIONS):
        cells = nearest(levels, points)
        totals = np.bincount(cells, mass, count)
        levels = np.where(totals > 0, np.bincount(cells, mass * points, count) / np.maximum(totals, 1e-300), levels)
    return levels


def gaussian_mixture(points: np.ndarray, mass: np.ndarray, count: int) -> np.ndarray:
    """The means of a mixture with one variance, by expectation-maximization from the k-means solution."""
    means = k_means(points, mass, count)
    shares = np.bincount(nearest(means, points), mass, len(means)) + 1e-12
    variance = mass @ (points - means[nearest(means, points)]) ** 2
    for _ in range(_ITERATIONS if variance > 0 else 0):
        squares = (points[:, None] - means) ** 2
        scores = np.log(shares) - squares / (2 * variance)
        belonging = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)) * mass[:, None] + 1e-300
        shares = belonging.sum(0)
        means, variance = points @ belonging / shares, max((belonging * squares).sum(), 1e-12)
    return np.sort(means)


def nearest_vectors(centres: np.ndarray, vectors: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """By squared distance, with an importance for each coordinate of each vector."""
    terms = np.hstack([centres**2, -2 * centres]).T
    parts = (slice(start, start + _MAX_VECTORS) for start in range(0, len(vectors), _MAX_VECTORS))
    return np.concatenate([(np.hstack([importance[p], importance[p] * vectors[p]]) @ terms).argmin(1) for p in parts])


def vector_k_means(vectors: np.ndarray, importance: np.ndarray, count: int) -> np.ndarray:
    chosen = np.random.default_rng(0).permutation(len(vectors))[:_MAX_VECTORS]
    vectors, importance = vectors[chosen], importance[chosen]
    centres = vectors[:count].copy()
    for _ in range(_VECTOR_ITERATIONS):
        cells = nearest_vectors(centres, vectors, importance)
        sums, totals = np.zeros((2, *centres.shape), vectors.dtype)
        np.add.at(sums, cells, importance * vectors)
        np.add.at(totals, cells, importance)
        np.divide(sums, totals, out=centres, where=totals > 0)
    return centres
