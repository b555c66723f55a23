"""Sources that put a TFLite file into firmware with TFLite Micro: a C array, its header, and an operator resolver."""

from math import prod
from pathlib import Path
from typing import Any

from edgekit.exporters.templates import c_comment, c_string, c_type, render
from edgekit.files import write_text
from edgekit.manifest import Manifest

FOLDER = "microcontroller/"
MAX_FILE_BYTES = 16_000_000
"""A heuristic: few boards have more flash, and the array's source is five times as large."""

_TEMPLATES = ("data.c", "data.h", "operators.h")
_BYTES_IN_A_LINE = 20
_IRREGULAR_METHODS = {
    "BATCH_MATMUL": "AddBatchMatMul",
    "CUMSUM": "AddCumSum",
    "PADV2": "AddPadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "AddUnidirectionalSequenceLSTM",
}
"""From micro_mutable_op_resolver.h. The other methods are the operators' names in camel case."""


def write_firmware(path: Path, manifest: Manifest, arena_bytes: int | None) -> None:
    """Write the folder beside the file. The array is the file byte for byte, so it is what was checked."""
    from edgekit.exporters.readers.tflite_reader import TfliteReader  # it needs LiteRT

    content, graphs = path.read_bytes(), TfliteReader(path).subgraphs
    operators = {operator.name for graph in graphs for operator in graph.operators}
    values = {
        "manifest": manifest,
        "size": len(content),
        "array": _array_lines(content),
        "arena_bytes": arena_bytes,
        "sides": _sides(manifest),
        "methods": sorted(map(resolver_method, operators)),
    }
    folder = path.parent / FOLDER
    folder.mkdir()
    for name in _TEMPLATES:
        template = Path(__file__).with_name(f"{name}.jinja")
        text = render(template, values, comment=c_comment, literal=c_string, c_type=c_type)
        write_text(folder / f"{manifest.symbol_prefix}_{name}", text)


def resolver_method(operator: str) -> str:
    """Return the method of `MicroMutableOpResolver` that registers a built-in operator."""
    return _IRREGULAR_METHODS.get(operator) or "Add" + operator.title().replace("_", "")


def _array_lines(content: bytes) -> str:
    rows = (content[start : start + _BYTES_IN_A_LINE] for start in range(0, len(content), _BYTES_IN_A_LINE))
    return "\n".join(f"0x{row.hex(',').replace(',', ',0x')}," for row in rows)


def _sides(manifest: Manifest) -> dict[str, list[dict[str, Any]]]:
    """Describe the ports as the file holds them, for one sample."""
    sides: dict[str, list[dict[str, Any]]] = {}
    for side, ports in (("input", manifest.inputs), ("output", manifest.outputs)):
        shapes = [[abs(length) for length in port.shape] for port in ports]
        shapes = [[x[0], *x[2:], x[1]] if port.channels_last else x for port, x in zip(ports, shapes, strict=True)]
        sides[side] = [{"port": port, "shape": x, "count": prod(x)} for port, x in zip(ports, shapes, strict=True)]
    return sides
