"""ONNX's convs, norms, pooling and resizing, as torch operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator
from torch.nn import functional as F

from edgekit.capture import limits
from edgekit.capture.onnx_call import Call, reads

_FLOORED = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_TORCH_RESIZES = {
    ("nearest", None): _FLOORED,
    ("bilinear", False): {"mode": "linear"},
    ("bilinear", True): {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
}
"""By torch's mode and `align_corners`, the attributes that resize alike."""


def _for_map(name: str, x: torch.Tensor) -> Any:
    if x.ndim not in (3, 4):
        raise NotImplementedError("only on batches of 1-D or 2-D maps")
    return getattr(F, f"{name}{x.ndim - 2}d")


def _steps(n: Call) -> tuple[list[int], list[int]]:
    ones = [1] * (n.tensor().ndim - 2)
    return n.attribute("strides", ones), n.attribute("dilations", ones)


def _pads(n: Call, totals: Sequence[int], automatic: bool = False) -> tuple[list[int], list[int]]:
    """Before and after each axis. `totals` is what automatic padding would add."""
    mode = n.attribute("auto_pad", "NOTSET")
    if not (automatic or mode.startswith("SAME")):
        pads = n.attribute("pads", [0] * 2 * len(totals))
        return pads[: len(totals)], pads[len(totals) :]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if mode == "SAME_UPPER" else (more, less)


