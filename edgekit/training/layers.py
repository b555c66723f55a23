"""Choosing the layers that a method converts, and converting a model to AdderNet."""

from itertools import pairwise

from torch import nn

from edgekit.blocks import AdderConv2d
from edgekit.errors import InputError
from edgekit.models.card import apply_edit
from edgekit.models.edits import AdderLayers


def weight_layers(model: nn.Module, keep_ends: bool = False) -> dict[str, nn.Conv2d | nn.Linear]:
    """Convolutions and linear layers in the order of their definition; with `keep_ends`, all but the first and last."""
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    return dict(layers[1:-1] if keep_ends else layers)


def to_adder(model: nn.Module, keep_ends: bool = True) -> list[str]:
    """Replace, in place, each plain convolution that a batch norm follows by a fresh adder layer. Return their names.

    Grouped and dilated convolutions stay. So does one without a batch norm: an adder's outputs are all negative.
    """
    leaves = [layer for layer in model.modules() if not list(layer.children())]
    successor = dict(pairwise(leaves))
    names = [
        name
        for name, conv in weight_layers(model, keep_ends).items()
        if isinstance(conv, nn.Conv2d)
        and (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")
        and isinstance(conv.padding, tuple)
        and isinstance(successor.get(conv), nn.BatchNorm2d)
    ]
    if names:
        apply_edit(model, AdderLayers(layers=tuple(names)))
    elif not any(isinstance(layer, AdderConv2d) for layer in leaves):
        raise InputError("the model has no plain convolution followed by batch norm to turn into an adder layer")
    return names
