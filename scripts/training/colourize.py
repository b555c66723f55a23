"""Grey to colour: a generator with a quarter of the teacher's channels, trained alone and distilled.

The distillation terms also outweigh the adversarial one, so a control run doubles the target's weight instead.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from experiment import PHOTOS, add_repeats, parser, print_table, run_all, spread
from PIL import Image
from safetensors.torch import load_model, save_model
from sklearn.datasets import load_sample_images

from edgekit import models
from edgekit.data import Preprocessing, open_data
from edgekit.models.card import update_card
from edgekit.training import GanDistillation, GanWeights, PairedGan, Samples, Schedule, fit

FORMS = ("alone", "alone, target weight doubled", "distilled")
LUMA = np.array([0.299, 0.587, 0.114], np.float32)[:, None, None]


def preprocessing(size: int, channels: int = 3) -> Preprocessing:
    return Preprocessing(size=(size, size), resize=size, mean=(0.5,) * channels, std=(0.5,) * channels)


def pairs(photos: Path | np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    colour = open_data(photos, preprocessing(size)).take(slice(None)).inputs[0]
    return (colour * LUMA).sum(1, keepdims=True), colour


def train(options: argparse.Namespace, form: str, seed: int) -> None:
    torch.manual_seed(seed)
    generator = models.create("generator", width=options.width / (1 if form == "teacher" else 4), in_channels=1)
    update_card(generator, preprocessing=preprocessing(options.size, 1))
    discriminator, judge = (models.PatchDiscriminator(4, options.width) for _ in range(2))
    judge_path = options.out / "teacher-discriminator.safetensors"
    if form == "distilled":
        load_model(judge, judge_path)
        objective = GanDistillation(generator, discriminator, models.load_checkpoint(options.out / "teacher-0"), judge)
    else:
        objective = PairedGan(generator, discriminator, GanWeights(target=200) if "doubled" in form else None)
    schedule = Schedule(
        steps=options.steps, batch_size=16, lr=options.lr, momentum=0.5, augment=("crop", "flip"), seed=seed
    )
    fit(objective, Samples(open_data(pairs(options.train, options.size), inputs=2)), schedule)
    models.save_checkpoint(generator, options.out / f"{form}-{seed}")
    if form == "teacher":
        save_model(discriminator, judge_path)


@torch.no_grad()
def colourize(checkpoint: Path, grey: np.ndarray) -> np.ndarray:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = models.load_checkpoint(checkpoint).to(device)
    return torch.cat([generator(part.to(device)).cpu() for part in torch.from_numpy(grey).split(50)]).numpy()


def measures(made: np.ndarray, colour: np.ndarray) -> tuple[float, float, float]:
    """The mean error and the mean distance from grey, in pixel values, and the PSNR."""
    psnr = 10 * np.log10(4 / np.square(made - colour).mean((1, 2, 3)))
    saturation = np.abs(made - (made * LUMA).sum(1, keepdims=True)).mean()
    return 127.5 * float(np.abs(made - colour).mean()), float(psnr.mean()), 127.5 * float(saturation)


def draw(options: argparse.Namespace, grey: np.ndarray, colour: np.ndarray, name: str) -> None:
    """One photo to a row: the input, the student alone, the student distilled, the teacher, the original."""
    made = [colourize(options.out / f"{form}-0", grey) for form in ("alone", "distilled", "teacher")]
    rows = preprocessing(options.size).to_pixels(np.concatenate([grey.repeat(3, 1), *made, colour], 3))
    Image.fromarray(np.concatenate(rows, 1).transpose(1, 2, 0)).save(options.out / name)


if __name__ == "__main__":
    arguments = parser(__doc__, "colourize")
    add_repeats(arguments)
    arguments.add_argument("--train", type=Path, default=PHOTOS / "calib", help="photos to train on")
    arguments.add_argument("--test", type=Path, default=PHOTOS / "val", help="photos to report on")
    arguments.add_argument("--size", type=int, default=96, help="the images' side")
    arguments.add_argument("--width", type=float, default=0.5, help="the teacher's and the discriminators'")
    arguments.add_argument("--steps", type=int, default=1500, help="for every model")
    arguments.add_argument("--lr", type=float, default=1e-3, help="for every model")
    options = arguments.parse_args()
    seeds = range(options.seeds)
    run_all(partial(train, options), [("teacher", 0)], 1)
    run_all(partial(train, options), [(form, seed) for form in FORMS for seed in seeds], options.jobs)
    grey, colour = pairs(options.test, options.size)
    found = {"the grey input": [measures(grey.repeat(3, 1), colour)]}
    for form, runs in {"teacher": [0], **dict.fromkeys(FORMS, seeds)}.items():
        found[form] = [measures(colourize(options.out / f"{form}-{seed}", grey), colour) for seed in runs]
    rows = [(form, *map(spread, zip(*runs, strict=True))) for form, runs in found.items()]
    print_table(["Generator", "Mean error", "PSNR, dB", "Saturation"], rows)
    every = max(1, len(grey) // 8)
    draw(options, grey[::every], colour[::every], "held-out.png")
    draw(options, *pairs(np.stack(load_sample_images().images), options.size), "samples.png")
