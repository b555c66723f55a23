"""What a quantized file says about its integers, beside the graph that was imported from it.

That graph computes in float, so that every rewrite applies to it. Wherever the file rounds an activation, the graph
quantizes it and at once dequantizes it, by two `convert` nodes. Its constants hold real values. A rewrite may rearrange
those, pad them with zeros, or fold a factor into them. So their scales are kept here, and found again by their values.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edgekit.graph.qparams import ACTIVATION_LEVELS, QParams

_MAX_RESIDUE = 1e-3
"""In scales. Float32 rounding moves a quantized value of 255 by about 3e-5."""


class IntegerPort(NamedTuple):
    dtype: str
    """int8 or uint8."""
    qparams: QParams


class IntegerConstant(NamedTuple):
    """A constant's real values are `levels` × `scale`."""

    levels: np.ndarray
    """The stored integers less their zero point."""
    scale: np.ndarray
    """One for each index of the first axis, with the constant's rank."""
    is_dynamic: bool
    """The layer that reads it quantizes its input on each call."""


class _Recorded(NamedTuple):
    peak: float
    scales: np.ndarray
    is_dynamic: bool


@dataclass
class SourceQuantization:
    inputs: dict[str, IntegerPort] = field(default_factory=dict)
    outputs: dict[str, IntegerPort] = field(default_factory=dict)
    """The ports whose integers stand for real numbers, by name."""
    dynamic_per_row: bool = False
    """Dynamic quantization takes the range of each row, and not of the whole tensor."""
    has_packed_products: bool = False
    """A TFLite file has int4 or int2 weights in FULLY_CONNECTED, so it was made for XNNPACK and not TFLite Micro."""
    _by_nonzero_count: dict[int, list[_Recorded]] = field(default_factory=dict)

    @property
    def mixes_samples(self) -> bool:
        """Whether a layer rounds its input over the range of the whole batch."""
        constants = (each for group in self._by_nonzero_count.values() for each in group)
        return not self.dynamic_per_row and any(each.is_dynamic for each in constants)

    def add_constant(self, real: np.ndarray, scale: np.ndarray, is_dynamic: bool = False) -> None:
        """Record a dequantized constant. `scale` is one number, or one for each output channel or row."""
        scales = np.where(scale > 0, scale, scale.max()).astype(np.float32).ravel()  # a dead channel's may be 0
        recorded = _Recorded(_peak(real), scales, is_dynamic)
        self._by_nonzero_count.setdefault(int(np.count_nonzero(real)), []).append(recorded)

    def find(self, real: np.ndarray) -> IntegerConstant | None:
        """Return the integers behind a constant of the graph, or None unless it has one scale for each row."""
        rows, peak = len(real) if real.ndim else 1, _peak(real)
        candidates = self._by_nonzero_count.get(int(np.count_nonzero(real)), [])
        for recorded in [each for each in candidates if each.peak == peak] or candidates:
            if rows % len(recorded.scales) or not recorded.scales.all() or not np.isfinite(peak):
                continue
            # A transposed conv has become a conv that repeats its output channels for each phase of the stride.
            scales = np.tile(recorded.scales, rows // len(recorded.scales))
            scale = scales.reshape(real.shape[:1] + (1,) * (real.ndim - 1))
            scale = np.asarray(scale * np.float32(peak / recorded.peak if peak else 1))
            quotients = real / scale
            levels = np.rint(quotients)
            if np.abs(quotients - levels).max() <= _MAX_RESIDUE and np.abs(levels).max() <= ACTIVATION_LEVELS:
                return IntegerConstant(np.asarray(levels, np.int16), scale, recorded.is_dynamic)
        return None


def _peak(real: np.ndarray) -> float:
    return float(np.abs(real).max(initial=0))
