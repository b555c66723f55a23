"""One-shot weight pruning: setting single weights, or small blocks of them, to zero.

The score of a weight w is either w² (magnitude pruning; Han et al., 2015), or Fₒ · w² / [H⁻¹]ᵢᵢ. The latter is the
saliency of Optimal Brain Surgeon (Hassibi and Stork, 1993) times the Fisher information of w's output channel.
`curvature.py` defines H and F.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from edgekit.compress.arguments import check_progress, uses_second_order
from edgekit.compress.batch_norms import correct_batch_norms
from edgekit.compress.calibration import CalibrationSamples
from edgekit.compress.curvature import MAX_FAN_IN, Curvature, measure_curvature, per_weight, refit
from edgekit.compress.layers import WeightedLayer, is_depthwise, matching_names, weighted_layers
from edgekit.compress.masks import Sparsity
from edgekit.compress.result import Compressed
from edgekit.compress.surgery import editable_copy, unpack_attention
from edgekit.errors import InputError

_SECOND_ORDER_ROUNDS = 5
"""Saliencies hold for a few weights at a time, so they are renewed after each round's refit. The number is a
heuristic: each round costs one refit of every layer."""
_SALIENCY_DAMPING = 0.1
"""A heuristic: ten times the refit's damping, as inverting the Hessian magnifies its sampling error."""
_MIN_INPUT_CHANNELS = 4
"""A convolution with fewer is taken to be the first one, which reads a grey or RGB image."""


def prune_weights(
    model: nn.Module,
    sparsity: float | None = None,
    data: Any = None,
    *,
    pattern: str = "unstructured",
    scope: str = "layer",
    score: str | None = None,
    exclude: Sequence[str] = (),
    progress: float = 1.0,
) -> Compressed:
    """Set the `sparsity` share of the weights to zero, without training.

    With `data`, which needs no labels, the remaining weights are refitted to each layer's original output, and batch
    norms are corrected.

    `pattern` is `unstructured`, `1x4` (blocks of four input channels) or `N:M` (N kept of every M input channels, which
    fixes the sparsity). `scope` is `layer`, or `global` to rank all layers together. `score` is `magnitude`, or
    `second-order`, which needs data and is the default with it. `exclude` takes module names and wildcards.
    For pruning in steps, a `progress` below 1 stops at that point of `GradualPruning`'s cubic schedule.
    """
    target = Sparsity.parse(sparsity, pattern, scope)
    check_progress(progress)
    second_order = uses_second_order(score, data)
    model = editable_copy(model)
    unpack_attention(model)
    layers, skipped = prunable_layers(model, target, exclude)
    samples = None if data is None else CalibrationSamples.of(model, data)
    curvatures = {}
    if samples:
        curvatures = measure_curvature(model, layers, samples)
        for name in [name for name in layers if name not in curvatures]:
            skipped[name] = f"it never runs, or has over {MAX_FAN_IN} inputs; prune it without data"
            del layers[name]

    original = editable_copy(model)
    _prune_in_rounds(layers, target, curvatures, second_order, progress)
    if samples:
        correct_batch_norms(model, original, samples)
    return Compressed(model, describe_zeros(layers), skipped)


@torch.no_grad()
def _prune_in_rounds(
    layers: dict[str, WeightedLayer],
    target: Sparsity,
    curvatures: dict[str, Curvature],
    second_order: bool,
    progress: float,
) -> None:
    """Zero the layers' weights in place. Layers that have a curvature are refitted after each round."""
    dense = {name: layer.weight.detach().clone() for name, layer in layers.items()}
    costs = {name: _saliency_per_square(curvatures[name], dense[name]) if second_order else 1.0 for name in layers}
    rounds = _SECOND_ORDER_ROUNDS if second_order else 1
    for round_number in range(1, rounds + 1):
        scores = {name: layer.weight.square() * costs[name] for name, layer in layers.items()}
        for name, keep in target.masks(scores, progress=progress * round_number / rounds).items():
            weight = layers[name].weight
            keep = keep & (weight != 0)  # a refit must not revive weights that were zero before
            if name in curvatures:
                weight.copy_(refit(dense[name], keep, curvatures[name], start=weight))
            else:
                weight.mul_(keep)


def _saliency_per_square(curvature: Curvature, weight: Tensor) -> Tensor:
    """Return Fₒ / [H⁻¹]ᵢᵢ for each weight: the cost of removing a weight of 1, if the rest of its row compensates."""
    hessian = curvature.damped_hessian(_SALIENCY_DAMPING).double()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    return per_weight(curvature.damped_fisher(), 1 / inverse.diagonal(dim1=1, dim2=2).float(), weight)


def prunable_layers(
    model: nn.Module, target: Sparsity, exclude: Sequence[str]
) -> tuple[dict[str, WeightedLayer], dict[str, str]]:
    """Return the layers to make sparse, and the reason why each of the others stays dense."""
    excluded = matching_names(model, exclude)
    layers, skipped = {}, {}
    listed_weights = set()  # so that a shared weight is pruned once
    for name, layer in weighted_layers(model).items():
        input_channels = layer.weight.shape[1]
        if name in excluded:
            skipped[name] = "excluded"
        elif not isinstance(layer.weight, nn.Parameter):
            skipped[name] = "its weight is computed"
        elif not isinstance(layer, nn.Linear) and (is_depthwise(layer) or input_channels < _MIN_INPUT_CHANNELS):
            skipped[name] = "depthwise and first convolutions have few weights, and need them"
        elif input_channels % target.block_size:
            skipped[name] = f"its input channels are no multiple of {target.block_size}"
        elif layer.weight not in listed_weights:
            listed_weights.add(layer.weight)
            layers[name] = layer
    if not layers:
        reasons = "; ".join(dict.fromkeys(skipped.values())) or "it has no convolution or linear layer"
        raise InputError(f"the model has no layer to prune: {reasons}")
    return layers, skipped


def describe_zeros(layers: dict[str, WeightedLayer]) -> dict[str, str]:
    return {name: f"{(layer.weight == 0).float().mean():.0%} zeros" for name, layer in layers.items()}
