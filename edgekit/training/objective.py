"""Objectives: modules that compute the loss which the training loop minimizes."""

import copy
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from edgekit.errors import InputError

Inputs = tuple[Tensor, ...]
UNLABELLED = -100
"""The label of a sample that has none, in a batch where others do. torch's cross-entropy ignores it."""


class Objective(nn.Module):
    """The base of all objectives. It holds the `model`, and whatever trains with it, such as a discriminator.

    A subclass defines `forward(inputs, labels)`, which returns one batch's loss. `inputs` is a tuple of tensors, and
    `labels` is a tensor of class indices or None.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def after_step(self, done: int, total: int) -> None:
        """Called by `fit`, without gradients, after `done` of `total` updates. By default it does nothing.

        Keep any state that must survive a resume in buffers.
        """


class Supervised(Objective):
    """The objective of a classifier that learns from labels: their cross-entropy, with optional label smoothing.

    `priors` are the classes' relative sizes in the data. Their logarithms are added to the logits in the loss, so that
    the model itself learns to treat the classes as equally likely (Menon et al., 2021, "Long-tail learning via logit
    adjustment").
    """

    log_priors: Tensor | None

    def __init__(self, model: nn.Module, label_smoothing: float = 0.0, priors: ArrayLike | None = None) -> None:
        super().__init__(model)
        self.label_smoothing = label_smoothing
        self.register_buffer("log_priors", None if priors is None else torch.tensor(priors, dtype=torch.float32).log())

    def forward(self, inputs: Inputs, labels: Tensor | None) -> Tensor:
        """Return the mean cross-entropy of one batch, which must have labels."""
        if labels is None:
            raise InputError("training needs labels: put each class's images in a subfolder, or give a CSV")
        logits = logits_of(self.model(*inputs))
        if self.log_priors is not None:
            logits = logits + self.log_priors
        return functional.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)


def logits_of(output: Any) -> Tensor:
    """Return a classifier's logits, from a bare tensor or from the containers that model libraries return."""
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
    """Return a copy of `module` that learns nothing, and stays in eval mode when its parent is set to train.

    The result is called as `module` is. The copy itself is its `.module`.
    """
    return _Frozen(module)
