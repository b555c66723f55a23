"""x86-64: VNNI in two widths, AVX2, and SSE2 as the portable fallback. Activations are uint8 and weights int8.

    AVX-512 VNNI   VPDPBUSD adds four products to each int32
    AVX-VNNI       the same instruction, in AVX2's registers
    AVX2           VPMADDUBSW adds two products into each int16, and VPMADDWD by ones widens pairs of those to int32

Features are detected with CPUID and XGETBV, as Intel's Software Developer's Manual describes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Literal

import numpy as np

from edgekit.exporters.native.isa.caches import L1_WEIGHT_BYTES
from edgekit.exporters.native.isa.description import CpuArchitecture, CpuFeature, FeatureSource, Isa
from edgekit.exporters.native.isa.int16_accumulator import Int16DotProduct
from edgekit.exporters.native.isa.kernel_costs import KernelCosts
from edgekit.exporters.native.isa.microkernel import GemmShape, GemmTiling, Microkernel
from edgekit.exporters.native.isa.multiply_accumulate import IntrinsicDotProduct, MultiplyAccumulate, PartialSum
from edgekit.exporters.native.isa.portable import PortableDotProduct
from edgekit.exporters.native.isa.vector_unit import VectorUnit, look_up_by, low_halves

if TYPE_CHECKING:
    from edgekit.exporters.native.builder import FunctionBuilder, Value

# Features

_XCR0_AVX, _XCR0_AVX512 = 0x06, 0xE6
"""The state bits of XMM and YMM, and with them those of the mask registers and of both parts of ZMM."""
_OSXSAVE_AND_AVX = 1 << 27 | 1 << 28
"""In CPUID leaf 1's ECX. Without the first, XGETBV faults."""

# It has no unwind table, so it leaves the stack pointer alone.
_CPUID = (
    "4989d8 89f8 89d1 0fa2"  # mov r8, rbx; mov eax, edi; mov ecx, edx; cpuid
    "8906 895e04 894e08 4c89c3 c3"  # mov [rsi], eax; mov [rsi + 4], ebx; mov [rsi + 8], ecx; mov rbx, r8; ret
)
_XGETBV = "31c9 0f01d0 c3"  # xor ecx, ecx; xgetbv; ret


@dataclass(frozen=True)
class CpuidFeature(CpuFeature):
    register: Literal["leaf 1 ecx", "leaf 7 ebx", "leaf 7 ecx", "leaf 7.1 eax"]
    bit: int
    xcr0: int = 0
    """The bits of XCR0 by which the system says that it saves the feature's registers."""


_AVX2_FEATURES = (
    CpuidFeature("avx2", ("avx2",), "leaf 7 ebx", 5, _XCR0_AVX),
    CpuidFeature("fma", ("fma",), "leaf 1 ecx", 12, _XCR0_AVX),
    CpuidFeature("bmi", ("bmi1",), "leaf 7 ebx", 3),
    CpuidFeature("bmi2", ("bmi2",), "leaf 7 ebx", 8),
)
_AVX_VNNI_FEATURES = (*_AVX2_FEATURES, CpuidFeature("avxvnni", ("avx_vnni",), "leaf 7.1 eax", 4, _XCR0_AVX))
_AVX512_VNNI_FEATURES = (
    *_AVX2_FEATURES,
    CpuidFeature("avx512f", ("avx512f",), "leaf 7 ebx", 16, _XCR0_AVX512),
    CpuidFeature("avx512bw", ("avx512bw",), "leaf 7 ebx", 30, _XCR0_AVX512),
    CpuidFeature("avx512dq", ("avx512dq",), "leaf 7 ebx", 17, _XCR0_AVX512),
    CpuidFeature("avx512vl", ("avx512vl",), "leaf 7 ebx", 31, _XCR0_AVX512),
    CpuidFeature("avx512vnni", ("avx512_vnni",), "leaf 7 ecx", 11, _XCR0_AVX512),
)


