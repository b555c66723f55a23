"""The TFLite forms of the primitives that only select and rearrange values."""

from math import prod

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edgekit.exporters.slicing import slice_bounds
from edgekit.exporters.tflite.builder import MAX_KERNEL_RANK, TfliteBuilder, TfliteTensor
from edgekit.exporters.tflite.context import NodeContext
from edgekit.graph import Shape
from edgekit.graph.shuffles import shuffle_groups
from edgekit.graph.sizes import is_open, maximum, typical

_MIN_PIXELS_FOR_TWO_TRANSPOSES = 32
"""A heuristic: from here, a channel shuffle is faster as two large transposes than as one tiny one a pixel."""


def pad(b: TfliteBuilder, x: TfliteTensor, pads: list[tuple[int, int]], with_minimum: bool = False) -> TfliteTensor:
    result = b.like(x, [length + sum(pair) for length, pair in zip(x.shape, pads, strict=True)])
    if with_minimum:
        return b.operator("PADV2", [x, b.integers(pads), b.operand([np.finfo(np.float32).min], x.quantization)], result)
    return b.operator("PAD", [x, b.integers(pads)], result, version=4 if len(pads) > MAX_KERNEL_RANK else 1)


def padded_input(
    ctx: NodeContext, window: Shape, stride: Shape, pads: Shape, with_minimum: bool = False
) -> tuple[TfliteTensor, int]:
    """Return the input and the padding mode. SAME pads more at the end, so PyTorch's padding may need a PAD."""
    x = ctx.input()
    if not any(pads):
        return x, schema.Padding.VALID
    same_size = tuple((x.shape[1 + i] + stride[i] - 1) // stride[i] for i in range(2))
    same_pads = tuple(maximum((same_size[i] - 1) * stride[i] + window[i] - x.shape[1 + i], 0) // 2 for i in range(2))
    if (same_size, same_pads) == (ctx.shape[1:3], pads[:2]):
        return x, schema.Padding.SAME
    top, left, bottom, right = pads
    padded = pad(ctx.builder, x, [(0, 0), (top, bottom), (left, right), (0, 0)], with_minimum)
    return padded, schema.Padding.VALID


def max_pool(ctx: NodeContext, kernel: Shape, stride: Shape, pads: Shape) -> TfliteTensor:
    # Zeros pad as well as −inf where no value is below them, and only they stay on XNNPACK.
    source, qparams = ctx.graph.producers().get(ctx.node.inputs[0]), ctx.input().quantization
    is_non_negative = qparams.zero_point == qparams.qmin if qparams else source is not None and source.clip[0] >= 0
    x, padding = padded_input(ctx, kernel, stride, pads, with_minimum=not is_non_negative)
    options = schema.Pool2DOptionsT(padding, stride[1], stride[0], kernel[1], kernel[0])
    return ctx.builder.operator("MAX_POOL_2D", [x], ctx.result(), options)


def resize(ctx: NodeContext, size: Shape, mode: str, align_corners: bool) -> TfliteTensor:
    b, x = ctx.builder, ctx.input()
    if mode == "nearest":
        # With some factors, such as 41, rounding takes a block's first pixel from the block before. Centres are safe.
        centres = is_open(size)
        options = schema.ResizeNearestNeighborOptionsT(halfPixelCenters=centres)
        return b.operator("RESIZE_NEAREST_NEIGHBOR", [x, b.integers(size)], ctx.result(), options, 3 if centres else 1)
    options = schema.ResizeBilinearOptionsT(alignCorners=align_corners, halfPixelCenters=not align_corners)
    version = 1 if align_corners else 3
    if x.quantization is None or not is_open(size):
        return b.operator("RESIZE_BILINEAR", [x, b.integers(size)], ctx.result(), options, version)
    # XNNPACK takes no open size, and LiteRT's integer kernel rounds the ratio to 10 bits, which shifts the far pixels.
    real = b.operator("DEQUANTIZE", [x], b.tensor(x.shape, "float32"))
    resized = b.operator("RESIZE_BILINEAR", [real, b.integers(size)], b.like(real, ctx.shape), options, version)
    return b.operator("QUANTIZE", [resized], ctx.result())


def slice_axis(ctx: NodeContext, axis: int, start: int, stop: int, step: int) -> TfliteTensor:
    x, axis = ctx.input(), ctx.axis(axis)
    if len(x.shape) > MAX_KERNEL_RANK:
        x = ctx.builder.reshape(x, (prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :])))
        axis = 1
    return ctx.builder.reshape(sliced(ctx.builder, x, axis, start, stop, step), ctx.shape)


