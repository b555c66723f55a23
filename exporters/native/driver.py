"""For one CPU: every kernel's function, and the function that calls them in order."""

from collections.abc import Iterator

from llvmlite import ir

from edgekit.exporters.native.code import POINTER, Code, Int, Value
from edgekit.exporters.native.cpus import Cpu
from edgekit.exporters.native.kernels.base import Call, Kernel
from edgekit.exporters.native.memory import Buffer
from edgekit.exporters.native.module import VOID, Module
from edgekit.exporters.native.schedule import Schedule, Step

Span = tuple[Int, Int]


def emit_steps(module: Module, cpu: Cpu, schedule: Schedule, barrier: ir.Function) -> ir.Function:
    """void (inputs, outputs, arena, scratch, thread, threads, first step, end step)"""
    code = module.function(VOID, [POINTER] * 4 + [module.word] * 4)
    inputs, outputs, arena, scratch = code.function.args[:4]
    thread, threads, first, end = map(code.index, code.function.args[4:])

    def address(buffer: Buffer) -> Value:
        if buffer.data is not None:
            return module.blob(buffer.data.tobytes())
        if buffer.region in ("inputs", "outputs"):
            return code.read(
                POINTER, inputs if buffer.region == "inputs" else outputs, buffer.start * module.word.width // 8
            )
        return code.at(scratch if buffer.region == "scratch" else arena, buffer.start)

    def call(kernel: Kernel, rows: Span, parts: Span, strip_tops: dict[Buffer, Int]) -> None:
        function, constants = _emit_kernel(module, cpu, kernel)
        pointers = [code.at(address(b), strip_tops.get(b, 0) * -b.row_bytes) for b in kernel.arguments]
        code.call(function, [*pointers, constants, *map(code.word, (*rows, *parts))])

    for number, step in enumerate(schedule.steps):
        with code.if_then(code.and_(code.compare(first, "<=", number), code.compare(number, "<", end))):
            last = step.kernels[-1]
            count = last.parts if step.splits_parts else last.rows
            own = ((thread * count) // threads, ((thread + 1) * count) // threads)
            with code.when(own[0], "<", own[1]):
                if step.splits_parts:
                    call(last, (0, last.rows), own, {})
                else:
                    for spans in _strips(code, step, own):
                        tops = {k.target.buffers[0]: span[0] for k, span in zip(step.kernels[:-1], spans, strict=False)}
                        for kernel, span in zip(step.kernels, spans, strict=True):
                            call(kernel, span, (0, kernel.parts), tops)
            with code.when(threads, ">", 1):
                code.call(barrier, [arena, threads.value])
    code.ret_void()
    return code.function


def _strips(code: Code, step: Step, rows: Span) -> Iterator[list[Span]]:
    """Each kernel's rows, for strips of even height."""
    if len(step.kernels) == 1:
        yield [rows]
        return
    height = rows[1] - rows[0]
    strips = (height + (step.strip_rows - 1)) // step.strip_rows
    for strip in code.range(0, strips):
        spans = [(rows[0] + height * strip // strips, rows[0] + height * (strip + 1) // strips)]
        for kernel, before in zip(step.kernels[:0:-1], step.kernels[-2::-1], strict=True):
            window, (first, end) = kernel.window, spans[-1]
            assert window
            top, bottom = (
                first * window.stride - window.before,
                (end - 1) * window.stride + (window.reach - window.before),
            )
            spans.append((code.most(top, 0), code.least(bottom, before.rows)))
        yield spans[::-1]


def _emit_kernel(module: Module, cpu: Cpu, kernel: Kernel) -> tuple[ir.Function, Value]:
    buffers = kernel.arguments
    code = module.function(VOID, [POINTER] * (len(buffers) + 1) + [module.word] * 4, cpu=cpu)
    *pointers, constants = code.function.args[:-4]
    first_row, end_row, first_part, end_part = map(code.index, code.function.args[-4:])
    call = Call(
        code, dict(zip(buffers, pointers, strict=True)), constants, (first_row, end_row), (first_part, end_part)
    )
    kernel.emit(call)
    code.ret_void()
    return module.shared(code.function), module.blob(bytes(call.content))
