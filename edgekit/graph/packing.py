"""Which layers a TFLite file can store in fewer than 8 bits. The quantizer and the exporter both go by this."""

import numpy as np

from edgekit.graph.ir import Graph, Node

_MIN_PACKED_WEIGHTS = 1024
"""A heuristic: a smaller layer would save too little to ask for a newer runtime."""


def xnnpack_bits(graph: Graph, layer: Node) -> tuple[int, ...]:
    """XNNPACK reads packed weights only in FULLY_CONNECTED, which can stand for a linear layer or a 1×1 conv."""
    is_pointwise = all(length == 1 for length in graph[layer.inputs[1]].shape[2:])
    return (2, 4) if is_pointwise and _is_large_and_ungrouped(graph, layer) else ()


def micro_bits(graph: Graph, layer: Node) -> tuple[int, ...]:
    """TFLite Micro reads int4 with a scale for each output only in convs, which can stand for linear layers too."""
    return (4,) if _is_large_and_ungrouped(graph, layer) else ()


def fewest_bits(values: np.ndarray, widths: tuple[int, ...]) -> int | None:
    """Return the least of these widths whose signed integers hold all the values. Mere zeros are not worth packing."""
    low, high = int(values.min()), int(values.max())
    fitting = [bits for bits in widths if -(2 ** (bits - 1)) <= low and high < 2 ** (bits - 1)]
    return min(fitting) if fitting and (low or high) else None


def _is_large_and_ungrouped(graph: Graph, layer: Node) -> bool:
    return graph[layer.inputs[1]].size >= _MIN_PACKED_WEIGHTS and layer.attrs.get("groups", 1) == 1
