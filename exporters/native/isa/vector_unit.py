"""A CPU's SIMD registers, and the operations whose best instructions differ between CPUs.

Each gives the same bits on every CPU:

    fma(a, b, c) = a × b + c, rounded once
    maximum(a, b) and minimum(a, b), which are NaN where either operand is, as in PyTorch
    narrow(x + bias) = saturate(round_half_to_even(x)), the last step of requantization
    fraction(t) = t − n and fma_exp2(p, t, c) = p × 2ⁿ + c, where n is the integer nearest to t, for |t| ≤ 126
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from edgekit.exporters.native.isa import transposes
from edgekit.graph.qparams import INT8_OFFSET

if TYPE_CHECKING:
    from edgekit.exporters.native.builder import FunctionBuilder, Type, Value

LANE_BYTES = 4
"""A lane is the room of one float32 or int32 in a vector."""
MAX_LANES = 16
"""AVX-512's. The margins around buffers and the order of float reductions are derived from it."""
VECTORS_PER_STORE = LANE_BYTES
"""This many vectors of floats narrow to one full vector of bytes, so kernels produce results in such batches."""
LOOKUP_ENTRIES = 16
"""The bytes of a table that one shuffle can read, on every CPU that has such a shuffle."""
MAX_NARROW_INPUT = 2**15 - 256
"""`narrow` must not be given more, besides the bias: it may read only the low 16 bits."""
MAGIC_BIAS = 1.5 * 2**23
"""Added to a float32 below 2²², this leaves the nearest integer, ties to even, in the low bits of the sum."""
MANTISSA_BITS, EXPONENT_BIAS = 23, 127
MAX_EXPONENT = 126.0
EXPONENT_MAGIC_BIAS = MAGIC_BIAS + EXPONENT_BIAS
"""Added to t, this leaves the exponent field of 2ⁿ in the sum's low bits."""


def exp2_of_biased(code: FunctionBuilder, biased: Value) -> Value:
    """Return 2ⁿ from t + `EXPONENT_MAGIC_BIAS`. Unlike a conversion to an integer, that is defined for NaN."""
    bits = code.reinterpret(biased, "int32")
    return code.bitcast(code.shl(bits, code.filled(bits.type, MANTISSA_BITS)), biased.type)


def narrowing_bias(dtype: str) -> float:
    """Return what to add to a quantized value, from 0 to 255, so that the sum's low bits are the byte to store."""
    return MAGIC_BIAS - INT8_OFFSET if dtype == "int8" else MAGIC_BIAS


def low_halves(code: FunctionBuilder, first: Value, second: Value) -> Value:
    """Return the low 16 bits of each lane of two vectors, as one vector of int16."""
    first, second = (code.reinterpret(x, "int16") for x in (first, second))
    return code.shuffle(first, range(0, 2 * first.type.count, 2), second)


def narrow_through_int16(code: FunctionBuilder, biased: Sequence[Value], dtype: str) -> Value:
    """Narrow in plain LLVM IR. Most of its targets know a clamp and a truncation as one instruction."""
    x = code.concat([low_halves(code, *biased[:2]), low_halves(code, *biased[2:])])
    for name, limit in (("smax", np.iinfo(dtype).min), ("smin", np.iinfo(dtype).max)):
        x = code.intrinsic(f"llvm.{name}.v{x.type.count}i16", x.type, x, code.filled(x.type, limit))
    return code.trunc(x, code.vector(dtype, x.type.count))


def look_up_by(intrinsics: Mapping[int, str]) -> Callable[[FunctionBuilder, Value, Value], Value]:
    """Return a `VectorUnit.look_up` that is one instruction. Its intrinsics are given by the operands' bytes."""
    return lambda code, table, indices: code.intrinsic(intrinsics[table.type.count], table.type, table, indices)


