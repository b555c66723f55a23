"""The TFLite forms of the primitives that have weights."""

from dataclasses import replace
from math import gcd, inf, prod
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edgekit.exporters.encodings import NIBBLE_LEVELS, NIBBLE_OFFSET, has_four_bits, packed_rows
from edgekit.exporters.tflite.builder import PACKED_PRODUCT_VERSIONS, TfliteBuilder, TfliteTensor
from edgekit.exporters.tflite.context import NodeContext
from edgekit.exporters.tflite.layout import CHANNELS_LAST
from edgekit.exporters.tflite.moves import pad, padded_input, sliced
from edgekit.exporters.tflite.weights import Arrange, float_weight, integer_weight, packed_bits
from edgekit.graph import QParams, Shape, Tensor
from edgekit.graph.qparams import INT8_MAX, INT32_MAX, quantize_bias
from edgekit.graph.sizes import is_open


def _weight_and_bias(ctx: NodeContext, arrange: Arrange, scale_axis: int = 0) -> list[TfliteTensor]:
    x, weight, bias = (ctx.graph[name] for name in ctx.node.inputs)
    if x.quantization is None:
        return [float_weight(ctx.builder, weight, arrange, scale_axis), ctx.builder.constant(bias.values)]
    integer_bias = _integer_bias(ctx.builder, bias.values, x.quantization, weight.qparams)
    return [integer_weight(ctx.builder, weight, arrange, scale_axis), integer_bias]


def _integer_bias(b: TfliteBuilder, bias: np.ndarray, x: QParams, weight: QParams) -> TfliteTensor:
    scale = weight.scale.ravel() * x.scale
    return b.constant(quantize_bias(bias, scale, 64 if x.is_16_bit else 32), QParams.symmetric(scale, INT32_MAX))


