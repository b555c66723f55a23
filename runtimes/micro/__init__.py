"""TFLite Micro, in its makers' build for this machine: the portable kernels, with 64-bit pointers.

It checks little and aborts on much, so it runs in a process of its own, which is `worker.py`.
"""

import importlib.metadata
import importlib.util
import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgekit.manifest import Manifest
from edgekit.runtimes.child import ChildError, run_python

MISSING = "TFLite Micro is not installed: pip install --pre tflite-micro. It has wheels only for Linux on x86-64"
TRY_STRICT = "--strict leaves out what only LiteRT has"

_WORKER = Path(__file__).with_name("worker.py")
_NOT_A_CAUSE = re.compile(r"RuntimeError: TFLM|Failed to get registration")
"""Micro logs the cause first, and then each caller that it made fail."""


class MicroError(ChildError):
    action = "TFLite Micro cannot run it"


@dataclass(frozen=True)
class MicroRun:
    arena_bytes: int
    """The file was loaded and run in an arena of this size."""
    activation_bytes: int
    """The part of it that holds tensors and the kernels' scratch space. The rest describes them."""
    outputs: list[list[np.ndarray]]
    """For each sample that there was time for, and so for the first at least."""


def has_micro() -> bool:
    return importlib.util.find_spec("tflite_micro") is not None


def micro_version() -> str:
    return f"TFLite Micro {importlib.metadata.version('tflite-micro')}"


def check_sizes(manifest: Manifest) -> None:
    if manifest.open_sizes:
        raise MicroError("it has open sizes, and Micro plans for one size: give --input-shape without a range")


def output_steps(path: Path) -> list[float]:
    """Return the scale of the integers that each output is made of, or 0 where it was computed in float."""
    from ai_edge_litert import schema_py_generated as schema

    from edgekit.exporters.readers.tflite_reader import TfliteReader

    outputs = schema.Model.GetRootAs(path.read_bytes()).Subgraphs(0).OutputsAsNumpy()
    graph = TfliteReader(path).subgraphs[0]
    integers = {each.output: each.inputs[0] for each in graph.operators if each.name == "DEQUANTIZE"}
    found = (graph.tensors[integers.get(output, output)].quantization for output in outputs)
    return [float(each.scale[0]) if each and each.scale is not None and len(each.scale) else 0 for each in found]


def run_in_micro(path: Path, samples: Sequence[Sequence[np.ndarray]] = ()) -> MicroRun:
    """Load the file, and run it on each sample's inputs, which have the file's own types and layout."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, inputs in enumerate(samples):
            np.savez(folder / f"inputs{number}.npz", *inputs)
        run_python([str(_WORKER), str(path), name, str(len(samples))], MicroError, _NOT_A_CAUSE)
        found = json.loads((folder / "result.json").read_text())
        outputs = [_arrays(folder / f"outputs{number}.npz") for number in range(found["samples"])]
    return MicroRun(found["arena_bytes"], found["activation_bytes"], outputs)


def _arrays(path: Path) -> list[np.ndarray]:
    with np.load(path) as archive:
        return [*archive.values()]
