"""AArch64: NEON with and without its extensions for int8, and a portable fallback.

    neon-i8mm   SMMLA adds eight products to each int32 of a 2×2 tile
    neon-dot    SDOT adds four products to each int32
    neon        SMULL and SMLAL keep each product in an int16 of its own, and ADDP and SADDLP sum four to an int32

All three multiply signed by signed bytes, so activations are stored as int8. Features are in the ID registers of the
Arm Architecture Reference Manual, which only Linux lets a program read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import ceil
from typing import TYPE_CHECKING

from edgekit.exporters.native.isa.description import CpuArchitecture, CpuFeature, Isa, ask_the_system
from edgekit.exporters.native.isa.kernel_costs import KernelCosts
from edgekit.exporters.native.isa.microkernel import GemmShape, Microkernel
from edgekit.exporters.native.isa.multiply_accumulate import K_UNROLL, IntrinsicDotProduct, PartialSum
from edgekit.exporters.native.isa.neon import NeonDotProduct, widen
from edgekit.exporters.native.isa.portable import PortableDotProduct
from edgekit.exporters.native.isa.vector_unit import VectorUnit, look_up_by

if TYPE_CHECKING:
    from edgekit.exporters.native.builder import FunctionBuilder, Value

ARM_MACHINE_NAMES = ("aarch64", "arm64", "armv7l", "armv8l")
"""Both ARM architectures share them: Raspberry Pi OS runs 32-bit programs on a 64-bit kernel."""
ARM_YIELD_HINT = 1
"""The operand of the HINT instruction that makes it YIELD."""
_FIX_ERRATUM_835769 = "+fix-cortex-a53-835769"
"""An early Cortex-A53 can get a 64-bit multiply-add wrong right after a load or store. This keeps them apart."""
_READ_ID_REGISTER = {
    "isar0": "000638d5 c0035fd6",  # mrs x0, ID_AA64ISAR0_EL1; ret
    "isar1": "200638d5 c0035fd6",  # mrs x0, ID_AA64ISAR1_EL1; ret
}


@dataclass(frozen=True)
class IdRegisterFeature(CpuFeature):
    """The CPU has it where a four-bit field of an ID register is not zero."""

    register: str
    lowest_bit: int


_ASIMD = CpuFeature("neon", ("asimd",))
_DOT_PRODUCT = IdRegisterFeature("dotprod", ("asimddp",), "isar0", 44)
_MATRIX_MULTIPLY = IdRegisterFeature("i8mm", ("i8mm",), "isar1", 52)


def id_registers_show(code: FunctionBuilder, features: Sequence[IdRegisterFeature]) -> Value:
    int64 = code.scalar("int64")

    def has(feature: IdRegisterFeature) -> Value:
        register = code.call_machine_code(feature.register, _READ_ID_REGISTER[feature.register], int64)
        return code.is_nonzero(code.and_(code.lshr(register, int64(feature.lowest_bit)), int64(0xF)))

    return reduce(code.and_, map(has, features))


AARCH64 = CpuArchitecture(
    name="aarch64",
    machine_names=ARM_MACHINE_NAMES,
    pointer_bits=64,
    llvm_cpu="generic",
    llvm_features=(_FIX_ERRATUM_835769,),
    errata_linker_flags=("--fix-cortex-a53-843419",),
    emit_spin_hint=lambda code: code.intrinsic(
        "llvm.aarch64.hint", code.scalar("void"), code.scalar("int32")(ARM_YIELD_HINT)
    ),
    mandatory_features=(_ASIMD,),
    detectable_feature=IdRegisterFeature,
    emit_feature_test=ask_the_system,
)


class _SmlalDotProduct(NeonDotProduct):
    multiply_long = "llvm.aarch64.neon.smull.v8i16"

    def finish(self, code: FunctionBuilder, accumulator: Value, partial: PartialSum) -> Value:
        pairs = code.intrinsic("llvm.aarch64.neon.addp.v8i16", partial[0].type, *partial)
        return code.add(accumulator, code.intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", accumulator.type, pairs))


class _MatrixMultiply(IntrinsicDotProduct):
    kr = 8
    pixels = 2


class _ShufflingMicrokernel(Microkernel):
    """For an instruction that cannot take its activations from a lane, so that each operand costs a DUP or a ZIP."""

    def k_group_cycles(self, pixels: int, blocks: int, shape: GemmShape) -> float:
        shuffles = ceil(pixels / self.instruction.pixels)
        return super().k_group_cycles(pixels, blocks, shape) + shuffles / (4 * self.instruction.cycles)


_TBL = look_up_by({16: "llvm.aarch64.neon.tbl1.v16i8"})
_NEON_UNIT = VectorUnit(
    lanes=4, registers=32, widen=widen, look_up=_TBL, has_ieee_min_max=True, multiplies_by_lane=True
)
_SMMLA = _MatrixMultiply(_NEON_UNIT, "llvm.aarch64.neon.smmla.v4i32.v16i8")
# Only the last operand of SDOT can be one lane of a register, so the activations go there.
_SDOT = IntrinsicDotProduct(_NEON_UNIT, "llvm.aarch64.neon.sdot.v4i32.v16i8", weights_first=True)
_SMLAL = _SmlalDotProduct(_NEON_UNIT)
_PORTABLE_DOT_PRODUCT = PortableDotProduct(VectorUnit(lanes=4, registers=32, look_up=_TBL, has_ieee_min_max=True))
_SDOT_COSTS = KernelCosts(direct_depthwise_rows=2, max_sparse_vectors=18)
_NO_LOAD_PAIRS = "+disable-ldp"
"""A load of two vectors holds up an in-order core, which could issue each single one beside a multiply."""

NEON_I8MM = Isa(
    name="neon-i8mm",
    architecture=AARCH64,
    features=(_ASIMD, _DOT_PRODUCT, _MATRIX_MULTIPLY),
    llvm_cpu="generic",
    llvm_tune_cpu="cortex-a510",  # the in-order core beside every big one that has the extension
    activation_dtype="int8",
    dot_product=_SDOT,
    microkernel=_ShufflingMicrokernel(_SMMLA),
    costs=_SDOT_COSTS,
)
NEON_DOT = Isa(
    name="neon-dot",
    architecture=AARCH64,
    features=(_ASIMD, _DOT_PRODUCT),
    llvm_cpu="cortex-a55",
    extra_llvm_features=(_NO_LOAD_PAIRS,),
    activation_dtype="int8",
    dot_product=_SDOT,
    microkernel=Microkernel(_SDOT),
    costs=_SDOT_COSTS,
)
NEON = Isa(
    name="neon",
    architecture=AARCH64,
    features=(_ASIMD,),
    llvm_cpu="cortex-a53",
    extra_llvm_features=(_FIX_ERRATUM_835769,),
    activation_dtype="int8",
    dot_product=_SMLAL,
    microkernel=_ShufflingMicrokernel(_SMLAL),
    # An in-order core waits for the first loads of each iteration.
    costs=KernelCosts(k_loop_unroll=2 * K_UNROLL, direct_depthwise_rows=2, prefers_tapwise_depthwise=True),
)
PORTABLE_AARCH64 = Isa(
    name="portable-aarch64",
    architecture=AARCH64,
    llvm_cpu="generic",
    extra_llvm_features=("+neon", _FIX_ERRATUM_835769),
    dot_product=_PORTABLE_DOT_PRODUCT,
    microkernel=Microkernel(_PORTABLE_DOT_PRODUCT),
)
ISAS = (NEON_I8MM, NEON_DOT, NEON, PORTABLE_AARCH64)
