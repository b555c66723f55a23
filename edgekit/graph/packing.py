"""What the stock formats can store in fewer bits. The quantizer and the exporters both go by this."""

from math import prod

import numpy as np

from edgekit.graph.ir import Graph, Node

_MIN_PACKED_WEIGHTS = 1024
"""A heuristic: a smaller layer would save too little to ask for a newer runtime."""
_MIN_OUTPUTS_FOR_IM2COL = 256
"""For each input pixel. On a Zen 5, the copies slowed a 3×3 conv by 42% with 64 outputs, 8% with 256, 3% with 512."""


def xnnpack_bits(graph: Graph, layer: Node) -> tuple[int, ...]:
    """XNNPACK reads packed weights only in FULLY_CONNECTED, which can stand for a linear layer or a 1×1 conv.

    With each pixel's neighbours copied side by side (im2col), it can stand for a larger filter too.
    """
    outputs, _, *kernel = graph[layer.inputs[1]].shape
    is_fast = prod(kernel) == 1 or outputs >= _MIN_OUTPUTS_FOR_IM2COL * prod(layer.attrs["stride"])
    return (2, 4) if is_fast and _is_large_and_ungrouped(graph, layer) else ()


def micro_bits(graph: Graph, layer: Node) -> tuple[int, ...]:
    """TFLite Micro reads int4 with a scale for each output only in convs, which can stand for linear layers too."""
    return (4,) if _is_large_and_ungrouped(graph, layer) else ()


def fewest_bits(values: np.ndarray, widths: tuple[int, ...]) -> int | None:
    """Return the least of these widths whose signed integers hold all the values. Mere zeros are not worth packing."""
    low, high = int(values.min()), int(values.max())
    fitting = [bits for bits in widths if -(2 ** (bits - 1)) <= low and high < 2 ** (bits - 1)]
    return min(fitting) if fitting and (low or high) else None


def scaled_float16(values: np.ndarray) -> tuple[np.ndarray, np.float32]:
    """Round values to float16, after dividing them by the power of two that suits its range. Return both."""
    factor = np.float32(2.0 ** (np.frexp(float(np.abs(values).max()))[1] - 15))
    return (values.astype(np.float64) / factor).astype(np.float16), factor


def rounded_to_float16(values: np.ndarray) -> np.ndarray:
    """Return the float32 values that `scaled_float16` keeps."""
    halves, factor = scaled_float16(values)
    return halves.astype(np.float32) * factor


def _is_large_and_ungrouped(graph: Graph, layer: Node) -> bool:
    return graph[layer.inputs[1]].size >= _MIN_PACKED_WEIGHTS and layer.attrs.get("groups", 1) == 1
