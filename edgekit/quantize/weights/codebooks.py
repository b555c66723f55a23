"""Fits a few levels, or a few short vectors, to a layer's weights: minimizes Σ mass × (point − nearest level)².

Levels are fitted to a weighted histogram, so the time does not grow with the layer.
"""

import numpy as np

_HISTOGRAM_BINS = 2048
"""A heuristic: sixteen for each level of the largest codebook, which has 128."""
_ITERATIONS, _VECTOR_ITERATIONS = 100, 15
"""Heuristics. An iteration on the histogram is nearly free, and one on vectors is not."""
_MAX_VECTORS = 32_768
"""Vector k-means fits a sample of this size, and searches in chunks of it. With 256 centroids, a chunk takes 32 MB."""
_RANGE_FRACTIONS = np.geomspace(0.05, 1, 40)
"""The shares of the largest weight at which uniform levels may end. A heuristic: neighbours differ by 8%."""


def histogram(values: np.ndarray, importance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each occupied bin's centroid, and its share of the importance: the points and their masses."""
    mass, edges = np.histogram(values, _HISTOGRAM_BINS, weights=importance.astype(np.float64))
    moment, _ = np.histogram(values, edges, weights=importance.astype(np.float64) * values)
    occupied = mass > 0
    return moment[occupied] / mass[occupied], mass[occupied] / mass.sum()


def nearest(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the index of each value's nearest level. The levels are sorted."""
    return np.searchsorted((levels[1:] + levels[:-1]) / 2, values)


def uniform(points: np.ndarray, mass: np.ndarray, count: int) -> np.ndarray:
    """Return evenly spaced levels that include zero, or just ±1, at the scale with the least error."""
    integers = np.array([-1, 1]) if count == 2 else np.arange(count) - count // 2
    trials = [integers * scale for scale in _RANGE_FRACTIONS * np.abs(points).max() / integers.max()]
    return min(trials, key=lambda levels: squared_error(levels, points, mass))


def k_means(points: np.ndarray, mass: np.ndarray, count: int) -> np.ndarray:
    """Run Lloyd's algorithm (1982).

    It starts from levels whose density is the cube root of the mass, which is optimal in the limit of many levels
    (Panter and Dite, 1951).
    """
    if len(points) <= count:
        return points
    cumulative_density = np.cumsum(np.cbrt(mass))
    levels = np.interp((np.arange(count) + 0.5) / count * cumulative_density[-1], cumulative_density, points)
    for _ in range(_ITERATIONS):
        cells = nearest(levels, points)
        cell_mass = np.bincount(cells, mass, count)
        centroids = np.bincount(cells, mass * points, count) / np.maximum(cell_mass, 1e-300)
        levels = np.where(cell_mass > 0, centroids, levels)
    return levels


def gaussian_mixture(points: np.ndarray, mass: np.ndarray, count: int) -> np.ndarray:
    """Return the means of a Gaussian mixture with one shared variance, by expectation-maximization from k-means."""
    means = k_means(points, mass, count)
    priors = np.bincount(nearest(means, points), mass, len(means)) + 1e-12
    variance = squared_error(means, points, mass)
    for _ in range(_ITERATIONS if variance > 0 else 0):
        squared_distances = (points[:, None] - means) ** 2
        log_joint = np.log(priors) - squared_distances / (2 * variance)
        posterior = np.exp(log_joint - np.logaddexp.reduce(log_joint, axis=1, keepdims=True))
        responsibilities = posterior * mass[:, None] + 1e-300
        priors = responsibilities.sum(0)
        means = points @ responsibilities / priors
        variance = max((responsibilities * squared_distances).sum(), 1e-12)
    return np.sort(means)


def nearest_vectors(centroids: np.ndarray, vectors: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """Return the index of each vector's nearest centroid, with an importance for each coordinate of each vector."""
    # Σ i·(v − c)² is Σ i·c² − 2 Σ i·v·c plus a constant, which is one matrix product.
    centroid_terms = np.hstack([centroids**2, -2 * centroids]).T
    indices = []
    for start in range(0, len(vectors), _MAX_VECTORS):
        chunk = slice(start, start + _MAX_VECTORS)
        vector_terms = np.hstack([importance[chunk], importance[chunk] * vectors[chunk]])
        indices.append((vector_terms @ centroid_terms).argmin(1))
    return np.concatenate(indices)


def vector_k_means(vectors: np.ndarray, importance: np.ndarray, count: int) -> np.ndarray:
    """Run Lloyd's algorithm on a fixed random sample of the vectors, starting from the first `count` of them."""
    sample = np.random.default_rng(0).permutation(len(vectors))[:_MAX_VECTORS]
    vectors, importance = vectors[sample], importance[sample]
    centroids = vectors[:count].copy()
    for _ in range(_VECTOR_ITERATIONS):
        cells = nearest_vectors(centroids, vectors, importance)
        sums, cell_mass = np.zeros((2, *centroids.shape), vectors.dtype)
        np.add.at(sums, cells, importance * vectors)
        np.add.at(cell_mass, cells, importance)
        np.divide(sums, cell_mass, out=centroids, where=cell_mass > 0)
    return centroids


def squared_error(levels: np.ndarray, points: np.ndarray, mass: np.ndarray) -> float:
    return mass @ (points - levels[nearest(levels, points)]) ** 2