def _window_pads(n: Call, kernel: Sequence[int]) -> tuple[list[int], list[int]]:
    axes = zip(n.tensor().shape[2:], kernel, *_steps(n), strict=True)
    return _pads(n, [max((-(-size // step) - 1) * step + gap * (k - 1) + 1 - size, 0) for size, k, step, gap in axes])


def _padded(x: torch.Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> torch.Tensor:
    return F.pad(x, [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair], value=value)


@reads("Conv")
def _conv(n: Call) -> Any:
    x, weight, (stride, dilation) = n.tensor(), n.tensor(1), _steps(n)
    before, after = _window_pads(n, weight.shape[2:])
    x, before = (x, before) if before == after else (_padded(x, before, after), [0])
    return _for_map("conv", x)(x, weight, n.tensor(2), stride, before, dilation, n.attribute("group", 1))


@reads("ConvTranspose")
def _conv_transpose(n: Call) -> Any:
    x, weight, (stride, dilation) = n.tensor(), n.tensor(1), _steps(n)
    extra, size = n.attribute("output_padding", 0), n.attribute("output_shape")
    full = _for_map("conv_transpose", x)(x, weight, n.tensor(2), stride, 0, extra, n.attribute("group", 1), dilation)
    wanted = size[2 - x.ndim :] if size else [length * step for length, step in zip(x.shape[2:], stride, strict=True)]
    cuts = _pads(n, [have - want for have, want in zip(full.shape[2:], wanted, strict=True)], automatic=bool(size))
    if min(map(min, cuts)) < 0:
        raise NotImplementedError("with an output larger than its kernel reaches")
    before, after = ([-cut for cut in side] for side in cuts)
    return _padded(full, before, after)


@reads("MaxPool", "AveragePool")
def _pool(n: Call) -> Any:
    x, kernel, (stride, dilation) = n.tensor(), n.attribute("kernel_shape"), _steps(n)
    (before, after), ceil_mode = _window_pads(n, kernel), bool(n.attribute("ceil_mode"))
    like_torch = before == after and all(2 * pad <= k for pad, k in zip(before, kernel, strict=True))
    if len(n.node.output) > 1 or (max(dilation) > 1 and n.node.op_type == "AveragePool"):
        raise NotImplementedError("with indices" if len(n.node.output) > 1 else "with dilation")
    if n.node.op_type == "MaxPool":
        x, before = (x, before) if like_torch else (_padded(x, before, after, -np.inf), [0])
        return _for_map("max_pool", x)(x, kernel, stride, before, dilation, ceil_mode)
    pool, counts_pads = _for_map("avg_pool", x), bool(n.attribute("count_include_pad"))
    if like_torch:
        return pool(x, kernel, stride, before, ceil_mode, counts_pads)
    total, share = (
        pool(_padded(y, before, after), kernel, stride, 0, ceil_mode) for y in (x, torch.ones(1, 1, *x.shape[2:]))
    )
    return total if counts_pads else total / share


reads("GlobalAveragePool")(lambda n: n.tensor().mean([*range(2, n.tensor().ndim)], True))
reads("GlobalMaxPool")(lambda n: n.tensor().amax([*range(2, n.tensor().ndim)], True))
reads("LpNormalization")(lambda n: F.normalize(n.tensor(), n.attribute("p", 2), n.attribute("axis", -1)))


def _epsilon(n: Call) -> float:
    return n.attribute("epsilon", 1e-5)


@reads("Gemm")
def _gemm(n: Call) -> Any:
    a, b = (x.T if n.attribute(f"trans{side}") else x for x, side in zip(n.tensors, "AB", strict=False))
    product = a @ b * n.attribute("alpha", 1)
    return product if n.tensor(2) is None else product + n.tensor(2) * n.attribute("beta", 1)


@reads("BatchNormalization")
def _batch_norm(n: Call) -> Any:
    x, gain, shift, mean, variance = n.tensors
    return F.batch_norm(x, mean, variance, gain, shift, bool(n.attribute("training_mode")), eps=_epsilon(n))


@reads("InstanceNormalization")
def _instance_norm(n: Call) -> Any:
    return F.instance_norm(n.tensor(), weight=n.tensor(1), bias=n.tensor(2), eps=_epsilon(n))


@reads("GroupNormalization")
def _group_norm(n: Call) -> Any:
    x, *affine = n.tensors
    gain, shift = (values.repeat_interleave(x.shape[1] // len(values)) for values in affine)  # per group in opset 18
    return F.group_norm(x, n.attribute("num_groups"), gain, shift, eps=_epsilon(n))


@reads("LayerNormalization", "RMSNormalization")
def _layer_norm(n: Call) -> Any:
    if len(n.node.output) > 1:
        raise NotImplementedError("with its statistics")
    x, norm = n.tensor(), F.layer_norm if n.node.op_type == "LayerNormalization" else F.rms_norm
    y = norm(x, x.shape[n.attribute("axis", -1) :], eps=_epsilon(n)) * n.tensor(1)
    return y if n.tensor(2) is None else y + n.tensor(2)


@reads("LRN")
def _local_response_norm(n: Call) -> Any:
    if n.attribute("size") % 2 == 0:
        raise NotImplementedError("of an even size")
    x, size = n.tensor(), n.attribute("size")
    squares = F.pad(x * x, [0, 0] * (x.ndim - 2) + [size // 2] * 2)
    total = sum(squares[:, start : start + x.shape[1]] for start in range(size))
    return x * (total * (n.attribute("alpha", 1e-4) / size) + n.attribute("bias", 1.0)) ** -n.attribute("beta", 0.75)


@reads("DepthToSpace")
def _depth_to_space(n: Call) -> Any:
    x, block = n.tensor(), n.attribute("blocksize")
    if n.attribute("mode", "DCR") == "DCR":
        x = F.channel_shuffle(x, block * block)
    return F.pixel_shuffle(x, block)


@reads("SpaceToDepth")
def _space_to_depth(n: Call) -> Any:
    return F.channel_shuffle(F.pixel_unshuffle(n.tensor(), n.attribute("blocksize")), n.tensor().shape[1])


def _resize_shares(attributes: dict[str, Any], length: int, scale: float | None, size: int | None) -> np.ndarray:
    """[new position, old position], found by letting ONNX's reference resize each unit impulse."""
    feeds = {"scales": np.array([1, scale], np.float32)} if size is None else {"sizes": np.array([length, size])}
    inputs = ["x", "", *(name if name in feeds else "" for name in ("scales", "sizes"))]
    evaluator: Any = ReferenceEvaluator(helper.make_node("Resize", inputs, ["y"], **attributes))
    return evaluator.run(None, {"x": np.eye(length, dtype=np.float32), **feeds})[0].T


@reads("Resize", "Upsample")
def _resize(n: Call) -> Any:
    x, attributes = n.tensor(), {a.name: n.attribute(a.name) for a in n.node.attribute if a.name != "scales"}
    if n.opset < 11:
        attributes |= _FLOORED
    coordinates = attributes.get("coordinate_transformation_mode")
    if coordinates == "tf_crop_and_resize" or attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NotImplementedError("with cropping or a kept aspect ratio")
    axes = [axis % x.ndim for axis in attributes.pop("axes", range(x.ndim))]
    scales, sizes = n.numbers(1 if n.opset < 11 else 2, "scales"), n.numbers(3)
    shares = {}
    for i, axis in enumerate(axes):
        scale, size = (None, sizes[i]) if sizes else (scales[i], None)
        if scale != 1 and size != x.shape[axis]:
            limits.check_elements([x.shape[axis], size or int(x.shape[axis] * scale)], "a Resize")
            shares[axis] = _resize_shares(attributes, x.shape[axis], scale, size)
    if x.ndim == 4 and set(shares) <= {2, 3}:
        for (mode, align_corners), same in _TORCH_RESIZES.items():
            if all(np.allclose(m, _resize_shares(same, m.shape[1], None, len(m)), atol=1e-5) for m in shares.values()):
                size = [len(shares[axis]) if axis in shares else x.shape[axis] for axis in (2, 3)]
                return F.interpolate(x, size, mode=mode, align_corners=align_corners)
    for axis, matrix in shares.items():
        if attributes.get("mode", "nearest") == "nearest":
            x = x.index_select(axis, torch.tensor(matrix.argmax(1)))
        else:  # a weight of two axes would count as a layer's, and be quantized
            x = (x.transpose(axis, -1) @ torch.tensor(matrix.T[None])).transpose(axis, -1)
    return x
