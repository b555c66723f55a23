"""The `--storage` option: what each of its values means for a layer, and which method then rounds the weights.

none, int8, codebook-8, gmm-8   8 bits                                     `int8_rounding`
int2 to int7, binary            uniform levels                             `low_bit`
codebook-N, gmm-N, for N < 8    2^N fitted levels                          `low_bit`
pq                              product quantization, 2 bits a weight      `low_bit`
mixed-N                         codebooks, of N bits on average            `bit_allocation`
float16                         for float arithmetic only                  `weight_only`
dense                           as with none, but no encoding in the file  `lowering.sparsity`
"""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from edgekit.errors import InputError
from edgekit.graph import Graph
from edgekit.quantize.calibration.statistics import Statistics
from edgekit.quantize.weights import codebooks, low_bit
from edgekit.quantize.weights.bit_allocation import allocate_bits
from edgekit.quantize.weights.int8_rounding import RowLimits, round_to_int8

_MIN_LOW_BIT_WEIGHTS = 4096
"""Smaller layers, and depthwise ones, stay at 8 bits. A heuristic: they would save under 4 kB each, and lose much."""
_MAX_ENTRY_IF_NARROW = 32
"""A codebook's entries stay this small where the kernel has a narrow accumulator, so that their sums fit it."""

_VALID_STORAGE = re.compile(r"dense|float16|int[2-8]|binary|pq|(codebook|gmm)-[1-8]|mixed-[1-7](\.\d+)?")
_LEVEL_FITTERS: dict[str, low_bit.FitLevels] = {
    "int": codebooks.uniform,
    "binary": codebooks.uniform,
    "codebook": codebooks.k_means,
    "gmm": codebooks.gaussian_mixture,
    "pq": codebooks.k_means,  # for rows that do not divide into subvectors
}
_WHY_WHOLE_BYTES = {
    "tflite": "TFLite has no encoding for it that stays on XNNPACK",
    "native": "its kernels read whole bytes",
    "wasm": "its kernels read whole bytes",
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


def storage_notes(storage: str | None, formats: Iterable[str]) -> list[str]:
    """Return a note for each of the formats that cannot store this storage's weights in fewer than 8 bits."""
    return [
        f"the {format} file holds its layers' {storage} weights at 8 bits each, so they are no smaller: {reason}"
        for format, reason in _WHY_WHOLE_BYTES.items()
        if format in formats and is_low_bit(storage)
    ]


def has_bit_budget(storage: str | None) -> bool:
    """Whether the storage is `mixed-N`, which shares a mean number of bits among the layers."""
    return storage is not None and storage.startswith("mixed-")


def is_low_bit(storage: str | None) -> bool:
    return storage is not None and _bit_width(storage) < 8


def _bit_width(storage: str) -> int:
    named_widths = {"dense": 8, "float16": 16, "binary": 1, "pq": 2}
    return named_widths.get(storage) or int(re.findall(r"\d", storage)[0])


def qmax_for_range_search(storage: str | None) -> int | None:
    """Return the largest quantized weight that the range search should assume, or None for that of int8.

    Equalization would ruin weights that were trained binary, so the search must see their error. It must not see that
    of other low-bit weights, as the precision planner would then move layers to float, where they have the same error.
    """
    return 1 if storage == "binary" else None


def low_bit_weight_counts(graph: Graph) -> dict[str, int]:
    """Return the number of nonzero weights of each layer that a storage of under 8 bits applies to.

    A weight that layers share is counted for the last of them.
    """
    layer_by_weight = {}
    for layer in graph.layers():
        is_large = graph[layer.inputs[1]].size >= _MIN_LOW_BIT_WEIGHTS
        if is_large and not layer.synthetic and not graph.is_depthwise(layer):
            layer_by_weight[layer.inputs[1]] = layer
    return {layer.output: int(np.count_nonzero(graph[weight].values)) for weight, layer in layer_by_weight.items()}


def storage_by_layer(graph: Graph, statistics: Statistics | None, storage: str | None) -> dict[str, str | None]:
    """Return each layer's storage. `mixed-N` becomes a codebook of the layer's own width."""
    if storage is None or not has_bit_budget(storage):
        return {layer.output: None if layer.synthetic else storage for layer in graph.layers()}
    if statistics is None:
        raise InputError(f"{storage} gives bits to the layers that need them most, which takes samples: give --calib")
    bits = allocate_bits(graph, low_bit_weight_counts(graph), statistics, float(storage.removeprefix("mixed-")))
    bits_by_weight = {layer.inputs[1]: bits[layer.output] for layer in graph.layers() if layer.output in bits}
    return {
        layer.output: None if layer.synthetic else f"codebook-{bits_by_weight.get(layer.inputs[1], 8)}"
        for layer in graph.layers()
    }


def storage_of_float_layers(graph: Graph, statistics: Statistics | None, storage: str | None) -> dict[str, str | None]:
    """The layers of an int8 model that stay in float are its most sensitive, so a bit budget gives them 8 bits."""
    has_int8_nodes = any(tensor.quantization for tensor in graph.activation_tensors())
    return storage_by_layer(graph, statistics, "int8" if has_int8_nodes and has_bit_budget(storage) else storage)


def quantize_rows(
    weights: np.ndarray, covariance: np.ndarray | None, storage: str | None, limits: RowLimits
) -> tuple[np.ndarray, np.ndarray]:
    """Round one layer's weights by its storage's method. Return the quantized weights and each row's scale."""
    groups, outputs_per_group, terms = weights.shape
    is_depthwise = groups > 1 and outputs_per_group == 1
    suits_low_bit = not is_depthwise and weights.size >= _MIN_LOW_BIT_WEIGHTS and weights.any()
    if storage is None or not is_low_bit(storage) or not suits_low_bit:
        return round_to_int8(weights, covariance, limits)
    if limits.accumulator is not None:
        limits = replace(limits, qmax=min(limits.qmax, max(_MAX_ENTRY_IF_NARROW, 2 ** _bit_width(storage))))
    if storage == "pq" and terms % low_bit.SUBVECTOR_LENGTH == 0:
        return low_bit.product_quantize(weights, covariance, limits)
    fit = _LEVEL_FITTERS[storage.rstrip("-0123456789")]
    return low_bit.round_to_levels(weights, covariance, limits, fit, _bit_width(storage))
