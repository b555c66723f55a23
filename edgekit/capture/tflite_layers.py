"""TFLite's convs, pooling, resizing, matrix products and recurrent layers, as torch operators."""

import struct
from collections.abc import Sequence
from math import gcd, inf, prod
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor
from torch.nn import functional as F

from edgekit.capture import limits
from edgekit.capture.recurrent import recurrent_layer
from edgekit.capture.tflite_arithmetic import with_fused_activation
from edgekit.capture.tflite_node import TO_NCHW, Layout, TfliteNode, Value, implements, is_fixed_at

Pads = list[tuple[Any, Any]]
"""Before and after the height, and then the width."""

_SAME_IN_C_STRUCT = 1
"""`kTfLitePaddingSame`. The C enumeration differs from the schema's."""
_MAX_TERMS_OF_MEAN, _AVERAGED_BLOCK = 256, 4
"""Heuristics. A pass over blocks costs about what it spares the mean."""
_KERAS_CELL_CLIP = 10
"""What TensorFlow's converter gives every LSTM, though Keras itself clips nothing."""


def _window_pads(x: Tensor, windows: Sequence[int], strides: Sequence[int], padding: int) -> Pads:
    """SAME padding gives ⌈length / stride⌉ outputs, and has its larger half at the end."""
    if min(*windows, *strides) < 1:
        raise ValueError(f"a window of {list(windows)} has the strides {list(strides)}")
    pads: Pads = []
    for length, window, stride in zip(x.shape[2:], windows, strides, strict=True):
        total: Any = window - 1 if padding == schema.Padding.SAME else 0
        if total and stride > 1:
            total = (length - 1) // stride * stride + window - length
            total = torch.sym_max(total, 0) if window < stride else total
        pads.append((total // 2, total - total // 2))
    return pads


def _is_symmetric(pads: Pads) -> bool:
    return all(isinstance(before, int) and is_fixed_at(after, before) for before, after in pads)


def _padded(x: Tensor, pads: Pads, value: float = 0) -> Tensor:
    return F.pad(x, [*pads[1], *pads[0]], value=value)


@implements("CONV_2D", "DEPTHWISE_CONV_2D", layout=Layout.NCHW)
def _conv(node: TfliteNode) -> Any:
    x, options = node.tensor(), node.options
    is_depthwise = node.operator.name == "DEPTHWISE_CONV_2D"
    weight = node.parameter(1).permute((3, 0, 1, 2) if is_depthwise else TO_NCHW)
    strides, dilations = (options.strideH, options.strideW), (options.dilationHFactor, options.dilationWFactor)
    windows = [dilation * (taps - 1) + 1 for dilation, taps in zip(dilations, weight.shape[2:], strict=True)]
    pads = _window_pads(x, windows, strides, options.padding)
    if not _is_symmetric(pads):  # torch's convs pad both sides alike
        x, pads = _padded(x, pads), [(0, 0)] * 2
    groups = int(x.shape[1]) // weight.shape[1]
    return F.conv2d(x, weight, node.parameter(2), strides, [before for before, _ in pads], dilations, groups)


@implements("TRANSPOSE_CONV", layout=Layout.NCHW)
def _transpose_conv(node: TfliteNode) -> Any:
    options, size = node.options, node.numbers(0)[1:3]
    strides, is_same = (options.strideH, options.strideW), options.padding == schema.Padding.SAME
    return _transposed_conv(node.tensor(2), node.parameter(1), node.parameter(3), strides, size, is_same)


@implements("Convolution2DTransposeBias", layout=Layout.NCHW)
def _mediapipe_transpose_conv(node: TfliteNode) -> Any:
    """MediaPipe's custom operator, whose options are the bytes of a `TfLiteTransposeConvParams`."""
    x, weight = node.tensor(), node.parameter(1)
    padding, stride_width, stride_height = struct.unpack_from("<3i", node.options)
    strides, is_same = (stride_height, stride_width), padding == _SAME_IN_C_STRUCT
    axes = zip(x.shape[2:], strides, weight.shape[1:3], strict=True)
    size = [length * stride + (0 if is_same else taps - stride) for length, stride, taps in axes]
    return _transposed_conv(x, weight, node.parameter(2), strides, size, is_same)


def _transposed_conv(
    x: Tensor, weight_ohwi: Tensor, bias: Tensor | None, strides: Sequence[int], size: Sequence[Any], is_same: bool
) -> Tensor:
    """Its padding is that of the conv from `size` back to the input, and crops the full result."""
    reached = [(x.shape[2 + i] - 1) * strides[i] + weight_ohwi.shape[1 + i] for i in range(2)]
    surplus = [int(have - want) for have, want in zip(reached, size, strict=True)]
    extension = [max(-amount, 0) for amount in surplus]
    y = F.conv_transpose2d(x, weight_ohwi.permute(3, 0, 1, 2), bias, strides, 0, extension)
    for axis, amount in enumerate(surplus, 2):
        if amount > 0:
            y = y.narrow(axis, amount // 2 if is_same else 0, y.shape[axis] - amount)
    return y


@implements("MAX_POOL_2D", "AVERAGE_POOL_2D", layout=Layout.NCHW)
def _pool(node: TfliteNode) -> Any:
    """Padding never counts: it is no maximum, and no part of an average's divisor."""
    x, options = node.tensor(), node.options
    kernel, strides = (options.filterHeight, options.filterWidth), (options.strideH, options.strideW)
    pads = _window_pads(x, kernel, strides, options.padding)
    is_maximum = node.operator.name == "MAX_POOL_2D"
    is_global = all(map(is_fixed_at, x.shape[2:], kernel)) and pads == [(0, 0)] * 2
    if is_global and not is_maximum and node.outputs[0].scale is None:
        return _average_in_blocks(x)
    if _is_symmetric(pads):
        padding = [before for before, _ in pads]
        if is_maximum:
            return F.max_pool2d(x, kernel, strides, padding)
        return F.avg_pool2d(x, kernel, strides, padding, count_include_pad=False)
    if is_maximum:
        return F.max_pool2d(_padded(x, pads, -inf), kernel, strides)
    counted_share = F.avg_pool2d(_padded(torch.ones(1, 1, *x.shape[2:]), pads), kernel, strides)
    return F.avg_pool2d(_padded(x, pads), kernel, strides) / counted_share


def _average_in_blocks(x: Tensor) -> Tensor:
    """A runtime's mean adds up a large map in one float32, and so is several times less exact than LiteRT's pooling."""
    while prod(x.shape[2:]) > _MAX_TERMS_OF_MEAN:
        block = [gcd(length, _AVERAGED_BLOCK) for length in x.shape[2:]]
        if block == [1, 1]:
            break
        x = F.avg_pool2d(x, block)
    return x.mean((2, 3), keepdim=True)


@implements("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", layout=Layout.NCHW)
def _resize(node: TfliteNode) -> Any:
    x, size = node.tensor(), node.numbers(1)
    align_corners, half_pixel = node.option("alignCorners", False), node.option("halfPixelCenters", False)
    is_bilinear = node.operator.name == "RESIZE_BILINEAR"
    if is_bilinear and align_corners != half_pixel:
        return F.interpolate(x, size, mode="bilinear", align_corners=align_corners)
    whole_factors = (new % old == 0 for old, new in zip(x.shape[2:], size, strict=True))
    if not (is_bilinear or align_corners) and (not half_pixel or all(whole_factors)):
        return F.interpolate(x, size)
    for axis, (old, new) in enumerate(zip(x.shape[2:], size, strict=True), 2):
        if not (isinstance(old, int) and isinstance(new, int)):
            raise NotImplementedError("of an open size, with TensorFlow 1's coordinates")
        limits.check_elements([new], "an axis of a resize")
        spacing = np.float32((old - 1) / (new - 1) if align_corners and new > 1 else old / new)
        positions = (np.arange(new, dtype=np.float32) + np.float32(half_pixel / 2)) * spacing
        if is_bilinear:
            x = _interpolated(x, axis, (positions - half_pixel / 2).clip(0, old - 1))
        else:
            x = x.index_select(axis, torch.tensor((positions + align_corners / 2).astype(int).clip(0, old - 1)))
    return x


def _interpolated(x: Tensor, axis: int, positions: np.ndarray) -> Tensor:
    below, above = (x.index_select(axis, torch.tensor(f(positions).astype(int))) for f in (np.floor, np.ceil))
    share_above = torch.tensor(positions % 1).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return below * (1 - share_above) + above * share_above


@implements("DEPTH_TO_SPACE", layout=Layout.NCHW)
def _depth_to_space(node: TfliteNode) -> Any:
    block = node.options.blockSize
    return F.pixel_shuffle(F.channel_shuffle(node.tensor(), block * block), block)


@implements("SPACE_TO_DEPTH", layout=Layout.NCHW)
def _space_to_depth(node: TfliteNode) -> Any:
    return F.channel_shuffle(F.pixel_unshuffle(node.tensor(), node.options.blockSize), node.tensor().shape[1])


@implements("LOCAL_RESPONSE_NORMALIZATION", layout=Layout.NCHW)
def _local_response_norm(node: TfliteNode) -> Any:
    x, options = node.tensor(), node.options
    radius = min(options.radius, x.shape[1])
    squares = F.pad(x * x, [0, 0, 0, 0, radius, radius])
    total = sum(squares[:, start : start + x.shape[1]] for start in range(2 * radius + 1))
    return x * (total * options.alpha + options.bias) ** -options.beta


@implements("FULLY_CONNECTED")
def _fully_connected(node: TfliteNode) -> Any:
    if node.option("weightsFormat", 0):
        raise NotImplementedError("with shuffled weights")
    weight, bias, source = node.parameter(1), node.parameter(2), node.value()
    outputs, features = weight.shape
    keeps_axes = node.option("keepNumDims", False)
    if keeps_axes and source.is_nchw and node.outputs[0].qparams:  # it stands for a 1×1 conv, and needs no transposes
        return Value(with_fused_activation(node, F.conv2d(source.nchw, weight[..., None, None], bias)), is_nchw=True)
    feature_map = source.flattens or (source if source.is_nchw and not keeps_axes else None)
    if feature_map and is_fixed_at(prod(feature_map.shape[1:]), features):  # the weight is transposed in its place
        weight = weight.reshape(outputs, *feature_map.shape[1:]).permute(TO_NCHW)
        return F.linear(feature_map.nchw.flatten(1), weight.flatten(1), bias)
    return F.linear(node.tensor() if keeps_axes else node.tensor().reshape(-1, features), weight, bias)


@implements("BATCH_MATMUL")
def _batch_matmul(node: TfliteNode) -> Any:
    a, b = node.tensors
    return (a.mT if node.option("adjX", False) else a) @ (b.mT if node.option("adjY", False) else b)


@implements("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(node: TfliteNode) -> Any:
    """The inputs 1 to 4, 5 to 8 and 12 to 15 are the weights and biases of the gates, in PyTorch's order."""
    options = node.options
    peepholes, projection, layer_norms = range(9, 12), range(16, 18), range(20, 24)
    if not node.has(1) or any(map(node.has, (*peepholes, *projection, *layer_norms))):
        raise NotImplementedError("with coupled gates, peepholes, a projection or layer norm")
    if options.fusedActivationFunction != schema.ActivationFunctionType.TANH or options.diagonalRecurrentTensors:
        raise NotImplementedError("with another activation than tanh, or diagonal weights")
    if 0 < options.cellClip < _KERAS_CELL_CLIP:
        raise NotImplementedError(f"that clips its cell state at {options.cellClip:g}")
    x = node.tensor().transpose(0, 1) if options.timeMajor else node.tensor()
    input_weight, hidden_weight, bias = (
        torch.cat([node.parameter(first + gate) for gate in range(4)]) for first in (1, 5, 12)
    )
    state = x.new_zeros(x.shape[0], 2, hidden_weight.shape[1])
    y, _ = recurrent_layer(x, input_weight, hidden_weight, bias, torch.zeros_like(bias), state, None, "lstm", False)
    return y.transpose(0, 1) if options.timeMajor else y


@implements("RFFT2D")
def _real_fft(node: TfliteNode) -> Any:
    """A complex tensor has its real and imaginary parts along one more axis."""
    x, (height, length) = node.tensor(), node.numbers(1)
    if height != 1:
        raise NotImplementedError("over two axes")
    samples, bins = min(x.shape[-1], length), length // 2 + 1
    limits.check_elements((samples, bins, 2), "the matrix of a Fourier transform")
    angles = -2 * np.pi / length * np.outer(np.arange(bins), np.arange(samples))
    basis = np.stack([np.cos(angles), np.sin(angles)], 1).reshape(-1, samples)
    return F.linear(x[..., :1, :samples], torch.tensor(basis.astype(np.float32))).unflatten(-1, (bins, 2))


implements("REAL")(lambda node: node.tensor()[..., 0])
implements("IMAG")(lambda node: node.tensor()[..., 1])
implements("COMPLEX_ABS")(lambda node: node.tensor().square().sum(-1).sqrt())
