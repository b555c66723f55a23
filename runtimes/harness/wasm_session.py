"""Running WebAssembly modules in Wasmtime."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .compiled_session import CompiledSession, check_status
from .session import SESSION_CLASSES, SessionError

_RELAXED_SECTION_NAME = b"\x0crelaxed-simd"
_MODULE_MAGIC = b"\0asm"
_PAGE_BYTES = 2**16
_ALIGNMENT = 64


class WasmSession(CompiledSession):
    """The module's memory has its constants, then the arena, and then what one call needs."""

    def __init__(self, path: str, threads: int, interface: dict[str, Any]) -> None:
        super().__init__(path, threads, interface)
        if threads > 1:
            raise SessionError("a WebAssembly file runs on one thread")
        import wasmtime

        with open(path, "rb") as file:
            content = file.read()
        self._store = store = wasmtime.Store()
        plain: Any = wasmtime.Instance(store, wasmtime.Module(store.engine, content), [])
        self._exports = plain.exports(store)
        self._memory = self._exports["memory"]
        self._free: int = self._exports["__heap_base"].value(store)

        # That section ends the file. Its module has no steps where it knows none of the engine's behaviours.
        start = content.rindex(_RELAXED_SECTION_NAME + _MODULE_MAGIC) + len(_RELAXED_SECTION_NAME)
        relaxed: Any = wasmtime.Instance(store, wasmtime.Module(store.engine, content[start:]), [self._memory])
        uses_relaxed = relaxed.exports(store)[f"{interface['prefix']}_steps"](store) > 0
        if uses_relaxed:
            self._exports = relaxed.exports(store)
        self.runtime += ", relaxed SIMD" if uses_relaxed else ", plain SIMD"
        self.arena_bytes: int = self._function("arena_size")(1)
        self._arena = self._allocate(self.arena_bytes)
        self._arena_end = self._free

    @staticmethod
    def import_runtime() -> str:
        import importlib.metadata

        try:
            return f"wasmtime {importlib.metadata.version('wasmtime')}"
        except ImportError as error:
            raise SessionError("Wasmtime is missing: pip install wasmtime") from error

    def _function(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._exports[f"{self._interface['prefix']}_{name}"], self._store)

    def _allocate(self, size_bytes: int) -> int:
        address = self._free + -self._free % _ALIGNMENT
        self._free = address + size_bytes
        missing = self._free + _ALIGNMENT - self._memory.data_len(self._store)
        if missing > 0:
            self._memory.grow(self._store, -(-missing // _PAGE_BYTES))
        return address

    def _view(self, address: int, like: np.ndarray) -> np.ndarray:
        """It is valid until the memory grows."""
        memory = self._memory.get_buffer_ptr(self._store, like.nbytes, address)
        return np.frombuffer(memory, like.dtype).reshape(like.shape)

    def _copy_in(self, values: np.ndarray) -> int:
        address = self._allocate(values.nbytes)
        self._view(address, values)[...] = values
        return address

    def _find_output_shape(self, sizes: np.ndarray, number: int, shape: np.ndarray) -> int:
        self._free = self._arena_end
        address = self._allocate(shape.nbytes)
        status = self._function("output_shape")(self._copy_in(sizes), number, address)
        shape[...] = self._view(address, shape)
        return status

    def _set_sizes(self) -> None:
        self._function("set_sizes")(self._arena, self._copy_in(np.array(self._sizes, np.int32)))

    def _place(self, inputs: Sequence[np.ndarray]) -> tuple[list[int], dict[int, np.ndarray]]:
        """Copy the inputs in. Return the arguments of `run`, and an empty array for each output by its address."""
        self._adopt_sizes_of(inputs)
        self._free = self._arena_end
        # The spare byte gives an empty output an address of its own.
        outputs = {self._allocate(output.nbytes + 1): output for output in self._new_outputs()}
        tables = [[self._copy_in(values) for values in inputs], [*outputs]]
        return [*(self._copy_in(np.array(table, np.uint32)) for table in tables), self._arena], outputs

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        arguments, outputs = self._place(inputs)
        check_status(self._function("run")(*arguments), self._interface["cpus"])
        return [self._view(address, output).copy() for address, output in outputs.items()]


SESSION_CLASSES["wasm"] = WasmSession
