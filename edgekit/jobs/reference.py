"""What `validate` compares files with: the PyTorch model, or another exported file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from edgekit.data import Preprocessing
from edgekit.errors import InputError
from edgekit.jobs.compare import Reference, file_inputs
from edgekit.manifest import Manifest
from edgekit.report.schema import FileReport
from edgekit.runtimes.load import load
from edgekit.runtimes.profiler import PathLike


@dataclass
class OpenReference:
    run: Reference
    report: FileReport
    preprocessing: Preprocessing | None
    labels: list[str] | None
    notes: list[str] = field(default_factory=list)


def describe_file(name: str, path: PathLike, manifest: Manifest) -> FileReport:
    return FileReport(
        name=name,
        format=manifest.format,
        precision=manifest.precision,
        size_bytes=os.path.getsize(path),
        min_runtime=manifest.min_runtime,
    )


def open_reference(model: Any, weights: PathLike | None, like: Manifest) -> OpenReference:
    """`like` is the manifest of a file that was made from this model."""
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() in (".onnx", ".tflite", ".so"):
        if weights is not None:
            raise InputError(f"{model} holds its own weights: leave out --weights")
        return _open_file(model)
    return _open_module(model, weights, like)


def _open_file(path: PathLike) -> OpenReference:
    loaded = load(path)
    manifest = loaded.manifest
    preprocessing = Preprocessing.model_validate(manifest.preprocessing) if manifest.preprocessing else None
    return OpenReference(
        lambda inputs: loaded.run(file_inputs(manifest, inputs, None)),
        describe_file(f"{loaded.name} (reference)", path, manifest),
        preprocessing,
        manifest.labels,
    )


def _open_module(model: Any, weights: PathLike | None, like: Manifest) -> OpenReference:
    import torch
    from torch.utils._pytree import tree_leaves

    from edgekit.models import resolve

    source = resolve(model, None if weights is None else Path(weights))

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            with torch.no_grad():
                outputs = source.module(*map(torch.tensor, inputs))
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
            raise InputError(f"the reference {source.name} cannot run on this data: {error}") from error
        return [leaf.numpy() for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]

    size_bytes = sum(parameter.nbytes for parameter in source.module.parameters())
    report = FileReport(name="PyTorch", format="pytorch", precision="float32", size_bytes=size_bytes)
    return OpenReference(run, report, source.preprocessing, source.labels, source.notes)
