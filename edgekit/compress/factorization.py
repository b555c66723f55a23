"""Low-rank factorization: replacing a layer by a sequence of thinner ones.

A linear layer or 1×1 convolution W becomes two layers, U and UᵀW, by the truncated SVD. With data, U holds the leading
eigenvectors of W H Wᵀ, where H = E[x xᵀ], so that it is the outputs whose error is least (as in Zhang et al., 2016,
"Accelerating very deep convolutional networks"). Each output counts by its Fisher information.

A larger kernel becomes 1×1, k×k and 1×1 convolutions by the Tucker-2
decomposition (Kim et al., 2016, "Compression of deep convolutional neural networks").
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from edgekit.compress.arguments import check_share
from edgekit.compress.batch_norms import correct_batch_norms
from edgekit.compress.calibration import CalibrationSamples
from edgekit.compress.curvature import Curvature, measure_curvature
from edgekit.compress.layers import WeightedLayer, groups_of, matching_names, weighted_layers
from edgekit.compress.outputs import float_outputs
from edgekit.compress.result import Compressed
from edgekit.compress.surgery import editable_copy, unpack_attention
from edgekit.errors import InputError
from edgekit.models.card import apply_edit
from edgekit.models.edits import Factorize


def factorize(
    model: nn.Module,
    rank: int | None = None,
    data: Any = None,
    *,
    error: float | None = None,
    exclude: Sequence[str] = (),
) -> Compressed:
    """Replace each convolution and linear layer by low-rank factors, where those hold fewer weights.

    Give either one `rank` for all layers, or a relative `error`, within which each layer takes its lowest rank. With
    `data`, which needs no labels, linear layers and 1×1 convolutions are fitted to their outputs rather than to their
    weights, and `error` applies to those outputs. `exclude` takes module names and wildcards.
    """
    if (rank is None) == (error is None):
        raise InputError("give a rank or an error to factorize by, and not both")
    if rank is not None and rank < 1:
        raise InputError(f"the rank must be at least 1, not {rank}")
    max_error = error or 0
    check_share("the error", max_error)
    model = editable_copy(model)
    unpack_attention(model)
    layers, skipped = _factorizable_layers(model, exclude)
    samples = None if data is None else CalibrationSamples.of(model, data)
    curvatures = measure_curvature(model, layers, samples) if samples else {}

    factors_by_layer = {}
    for name, layer in layers.items():
        weight = layer.weight.detach()
        if weight[0, 0].numel() == 1:
            factors = _svd_factors(weight.flatten(1), curvatures.get(name), rank, max_error)
        else:
            factors = _tucker_factors(weight, rank, max_error)
        if sum(factor.numel() for factor in factors) < weight.count_nonzero():
            factors_by_layer[name] = factors
        else:
            skipped[name] = "its factors would hold no fewer weights"

    original = editable_copy(model)
    ranks = _replace_by_factors(model, factors_by_layer)
    if samples:
        float_outputs(model, samples.example)  # raises if the model's code reads a replaced layer's weight
        correct_batch_norms(model, original, samples)
    changed = {name: "rank " + " and ".join(map(str, layer_ranks)) for name, layer_ranks in ranks.items()}
    return Compressed(model, changed, skipped)


def _factorizable_layers(model: nn.Module, exclude: Sequence[str]) -> tuple[dict[str, WeightedLayer], dict[str, str]]:
    """Return the layers that a sequence can replace, and the reason why it cannot replace each of the others."""
    excluded = matching_names(model, exclude)
    use_counts = Counter[Tensor](parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    layers, skipped = {}, {}
    for name, layer in weighted_layers(model).items():
        is_subclass = type(layer) not in (nn.Linear, nn.Conv1d, nn.Conv2d)
        if name in excluded:
            skipped[name] = "excluded"
        elif groups_of(layer) > 1 or use_counts[layer.weight] != 1 or is_subclass or layer is model:
            skipped[name] = "it is grouped, shared, a subclass or the whole model"
        else:
            layers[name] = layer
    return layers, skipped


def _replace_by_factors(model: nn.Module, factors_by_layer: dict[str, list[Tensor]]) -> dict[str, tuple[int, ...]]:
    """Replace each layer by a sequence with these weights, and return the ranks: the widths within each sequence."""
    ranks = {name: tuple(len(factor) for factor in factors[:-1]) for name, factors in factors_by_layer.items()}
    apply_edit(model, Factorize(ranks=ranks))
    with torch.no_grad():
        for name, factors in factors_by_layer.items():
            sequence = weighted_layers(model.get_submodule(name)).values()
            for layer, factor in zip(sequence, factors, strict=True):
                layer.weight.copy_(factor.reshape(layer.weight.shape))
    return ranks


def _leading_eigenvectors(gram: Tensor, rank: int | None, max_lost_energy: float) -> Tensor:
    """Return, as columns, `rank` eigenvectors, or the fewest that lose at most this share of the eigenvalues' sum."""
    ascending_values, vectors = torch.linalg.eigh(gram.double())
    if rank is None:
        lost_energy = ascending_values.clamp(min=0).cumsum(0)
        rank = int((lost_energy > max_lost_energy * ascending_values.sum()).sum())
    return vectors.flip(1)[:, : max(rank, 1)].float()


def _svd_factors(matrix: Tensor, curvature: Curvature | None, rank: int | None, max_error: float) -> list[Tensor]:
    """Return the weights of the two layers, in the order in which they run."""
    if curvature is None:
        importance, gram, constant_energy = torch.ones(len(matrix)), matrix @ matrix.T, 0.0
    else:
        importance = curvature.damped_fisher().sqrt()
        matrix = matrix * importance[:, None]
        gram = matrix @ curvature.damped_hessian()[0] @ matrix.T
        constant_energy = float((matrix @ curvature.mean_patch[0]).square().sum())
    # The outputs' mean can hold most of their energy, and tells no sample from another.
    varying_share = max(1 - constant_energy / max(float(gram.trace()), 1e-30), 0)
    basis = _leading_eigenvectors(gram, rank, max_error**2 * varying_share)
    first, second = basis.T @ matrix, basis / importance[:, None]
    # Rows of equal norm give similar ranges to the channels between the factors, which int8 needs.
    row_norms = first.norm(dim=1).clamp(min=1e-12)
    return [first / row_norms[:, None], second * row_norms]


def _tucker_factors(weight: Tensor, rank: int | None, max_error: float) -> list[Tensor]:
    """Return the weights of the three convolutions, in the order in which they run, by the higher-order SVD.

    Its squared error is at most the sum of what the two projections lose, so each may lose half.
    """
    by_output = weight.flatten(1)
    by_input = weight.transpose(0, 1).flatten(1)
    output_basis = _leading_eigenvectors(by_output @ by_output.T, rank, max_error**2 / 2)
    input_basis = _leading_eigenvectors(by_input @ by_input.T, rank, max_error**2 / 2)
    core = torch.einsum("oi...,or,is->rs...", weight, output_basis, input_basis)
    return [input_basis.T, core, output_basis]
