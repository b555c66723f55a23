"""Native code: an ahead-of-time compiler, in Python, that emits LLVM IR. `compiler` has the stages."""

from pathlib import Path

from edgekit.errors import require
from edgekit.graph import Graph
from edgekit.manifest import Manifest


def write(graph: Graph, manifest: Manifest, path: Path) -> None:
    """Write the shared library at `path`, and its object file and header beside it."""
    require("llvmlite", "native")
    from edgekit.exporters.native.compiler import compile_library

    compile_library(graph, manifest, path)
