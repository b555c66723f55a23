"""Asking the CPU what it has, and the kernel for the little that threads need, without importing anything."""

from collections.abc import Callable
from functools import reduce

from llvmlite import ir

from edgekit.exporters.native.code import I8, I32, I64, Code, Int, Value
from edgekit.exporters.native.cpus import Cpu
from edgekit.exporters.native.module import VOID

_SYSTEM_CALLS = {
    "x86-64": ("syscall", "={rax},{rax},{rdi},{rsi},{rdx},{r10},~{rcx},~{r11}", {"yield": 24, "futex": 202}),
    "aarch64": ("svc #0", "={x0},{x8},{x0},{x1},{x2},{x3}", {"yield": 124, "futex": 98, "uname": 160}),
    "armv7": ("svc #0", "={r0},{r7},{r0},{r1},{r2},{r3}", {"yield": 158, "futex": 240}),
}

# Bits of CPUID leaf 1's ECX, leaf 7's EBX and ECX, and XCR0, which says what registers the system saves.
_FMA, _OSXSAVE, _AVX = 1 << 12, 1 << 27, 1 << 28
_BMI, _AVX2, _BMI2 = 1 << 3, 1 << 5, 1 << 8
_AVX512_F_DQ_BW_VL, _AVX512_VNNI = 1 << 16 | 1 << 17 | 1 << 30 | 1 << 31, 1 << 11
_X86_NEEDS = {
    "avx2": (_BMI | _AVX2 | _BMI2, 0, 0x06),
    "avx512-vnni": (_BMI | _AVX2 | _BMI2 | _AVX512_F_DQ_BW_VL, _AVX512_VNNI, 0xE6),
}

_AT_HWCAP, _ARM_NEON, _ARM_VFP4 = 16, 1 << 12, 1 << 16
_UTSNAME_FIELD_BYTES = 65


def _assembly(code: Code, result: ir.Type, text: str, constraints: str, *arguments: Value) -> Value:
    return code.asm(ir.FunctionType(result, [x.type for x in arguments]), text, constraints, arguments, True)


def system_call(code: Code, architecture: str, name: str, *arguments: Value | Int) -> None:
    text, constraints, numbers = _SYSTEM_CALLS[architecture]
    given = [numbers[name], *arguments, *[0] * (4 - len(arguments))]
    values = [x if isinstance(x, ir.Value) else code.word(x) for x in given]
    _assembly(code, code.word_type, text, constraints + ",~{memory}", *values)


def pause(code: Code, architecture: str) -> None:
    _assembly(code, VOID, "pause" if architecture == "x86-64" else "yield", "")


def _has(code: Code, value: Value, bits: int) -> Value:
    return code.icmp_unsigned("==", code.and_(value, value.type(bits)), value.type(bits))


def _only_if(code: Code, condition: Value, ask: Callable[[], Value]) -> Value:
    before = code.block
    with code.if_then(condition):
        answer, inside = ask(), code.block
    result = code.phi(answer.type)
    result.add_incoming(answer.type(0), before)
    result.add_incoming(answer, inside)
    return result


def can_run(code: Code, cpu: Cpu) -> Value:
    if cpu.name in _X86_NEEDS:
        return _x86_has(code, *_X86_NEEDS[cpu.name])
    if cpu.name == "neon-dot":
        return _arm_has_dot_product(code)
    if cpu.architecture == "armv7":
        return _has(code, code.outside("getauxval", I32, I32(_AT_HWCAP)), _ARM_NEON | _ARM_VFP4)
    return ir.IntType(1)(1)


def _x86_has(code: Code, leaf7_ebx: int, leaf7_ecx: int, saved_state: int) -> Value:
    def cpuid(leaf: int) -> list[Value]:
        kind = ir.LiteralStructType([I32] * 4)
        result = _assembly(code, kind, "cpuid", "={eax},={ebx},={ecx},={edx},{eax},{ecx}", I32(leaf), I32(0))
        return [code.extract_value(result, register) for register in range(4)]

    def extended() -> Value:
        _, ebx, ecx, _ = cpuid(7)
        state = _assembly(code, I32, "xgetbv", "={eax},{ecx},~{edx}", I32(0))
        return reduce(
            code.and_, [_has(code, ebx, leaf7_ebx), _has(code, ecx, leaf7_ecx), _has(code, state, saved_state)]
        )

    basic = code.and_(code.icmp_unsigned(">=", cpuid(0)[0], I32(7)), _has(code, cpuid(1)[2], _FMA | _OSXSAVE | _AVX))
    return _only_if(code, basic, extended)


def _arm_has_dot_product(code: Code) -> Value:
    """Linux answers for the ID registers from 4.11 on, and before that would kill the process for asking."""
    names = code.alloca(I8, 6 * _UTSNAME_FIELD_BYTES)
    names.type = ir.PointerType()
    system_call(code, "aarch64", "uname", names)

    def release_has(text: str, start: int = 0) -> Value:
        found = (code.read(I8, names, 2 * _UTSNAME_FIELD_BYTES + start + n) for n in range(len(text)))
        return reduce(code.and_, (code.icmp_unsigned("==", x, I8(ord(c))) for x, c in zip(found, text, strict=True)))

    early_four = code.and_(release_has("4."), code.or_(release_has(".", 3), release_has("10.", 2)))

    def from_register() -> Value:
        field = code.and_(code.lshr(_assembly(code, I64, "mrs $0, ID_AA64ISAR0_EL1", "=r"), I64(44)), I64(15))
        return code.icmp_unsigned("!=", field, I64(0))

    return _only_if(code, code.not_(code.or_(release_has("3."), early_four)), from_register)
