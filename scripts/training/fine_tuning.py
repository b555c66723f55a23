"""Compare default `train` with the linear probe, on five small tasks and two pretrained models.

The probe is scikit-learn's logistic regression on the last layer's inputs, with its own defaults and balanced classes.
It shares no code with the probe that `train` starts from.
"""

import argparse
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch
from data_folders import PHOTOS
from doc_tables import DocTable
from experiment import add_fashion_option, add_repeat_options, create_parser, mean_and_deviation, run_all
from sklearn.linear_model import LogisticRegression
from small_tasks import TASKS

from edgekit import models
from edgekit.data import Preprocessing, open_data

FINE_TUNING = DocTable(
    "fine-tuning", ["Task", "Model", "Linear probe %", "`train` %", "Gain", "Least gain", "Seconds"], text_columns=2
)
MODELS = {"mobilenet_v3_small": "V3-Small", "mobilenet_v2": "V2"}


@torch.no_grad()
def outputs_and_labels(module: torch.nn.Module, folder: Path, preprocessing: Preprocessing) -> tuple[np.ndarray, ...]:
    data = open_data(folder, preprocessing)
    return np.concatenate([module(torch.from_numpy(batch.inputs[0])) for batch in data.batches(4)]), data.labels


def measure(options: argparse.Namespace, task: str, model: str, seed: int) -> tuple[float, float, float]:
    """Return the test accuracy of the probe and of the checkpoint, and the command's seconds."""
    folder = options.out / f"{task}-{model}-{seed}"
    TASKS[task].write(folder, options.photos, options.data, seed)
    command = ["train", model, "--data", folder / "train", "--size", TASKS[task].size, "--seed", seed, "-o", folder]
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "edgekit", *map(str, command)], check=True, capture_output=True)
    seconds = time.monotonic() - started

    trained = models.resolve(folder / "model.safetensors")
    logits, labels = outputs_and_labels(trained.module, folder / "test", trained.preprocessing)
    backbone = models.resolve(model).module
    backbone.classifier = torch.nn.Identity()
    probe = LogisticRegression(max_iter=1000, class_weight="balanced")
    probe.fit(*outputs_and_labels(backbone, folder / "train", trained.preprocessing))
    probe_top1 = 100 * probe.score(*outputs_and_labels(backbone, folder / "test", trained.preprocessing))
    figures = probe_top1, 100 * float(np.mean(logits.argmax(1) == labels)), seconds
    print(task, model, seed, *(f"{each:.1f}" for each in figures), flush=True)
    return figures


def main() -> None:
    parser = create_parser(__doc__, "fine_tuning")
    add_fashion_option(parser)
    add_repeat_options(parser)
    parser.add_argument("--photos", type=Path, default=PHOTOS, help="a folder with val/")
    options = parser.parse_args()
    seeds = range(options.seeds)
    cases = [(task, model, seed) for task in TASKS for model in MODELS for seed in seeds]
    figures = run_all(partial(measure, options), cases, options.jobs)

    rows = []
    for task in TASKS:
        for model, label in MODELS.items():
            probed, trained, seconds = np.transpose([figures[task, model, seed] for seed in seeds])
            gains = trained - probed
            accuracies = map(mean_and_deviation, (probed.tolist(), trained.tolist()))
            rows.append(
                [
                    TASKS[task].label,
                    label,
                    *accuracies,
                    f"{gains.mean():+.2f}",
                    f"{min(gains):+.2f}",
                    f"{max(seconds):.0f}",
                ]
            )
    gains = [trained - probed for probed, trained, _ in figures.values()]
    rows.append(["**All**", "", "", "", f"**{statistics.fmean(gains):+.2f}**", f"{min(gains):+.2f}", ""])
    FINE_TUNING.publish(rows, options.write)


if __name__ == "__main__":
    main()
