"""The mean and covariance of the inputs that a layer's weights multiply.

Each output value of a layer is the dot product of one row of weights and one patch of the input (im2col). A term is one
position in that product: one filter tap of one input channel. For a weight error e in one row, the layer's output
error has the mean e·μ and the variance eᵀCe, with μ and C the patches' mean and covariance.

C takes the place of GPTQ's Hessian XXᵀ (Frantar et al., 2023). Ours is centred, because the bias absorbs e·μ. It is
estimated from a random sample of patches, and gets a ridge on its diagonal that is larger where that sample is small.
"""

import numpy as np
import torch

from edgekit.graph import OPS, Graph, Node

_PATCHES_PER_TERM, _MIN_PATCHES = 24, 1500
"""How many patches a layer gets over all samples. A heuristic: at 24 a term, the ridge is about 4%."""
_MAX_COVARIANCE_ELEMENTS = 2560**2
"""A limit on memory and time: 26 MB a layer. It admits a 3×3 conv of 256 channels."""


class LayerInputStatistics:
    """Running moments of one layer's patches. Arrays are [group, term], in the order of the weight's own axes."""

    def __init__(self, groups: int, terms: int) -> None:
        self.terms = terms
        self.patch_count = 0
        self._origin = torch.zeros(groups, terms)
        self._sum = torch.zeros(groups, terms)
        self._sum_of_squares = torch.zeros(groups, terms)
        self._sum_of_products = torch.zeros(groups, terms, terms) if self.keeps_covariance(groups, terms) else None

    @staticmethod
    def keeps_covariance(groups: int, terms: int) -> bool:
        return groups * terms**2 <= _MAX_COVARIANCE_ELEMENTS

    @property
    def wanted_patches(self) -> int:
        return max(_MIN_PATCHES, _PATCHES_PER_TERM * self.terms)

    def add(self, patches: torch.Tensor) -> None:
        """Add patches, given as [group, term, patch]."""
        if not self.patch_count:
            self._origin = patches.mean(2)  # sums taken near the mean keep their precision
        patches = patches - self._origin[:, :, None]
        self.patch_count += patches.shape[2]
        self._sum += patches.sum(2)
        self._sum_of_squares += patches.square().sum(2)
        if self._sum_of_products is not None:
            self._sum_of_products.baddbmm_(patches, patches.mT)

    @property
    def mean(self) -> np.ndarray:
        return (self._origin + self._mean_offset).numpy()

    @property
    def variance(self) -> np.ndarray:
        return (self._sum_of_squares / self.patch_count - self._mean_offset**2).clamp(min=0).numpy()

    @property
    def covariance(self) -> np.ndarray | None:
        """[group, term, term], or None for a layer too wide to keep one."""
        if self._sum_of_products is None:
            return None
        offset = self._mean_offset
        return (self._sum_of_products / self.patch_count - offset[:, :, None] * offset[:, None]).numpy()

    @property
    def ridge_share(self) -> float:
        """The covariance's ridge, as a share of the variance: near 0 with many patches a term, and near 1 with few."""
        return self.terms / (self.terms + self.patch_count)

    def regularized_covariance(self, equalization_scale: np.ndarray | float = 1.0) -> np.ndarray | None:
        """Return the covariance of the inputs divided by their equalization scales, with a ridge on its diagonal."""
        covariance = self.covariance
        if covariance is None:
            return None
        scale = np.broadcast_to(equalization_scale, covariance.shape[:2])
        covariance /= scale[:, :, None] * scale[:, None]
        diagonal = np.einsum("gii->gi", covariance)  # a view
        diagonal += self.ridge_share * (diagonal + diagonal.mean(1, keepdims=True)) / 2
        return covariance

    def mean_output_error(self, weight_error: np.ndarray) -> np.ndarray:
        """Return e·μ for each output channel, given the weights' error as [group, output, term]."""
        return np.einsum("got,gt->go", weight_error, self.mean).ravel()

    @property
    def _mean_offset(self) -> torch.Tensor:
        return self._sum / self.patch_count


def sample_patches(
    graph: Graph, layer: Node, x: torch.Tensor, samples: int, per_sample: int, random: torch.Generator
) -> torch.Tensor:
    """Return a random choice of the patches that a layer reads from the batch `x`, as [group, term, patch]."""
    if layer.op == "linear":
        rows = x.reshape(-1, x.shape[-1])
        return rows[torch.randperm(len(rows), generator=random)[: per_sample * samples]].T[None]

    def input_positions(axis: int, output_positions: torch.Tensor) -> torch.Tensor:
        taps = torch.arange(graph[layer.inputs[1]].shape[2 + axis]) * layer.attrs["dilation"][axis]
        return output_positions[:, None] * layer.attrs["stride"][axis] - layer.attrs["pads"][axis] + taps

    operand_shapes = (graph[name].shape for name in layer.inputs[1:])
    output_height, output_width = OPS[layer.op].shape(tuple(x.shape), *operand_shapes, **layer.attrs)[2:]
    pixels = torch.randperm(output_height * output_width, generator=random)[:per_sample]
    rows = input_positions(0, pixels // output_width)[:, :, None]
    columns = input_positions(1, pixels % output_width)[:, None, :]
    height, width = x.shape[2:]
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    # [sample, pixel, tap row, tap column, channel], with zeros for the padding.
    windows = x.permute(0, 2, 3, 1)[:, rows.clamp(0, height - 1), columns.clamp(0, width - 1)] * is_inside[..., None]
    return windows.permute(4, 2, 3, 0, 1).reshape(layer.attrs["groups"], -1, len(x) * len(pixels))
