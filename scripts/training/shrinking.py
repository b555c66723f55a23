"""Fine-tune MobileNetV2 on 135 photos, and have `optimize --train` make it 4× smaller or 2× faster than its int8 file.

Every photo that is neither for training nor for testing is given unlabelled. The test photos reach no command: this
script runs the written files on them itself, and times the files in interleaved rounds.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch
from data_folders import FASHION_MNIST, PHOTOS
from doc_tables import DocTable
from experiment import add_repeat_options, create_parser, run_all
from small_tasks import TASKS, copy_photos

import edgekit
from edgekit.data import Preprocessing, open_data

SHRINKING = DocTable(
    "small folder",
    ["Budget", "Seed", "Chosen", "Minutes", "Smaller by", "Faster by", "Float %", "Points lost", "Verdict"],
    text_columns=3,
)
GOALS = {"size": "A quarter of the size", "latency": "Half the latency"}
FIRST_SEED = 6
"""`optimize` was developed on the models of the earlier ones."""


def prepare(options: argparse.Namespace, seed: int) -> None:
    """Write the task's folders, its fine-tuned model, and that model's default int8 file."""
    folder = options.out / f"seed-{seed}"
    if (folder / "int8/model.onnx").exists():
        return
    TASKS["photos"].write(folder, options.photos, FASHION_MNIST, seed)
    taken = {path.name for path in folder.glob("t*/*/*")}
    every_photo = [*options.photos.glob("val/*/*"), *options.photos.glob("calib/*")]
    copy_photos([path for path in every_photo if path.name not in taken], folder / "unlabelled")
    edgekit.train("mobilenet_v2", folder / "train", folder / "model", seed=seed)
    edgekit.export(folder / "model", folder / "train", folder / "int8", to="onnx")


def optimize(options: argparse.Namespace, goal: str, seed: int) -> None:
    folder = options.out / f"seed-{seed}"
    if (folder / f"{goal}.json").exists():
        return
    int8 = folder / "int8/model.onnx"
    if goal == "size":
        budget = ["--max-size", int8.stat().st_size // 4]
    else:
        # A slow moment of the machine would loosen the budget.
        half_ms = edgekit.profile(int8, seconds=20, scaling=False).files[0].profile.quietest_ms / 2
        budget = ["--max-latency", f"{half_ms:.3f}ms", "--min-input-size", 128]
    data = ["--calib", folder / "train", "--train", folder / "train", "--unlabelled", folder / "unlabelled"]
    command = [
        "optimize",
        folder / "model",
        *data,
        *budget,
        "--max-drop",
        3,
        "--time",
        options.time,
        "-o",
        folder / goal,
    ]
    started = time.monotonic()
    status = subprocess.run([sys.executable, "-m", "edgekit", *map(str, command)]).returncode
    if status not in (0, 1):  # a failed check still writes the nearest file
        raise SystemExit(status)
    (folder / f"{goal}.json").write_text(json.dumps({"minutes": (time.monotonic() - started) / 60}))


def top1(predict, folder: Path, preprocessing) -> float:
    batches = open_data(folder, preprocessing).batches(4)
    return 100 * np.concatenate([predict(each.inputs[0]).argmax(1) == each.labels for each in batches]).mean()


def row_of(options: argparse.Namespace, goal: str, seed: int) -> list[object]:
    folder = options.out / f"seed-{seed}"
    source = edgekit.models.resolve(folder / "model")
    with torch.no_grad():
        float_top1 = top1(lambda x: source.module(torch.from_numpy(x)).numpy(), folder / "test", source.preprocessing)
    paths = [folder / "int8/model.onnx", folder / goal / "model.onnx"]
    file = edgekit.load(paths[1])
    lost = float_top1 - top1(file, folder / "test", Preprocessing.of(folder / goal / "preprocessing.json"))
    int8_ms, own_ms = (each.profile.median_ms for each in edgekit.profile(paths).files)
    report = edgekit.Report.model_validate_json((folder / goal / "report.json").read_bytes())
    minutes = json.loads((folder / f"{goal}.json").read_text())["minutes"]
    gains = [f"{paths[0].stat().st_size / paths[1].stat().st_size:.2f}×", f"{int8_ms / own_ms:.2f}×"]
    chosen = report.trade_off.candidates[report.trade_off.chosen].setting
    verdict = "passes" if report.ok else "fails"
    return [GOALS[goal], seed, chosen, f"{minutes:.1f}", *gains, f"{float_top1:.1f}", f"{lost:.1f}", verdict]


def main() -> None:
    parser = create_parser(__doc__, "shrinking")
    add_repeat_options(parser)
    parser.add_argument("--photos", type=Path, default=PHOTOS, help="a folder with calib/ and val/")
    parser.add_argument("--time", default="14m", help="for each run of optimize")
    parser.add_argument("--goals", nargs="+", choices=GOALS, default=[*GOALS])
    options = parser.parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    run_all(partial(prepare, options), [(seed,) for seed in seeds], options.jobs)
    cases = [(goal, seed) for goal in options.goals for seed in seeds]
    run_all(partial(optimize, options), cases, options.jobs)
    SHRINKING.publish([row_of(options, *case) for case in cases], options.write)


if __name__ == "__main__":
    main()
