"""Bias correction: removes the typical error of each integer layer's channels, one layer after another.

Rounding a value that many pixels share shifts a whole channel, which the weights alone cannot foresee.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from edgekit.graph import Graph, Kind, Node
from edgekit.quantize.executor import Executor

_MOST_POSITIONS = 2048
_LEAST_POSITIONS = 16
_OUTLIER = 4.5  # median absolute deviations, or three standard ones


class _Centring(Executor):
    """Notes some of each layer's results. Where it has targets, it shifts the layer before the next one runs."""

    def __init__(self, graph: Graph, targets: dict[str, torch.Tensor]) -> None:
        super().__init__(graph)
        self.targets = targets
        self.results: dict[str, torch.Tensor] = {}
        self.shifts: dict[str, torch.Tensor] = {}

    def compute(self, node: Node, operands: list[torch.Tensor]) -> torch.Tensor:
        result = super().compute(node, operands)
        if node.kind is not Kind.WEIGHTED:
            return result
        features = 1 if node.op == "conv" else result.ndim - 1
        rows = result.movedim(features, -1).reshape(-1, result.shape[features])
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:_MOST_POSITIONS]]
        if (target := self.targets.get(node.output)) is None:
            self.results[node.output] = rows
            return result
        counts = (target > node.clip[0]) & (target < node.clip[1])
        shift = _typical(torch.where(counts, target - rows, torch.nan))
        shift = self.shifts[node.output] = torch.where(counts.sum(0) >= _LEAST_POSITIONS, shift, 0)
        return result.add_(shift.reshape(-1, *[1] * (result.ndim - 1 - features)))


def _typical(errors: torch.Tensor) -> torch.Tensor:
    """A mean with outliers pulled in: a plain one would spread a few large errors over every pixel."""
    median = errors.nanmedian(0).values
    reach = _OUTLIER * (errors - median).abs().nanmedian(0).values
    return errors.clamp(median - reach, median + reach).nanmean(0)


def layer_results(graph: Graph, inputs: Sequence[np.ndarray]) -> dict[str, torch.Tensor]:
    executor = _Centring(graph, {})
    executor.predict(inputs)
    return executor.results


def correct_biases(graph: Graph, inputs: Sequence[np.ndarray], float_results: dict[str, torch.Tensor]) -> Graph:
    executor, graph = _Centring(graph, float_results), graph.copy()
    executor.predict(inputs)
    for index, node in enumerate(graph.nodes):
        if node.output in executor.shifts:
            graph.module = node.module
            bias = graph.constant(graph[node.inputs[2]].values + executor.shifts[node.output].numpy())
            graph.nodes[index] = replace(node, inputs=(*node.inputs[:2], bias))
    return graph.pruned()
