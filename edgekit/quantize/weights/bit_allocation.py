"""Gives each layer a storage for `mixed-N`: minimizes the sum of their errors, at a mean of at most N bits a weight.

A layer's options are those that the format stores. The error of each is the one that `sensitivity` measured at 4 bits,
times the ratio of the two roundings' squared errors on the layer's own histogram. Choosing one option for each layer is
a multiple-choice knapsack, which dynamic programming solves. HAWQ-V3 (Yao et al., 2021) solves the same as an integer
program, with the traces of the training loss's Hessian for the errors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np

from edgekit.graph import Graph, Node
from edgekit.quantize.calibration.statistics import Statistics
from edgekit.quantize.formats import FormatRules
from edgekit.quantize.weights import codebooks, low_bit
from edgekit.quantize.weights.sensitivity import PROBE_BITS, weight_errors

_BUDGET_UNITS = 2**15
"""Each option's size is rounded up to one of these. With 100 layers, that wastes about 0.15% of the budget."""
_MAX_ENTROPY_CODED_WEIGHTS = 6_000_000
"""A limit on memory: while it loads the file, ONNX Runtime holds about 55 bytes for each such weight."""
_MIN_ERROR = 1e-12
"""So that spare bits also go to a layer that the samples showed no use of."""


class _Option(NamedTuple):
    storage: str
    bits: float
    """For each nonzero weight."""
    error: float


def allocate_bits(
    graph: Graph, layers: Sequence[Node], statistics: Statistics, rules: FormatRules, mean_bits: float
) -> dict[str, str]:
    """Return each layer's storage. If even the fewest bits that the format stores are too many, they get those."""
    errors, readers = weight_errors(graph, statistics, layers), dict[str, list[Node]]()
    for layer in layers:
        readers.setdefault(layer.inputs[1], []).append(layer)
    counts = [int(np.count_nonzero(graph[weight].values)) for weight in readers]
    if sum(counts) > _MAX_ENTROPY_CODED_WEIGHTS:
        rules = replace(rules, has_entropy_coding=False)
    options = [
        list(_options(graph, sharing[0], rules, sum(errors[layer.output] for layer in sharing) + _MIN_ERROR))
        for sharing in readers.values()
    ]
    chosen = _least_error(options, counts, mean_bits * sum(counts))
    return {
        layer.output: each.storage for sharing, each in zip(readers.values(), chosen, strict=True) for layer in sharing
    }


def _options(graph: Graph, layer: Node, rules: FormatRules, probe_error: float) -> Iterator[_Option]:
    weight = graph[layer.inputs[1]].values
    points, mass = low_bit.normalized_histogram(weight.reshape(1, len(weight), -1))

    def squared_error(fit: low_bit.FitLevels, bits: int) -> float:
        error = codebooks.squared_error(fit(points, mass, 2**bits), points, mass)
        return error / (1 - min(error, 0.5))  # least-squares levels lose gain, and restoring it amplifies their noise

    factor = probe_error / max(squared_error(codebooks.uniform, PROBE_BITS), _MIN_ERROR)
    yield _Option("int8", 8, 0)
    for bits in rules.stored_bits(graph, layer):
        if rules.has_codebooks:
            yield _Option(f"codebook-{bits}", bits, factor * squared_error(codebooks.k_means, bits))
        else:
            yield _Option(f"int{bits}", bits, factor * squared_error(codebooks.uniform, bits))
    for step in low_bit.ENTROPY_CODED_STEPS if rules.has_entropy_coding else ():
        rate, error = low_bit.entropy_coded(points, mass * np.count_nonzero(weight), step)
        if rate < 7:
            yield _Option(f"entropy-{rate:.3f}", rate, factor * error)


def _least_error(options: list[list[_Option]], counts: list[int], budget_bits: float) -> list[_Option]:
    """Choose one option for each weight tensor."""
    fewest = [min(option.bits for option in each) for each in options]
    unit = max(budget_bits - np.dot(fewest, counts), 1e-9) / _BUDGET_UNITS
    least = np.zeros(_BUDGET_UNITS + 1)  # the least error of the tensors so far, by the spare units that they may use
    choices, costs = [], []
    for each, count, floor in zip(options, counts, fewest, strict=True):
        costs.append([min(ceil((option.bits - floor) * count / unit), len(least)) for option in each])
        totals = np.full((len(each), len(least)), np.inf)
        for total, option, cost in zip(totals, each, costs[-1], strict=True):
            total[cost:] = least[: len(least) - cost] + option.error
        choices.append(totals.argmin(0).astype(np.uint8))
        least = totals.min(0)

    chosen, spare_units = [], _BUDGET_UNITS
    for each, choice, units in zip(options[::-1], choices[::-1], costs[::-1], strict=True):
        chosen.append(each[choice[spare_units]])
        spare_units -= units[choice[spare_units]]
    return chosen[::-1]
