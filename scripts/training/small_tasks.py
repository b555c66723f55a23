"""Small classification tasks, made from ImageNet's photos and from Fashion-MNIST, as folders of images."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from edgekit.data import open_data

# Ranges of ImageNet's class indices, which follow WordNet's hierarchy. `val` has one photo of each class.
GROUPS = {
    "dog": [(151, 269)],
    "bird": [(7, 25), (80, 101), (127, 147)],
    "reptile or amphibian": [(25, 69)],
    "insect or spider": [(69, 80), (300, 327)],
    "food": [(924, 970), (987, 999)],
    "other mammal": [(269, 300), (330, 389)],
    "artifact": [(398, 924)],
}
GARMENTS = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
MAX_TEST_PHOTOS, FASHION_TEST_IMAGES = 90, 200
"""Of each class."""


@dataclass(frozen=True)
class SmallTask:
    label: str
    samples: dict[str, int]
    """How many training samples each class has. A class's other photos are its test photos."""
    size: int

    def write(self, folder: Path, photos: Path, fashion: Path, seed: int) -> None:
        """Write `train` and `test` into `folder`. The seed draws the training samples."""
        shutil.rmtree(folder, ignore_errors=True)
        random = np.random.default_rng(seed)
        if set(self.samples) <= set(GROUPS):
            self._write_photos(folder, photos, random)
        else:
            self._write_garments(folder, fashion, random)

    def _write_photos(self, folder: Path, photos: Path, random: np.random.Generator) -> None:
        paths = sorted(photos.glob("val/*/*"))
        for name, count in self.samples.items():
            drawn = random.permutation(group_indices(name))
            for split, indices in (("train", drawn[:count]), ("test", drawn[count : count + MAX_TEST_PHOTOS])):
                copy_photos([paths[index] for index in indices], folder / split / name)

    def _write_garments(self, folder: Path, fashion: Path, random: np.random.Generator) -> None:
        for split in ("train", "test"):
            images = open_data(fashion, split=split).take(slice(None), raw=True)
            for name, count in self.samples.items():
                rows = np.flatnonzero(images.labels == GARMENTS.index(name))
                (folder / split / name).mkdir(parents=True)
                for row in random.permutation(rows)[:count] if split == "train" else rows[:FASHION_TEST_IMAGES]:
                    Image.fromarray(images.inputs[0][row, 0]).save(folder / split / name / f"{row}.png")


def group_indices(name: str) -> np.ndarray:
    return np.concatenate([np.arange(*bounds) for bounds in GROUPS[name]])


def copy_photos(paths: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True)
    for path in paths:
        shutil.copyfile(path, folder / path.name)


TASKS = {
    "photos": SmallTask(
        "Photos, 5 × 27", dict.fromkeys(("dog", "bird", "other mammal", "food", "artifact"), 27), size=224
    ),
    "animals": SmallTask(
        "Animals, 5 × 10",
        dict.fromkeys(("dog", "bird", "reptile or amphibian", "insect or spider", "other mammal"), 10),
        size=224,
    ),
    "fashion-20": SmallTask("Clothes, 10 × 20", dict.fromkeys(GARMENTS, 20), size=96),
    "fashion-200": SmallTask("Clothes, 10 × 200", dict.fromkeys(GARMENTS, 200), size=64),
    "imbalanced": SmallTask(
        "Tops, 200 to 10", {"t-shirt": 200, "pullover": 100, "dress": 10, "coat": 40, "shirt": 20}, size=96
    ),
}
