"""How much a change of weights changes a model's output, and the weights that change it least.

To second order, changing row o of a layer by d costs output[o] × d·input·dᵀ. No labels are needed.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.compress.common import Calibration, Weighted, float_leaves, groups_of, outputs_of
from edgekit.models.untrained import batch_norms
from edgekit.progress import track

MAX_FAN_IN = 8192
_MAX_POSITIONS = 4096  # per batch and layer; neighbouring pixels add little
_DAMPING = 0.01
_SOLVER_STEPS = 25


@dataclass
class Curvature:
    input: Tensor
    """The second moments of what a row multiplies: (groups, fan-in, fan-in)."""
    output: Tensor
    """The squared gradient of each output channel."""
    rows: int = 0
    """How many were seen."""

    def damped(self, share: float = _DAMPING) -> Tensor:
        """With fewer rows than inputs, any weight seems to stand in for any other, so then they count for less."""
        fan_in = self.input.shape[1]
        share += fan_in / (fan_in + self.rows)
        level = self.input.diagonal(dim1=1, dim2=2).mean().clamp(min=1e-20)
        return self.input + share * level * torch.eye(fan_in)

    def steady_output(self) -> Tensor:
        """An output that few samples never excite, such as a class that is not among them, may still matter."""
        doubt = 0.1 + len(self.output) / (len(self.output) + self.rows)
        return self.output + doubt * self.output.mean() + 1e-20


def probe_loss(output: Any, generator: torch.Generator) -> Tensor:
    """A random loss whose squared gradients are the Fisher information.

    For a classifier it is the cross-entropy of labels drawn from its own scores; otherwise a random projection.
    """
    leaves = float_leaves(output)
    if len(leaves) == 1 and leaves[0].ndim == 2 and leaves[0].shape[1] > 1:
        labels = torch.multinomial(leaves[0].detach().softmax(1), 1, generator=generator)[:, 0]
        return functional.cross_entropy(leaves[0], labels, reduction="sum")
    return torch.stack([(leaf * torch.randn(leaf.shape, generator=generator)).sum() for leaf in leaves]).sum()


@contextmanager
def weights_frozen(model: nn.Module) -> Iterator[None]:
    """Gradients flow, but skip the weights, which would double their cost."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.requires_grad_(False)
    try:
        with torch.enable_grad():
            yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def measure(model: nn.Module, layers: Mapping[str, Weighted], samples: Calibration) -> dict[str, Curvature]:
    """One pass forward and back. Layers that never run, or whose fan-in is over the limit, are left out."""
    found: dict[str, Curvature] = {}
    generator = torch.Generator().manual_seed(0)

    def observe(name: str, layer: Weighted, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        rows = _patches(layer, inputs[0].detach(), generator)
        if name not in found:
            found[name] = Curvature(
                torch.zeros(len(rows), rows.shape[2], rows.shape[2]), torch.zeros(len(layer.weight))
            )
        found[name].input.baddbmm_(rows.mT, rows, alpha=len(inputs[0]) / len(samples) / rows.shape[1])
        found[name].rows += rows.shape[1]
        output.requires_grad_().register_hook(partial(observe_gradient, name, layer))
        return output.clone()  # the next layer may work in place

    def observe_gradient(name: str, layer: Weighted, gradient: Tensor) -> None:
        channels_last = gradient if isinstance(layer, nn.Linear) else gradient.movedim(1, -1)
        found[name].output += channels_last.square().reshape(-1, len(layer.weight)).sum(0) / len(samples)

    with ExitStack() as hooks, weights_frozen(model):
        for name, layer in layers.items():
            if layer.weight[0].numel() <= MAX_FAN_IN:
                hooks.enter_context(layer.register_forward_hook(partial(observe, name)))
        for inputs in track(samples.batches(8), "Measuring curvature", -(-len(samples) // 8)):
            loss = probe_loss(model(*inputs), generator)
            if loss.requires_grad:
                loss.backward()
    return found


def _patches(layer: Weighted, x: Tensor, generator: torch.Generator) -> Tensor:
    """What the layer's rows multiply: (groups, positions, fan-in)."""
    if not isinstance(layer, nn.Linear):
        lift = (1,) * (4 - x.ndim)  # a 1-D convolution is a 2-D one of height 1
        kernel, dilation, stride = (lift + sizes for sizes in (layer.kernel_size, layer.dilation, layer.stride))
        x = functional.pad(x, layer._reversed_padding_repeated_twice)
        x = functional.unfold(x.unsqueeze(2) if lift else x, kernel, dilation, 0, stride).mT
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) > _MAX_POSITIONS:
        rows = rows[torch.randint(len(rows), (_MAX_POSITIONS,), generator=generator)]
    return rows.unflatten(1, (groups_of(layer), -1)).transpose(0, 1)


def refit(target: Tensor, keep: Tensor, curvature: Curvature, start: Tensor | None = None) -> Tensor:
    """The weights, zero outside `keep`, whose outputs are nearest to `target`'s. By conjugate gradients, row by row."""
    moments = curvature.damped()
    shape = (len(moments), -1, moments.shape[1])
    mask = keep.reshape(shape)
    weights = (target if start is None else start).reshape(shape) * mask
    scale = mask / moments.diagonal(dim1=1, dim2=2)[:, None]
    residual = (target.reshape(shape) - weights) @ moments
    direction = residual * scale
    size = (residual * direction).sum(2, keepdim=True)
    for _ in range(_SOLVER_STEPS):
        effect = direction @ moments
        step = size / (direction * effect).sum(2, keepdim=True).clamp(min=1e-30)
        weights = weights + step * direction
        residual = residual - step * effect
        size, previous = (residual.square() * scale).sum(2, keepdim=True), size
        direction = residual * scale + size / previous.clamp(min=1e-30) * direction
    return weights.reshape(target.shape)


def realign_norms(model: nn.Module, original: nn.Module, samples: Calibration) -> None:
    """Move batch-norm statistics so that each norm's output has the mean and spread that it has in `original`."""
    totals: dict[nn.Module, Tensor] = {}

    def observe(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].reshape(*inputs[0].shape[:2], -1)
        count, mean = len(x) * x.shape[2], x.mean((0, 2), keepdim=True)
        # Ten times as fast as var_mean over these axes.
        variance = torch.linalg.vector_norm(x - mean, dim=2).double().square().sum(0) / count
        mean = mean.flatten().double()
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * count
        totals[norm] = totals.get(norm, 0) + moments

    def realign(before: Any, norm: Any, inputs: tuple[Tensor, ...]) -> None:
        observe(norm, inputs)
        (old_mean, old_variance), (mean, variance) = (_statistics(totals[each]) for each in (before, norm))
        floor = 0.01 * before.running_var + norm.eps  # few samples say little about a channel that hardly varies
        ratio = (variance + floor) / (old_variance + floor)
        norm.running_var.copy_(((before.running_var + norm.eps) * ratio - norm.eps).clamp(min=0))
        norm.running_mean.copy_(mean + (before.running_mean - old_mean) * ratio.sqrt())

    pairs = list(zip(batch_norms(original), batch_norms(model), strict=True))
    with ExitStack() as hooks:
        for before, norm in pairs:
            hooks.enter_context(before.register_forward_pre_hook(observe))
            hooks.enter_context(norm.register_forward_pre_hook(partial(realign, before)))
        for inputs in samples.batches() if pairs else ():
            outputs_of(original, inputs)
            outputs_of(model, inputs)


def _statistics(totals: Tensor) -> tuple[Tensor, Tensor]:
    mean = totals[1] / totals[0]
    return mean, (totals[2] / totals[0] - mean**2).clamp(min=0)