@dataclass(frozen=True, kw_only=True)
class VectorUnit:
    lanes: int
    """Floats in a vector, which is also the number of channels in a channel block."""
    registers: int
    narrow: Callable[[FunctionBuilder, Sequence[Value], str], Value] = narrow_through_int16
    """Saturates `VECTORS_PER_STORE` vectors of floats, each plus `narrowing_bias`, to one vector of int8 or uint8."""
    widen: Callable[[FunctionBuilder, Value], list[Value]] | None = None
    """Turns one vector of uint8 into `VECTORS_PER_STORE` of floats, where that beats loading each by itself."""
    transpose_bytes: Callable[[FunctionBuilder, Value], Value] = transposes.transpose_bytes
    """Transposes one vector of bytes from [4, lanes] to [lanes, 4]."""
    transpose_lanes: Callable[[FunctionBuilder, Sequence[Value]], list[Value]] = transposes.transpose_lanes
    """Transposes `lanes` vectors of int32."""
    look_up: Callable[[FunctionBuilder, Value, Value], Value] | None = None
    """From a table and indices below `LOOKUP_ENTRIES` to the entries. Both are bytes, a whole vector or 16 of them, and
    the table is repeated to fill that. Without it, bytes are looked up one at a time."""
    has_fma: bool = True
    rounds_products: bool = False
    """Without an FMA: whether `fma` may multiply and then add, which is fast, but does not give the others' bits."""
    has_ieee_min_max: bool = False
    """Whether IEEE 754's maximum, which propagates NaN, and its maxNum are one instruction each."""
    multiplies_by_lane: bool = False
    """Whether broadcasting one lane of a register is free or cheap, so that one load serves several pixels."""

    def __post_init__(self) -> None:
        if self.lanes > MAX_LANES:
            raise ValueError(f"a vector of {self.lanes} lanes needs a larger MAX_LANES")

    @property
    def vector_bytes(self) -> int:
        return LANE_BYTES * self.lanes

    def float_type(self, code: FunctionBuilder) -> Type:
        return code.vector("float32", self.lanes)

    def fma(self, code: FunctionBuilder, a: Value, b: Value, c: Value) -> Value:
        if self.has_fma:
            return code.intrinsic(f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)
        if self.rounds_products:
            return code.fadd(code.fmul(a, b), c)
        # The product is exact in double precision. The sum is rounded twice, which very rarely changes the last bit.
        wide_a, wide_b, wide_c = (code.fpext(x, code.vector("float64", a.type.count)) for x in (a, b, c))
        return code.fptrunc(code.fadd(code.fmul(wide_a, wide_b), wide_c), a.type)

    def fraction(self, code: FunctionBuilder, t: Value) -> Value:
        clamped, biased = self._clamp_and_bias_exponent(code, t)
        return code.fsub(clamped, code.fsub(biased, code.filled(t.type, EXPONENT_MAGIC_BIAS)))

    def fma_exp2(self, code: FunctionBuilder, factor: Value, t: Value, addend: Value) -> Value:
        return self.fma(code, factor, exp2_of_biased(code, self._clamp_and_bias_exponent(code, t)[1]), addend)

    def _clamp_and_bias_exponent(self, code: FunctionBuilder, t: Value) -> tuple[Value, Value]:
        """LLVM computes these only once, for both `fraction` and `fma_exp2`."""
        at_least = self.maximum(code, t, code.filled(t.type, -MAX_EXPONENT))
        clamped = self.minimum(code, at_least, code.filled(t.type, MAX_EXPONENT))
        return clamped, code.fadd(clamped, code.filled(t.type, EXPONENT_MAGIC_BIAS))

    def int64_to_floats(self, code: FunctionBuilder, int64s: Value) -> Value:
        """Convert as high × 2³² + low, because 32-bit ARM would call a library function for the whole."""
        int32s, doubles = code.vector("int32", self.lanes), code.vector("float64", self.lanes)
        high = code.sitofp(code.trunc(code.ashr(int64s, code.filled(int64s.type, 32)), int32s), doubles)
        low = code.uitofp(code.trunc(int64s, int32s), doubles)
        total = code.fadd(code.fmul(high, code.filled(doubles, 2.0**32)), low)
        return code.fptrunc(total, self.float_type(code))

    def floats_to_int32(self, code: FunctionBuilder, floats: Value) -> Value:
        """Truncate and saturate, so that an index beyond a table cannot wrap around into it."""
        name = f"llvm.fptosi.sat.v{self.lanes}i32.v{self.lanes}f32"
        return code.intrinsic(name, code.vector("int32", self.lanes), floats)

    def floats_to_int64(self, code: FunctionBuilder, floats: Value) -> Value:
        """Convert as high × 2³¹ + low, for the same reason as `int64_to_floats`. Both parts then fit a signed int32."""
        high = self.floats_to_int32(code, code.fmul(floats, code.filled(floats.type, 2.0**-31)))
        rest = code.fsub(floats, code.fmul(code.sitofp(high, floats.type), code.filled(floats.type, 2.0**31)))
        low = self.floats_to_int32(code, rest)
        high, low = (code.sext(part, code.vector("int64", self.lanes)) for part in (high, low))
        return code.add(code.shl(high, code.filled(high.type, 31)), low)

    def maximum(self, code: FunctionBuilder, a: Value, b: Value, may_be_nan: bool = True) -> Value:
        return self._min_or_max(code, "max", a, b, may_be_nan)

    def minimum(self, code: FunctionBuilder, a: Value, b: Value, may_be_nan: bool = True) -> Value:
        return self._min_or_max(code, "min", a, b, may_be_nan)

    def _min_or_max(self, code: FunctionBuilder, which: str, a: Value, b: Value, may_be_nan: bool) -> Value:
        if self.has_ieee_min_max:
            name = f"{which}imum" if may_be_nan else f"{which}num"
            return code.intrinsic(f"llvm.{name}.v{a.type.count}f32", a.type, a, b)

        def second_if_nan(first: Value, second: Value) -> Value:
            """This is what x86's MAXPS and MINPS compute."""
            return code.select(code.fcmp_ordered(">" if which == "max" else "<", first, second), first, second)

        if not may_be_nan:
            return second_if_nan(a, b)
        if code.is_constant_without_nan(b):
            return second_if_nan(b, a)
        return code.select(code.fcmp_unordered("uno", a, a), a, second_if_nan(a, b))
