"""The library's public functions, which choose among the compiled CPUs. `model.h.jinja` describes them."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from llvmlite import ir

from edgekit.exporters.native.code import I32, POINTER, Code, Int, Value
from edgekit.exporters.native.cpus import Cpu
from edgekit.exporters.native.driver import emit_steps
from edgekit.exporters.native.memory import CACHE_LINE
from edgekit.exporters.native.module import Module
from edgekit.exporters.native.schedule import Schedule
from edgekit.exporters.native.system import can_run
from edgekit.exporters.native.threads import emit_barrier, emit_pool
from edgekit.manifest import Manifest

_UNSUPPORTED_CPU, _BAD_ARGUMENT = 1, 2
_ALL_STEPS = 2**30


class Library:
    def __init__(self, schedules: Mapping[Cpu, Schedule], manifest: Manifest) -> None:
        self.module, self._schedules = Module(next(iter(schedules)).architecture), schedules
        self._prefix = manifest.symbol_prefix
        self.shared_bytes = max(schedule.shared_bytes for schedule in schedules.values())
        self.scratch_bytes = max(schedule.scratch_bytes for schedule in schedules.values())
        self.module.blob(b"EDGEKIT-MANIFEST:" + manifest.model_dump_json().encode(), f"{self._prefix}_manifest")
        self._choice = self._emit_choice()
        self._run = self._emit_run()

        code = self._public("arena_size", self.module.word, [I32])
        code.ret(code.word(self.arena_bytes(code.most(code.index(code.function.args[0]), 1))))
        self._emit_entry("run", 0, lambda: (0, 1, 0, _ALL_STEPS))
        self._emit_entry("run_step", 1, lambda step: (0, 1, step, step + 1))
        run_thread = self._emit_entry("run_thread", 2, lambda thread, threads: (thread, threads, 0, _ALL_STEPS))
        self._emit_step_names()
        if manifest.os != "android":  # threads would be an import
            emit_pool(self.module, self._prefix, run_thread, _align, self._scratch)

    def arena_bytes(self, threads: Int) -> Int:
        return threads * self.scratch_bytes + (self.shared_bytes + CACHE_LINE - 1)

    def _public(self, name: str, result: ir.Type, arguments: list[ir.Type]) -> Code:
        return self.module.function(result, arguments, f"{self._prefix}_{name}")

    def _scratch(self, code: Code, arena: Value, thread: Int) -> Value:
        return code.at(arena, thread * self.scratch_bytes + self.shared_bytes)

    def _emit_choice(self) -> ir.Function:
        """Gives the number, from 1, of the best CPU that runs here. Asking can be slow, so the answer is kept."""
        kept = ir.GlobalVariable(self.module.ir, I32, "choice")
        kept.initializer, kept.linkage = I32(0), "internal"
        code = self.module.function(I32, [])
        known = code.load_atomic(kept, "monotonic", 4)
        with code.if_then(code.icmp_unsigned("!=", known, I32(0))):
            code.ret(known)
        choice = I32(-1)
        for number, cpu in reversed([*enumerate(self._schedules, 1)]):
            choice = code.select(can_run(code, cpu), I32(number), choice)
        code.store_atomic(choice, kept, "monotonic", 4)
        code.ret(choice)
        return code.function

    def _chosen(self, code: Code) -> Iterator[Cpu]:
        choice = code.index(code.call(self._choice, []))
        for number, cpu in enumerate(self._schedules, 1):
            with code.when(choice, "==", number):
                yield cpu

    def _emit_run(self) -> ir.Function:
        barrier = emit_barrier(self.module)
        code = self.module.function(I32, [POINTER] * 3 + [self.module.word] * 4)
        inputs, outputs, unaligned, *numbers = code.function.args
        with code.if_then(
            code.or_(code.icmp_signed("<", numbers[0], code.word(0)), code.icmp_signed(">=", *numbers[:2]))
        ):
            code.ret(I32(_BAD_ARGUMENT))
        arena = _align(code, unaligned)
        for cpu in self._chosen(code):
            steps = emit_steps(self.module, cpu, self._schedules[cpu], barrier)
            code.call(steps, [inputs, outputs, arena, self._scratch(code, arena, code.index(numbers[0])), *numbers])
            code.ret(I32(0))
        code.ret(I32(_UNSUPPORTED_CPU))
        return code.function

    def _emit_entry(self, name: str, integers: int, arguments: Callable[..., tuple[Int, ...]]) -> ir.Function:
        """`arguments` turns the entry's integers into the thread, the threads, the first step and the end."""
        code = self._public(name, I32, [POINTER] * 3 + [I32] * integers)
        numbers = arguments(*map(code.index, code.function.args[3:]))
        code.ret(code.call(self._run, [*code.function.args[:3], *map(code.word, numbers)]))
        return code.function

    def _emit_step_names(self) -> None:
        code = self._public("steps", I32, [])
        for cpu in self._chosen(code):
            code.ret(I32(len(self._schedules[cpu].steps)))
        code.ret(I32(0))

        code = self._public("step_name", POINTER, [I32])
        for cpu in self._chosen(code):
            names = [step.name.encode() + b"\0" for step in self._schedules[cpu].steps]
            starts = self.module.blob(np.cumsum([0, *map(len, names)], dtype=np.int32).tobytes())
            with code.if_then(code.icmp_unsigned("<", code.function.args[0], I32(len(names)))):
                start = code.entry(starts, code.index(code.function.args[0]))
                code.ret(code.at(self.module.blob(b"".join(names)), start))
        code.ret(POINTER(None))


def _align(code: Code, arena: Value) -> Value:
    return code.at(arena, (0 - code.index(code.ptrtoint(arena, code.word_type))) & (CACHE_LINE - 1))
