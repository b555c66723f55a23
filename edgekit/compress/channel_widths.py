"""Choosing how many channels each layer keeps.

Either one width multiplier is common to the whole model, as in MobileNet, and each set of coupled layers takes the
nearest that its own constraints allow. Or channels go wherever they lose the least for what they cost, as in Group
Fisher pruning (Liu et al., 2021).
"""

import itertools
import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from edgekit.compress.channel_scores import ChannelScores, channel_importance
from edgekit.compress.tracing import CoupledLayers
from edgekit.errors import InputError

_BISECTIONS = 16
"""These find the multiplier within 2⁻¹⁶, which is less than one channel in any layer of up to 65,536."""


def allowed_multipliers(coupling: CoupledLayers, align: int) -> list[float]:
    """Return, in ascending order, the multipliers that give whole, aligned and divisible widths. The last is 1."""
    if coupling.fixed_because:
        return [1.0]
    denominator = math.gcd(*coupling.widths.values())
    constraints = coupling.divisibility + [(width, align) for width in coupling.widths.values()]
    multipliers = []
    for numerator in range(1, denominator):
        if all(count * numerator % (denominator * divisor) == 0 for count, divisor in constraints):
            multipliers.append(numerator / denominator)
    return [*multipliers, 1.0]


def scaled_widths(coupling: CoupledLayers, multiplier: float) -> dict[str, int]:
    return {name: round(width * multiplier) for name, width in coupling.widths.items()}


def multipliers_for_channels(couplings: list[CoupledLayers], share: float, align: int) -> list[float]:
    """Return a multiplier for each coupled set, such that it loses about `share` of its channels."""
    return _nearest([allowed_multipliers(coupling, align) for coupling in couplings], 1 - share)


class WidthCost:
    """The share of a model's MACs or parameters that is left, as a function of its coupled sets' multipliers."""

    def __init__(
        self, name: str, couplings: list[CoupledLayers], layer_costs: Mapping[str, int], other: int = 0
    ) -> None:
        """`other` is the cost that no width changes."""
        self.name = name
        rows = {layer: row for row, layer in enumerate(layer_costs)}
        self._shares = np.array([*layer_costs.values()], float) / (sum(layer_costs.values()) + other or 1)
        # For each layer's outputs and inputs, their channels in each coupled set. After a concat there are several.
        counts = np.zeros((2, len(rows), len(couplings)))
        for index, coupling in enumerate(couplings):
            for use in itertools.chain.from_iterable(coupling.channels):
                if use.layer in rows:
                    counts[int(use.role == "reads"), rows[use.layer], index] += 1
        self._channel_shares = counts / np.maximum(counts.sum(2, keepdims=True), 1)

    def left(self, multipliers: ArrayLike) -> np.ndarray:
        """`multipliers` has the coupled sets along its last axis."""
        outputs, inputs = (1 - (1 - np.asarray(multipliers)) @ shares.T for shares in self._channel_shares)
        return 1 - (1 - outputs * inputs) @ self._shares


def multipliers_for_cost(
    couplings: list[CoupledLayers],
    cost: WidthCost,
    share: float,
    align: int,
    progress: float,
    scores: ChannelScores | None,
) -> list[float]:
    """Return a multiplier for each coupled set, such that the model loses at least `share` of its cost.

    `progress` goes only that part of the way. Without `scores` that compare layers, all get nearly the same multiplier.
    """
    allowed = [allowed_multipliers(coupling, align) for coupling in couplings]
    largest_share = 1 - cost.left(_nearest(allowed, 0))
    if largest_share < share:
        raise InputError(
            f"removing channels can take at most {largest_share:.0%} of this model's {cost.name}, not {share:.0%}"
        )
    most_left = (1 - share) ** progress
    if scores is not None:
        return _least_harmful(allowed, [_losses(coupling, scores) for coupling in couplings], cost, most_left)
    narrow_enough, too_wide = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (narrow_enough + too_wide) / 2
        if cost.left(_nearest(allowed, middle)) <= most_left:
            narrow_enough = middle
        else:
            too_wide = middle
    return _nearest(allowed, narrow_enough)


def _losses(coupling: CoupledLayers, scores: ChannelScores) -> np.ndarray:
    """Return the loss from removing none of its channels, the least important one, the two least, and so on."""
    return np.cumsum([0, *sorted(channel_importance(channel, scores) for channel in coupling.channels)])


def _least_harmful(
    allowed: list[list[float]], losses: list[np.ndarray], cost: WidthCost, most_left: float
) -> list[float]:
    """Narrow one coupled set at a time by its next step, always that with the least loss for the cost that it saves."""

    def loss(index: int, multiplier: float) -> float:
        removed = round((1 - multiplier) * (len(losses[index]) - 1))
        return losses[index][removed] / multiplier  # a heuristic: the fewer channels stay, the less they make up for

    remaining = [each[:-1] for each in allowed]
    multipliers = np.ones(len(allowed))
    while (left := cost.left(multipliers)) > most_left and any(remaining):
        narrowable = [index for index, steps in enumerate(remaining) if steps]
        trials = np.tile(multipliers, (len(narrowable), 1))
        trials[range(len(narrowable)), narrowable] = [remaining[index][-1] for index in narrowable]
        rises = [loss(index, remaining[index][-1]) - loss(index, multipliers[index]) for index in narrowable]
        best = narrowable[np.argmin(rises / np.maximum(left - cost.left(trials), 1e-12))]
        multipliers[best] = remaining[best].pop()
    return multipliers.tolist()


def _nearest(allowed: list[list[float]], common_multiplier: float) -> list[float]:
    return [min(multipliers, key=lambda multiplier: abs(multiplier - common_multiplier)) for multipliers in allowed]
