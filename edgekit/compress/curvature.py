"""A second-order model of the loss around each layer's weights, and the least-squares refit that it allows.

Each output channel o of a layer computes wₒ·x, where x is an input patch. Changing wₒ by d raises the loss by about

    ½ · Fₒ · dᵀ H d,    where H = E[x xᵀ] and Fₒ = E[(∂loss/∂yₒ)²].

H is the layer-wise Hessian of Optimal Brain Surgeon (Hassibi and Stork, 1993; by layer in Dong, Chen and Pan, 2017).
F is the diagonal of the Fisher information of the layer's outputs, which makes channels and layers comparable.
Neither needs labels.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.compress.calibration import CalibrationSamples
from edgekit.compress.gradients import fisher_loss, weights_frozen
from edgekit.compress.layers import WeightedLayer, groups_of
from edgekit.progress import track

MAX_FAN_IN = 8192
"""A limit on memory: at this fan-in, one float32 Hessian takes 256 MiB."""
_BATCH_SIZE = 8
"""A heuristic: small, because a batch's activations and unfolded patches are all in memory at once."""
_MAX_PATCHES = 4096
"""For each batch and layer. A heuristic: neighbouring pixels are alike, so more patches add little."""
_DAMPING = 0.01
"""As a share of the Hessian's mean diagonal. GPTQ (Frantar et al., 2023) damps by the same 1%."""
_FISHER_FLOOR = 0.1
"""As a share of the layer's mean. A heuristic: no channel's weights are free to remove, yet the ranking is kept."""
_SOLVER_ITERATIONS = 25
"""A heuristic: each costs one product with the Hessian, and the first few remove most of the error."""


@dataclass
class Curvature:
    """One layer's H and F."""

    hessian: Tensor
    """The second moments of the input patches, of shape (groups, fan-in, fan-in)."""
    mean_patch: Tensor
    """Of shape (groups, fan-in)."""
    fisher: Tensor
    """The mean squared gradient of each output channel."""
    input_fisher: Tensor
    """For each input channel, the mean squared gradient of a gate that scales it about its mean."""
    patch_count: int = 0
    """The number of patches that the Hessian was estimated from."""

    def damped_hessian(self, damping: float = _DAMPING) -> Tensor:
        """Return H + λI, where λ is a share of H's mean diagonal.

        With fewer patches than inputs H is singular, and any weight seems able to replace any other. So the share
        grows from `damping` towards `damping` + 1 as patches get scarce.
        """
        fan_in = self.hessian.shape[1]
        damping += fan_in / (fan_in + self.patch_count)
        mean_diagonal = self.hessian.diagonal(dim1=1, dim2=2).mean().clamp(min=1e-20)
        return self.hessian + damping * mean_diagonal * torch.eye(fan_in)

    def damped_fisher(self) -> Tensor:
        """Return F plus a share of its mean, which is larger where patches are scarce.

        A channel that the samples never excite, such as that of a class which is not among them, may still matter.
        """
        channels = len(self.fisher)
        damping = _FISHER_FLOOR + channels / (channels + self.patch_count)
        return self.fisher + damping * self.fisher.mean() + 1e-20


