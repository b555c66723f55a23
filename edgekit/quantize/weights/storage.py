"""The `--storage` option: what each of its values means for a layer, and which method then rounds the weights.

none, int8, codebook-8, gmm-8   8 bits                                     `int8_rounding`
int2 to int7, binary            uniform levels                             `low_bit`
codebook-N, gmm-N, for N < 8    2^N fitted levels                          `low_bit`
pq                              product quantization, 2 bits a weight      `low_bit`
mixed-N                         N bits on average, as the format stores    `bit_allocation`
float16                         for float arithmetic only                  `weight_only`
dense                           as with none, but no encoding in the file  `lowering.sparsity`

For a layer, `bit_allocation` may also choose entropy-R: a code of R bits on average, which `low_bit` rounds for.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from edgekit.errors import InputError
from edgekit.graph import Graph, Node
from edgekit.quantize.calibration.statistics import Statistics
from edgekit.quantize.formats import FormatRules
from edgekit.quantize.weights import codebooks, low_bit
from edgekit.quantize.weights.bit_allocation import allocate_bits
from edgekit.quantize.weights.int8_rounding import RowLimits, round_to_int8
from edgekit.quantize.weights.sensitivity import PROBE_BITS, weight_errors

_MIN_LOW_BIT_WEIGHTS = 4096
"""Smaller layers, and depthwise ones, stay at 8 bits. A heuristic: they would save under 4 kB each, and lose much."""

_VALID_STORAGE = re.compile(r"dense|float16|int[2-8]|binary|pq|(codebook|gmm)-[1-8]|mixed-[1-7](\.\d+)?")
_LEVEL_FITTERS: dict[str, low_bit.FitLevels] = {
    "int": codebooks.uniform,
    "binary": codebooks.uniform,
    "codebook": codebooks.k_means,
    "gmm": codebooks.gaussian_mixture,
    "pq": codebooks.k_means,  # for rows that do not divide into subvectors
}


def check_storage(storage: str | None, precision: str) -> None:
    """Raise `InputError` unless `storage` is a known weight storage that suits the precision."""
    if storage is not None and not _VALID_STORAGE.fullmatch(storage):
        raise InputError(
            f"unknown storage {storage!r}: choose float16, int2 to int8, codebook-N or gmm-N (N bits, 1 to 8), "
            "mixed-N (N bits on average), pq, binary or dense"
        )
    if storage == "float16" and precision == "int8":
        raise InputError("int8 arithmetic needs weights of 8 bits or fewer: float16 goes with --precision float32")


def is_low_bit(storage: str | None) -> bool:
    return storage is not None and bit_width(storage) < 8


def bit_width(storage: str) -> int:
    """Return its whole bits a weight."""
    named_widths = {"dense": 8, "float16": 16, "binary": 1, "pq": 2}
    return named_widths.get(storage) or int(re.findall(r"\d", storage)[0])


def low_bit_layers(graph: Graph, rules: FormatRules, storage: str | None, float32: Collection[str] = ()) -> list[Node]:
    """Return the layers that get this storage. Where the file would be no smaller, a layer keeps its 8 bits.

    The layers in `float32` multiply floats.
    """
    if storage is None or not is_low_bit(storage):
        return []
    layers = (layer for layer in large_layers(graph) if rules.packs_float_layers or layer.output not in float32)
    return [layer for layer in layers if _is_smaller(graph, layer, rules, storage)]


def weight_count(graph: Graph, layers: Collection[Node]) -> int:
    """Return the number of nonzero weights. One that layers share counts once."""
    return sum(int(np.count_nonzero(graph[weight].values)) for weight in {layer.inputs[1] for layer in layers})


def low_bit_storages(
    graph: Graph,
    statistics: Statistics | None,
    rules: FormatRules,
    storage: str | None,
    float32: Collection[str],
    keep_exact: Collection[str] = (),
) -> dict[str, str]:
    """Return the storage of each layer that gets fewer than 8 bits."""
    layers = [layer for layer in low_bit_layers(graph, rules, storage, float32) if layer.output not in keep_exact]
    if storage is None or not layers:
        return {}
    if _method(storage) != "mixed":
        return {layer.output: storage for layer in layers}
    if statistics is None:
        raise InputError(f"{storage} gives bits to the layers that need them most, which takes samples: give --calib")
    allocated = allocate_bits(graph, layers, statistics, rules, float(storage.removeprefix("mixed-")))
    return {name: each for name, each in allocated.items() if is_low_bit(each)}


def low_bit_errors(graph: Graph, statistics: Statistics, storages: Mapping[str, str]) -> dict[str, float]:
    """Estimate the distortion that each layer's rounding causes, before learning. Each bit quarters it."""
    errors = weight_errors(graph, statistics, [layer for layer in graph.layers() if layer.output in storages])
    return {name: error * 4.0 ** (PROBE_BITS - bit_width(storages[name])) for name, error in errors.items()}


def quantize_rows(
    weights: np.ndarray, covariance: np.ndarray | None, storage: str, limits: RowLimits
) -> tuple[np.ndarray, np.ndarray]:
    """Round one layer's weights by its storage's method. Return the quantized weights and each row's scale."""
    if not is_low_bit(storage):
        return round_to_int8(weights, covariance, limits)
    method, bits = _method(storage), bit_width(storage)
    if method == "entropy":
        return low_bit.round_to_rate(weights, covariance, limits, float(storage.removeprefix("entropy-")))
    if limits.accumulator is not None:
        # With entries this small, the sums of bell-shaped weights were measured to fit AVX2's accumulators.
        limits = replace(limits, qmax=min(limits.qmax, max(8 + 4 * bits, 2 ** (bits - 1))))
    if method == "pq" and weights.shape[-1] % low_bit.SUBVECTOR_LENGTH == 0:
        return low_bit.product_quantize(weights, covariance, limits)
    return low_bit.round_to_levels(weights, covariance, limits, _LEVEL_FITTERS[method], bits)


def _method(storage: str) -> str:
    return storage.rstrip("-.0123456789")


def large_layers(graph: Graph) -> list[Node]:
    """Return the layers that are worth giving fewer than 8 bits."""

    def is_large(layer: Node) -> bool:
        weight = graph[layer.inputs[1]]
        return weight.size >= _MIN_LOW_BIT_WEIGHTS and bool(weight.values.any()) and graph[layer.inputs[0]].data is None

    return [layer for layer in graph.layers() if is_large(layer) and not (layer.synthetic or graph.is_depthwise(layer))]


def _is_smaller(graph: Graph, layer: Node, rules: FormatRules, storage: str) -> bool:
    method, widths = _method(storage), rules.stored_bits(graph, layer)
    if method == "mixed":
        return bool(widths)
    if rules.accelerator and rules.accelerator.compresses_weights:
        return True
    if method == "pq":
        return rules.has_entropy_coding  # the same decoders look up vectors
    has_levels = rules.has_codebooks or _LEVEL_FITTERS[method] is codebooks.uniform
    return has_levels and bit_width(storage) <= max(widths, default=0)
