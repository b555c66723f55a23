"""Make the files behind docs/benchmarks/compression.md, and measure their sizes and accuracies.

    python scripts/compression/make_files.py WORK_FOLDER --photos PHOTOS [--fashion IDX_FOLDER] [--only NAME...]

PHOTOS holds `calib` and `val`. What is already in WORK_FOLDER is reused. On one core it takes about an hour.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch
from data_folders import FASHION_MNIST
from doc_tables import FORMAT_LABELS, DocTable, add_write_option
from torch import nn

import edgekit
from edgekit.compress import prune_weights
from edgekit.data import open_data, spool

FASHION = DocTable("pruned and tuned", ["File", "MB", "Smaller by", "Top-1 %"])
SPARSE_TENSORS = DocTable("sparse tensors", ["Format", "Bits per weight", "Outputs against the dense file"])
ARM_KERNELS = DocTable("sparse float on arm", ["Weights", "MB", "Millions of instructions"])


def export_once(model: Any, folder: Path, **options: Any) -> edgekit.Report:
    """Export into `folder` unless it holds a finished export, and return the report."""
    if not (folder / "report.json").exists():
        edgekit.export(model, out=folder, **options)
    return edgekit.Report.model_validate_json((folder / "report.json").read_text("utf-8"))


def megabytes(file: Any) -> str:
    return f"{file.size_bytes / 1e6:.2f}"


def fashion(options: argparse.Namespace) -> None:
    work = options.work / "fashion"
    dense, sparse, tuned = work / "dense", work / "sparse", work / "tuned"
    data = options.fashion
    schedule = {"batch_size": 128, "augment": "flip"}
    if not (dense / "model.safetensors").exists():
        edgekit.train(
            "mobilenet_v1", data, dense, scratch=True, channels=1, size=32, epochs=5, holdout=0.05, **schedule
        )
    if not (sparse / "model.safetensors").exists():
        edgekit.prune(dense, sparse, data=data, sparsity=0.9, scope="global", steps=300, lr=0.002, **schedule)
    if not (tuned / "model.safetensors").exists():
        edgekit.train(sparse, data, tuned, steps=400, lr=0.002, holdout=0, seed=1, **schedule)
    export_once(tuned, work / "int8", calib=data)
    export_once(dense, work / "float", precision="float32")

    paths = [work / "float/model.onnx", work / "int8/model.onnx", work / "int8/model.tflite"]
    float_file, *int8_files = edgekit.validate(paths, data).files
    rows = [["Float ONNX", megabytes(float_file), "", f"{float_file.accuracy.top1:.2f}"]]
    for file in int8_files:
        smaller_by = f"{float_file.size_bytes / file.size_bytes:.1f}×"
        label = f"Sparse int8 {FORMAT_LABELS[file.format]}"
        rows.append([label, megabytes(file), smaller_by, f"{file.accuracy.top1:.2f}"])
    FASHION.publish(rows, options.write)


def channels(options: argparse.Namespace) -> None:
    """Make channel-pruned files for time_files.py. They are only timed, so a few samples calibrate them."""
    for name in ("mobilenet_v1", "mobilenet_v2", "mobilenext"):
        source = edgekit.models.resolve(name)
        with spool(open_data(options.photos / "calib", source.preprocessing), 20) as photos:
            half = edgekit.prune(source.module, options.work / name / "half", macs=0.5).module
            for label, module in (("whole", source.module), ("half", half)):
                edgekit.models.settle(module, [photos.take(slice(None)).inputs])
                # Strict, so that both files are int8 throughout, whatever their accuracy.
                export_once(module, options.work / name / label, calib=photos, strict=True)


def sparse_tensors(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    layers = [nn.Conv2d(512, 512, 1) for _ in range(8)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=0.06)
    weight_count = sum(layer.weight.numel() for layer in layers)
    model = prune_weights(nn.Sequential(*layers), 0.8).module
    x = np.random.default_rng(0).standard_normal((20, 512, 7, 7), np.float32)
    # A recipe makes every layer int8. `strict` would too, but its TFLite files are always dense.
    common = {"calib": x, "recipe": edgekit.Recipe(layers=[{"pattern": "*", "precision": "int8"}])}
    work = options.work / "tensors"
    export_once(model, work / "dense", storage="dense", **common)
    report = export_once(model, work / "sparse", **common)

    rows = []
    for file in report.files:
        dense, sparse = work / "dense" / file.name, work / "sparse" / file.name
        saved_bits = 8 * (dense.stat().st_size - sparse.stat().st_size)
        bits_per_weight = 8 - saved_bits / weight_count
        is_identical = np.array_equal(edgekit.load(dense)(x), edgekit.load(sparse)(x))
        rows.append([FORMAT_LABELS[file.format], f"{bits_per_weight:.2f}", "identical" if is_identical else "differ"])
    SPARSE_TENSORS.publish(rows, options.write)


def arm_kernels(options: argparse.Namespace) -> None:
    dense = edgekit.models.resolve("mobilenet_v2").module
    sparse = prune_weights(dense, 0.8).module
    rows = []
    for label, module, folder in (("Dense", dense, "arm/dense"), ("80% zeros", sparse, "arm/sparse")):
        export_once(module, options.work / folder, to="tflite", precision="float32")
        (file,) = edgekit.profile(options.work / folder, "qemu:cortex-a53").files
        rows.append([label, megabytes(file), f"{file.profile.instructions / 1e6:.0f}"])
    ARM_KERNELS.publish(rows, options.write)


EXPERIMENTS = {each.__name__: each for each in (fashion, channels, sparse_tensors, arm_kernels)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--fashion", type=Path, default=FASHION_MNIST)
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=EXPERIMENTS)
    add_write_option(parser)
    options = parser.parse_args()
    for name in options.only:
        EXPERIMENTS[name](options)


if __name__ == "__main__":
    main()
