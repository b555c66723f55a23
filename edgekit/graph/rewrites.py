"""Rewrite rules that keep a float graph's outputs and leave it with fewer, faster nodes.

A "constant scale" is a mul by a constant, and a "constant shift" an add of one. Importers write batch norm as both.
"""

from dataclasses import replace
from math import inf

import numpy as np

from edgekit.graph import compose
from edgekit.graph.float_only import MASKED, merge_repeated_masks
from edgekit.graph.ir import NO_CLIP, Graph, Node
from edgekit.graph.ops import Kind, Shape
from edgekit.graph.passes import graph_pass
from edgekit.graph.positions import drop_gather_of_all, drop_wrapping
from edgekit.graph.rewriting import RewriteContext, Rule, apply
from edgekit.graph.shuffles import recognize_shuffle
from edgekit.graph.sizes import is_open

_IDENTITY_IF_SHAPE_IS_KEPT = ("reshape", "slice", "pad", "resize", "mean", "sum", "amax")


def use_add_and_mul(context: RewriteContext, node: Node) -> str | None:
    """x − c → x + (−c), and x / c → x × (1 / c), so that other rules need match only add and mul."""
    if node.op not in ("sub", "div"):
        return None
    x, constant = node.inputs[0], context.graph[node.inputs[1]].data
    if constant is None:
        return None
    if node.op == "sub":
        return context.graph.add("add", x, -constant, clip=node.clip)
    return context.graph.add("mul", x, 1 / constant, clip=node.clip) if constant.all() else None


def drop_identity(context: RewriteContext, node: Node) -> str | None:
    """Remove a node whose output equals its input."""
    if node.clip != NO_CLIP:
        return None
    operands = context.split_constant(node)
    if operands:
        x, constant = operands
        neutral_element = 1 if node.op == "mul" else 0
        return x if (constant == neutral_element).all() else None
    if node.op == "concat":
        is_identity = len(node.inputs) == 1
    elif node.op == "transpose":
        is_identity = node.attrs["perm"] == tuple(sorted(node.attrs["perm"]))
    elif node.op in _IDENTITY_IF_SHAPE_IS_KEPT:
        is_identity = context.graph[node.inputs[0]].shape == context.graph[node.output].shape
    else:
        is_identity = node.op == "clip"
    return node.inputs[0] if is_identity else None


def merge_moves(context: RewriteContext, node: Node) -> str | None:
    """Merge two reshapes, or two transposes, in a row."""
    before = context.producers.get(node.inputs[0])
    if node.op not in ("reshape", "transpose") or before is None or before.op != node.op:
        return None
    if node.op == "reshape":
        return context.graph.add_variant(node, before.inputs[0])
    perm = tuple(before.attrs["perm"][axis] for axis in node.attrs["perm"])
    return context.graph.add_variant(node, before.inputs[0], perm=perm)


def cancel_reshapes(context: RewriteContext, node: Node) -> str | None:
    """Remove a reshape that undoes the one before it."""
    before = context.producers.get(node.inputs[0])
    if node.op != "reshape" or before is None or before.op != "reshape":
        return None
    return before.inputs[0] if context.graph[before.inputs[0]].shape == node.attrs["shape"] else None


def merge_constants(context: RewriteContext, node: Node) -> str | None:
    """Merge two constant scales, or two constant shifts, unless broadcasting makes the merged constant larger."""
    outer = context.split_constant(node)
    if outer is None:
        return None
    inner = context.split_constant(context.single_use_producer(outer[0], node.op))
    if inner is None:
        return None
    (x, first), (_, second) = inner, outer
    merged = first + second if node.op == "add" else first * second
    return context.graph.add_variant(node, x, merged) if merged.size <= first.size + second.size else None


