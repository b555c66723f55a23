"""Codebooks, on a double-width LeNet for Fashion-MNIST, beside evenly spaced levels of as many bits."""

from functools import partial
from pathlib import Path

from students import TEACHER
from trials import Comparison, Figures, Trial, Workspace, classifier_figures


def store(workspace: Workspace, folder: Path, seed: int, storage: str) -> Figures:
    checkpoint = TEACHER.folder(workspace, seed) / "model.safetensors"
    return classifier_figures(checkpoint, workspace, folder, seed, precision="float32", storage=storage)


def stored(storage: str) -> Trial:
    return Trial(f"stored-{storage}", partial(store, storage=storage))


COMPARISONS = [
    Comparison("k-means codebook, 2 bits", stored("codebook-2"), "Evenly spaced levels", stored("int2")),
    Comparison("Gaussian-mixture codebook, 2 bits", stored("gmm-2"), "The k-means one", stored("codebook-2")),
    Comparison("Product quantization, 2 bits", stored("pq"), "The k-means codebook", stored("codebook-2")),
]
