"""Translations of layers: convs, linear layers, norms and pooling."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from edgekit.capture.context import Context, Unsupported, Value, array, translates
from edgekit.graph import Shape, compose


def _pair(values: Sequence[int], spatial_axes: int, filler: int) -> Shape:
    """A 1-D operator is a 2-D one on a map of height 1."""
    return (filler, values[0]) if spatial_axes == 1 else (values[0], values[-1])


def _as_map(c: Context, x: str, spatial_axes: int) -> str:
    shape = c.shape(x)
    if spatial_axes > 2 or len(shape) != spatial_axes + 2:
        raise Unsupported("only on batches of 1-D or 2-D maps")
    return c.reshape(c.real(x), (*shape[:2], *_pair(shape[2:], spatial_axes, 1)))


def _bias(bias: Tensor | None, channels: int) -> np.ndarray:
    return np.zeros(channels) if bias is None else array(bias)


@translates("conv1d", "conv2d")
def conv(
    c: Context,
    x: str,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> str:
    axes = array(weight).ndim - 2
    x, weight = _as_map(c, x, axes), weight if axes == 2 else weight.unsqueeze(2)
    dilation = _pair(dilation, axes, 1)
    if isinstance(padding, str):
        total = [d * (k - 1) * (padding == "same") for d, k in zip(dilation, weight.shape[2:], strict=True)]
        pads = (*(n // 2 for n in total), *(n - n // 2 for n in total))
    else:
        pads = _pair(padding, axes, 0) * 2
    attrs: dict = {"stride": _pair(stride, axes, 1), "pads": pads, "dilation": dilation, "groups": groups}
    return c.reshape(c.graph.add("conv", x, c.weight(weight), _bias(bias, len(weight)), **attrs))


@translates("conv_transpose1d", "conv_transpose2d")
def conv_transpose(
    c: Context,
    x: str,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    output_padding: Sequence[int] = (0,),
    groups: int = 1,
    dilation: Sequence[int] = (1,),
) -> str:
    axes = array(weight).ndim - 2
    y = compose.transposed_conv(
        c.graph,
        _as_map(c, x, axes),
        array(weight if axes == 2 else weight.unsqueeze(2)),
        _bias(bias, c.result_shape[1]),
        stride=_pair(stride, axes, 1),
        offset=_pair(padding, axes, 0),
        extent=_pair(c.result_shape[2:], axes, 1),
        dilation=_pair(dilation, axes, 1),
        groups=groups,
    )
    return c.reshape(y)


@translates("convolution")
def convolution(c: Context, x: str, weight: Tensor, bias: Tensor | None, *options: Any) -> str:
    stride, padding, dilation, transposed, output_padding, groups = options
    if transposed:
        return conv_transpose(c, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(c, x, weight, bias, stride, padding, dilation, groups)


@translates("linear")
def linear(c: Context, x: str, weight: Tensor, bias: Tensor | None = None) -> str:
    return c.graph.add("linear", c.real(x), c.weight(weight), _bias(bias, len(weight)))


@translates("matmul", "mm", "bmm")
def matmul(c: Context, a: Value, b: Value) -> str:
    if min(len(c.shape(a)), len(c.shape(b))) < 2:
        raise Unsupported("on vectors")
    if isinstance(a, str) and isinstance(b, Tensor) and b.ndim == 2:
        return linear(c, a, b.T)
    rank = len(c.result_shape)
    return c.graph.add("matmul", *(compose.with_rank(c.graph, c.real(x), rank) for x in (a, b)))


def _affine(c: Context, x: str, gain: Any, shift: Any, trailing_axes: int) -> str:
    for op, values in (("mul", gain), ("add", shift)):
        if values is not None:
            x = c.graph.add(op, x, array(values).reshape(*values.shape, *[1] * trailing_axes))
    return x


@translates("batch_norm")
def batch_norm(
    c: Context, x: str, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: Any, eps: float, *__: Any
) -> str:
    if training:
        raise Unsupported("without running statistics, a sample's output depends on the rest of its batch")
    gain = (variance.double() + eps).rsqrt() * (1 if weight is None else weight)
    # One dimension is a map of height 1 here too, so that the norm meets the conv that made it.
    x = _as_map(c, x, 1) if len(c.shape(x)) == 3 else x
    return c.reshape(_affine(c, x, gain, (0 if bias is None else bias) - mean * gain, len(c.shape(x)) - 2))


@translates("_native_batch_norm_legit_no_training")
def batch_norm_for_inference(c: Context, x: str, *statistics: Any) -> list[str]:
    *parameters, momentum, eps = statistics
    c.result = c.result[0]
    return [batch_norm(c, x, *parameters, False, momentum, eps)]


@translates("instance_norm")
def instance_norm(
    c: Context, x: str, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, _: Any, eps: float, *__: Any
) -> str:
    if not own:
        return batch_norm(c, x, weight, bias, mean, variance, False, None, eps)
    rank = len(c.shape(x))
    return _affine(c, compose.normalize(c.graph, x, tuple(range(2, rank)), eps), weight, bias, rank - 2)


@translates("group_norm")
def group_norm(
    c: Context, x: str, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> str:
    batch, *rest = c.shape(x)
    grouped = c.reshape(x, (batch, groups, int(np.prod(rest)) // groups))
    return _affine(c, c.reshape(compose.normalize(c.graph, grouped, (2,), eps)), weight, bias, len(rest) - 1)


@translates("layer_norm")
def layer_norm(
    c: Context, x: str, shape: Shape, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> str:
    rank = len(c.shape(x))
    return _affine(c, compose.normalize(c.graph, x, tuple(range(rank - len(shape), rank)), eps), weight, bias, 0)


def _pool_windows(
    c: Context, x: str, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> tuple[str, Shape, Shape, Shape]:
    """The map, kernel, stride and pads. Pads after the map grow to give `ceil_mode` its last window."""
    axes = len(c.result_shape) - 2
    x, before = _as_map(c, x, axes), _pair(padding, axes, 0)
    kernel, stride, windows = (_pair(v, axes, 1) for v in (kernel, stride or kernel, c.result_shape[2:]))
    reach = [(windows[i] - 1) * stride[i] + kernel[i] - before[i] - c.shape(x)[2 + i] for i in range(2)]
    return x, kernel, stride, (*before, *(max(pair) for pair in zip(before, reach, strict=True)))


@translates("max_pool1d", "max_pool2d")
def max_pool(
    c: Context, x: str, kernel: Shape, stride: Shape = (), padding: Shape = (0,), dilation: Shape = (1,), _: Any = None
) -> str:
    if max(dilation) > 1:
        raise Unsupported("with dilation")
    x, kernel, stride, pads = _pool_windows(c, x, kernel, stride, padding)
    return c.reshape(c.graph.add("max_pool", x, kernel=kernel, stride=stride, pads=pads))


@translates("avg_pool1d", "avg_pool2d")
def avg_pool(
    c: Context,
    x: str,
    kernel: Shape,
    stride: Shape = (),
    padding: Shape = (0,),
    _: Any = None,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> str:
    x, kernel, stride, pads = _pool_windows(c, x, kernel, stride, padding)
    counted = pads if divisor_override else pads[:2] * 2 if count_include_pad else (0, 0, 0, 0)
    y = compose.average_pool(c.graph, x, kernel, stride, pads, counted)
    return c.reshape(c.graph.add("mul", y, kernel[0] * kernel[1] / divisor_override) if divisor_override else y)


@translates("adaptive_avg_pool1d", "adaptive_avg_pool2d", "_adaptive_avg_pool2d")
def adaptive_avg_pool(c: Context, x: str, size: Shape) -> str:
    extent = c.shape(x)[2:]
    if any(length % windows for length, windows in zip(extent, size, strict=True)):
        raise Unsupported("where the output size does not divide the input's")
    kernel = tuple(length // windows for length, windows in zip(extent, size, strict=True))
    return x if max(kernel) == 1 else avg_pool(c, x, kernel)
