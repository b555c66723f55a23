"""The search space of `optimize`: precision, bits per weight, and six ways to shrink the model itself."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from edgekit.capture.stored import StoredModel
from edgekit.errors import InputError
from edgekit.manifest import COMPILED_FORMATS
from edgekit.pipeline.source import Source
from edgekit.recipe import Recipe
from edgekit.results.tradeoff import Precision, Setting, Structure

Dimension = Literal["side", "macs", "parameters", "channels", "sparsity", "rank"]
"""Smaller images, fewer channels (for MACs, for parameters, or in every layer), zeroed weights, or low-rank layers."""
Reductions = Mapping[Dimension, float]
"""How far to go along each dimension. A reduction of r is meant to leave exp(−r) of the size, latency or RAM."""

_BREAK_EVEN_DENSITY_ONNX, _BREAK_EVEN_DENSITY = 0.75, 0.6
"""A heuristic: with more weights left than this, a sparse file is hardly smaller. ONNX's bit masks cost the least."""
_MAX_RANK_ERROR = 0.6
"""A heuristic: the relative error of a factorized layer as the reduction grows without bound."""


@dataclass(frozen=True)
class SearchSpace:
    precisions: tuple[Precision, ...]
    """From the fastest to the most exact."""
    is_strict: bool = False
    restructurable: bool = False
    sides: tuple[int, ...] = ()
    """The images' shorter side: the model's own, then ever smaller ones."""
    break_even_density: float = _BREAK_EVEN_DENSITY
    sparse_is_smaller: bool = True
    sparse_is_faster: bool = False

    def gains_from_learning(self, setting: Setting) -> bool:
        """Whether the setting has an error that keeping layers in float cannot mend."""
        return (self.is_strict or setting.bits < 8) and setting.precision not in ("float32", "exact")

    def dimensions_for_size(self) -> list[Dimension]:
        """Return those that make a file smaller, the least harmful first."""
        return self._those_that_help({"parameters": True, "sparsity": self.sparse_is_smaller, "rank": True})

    def dimensions_for_latency(self) -> list[Dimension]:
        """Return those that make a file faster, the least harmful first."""
        return self._those_that_help(
            {"side": len(self.sides) > 1, "macs": True, "sparsity": self.sparse_is_faster, "rank": True}
        )

    def dimensions_for_ram(self) -> list[Dimension]:
        """Return those that make the arena smaller. The largest tensors set it, and their layers may have few MACs."""
        return self._those_that_help({"side": len(self.sides) > 1, "channels": True})

    def _those_that_help(self, helps: Mapping[Dimension, bool]) -> list[Dimension]:
        return [dimension for dimension in helps if helps[dimension] and self.restructurable]

    def structure(self, reductions: Reductions, tuning_steps: int) -> Structure:
        left = {dimension: math.exp(-reductions.get(dimension, 0)) for dimension in get_args(Dimension)}
        return Structure(
            side=self._side_for_area(left["side"]) if left["side"] < 1 else None,
            macs=round(1 - left["macs"], 2),
            parameters=round(1 - left["parameters"], 2),
            channels=round(1 - left["channels"], 2),
            sparsity=round(1 - self.break_even_density * left["sparsity"], 2) if left["sparsity"] < 1 else 0,
            rank_error=round(_MAX_RANK_ERROR * (1 - left["rank"]), 2),
            steps=tuning_steps if reductions else 0,
        )

    def _side_for_area(self, share: float) -> int:
        """Return the largest smaller side that leaves at most this share of the pixels, or else the smallest."""
        own, *smaller = self.sides
        return next((side for side in smaller if side <= own * share**0.5), smaller[-1])


def search_space_for(source: Source, recipe: Recipe, min_side: int | None) -> SearchSpace:
    (format,) = recipe.to
    model = source.model
    # Pruning and training take batches of one shape, with no state.
    has_plain_batches = not (model.interface or source.data.is_ragged or any(spec.ranges for spec in model.inputs))
    restructurable = not isinstance(model.module, StoredModel) and has_plain_batches
    sides: tuple[int, ...] = ()
    if min_side is not None:
        if not (restructurable and source.model.preprocessing and source.data.holds_images):
            raise InputError(
                "--min-input-size needs images of one size, and a PyTorch model: not a .pt2, .onnx or .tflite file"
            )
        sides = _sides_down_to(min_side, own_side=min(source.model.preprocessing.size))
    return SearchSpace(
        _precisions(recipe),
        is_strict=recipe.strict,
        restructurable=restructurable,
        sides=sides,
        break_even_density=_BREAK_EVEN_DENSITY_ONNX if format == "onnx" else _BREAK_EVEN_DENSITY,
        sparse_is_smaller=not (format == "tflite" and recipe.is_for_micro),  # TFLite Micro reads only dense weights
        sparse_is_faster=format in COMPILED_FORMATS,
    )


def _precisions(recipe: Recipe) -> tuple[Precision, ...]:
    if recipe.strict:
        return "fastest", "default"
    if "int8" in (recipe.input, recipe.output):
        return "fastest", "default", "wider", "widest"
    return get_args(Precision)


def _sides_down_to(min_side: int, own_side: int) -> tuple[int, ...]:
    if not 0 < min_side < own_side:
        raise InputError(f"--min-input-size must be below the model's {own_side} pixels, not {min_side}")
    stride = max(2 ** (own_side.bit_length() - 4), 1)  # 16 for 224: multiples of a power of two halve evenly
    largest_smaller = (own_side - 1) // stride * stride
    return own_side, *range(largest_smaller, min_side, -stride), min_side
