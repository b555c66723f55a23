"""GAN distillation: generators paint Fashion-MNIST's clothes from their outlines, as in pix2pix's edges-to-shoes.

The student has half of the teacher's channels. Many pictures fit one outline, and a blurred one has the least
pixel error. So the chief metric is the Fréchet distance between real and painted pictures, in a classifier's features.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_model, save_model
from scipy import linalg, ndimage
from students import TEACHER as CLASSIFIER
from trials import Comparison, Figures, Trial, Workspace

import edgekit
from edgekit import models
from edgekit.data import open_data
from edgekit.training import GanDistillation, GanWeights, PairedGan, Samples, Schedule, fit

TEACHER_WIDTH, STUDENT_WIDTH = 1 / 4, 1 / 8
TEACHER_STEPS, STUDENT_STEPS = 2500, 700
EDGE_THRESHOLD = 2.5
"""Of Sobel's gradient, for pixels in −1..1. It leaves the silhouette and the strongest seams."""
TEST_IMAGES = 5000
TERMS = {"pixel": "pixel", "perceptual": "perceptual", "teacher_as_real": "teacher-as-real", "triplet": "triplet"}
DISTANCE, PIXEL_ERROR = "Fréchet distance", "Pixel error"


def outlines_and_pictures(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return both in −1..1."""
    pictures = pixels.astype(np.float32) / 127.5 - 1
    gradients = [ndimage.correlate1d(pictures, [-1, 0, 1], axis) for axis in (2, 3)]
    smoothed = [ndimage.correlate1d(each, [1, 2, 1], axis) for each, axis in zip(gradients, (3, 2), strict=True)]
    return np.where(np.hypot(*smoothed) > EDGE_THRESHOLD, 1, -1).astype(np.float32), pictures


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the distance between Gaussians that are fitted to two sets of features (Heusel et al., 2017)."""
    first_covariance, second_covariance = np.cov(first.T), np.cov(second.T)
    cross_trace = np.sqrt(linalg.eigvals(first_covariance @ second_covariance)).real.sum()
    mean_distance = np.square(first.mean(0) - second.mean(0)).sum()
    return float(mean_distance + np.trace(first_covariance) + np.trace(second_covariance) - 2 * cross_trace)


def picture_metrics(workspace: Workspace, painted: np.ndarray, pictures: np.ndarray) -> Figures:
    classifier = models.resolve(CLASSIFIER.folder(workspace, 0))

    @torch.no_grad()
    def features(images: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(classifier.preprocessing.normalize(np.round(127.5 * (images + 1)).astype(np.uint8)))
        for layer in [*classifier.module.children()][:-2]:
            x = layer(x)
        return x.flatten(1).numpy()

    pixel_error = 127.5 * float(np.abs(painted - pictures).mean())
    return {DISTANCE: frechet_distance(features(painted), features(pictures)), PIXEL_ERROR: pixel_error}


def outlines_alone(workspace: Workspace, _folder: Path, _seed: int) -> Figures:
    return picture_metrics(workspace, *outlines_and_pictures(workspace.test_set()[0][:TEST_IMAGES]))


def train_generator(
    workspace: Workspace, folder: Path, seed: int, width: float, steps: int, weights: GanWeights, distils: bool = False
) -> Figures:
    teacher_folder = TEACHER.folder(workspace, 0) if distils else None
    torch.manual_seed(seed)
    generator = models.create("generator", width=width, in_channels=1, num_classes=1)
    discriminator = models.PatchDiscriminator(2, TEACHER_WIDTH)
    objective = PairedGan(generator, discriminator, weights)
    if teacher_folder:
        teacher_discriminator = models.PatchDiscriminator(2, TEACHER_WIDTH)
        load_model(teacher_discriminator, teacher_folder / "discriminator.safetensors")
        teacher = models.load_checkpoint(teacher_folder)
        objective = GanDistillation(generator, discriminator, teacher, teacher_discriminator, weights)
    pairs = Samples(open_data(outlines_and_pictures(workspace.training_set()[0]), inputs=2))
    fit(objective, pairs, Schedule(steps=steps, batch_size=16, lr=2e-3, momentum=0.5, seed=seed), quiet=True)
    models.save_checkpoint(generator, folder)
    save_model(discriminator, folder / "discriminator.safetensors")

    outlines, pictures = outlines_and_pictures(workspace.test_set()[0][:TEST_IMAGES])
    edgekit.export(generator, calib=outlines[:8], out=folder / "file", to="onnx", precision="float32")
    path = folder / "file/model.onnx"
    return {"kB": path.stat().st_size / 1e3} | picture_metrics(workspace, edgekit.load(path)(outlines), pictures)


def student(name: str, distils: bool, **weights: float) -> Trial:
    settings = {"width": STUDENT_WIDTH, "steps": STUDENT_STEPS, "weights": GanWeights(**weights), "distils": distils}
    return Trial(f"gan-{name}", partial(train_generator, **settings))


TEACHER = Trial(
    "gan-teacher", partial(train_generator, width=TEACHER_WIDTH, steps=TEACHER_STEPS, weights=GanWeights()), shared=True
)
OUTLINES = Trial("gan-outlines", outlines_alone, shared=True)
DISTILLED, ALONE = student("distilled", distils=True), student("alone", distils=False)

COMPARISONS = [
    Comparison("The GAN teacher", TEACHER, "The outlines themselves", OUTLINES, DISTANCE),
    Comparison("GAN distillation", DISTILLED, "The student alone", ALONE, DISTANCE),
    Comparison("The same", DISTILLED, "The student alone", ALONE, PIXEL_ERROR),
    *(
        Comparison(f"Its {label} term", DISTILLED, "Without it", student(f"no-{term}", True, **{term: 0}), DISTANCE)
        for term, label in TERMS.items()
    ),
    Comparison("Its pixel term", DISTILLED, "Without it", student("no-pixel", True, pixel=0), PIXEL_ERROR),
]
