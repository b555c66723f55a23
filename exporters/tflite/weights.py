"""How a layer's weight is stored. Whatever decodes it must leave the layer on XNNPACK."""

from collections.abc import Callable

import numpy as np

from edgekit.exporters.tflite.builder import Builder, Value
from edgekit.graph import Tensor

Arrange = Callable[[np.ndarray], np.ndarray]
"""From PyTorch's order of a weight's axes to the operator's."""


def integer_weight(builder: Builder, weight: Tensor, arrange: Arrange, scale_axis: int) -> Value:
    return builder.constant(arrange(weight.grid.quantize(weight.values)), weight.quant, scale_axis)


def float_weight(builder: Builder, weight: Tensor, arrange: Arrange, scale_axis: int) -> Value:
    if weight.quant is None:
        return builder.constant(arrange(weight.values))
    codes = integer_weight(builder, weight, arrange, scale_axis)
    return builder.operator("DEQUANTIZE", [codes], builder.tensor(codes.shape, "float32"), version=5)
