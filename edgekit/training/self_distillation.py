"""Self-distillation: a compressed or quantized model learns to give its original's outputs."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from edgekit.training.distillation import soft_target_loss
from edgekit.training.objective import UNLABELLED, Inputs, Objective, frozen

_LABEL_SHARE = 0.5
"""A heuristic: the labels and the original count alike."""
_LEAST_POWER = 1e-12
"""Keeps an output of zeros from dividing by zero."""


class SelfDistillation(Objective):
    """The loss is the mean over the float outputs of ‖output − original‖² / ‖original‖².

    For a model that `gives_logits` it is the KL divergence instead, mixed with the cross-entropy of any labels. With
    `image_size`, the model gets the first input scaled to that height and width, and the original gets it as it is.
    """

    def __init__(
        self,
        model: nn.Module,
        original: nn.Module,
        gives_logits: bool = False,
        image_size: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(model)
        self.original = frozen(original)
        self.gives_logits = gives_logits
        self.image_size = image_size

    def forward(self, inputs: Inputs, labels: Tensor | None = None) -> Tensor:
        with torch.no_grad():
            expected = output_tensors(self.original(*(x.clone() for x in inputs)))  # it may work in place
        if self.image_size:
            inputs = (resize_images(inputs[0], self.image_size), *inputs[1:])
        actual = output_tensors(self.model(*inputs))
        if self.gives_logits:
            loss = soft_target_loss(actual[0], expected[0], temperature=1)
            if labels is None:
                return loss
            label_loss = functional.cross_entropy(actual[0], labels, reduction="sum") / len(labels)
            labelled_share = (labels != UNLABELLED).float().mean()
            return (1 - _LABEL_SHARE * labelled_share) * loss + _LABEL_SHARE * label_loss
        errors = [
            relative_error(output, target)
            for output, target in zip(actual, expected, strict=True)
            if target.is_floating_point() and output.shape == target.shape  # a list of boxes may have another length
        ]
        return torch.stack(errors).mean() if errors else inputs[0].new_zeros((), dtype=torch.float32)


def relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    return functional.mse_loss(actual, expected, reduction="sum") / expected.square().sum().clamp(min=_LEAST_POWER)


def resize_images(images: Tensor, size: tuple[int, int]) -> Tensor:
    return functional.interpolate(images, size, mode="bicubic", antialias=True)


def output_tensors(outputs: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
