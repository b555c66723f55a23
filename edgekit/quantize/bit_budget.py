"""Sharing a budget of bits among layers. Per weight, a small layer can matter a thousand times more than others."""

import numpy as np
import torch

from edgekit.graph import Graph, Node
from edgekit.quantize.statistics import Statistics

_WIDTHS = (1, 2, 3, 4, 5, 6, 8)  # seven bits would save too little to be worth decoding


def allocate(graph: Graph, sizes: dict[str, int], statistics: Statistics, mean_bits: float) -> dict[str, int]:
    """Bits for each layer, with the least error at the output. Each step goes where it removes most error per byte."""
    errors = {node.output: _sensitivity(graph, node, statistics) for node in graph.nodes if node.output in sizes}
    bits = dict.fromkeys(sizes, _WIDTHS[0])
    spare = (mean_bits - _WIDTHS[0]) * sum(sizes.values())
    while True:
        steps = []
        for name, now in bits.items():
            wider = next((width for width in _WIDTHS if width > now), now)
            if 0 < (cost := (wider - now) * sizes[name]) <= spare:
                steps.append((errors[name] * (4.0**-now - 4.0**-wider) / cost, name, wider, cost))
        if not steps:
            return bits
        _, name, bits[name], cost = max(steps)
        spare -= cost


def _sensitivity(graph: Graph, layer: Node, statistics: Statistics) -> float:
    """The output's error if each weight had noise as large as its row's weights are. Each bit quarters it."""
    weight, patches = graph[layer.inputs[1]].values, statistics.patches[layer.output]
    variance = patches.variance
    if (covariance := patches.covariance) is not None:
        # Compensated rounding leaves only the part of each input that the others cannot stand in for.
        level = variance.mean() * (0.01 + variance.shape[1] / (variance.shape[1] + patches.count)) + 1e-20
        damped = torch.tensor(covariance, dtype=torch.float64) + level * torch.eye(variance.shape[1])
        variance = torch.linalg.cholesky(damped).diagonal(dim1=1, dim2=2).square().numpy()
    rows = np.square(weight).reshape(len(variance), -1, variance.shape[1]).mean(2) * variance.sum(1, keepdims=True)
    # Gains are for rounding errors, which mostly differ from place to place. A weight's error repeats, and adds up.
    positions = graph[layer.output].size / len(weight)
    return float(statistics.gain(layer.output) @ rows.ravel()) * positions**0.5
