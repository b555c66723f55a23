"""Structured pruning: removing channels and neurons, so that layers become narrower and faster.

1. `tracing.py` finds which layers' channels depend on each other.
2. `channel_scores.py` scores the channels.
3. `channel_widths.py` chooses how many channels each layer keeps.
4. `channel_selection.py` chooses which ones stay, and cuts the others out.

With data, the layers that read a removed channel are refitted by least squares to their original outputs, as in He,
Zhang and Sun (2017, "Channel pruning for accelerating very deep neural networks").
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from edgekit.compress.arguments import check_progress, check_share, uses_second_order
from edgekit.compress.batch_norms import correct_batch_norms
from edgekit.compress.calibration import CalibrationSamples, example_inputs_for
from edgekit.compress.channel_scores import magnitude_scores, second_order_scores
from edgekit.compress.channel_selection import Selection, cut_channels, masked_copy, select_channels
from edgekit.compress.channel_widths import (
    WidthCost,
    allowed_multipliers,
    multipliers_for_channels,
    multipliers_for_cost,
    scaled_widths,
)
from edgekit.compress.curvature import measure_curvature
from edgekit.compress.layers import WeightedLayer, matching_names, weighted_layers
from edgekit.compress.result import Narrowed
from edgekit.compress.surgery import editable_copy
from edgekit.compress.tracing import ChannelTrace, CoupledLayers
from edgekit.errors import InputError


def prune_channels(
    model: nn.Module,
    channels: float | None = None,
    data: Any = None,
    *,
    macs: float | None = None,
    parameters: float | None = None,
    align: int = 8,
    score: str | None = None,
    exclude: Sequence[str] = (),
    input_shape: Sequence[int] | None = None,
    progress: float = 1.0,
) -> Narrowed:
    """Remove the `channels` share of every layer's output channels, or enough for a share of `macs` or `parameters`.

    For those two, second-order scores also choose how many channels each layer loses. For pruning in steps, a
    `progress` below 1 goes only that part of the way.

    New widths are multiples of `align`. With `data`, which needs no labels, the layers that read the removed channels
    are refitted and batch norms are corrected. Without data, a model whose input is unknown needs `input_shape`, the
    shape of one sample.

    `score` is `magnitude`, or `second-order`, which needs data and is the default with it. `exclude` takes module names
    and wildcards. Layers that cannot be narrowed are listed in the result's `skipped`, with the reason.
    """
    given = {"channels": channels, "macs": macs, "parameters": parameters}
    shares = {name: share for name, share in given.items() if share is not None}
    if len(shares) != 1:
        raise InputError(
            "give the share to remove of the channels, or else that of the MACs or the parameters, and not both"
        )
    ((kind, share),) = shares.items()
    check_share(kind, share)
    check_progress(progress)
    if align < 1:
        raise InputError(f"align must be at least 1, not {align}")
    second_order = uses_second_order(score, data)
    original = editable_copy(model)
    samples = None if data is None else CalibrationSamples.of(original, data)
    example = example_inputs_for(original, samples, input_shape)

    trace = ChannelTrace(original, example)
    couplings = trace.couplings()
    _fix_excluded_and_unalignable(couplings, matching_names(original, exclude), align)
    readers = _reading_layers(original, couplings)
    curvatures = measure_curvature(original, readers, samples, scores_inputs=second_order) if samples else {}
    scores = second_order_scores(curvatures) if second_order else magnitude_scores(original)

    cost = WidthCost("MACs", couplings, trace.macs) if parameters is None else _parameter_cost(original, couplings)
    if channels is not None:
        choose_multipliers = partial(multipliers_for_channels, couplings, 1 - (1 - share) ** progress, align)
    else:
        # A layer without a curvature has no scores, and its inputs would seem free to remove.
        compares_layers = second_order and curvatures.keys() == readers.keys()
        choose_multipliers = partial(
            multipliers_for_cost, couplings, cost, share, align, progress, scores if compares_layers else None
        )
    select_at = partial(select_channels, original, example, couplings, scores=scores)
    multipliers, selection = _find_working_widths(couplings, choose_multipliers, select_at)

    pruned = masked_copy(original, selection, curvatures)
    if samples:
        correct_batch_norms(pruned, original, samples)
    cut_channels(pruned, selection)
    kept_inputs = {name: kept for (name, role), kept in selection.items() if role == "reads" and kept.min() >= 0}
    widths, skipped = _describe(couplings, multipliers, align)
    return Narrowed(
        pruned, skipped=skipped, widths=widths, kept_inputs=kept_inputs, cost_left=float(cost.left(multipliers))
    )


def _parameter_cost(model: nn.Module, couplings: list[CoupledLayers]) -> WidthCost:
    """Biases and norms count as if they stayed, so at least the share that was asked for goes."""
    weight_counts = {name: layer.weight.numel() for name, layer in weighted_layers(model).items()}
    other = sum(parameter.numel() for parameter in model.parameters()) - sum(weight_counts.values())
    return WidthCost("parameters", couplings, weight_counts, max(other, 0))


def _fix_excluded_and_unalignable(couplings: list[CoupledLayers], excluded: set[str], align: int) -> None:
    for coupling in couplings:
        if excluded & coupling.widths.keys():
            coupling.fixed_because = "excluded"
        elif not coupling.fixed_because and allowed_multipliers(coupling, align) == [1.0]:
            coupling.fixed_because = (
                f"no smaller width is a multiple of {align} and fits the layers that they are tied to"
            )


def _reading_layers(model: nn.Module, couplings: list[CoupledLayers]) -> dict[str, WeightedLayer]:
    """Return the layers that sum over input channels, which leaves out depthwise ones and those that never ran."""
    names: set[str] = set()
    for coupling in couplings:
        for channel in coupling.channels:
            names.update(use.layer for use in channel if use.role == "reads")
    return {name: layer for name, layer in weighted_layers(model).items() if name in names}


def _find_working_widths(
    couplings: list[CoupledLayers],
    choose_multipliers: Callable[[], list[float]],
    select_at: Callable[[Mapping[str, int]], Selection | None],
) -> tuple[list[float], Selection]:
    """Return multipliers at which the model's code works, and the channels to keep at them.

    The code may hard-code a width, as in `x.view(-1, 512)`. Such layers are found by narrowing each coupled set alone.
    They are marked as fixed, and the multipliers are chosen again for the rest.
    """
    while True:
        widths: dict[str, int] = {}
        narrowed = []
        multipliers = choose_multipliers()
        for coupling, multiplier in zip(couplings, multipliers, strict=True):
            if multiplier < 1:
                own_widths = scaled_widths(coupling, multiplier)
                narrowed.append((coupling, own_widths))
                widths |= own_widths
        selection = select_at(widths)
        if selection is not None:
            return multipliers, selection
        if not narrowed:
            raise InputError("the model's output changes from run to run, so its pruning cannot be checked")
        failing = [coupling for coupling, own_widths in narrowed if select_at(own_widths) is None]
        if not failing:  # only a combination fails, so give up one set at a time
            last_coupling, _ = narrowed[-1]
            failing = [last_coupling]
        for coupling in failing:
            coupling.fixed_because = "the model's code depends on their number"


def _describe(
    couplings: list[CoupledLayers], multipliers: list[float], align: int
) -> tuple[dict[str, tuple[int, int]], dict[str, str]]:
    """Return the changed layers' widths before and after, and the reason why each of the others was left."""
    widths, skipped = {}, {}
    for coupling, multiplier in zip(couplings, multipliers, strict=True):
        for name, width in scaled_widths(coupling, multiplier).items():
            if multiplier < 1:
                widths[name] = coupling.widths[name], width
            else:
                skipped[name] = coupling.fixed_because or f"their own number is the best multiple of {align}"
    return widths, skipped
