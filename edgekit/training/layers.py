"""Choosing the layers that a training method converts."""

from torch import nn

WeightedLayer = nn.Conv1d | nn.Conv2d | nn.Linear


def conv2d_and_linear_layers(model: nn.Module, keep_ends: bool = False) -> dict[str, nn.Conv2d | nn.Linear]:
    """Return these layers by name, in the order of their definition. `keep_ends` leaves out the first and the last."""
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    return dict(layers[1:-1] if keep_ends else layers)
