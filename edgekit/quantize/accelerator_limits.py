"""Refuses a model that is beyond the limits of its recipe's accelerator, and names the modules at fault."""

from collections.abc import Callable, Iterator

from edgekit.accelerators import ACCELERATORS, Accelerator
from edgekit.errors import InputError
from edgekit.graph import Graph, Node, Tensor
from edgekit.graph.shuffles import shuffle_groups
from edgekit.recipe import Recipe

_MAX_FAULTS_NAMED = 5


def check_accelerator(graph: Graph, recipe: Recipe) -> None:
    """Check the operators and shapes, which the float graph already shows."""
    if recipe.accelerator is None:
        return
    name, accelerator = recipe.accelerator, ACCELERATORS[recipe.accelerator]
    if graph.open_sizes and not accelerator.takes_open_sizes:
        raise InputError(f"{name} needs fixed sizes, but `{graph.open_sizes[0].name}` is open: give --input-shape")
    if recipe.input == "uint8" and accelerator.needs_symmetric_activations:
        raise InputError(f"{name} quantizes only to int8, so it cannot go with --input uint8")
    _refuse(graph, name, _operator_faults)


def check_accelerator_scales(graph: Graph, recipe: Recipe) -> None:
    """Check the quantization parameters of a lowered graph. Those of a model that came quantized are not ours."""
    if recipe.accelerator is not None:
        _refuse(graph, recipe.accelerator, _scale_faults)


def _refuse(graph: Graph, name: str, faults_of: Callable[[Graph, Node, Accelerator], Iterator[str]]) -> None:
    faults = [
        f"{fault} in `{node.module or '(model)'}`"
        for node in graph.nodes
        for fault in faults_of(graph, node, ACCELERATORS[name])
    ]
    if faults:
        raise InputError(f"{name} cannot run {', '.join([*dict.fromkeys(faults)][:_MAX_FAULTS_NAMED])}")


def _operator_faults(graph: Graph, node: Node, accelerator: Accelerator) -> Iterator[str]:
    x, attrs = graph[node.inputs[0]], node.attrs
    is_shuffle = node.op == "gather" and shuffle_groups(graph[node.inputs[1]].data, x.shape[attrs["axis"]])
    if node.op in accelerator.missing_ops and not is_shuffle:
        yield node.op
    rank = max(len(graph[name].shape) for name in (*node.inputs, node.output))
    if accelerator.max_rank and rank > accelerator.max_rank:
        yield f"a tensor of {rank} axes"
    if attrs.get("groups", 1) > 1 and not graph.is_depthwise(node) and not accelerator.takes_grouped_convs:
        yield "a grouped conv"
    if accelerator.max_stride and _limited_stride(graph, node) > accelerator.max_stride:
        yield f"a stride of {max(attrs['stride'])}"
    if node.op == "resize" and accelerator.resize_factors and not _has_factor(x, node, accelerator.resize_factors):
        yield f"a {attrs['mode']} resize from {x.shape[2]}×{x.shape[3]} to {attrs['size'][0]}×{attrs['size'][1]}"
    has_step = node.op == "slice" and attrs["step"] > 1
    if has_step and accelerator.slices_with_step_only_pixels and (len(x.shape) != 4 or attrs["axis"] < 2):
        yield "a slice with a step that is not along the height or the width"


def _limited_stride(graph: Graph, node: Node) -> int:
    """Return the node's stride if `Accelerator.max_stride` applies to it, and otherwise 1."""
    if "stride" not in node.attrs:
        return 1
    is_limited = graph.is_depthwise(node) or any(node.attrs["pads"]) or max(node.attrs.get("dilation", [1])) > 1
    return max(node.attrs["stride"]) if is_limited else 1


def _has_factor(x: Tensor, resize: Node, factors: tuple[int, ...]) -> bool:
    """A bilinear resize may only double, unless its corners are aligned. A single pixel may grow by any factor."""
    corners = int(resize.attrs["align_corners"])
    allowed = (2,) if resize.attrs["mode"] == "bilinear" and not corners else factors
    sizes = [tuple((length - corners) * factor + corners for length in x.shape[2:]) for factor in allowed]
    return x.shape[2:] == (1, 1) or tuple(resize.attrs["size"]) in sizes


def _scale_faults(graph: Graph, node: Node, accelerator: Accelerator) -> Iterator[str]:
    result = graph[node.output].quantization
    if result and accelerator.needs_symmetric_activations and not result.is_signed:
        yield "activations with a zero point"
    if result and accelerator.needs_mul_multiplier_under_one and node.op == "mul":
        first, second = (graph[x].qparams.scale for x in node.inputs)
        if first * second >= result.scale:
            yield "a product with a finer scale than its operands give it"
