"""What the training experiments share."""

import argparse
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import edgekit
from edgekit.data import open_data

PHOTOS = Path(os.environ.get("EDGEKIT_DATA", Path(__file__).resolve().parents[3] / "shared" / "data")) / "photos"


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    options.add_argument("--out", type=Path, default=Path("build") / name, help="where models are written")
    return options


def add_fashion(options: argparse.ArgumentParser) -> None:
    default = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
    options.add_argument("--data", type=Path, default=default, help="Fashion-MNIST's IDX files")


def add_repeats(options: argparse.ArgumentParser) -> None:
    options.add_argument("--seeds", type=int, default=3, help="runs of each kind")
    options.add_argument("--jobs", type=int, default=1, help="runs at a time")


def run_all(function: Callable[..., Any], cases: Sequence[tuple], jobs: int) -> dict[tuple, Any]:
    """`function(*case)` for each case."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        return dict(zip(cases, pool.map(function, *zip(*cases, strict=True)), strict=True))


def spread(values: Sequence[float]) -> str:
    return f"{statistics.fmean(values):.2f}" + (f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else "")


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def file_top1(file: Path, fashion: Path, checkpoint: Path) -> float:
    """An exported file's top-1 on the test half, in its own runtime."""
    run, test = edgekit.load(file), open_data(fashion, edgekit.models.resolve(checkpoint).preprocessing, split="test")
    return 100 * float(np.concatenate([run(*b.inputs).argmax(1) == b.labels for b in test.batches(100)]).mean())
