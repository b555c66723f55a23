"""Judging a model during training. Higher is better."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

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
    correct = 0
    with evaluating(model):
        for inputs, labels in samples.in_order(batch_size, device_of(model)):
            if labels is None:
                raise InputError(f"{samples.data.source} has no labels to measure accuracy against")
            correct += int((logits_of(model(*inputs)).argmax(1) == labels).sum())
    return 100 * correct / len(samples)
