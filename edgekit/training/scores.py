"""Judging a model during training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.errors import InputError
from edgekit.training.objective import logits_of
from edgekit.training.samples import Samples


def device_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode without gradients, after which each layer is back in the mode it had."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def top1(model: nn.Module, samples: Samples, batch_size: int = 64) -> float:
    """In percent."""
    return 100 * _mean(model, samples, batch_size, lambda logits, labels: (logits.argmax(1) == labels).sum())


def cross_entropy(model: nn.Module, samples: Samples, batch_size: int = 64) -> float:
    return _mean(model, samples, batch_size, partial(functional.cross_entropy, reduction="sum"))


def _mean(model: nn.Module, samples: Samples, batch_size: int, total_of: Callable[[Tensor, Tensor], Tensor]) -> float:
    total = 0.0
    with evaluating(model):
        for inputs, labels in samples.in_order(batch_size, device_of(model)):
            if labels is None:
                raise InputError(f"{samples.data.source} has no labels to measure accuracy against")
            total += float(total_of(logits_of(model(*inputs)), labels))
    return total / len(samples)
