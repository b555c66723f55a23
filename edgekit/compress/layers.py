"""Finding a model's layers by type or by name."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from edgekit.errors import InputError
from edgekit.models.card import card_of
from edgekit.training.layers import WeightedLayer


def weighted_layers(model: nn.Module) -> dict[str, WeightedLayer]:
    """Return the model's convolutions and linear layers by name."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, WeightedLayer)}


def matching_names(model: nn.Module, patterns: str | Sequence[str]) -> set[str]:
    """Return the names of the modules that these names or wildcards select, and of all their submodules."""
    if isinstance(patterns, str):
        patterns = [patterns]
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    selected = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not matches:
            raise InputError(f"no module of {card_of(model).name} matches {pattern!r}")
        selected |= matches
    return selected


def groups_of(layer: nn.Module) -> int:
    """Return a convolution's number of groups, and 1 for any other layer."""
    return getattr(layer, "groups", 1)


def is_depthwise(layer: WeightedLayer) -> bool:
    return groups_of(layer) > 1 and layer.weight.shape[1] == 1


def dotted(*names: str) -> str:
    """Join names into a module path. Empty names, such as that of the model itself, are left out."""
    return ".".join(name for name in names if name)
