"""The importance of a channel, from its weights' magnitude or from the curvature of the loss."""

from collections.abc import Mapping

from torch import Tensor, nn

from edgekit.compress.curvature import Curvature
from edgekit.compress.layers import groups_of
from edgekit.compress.tracing import Channel, LayerAxis

ChannelScores = Mapping[LayerAxis, list[float]]
"""A score for each position along each layer axis."""


def magnitude_scores(model: nn.Module) -> ChannelScores:
    """Return the squared L2 norm of each layer's rows and of its columns, relative to their mean in that layer."""
    norms: dict[LayerAxis, Tensor] = {}
    for name, layer in model.named_modules():
        weight = getattr(layer, "weight", None)
        if isinstance(weight, Tensor) and weight.ndim:
            row_norms = weight.detach().square().reshape(len(weight), -1).sum(1)
            norms[name, "produces"] = norms[name, "scales"] = row_norms
            if weight.ndim > 1:
                norms[name, "reads"] = _sum_per_input_channel(layer, weight.square())
    return {axis: (values / values.mean().clamp(min=1e-30)).tolist() for axis, values in norms.items()}


def second_order_scores(curvatures: Mapping[str, Curvature]) -> ChannelScores:
    """Return the rise of the loss when a layer stops reading a channel: the Fisher information of a gate on it.

    This is Fisher pruning (Theis et al., 2018). A channel's gradient is summed over its pixels before it is squared, as
    the errors at neighbouring pixels add up. That makes early and late layers comparable.
    """
    return {(name, "reads"): curvature.input_fisher.tolist() for name, curvature in curvatures.items()}


def channel_importance(channel: Channel, scores: ChannelScores) -> float:
    """Return the sum of the scores of a channel's uses, or zero if every layer reads it with zero weights."""
    scored_uses = [(use.role, scores[use.axis][use.position]) for use in channel if use.axis in scores]
    is_read = any(score for role, score in scored_uses if role == "reads")
    return sum(score for _, score in scored_uses) if is_read else 0.0


def _sum_per_input_channel(layer: nn.Module, values: Tensor) -> Tensor:
    """Sum values that are shaped like the layer's weight over all but the input channel."""
    groups = groups_of(layer)
    by_group = values.detach().reshape(groups, len(values) // groups, values.shape[1], -1)
    return by_group.sum((1, 3)).flatten()
