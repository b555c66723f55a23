"""How a conv's panels get from the library's constants to the microkernel. Few-bit ones are decoded on the way."""

from collections.abc import Callable
from functools import partial

import numpy as np

from edgekit.exporters.native.builder import Int, Value
from edgekit.exporters.native.isa.microkernel import Microkernel, PackedWeights
from edgekit.exporters.native.kernels.base import KernelContext
from edgekit.exporters.native.kernels.codebook import Codebook, IndexDecoder
from edgekit.exporters.native.layout import Buffer


def store_panels(
    context: KernelContext,
    microkernel: Microkernel,
    panels: list[np.ndarray],
    codebook: Codebook | None,
    workspace: Buffer | None,
) -> "Panels":
    """Store [output channel, K group, kr] weights. Few-bit ones are decoded into the workspace if there is one."""
    if codebook is None:
        packed = microkernel.pack(panels)
        return Panels(context, microkernel, packed, packed.panels)
    packed = microkernel.pack(panels, codebook.chunk_weights)
    if workspace is None:
        return _DecodedInRegisters(context, microkernel, packed, codebook)
    return _DecodedInWorkspace(context, microkernel, packed, codebook, workspace)


class Panels:
    """They lie end to end, and the microkernel reads them where they are."""

    def __init__(
        self, context: KernelContext, microkernel: Microkernel, packed: PackedWeights, stored: list[bytes]
    ) -> None:
        self.packed = packed
        self._code = context.code
        self._instruction = microkernel.instruction
        self._pointer = context.set_weights(b"".join(stored))
        self._starts = np.cumsum([0, *map(len, stored)]).tolist()
        *sizes, last_size = map(len, stored)
        is_evenly_spaced = len(set(sizes)) <= 1 and last_size <= len(stored[0])
        self._starts_table = None if is_evenly_spaced else context.add_table(self._starts, "int32")

    def fetch_panel(self, number: Int) -> Value:
        """Return the pointer from which the K loop reads the panel."""
        return self._code.at(self._pointer, self._start(number))

    def k_group_bytes(self, blocks: int) -> int:
        """Return how far the K loop advances that pointer for each K group."""
        return self.packed.k_group_bytes(blocks)

    def loader(self, pointer: Value) -> Callable[[int], Value]:
        """Return the `load_weights` of `Microkernel.accumulate`, for the K groups that start at the pointer."""
        return partial(self._instruction.load_weights, self._code, self.packed.dtype, pointer)

    def _start(self, number: Int) -> Int:
        return number * self._starts[1] if self._starts_table is None else self._code.lookup(self._starts_table, number)


class _FewBitPanels(Panels):
    def __init__(
        self, context: KernelContext, microkernel: Microkernel, packed: PackedWeights, codebook: Codebook
    ) -> None:
        super().__init__(context, microkernel, packed, [codebook.encode(panel) for panel in packed.panels])
        self._codebook = codebook
        self._decoder = IndexDecoder(context, microkernel.vector_unit, codebook)


class _DecodedInRegisters(_FewBitPanels):
    def k_group_bytes(self, blocks: int) -> int:
        return super().k_group_bytes(blocks) * self._codebook.bits // 8

    def loader(self, pointer: Value) -> Callable[[int], Value]:
        return self._decoder.loader(pointer)


class _DecodedInWorkspace(_FewBitPanels):
    def __init__(
        self,
        context: KernelContext,
        microkernel: Microkernel,
        packed: PackedWeights,
        codebook: Codebook,
        workspace: Buffer,
    ) -> None:
        super().__init__(context, microkernel, packed, codebook)
        self._workspace = context.pointers[workspace]

    def fetch_panel(self, number: Int) -> Value:
        end = self._code.min(self._start(number + 1), self._starts[-1])  # the last panel may be shorter
        count = (end - self._start(number)) // self._codebook.chunk_bytes
        self._decoder.decode(super().fetch_panel(number), count, self._workspace)
        return self._workspace
