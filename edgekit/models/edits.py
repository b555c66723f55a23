"""Changes to a model's structure, as data that a checkpoint can store and replay.

An edit only gives the module the right layers and shapes; the checkpoint's weights are loaded afterwards.
To add one, subclass `BaseEdit` with a new `kind` and list it in `Edit`. Make it with `card.apply_edit`, which
records it. A stored kind never changes its meaning: a new meaning gets a new kind.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt
from torch import nn

from edgekit.blocks import AdderConv2d
from edgekit.errors import InputError

Layer = TypeVar("Layer", bound=nn.Module)


class BaseEdit(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def apply(self, module: nn.Module) -> None:
        """Change `module` in place."""
        raise NotImplementedError


def layer_of(module: nn.Module, name: str, kind: type[Layer]) -> Layer:
    layer = dict(module.named_modules(remove_duplicate=False)).get(name)
    if not isinstance(layer, kind):
        raise InputError(f"the model has no {kind.__name__} called {name!r}")
    return layer


class NewClassifier(BaseEdit):
    """A fresh last layer, for another set of classes."""

    kind: Literal["new_classifier"] = "new_classifier"
    layer: str
    classes: PositiveInt

    def apply(self, module: nn.Module) -> None:
        old = layer_of(module, self.layer, nn.Module)
        new: nn.Module
        if isinstance(old, nn.Conv2d) and old.kernel_size == (1, 1):
            new = nn.Conv2d(old.in_channels, self.classes, 1)
        else:
            new = nn.Linear(layer_of(module, self.layer, nn.Linear).in_features, self.classes)
        module.set_submodule(self.layer, new)


class AdderLayers(BaseEdit):
    """Convolutions replaced by fresh adder layers of the same shape."""

    kind: Literal["adder_layers"] = "adder_layers"
    layers: tuple[str, ...]

    def apply(self, module: nn.Module) -> None:
        for name in self.layers:
            conv: Any = layer_of(module, name, nn.Conv2d)
            adder = AdderConv2d(conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding)
            module.set_submodule(name, adder)


Edit = Annotated[NewClassifier | AdderLayers, Field(discriminator="kind")]
