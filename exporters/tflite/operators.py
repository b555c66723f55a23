"""The TFLite form of each primitive.

An entry takes a `NodeContext` and the node's attributes. Its inputs have their axes in the file's order.
"""

from collections.abc import Callable
from itertools import groupby
from math import inf, prod
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edgekit.exporters.tflite import layers, moves
from edgekit.exporters.tflite.builder import MAX_KERNEL_RANK, TfliteTensor
from edgekit.exporters.tflite.context import NodeContext
from edgekit.exporters.tflite.recurrent import write_recurrent
from edgekit.graph import Shape, Tensor
from edgekit.graph.sizes import is_open

_MIN_BROADCAST_CHANNELS = 8
"""A heuristic: with fewer channels than a vector of floats, a per-channel broadcast is mostly overhead."""


def _direct(name: str, options: Callable[..., Any] = lambda: None) -> Callable[..., TfliteTensor]:
    def write(ctx: NodeContext, **attrs: Any) -> TfliteTensor:
        return ctx.builder.operator(name, ctx.inputs(), ctx.result(), options(**attrs))

    return write


def _arithmetic(name: str, options_class: type) -> Callable[..., TfliteTensor]:
    def write(ctx: NodeContext) -> TfliteTensor:
        options, version = options_class(fusedActivationFunction=ctx.fuse_clip()), _arithmetic_version(ctx, name)
        first, second = (ctx.graph[x] for x in ctx.node.inputs)
        if name in ("ADD", "SUB") and first.quantization and first.qparams.is_16_bit:
            options.potScaleInt16 = False  # the scales need not be powers of two
        if ctx.graph.open_sizes and len(ctx.shape) > MAX_KERNEL_RANK and first.shape != second.shape:
            # tflite-runtime 2.14 may run such a file without XNNPACK, and its own kernels abort on this broadcast.
            shape, operands = _with_merged_axes(ctx)
            return ctx.builder.reshape(
                ctx.builder.operator(name, operands, ctx.result(shape), options, version), ctx.shape
            )
        if not (_is_short_channel_vector(ctx, second) and ctx.input().shape == ctx.shape):
            return ctx.builder.operator(name, ctx.inputs(), ctx.result(), options, version)
        # A broadcast restarts its kernel for every pixel. With the constant tiled, it does so once a row.
        batch, height, width, channels = ctx.shape
        rows = (batch, height, width * channels)
        tiled = ctx.builder.operand(np.tile(second.values.ravel(), width), second.quantization)
        inputs = [ctx.builder.reshape(ctx.input(), rows), tiled]
        return ctx.builder.reshape(ctx.builder.operator(name, inputs, ctx.result(rows), options, version), ctx.shape)

    return write


def _is_short_channel_vector(ctx: NodeContext, operand: Tensor) -> bool:
    if operand.data is None or len(ctx.shape) != 4 or is_open(ctx.shape[2]) or sum(map(is_open, ctx.shape)) > 1:
        return False
    return operand.size == operand.shape[ctx.order[-1]] and 1 < operand.size < _MIN_BROADCAST_CHANNELS


def _arithmetic_version(ctx: NodeContext, name: str) -> int:
    """A multiplier of 1 or more, and a broadcast over five axes, each came in a later version."""
    first, second, result = (ctx.graph[x] for x in (*ctx.node.inputs, ctx.node.output))
    if name == "MUL" and first.quantization:
        return 3 if first.qparams.scale * second.qparams.scale >= result.qparams.scale else 2
    if len(ctx.shape) > MAX_KERNEL_RANK and first.shape != second.shape:
        return {"SUB": 3, "DIV": 2}.get(name, 1)
    return 1


def _min_or_max(name: str) -> Callable[..., TfliteTensor]:
    """The integer kernels ignore scales, so the operands are first requantized to the result's."""

    def write(ctx: NodeContext) -> TfliteTensor:
        result = ctx.result()

        def requantized(x: TfliteTensor) -> TfliteTensor:
            if x.quantization is None or result.quantization is None or x.quantization.equals(result.quantization):
                return x
            return ctx.builder.operator("QUANTIZE", [x], ctx.builder.like(result, x.shape))

        return ctx.builder.operator(name, [requantized(ctx.input(0)), requantized(ctx.input(1))], result)

    return write


def _comparison(name: str) -> Callable[..., TfliteTensor]:
    def write(ctx: NodeContext) -> TfliteTensor:
        truth = ctx.builder.operator(name, ctx.inputs(), ctx.builder.tensor(ctx.shape, "bool"))
        return ctx.builder.operator("CAST", [truth], ctx.result())

    return write


def _select(ctx: NodeContext) -> TfliteTensor:
    shape, operands = _with_merged_axes(ctx) if len(ctx.shape) > MAX_KERNEL_RANK else (ctx.shape, ctx.inputs())
    truth = ctx.builder.operator("CAST", operands[:1], ctx.builder.tensor(operands[0].shape, "bool"))
    return ctx.builder.reshape(ctx.builder.operator("SELECT_V2", [truth, *operands[1:]], ctx.result(shape)), ctx.shape)


def _with_merged_axes(ctx: NodeContext) -> tuple[Shape, list[TfliteTensor]]:
    """Return the result's shape and the operands, once neighbouring axes that broadcast alike have become one."""
    result, operands = ctx.shape, ctx.inputs()

    def broadcast_pattern(axis: int) -> list[bool]:
        return [x.shape[axis] != 1 for x in operands]

    def merged(shape: Shape) -> Shape:
        return tuple(prod(shape[axis] for axis in run) for run in runs)

    long_axes = [axis for axis, length in enumerate(result) if length != 1]
    runs = [list(run) for _, run in groupby(long_axes, broadcast_pattern)] or [[0]]
    return merged(result), [ctx.builder.reshape(x, merged(x.shape)) for x in operands]


