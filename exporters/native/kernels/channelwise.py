"""Kernels that treat each plane by itself: elementwise work, pooling, resampling and padding."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
from llvmlite import ir

from edgekit.exporters.native.code import ELEMENTS, F32, I8, I32, Code, Int, Value, vector
from edgekit.exporters.native.cpus import Cpu
from edgekit.exporters.native.kernels.base import (
    GROUP,
    Call,
    Kernel,
    Window,
    as_words,
    lane_counts,
    load_floats,
    runs,
    store_floats,
)
from edgekit.exporters.native.kernels.epilogue import Ending, Epilogue, PlaneTable
from edgekit.exporters.native.memory import Planes, item_bytes
from edgekit.exporters.native.terms import Term, evaluate
from edgekit.graph import Shape


class _PerPlane(Kernel):
    def __init__(self, name: str, cpu: Cpu, sources: list[Planes], ending: Ending) -> None:
        self.name, self.cpu, self.ending = name, cpu, ending
        self.sources, self.target = [*sources, *ending.operands.values()], ending.target
        self.rows, self.parts = ending.target.height, len(ending.target.planes)
        self.cycles = 2 * self.parts * ending.target.pixels


class Elementwise(_PerPlane):
    window = Window()

    def __init__(self, name: str, cpu: Cpu, ending: Ending) -> None:
        super().__init__(name, cpu, [], ending)
        self.sources.sort(key=lambda view: -np.prod(view.shape))

    def emit(self, call: Call) -> None:
        code, target, epilogue = call.code, self.ending.target, Epilogue(call, self.cpu, self.ending)
        size, end = min(GROUP, target.pixels), call.rows[1] * target.width
        for plane in code.range(*call.parts):
            for start in code.range(call.rows[0] * target.width, end, size):
                epilogue.store(plane, code.least(start, code.most(end - size, 0)), [None] * size)


class GlobalSum(_PerPlane):
    def __init__(self, name: str, cpu: Cpu, source: Planes, ending: Ending) -> None:
        super().__init__(name, cpu, [source], ending)
        self.source = source

    def emit(self, call: Call) -> None:
        code, cpu, source = call.code, self.cpu, self.source
        epilogue, planes = Epilogue(call, cpu, self.ending), PlaneTable(call, source)
        integer = source.dtype != "float32"
        add = code.add if integer else code.fadd
        for plane in code.range(*call.parts):
            totals = [ir.Constant(vector(I32 if integer else F32, cpu.lanes), None)] * GROUP
            for pixel, count in runs(code, source.pixels, GROUP, totals):
                for n in range(count):
                    raw = code.read(
                        vector(ELEMENTS[source.dtype], cpu.lanes), planes[plane], (pixel + n) * source.pixel_bytes
                    )
                    totals[n] = add(totals[n], as_words(code, source.dtype, raw) if integer else raw)
            epilogue.store(plane, 0, [reduce(add, totals)])


@dataclass(frozen=True)
class AxisTaps:
    """For each output position along one axis, the input positions that it reads and their weights: [output, tap]."""

    positions: np.ndarray
    weights: np.ndarray | None = None
    """None to take the largest."""


class Resample(_PerPlane):
    """Max pooling, resizing, and picking rows or columns."""

    def __init__(self, name: str, cpu: Cpu, source: Planes, rows: AxisTaps, columns: AxisTaps, ending: Ending) -> None:
        super().__init__(name, cpu, [source], ending)
        self.source, self.taps = source, (rows, columns)

    def emit(self, call: Call) -> None:
        code, cpu, source, width = call.code, self.cpu, self.source, self.ending.target.width
        epilogue, planes = Epilogue(call, cpu, self.ending), PlaneTable(call, source)
        gaps = (source.row_bytes, source.pixel_bytes)
        places = [call.table(taps.positions * gap, "int32") for taps, gap in zip(self.taps, gaps, strict=True)]
        shares = [None if taps.weights is None else call.table(taps.weights, "float32") for taps in self.taps]
        in_bytes = ELEMENTS[source.dtype] == I8 and shares == [None, None]

        def load(pointer: Value) -> Value:
            if in_bytes:
                return code.read(vector(I8, cpu.lanes), pointer)
            return load_floats(code, cpu, source.dtype, pointer)

        def larger(a: Value, b: Value) -> Value:
            if in_bytes:
                return code.outside(f"llvm.{'s' if source.dtype == 'int8' else 'u'}max.v{cpu.lanes}i8", a.type, a, b)
            return cpu.maximum(code, a, b)

        def along(axis: int, position: Int, start: Value, outer: tuple[Int, ...] = ()) -> Value:
            count, total = self.taps[axis].positions.shape[1], None
            for tap in range(count):
                pointer = code.at(start, code.entry(places[axis], position * count + tap))
                value = along(1, outer[0], pointer) if axis == 0 else load(pointer)
                if shares[axis] is None:
                    total = value if total is None else larger(total, value)
                else:
                    share = code.splat(code.read(F32, shares[axis], (position * count + tap) * 4), cpu.lanes)
                    total = code.fmul(value, share) if total is None else cpu.fma(code, value, share, total)
            return total

        for plane in code.range(*call.parts):
            for row in code.range(*call.rows):
                for column, count in runs(code, width, GROUP):
                    heads = [along(0, row, planes[plane], (column + n,)) for n in range(count)]
                    heads = [as_words(code, source.dtype, head) if in_bytes else head for head in heads]
                    epilogue.store(plane, row * width + column, heads)


class Pad(Kernel):
    """Copies dense planes into larger ones. With one channel to a plane, a formula may convert them on the way."""

    def __init__(
        self, name: str, cpu: Cpu, source: Planes, target: Planes, pads: Shape, fill: np.ndarray, formula: Term
    ) -> None:
        self.name, self.cpu, self.source, self.padded, self.pads = name, cpu, source, target, pads
        self.fill, self.formula = fill, formula
        self.sources, self.target = [source], target
        self.rows, self.parts, self.window = target.height, len(target.planes), Window(before=pads[0])
        self.cycles = target.pixels * target.channels.size / cpu.lanes

    def emit(self, call: Call) -> None:
        code, cpu, source, target = call.code, self.cpu, self.source, self.padded
        top, left, _, right = self.pads
        lanes = target.channels.shape[1]
        fills = call.table(np.tile(target.spread(self.fill), GROUP * cpu.lanes // lanes), target.dtype)
        varying = {x: call.table(x.leaf.ravel()) for x in self.formula.leaves if x.op == "constant" and x.leaf.ndim}
        sources, targets = PlaneTable(call, source), PlaneTable(call, target)

        def fill(plane: Int, start: Value, pixels: int) -> None:
            for first, count in runs(code, pixels * lanes, GROUP * cpu.lanes):
                size = item_bytes(target.dtype)
                pattern = code.read(vector(ELEMENTS[target.dtype], count), fills, plane * (GROUP * cpu.lanes * size))
                code.write(pattern, start, first * size)

        for plane in code.range(*call.parts):
            constants = {x: code.splat(code.read(F32, table, plane * 4), cpu.lanes) for x, table in varying.items()}
            for row in code.range(*call.rows):
                start = code.at(targets[plane], row * target.row_bytes)
                real = code.icmp_unsigned("<", code.word(row - top), code.word(source.height))
                with code.if_else(real) as (inside, outside):
                    with inside:
                        fill(plane, start, left)
                        origin = code.at(sources[plane], (row - top) * source.row_bytes)
                        self._copy_row(code, origin, code.at(start, left * target.pixel_bytes), constants)
                        fill(plane, code.at(start, (left + source.width) * target.pixel_bytes), right)
                    with outside:
                        fill(plane, start, target.width)

    def _copy_row(self, code: Code, origin: Value, start: Value, constants: Mapping[Term, Value]) -> None:
        cpu, source, target = self.cpu, self.source, self.padded
        size = item_bytes(source.dtype)
        for first, count in runs(code, source.width * source.channels.shape[1], GROUP * cpu.lanes):
            end = code.at(start, first * item_bytes(target.dtype))
            if self.formula.op == "load" and source.dtype == target.dtype:
                code.write(code.read(vector(ELEMENTS[source.dtype], count), origin, first * size), end)
                continue
            results = []
            for n, lanes in enumerate(lane_counts(cpu, count)):
                loaded = load_floats(code, cpu, source.dtype, code.at(origin, (first + n * cpu.lanes) * size), lanes)
                results.append(evaluate(code, cpu, self.formula, lambda x, loaded=loaded: constants.get(x, loaded)))  # type: ignore[misc]
            store_floats(code, cpu, target.dtype, results, end, count)
