"""Time edgekit's loop and a plain PyTorch loop in turns, on the same model, layout, optimizer and batches."""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from experiment import print_table
from torch.nn import functional

from edgekit import models
from edgekit.data import open_data
from edgekit.training import Samples, Schedule, Supervised, fit

BATCH = 64


def plain(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor, steps: int) -> None:
    model.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(model.parameters())
    for rows in torch.randperm(len(x)).split(BATCH)[:steps]:
        functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()


def seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--models", nargs="+", default=["sandglass_tiny", "ghost_tiny"])
    arguments.add_argument("--steps", type=int, default=20)
    arguments.add_argument("--rounds", type=int, default=5)
    options = arguments.parse_args()
    random, rows = np.random.default_rng(0), []
    for name in options.models:
        shape = (options.steps * BATCH, *models.resolve(models.create(name)).preprocessing.shape)
        samples = Samples(open_data((random.integers(0, 256, shape, np.uint8), random.integers(0, 10, shape[0]))))
        (x,), y = samples.take(np.arange(len(samples)), torch.device("cpu"))
        schedule = Schedule(steps=options.steps, batch_size=BATCH)
        times = [
            (
                seconds(plain, models.create(name), x, y, options.steps),
                seconds(fit, Supervised(models.create(name)), samples, schedule),
            )
            for _ in range(options.rounds + 1)
        ][1:]  # the first round pays for imports
        milliseconds = (1000 * statistics.median(column) / options.steps for column in zip(*times, strict=True))
        ratio = statistics.median(ours / theirs for theirs, ours in times)
        rows.append((name, *(f"{value:.1f}" for value in milliseconds), f"{ratio:.3f}"))
    print_table(["Model", "Plain, ms a step", "edgekit, ms a step", "Ratio"], rows)