def _reduction(name: str) -> Callable[..., TfliteTensor]:
    def write(ctx: NodeContext, axes: Shape) -> TfliteTensor:
        inputs = [ctx.input(), ctx.builder.integers(sorted(map(ctx.axis, axes)))]
        return ctx.builder.operator(name, inputs, ctx.result(), schema.ReducerOptionsT(keepDims=True))

    return write


def _convert(ctx: NodeContext) -> TfliteTensor:
    x, result = ctx.input(), ctx.result()
    version = 2 if result.dtype == "int16" else 1
    return ctx.builder.operator("QUANTIZE" if result.quantization else "DEQUANTIZE", [x], result, version=version)


def _silu(ctx: NodeContext) -> TfliteTensor:
    gate = ctx.builder.operator("LOGISTIC", [ctx.input()], ctx.result())
    return ctx.builder.operator("MUL", [ctx.input(), gate], ctx.result(), schema.MulOptionsT())


def _range(ctx: NodeContext, start: int, length: int) -> TfliteTensor:
    return ctx.builder.arithmetic("mul", ctx.builder.float_range(start, start + length), ctx.input())


def _top_k(ctx: NodeContext, k: int) -> TfliteTensor:
    x = ctx.input()
    ctx.builder.operator("TOPK_V2", [x, ctx.builder.integers(k)], ctx.builder.like(x, ctx.shape))
    return ctx.builder.add_output(ctx.result())


def _nms(ctx: NodeContext, k: int, max_iou: float) -> TfliteTensor:
    """The kernel takes one sample. The scores count down, since it leaves the order of equal ones open."""
    b, count = ctx.builder, ctx.input().shape[1]
    boxes, scores = b.reshape(ctx.input(), (count, 4)), b.float_range(count, 0, -1)
    # It also drops a box whose IoU equals the threshold, so that is the next float up. A subnormal may count as 0.
    threshold = max(np.nextafter(np.float32(max_iou), np.float32(inf)), np.finfo(np.float32).tiny)
    inputs = [boxes, scores, b.integers(k), b.operand(threshold, None), b.operand(0, None)]
    indices = b.operator("NON_MAX_SUPPRESSION_V4", inputs, ctx.result((k,)))
    b.add_output(b.tensor((), "int32"))  # their number, which is always k
    return b.reshape(indices, ctx.shape)


def apply_remaining_clip(ctx: NodeContext, x: TfliteTensor) -> TfliteTensor:
    for name, bound in zip(("MAXIMUM", "MINIMUM"), ctx.clip, strict=True):
        if np.isfinite(bound):
            limit = ctx.builder.operand([bound] if x.shape else bound, x.quantization)
            x = ctx.builder.operator(name, [x, limit], ctx.builder.like(x))
    return x


OPERATORS: dict[str, Callable[..., TfliteTensor]] = {
    "conv": layers.conv,
    "linear": layers.linear,
    "dynamic_linear": layers.dynamic_linear,
    "recurrent": write_recurrent,
    "matmul": _direct("BATCH_MATMUL", schema.BatchMatMulOptionsT),
    "add": _arithmetic("ADD", schema.AddOptionsT),
    "sub": _arithmetic("SUB", schema.SubOptionsT),
    "mul": _arithmetic("MUL", schema.MulOptionsT),
    "div": _arithmetic("DIV", schema.DivOptionsT),
    "maximum": _min_or_max("MAXIMUM"),
    "minimum": _min_or_max("MINIMUM"),
    "less": _comparison("LESS"),
    "equal": _comparison("EQUAL"),
    "select": _select,
    "clip": NodeContext.input,
    "convert": _convert,
    "cast": lambda ctx, dtype: ctx.builder.cast(ctx.input(), dtype),
    "leaky_relu": _direct("LEAKY_RELU", lambda slope: schema.LeakyReluOptionsT(slope)),
    "hardswish": _direct("HARD_SWISH"),
    "silu": _silu,
    "gelu": _direct("GELU", schema.GeluOptionsT),
    "sigmoid": _direct("LOGISTIC"),
    "tanh": _direct("TANH"),
    "exp": _direct("EXP"),
    "log": _direct("LOG"),
    "sqrt": _direct("SQRT"),
    "sin": _direct("SIN"),
    "cos": _direct("COS"),
    "abs": _direct("ABS"),
    "floor": _direct("FLOOR"),
    "mean": _reduction("MEAN"),
    "sum": _reduction("SUM"),
    "amax": _reduction("REDUCE_MAX"),
    "softmax": _direct("SOFTMAX", lambda: schema.SoftmaxOptionsT(1.0)),
    "max_pool": moves.max_pool,
    "resize": moves.resize,
    "depth_to_space": _direct("DEPTH_TO_SPACE", lambda block: schema.DepthToSpaceOptionsT(block)),
    "concat": moves.concat,
    "slice": moves.slice_axis,
    "pad": lambda ctx, pads: moves.pad(ctx.builder, ctx.input(), [pads[axis] for axis in ctx.order]),
    "gather": moves.gather,
    "embedding": layers.embedding,
    "range": _range,
    "batch_gather": moves.batch_gather,
    "top_k": _top_k,
    "nms": _nms,
}
