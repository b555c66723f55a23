"""The hyperparameters of a training run."""

import math
from collections import defaultdict
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError
from torch import nn

from edgekit.errors import InputError

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Augmentation = Literal["shift", "flip", "crop", "mix"]

_WARMUP_SHARE = 0.05
"""A heuristic, of the usual size: it lets the optimizer's moment estimates form before the steps are large."""
_ADAM_BETA2 = 0.999
"""The default of Kingma and Ba (2015), and of torch."""
_MIN_MAGNITUDE = 1e-3
"""Lets a tensor of zeros grow. Adafactor (Shazeer and Stern, 2018) scales its steps alike, with the same floor."""


class Schedule(BaseModel):
    """The length, batch size, optimizer and augmentation of a training run.

    The learning rate rises linearly for the first 5% of the steps, and then falls to zero along a cosine.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    epochs: Positive = 10
    steps: PositiveInt | None = None
    """The number of updates. If it is given, `epochs` is ignored."""
    batch_size: PositiveInt = 64
    """The samples of one step, over all processes together."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """SGD uses Nesterov momentum."""
    lr: Positive = 1e-3
    """The peak learning rate."""
    relative_lr: bool = False
    """Whether `lr` is a share of each tensor's root mean square, which makes one rate suit any trained model."""
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    """SGD's momentum, or Adam's β₁."""
    weight_decay: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.01
    """It does not apply to biases, or to the scales of norms."""
    augment: tuple[Augmentation, ...] = ()
    """The augmentations of image inputs, applied in this order."""
    seed: NonNegativeInt = 0
    """It decides the order of the samples, dropout and augmentation."""

    @classmethod
    def checked(cls, **options: Any) -> Self:
        """Return a schedule from a user's options, or raise an `InputError` that names the wrong one.

        None stands for the default, and `augment` may be one string of names joined by commas.
        """
        augment = options.get("augment")
        if isinstance(augment, str):
            options["augment"] = [] if augment in ("", "none") else augment.split(",")
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{problem['loc'][0]}: {problem['msg']}, not {problem['input']!r}") from error

    def steps_per_epoch(self, samples: int) -> int:
        """Return the number of full batches, or 1. A short last batch would give noisy batch-norm statistics."""
        return max(1, samples // self.batch_size)

    def total_steps(self, samples: int) -> int:
        """Return the number of updates for a data set of this many samples."""
        return self.steps or math.ceil(self.epochs * self.steps_per_epoch(samples))

    def lr_at(self, step: int, total: int) -> float:
        """Return the learning rate at `step`, counted from 0, of `total` steps."""
        warmup = math.ceil(_WARMUP_SHARE * total)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        return self.lr * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2

    def create_optimizer(self, module: nn.Module) -> torch.optim.Optimizer:
        """Return the optimizer for those of `module`'s parameters that require gradients."""
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not trainable:
            raise InputError("the model has no parameter to train")
        by_settings: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
        for parameter in trainable:
            weight_decay = self.weight_decay if parameter.ndim > 1 else 0.0
            by_settings[weight_decay, _magnitude(parameter) if self.relative_lr else 1.0].append(parameter)
        groups = [
            {"params": parameters, "weight_decay": weight_decay, "lr_scale": lr_scale}
            for (weight_decay, lr_scale), parameters in by_settings.items()
        ]
        if self.optimizer == "sgd":
            return torch.optim.SGD(groups, self.lr, self.momentum, nesterov=True)
        return torch.optim.AdamW(groups, self.lr, betas=(self.momentum, _ADAM_BETA2))


def _magnitude(parameter: nn.Parameter) -> float:
    return max(float(parameter.detach().square().mean().sqrt()), _MIN_MAGNITUDE)
