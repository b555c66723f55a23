"""Empirical bias correction (Nagel et al., Data-Free Quantization, 2019).

    bias += mean(float layer's result − quantized layer's result),    both before the layer's clip

Rounding an activation that many pixels share shifts a whole channel, which no analysis of the weights can foresee. So
the quantized graph is run, and each layer is corrected before the next one sees its output. The mean leaves out
clipped positions, is weighted by the gradient, and is then shrunk: `calibration.layer_means` has the formula, and why
it departs from the paper.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from edgekit.graph import Graph
from edgekit.graph.passes import graph_pass
from edgekit.quantize.calibration.layer_means import WeightedLayerMean
from edgekit.quantize.calibration.statistics import Statistics
from edgekit.quantize.executor import Executor


@graph_pass
def correct_biases(graph: Graph, statistics: Statistics, keep_exact: Collection[str]) -> Graph:
    """Correct every layer that some rounding reaches, but for those in `keep_exact`."""
    read_rounded = (node.output for node in graph.nodes if any(graph[x].quantization for x in node.inputs))
    after_rounding = graph.downstream(read_rounded)
    means = {x: mean for x, mean in statistics.layer_means.items() if x in after_rounding and x not in keep_exact}
    shifts = _find_shifts(graph, statistics.bias_batches, means)
    graph = graph.copy()
    for index, node in enumerate(graph.nodes):
        if node.output in shifts:
            graph.module = node.module
            bias = graph.constant(graph[node.inputs[2]].values + shifts[node.output].numpy())
            graph.nodes[index] = replace(node, inputs=(*node.inputs[:2], bias))
    return graph.pruned()


def _find_shifts(
    graph: Graph, batches: Sequence[Sequence[np.ndarray]], means: Mapping[str, WeightedLayerMean]
) -> dict[str, torch.Tensor]:
    """Run all batches through the graph side by side, one node at a time, so that one pass corrects every layer."""
    executor, shifts = Executor(graph), {}
    nodes = graph.needed(list(means))
    last_consumer = {x: node for node in nodes for x in node.inputs}
    feeds = [dict(zip(graph.inputs, map(torch.tensor, batch), strict=True)) for batch in batches]
    values_by_batch = [executor.prepare(feed) for feed in feeds]
    for node in nodes:
        results = [executor.compute(node, values) for values in values_by_batch]  # not yet clipped or rounded
        if node.output in means:
            shift = shifts[node.output] = means[node.output].bias_shift(results)
            results = [result.add_(shift[:, None, None] if node.op == "conv" else shift) for result in results]
        for values, result in zip(values_by_batch, results, strict=True):
            values[node.output] = executor.clip_and_quantize(node, result)
            for name in node.inputs:
                if last_consumer[name] is node:
                    values.pop(name, None)
    return shifts
