"""One description for each instruction set (ISA) that `--cpu` can name. No other package holds facts about CPUs.

In reading order:

    description          `Isa`, `CpuArchitecture` and `CpuFeature`: all that the compiler and the runtimes may ask
    vector_unit          vector width, registers, float arithmetic and conversions. `transposes` has its shuffles.
    multiply_accumulate  the instruction that multiplies activations by weights, and its shape
    microkernel          the mr × nr register tile: its cost model, its packed weights and its inner loop.
                         `segment_loads` loads its activations.
    kernel_costs         the cost models of the other kernels. `caches` has what is assumed about the caches.
    k_order              the order in which kernels visit a layer's weights
    int16_accumulator    what exact results need where products first add up in 16 bits
    portable             the dot products in plain LLVM IR
    neon                 what the two ARM architectures share
    x86, aarch64, armv7  the descriptions themselves

To add an ISA, describe it in its architecture's module or in a new one, and list it in `ISAS`.
`tests/native/test_new_isa.py` does so for instructions shaped like ARM's SMMLA and WebAssembly's dot product.

The quantizer and the runtimes import this package, so it must load without llvmlite. It emits code only through the
`FunctionBuilder` that it is passed.
"""

from collections.abc import Sequence

from edgekit.errors import InputError
from edgekit.exporters.native.isa import aarch64, armv7, x86
from edgekit.exporters.native.isa.description import Isa
from edgekit.graph.weight_limits import WeightLimits

ISAS: dict[str, Isa] = {isa.name: isa for isa in (*x86.ISAS, *aarch64.ISAS, *armv7.ISAS)}
"""Within an architecture, the fastest comes first."""

PACKED_BITS = (1, 2, 3, 4, 5, 6)
"""A layer whose weights take at most 2^N distinct values is stored with N bits for each, on every ISA."""


def choose_isas(names: Sequence[str]) -> list[Isa]:
    """Return the ISAs that `--cpu` names, fastest first."""
    for name in names:
        if name not in ISAS:
            raise InputError(f"unknown CPU {name!r}: choose from {', '.join(ISAS)}")
    return [isa for isa in ISAS.values() if isa.name in names]


def isas_by_architecture(names: Sequence[str]) -> dict[str, list[Isa]]:
    """Return them by the name of their architecture, with the architectures in the order in which they were named."""
    isas = choose_isas(names)
    architectures = dict.fromkeys(ISAS[name].architecture.name for name in names)
    return {each: [isa for isa in isas if isa.architecture.name == each] for each in architectures}


def weight_limits(names: Sequence[str]) -> WeightLimits:
    """Return the tightest limits of the named ISAs, or of all if none is named. Weights within them suit each."""
    isas = choose_isas(names) if names else ISAS.values()
    all_limits = [isa.microkernel.instruction.weight_limits for isa in isas]
    return min(all_limits, key=lambda limits: (limits.matrix, limits.depthwise, limits.accumulator is None))


def have_fast_int16(names: Sequence[str]) -> bool:
    """Return whether ISAs are named, and each multiplies int16 faster than float32."""
    return bool(names) and all(isa.int16_dot_product for isa in choose_isas(names))


WEIGHT_LIMITS = weight_limits([])
"""For code that does not know the CPU."""
