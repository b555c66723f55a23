"""Canonical Huffman codes that whole-tensor operators can decode.

The bits are stored by depth in the code's tree, as in a wavelet tree. The first level has the first bits of every
value. Each later level has the next bits of only those values whose codes go on. A level costs the file some
operators, so the rare values share one branch and one last level.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_LEVEL_BYTES, _PLANE_BYTES = 500, 250
"""About what the operators of one level add to an ONNX file, and those for each of its bit planes."""
_RARE_SHARES = (0, 0.002, 0.006, 0.02, 0.06, 0.15, 0.35)
"""Of the values. Each is tried for the shared branch."""


class Level(NamedTuple):
    width: int
    ending: np.ndarray
    """The symbols whose codes end here. They have the numbers from 0 on, and the branches that go on follow them."""
    bits: np.ndarray
    """For each value that gets here. Its number is its branch's place among those that went on × 2^width + these."""


def code_lengths(counts: np.ndarray) -> np.ndarray:
    """Return each symbol's length in the code that gives the smallest file. There are two symbols or more."""
    rarest_first = np.argsort(counts, kind="stable")
    shares = counts[rarest_first].cumsum() / counts.sum()
    options = []
    for rare in np.unique(np.searchsorted(shares, _RARE_SHARES).clip(1, len(counts) - 1)).tolist():
        merged = _huffman_lengths([counts[rarest_first[:rare]].sum(), *counts[rarest_first[rare:]]])
        lengths = np.empty(len(counts), int)
        lengths[rarest_first] = [merged[0] + (rare - 1).bit_length()] * rare + merged[1:]
        options.append(lengths)
    return min(options, key=lambda lengths: size_bytes(counts, lengths))


def size_bytes(counts: np.ndarray, lengths: np.ndarray) -> float:
    widths = np.diff(np.unique(lengths), prepend=0).tolist()
    return float(counts @ lengths) / 8 + sum(_LEVEL_BYTES + _PLANE_BYTES * width.bit_count() for width in widths)


def levels(symbols: np.ndarray, lengths: np.ndarray) -> Iterator[Level]:
    """Yield the levels of a sequence of symbols, the deepest first."""
    depths = np.unique(lengths)
    numbers = np.zeros(len(lengths), int)  # of each symbol, or of its branch, at the current level
    for depth, width in zip(depths[::-1], np.diff(depths, prepend=0)[::-1].tolist(), strict=True):
        ending = np.flatnonzero(lengths == depth)
        numbers[lengths > depth] += len(ending)
        numbers[ending] = np.arange(len(ending))
        bits = (numbers % 2**width).astype(np.uint8)
        yield Level(width, ending, bits[symbols[(lengths >= depth)[symbols]]])
        numbers //= 2**width


def _huffman_lengths(counts: list[float]) -> list[int]:
    lengths, trees = [0] * len(counts), [(count, [symbol]) for symbol, count in enumerate(counts)]
    heapq.heapify(trees)
    while len(trees) > 1:
        (first_count, first), (second_count, second) = heapq.heappop(trees), heapq.heappop(trees)
        for symbol in first + second:
            lengths[symbol] += 1
        heapq.heappush(trees, (first_count + second_count, first + second))
    return lengths