def sink_reshape_after_conv1d(context: RewriteContext, node: Node) -> str | None:
    """A 1-D conv is imported as a 2-D one on [N, C, 1, L], between two reshapes. Move the second reshape past the
    operators that follow, until it meets the next conv's first and the two cancel."""
    graph = context.graph
    gathers_by_vector = node.op == "gather" and len(graph[node.inputs[1]].shape) == 1
    works_along_axes = gathers_by_vector or node.op in ("concat", "slice", "pad", "mean", "sum", "amax")
    is_elementwise = node.kind is Kind.ELEMENTWISE and node.op != "cast"
    if not (works_along_axes or is_elementwise) or len(graph[node.output].shape) != 3:
        return None

    def with_unit_height(x: str) -> Shape:
        batch, channels, length = graph[x].shape
        return (batch, channels, 1, length)

    def before_reshape(x: str) -> str | None:
        reshape = context.producers.get(x)
        is_match = reshape and reshape.op == "reshape" and graph[reshape.inputs[0]].shape == with_unit_height(x)
        return reshape.inputs[0] if reshape and is_match else None

    operands = node.inputs[:1] if gathers_by_vector else node.inputs
    if not any(map(before_reshape, operands)):
        return None
    operands_4d = [before_reshape(x) or compose.reshape(graph, x, with_unit_height(x)) for x in operands]
    attrs = dict(node.attrs)
    if attrs.get("axis") == 2:
        attrs["axis"] = 3
    if 2 in attrs.get("axes", ()):
        attrs["axes"] += (3,)
    if "pads" in attrs:
        attrs["pads"] = (*attrs["pads"][:2], (0, 0), attrs["pads"][2])
    result = graph.add_variant(node, *operands_4d, *node.inputs[len(operands) :], name=None, **attrs)
    return compose.reshape(graph, result, graph[node.output].shape)


def fuse_clip(context: RewriteContext, node: Node) -> str | None:
    """Fuse a clip, such as ReLU, into the node before it."""
    if node.op != "clip":
        return None
    before = context.single_use_producer(node.inputs[0], "conv", "linear", "add", "mul")
    return _replace_earlier(context, before, clip=node.clip) if before else None


def fold_into_layer_before(context: RewriteContext, node: Node) -> str | None:
    """Fold a per-channel constant scale or shift into the layer that produces its input: batch norm folding."""
    operands = context.split_constant(node)
    if operands is None:
        return None
    layer = context.single_use_producer(operands[0], "conv", "linear", allow_clip=True)
    if layer is None:
        return None
    x, weight_name, bias_name = layer.inputs
    weight, bias = context.graph[weight_name].values, context.graph[bias_name].values
    values = _per_channel(operands[1], _feature_axis(layer), bias.size)
    if values is None:
        return None
    clip = node.clip
    if layer.clip != NO_CLIP:
        # A positive scale commutes with ReLU. With other bounds it must be one number, which scales them too.
        if node.op == "add" or node.clip != NO_CLIP or values.min() <= 0:
            return None
        if layer.clip != (0, inf) and np.ptp(values) > 0:
            return None
        clip = (float(np.float32(layer.clip[0] * values[0])), float(np.float32(layer.clip[1] * values[0])))
    if node.op == "add":
        return _replace_earlier(context, layer, x, weight_name, bias + values, clip=clip)
    qparams = context.graph[weight_name].quantization
    if context.shares_weight(layer) or (qparams and values.min() <= 0):
        return None
    scaled = (weight.T * values).T
    if qparams:  # only the rows' scales change
        qparams = replace(qparams, scale=(qparams.scale.T * values).T.astype(np.float32))
        scaled = context.graph.constant(qparams.round_trip(scaled), qparams)
    return _replace_earlier(context, layer, x, scaled, bias * values, clip=clip)


def fold_into_layer_after(context: RewriteContext, node: Node) -> str | None:
    """Fold a per-channel constant scale or shift into the layer that reads it. A shift cannot cross zero padding."""
    if node.kind is not Kind.WEIGHTED or context.graph[node.inputs[1]].quantization:
        return None
    before = context.single_use_producer(node.inputs[0], "add", "mul")
    operands = context.split_constant(before)
    if before is None or operands is None:
        return None
    x, constant = operands
    weight, bias = (context.graph[name].values for name in node.inputs[1:])
    groups = node.attrs.get("groups", 1)
    values = _per_channel(constant, _feature_axis(node), weight.shape[1] * groups)
    if values is None:
        return None
    by_group = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    product = by_group * values.reshape(groups, 1, -1, 1)
    if before.op == "mul":
        if context.shares_weight(node):
            return None
        return context.graph.add_variant(node, x, product.reshape(weight.shape), bias)
    if any(node.attrs.get("pads", ())):
        return None
    return context.graph.add_variant(node, x, node.inputs[1], bias + product.sum((2, 3)).ravel())


