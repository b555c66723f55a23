"""Translations of layers: convs and norms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from edgekit.capture.context import Context, Unsupported, array, translates
from edgekit.capture.terms import Term
from edgekit.graph import Shape, compose


def pair(values: Sequence[int], spatial_axes: int, filler: int) -> Shape:
    """A 1-D operator is a 2-D one on a map of height 1."""
    return (filler, values[0]) if spatial_axes == 1 else (values[0], values[-1])


def as_map(c: Context, x: str, spatial_axes: int) -> str:
    shape = c.shape(x)
    if spatial_axes > 2 or len(shape) != spatial_axes + 2:
        raise Unsupported("only on batches of 1-D or 2-D maps")
    return c.reshape(c.real(x), (*shape[:2], *pair(shape[2:], spatial_axes, 1)))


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
    """On batches of 1-D or 2-D maps, with a weight and bias that do not depend on the input."""
    axes = array(weight).ndim - 2
    x, weight = as_map(c, x, axes), weight if axes == 2 else weight.unsqueeze(2)
    dilation = pair(dilation, axes, 1)
    if isinstance(padding, str):
        total = [d * (k - 1) * (padding == "same") for d, k in zip(dilation, weight.shape[2:], strict=True)]
        pads = (*(n // 2 for n in total), *(n - n // 2 for n in total))
    else:
        pads = pair(padding, axes, 0) * 2
    attrs: dict = {"stride": pair(stride, axes, 1), "pads": pads, "dilation": dilation, "groups": groups}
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
    """On batches of 1-D or 2-D maps, with a weight and bias that do not depend on the input."""
    axes = array(weight).ndim - 2
    y = compose.transposed_conv(
        c.graph,
        as_map(c, x, axes),
        array(weight if axes == 2 else weight.unsqueeze(2)),
        _bias(bias, c.result_shape[1]),
        stride=pair(stride, axes, 1),
        offset=pair(padding, axes, 0),
        extent=pair(c.result_shape[2:], axes, 1),
        dilation=pair(dilation, axes, 1),
        groups=groups,
    )
    return c.reshape(y)


@translates("convolution")
def convolution(c: Context, x: str, weight: Tensor, bias: Tensor | None, *options: Any) -> str:
    """On batches of 1-D or 2-D maps, with a weight and bias that do not depend on the input."""
    stride, padding, dilation, transposed, output_padding, groups = options
    if transposed:
        return conv_transpose(c, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(c, x, weight, bias, stride, padding, dilation, groups)


def _affine(c: Context, x: str, gain: Any, shift: Any, trailing_axes: int) -> str:
    for op, values in (("mul", gain), ("add", shift)):
        if values is not None:
            x = c.elementwise(op, x, array(values).reshape(-1, *[1] * trailing_axes) if trailing_axes else values)
    return x


@translates("batch_norm")
def batch_norm(
    c: Context, x: str, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: Any, eps: float, *__: Any
) -> str:
    """With running statistics."""
    if training:
        raise Unsupported("without running statistics, a sample's output depends on the rest of its batch")
    gain = (variance.double() + eps).rsqrt() * (1 if weight is None else weight)
    return _affine(c, x, gain, (0 if bias is None else bias) - mean * gain, len(c.shape(x)) - 2)


@translates("_native_batch_norm_legit_no_training")
def batch_norm_for_inference(c: Context, x: str, *statistics: Any) -> list[str | None]:
    *parameters, momentum, eps = statistics
    return [batch_norm(c, x, *parameters, False, momentum, eps), None, None]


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
    axes = Term(c, x).axes(range(-len(shape), 0))
    return _affine(c, compose.normalize(c.graph, x, axes, eps), weight, bias, 0)


@translates("rms_norm")
def rms_norm(c: Context, x: str, shape: Shape, weight: Any = None, eps: float | None = None) -> str:
    values, eps = Term(c, x), float(np.finfo(np.float32).eps) if eps is None else eps
    root = ((values * values).reduce("mean", range(-len(shape), 0)) + eps).apply("sqrt")
    return _affine(c, c.real((values * (1.0 / root)).value), weight, None, 0)
