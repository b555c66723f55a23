"""How weights are kept. Each form puts a layer's weights on a grid that the exporters can store compactly."""

from collections.abc import Collection
from typing import Any

import numpy as np

from edgekit.errors import InputError
from edgekit.graph import Graph, Kind, Node, Quant
from edgekit.quantize.rounding import round_to_integers
from edgekit.quantize.statistics import Statistics

_SMALL_WEIGHT = 16_384
"""Below this many values, a float layer of an int8 model keeps its weights exact."""


def check_form(form: str | None, precision: str) -> None:
    if form not in (None, "int8"):
        raise InputError(f"unknown storage {form!r}: choose int8")


def levels(form: str | None) -> int | None:
    """How many steps lie between zero and the largest weight, where the form allows fewer than int8 does."""
    return None


def round_for_int8(
    weights: np.ndarray, covariance: np.ndarray | None, form: str | None, **kernel: Any
) -> tuple[np.ndarray, np.ndarray]:
    """int8 codes and scales for an integer layer. The arguments are those of `round_to_integers`."""
    return round_to_integers(weights, covariance, **kernel)


def store_float_layers(
    graph: Graph, statistics: Statistics | None, form: str | None, exact: Collection[str] = ()
) -> Graph:
    """Shrink the weights of layers that compute in float, but for those named in `exact`.

    Without a `form`, these are the few float layers of an int8 model, and only large weights shrink.
    """
    graph = graph.copy()
    for node in graph.nodes:
        if node.kind is Kind.WEIGHTED and node.output not in exact and _shrinks(graph, node, form):
            weight = graph[node.inputs[1]].values
            codes, scale = round_to_integers(weight.reshape(1, len(weight), -1), None, 127, np.float32([1e-30]))
            quant = Quant.symmetric(scale.reshape(-1, *[1] * (weight.ndim - 1)), 127)
            graph.update(node.inputs[1], data=quant.dequantize(codes.reshape(weight.shape)), quant=quant)
    return graph


def _shrinks(graph: Graph, node: Node, form: str | None) -> bool:
    weight = graph[node.inputs[1]]
    return weight.quant is None and not node.attrs.get("derived") and (form is not None or weight.size >= _SMALL_WEIGHT)
