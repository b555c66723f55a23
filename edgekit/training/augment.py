"""Augmentation of a whole batch at once, on its device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from edgekit.errors import InputError
from edgekit.training.objective import Inputs
from edgekit.training.schedule import Augmentation

SHIFT = 1 / 16  # of the side, rounded to whole pixels
SMALLEST_CROP = 0.5  # of the side


def augment(inputs: Inputs, kinds: Sequence[Augmentation]) -> Inputs:
    """Augment the inputs that are images. All get the same random change, so that pairs stay aligned.

    `mix` blends each image with another and leaves labels alone: it is for learning from a teacher.
    """
    images = [x for x in inputs if _is_image(x)]
    if not kinds or not images:
        return inputs
    if len({x.shape[2:] for x in images}) > 1:
        raise InputError("augmentation needs all image inputs to have one size: use --augment none")
    stacked = torch.cat(images, 1) if len(images) > 1 else images[0]
    for kind in kinds:
        stacked = _KINDS[kind](stacked)
    changed = iter(stacked.split([x.shape[1] for x in images], 1))
    return tuple(next(changed) if _is_image(x) else x for x in inputs)


def _is_image(x: Tensor) -> bool:
    return x.ndim == 4 and x.is_floating_point()


def _flip(x: Tensor) -> Tensor:
    return torch.where(torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5, x.flip(3), x)


def _shift(x: Tensor) -> Tensor:
    """Edge pixels fill the gap."""
    for axis in (2, 3):
        side = x.shape[axis]
        reach = round(side * SHIFT)
        offsets = torch.randint(-reach, reach + 1, (len(x), 1), device=x.device)
        positions = (torch.arange(side, device=x.device) + offsets).clamp(0, side - 1)
        x = x.gather(axis, (positions[:, None, :, None] if axis == 2 else positions[:, None, None, :]).expand_as(x))
    return x


def _crop(x: Tensor) -> Tensor:
    sides = torch.empty(len(x), 1, device=x.device).uniform_(SMALLEST_CROP, 1).expand(-1, 2)
    centres = (2 * torch.rand(len(x), 2, device=x.device) - 1) * (1 - sides)
    transforms = torch.cat([torch.diag_embed(sides), centres[:, :, None]], 2)
    grid = functional.affine_grid(transforms, list(x.shape), align_corners=False)
    return functional.grid_sample(x, grid, padding_mode="border", align_corners=False)


def _mix(x: Tensor) -> Tensor:
    return torch.lerp(x, x.roll(1, 0), 0.5 * torch.rand(len(x), 1, 1, 1, device=x.device) ** 2)


_KINDS = {"flip": _flip, "shift": _shift, "crop": _crop, "mix": _mix}
