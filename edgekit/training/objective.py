"""What the loop minimizes."""

import copy
from typing import Any, Self

from torch import Tensor, nn
from torch.nn import functional

from edgekit.errors import InputError

Inputs = tuple[Tensor, ...]


class Objective(nn.Module):
    """Holds the model and whatever trains with it. Called with a batch's inputs and labels, it returns the loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def after_step(self, done: int, total: int) -> None:
        """Runs without gradients after each update. State that must survive a resume belongs in buffers."""


class Supervised(Objective):
    def __init__(self, model: nn.Module, label_smoothing: float = 0.0) -> None:
        super().__init__(model)
        self.label_smoothing = label_smoothing

    def forward(self, inputs: Inputs, labels: Tensor | None) -> Tensor:
        if labels is None:
            raise InputError("training needs labels: put each class's images in a subfolder, or give a CSV")
        return functional.cross_entropy(logits_of(self.model(*inputs)), labels, label_smoothing=self.label_smoothing)


def logits_of(output: Any) -> Tensor:
    """A classifier's scores, from a bare tensor or from the containers that model libraries return."""
    logits = getattr(output, "logits", output)
    logits = logits[0] if isinstance(logits, tuple | list) else logits
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"this needs a classifier, whose output is (batch, classes), not {found}")
    return logits


class _Frozen(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).eval().requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, *inputs: Tensor) -> Any:
        return self.module(*inputs)


def frozen(module: nn.Module) -> nn.Module:
    """A copy, at `.module`, that learns nothing and stays in eval mode whatever its owner is told."""
    return _Frozen(module)
