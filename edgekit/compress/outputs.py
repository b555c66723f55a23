"""Running the user's model, and checking its outputs after layers were cut."""

from typing import Any

import torch
from torch import Tensor, nn

from edgekit.errors import InputError
from edgekit.models.card import card_of
from edgekit.training.objective import Inputs
from edgekit.training.self_distillation import output_tensors

_RELATIVE_TOLERANCE = 1e-3
"""A heuristic: far above the error of summing float32 in another order, and far below that of a misplaced channel."""


def float_tensors(output: Any) -> list[Tensor]:
    """Return the floating-point tensors in a model's output, which may be any nesting of tuples, lists and dicts."""
    return [tensor for tensor in output_tensors(output) if tensor.is_floating_point()]


def float_outputs(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """Run the model on copies of `inputs`, and return its floating-point outputs. Any failure is an `InputError`."""
    try:
        with torch.no_grad():
            return float_tensors(model(*(x.clone() for x in inputs)))
    except Exception as error:  # it is the user's code
        shapes = " and ".join(str(tuple(x.shape)) for x in inputs)
        raise InputError(f"{card_of(model).name} fails on input of shape {shapes}: {error}") from error


def reproduces(model: nn.Module, inputs: Inputs, expected: list[Tensor]) -> bool:
    """Return whether the model runs, and gives the `expected` outputs up to rounding."""
    try:
        actual = float_outputs(model, inputs)
    except InputError:
        return False
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return False
    return all((a - b).norm() <= _RELATIVE_TOLERANCE * b.norm() for a, b in zip(actual, expected, strict=True))