def _emit_feature_test(code: FunctionBuilder, features: Sequence[CpuidFeature], system: FeatureSource) -> Value:
    masks: dict[str, int] = defaultdict(int)
    for feature in features:
        masks[feature.register] |= 1 << feature.bit
        masks["xcr0"] |= feature.xcr0
    int32 = code.scalar("int32")
    results = code.stack(3 * 4)  # EAX, EBX and ECX

    def cpuid(leaf: int, subleaf: int = 0) -> dict[str, Value]:
        call = code.call_machine_code("cpuid", _CPUID, code.scalar("void"), int32(leaf), results, int32(subleaf))
        call.cconv = call.callee.calling_convention = "x86_64_sysvcc"  # Windows would use other registers
        return {name: code.read(int32, results, 4 * n) for n, name in enumerate(("eax", "ebx", "ecx"))}

    def has_leaf_7_features() -> Value:
        leaf_7 = cpuid(7)
        xcr0 = code.call_machine_code("xgetbv", _XGETBV, int32)
        found = {"leaf 7 ebx": leaf_7["ebx"], "leaf 7 ecx": leaf_7["ecx"], "xcr0": xcr0}
        found["leaf 7.1 eax"] = cpuid(7, 1)["eax"]  # a subleaf of 7 that the CPU lacks reads as 0
        return reduce(code.and_, [code.has_bits(value, masks[register]) for register, value in found.items()])

    has_leaf_7 = code.icmp_unsigned(">=", cpuid(0)["eax"], int32(7))
    has_leaf_1_features = code.has_bits(cpuid(1)["ecx"], masks["leaf 1 ecx"] | _OSXSAVE_AND_AVX)
    return code.and_then(code.and_(has_leaf_7, has_leaf_1_features), has_leaf_7_features)


X86_64 = CpuArchitecture(
    name="x86-64",
    machine_names=("x86_64", "amd64"),
    pointer_bits=64,
    llvm_cpu="x86-64",
    emit_spin_hint=lambda code: code.intrinsic("llvm.x86.sse2.pause", code.scalar("void")),
    detectable_feature=CpuidFeature,
    emit_feature_test=_emit_feature_test,
)

# Narrowing


def _narrow_avx2(code: FunctionBuilder, biased: Sequence[Value], dtype: str) -> Value:
    """VPBLENDW interleaves the low halves of two vectors, and one shuffle at the end puts the bytes in order."""

    def interleaved(first: Value, second: Value) -> Value:
        second = code.reinterpret(second, "int32")
        moved_up = code.reinterpret(code.shl(second, code.filled(second.type, 16)), "int16")
        return code.shuffle(code.reinterpret(first, "int16"), np.arange(16) + np.arange(16) % 2 * 16, moved_up)

    name = "llvm.x86.avx2.packsswb" if dtype == "int8" else "llvm.x86.avx2.packuswb"
    packed = code.intrinsic(name, code.vector(dtype, 32), interleaved(*biased[:2]), interleaved(*biased[2:]))
    # A pack works within each 128 bits, so the bytes are [half of a vector, pair, lane, vector of the pair].
    by_vector = code.shuffle(packed, np.arange(32).reshape(2, 2, 4, 2).swapaxes(2, 3).ravel())
    quads = code.reinterpret(code.optimization_barrier(by_vector), "int32")
    return code.reinterpret(code.shuffle(quads, np.arange(8).reshape(2, 4).T.ravel()), dtype)


def _narrow_avx512(code: FunctionBuilder, biased: Sequence[Value], dtype: str) -> Value:
    """VPERMT2W takes the low halves of two vectors, and two of those are packed and put in order."""
    name = "llvm.x86.avx512.packsswb.512" if dtype == "int8" else "llvm.x86.avx512.packuswb.512"
    int16s = low_halves(code, *biased[:2]), low_halves(code, *biased[2:])
    packed = code.reinterpret(code.intrinsic(name, code.vector(dtype, 64), *int16s), "int64")
    # A pack works within each 128 bits, so it leaves its operands interleaved, eight bytes at a time.
    return code.reinterpret(code.shuffle(packed, np.arange(8).reshape(4, 2).T.ravel()), dtype)


