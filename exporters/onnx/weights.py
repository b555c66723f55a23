"""How a layer's weight is stored. Whatever decodes it must be folded away when the runtime loads the file."""

import numpy as np

from edgekit.exporters.onnx.builder import Builder
from edgekit.graph import Tensor


def integer_weight(builder: Builder, weight: Tensor) -> str:
    """The int8 codes."""
    return builder.constant(weight.grid.quantize(weight.values))


def float_weight(builder: Builder, weight: Tensor) -> str:
    if weight.quant is None:
        return builder.constant(weight.values)
    # Not DequantizeLinear, which ONNX Runtime would repeat on every run.
    codes = builder.cast(integer_weight(builder, weight), np.float32)
    return builder.node("Mul", codes, builder.constant(weight.quant.scale))
