"""Scoring parts of a model by the gradient of a mask on them (Michel, Levy and Neubig, 2019)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from edgekit.compress.common import Calibration
from edgekit.compress.curvature import probe_loss, weights_frozen
from edgekit.progress import track


def gate_importance(model: nn.Module, gates: Sequence[Tensor], samples: Calibration) -> list[Tensor]:
    """E|∂loss/∂gate|, for gates that the caller's hooks multiply in. One sample at a time, so that none cancel."""
    totals = [torch.zeros_like(gate) for gate in gates]
    generator = torch.Generator().manual_seed(0)
    with weights_frozen(model):
        for inputs in track(samples.batches(1), "Scoring", len(samples)):
            gradients = torch.autograd.grad(probe_loss(model(*inputs), generator), gates, materialize_grads=True)
            for total, gradient in zip(totals, gradients, strict=True):
                total += gradient.abs() / len(samples)
    return totals