def hoist_over_upsampling(context: RewriteContext, node: Node) -> str | None:
    """Move a constant scale, shift or clip ahead of the depth-to-space and the crops that end a transposed conv."""
    graph, operands = context.graph, context.split_constant(node)
    if operands is None and node.op != "clip":
        return None
    x = operands[0] if operands else node.inputs[0]
    move = context.single_use_producer(x, "depth_to_space", "slice")
    if move is None or len(graph[x].shape) != 4 or move.attrs.get("axis", 2) < 2:
        return None
    constants = []
    if operands:
        values = _per_channel(operands[1], 1, graph[x].channels)
        if values is None:
            return None
        constants = [np.tile(values, move.attrs.get("block", 1) ** 2).reshape(-1, 1, 1)]
    hoisted = graph.add(node.op, move.inputs[0], *constants, clip=node.clip)
    return graph.add(move.op, hoisted, **move.attrs)


def fold_padding(context: RewriteContext, node: Node) -> str | None:
    """Fold a pad into the conv that reads it."""
    pad = context.single_use_producer(node.inputs[0], "pad") if node.op == "conv" else None
    pads = _merged_pads(node, pad) if pad else None
    if pad is None or pads is None:
        return None
    return context.graph.add_variant(node, pad.inputs[0], *node.inputs[1:], pads=pads)


def fold_max_pool_padding(context: RewriteContext, node: Node) -> str | None:
    """Fold padding with −inf, which is imported as a pad with zeros plus a constant border, into a max pooling."""
    if node.op != "max_pool":
        return None
    operands = context.split_constant(context.single_use_producer(node.inputs[0], "add"))
    if operands is None:
        return None
    padded, border = operands
    pad = context.single_use_producer(padded, "pad")
    pads = _merged_pads(node, pad) if pad else None
    if pad is None or pads is None or is_open(context.graph[padded].shape):
        return None
    if any(np.greater_equal(pads, node.attrs["kernel"] * 2)):  # a window would lie wholly in the padding
        return None
    inside = np.pad(np.ones(context.graph[pad.inputs[0]].shape[2:], bool), pad.attrs["pads"][2:])
    if not np.where(inside, border == 0, border <= -MASKED).all():
        return None
    return context.graph.add_variant(node, pad.inputs[0], pads=pads)


def recognize_swish(context: RewriteContext, node: Node) -> str | None:
    """x × sigmoid(x) → silu(x), and x × relu6(x + 3) / 6 → hardswish(x), wherever the division stands."""
    if node.op != "mul" or node.clip != NO_CLIP:
        return None

    def is_relu6_of_x_plus_3(name: str, x: str) -> bool:
        shift = context.single_use_producer(name, "add", allow_clip=True)
        return shift is not None and shift.clip == (0, 6) and context.operand_beside(shift, 3) == x

    for x, gate in (node.inputs, node.inputs[::-1]):
        sigmoid = context.single_use_producer(gate, "sigmoid")
        if sigmoid and sigmoid.inputs == (x,):
            return context.graph.add("silu", x)
        dividend = context.operand_beside(context.single_use_producer(gate, "mul"), 1 / 6)
        if dividend and is_relu6_of_x_plus_3(dividend, x):
            return context.graph.add("hardswish", x)
    dividend = context.operand_beside(node, 1 / 6)
    product = context.single_use_producer(dividend, "mul") if dividend else None
    if product:
        for x, gate in (product.inputs, product.inputs[::-1]):
            if is_relu6_of_x_plus_3(gate, x):
                return context.graph.add("hardswish", x)
    return None


def flatten_and_linear_to_conv(context: RewriteContext, node: Node) -> str | None:
    """Turn Flatten and Linear into a conv as large as the feature map, which needs no transpose in any format."""
    graph = context.graph
    flatten = context.single_use_producer(node.inputs[0], "reshape") if node.op == "linear" else None
    if flatten is None:
        return None
    x, weight = graph[flatten.inputs[0]], graph[node.inputs[1]].values
    if len(x.shape) != 4 or x.shape[2:] == (1, 1) or flatten.attrs["shape"] != (x.shape[0], weight.shape[1]):
        return None
    weight_oihw = weight.reshape(-1, *x.shape[1:])
    conv = graph.add("conv", x.name, weight_oihw, node.inputs[2], groups=1, clip=node.clip, **compose.POINTWISE)
    return compose.reshape(graph, conv, graph[node.output].shape)


