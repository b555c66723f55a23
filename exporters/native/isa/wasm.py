"""WebAssembly: 128-bit SIMD, which every current browser has, and relaxed SIMD in each of its behaviours.

The relaxed dot products are defined only where the second operand is below 128. Beyond that, an engine does what its
CPU's instruction does, and must always do the same. So a probe tells which of these it has:

    relaxed-unsigned-dot     reads it as unsigned, and sums four products exactly      x86 with AVX-VNNI
    relaxed-unsigned-pairs   reads it as unsigned, and saturates each pair to int16    other x86
    relaxed-signed-dot       reads it as signed                                        ARM

All three also need a relaxed multiply-add that is fused. They give the bits of native code. Plain SIMD has no FMA, so
it rounds twice, and a result that is all but a tie may round the other way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from edgekit.exporters.native.isa.description import CpuArchitecture, CpuFeature, FeatureSource, Isa
from edgekit.exporters.native.isa.int16_accumulator import Int16DotProduct
from edgekit.exporters.native.isa.kernel_costs import KernelCosts
from edgekit.exporters.native.isa.microkernel import Microkernel
from edgekit.exporters.native.isa.multiply_accumulate import MultiplyAccumulate, PartialSum
from edgekit.exporters.native.isa.portable import PortableDotProduct
from edgekit.exporters.native.isa.vector_unit import MAGIC_BIAS, VectorUnit, look_up_by

if TYPE_CHECKING:
    from edgekit.exporters.native.builder import FunctionBuilder, Value

_DOT = "llvm.wasm.relaxed.dot.i8x16.i7x16.add.signed"
_PAIRS = "llvm.wasm.relaxed.dot.i8x16.i7x16.signed"
_ADD_PAIRS = "llvm.wasm.extadd.pairwise.signed.v4i32"
_MULTIPLY_ADD = "llvm.wasm.relaxed.madd.v4f32"

# Features


@dataclass(frozen=True)
class RelaxedBehaviour(CpuFeature):
    emit_probe: Callable[[FunctionBuilder], Value]


def _behaviour(emit_probe: Callable[[FunctionBuilder], Value]) -> RelaxedBehaviour:
    return RelaxedBehaviour("relaxed-simd", (), emit_probe)


def _is_fused(code: FunctionBuilder) -> Value:
    """(1 + 2⁻¹²)² has a last term of 2⁻²⁴, which rounding the product would lose."""
    floats = code.vector("float32", 4)
    factor, addend = code.filled(floats, 1 + 2.0**-12), code.filled(floats, -1 - 2.0**-11)
    return _first_lane_is(code, code.intrinsic(_MULTIPLY_ADD, floats, factor, factor, addend), "int32", 0x3380_0000)


def _dot_gives(weight: int, activation: int, expected: int) -> RelaxedBehaviour:
    def emit_probe(code: FunctionBuilder) -> Value:
        operands = (code.filled(code.vector("int8", 16), x) for x in (weight, activation))
        accumulator = code.filled(code.vector("int32", 4), 1)
        sums = code.intrinsic(_DOT, accumulator.type, *operands, accumulator)
        return _first_lane_is(code, sums, "int32", expected + 1)

    return _behaviour(emit_probe)


def _pairs_give(weight: int, activation: int, expected: int) -> RelaxedBehaviour:
    def emit_probe(code: FunctionBuilder) -> Value:
        operands = (code.filled(code.vector("int8", 16), x) for x in (weight, activation))
        return _first_lane_is(code, code.intrinsic(_PAIRS, code.vector("int16", 8), *operands), "int16", expected)

    return _behaviour(emit_probe)


def _first_lane_is(code: FunctionBuilder, vector: Value, dtype: str, expected: int) -> Value:
    lane = code.extract_element(code.reinterpret(vector, dtype), code.scalar("int32")(0))
    return code.icmp_unsigned("==", lane, code.scalar(dtype)(expected))


def _emit_feature_test(code: FunctionBuilder, features: Sequence[RelaxedBehaviour], system: FeatureSource) -> Value:
    return reduce(code.and_, [feature.emit_probe(code) for feature in features])


_FUSED = _behaviour(_is_fused)
_BASE_FEATURES = ("+simd128", "+bulk-memory", "+nontrapping-fptoint", "+sign-ext")
"""Safari has had these since 16.4, and the other browsers for longer."""

WASM32 = CpuArchitecture(
    name="wasm32",
    machine_names=(),
    pointer_bits=32,
    llvm_cpu="mvp",
    llvm_features=_BASE_FEATURES,
    emit_spin_hint=lambda code: None,
    detectable_feature=RelaxedBehaviour,
    emit_feature_test=_emit_feature_test,
)

# Vector units


def _narrow(code: FunctionBuilder, biased: Sequence[Value], dtype: str) -> Value:
    """Engines have saturating packs, but compile most shuffles of two vectors to a long sequence."""
    magic_bits = code.filled(code.vector("int32", 4), int(np.float32(MAGIC_BIAS).view(np.int32)))
    int32s = [code.sub(code.reinterpret(x, "int32"), magic_bits) for x in biased]
    to_int16 = "llvm.wasm.narrow.signed.v8i16.v4i32"
    int16s = [code.intrinsic(to_int16, code.vector("int16", 8), *pair) for pair in (int32s[:2], int32s[2:])]
    to_bytes = f"llvm.wasm.narrow.{'signed' if dtype == 'int8' else 'unsigned'}.v16i8.v8i16"
    return code.intrinsic(to_bytes, code.vector(dtype, 16), *int16s)


class _RelaxedUnit(VectorUnit):
    def fma(self, code: FunctionBuilder, a: Value, b: Value, c: Value) -> Value:
        return code.intrinsic(_MULTIPLY_ADD, a.type, a, b, c)


_X86_REGISTERS, _ARM_REGISTERS = 14, 28
"""What V8 leaves to a function."""
_SWIZZLE, _RELAXED_SWIZZLE = look_up_by({16: "llvm.wasm.swizzle"}), look_up_by({16: "llvm.wasm.relaxed.swizzle"})
_PLAIN_UNIT = VectorUnit(
    lanes=4, registers=_X86_REGISTERS, narrow=_narrow, look_up=_SWIZZLE, has_fma=False, rounds_products=True
)
_X86_UNIT = _RelaxedUnit(lanes=4, registers=_X86_REGISTERS, narrow=_narrow, look_up=_RELAXED_SWIZZLE)
_ARM_UNIT = _RelaxedUnit(lanes=4, registers=_ARM_REGISTERS, narrow=_narrow, look_up=_RELAXED_SWIZZLE)

# Products


class _Int16Sums(Int16DotProduct):
    """It counts no temporary registers: an accumulator is touched once in an accumulation group, and may be spilled."""

    temporary_registers = 0

    def finish(self, code: FunctionBuilder, accumulator: Value, partial: PartialSum) -> Value:
        # LLVM would fuse this with a single product into `_DOT`, whose accumulator V8 11.3 can lose.
        return code.add(accumulator, code.intrinsic(_ADD_PAIRS, accumulator.type, code.optimization_barrier(partial)))


class _PlainProducts(_Int16Sums, PortableDotProduct):
    """The dot product of int16 is 6% faster on x86. But Safari runs on ARM, where it takes three instructions."""


class _RelaxedPairs(_Int16Sums):
    def multiply(
        self, code: FunctionBuilder, accumulator: Value, partial: PartialSum | None, activations: Value, weights: Value
    ) -> PartialSum:
        pairs = code.intrinsic(_PAIRS, code.vector("int16", 8), weights, activations)
        return pairs if partial is None else code.add(partial, pairs)


class _RelaxedDot(MultiplyAccumulate):
    """Any order of the K groups serves it. So it takes that of `_RelaxedPairs`, and shares the others' weights."""

    def multiply(
        self, code: FunctionBuilder, accumulator: Value, partial: PartialSum | None, activations: Value, weights: Value
    ) -> PartialSum:
        return code.intrinsic(_DOT, accumulator.type, weights, activations, accumulator if partial is None else partial)

    def order_k_groups(self, weights: np.ndarray) -> np.ndarray:
        return _RelaxedPairs(self.vector_unit).order_k_groups(weights)

    def accumulation_groups(self, weights: np.ndarray, max_size: int | None = None) -> list[list[int]]:
        if max_size is None:  # within a depthwise filter, where groups do not affect what is stored
            return super().accumulation_groups(weights)
        return _RelaxedPairs(self.vector_unit).accumulation_groups(weights, max_size)