def sliced(b: TfliteBuilder, x: TfliteTensor, axis: int, start: int, stop: int, step: int = 1) -> TfliteTensor:
    """XNNPACK takes a SLICE only of fixed lengths, but a STRIDED_SLICE also up to an open end."""

    def on_axis(value: int, elsewhere: Shape) -> Shape:
        return (*elsewhere[:axis], value, *elsewhere[axis + 1 :])

    rank = len(x.shape)
    first, end = slice_bounds(start, stop, x.shape[axis])
    begin = b.integers(on_axis(first, (0,) * rank))
    shape = on_axis((stop - start + step - 1) // step, x.shape)
    if step == 1 and not is_open((start, shape)):
        return b.operator("SLICE", [x, begin, b.integers(shape)], b.like(x, shape))
    # A masked axis is taken to its end, whatever its stop says.
    masked = [other for other in range(rank) if (end is None if other == axis else is_open(x.shape[other]))]
    stops = [
        0 if other in masked else length for other, length in enumerate(on_axis(0 if end is None else end, x.shape))
    ]
    inputs = [x, begin, b.integers(stops), b.integers(on_axis(step, (1,) * rank))]
    options = schema.StridedSliceOptionsT(endMask=sum(1 << other for other in masked))
    return b.operator("STRIDED_SLICE", inputs, b.like(x, shape), options)


def _shuffle(b: TfliteBuilder, x: TfliteTensor, axis: int, groups: int) -> TfliteTensor:
    """Write a channel shuffle as transposes, since XNNPACK has no GATHER."""
    pixels, group_size, inner = prod(x.shape[:axis]), x.shape[axis] // groups, prod(x.shape[axis + 1 :])
    if typical(pixels) < _MIN_PIXELS_FOR_TWO_TRANSPOSES:
        shuffled = b.transpose(b.reshape(x, (pixels, groups, group_size, inner)), (0, 2, 1, 3))
    else:
        columns = b.transpose(b.reshape(x, (pixels * groups, group_size, inner)), (1, 0, 2))
        shuffled = b.transpose(b.reshape(columns, (group_size, pixels, groups * inner)), (1, 0, 2))
    return b.reshape(shuffled, x.shape)


def gather(ctx: NodeContext, axis: int) -> TfliteTensor:
    x, indices = ctx.input(), ctx.node.inputs[1]
    axis = ctx.axis(axis) if len(x.shape) == len(ctx.order) else axis
    groups = shuffle_groups(ctx.graph[indices].data, x.shape[axis])
    if groups:
        return _shuffle(ctx.builder, x, axis, groups)
    return ctx.builder.operator("GATHER", [x, ctx.layout.read(indices)], ctx.result(), schema.GatherOptionsT(axis))


def batch_gather(ctx: NodeContext) -> TfliteTensor:
    options = schema.GatherOptionsT(axis=1, batchDims=1)
    return ctx.builder.operator("GATHER", ctx.inputs(), ctx.result(), options, version=5)


def concat(ctx: NodeContext, axis: int) -> TfliteTensor:
    return ctx.builder.operator(
        "CONCATENATION", ctx.inputs(), ctx.result(), schema.ConcatenationOptionsT(ctx.axis(axis))
    )
