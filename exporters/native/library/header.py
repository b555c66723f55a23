"""Renders model.h."""

from math import prod
from pathlib import Path
from typing import Any

from edgekit.exporters.native.library.entry_points import LibraryEmitter
from edgekit.exporters.native.library.photo_interface import PIXEL_FORMATS, PhotoInterface
from edgekit.exporters.templates import c_comment, c_type, render
from edgekit.graph import Shape
from edgekit.graph.sizes import is_open, largest
from edgekit.manifest import Port


def render_header(library: LibraryEmitter) -> str:
    values = {
        "manifest": library.manifest,
        "inputs": list(map(_describe_port, library.manifest.inputs, library.input_shapes)),
        "outputs": list(map(_describe_port, library.manifest.outputs, library.output_shapes)),
        "can_stream": library.stream is not None,
        "photos": PhotoInterface.of(library.program),
        "pixel_formats": PIXEL_FORMATS,
        "fixed_bytes": library.arena_bytes(threads=0),
        "thread_bytes": library.scratch_bytes,
        "has_thread_pool": library.module.platform.has_thread_pool,
    }
    return render(Path(__file__).with_name("model.h.jinja"), values, comment=c_comment, c_type=c_type)


def _describe_port(port: Port, shape: Shape) -> dict[str, Any]:
    """An open axis goes by the name of its size, or by a question mark if it is an expression."""
    lengths = [port.open_axes.get(axis, "?") if is_open(length) else length for axis, length in enumerate(shape)]
    return {"port": port, "shape": lengths, "max_count": largest(prod(shape)) if is_open(shape) else None}
