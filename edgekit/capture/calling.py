"""How a model is called, and how its outputs are nested, alike for tracing and for running it."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch


def parameters_of(module: torch.nn.Module) -> dict[str, bool]:
    """The named parameters of `forward`, and whether each must be given."""
    parameters = inspect.signature(module.forward).parameters.values()
    return {p.name: p.default is p.empty for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def arguments(
    module: torch.nn.Module, inputs: Sequence[torch.Tensor], names: Sequence[str] | None
) -> tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]]:
    """By keyword where `forward` has these names, and otherwise by position."""
    if names and len(names) == len(inputs) and set(names) <= set(parameters_of(module)):
        return (), dict(zip(names, inputs, strict=True))
    return tuple(inputs), {}


def plain_outputs(value: Any) -> Any:
    """Tensors in plain dicts, lists and tuples. Anything else, such as None or a decoder's cache, is left out."""
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain for key, item in value.items() if (plain := plain_outputs(item)) is not None} or None
    if isinstance(value, list | tuple):
        items = [plain for item in value if (plain := plain_outputs(item)) is not None]
        return (items if isinstance(value, list) else tuple(items)) or None
    return value if isinstance(value, torch.Tensor) else None


@contextmanager
def inference() -> Iterator[None]:
    """Without gradients, and without the fused transformer kernels, which hide their operators from a trace."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
