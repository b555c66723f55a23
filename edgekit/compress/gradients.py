"""Gradients of a model's output that need no labels, and the importance scores made from them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from edgekit.compress.calibration import CalibrationSamples
from edgekit.compress.outputs import float_tensors
from edgekit.progress import track


def fisher_loss(output: Any, generator: torch.Generator) -> Tensor:
    """Return a random loss whose squared gradient is, in expectation, the diagonal of the Fisher information.

    It is a Gaussian projection of the outputs, which gives the Fisher information of their squared error. That of the
    cross-entropy is near zero wherever a classifier is sure, as it is on its own training samples.
    """
    tensors = float_tensors(output)
    directions = [torch.randn(tensor.shape, generator=generator) for tensor in tensors]
    is_classifier = len(tensors) == 1 and tensors[0].ndim == 2 and tensors[0].shape[1] > 1
    if is_classifier:  # a shift of all logits changes no probability
        directions[0] -= directions[0].mean(1, keepdim=True)
    return torch.stack(
        [(tensor * direction).sum() for tensor, direction in zip(tensors, directions, strict=True)]
    ).sum()


@contextmanager
def weights_frozen(model: nn.Module) -> Iterator[None]:
    """Enable gradients, except those of the weights, which would double the cost of a backward pass."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.requires_grad_(False)
    try:
        with torch.enable_grad():
            yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def gate_importance(model: nn.Module, gates: Sequence[Tensor], samples: CalibrationSamples) -> list[Tensor]:
    """Return E|∂loss/∂gate| for each gate (Michel, Levy and Neubig, 2019, "Are sixteen heads really better than one?").

    A gate is a 0/1 mask that the caller's hooks multiply into a part of the model. Samples run one at a time, so that
    gradients of opposite sign do not cancel.
    """
    importances = [torch.zeros_like(gate) for gate in gates]
    generator = torch.Generator().manual_seed(0)
    with weights_frozen(model):
        for inputs in track(samples.batches(1), "Scoring", len(samples)):
            loss = fisher_loss(model(*inputs), generator)
            gradients = torch.autograd.grad(loss, gates, materialize_grads=True)
            for importance, gradient in zip(importances, gradients, strict=True):
                importance += gradient.abs() / len(samples)
    return importances
