"""32-bit ARM with NEON and VFPv4. The system reports features in AT_HWCAP.

neon-armv7       VMULL and VMLAL keep each product in an int16 of its own, and VPADD and VPADAL sum four to an int32
portable-armv7   the portable dot product
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from edgekit.exporters.native.isa.aarch64 import ARM_MACHINE_NAMES, ARM_YIELD_HINT
from edgekit.exporters.native.isa.description import CpuArchitecture, CpuFeature, Isa, ask_the_system
from edgekit.exporters.native.isa.kernel_costs import KernelCosts
from edgekit.exporters.native.isa.microkernel import Microkernel
from edgekit.exporters.native.isa.multiply_accumulate import PartialSum
from edgekit.exporters.native.isa.neon import HALF_BYTES, NeonDotProduct, split_halves, widen
from edgekit.exporters.native.isa.portable import PortableDotProduct
from edgekit.exporters.native.isa.vector_unit import VectorUnit, low_halves

if TYPE_CHECKING:
    from edgekit.exporters.native.builder import FunctionBuilder, Type, Value


@dataclass(frozen=True)
class HwcapFeature(CpuFeature):
    bit: int


# A 64-bit kernel may show a 32-bit program the features under their AArch64 names.
_NEON = HwcapFeature("neon", ("neon", "asimd"), 12)
_VFPV4 = HwcapFeature("vfp4", ("vfpv4", "fp"), 16)


ARMV7 = CpuArchitecture(
    name="armv7",
    machine_names=ARM_MACHINE_NAMES,
    pointer_bits=32,
    has_integer_division=False,  # the Cortex-A5 has none
    llvm_cpu="cortex-a5",
    llvm_features=("-neon", "-vfp4"),
    emit_spin_hint=lambda code: code.intrinsic(
        "llvm.arm.hint", code.scalar("void"), code.scalar("int32")(ARM_YIELD_HINT)
    ),
    detectable_feature=HwcapFeature,
    emit_feature_test=ask_the_system,
)


def _narrow(code: FunctionBuilder, biased: Sequence[Value], dtype: str) -> Value:
    name = "llvm.arm.neon.vqmovns.v8i8" if dtype == "int8" else "llvm.arm.neon.vqmovnsu.v8i8"
    int16s = low_halves(code, *biased[:2]), low_halves(code, *biased[2:])
    return code.concat([code.intrinsic(name, code.vector(dtype, HALF_BYTES), x) for x in int16s])


def _transpose_bytes(code: FunctionBuilder, vector: Value) -> Value:
    """Interleaving a register's two halves twice transposes it. LLVM would move the bytes one at a time."""
    halves = split_halves(code, vector)
    interleaved = np.arange(2 * HALF_BYTES).reshape(2, HALF_BYTES).T.ravel()
    for _ in range(2):
        first, second = halves
        halves = [code.optimization_barrier(code.shuffle(first, mask, second)) for mask in np.split(interleaved, 2)]
    return code.concat(halves)


def _look_up(code: FunctionBuilder, table: Value, indices: Value) -> Value:
    """VTBL gives half a register at a time."""
    tables, halves = split_halves(code, table), split_halves(code, indices)
    return code.concat([code.intrinsic("llvm.arm.neon.vtbl2", half.type, *tables, half) for half in halves])


class _VmlalDotProduct(NeonDotProduct):
    multiply_long = "llvm.arm.neon.vmulls.v8i16"

    def finish(self, code: FunctionBuilder, accumulator: Value, partial: PartialSum) -> Value:
        def add_pairs(x: Value) -> Value:
            halves = code.shuffle(x, range(4)), code.shuffle(x, range(4, 8))
            return code.intrinsic("llvm.arm.neon.vpadd.v4i16", code.vector("int16", 4), *halves)

        pairs = code.concat([add_pairs(x) for x in partial])
        return code.intrinsic("llvm.arm.neon.vpadals.v4i32.v8i16", accumulator.type, accumulator, pairs)


class _BroadcastDotProduct(_VmlalDotProduct):
    """For the microkernel. Both halves of the weights meet the same activations, so those take half a register."""

    def activation_type(self, code: FunctionBuilder) -> Type:
        return code.vector("int8", HALF_BYTES)

    def halves(self, code: FunctionBuilder, operand: Value) -> list[Value]:
        return [operand, operand] if operand.type.count == HALF_BYTES else super().halves(code, operand)


_NEON_UNIT = VectorUnit(
    lanes=4, registers=16, narrow=_narrow, widen=widen, transpose_bytes=_transpose_bytes, look_up=_look_up
)
_DOT_PRODUCT = PortableDotProduct(VectorUnit(lanes=4, registers=16, look_up=_look_up))

NEON_ARMV7 = Isa(
    name="neon-armv7",
    architecture=ARMV7,
    features=(_NEON, _VFPV4),
    llvm_cpu="cortex-a5",
    activation_dtype="int8",
    dot_product=_VmlalDotProduct(_NEON_UNIT),
    microkernel=Microkernel(_BroadcastDotProduct(_NEON_UNIT)),
    costs=KernelCosts(interleaved_stores=1, direct_depthwise_rows=1, prefers_tapwise_depthwise=True),
)
PORTABLE_ARMV7 = Isa(
    name="portable-armv7",
    architecture=ARMV7,
    features=(_NEON, _VFPV4),
    llvm_cpu="cortex-a5",
    dot_product=_DOT_PRODUCT,
    microkernel=Microkernel(_DOT_PRODUCT),
)
ISAS = (NEON_ARMV7, PORTABLE_ARMV7)
