"""The arithmetic of quantization.

    code = clamp(round(real / step + zero_point), low, high)
    real = step × (code − zero_point)

The arithmetic is in float32 and ties round to the even code. Zero is always a code, so padding and pruned weights
are exact. Activations have the codes 0..255; a format with signed activations subtracts 128 as it writes.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

ACTIVATION_LEVELS = 255
LANE_BUDGET = 128
LANE_RUN = 4
_BIAS_LIMIT = 2**31 - 1
_MOST_BLOCK_DENSITY = 0.45
_LEAST_SPARSE_INPUTS = 32


@dataclass(frozen=True, eq=False)
class Quant:
    """A grid of integer codes. Its arrays broadcast against the tensor."""

    scale: np.ndarray
    zero_point: np.ndarray = field(default_factory=lambda: np.zeros((), np.int32))
    low: int = 0
    high: int = ACTIVATION_LEVELS
    factor: np.ndarray | None = None
    """Multiplies the scale per channel of an activation, or per input channel of a weight. Formats that have no
    place for it get it folded into the weights."""

    @classmethod
    def affine(cls, scale: ArrayLike, zero_point: ArrayLike = 0, factor: np.ndarray | None = None) -> "Quant":
        return cls(np.asarray(scale, np.float32), np.asarray(zero_point, np.int32), factor=factor)

    @classmethod
    def symmetric(cls, scale: ArrayLike, limit: int, factor: np.ndarray | None = None) -> "Quant":
        return cls(np.asarray(scale, np.float32), low=-limit, high=limit, factor=factor)

    @classmethod
    def covering(cls, values: ArrayLike) -> "Quant":
        """The finest activation grid that holds all the values, and zero."""
        low, high = min(float(np.min(values)), 0.0), max(float(np.max(values)), 0.0)
        scale = (high - low) / ACTIVATION_LEVELS or 1.0
        return cls.affine(scale, round(-low / scale))

    @property
    def step(self) -> np.ndarray:
        return self.scale if self.factor is None else (self.scale * self.factor).astype(np.float32)

    def quantize(self, real: ArrayLike) -> np.ndarray:
        with np.errstate(over="ignore"):
            codes = np.rint(np.asarray(real, np.float32) / self.step + self.zero_point.astype(np.float32))
        return np.clip(codes, self.low, self.high).astype(np.int8 if self.low < 0 else np.uint8)

    def dequantize(self, codes: ArrayLike) -> np.ndarray:
        return ((np.asarray(codes, np.int32) - self.zero_point) * self.step).astype(np.float32)

    def implies(self, clip: tuple[float, float]) -> bool:
        """Whether saturation alone does what the clip would."""
        shape = np.broadcast_shapes(self.step.shape, self.zero_point.shape)
        low, high = (self.quantize(np.full(shape, bound)) for bound in clip)
        return bool((low == self.low).all() and (high == self.high).all())

    def same_grid(self, other: "Quant") -> bool:
        return np.array_equal(self.step, other.step) and np.array_equal(self.zero_point, other.zero_point)


def quantize_bias(bias: np.ndarray, accumulator_scale: np.ndarray) -> np.ndarray:
    """A bias in units of its layer's accumulator. Weight scales are chosen wide enough that it always fits."""
    codes = np.rint(bias.astype(np.float64) / accumulator_scale)
    if np.abs(codes).max() > _BIAS_LIMIT:
        raise OverflowError("a bias does not fit its 32-bit accumulator")
    return codes.astype(np.int32)


def lane_loads(weights: np.ndarray, run: int) -> np.ndarray:
    """How heavily runs of four-term dot products load a 16-bit lane: [..., terms] to [..., runs, 2].

    AVX2 multiplies bytes into 16-bit lanes, two terms to a lane. While the positive weights of a lane sum to at most
    `LANE_BUDGET`, and the negative ones too, a whole run can add up there for any input before it is widened.
    """
    padded = np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, -weights.shape[-1] % (4 * run))])
    lanes = padded.reshape(*weights.shape[:-1], -1, run, 2, 2)
    return np.maximum(lanes.clip(min=0).sum((-3, -1)), -lanes.clip(max=0).sum((-3, -1)))


def is_block_sparse(weights: np.ndarray) -> bool:
    """Whether a 1×1 layer's [output, input] weights have so few blocks of four that kernels go by a list of them."""
    outputs, inputs = weights.shape
    if inputs < _LEAST_SPARSE_INPUTS or inputs % 4:
        return False
    return bool(weights.reshape(outputs, -1, 4).any(-1).mean() <= _MOST_BLOCK_DENSITY)