def measure_curvature(
    model: nn.Module, layers: Mapping[str, WeightedLayer], samples: CalibrationSamples, scores_inputs: bool = False
) -> dict[str, Curvature]:
    """Estimate the curvature of `layers` in one forward and backward pass over the samples.

    Layers that never run, or whose fan-in is over `MAX_FAN_IN`, are left out. `input_fisher` stays zero without
    `scores_inputs`.
    """
    curvatures: dict[str, Curvature] = {}
    generator = torch.Generator().manual_seed(0)

    def accumulate_hessian(name: str, layer: WeightedLayer, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        patches = _input_patches(layer, inputs[0].detach(), generator)
        groups, patch_count, fan_in = patches.shape
        if name not in curvatures:
            outputs, inputs_per_group = layer.weight.shape[:2]
            moments = torch.zeros(groups, fan_in, fan_in), torch.zeros(groups, fan_in)
            curvatures[name] = Curvature(*moments, torch.zeros(outputs), torch.zeros(groups * inputs_per_group))
        share_of_samples = len(inputs[0]) / len(samples)
        curvatures[name].hessian.baddbmm_(patches.mT, patches, alpha=share_of_samples / patch_count)
        curvatures[name].mean_patch += share_of_samples * patches.mean(1)
        curvatures[name].patch_count += patch_count
        output.requires_grad_().register_hook(partial(accumulate_fisher, name, layer))
        return output.clone()  # the next layer may work in place

    def accumulate_fisher(name: str, layer: WeightedLayer, gradient: Tensor) -> None:
        channels_last = gradient if isinstance(layer, nn.Linear) else gradient.movedim(1, -1)
        curvatures[name].fisher += channels_last.square().reshape(-1, len(layer.weight)).sum(0) / len(samples)

    def watch_input(name: str, layer: WeightedLayer, inputs: tuple[Tensor, ...]) -> Tensor:
        x = inputs[0].clone().requires_grad_()  # its own copy has the gradient that comes through this layer alone
        x.register_hook(partial(accumulate_input_fisher, name, layer, x.detach()))
        return x

    def accumulate_input_fisher(name: str, layer: WeightedLayer, x: Tensor, gradient: Tensor) -> None:
        x, gradient = _by_sample_and_channel(layer, x), _by_sample_and_channel(layer, gradient)
        # A batch norm or a refit makes up for the mean.
        gate_gradients = (gradient * (x - x.mean((0, 2), keepdim=True))).sum(2)
        curvatures[name].input_fisher += gate_gradients.square().sum(0) / len(samples)

    with ExitStack() as hooks, weights_frozen(model):
        for name, layer in layers.items():
            if layer.weight[0].numel() <= MAX_FAN_IN:
                hooks.enter_context(layer.register_forward_hook(partial(accumulate_hessian, name)))
                if scores_inputs:
                    hooks.enter_context(layer.register_forward_pre_hook(partial(watch_input, name)))
        batch_count = math.ceil(len(samples) / _BATCH_SIZE)
        for inputs in track(samples.batches(_BATCH_SIZE), "Measuring curvature", batch_count):
            loss = fisher_loss(model(*inputs), generator)
            if loss.requires_grad:
                loss.backward()
    return curvatures


def _by_sample_and_channel(layer: WeightedLayer, x: Tensor) -> Tensor:
    """Return a layer's input with the shape (samples, channels, positions)."""
    if isinstance(layer, nn.Linear):
        x = torch.atleast_2d(x).movedim(-1, 1)
    return x.reshape(*x.shape[:2], -1)


def _input_patches(layer: WeightedLayer, x: Tensor, generator: torch.Generator) -> Tensor:
    """Return the vectors that the layer's weight rows multiply (im2col), with shape (groups, patches, fan-in)."""
    if not isinstance(layer, nn.Linear):
        x = functional.pad(x, layer._reversed_padding_repeated_twice)
        kernel, dilation, stride = layer.kernel_size, layer.dilation, layer.stride
        if x.ndim == 3:  # a 1-D convolution is a 2-D one of height 1
            x = x.unsqueeze(2)
            kernel, dilation, stride = (1, *kernel), (1, *dilation), (1, *stride)
        x = functional.unfold(x, kernel, dilation, 0, stride).mT
    patches = x.reshape(-1, x.shape[-1])
    if len(patches) > _MAX_PATCHES:
        patches = patches[torch.randint(len(patches), (_MAX_PATCHES,), generator=generator)]
    return patches.unflatten(1, (groups_of(layer), -1)).transpose(0, 1)


def per_weight(per_output: Tensor, per_input: Tensor, weight: Tensor) -> Tensor:
    """Return, shaped like `weight`, the product of a value for each output channel and one for each (group, input)."""
    groups = len(per_input)
    return (per_output.reshape(groups, -1, 1) * per_input[:, None]).reshape(weight.shape)


def refit(dense: Tensor, keep: Tensor, curvature: Curvature, start: Tensor | None = None) -> Tensor:
    """Return the weights that are zero outside `keep`, and whose outputs are nearest to those of `dense`.

    Each row w minimizes (w − dense)ᵀ H (w − dense) under its own mask. All rows are solved at once, by conjugate
    gradients from `start`. The preconditioner is Jacobi's, and is zero outside the mask, so those weights stay zero.
    """
    hessian = curvature.damped_hessian()
    groups, fan_in, _ = hessian.shape
    by_group = (groups, -1, fan_in)
    mask = keep.reshape(by_group)
    weights = (dense if start is None else start).reshape(by_group) * mask
    preconditioner = mask / hessian.diagonal(dim1=1, dim2=2)[:, None]
    residual = (dense.reshape(by_group) - weights) @ hessian
    direction = residual * preconditioner
    squared_norm = (residual * direction).sum(2, keepdim=True)
    for _ in range(_SOLVER_ITERATIONS):
        hessian_direction = direction @ hessian
        alpha = squared_norm / (direction * hessian_direction).sum(2, keepdim=True).clamp(min=1e-30)
        weights = weights + alpha * direction
        residual = residual - alpha * hessian_direction
        next_squared_norm = (residual.square() * preconditioner).sum(2, keepdim=True)
        beta = next_squared_norm / squared_norm.clamp(min=1e-30)
        direction = residual * preconditioner + beta * direction
        squared_norm = next_squared_norm
    return weights.reshape(dense.shape)
