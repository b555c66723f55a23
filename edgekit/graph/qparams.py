"""The arithmetic of affine quantization (Jacob et al., Integer-Arithmetic-Only Inference, 2018).

    q    = clamp(round(real / effective_scale + zero_point), qmin, qmax)
    real = effective_scale × (q − zero_point)

The arithmetic is in float32, and ties round to even. Unlike in ONNX and TFLite, the zero point is added before the
rounding, as a fused multiply-add does it. Real zero is always representable, so padding and pruned weights are exact.
Activations are quantized to 0..255; a format with signed activations subtracts 128 as it writes. Only
symmetric activations, of 8 or 16 bits, are signed here too.
"""

from dataclasses import dataclass, field
from math import inf

import numpy as np
from numpy.typing import ArrayLike

ACTIVATION_LEVELS = 255
"""The largest quantized activation, and so the number of scales that an activation's range spans."""
INT8_OFFSET = 128
"""An activation that is stored as int8 is its quantized value, 0..255, less this."""
INT8_MAX = 127
INT16_MAX = 2**15 - 1
INT32_MAX = 2**31 - 1


@dataclass(frozen=True, eq=False)
class QParams:
    """A tensor's quantization parameters. The arrays broadcast against it, so each may be per tensor or per channel."""

    scale: np.ndarray
    zero_point: np.ndarray = field(default_factory=lambda: np.zeros((), np.int32))
    qmin: int = 0
    qmax: int = ACTIVATION_LEVELS
    equalization_scale: np.ndarray | None = None
    """Multiplies the scale per channel of an activation, or per input channel of a weight. Formats that have no
    place for it get it folded into the weights."""

    @classmethod
    def affine(
        cls, scale: ArrayLike, zero_point: ArrayLike = 0, equalization_scale: np.ndarray | None = None
    ) -> "QParams":
        return cls(
            np.asarray(scale, np.float32), np.asarray(zero_point, np.int32), equalization_scale=equalization_scale
        )

    @classmethod
    def symmetric(cls, scale: ArrayLike, qmax: int, equalization_scale: np.ndarray | None = None) -> "QParams":
        return cls(np.asarray(scale, np.float32), qmin=-qmax, qmax=qmax, equalization_scale=equalization_scale)

    @classmethod
    def covering(cls, values: ArrayLike) -> "QParams":
        """Return the min-max parameters for an activation: the finest whose range holds all the values, and zero."""
        low, high = min(float(np.min(values)), 0.0), max(float(np.max(values)), 0.0)
        scale = (high - low) / ACTIVATION_LEVELS or 1.0
        return cls.affine(scale, round(-low / scale))

    def covering_alike(self, values: ArrayLike) -> "QParams":
        """Like `covering`, for an activation with the same integers as this one."""
        if not self.is_signed:
            return QParams.covering(values)
        scale = float(np.abs(values).max()) / self.qmax or 1.0
        return QParams(np.asarray(scale, np.float32), qmin=self.qmin, qmax=self.qmax)

    def in_16_bits(self) -> "QParams":
        """Return symmetric int16 parameters that reach as far from zero as these do."""
        levels = max(self.qmax - int(self.zero_point), int(self.zero_point) - self.qmin)
        return QParams.symmetric(self.scale * (levels / INT16_MAX), INT16_MAX, self.equalization_scale)

    @property
    def effective_scale(self) -> np.ndarray:
        if self.equalization_scale is None:
            return self.scale
        return (self.scale * self.equalization_scale).astype(np.float32)

    @property
    def is_per_tensor(self) -> bool:
        return self.effective_scale.size == self.zero_point.size == 1

    @property
    def is_16_bit(self) -> bool:
        """Such tensors are symmetric."""
        return self.qmax > ACTIVATION_LEVELS

    @property
    def is_signed(self) -> bool:
        return self.qmin < 0

    def quantize(self, real: ArrayLike) -> np.ndarray:
        with np.errstate(over="ignore"):
            q = np.rint(np.asarray(real, np.float32) / self.effective_scale + self.zero_point.astype(np.float32))
        byte_type = np.int8 if self.is_signed else np.uint8
        return np.clip(q, self.qmin, self.qmax).astype(np.int16 if self.is_16_bit else byte_type)

    def dequantize(self, q: ArrayLike) -> np.ndarray:
        return ((np.asarray(q, np.int32) - self.zero_point) * self.effective_scale).astype(np.float32)

    def round_trip(self, real: ArrayLike) -> np.ndarray:
        """Return the nearest real values that these parameters represent."""
        return self.dequantize(self.quantize(real))

    def saturates_within(self, clip: tuple[float, float]) -> bool:
        """Whether saturation alone does what the clip would."""
        return self.unsaturated(clip) == (-inf, inf)

    def unsaturated(self, clip: tuple[float, float]) -> tuple[float, float]:
        """Return the clip without each bound that saturation keeps anyway."""
        shape = np.broadcast_shapes(self.effective_scale.shape, self.zero_point.shape)
        low, high = (self.quantize(np.full(shape, bound)) for bound in clip)
        return -inf if (low == self.qmin).all() else clip[0], inf if (high == self.qmax).all() else clip[1]

    def equals(self, other: "QParams") -> bool:
        same_scale = np.array_equal(self.effective_scale, other.effective_scale)
        return same_scale and np.array_equal(self.zero_point, other.zero_point)


def quantize_bias(bias: np.ndarray, accumulator_scale: np.ndarray, bits: int = 32) -> np.ndarray:
    """Quantize a bias at input scale × weight scale. Weight scales are chosen large enough that it fits."""
    q = np.rint(bias.astype(np.float64) / accumulator_scale)
    if np.abs(q).max() >= 2 ** (bits - 1):
        raise OverflowError(f"a bias does not fit its {bits}-bit accumulator")
    return q.astype(f"int{bits}")
