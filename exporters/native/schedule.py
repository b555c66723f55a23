"""Groups kernels into steps that run strip by strip, and lays out the arena.

A large map between two kernels is never stored whole: a strip of it is made, used while it is in the cache, and
overwritten. Strips overlap by the rows that filters share, and those rows are computed twice.
"""

from collections import Counter
from dataclasses import dataclass
from math import ceil, inf, prod

from edgekit.errors import InputError
from edgekit.exporters.native.kernels.base import LEAST_STRIP_WIDTH, Kernel
from edgekit.exporters.native.memory import Buffer, Planes, aligned, item_bytes, place

_STRIP_BYTES = 160_000
"""Of strips that are alive at once. It suits a second-level cache of 256 KB or more."""
_SPILL_CYCLES_PER_BYTE = 0.12
_LONGEST_STEP = 7
_MAX_ARENA_BYTES = 2**31 - 1

CONTROL_BYTES = 256
"""At the start of the arena, for the threads to meet."""
THREAD_RECORD_BYTES = 64
"""At the start of each thread's scratch."""
_MARGIN_BYTES = 256
"""Kernels read whole vectors, and so a little beyond a buffer's ends."""


@dataclass
class Step:
    kernels: list[Kernel]
    strip_rows: int
    """Of the last kernel."""

    @property
    def name(self) -> str:
        modules = dict.fromkeys(kernel.name.rpartition("#")[0] for kernel in self.kernels)
        return f"{' + '.join(filter(None, modules))}#{self.kernels[-1].name.rpartition('#')[2]}"

    @property
    def splits_parts(self) -> bool:
        """Threads divide the planes where rows are few, or where that divides more bytes than rows would."""
        kernel = self.kernels[0]
        read_bytes = prod(kernel.sources[0].shape) * item_bytes(kernel.sources[0].dtype) if kernel.sources else 0
        by_parts = kernel.rows < 16 or (kernel.weight_bytes > read_bytes and kernel.parts >= 8)
        return len(self.kernels) == 1 and kernel.parts > 1 and by_parts and (kernel.rows == 1 or kernel.parts >= 4)

    def rows_per_strip(self) -> list[int]:
        counts = [self.strip_rows]
        for kernel, before in zip(self.kernels[:0:-1], self.kernels[-2::-1], strict=True):
            assert kernel.window
            counts.append(min((counts[-1] - 1) * kernel.window.stride + kernel.window.reach, before.rows))
        return counts[::-1]


@dataclass
class Schedule:
    steps: list[Step]
    shared_bytes: int
    scratch_bytes: int
    """For each thread."""


def schedule(kernels: list[Kernel]) -> Schedule:
    steps = _group(kernels)
    scratch_bytes = 0
    for step in steps:
        lifetimes = {kernel.workspace: (n, n) for n, kernel in enumerate(step.kernels) if kernel.workspace}
        for n, (kernel, rows) in enumerate(zip(step.kernels[:-1], step.rows_per_strip(), strict=False)):
            (strip,) = kernel.target.buffers
            strip.rows, strip.region, lifetimes[strip] = rows, "scratch", (n, n + 1)
        scratch_bytes = max(scratch_bytes, _place_after(THREAD_RECORD_BYTES, lifetimes))

    lifetimes = {}
    for n, step in enumerate(steps):
        for buffer in (b for kernel in step.kernels for view in (*kernel.sources, kernel.target) for b in view.buffers):
            if buffer.region == "arena":
                lifetimes[buffer] = (lifetimes.get(buffer, (n, n))[0], n)
    shared_bytes = _place_after(CONTROL_BYTES, lifetimes)
    if shared_bytes + scratch_bytes > _MAX_ARENA_BYTES:
        raise InputError(f"the model's activations need {shared_bytes / 1e9:.1f} GB, and native code allows 2")
    return Schedule(steps, shared_bytes, scratch_bytes)


def _place_after(header_bytes: int, lifetimes: dict[Buffer, tuple[int, int]]) -> int:
    size = place(lifetimes)
    for buffer in lifetimes:
        buffer.start += header_bytes + _MARGIN_BYTES
    return aligned(header_bytes + size + 2 * _MARGIN_BYTES)


def _group(kernels: list[Kernel]) -> list[Step]:
    """The cheapest division into steps, by dynamic programming over where the last step starts."""
    uses = Counter(b for kernel in kernels for view in (*kernel.sources, kernel.target) for b in view.buffers)
    best: list[tuple[float, list[Step]]] = [(0.0, [])]
    for end in range(1, len(kernels) + 1):
        options = []
        for start in range(end - 1, max(end - _LONGEST_STEP, 0) - 1, -1):
            if start < end - 1 and not _can_stream(kernels[start], kernels[start + 1], uses):
                break
            step, cycles = _in_strips(kernels[start:end])
            options.append((best[start][0] + cycles, [*best[start][1], step]))
        best.append(min(options, key=lambda option: option[0]))
    return best[-1][1]


def _can_stream(first: Kernel, second: Kernel, uses: Counter[Buffer]) -> bool:
    made, read = first.target, second.sources[0] if second.sources else None
    if not (first.window and second.window and isinstance(made, Planes) and isinstance(read, Planes)):
        return False
    private = made.buffers == read.buffers and uses[made.buffers[0]] == 2 and made.buffers[0].rows == made.height
    return private and made.height == read.height > 1 and made.width >= LEAST_STRIP_WIDTH


def _in_strips(kernels: list[Kernel]) -> tuple[Step, float]:
    """The step with the tallest strips that fit, and the cycles that it wastes."""
    last = kernels[-1]
    spilled = _SPILL_CYCLES_PER_BYTE * max(last.target.buffers[0].size_bytes - _STRIP_BYTES, 0)
    if len(kernels) == 1:
        return Step(kernels, last.rows), spilled
    for strips in range(2, last.rows + 1):
        step = Step(kernels, ceil(last.rows / strips))
        rows = step.rows_per_strip()
        sizes = [k.target.buffers[0].size_bytes * n / k.rows for k, n in zip(kernels[:-1], rows, strict=False)]
        if max(map(sum, zip(sizes, [*sizes[1:], 0], strict=True))) <= _STRIP_BYTES:
            twice = sum(k.cycles * max(n * strips / k.rows - 1, 0) for k, n in zip(kernels[:-1], rows, strict=False))
            return step, spilled + twice + 1
    return Step(kernels, 1), inf
