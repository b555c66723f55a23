"""What the translation of one PyTorch operator works with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from edgekit.graph import Graph, Shape, compose

Value = str | torch.Tensor | float
"""The name of a graph tensor, or a constant."""

# Masks use −inf. A finite stand-in behaves alike under softmax, and survives multiplication by zero.
_LARGEST_CONSTANT = 1e30


class Unsupported(Exception):
    """An operator was used in a way that the graph cannot express."""


class BatchIsFixed(Exception):
    """The model uses its batch size in a way that only works out for one given size."""


def dimension(length: int | torch.SymInt) -> int:
    if isinstance(length, int):
        return length
    expression = length.node.expr
    factor, rest = expression.as_coeff_Mul()
    if expression.is_Integer:
        return int(expression)
    if rest.is_Symbol and factor.is_Integer and factor > 0:
        return -int(factor)
    raise BatchIsFixed


def shape_of(tensor: torch.Tensor) -> Shape:
    return tuple(dimension(length) for length in tensor.shape)


def array(constant: Any) -> np.ndarray:
    if isinstance(constant, str):
        raise Unsupported("needs a constant where the model computes a value")
    if isinstance(constant, torch.SymInt):
        raise BatchIsFixed
    values = constant.detach().float().numpy() if isinstance(constant, torch.Tensor) else np.float32(constant)
    return np.clip(values, -_LARGEST_CONSTANT, _LARGEST_CONSTANT)


@dataclass
class Context:
    graph: Graph
    result: Any = None
    """PyTorch's stand-in for the result of the operator in hand."""
    _weights: dict[tuple[int, Shape, Shape], tuple[torch.Tensor, str]] = field(default_factory=dict)

    @property
    def result_shape(self) -> Shape:
        return shape_of(self.result)

    def shape(self, x: Value) -> Shape:
        return self.graph[x].shape if isinstance(x, str) else array(x).shape

    def axis(self, x: Value, dim: int) -> int:
        return dim % len(self.shape(x))

    def real(self, x: Value) -> str:
        """The value as a float tensor of the graph."""
        if not isinstance(x, str):
            return self.graph.constant(array(x))
        return x if self.graph[x].dtype == "float32" else self.graph.add("cast", x, dtype="float32")

    def weight(self, constant: torch.Tensor) -> str:
        """Layers that share a parameter share a constant."""
        values = array(constant)
        key = (constant.data_ptr(), tuple(constant.shape), constant.stride())
        if key not in self._weights:
            self._weights[key] = (constant, self.graph.constant(values))  # held, so that its address stays its own
        return self._weights[key][1]

    def elementwise(self, op: str, *operands: Value, **node: Any) -> str:
        rank = max(len(self.shape(x)) for x in operands)
        names = [
            compose.with_rank(self.graph, self.real(x), rank)
            if isinstance(x, str)
            else self.graph.constant(np.array(array(x), ndmin=rank))
            for x in operands
        ]
        return self.graph.add(op, *names, **node)

    def reshape(self, x: str, shape: Shape | None = None) -> str:
        return compose.reshape(self.graph, x, self.result_shape if shape is None else shape)


TRANSLATIONS: dict[str, Callable[..., Any]] = {}
"""By ATen name. Each takes the context and then the operator's own arguments."""


def translates(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(translation: Callable[..., Any]) -> Callable[..., Any]:
        TRANSLATIONS.update(dict.fromkeys(names, translation))
        return translation

    return register