# AVX-512's powers of two

_ALL_LANES, _CURRENT_ROUNDING_MODE = -1, 4
_TO_NEAREST_INTEGER = 8
"""VREDUCEPS's immediate: keep no bits of the fraction, round to the nearest even, and raise no exception."""


def _masked(code: FunctionBuilder, name: str, first: Value, second: Value) -> Value:
    options = code.zeros(first.type), code.scalar("int16")(_ALL_LANES), code.scalar("int32")(_CURRENT_ROUNDING_MODE)
    return code.intrinsic(f"llvm.x86.avx512.mask.{name}.ps.512", first.type, first, second, *options)


class _Avx512Unit(VectorUnit):
    """Its instructions for powers of two take any exponent, so they need no clamp."""

    def fraction(self, code: FunctionBuilder, t: Value) -> Value:
        return _masked(code, "reduce", t, code.scalar("int32")(_TO_NEAREST_INTEGER))

    def fma_exp2(self, code: FunctionBuilder, factor: Value, t: Value, addend: Value) -> Value:
        return code.fadd(_masked(code, "scalef", factor, code.fsub(t, self.fraction(code, t))), addend)


# AVX2's products


class _Avx2DotProduct(Int16DotProduct):
    temporary_registers = 1

    def multiply(
        self, code: FunctionBuilder, accumulator: Value, partial: PartialSum | None, activations: Value, weights: Value
    ) -> PartialSum:
        pairs = code.intrinsic("llvm.x86.avx2.pmadd.ub.sw", code.vector("int16", 16), activations, weights)
        return pairs if partial is None else code.add(partial, pairs)

    def finish(self, code: FunctionBuilder, accumulator: Value, partial: PartialSum) -> Value:
        widened = code.intrinsic("llvm.x86.avx2.pmadd.wd", accumulator.type, partial, code.filled(partial.type, 1))
        return code.add(accumulator, widened)


class _Avx2Microkernel(Microkernel):
    """Prefers register tiles of one pixel and many channels, which read the weights as memory operands.

    Sixteen registers hold few accumulators with their partial sums, and a memory operand costs no instruction. An
    epilogue needs several pixels to fill a vector of bytes, so mc is then larger than mr.

    The limits and the costs were tuned on Zen 3, with the models that docs/benchmarks.md names.
    """

    _MAX_ONE_PIXEL_MC, _MAX_ONE_PIXEL_NR_BLOCKS = 8, 6

    def candidate_tilings(self, shape: GemmShape) -> list[GemmTiling]:
        usual = super().candidate_tilings(shape)
        return usual + [tiling._replace(mr=1) for tiling in usual]

    def fits(self, tiling: GemmTiling, shape: GemmShape) -> bool:
        if tiling.mr == 1 and shape.pixels > 1:
            # Every pixel reads the panel again, and only an ungrouped conv can divide it into K slices.
            panel_bytes = tiling.nr_blocks * shape.k_groups * self.vector_unit.vector_bytes
            stays_cached = shape.conv_groups == 1 or panel_bytes <= L1_WEIGHT_BYTES
            is_small = tiling.nr_blocks <= self._MAX_ONE_PIXEL_NR_BLOCKS and tiling.mc <= self._MAX_ONE_PIXEL_MC
            return stays_cached and is_small
        # An accumulator is touched only once in each accumulation group, so half of them may live on the stack.
        for_sums = 1.5 * tiling.mr * tiling.nr_blocks
        for_activations_and_products = 2
        return for_sums + tiling.nr_blocks + for_activations_and_products <= self.vector_unit.registers

    def k_group_cycles(self, pixels: int, blocks: int, shape: GemmShape) -> float:
        # Four K groups take four multiplies, three int16 adds, one widening and one int32 add.
        instructions_per_sum = 9 / 4
        instructions_per_cycle = 3.5
        stays_in_registers = blocks <= 4 and pixels == 1
        spill_penalty = 1 if stays_in_registers else 1.08
        broadcasts = pixels
        return spill_penalty * (instructions_per_sum * (pixels * blocks) + broadcasts) / instructions_per_cycle


