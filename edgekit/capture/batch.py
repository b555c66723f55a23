"""The open batch size: dimensions and constants that depend on it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_map

from edgekit.graph import Shape

PROBED_BATCHES = (2, 3, 5)
"""What depends on the batch size is worked out for these. Not for 1, which squeezes and broadcasts unlike the rest."""


class BatchIsFixed(Exception):
    """The model uses its batch size in a way that only works out for one given size."""


@dataclass(frozen=True)
class PerBatch:
    """A constant whose shape depends on the batch size, such as a class token expanded to the batch."""

    shape: Shape
    probes: tuple[torch.Tensor, ...]

    def one_sample(self) -> torch.Tensor:
        """The part that every sample repeats."""
        part = self.probes[0][tuple(slice(abs(length)) for length in self.shape)]
        for batch, probe in zip(PROBED_BATCHES, self.probes, strict=True):
            if not torch.equal(part.repeat([batch if length < 0 else 1 for length in self.shape]), probe):
                raise BatchIsFixed
        return part


def at_batch(values: Any, batch: int) -> Any:
    """Any nesting of values, with those that depend on the batch size made concrete."""

    def concrete(value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            expression = value.node.expr
            return int(expression.subs(dict.fromkeys(expression.free_symbols, batch)))
        if isinstance(value, torch.SymFloat | torch.SymBool):
            raise BatchIsFixed
        return value.probes[PROBED_BATCHES.index(batch)] if isinstance(value, PerBatch) else value

    return tree_map(concrete, values)


def has_known_size(value: Any) -> bool:
    """False where a size depends on the input's values, as after `nonzero`."""
    return not isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat) or not free_unbacked_symbols(value)


def dimension(length: int | torch.SymInt) -> int:
    if isinstance(length, int):
        return length
    sizes = [at_batch(length, batch) for batch in PROBED_BATCHES]
    factor = sizes[0] // PROBED_BATCHES[0]
    if len(set(sizes)) == 1:
        return sizes[0]
    if sizes != [factor * batch for batch in PROBED_BATCHES]:
        raise BatchIsFixed
    return -factor


def shape_of(tensor: torch.Tensor) -> Shape:
    shape = tuple(dimension(length) for length in tensor.shape)
    if sum(length < 0 for length in shape) > 1:
        raise BatchIsFixed
    return shape
