"""Cutting rows and columns out of layers, so that a checkpoint can repeat it."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from edgekit.compress.common import join
from edgekit.models.card import apply_edit
from edgekit.models.edits import Shrink


def replace_tensors(model: nn.Module, tensors: Mapping[str, Tensor], attributes: Mapping[str, int]) -> None:
    """Give the model smaller tensors and new counts, such as `num_heads`. Both go by their dotted names."""
    if tensors:
        apply_edit(model, Shrink(shapes={name: tuple(x.shape) for name, x in tensors.items()}, counts=dict(attributes)))
        state = model.state_dict(keep_vars=True)
        with torch.no_grad():
            for name, values in tensors.items():
                state[name].copy_(values)


def select_outputs(name: str, layer: nn.Module, rows: Tensor) -> dict[str, Tensor]:
    """The tensors of a layer with only these output channels."""
    return {join(name, key): values[rows] for key, values in layer.state_dict().items() if values.ndim}