# The descriptions


class _SharingMicrokernel(Microkernel):
    packs_blocks_apart = True


class _SharingIsa(Isa):
    """A file has all of these ISAs, so they must share its weights whatever their tiles."""

    def microkernel_for(self, activation_dtype: str, has_pixel_pairs: bool = True) -> Microkernel:
        return _SharingMicrokernel(super().microkernel_for(activation_dtype, has_pixel_pairs).instruction)


def _isa(
    name: str, features: Sequence[CpuFeature], dot: MultiplyAccumulate, costs: KernelCosts, dtype: str = "uint8"
) -> Isa:
    return _SharingIsa(
        name=name,
        architecture=WASM32,
        features=tuple(features),
        llvm_cpu=WASM32.llvm_cpu,
        extra_llvm_features=_BASE_FEATURES,
        activation_dtype=dtype,
        dot_product=dot,
        microkernel=Microkernel(dot),
        costs=costs,
    )


# The first two were tuned in Chromium on Zen 5, with the MobileNets. The third has the rows of `neon-dot`.
_X86_COSTS = KernelCosts(direct_depthwise_rows=3, interleaved_stores=1, transpose_cycles_per_vector=0.5)
_PLAIN_COSTS = KernelCosts(direct_depthwise_rows=2, interleaved_stores=1)
_ARM_COSTS = KernelCosts(direct_depthwise_rows=2)

_IS_UNSIGNED_AND_EXACT = _dot_gives(127, 255, 4 * 127 * 255)
_HAS_UNSIGNED_PAIRS = _pairs_give(-64, 255, 2 * -64 * 255)
_IS_SIGNED_AND_EXACT = _dot_gives(127, -128, 4 * 127 * -128)

RELAXED_ISAS = (
    _isa("relaxed-unsigned-dot", [_FUSED, _IS_UNSIGNED_AND_EXACT], _RelaxedDot(_X86_UNIT), _X86_COSTS),
    _isa("relaxed-unsigned-pairs", [_FUSED, _HAS_UNSIGNED_PAIRS], _RelaxedPairs(_X86_UNIT), _X86_COSTS),
    _isa("relaxed-signed-dot", [_FUSED, _IS_SIGNED_AND_EXACT], _RelaxedDot(_ARM_UNIT), _ARM_COSTS, "int8"),
)
PLAIN_ISA = _isa("simd128", [], _PlainProducts(_PLAIN_UNIT), _PLAIN_COSTS)
