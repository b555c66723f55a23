"""BinaryConnect (Courbariaux et al., 2015): both passes use binary weights, and the updates go to real ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from edgekit.errors import InputError
from edgekit.training.layers import weight_layers

_GROWTH = 1.02
"""Not in the paper. A weight between the bounds draws noise, and nothing in its gradient says so. Growing a little
before each pass, it settles at a bound as the learning rate falls."""


class Binarize(nn.Module):
    """Maps weights to ±`bound`, by sign or, if stochastic, with P(+) = clip((w / bound + 1) / 2, 0, 1).

    The paper's bound is 1, and it scales each layer's learning rate to match. Using the layer's own scale as the
    bound does the same, and also suits layers that have no batch norm.
    """

    bound: Tensor

    def __init__(self, bound: float = 1.0, stochastic: bool = False) -> None:
        super().__init__()
        self.register_buffer("bound", torch.tensor(bound))
        self.stochastic = stochastic

    def forward(self, weight: Tensor) -> Tensor:
        if self.stochastic and not self.training:
            return weight  # the mean of the draws, as in the paper
        threshold = (2 * torch.rand_like(weight) - 1) * self.bound if self.stochastic else 0
        binary = torch.where(weight >= threshold, self.bound, -self.bound)
        return binary + (weight - weight.detach())  # the value of `binary`, with the gradient passed straight on


@contextmanager
def binary_connect(model: nn.Module, stochastic: bool = False, keep_ends: bool = True) -> Iterator[list[str]]:
    """Train `model` with binary weights inside this block, by any loop. Yields the names of the binary layers.

    The real weights are clipped before each training pass, which equals clipping them after each update.
    On leaving, the layers are ordinary again, holding the binary weights (or, if stochastic, the real ones).
    """
    layers = weight_layers(model, keep_ends)
    if not layers:
        raise InputError("the model has no convolution or linear layer to binarize, besides its first and last")
    clipped = []
    for layer in layers.values():
        weight = layer.weight
        binarize = Binarize(2 * weight.detach().abs().mean().item() or 1.0, stochastic)  # a uniform draw's limit
        parametrize.register_parametrization(layer, "weight", binarize.train(layer.training))
        clipped.append((weight, binarize))

    def clip(*_: object, growth: float = _GROWTH if stochastic else 1) -> None:
        for weight, binarize in clipped:
            weight.data.mul_(growth if binarize.training else 1).clamp_(-binarize.bound, binarize.bound)

    hook = model.register_forward_pre_hook(clip)
    try:
        yield list(layers)
    finally:
        hook.remove()
        clip(growth=1)
        for layer, (_, binarize) in zip(layers.values(), clipped, strict=True):
            binarize.eval()
            parametrize.remove_parametrizations(layer, "weight")