def hoist_over_flatten(context: RewriteContext, node: Node) -> str | None:
    """Move a constant scale, shift or clip ahead of a flattening, so that it can fold into the conv there."""
    graph, operands = context.graph, context.split_constant(node)
    if operands is None and node.op != "clip":
        return None
    x = operands[0] if operands else node.inputs[0]
    flatten = context.single_use_producer(x, "reshape")
    conv = context.single_use_producer(flatten.inputs[0], "conv") if flatten else None
    if flatten is None or conv is None or graph[conv.output].shape != (*graph[x].shape, 1, 1):
        return None
    constants = [operands[1][..., None, None]] if operands else []
    hoisted = graph.add(node.op, conv.output, *constants, clip=node.clip)
    return graph.add("reshape", hoisted, **flatten.attrs)


def hoist_over_head_split(context: RewriteContext, node: Node) -> str | None:
    """Fold the scale of attention's queries into their layer, ahead of the reshape and transpose that split heads."""
    graph, operands = context.graph, context.split_constant(node)
    if node.op != "mul" or node.clip != NO_CLIP or operands is None or operands[1].size != 1:
        return None
    transpose = context.single_use_producer(operands[0], "transpose")
    reshape = context.single_use_producer(transpose.inputs[0], "reshape") if transpose else None
    layer = context.single_use_producer(reshape.inputs[0], "linear") if reshape else None
    if layer is None or context.shares_weight(layer):
        return None
    index = graph.nodes.index(layer)
    scaled = [graph.constant(graph[name].values * operands[1].item()) for name in layer.inputs[1:]]
    graph.nodes[index] = context.producers[layer.output] = replace(layer, inputs=(layer.inputs[0], *scaled))
    return operands[0]


def batch_norm_to_conv(context: RewriteContext, node: Node) -> str | None:
    """Turn a batch norm that has no layer to fold into, into a 1×1 depthwise conv."""
    shifted = context.split_constant(node) if node.op == "add" else None
    if shifted is None or len(context.graph[node.output].shape) != 4:
        return None
    scaled = context.split_constant(context.single_use_producer(shifted[0], "mul"))
    if scaled is None:
        return None
    channels = context.graph[node.output].channels
    scale, shift = _per_channel(scaled[1], 1, channels), _per_channel(shifted[1], 1, channels)
    if scale is None or shift is None or scaled[1].size == 1:
        return None
    return compose.channel_affine(context.graph, scaled[0], scale, shift, clip=node.clip)


def _per_channel(constant: np.ndarray, axis: int, channels: int) -> np.ndarray | None:
    """Return a constant as one value per channel, or None if it varies along another axis."""
    if constant.size != constant.shape[axis]:
        return None
    return np.broadcast_to(constant.ravel(), channels).astype(np.float64)


def _feature_axis(layer: Node) -> int:
    return 1 if layer.op == "conv" else -1


def _merged_pads(windowed: Node, pad: Node) -> Shape | None:
    """Return a conv's or pooling's padding plus that of a pad node, or None unless that is fixed and spatial."""
    batch, channels, (top, bottom), (left, right) = pad.attrs["pads"]
    if is_open(pad.attrs) or any(batch + channels):
        return None
    return tuple(a + b for a, b in zip(windowed.attrs["pads"], (top, left, bottom, right), strict=True))


def _replace_earlier(context: RewriteContext, earlier: Node, *inputs: str | np.ndarray, **changes: object) -> str:
    """Replace an earlier node, whose only user is being rewritten, by a variant under the same name."""
    context.graph.nodes.remove(earlier)
    context.graph.module = earlier.module
    return context.graph.add_variant(earlier, *inputs, **changes)


STAGES: tuple[tuple[Rule, ...], ...] = (
    (drop_identity, recognize_shuffle, sink_reshape_after_conv1d, cancel_reshapes, drop_wrapping, drop_gather_of_all),
    (use_add_and_mul, drop_identity, recognize_swish, fuse_clip, fold_into_layer_before),
    (merge_moves, merge_constants, drop_identity),
    (fold_padding, fold_max_pool_padding, hoist_over_upsampling, fuse_clip, fold_into_layer_before),
    (flatten_and_linear_to_conv, hoist_over_flatten, fuse_clip, fold_into_layer_before, fold_into_layer_after),
    (batch_norm_to_conv, hoist_over_head_split),
)
"""Each stage runs to its fixed point before the next starts, because later rules would destroy its patterns."""


@graph_pass
def simplify(graph: Graph) -> Graph:
    for rules in STAGES:
        graph = apply(graph, *rules)
    return merge_repeated_masks(graph)
