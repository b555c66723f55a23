"""Few-bit weights: int8 weights that take few distinct values are stored as N-bit indices into a table of those.

    weight[i] = entries[index[i]]

The weights keep the order in which a kernel reads them. Four consecutive vectors of them are a *chunk*, which is stored
in N half vectors. The indices a, b, c and d at one place of the four vectors are joined to 4N bits, whose bytes lie at
that same place of the stored vectors. For N = 3, with the lowest bit on the right:

    stored vector 0     c1 c0 b2 b1 b0 a2 a1 a0
    half a vector                   d2 d1 d0 c2      in the high nibbles, the same for the vectors' second halves

So shifts and masks give a whole vector of indices, and one shuffle for every 16 entries looks them up.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from math import ceil
from typing import Self

import numpy as np

from edgekit.exporters.native.builder import I8, I32, Int, Value
from edgekit.exporters.native.isa import PACKED_BITS
from edgekit.exporters.native.isa.multiply_accumulate import K_UNROLL
from edgekit.exporters.native.isa.vector_unit import LOOKUP_ENTRIES, VectorUnit
from edgekit.exporters.native.kernels.base import KernelContext
from edgekit.exporters.native.kernels.k_groups import ConvFilter

_CHUNK_VECTORS = K_UNROLL
"""So that each iteration of an integer K loop reads whole chunks."""
_MIN_WEIGHTS = 4096
"""A heuristic: a smaller layer would save little more than the code that decodes it takes."""


@dataclass(frozen=True)
class Codebook:
    entries: np.ndarray
    """The distinct weights, in ascending order."""
    vector_bytes: int

    @classmethod
    def find(cls, filter: ConvFilter, weights: np.ndarray, vector_bytes: int) -> Self | None:
        """Return that of the weights which a kernel has made of the filter's, or None if they stay as they are.

        A kernel may have added zeros, and split weights into addends.
        """
        if (
            filter.store_dense
            or filter.weights_oihw.size < _MIN_WEIGHTS
            or weights.dtype != np.int8
            or not weights.size
        ):
            return None
        counts = np.bincount(weights.ravel().view(np.uint8))
        codebook = cls(np.sort(np.flatnonzero(counts).astype(np.int8)), vector_bytes)
        return codebook if codebook.bits in PACKED_BITS else None

    @property
    def bits(self) -> int:
        return max((len(self.entries) - 1).bit_length(), 1)

    @property
    def chunk_weights(self) -> int:
        return _CHUNK_VECTORS * self.vector_bytes

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_weights * self.bits // 8

    def encode(self, weights: bytes) -> bytes:
        """Return whole chunks. A value that is no entry must be padding that nothing uses, and becomes any entry."""
        index_of_byte = np.zeros(256, np.uint32)
        index_of_byte[self.entries.view(np.uint8)] = np.arange(len(self.entries))
        padded = np.frombuffer(weights + bytes(-len(weights) % self.chunk_weights), np.uint8)
        indices = index_of_byte[padded].reshape(-1, _CHUNK_VECTORS, self.vector_bytes)
        joined = reduce(np.bitwise_or, [indices[:, n] << (n * self.bits) for n in range(_CHUNK_VECTORS)])
        stored: list[np.ndarray] = [(joined >> (8 * n)).astype(np.uint8) for n in range(ceil(self.bits / 2))]
        if self.bits % 2:
            first_half, second_half = np.split(stored[-1], 2, axis=1)
            stored[-1] = first_half | second_half << 4
        return np.concatenate(stored, 1).tobytes()


class IndexDecoder:
    """Stores a codebook's entries as constants, and emits the code that turns its chunks into weights."""

    def __init__(self, context: KernelContext, unit: VectorUnit, codebook: Codebook) -> None:
        self._code = context.code
        self._look_up = unit.look_up
        self.codebook = codebook
        self._bytes_type = context.code.vector("int8", codebook.vector_bytes)
        entries = np.pad(codebook.entries, (0, max(2**codebook.bits, LOOKUP_ENTRIES) - len(codebook.entries)))
        copies = codebook.vector_bytes // LOOKUP_ENTRIES if unit.look_up else 1
        self._entries = context.add_table(np.tile(entries.reshape(-1, LOOKUP_ENTRIES), copies))

    def loader(self, chunks: Value) -> Callable[[int], Value]:
        """Return a function that decodes one vector into a register. It takes the number of weights before that."""
        tables, read = self._load_tables(), cache(lambda chunk, n: self._read_stored(chunks, chunk, n))

        def load(offset: int) -> Value:
            chunk, vector = divmod(offset // self.codebook.vector_bytes, _CHUNK_VECTORS)
            return self._entries_at(tables, self._indices(lambda n: read(chunk, n), vector))

        return load

    def decode(self, chunks: Value, count: Int, target: Value) -> None:
        """Emit a loop that decodes `count` chunks into memory."""
        code, codebook = self._code, self.codebook
        tables = self._load_tables() if self._look_up else None
        for chunk in code.range(0, count):
            stored = [self._read_stored(chunks, chunk, n) for n in range(ceil(codebook.bits / 2))]
            decoded = code.at(target, chunk * codebook.chunk_weights)
            for vector in range(_CHUNK_VECTORS):
                indices = self._indices(stored.__getitem__, vector)
                values = self._entries_at(tables, indices) if tables else indices
                code.write(values, decoded, vector * codebook.vector_bytes)
        if not tables:
            self._look_up_bytewise(target, count * codebook.chunk_weights)

    def _look_up_bytewise(self, indices: Value, count: Int) -> None:
        code, unroll = self._code, 8
        for first in code.range(0, count, unroll):
            for n in range(unroll):
                index = code.index(code.zext(code.read(I8, indices, first + n), I32))
                code.write(code.read(I8, self._entries, index), indices, first + n)

    def _load_tables(self) -> list[Value]:
        count, size = ceil(2**self.codebook.bits / LOOKUP_ENTRIES), self.codebook.vector_bytes
        return [self._code.read(self._bytes_type, self._entries, n * size) for n in range(count)]

    def _read_stored(self, chunks: Value, chunk: Int, number: int) -> Value:
        """Load one of a chunk's stored vectors. Half a vector becomes a whole one, whose high nibbles are undefined."""
        code, size = self._code, self.codebook.vector_bytes
        start = code.at(chunks, chunk * self.codebook.chunk_bytes)
        if number < self.codebook.bits // 2:
            return code.read(self._bytes_type, start, number * size)
        half = code.read(code.vector("int64", size // 16), start, number * size)
        twice = code.concat([half, half])  # a load broadcasts for free
        shifted = code.bitcast(self._shift_right(twice, 4), twice.type)
        first, _, _, last = np.split(np.arange(2 * twice.type.count), 4)
        return code.bitcast(code.shuffle(twice, [*first, *last], shifted), self._bytes_type)

    def _indices(self, stored: Callable[[int], Value], vector: int) -> Value:
        """Return those of one of the chunk's vectors. They may straddle two stored vectors."""
        code, bits = self._code, self.codebook.bits
        number, shift = divmod(vector * bits, 8)
        mask, low_mask = 2**bits - 1, 0xFF >> shift
        parts = [(self._shift_right(stored(number), shift), mask & low_mask)]
        if shift + bits > 8:
            parts.append((self._shift_right(stored(number + 1), shift - 8), mask & ~low_mask))
        return reduce(code.or_, [code.and_(part, code.filled(part.type, kept)) for part, kept in parts])

    def _shift_right(self, vector: Value, distance: int) -> Value:
        """Shift int16s, since x86 cannot shift bytes. A negative distance shifts left."""
        code = self._code
        int16s = code.reinterpret(vector, "int16")
        if distance:
            int16s = (code.lshr if distance > 0 else code.shl)(int16s, code.filled(int16s.type, abs(distance)))
        return code.reinterpret(int16s, "int8")

    def _entries_at(self, tables: list[Value], indices: Value) -> Value:
        """Look the low bits up in each table, and let the high bits choose among the results."""
        code, look_up = self._code, self._look_up
        assert look_up
        low_bits = code.and_(indices, code.filled(indices.type, LOOKUP_ENTRIES - 1)) if tables[1:] else indices
        values = look_up(code, tables[0], low_bits)
        for number, table in enumerate(tables[1:], 1):
            is_beyond = code.icmp_signed(">", indices, code.filled(indices.type, number * LOOKUP_ENTRIES - 1))
            values = code.select(is_beyond, look_up(code, table, low_bits), values)
        return values
