"""The size of a file's arena: the working memory that its caller provides."""

import re
from pathlib import Path

from edgekit.manifest import Format
from edgekit.runtimes.conversion import interface
from edgekit.runtimes.formats import read_manifest
from edgekit.runtimes.harness.wasm_session import WasmSession
from edgekit.runtimes.micro import run_in_micro

FORMATS_WITH_ARENA: tuple[Format, ...] = ("tflite", "native", "wasm")
"""ONNX Runtime allocates as it goes."""

_ARENA_MACRO = re.compile(r"_ARENA_SIZE\(threads\) \((\d+) \+ (\d+) \*")


def arena_bytes(path: Path, format: Format) -> int:
    """Return it for one thread. That of a TFLite file is TFLite Micro's, which may raise `MicroError`."""
    if format == "tflite":
        return run_in_micro(path).arena_bytes
    if format == "wasm":
        return WasmSession(str(path), 1, interface(read_manifest(path))).arena_bytes
    # The library may be for another CPU, so its header answers for it.
    ((shared_bytes, thread_bytes),) = _ARENA_MACRO.findall(path.with_suffix(".h").read_text("utf-8"))
    return int(shared_bytes) + int(thread_bytes)
