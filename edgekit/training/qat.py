"""Quantization-aware training: fine-tunes a fake-quantized graph's weights and biases.

The quantization parameters stay as post-training quantization chose them, so the trained graph lowers to a file as it
is. Gradients pass through each rounding by the straight-through estimator (Bengio et al., 2013).
"""

from collections import Counter

import numpy as np

from edgekit.errors import InputError
from edgekit.exporters.native.isa import WEIGHT_LIMITS
from edgekit.graph import Graph, Node
from edgekit.graph.qparams import INT8_MAX
from edgekit.graph.weight_limits import NarrowAccumulator
from edgekit.quantize import TrainableConstant, TrainableGraph

_BIAS_LEARNING_RATE_SHARE = 0.1
"""A heuristic: a bias moves by this share of the output's scale for each scale that a weight moves."""


class QuantizedModel(TrainableGraph):
    """A fake-quantized graph as a module with trainable weights and biases, for `edgekit.export(refine=...)`.

    What makes the file small or exact is kept: zeros stay zero, and no quantized weight outgrows its channel's largest.
    Weights that are shared, or that were fitted to a native kernel's narrow accumulator, are not trained. With
    `biases_only`, no weights are. The graph must take any batch size, and it runs on the CPU.
    """

    def __init__(self, graph: Graph, biases_only: bool = False) -> None:
        if graph[graph.inputs[0]].shape[0] > 0:
            raise InputError("quantization-aware training needs a model that takes any batch size")
        layers = [layer for layer in graph.layers() if not layer.synthetic]
        copies = Counter(_stored_weight(graph, layer).tobytes() for layer in layers)
        trainable = {}
        for layer in layers:
            _, weight, bias = layer.inputs
            trainable[bias] = _trainable_bias(graph, layer)
            is_shared = copies[_stored_weight(graph, layer).tobytes()] > 1
            if not (biases_only or is_shared or _fits_accumulator(graph, layer, WEIGHT_LIMITS.accumulator)):
                trainable[weight] = _trainable_weight(graph, layer)
        super().__init__(graph, trainable)


def _trainable_bias(graph: Graph, layer: Node) -> TrainableConstant:
    qparams = graph[layer.output].quantization
    output_scale = qparams.effective_scale if qparams else _row_maxima(graph[layer.inputs[1]].values)
    return TrainableConstant(graph[layer.inputs[2]].values, _BIAS_LEARNING_RATE_SHARE * output_scale.ravel())


def _trainable_weight(graph: Graph, layer: Node) -> TrainableConstant:
    weight, stored = graph[layer.inputs[1]], _stored_weight(graph, layer)
    if weight.quantization is None:  # it moves as fast as it would in int8
        return TrainableConstant(weight.values, _row_maxima(stored) * (1 / INT8_MAX) * (stored != 0))
    scale = weight.quantization.effective_scale
    return TrainableConstant(weight.values, scale * (stored != 0), limit=scale * _row_maxima(stored))


def _row_maxima(weight: np.ndarray) -> np.ndarray:
    return np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True)


def _stored_weight(graph: Graph, layer: Node) -> np.ndarray:
    """Return the values that a file holds, in a type that their sums cannot overflow."""
    return graph[layer.inputs[1]].stored_values.astype(np.float32)


def _fits_accumulator(graph: Graph, layer: Node, accumulator: NarrowAccumulator | None) -> bool:
    weight = graph[layer.inputs[1]]
    if accumulator is None or weight.quantization is None or not accumulator.serves(weight.shape[1]):
        return False
    rows = _stored_weight(graph, layer).reshape(1, weight.shape[0], -1)
    return bool(accumulator.partial_sums(rows, taps=weight.values[0, 0].size).peak.max() <= accumulator.limit)
