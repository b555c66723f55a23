"""Copies channels, for the rare reader that needs them in other lanes."""

from collections import defaultdict

import numpy as np

from edgekit.exporters.native.code import ELEMENTS, vector
from edgekit.exporters.native.cpus import Cpu
from edgekit.exporters.native.kernels.base import Call, Kernel, runs
from edgekit.exporters.native.memory import Planes, item_bytes

Pattern = tuple[tuple[int, int], ...]
"""For each lane of a plane: which of the planes that feed it has the channel, and in which lane."""

_MOST_SHUFFLES = 32


class Regroup(Kernel):
    def __init__(self, name: str, cpu: Cpu, source: Planes, target: Planes) -> None:
        self.name, self.cpu, self.views, self.sources, self.target = name, cpu, (source, target), [source], target
        self.rows = target.height

    def emit(self, call: Call) -> None:
        in_vectors = all(view.is_dense and view.channels.shape[1] == self.cpu.lanes for view in self.views)
        patterns = self._patterns() if in_vectors else {}
        if 0 < sum(len(planes[0]) - 1 for planes in patterns.values()) <= _MOST_SHUFFLES:  # each is code of its own
            for pattern, planes in patterns.items():
                self._shuffle(call, pattern, np.array(planes))
        else:
            self._copy_by_channel(call)

    def _patterns(self) -> dict[Pattern, list[list[int]]]:
        """For each, the target planes that have it: a plane's offset, then those of the planes that feed it."""
        (source, target), found = self.views, defaultdict(list)
        planes, lanes = source.positions()
        for offset, channels in zip(target.offsets(), target.channels, strict=True):
            channels = np.where(channels < 0, channels.max(), channels)
            feeding, which = np.unique(planes[channels], return_inverse=True)
            pattern = tuple(zip(which.tolist(), lanes[channels].tolist(), strict=True))
            found[pattern].append([offset, *source.offsets()[feeding]])
        return found

    def _shuffle(self, call: Call, pattern: Pattern, offsets: np.ndarray) -> None:
        code, (source, target), lanes = call.code, self.views, self.cpu.lanes
        table, (which, lane) = call.table(offsets, "int32"), np.array(pattern).T
        for plane in code.range(0, len(offsets)):
            end, *origins = (
                code.at(call.base(source if n else target), code.entry(table, plane * offsets.shape[1] + n))
                for n in range(offsets.shape[1])
            )
            for row in code.range(*call.rows):
                for column, count in runs(code, source.width, self.cpu.vector_bytes // source.pixel_bytes):
                    at = row * source.row_bytes + column * source.pixel_bytes
                    kind = vector(ELEMENTS[source.dtype], count * lanes)
                    places = (np.arange(count)[:, None] * lanes + lane).ravel()
                    result = code.pick(code.read(kind, origins[0], at), places)
                    for n, origin in enumerate(origins[1:], 1):
                        taken = np.where(np.tile(which == n, count), places + len(places), np.arange(len(places)))
                        result = code.pick(result, taken, code.read(kind, origin, at))
                    code.write(result, end, at)

    def _copy_by_channel(self, call: Call) -> None:
        code, (source, target) = call.code, self.views
        tables = []
        for view in self.views:
            planes, lanes = view.positions()
            tables.append(call.table(view.offsets()[planes] + lanes * item_bytes(view.dtype), "int32"))
        for row in code.range(*call.rows):
            for channel in code.range(0, source.shape[source.axis]):
                origin, end = (
                    code.at(call.base(view), code.entry(table, channel) + row * view.row_bytes)
                    for view, table in zip(self.views, tables, strict=True)
                )
                for column in code.range(0, source.width):
                    value = code.read(ELEMENTS[source.dtype], origin, column * source.pixel_bytes)
                    code.write(value, end, column * target.pixel_bytes)
