"""How long and how fast to train."""

import math
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError
from torch import nn

from edgekit.errors import InputError

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Augmentation = Literal["shift", "flip", "crop", "mix"]


class Schedule(BaseModel):
    """The learning rate rises for the first 5% of the steps, then falls to zero along a cosine."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    epochs: Positive = 10
    steps: PositiveInt | None = None
    """Overrides `epochs`."""
    batch_size: PositiveInt = 64
    """Over all processes together."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: Positive = 1e-3
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    """Also Adam's β₁."""
    weight_decay: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.01
    """Biases and norm gains are never decayed."""
    augment: tuple[Augmentation, ...] = ()
    seed: NonNegativeInt = 0

    @classmethod
    def checked(cls, **options: Any) -> Self:
        """A schedule from a user's options. None stands for the default."""
        if isinstance(augment := options.get("augment"), str):
            options["augment"] = [] if augment in ("", "none") else augment.split(",")
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{problem['loc'][0]}: {problem['msg']}, not {problem['input']!r}") from error

    def steps_per_epoch(self, samples: int) -> int:
        """A short last batch is left out: it would give noisy batch-norm statistics."""
        return max(1, samples // self.batch_size)

    def total_steps(self, samples: int) -> int:
        return self.steps or math.ceil(self.epochs * self.steps_per_epoch(samples))

    def lr_at(self, step: int, total: int) -> float:
        warmup = math.ceil(0.05 * total)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        return self.lr * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2

    def create_optimizer(self, module: nn.Module) -> torch.optim.Optimizer:
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not trainable:
            raise InputError("the model has no parameter to train")
        groups = [
            {"params": [p for p in trainable if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
        ]
        if self.optimizer == "sgd":
            return torch.optim.SGD(groups, self.lr, self.momentum, nesterov=True)
        return torch.optim.AdamW(groups, self.lr, betas=(self.momentum, 0.999))
