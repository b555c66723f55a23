"""What the trials of the methods share: their data, their results, and the store that lets a run resume."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import edgekit
from edgekit.data import open_data

TRAINING_IMAGES = 50_000
"""The other 10,000 of Fashion-MNIST's training set stand in for its test set while a trial is being designed."""

Figures = dict[str, float]
"""`kB`, the size of a written file, and that file's metrics by name."""
Labelled = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Workspace:
    folder: Path
    fashion: Path
    photos: Path
    spares_test_set: bool = False

    def training_set(self, count: int = TRAINING_IMAGES) -> Labelled:
        pixels, labels = _read_fashion(self.fashion, "train")
        return pixels[:count], labels[:count]

    def test_set(self) -> Labelled:
        if not self.spares_test_set:
            return _read_fashion(self.fashion, "test")
        pixels, labels = _read_fashion(self.fashion, "train")
        return pixels[TRAINING_IMAGES:], labels[TRAINING_IMAGES:]


@cache
def _read_fashion(folder: Path, split: Any) -> Labelled:
    batch = open_data(folder, split=split).take(slice(None), raw=True)
    return batch.inputs[0], batch.labels


@dataclass(frozen=True)
class Trial:
    """One way to make a file. `make(workspace, folder, seed)` writes into the folder, and returns the figures."""

    name: str
    make: Callable[[Workspace, Path, int], Figures]
    shared: bool = False
    """Whether one run serves every seed, as that of a teacher does."""

    def folder(self, workspace: Workspace, seed: int) -> Path:
        """Return the trial's folder. The trial is run unless it has finished there."""
        seed = 0 if self.shared else seed
        folder = workspace.folder / f"{self.name}-{seed}"
        if not (folder / "figures.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            figures = self.make(workspace, folder, seed)
            (folder / "figures.json").write_text(json.dumps(figures))
            print(folder.name, figures, flush=True)
        return folder

    def figures(self, workspace: Workspace, seed: int) -> Figures:
        return json.loads((self.folder(workspace, seed) / "figures.json").read_text())


@dataclass(frozen=True)
class Comparison:
    """A row of the table."""

    method: str
    trial: Trial
    alternative: str
    plain_trial: Trial
    metric: str = "Top-1 %"


def classifier_figures(model: Any, workspace: Workspace, folder: Path, seed: int, **options: Any) -> Figures:
    """Export a Fashion-MNIST classifier to ONNX, and measure that file."""
    pixels, _ = workspace.training_set(5000)
    recipe = edgekit.Recipe(seed=seed)
    edgekit.export(model, calib=pixels, out=folder / "file", to="onnx", recipe=recipe, **options)
    return file_figures(folder / "file/model.onnx", workspace.test_set())


def file_figures(path: Path, test_data: Any) -> Figures:
    (file,) = edgekit.validate(path, test_data).files
    return {"kB": file.size_bytes / 1e3, "Top-1 %": file.accuracy.top1}