# Products of int16


class _Vpdpwssd(IntrinsicDotProduct):
    kr = 2
    operand_dtype = "int16"


class _Vpmaddwd(MultiplyAccumulate):
    kr = 2
    operand_dtype = "int16"

    def multiply(
        self, code: FunctionBuilder, accumulator: Value, partial: PartialSum | None, activations: Value, weights: Value
    ) -> PartialSum:
        pairs = code.intrinsic("llvm.x86.avx2.pmadd.wd", accumulator.type, activations, weights)
        return code.add(accumulator if partial is None else partial, pairs)


# The descriptions

_PSHUFB = look_up_by({16: "llvm.x86.ssse3.pshuf.b.128", 32: "llvm.x86.avx2.pshuf.b", 64: "llvm.x86.avx512.pshuf.b.512"})
_AVX512_UNIT = _Avx512Unit(lanes=16, registers=32, narrow=_narrow_avx512, look_up=_PSHUFB)
_VPDPBUSD = IntrinsicDotProduct(_AVX512_UNIT, "llvm.x86.avx512.vpdpbusd.512")
_AVX2_UNIT = VectorUnit(lanes=8, registers=16, narrow=_narrow_avx2, look_up=_PSHUFB)
_VPDPBUSD_256 = IntrinsicDotProduct(_AVX2_UNIT, "llvm.x86.avx512.vpdpbusd.256")
_VPMADDUBSW = _Avx2DotProduct(_AVX2_UNIT)
_SSE2_DOT_PRODUCT = PortableDotProduct(VectorUnit(lanes=8, registers=16, has_fma=False))
"""LLVM splits each vector in two. With AVX2's shape and tiles, a library that has both stores its weights once."""
_TUNE_CPU = "znver4"
"""A heuristic: one recent core whose scheduling model covers all these ISAs."""

AVX512_VNNI = Isa(
    name="avx512-vnni",
    architecture=X86_64,
    features=_AVX512_VNNI_FEATURES,
    llvm_cpu="x86-64",
    llvm_tune_cpu=_TUNE_CPU,
    dot_product=_VPDPBUSD,
    microkernel=Microkernel(_VPDPBUSD),
    int16_dot_product=_Vpdpwssd(_AVX512_UNIT, "llvm.x86.avx512.vpdpwssd.512"),
    costs=KernelCosts(direct_depthwise_rows=3, interleaved_stores=3),
)
AVX_VNNI = Isa(
    name="avx-vnni",
    architecture=X86_64,
    features=_AVX_VNNI_FEATURES,
    llvm_cpu="x86-64",
    llvm_tune_cpu=_TUNE_CPU,
    dot_product=_VPDPBUSD_256,
    microkernel=Microkernel(_VPDPBUSD_256),
    int16_dot_product=_Vpdpwssd(_AVX2_UNIT, "llvm.x86.avx512.vpdpwssd.256"),
)
AVX2 = Isa(
    name="avx2",
    architecture=X86_64,
    features=_AVX2_FEATURES,
    llvm_cpu="x86-64",
    llvm_tune_cpu=_TUNE_CPU,
    dot_product=_VPMADDUBSW,
    microkernel=_Avx2Microkernel(_VPMADDUBSW),
    int16_dot_product=_Vpmaddwd(_AVX2_UNIT),
    # Faster on Zen 3, which overlaps two short dependency chains better than one long one.
    costs=KernelCosts(prefers_separate_epilogue_loop=True),
)
PORTABLE_X86_64 = Isa(
    name="portable-x86-64",
    architecture=X86_64,
    llvm_cpu="x86-64",
    llvm_tune_cpu=_TUNE_CPU,
    extra_llvm_features=("+sse2",),
    dot_product=_SSE2_DOT_PRODUCT,
    microkernel=_Avx2Microkernel(_SSE2_DOT_PRODUCT),
)
ISAS = (AVX512_VNNI, AVX_VNNI, AVX2, PORTABLE_X86_64)