def conv(ctx: NodeContext, stride: Shape, pads: Shape, dilation: Shape, groups: int) -> TfliteTensor:
    if ctx.input().quantization and (bits := packed_bits(ctx.graph, ctx.node)):
        return _packed_product(ctx, _subsampled(ctx, _im2col(ctx, pads, dilation), stride), bits)
    outputs, _inputs, *kernel = ctx.graph[ctx.node.inputs[1]].shape
    window = tuple(dilation[i] * (kernel[i] - 1) + 1 for i in range(2))
    x, padding = padded_input(ctx, window, stride, pads)
    is_signal = x.shape[1] == x.shape[3] == kernel[0] == 1 and not is_open(x.shape)
    phases = gcd(kernel[1], stride[1]) if is_signal and padding == schema.Padding.VALID and dilation[1] == 1 else 1
    if phases > 1:
        x, stride = _polyphase(ctx.builder, x, phases), (stride[0], stride[1] // phases)
    options: dict[str, Any] = {
        "padding": padding,
        "fusedActivationFunction": ctx.fuse_clip(),
        "strideH": stride[0],
        "strideW": stride[1],
        "dilationHFactor": dilation[0],
        "dilationWFactor": dilation[1],
    }
    if ctx.graph.is_depthwise(ctx.node):
        inputs = [x, *_weight_and_bias(ctx, lambda w: w.transpose(1, 2, 3, 0), scale_axis=3)]
        depthwise = schema.DepthwiseConv2DOptionsT(depthMultiplier=outputs // groups, **options)
        version = 2 if max(dilation) > 1 else 1
        return ctx.builder.operator("DEPTHWISE_CONV_2D", inputs, ctx.result(), depthwise, version)

    def arrange(weight: np.ndarray) -> np.ndarray:
        return weight.transpose(CHANNELS_LAST).reshape(outputs, kernel[0], kernel[1] // phases, -1)

    inputs = [x, *_weight_and_bias(ctx, arrange)]
    version = 7 if inputs[1].dtype == "int4" else 6 if groups > 1 else 1
    return ctx.builder.operator("CONV_2D", inputs, ctx.result(), schema.Conv2DOptionsT(**options), version)


def _im2col(ctx: NodeContext, pads: Shape, dilation: Shape) -> TfliteTensor:
    """Give each position of the filter its inputs as channels, in the order of an OHWI weight."""
    b, x, kernel = ctx.builder, ctx.input(), ctx.graph[ctx.node.inputs[1]].shape[2:]
    if any(pads):
        x = pad(b, x, [(0, 0), (pads[0], pads[2]), (pads[1], pads[3]), (0, 0)])
    for axis in (2, 1):
        offsets = [tap * dilation[axis - 1] for tap in range(kernel[axis - 1])]
        if len(offsets) > 1:
            length = x.shape[axis] - offsets[-1]
            x = b.concat([sliced(b, x, axis, offset, offset + length) for offset in offsets], 3)
    return x


def _subsampled(ctx: NodeContext, x: TfliteTensor, stride: Shape) -> TfliteTensor:
    """Take the pixels that a strided conv reads, by a depthwise conv of ones. XNNPACK has no slice with a step."""
    if max(stride) == 1:
        return x
    assert x.quantization
    b, channels, one = ctx.builder, x.shape[3], QParams.symmetric(1, INT8_MAX)
    weight = b.constant(np.ones((1, 1, 1, channels), np.int8), one)
    inputs = [x, weight, _integer_bias(b, np.zeros(channels), x.quantization, one)]
    options = schema.DepthwiseConv2DOptionsT(schema.Padding.VALID, stride[1], stride[0], depthMultiplier=1)
    return b.operator("DEPTHWISE_CONV_2D", inputs, b.like(x, (*ctx.shape[:3], channels)), options)


def _packed_product(ctx: NodeContext, x: TfliteTensor, bits: int) -> TfliteTensor:
    """Multiply along the last axis by int4 or int2 weights. The kernel quantizes floats, each row by its own range."""
    b, (weight, bias) = ctx.builder, (ctx.graph[name] for name in ctx.node.inputs[1:])
    missing = -x.shape[-1] % (8 // bits)  # XNNPACK needs whole bytes in each row
    if missing:
        x = pad(b, x, [*[(0, 0)] * (len(x.shape) - 1), (0, missing)])
    rows = np.moveaxis(weight.quantized_values, 1, -1).reshape(weight.shape[0], -1)
    inputs = [
        x,
        b.packed_constant(np.pad(rows, ((0, 0), (0, missing))), bits, weight.qparams),
        _integer_bias(b, bias.values, x.quantization, weight.qparams) if x.quantization else b.constant(bias.values),
    ]
    options = schema.FullyConnectedOptionsT(
        ctx.fuse_clip(), keepNumDims=True, asymmetricQuantizeInputs=x.quantization is None
    )
    return b.operator("FULLY_CONNECTED", inputs, ctx.result(), options, PACKED_PRODUCT_VERSIONS[bits])


def _polyphase(b: TfliteBuilder, signal: TfliteTensor, phases: int) -> TfliteTensor:
    """Make neighbouring samples the channels of one pixel. XNNPACK pads each tap's channels, and so wastes most of its
    work on a single one, as in a spectrogram."""
    batch, _, length, _ = signal.shape
    whole = sliced(b, signal, 2, 0, length - length % phases) if length % phases else signal
    return b.reshape(whole, (batch, 1, length // phases, phases))


def linear(ctx: NodeContext) -> TfliteTensor:
    b, x = ctx.builder, ctx.input()
    has_float_result = ctx.graph[ctx.node.output].quantization is None
    if x.quantization and (bits := packed_bits(ctx.graph, ctx.node)):
        operand = b.operator("DEQUANTIZE", [x], b.tensor(x.shape, "float32")) if has_float_result else x
        return _packed_product(ctx, operand, bits)
    if x.quantization and has_float_result:
        weight, bias = (ctx.graph[name] for name in ctx.node.inputs[1:])
        pixels = b.reshape(x, (1, prod(x.shape[:-1]), 1, x.shape[-1]))
        real = b.operator("DEQUANTIZE", [pixels], b.tensor(pixels.shape, "float32"))
        return b.reshape(_hybrid_conv(b, real, weight, bias, ctx.fuse_clip()), ctx.shape)
    keeps_axes = is_open(x.shape[:-1])  # which spares computing the shape to return to
    rows = x if keeps_axes else b.reshape(x, (prod(x.shape[:-1]), x.shape[-1]))
    inputs = [rows, *_weight_and_bias(ctx, lambda w: w)]
    options = schema.FullyConnectedOptionsT(fusedActivationFunction=ctx.fuse_clip(), keepNumDims=keeps_axes)
    result = ctx.result((*rows.shape[:-1], ctx.shape[-1]))
    return b.reshape(b.operator("FULLY_CONNECTED", inputs, result, options, 5 if keeps_axes else 1), ctx.shape)


def dynamic_linear(ctx: NodeContext, per_row: bool) -> TfliteTensor:
    """Each row gets its own range in any case, which is never the coarser."""
    if bits := packed_bits(ctx.graph, ctx.node):
        return _packed_product(ctx, ctx.input(), bits)
    weight, bias = (ctx.graph[name] for name in ctx.node.inputs[1:])
    return dynamic_product(ctx.builder, ctx.input(), weight, bias, ctx.fuse_clip())


def dynamic_product(
    b: TfliteBuilder, x: TfliteTensor, weight: Tensor, bias: Tensor, activation: int = 0
) -> TfliteTensor:
    """Multiply rows of floats by an int8 matrix. The kernel finds a range for each sample, so each row is made one."""
    rows = b.reshape(x, (prod(x.shape[:-1]), 1, 1, x.shape[-1]))
    return b.reshape(_hybrid_conv(b, rows, weight, bias, activation), (*x.shape[:-1], weight.shape[0]))


def _hybrid_conv(b: TfliteBuilder, x: TfliteTensor, weight: Tensor, bias: Tensor, activation: int) -> TfliteTensor:
    """Multiply float NHWC pixels by an int8 matrix. The kernel quantizes them, and gives floats.

    FULLY_CONNECTED does that with a scale for each output only from TensorFlow Lite 2.17. XNNPACK runs both alike.
    """
    scale = weight.qparams.scale.copy()
    if np.ptp(scale) == 0:  # tflite-runtime 2.14 misreads equal scales as a single one
        scale[0] = np.nextafter(scale[0], np.float32(inf))
        weight = replace(weight, quantization=replace(weight.qparams, scale=scale))
    inputs = [x, integer_weight(b, weight, lambda w: w[:, None, None], 0), b.constant(bias.values)]
    options = schema.Conv2DOptionsT(schema.Padding.VALID, 1, 1, activation)
    return b.operator("CONV_2D", inputs, b.like(x, (*x.shape[:3], len(scale))), options, version=5)


def embedding(ctx: NodeContext) -> TfliteTensor:
    """EMBEDDING_LOOKUP would do this in one operator, but with a scale for each row only from TensorFlow Lite 2.18."""
    b, table = ctx.builder, ctx.graph[ctx.node.inputs[0]]
    indices = ctx.layout.read(ctx.node.inputs[1])
    stored = packed_rows(table) if has_four_bits(table) else table.quantized_values
    rows = b.cast(b.gather(b.constant(stored), indices), "float32")
    if has_four_bits(table):
        high = b.arithmetic("floor", b.arithmetic("mul", rows, 1 / NIBBLE_LEVELS))
        low = b.arithmetic("sub", b.arithmetic("sub", rows, b.arithmetic("mul", high, NIBBLE_LEVELS)), NIBBLE_OFFSET)
        rows = b.concat([low, high], len(indices.shape))
        if table.shape[1] % 2:
            flat = b.reshape(rows, (prod(indices.shape), rows.shape[-1]))
            rows = b.reshape(sliced(b, flat, 1, 0, table.shape[1]), ctx.shape)
    return b.arithmetic("mul", rows, b.gather(b.constant(table.qparams.scale), indices))
