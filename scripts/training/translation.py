"""Image-to-image GANs: a generator with a quarter of the teacher's channels, trained alone and distilled.

A generator makes only what its input lacks: its instance norms would lose the image's brightness.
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
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_sample_images

from edgekit import models
from edgekit.data import Preprocessing, open_data
from edgekit.models.card import update_card
from edgekit.training import GanDistillation, GanWeights, PairedGan, Samples, Schedule, fit

FORMS = ("alone", "alone, target weight doubled", "distilled")
GAIN = 2  # what an input lacks is faint, and would use little of the generator's range
LUMA = np.array([0.299, 0.587, 0.114], np.float32)[:, None, None]
TASKS = {
    "sharpen": lambda photos: gaussian_filter(photos, (0, 0, 1.5, 1.5)),
    "colourize": lambda photos: (photos * LUMA).sum(1, keepdims=True),
}


def preprocessing(size: int, channels: int = 3) -> Preprocessing:
    return Preprocessing(size=(size, size), resize=size, mean=(0.5,) * channels, std=(0.5,) * channels)


def pairs(photos: Path | np.ndarray, options: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    originals = open_data(photos, preprocessing(options.size)).take(slice(None)).inputs[0]
    return TASKS[options.task](originals), originals


def train(options: argparse.Namespace, form: str, seed: int) -> None:
    torch.manual_seed(seed)
    inputs, originals = pairs(options.train, options)
    channels = inputs.shape[1]
    generator = models.create("generator", width=options.width / (1 if form == "teacher" else 4), in_channels=channels)
    update_card(generator, preprocessing=preprocessing(options.size, channels))
    discriminator, judge = (models.PatchDiscriminator(channels + 3, options.width) for _ in range(2))
    judge_path = options.out / "teacher-discriminator.safetensors"
    if form == "distilled":
        load_model(judge, judge_path)
        objective = GanDistillation(generator, discriminator, models.load_checkpoint(options.out / "teacher-0"), judge)
    else:
        objective = PairedGan(generator, discriminator, GanWeights(target=200) if "doubled" in form else None)
    schedule = Schedule(
        steps=options.steps, batch_size=16, lr=options.lr, momentum=0.5, augment=("crop", "flip"), seed=seed
    )
    fit(objective, Samples(open_data((inputs, (GAIN * (originals - inputs)).clip(-1, 1)), inputs=2)), schedule)
    models.save_checkpoint(generator, options.out / f"{form}-{seed}")
    if form == "teacher":
        save_model(discriminator, judge_path)


@torch.no_grad()
def restore(checkpoint: Path, inputs: np.ndarray) -> np.ndarray:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = models.load_checkpoint(checkpoint).to(device)
    made = torch.cat([generator(part.to(device)).cpu() for part in torch.from_numpy(inputs).split(50)]).numpy()
    return (inputs + made / GAIN).clip(-1, 1)


def measures(made: np.ndarray, originals: np.ndarray) -> tuple[float, float]:
    """The mean error in pixel values, and the PSNR."""
    psnr = 10 * np.log10(4 / np.square(made - originals).mean((1, 2, 3)))
    return 127.5 * float(np.abs(made - originals).mean()), float(psnr.mean())


def draw(options: argparse.Namespace, inputs: np.ndarray, originals: np.ndarray, name: str) -> None:
    """One photo to a row: the input, the student alone, the student distilled, the teacher, the original."""
    made = [restore(options.out / f"{form}-0", inputs) for form in ("alone", "distilled", "teacher")]
    rows = preprocessing(options.size).to_pixels(
        np.concatenate([np.broadcast_to(inputs, originals.shape), *made, originals], 3)
    )
    Image.fromarray(np.concatenate(rows, 1).transpose(1, 2, 0)).save(options.out / name)


if __name__ == "__main__":
    arguments = parser(__doc__, "translation")
    add_repeats(arguments)
    arguments.add_argument("--task", choices=TASKS, default="sharpen", help="what is done to the inputs")
    arguments.add_argument("--train", type=Path, default=PHOTOS / "calib", help="photos to train on")
    arguments.add_argument("--test", type=Path, default=PHOTOS / "val", help="photos to report on")
    arguments.add_argument("--size", type=int, default=48, help="the images' side")
    arguments.add_argument("--width", type=float, default=0.25, help="the teacher's and the discriminators'")
    arguments.add_argument("--steps", type=int, default=500, help="for every model")
    arguments.add_argument("--lr", type=float, default=2e-3, help="for every model")
    options = arguments.parse_args()
    seeds = range(options.seeds)
    run_all(partial(train, options), [("teacher", 0)], 1)
    run_all(partial(train, options), [(form, seed) for form in FORMS for seed in seeds], options.jobs)
    inputs, originals = pairs(options.test, options)
    found = {"the input": [measures(inputs, originals)]}
    for form, runs in {"teacher": [0], **dict.fromkeys(FORMS, seeds)}.items():
        found[form] = [measures(restore(options.out / f"{form}-{seed}", inputs), originals) for seed in runs]
    rows = [(form, *map(spread, zip(*runs, strict=True))) for form, runs in found.items()]
    print_table(["Generator", "Mean error", "PSNR, dB"], rows)
    every = max(1, len(inputs) // 8)
    draw(options, inputs[::every], originals[::every], "held-out.png")
    draw(options, *pairs(np.stack(load_sample_images().images), options), "samples.png")
