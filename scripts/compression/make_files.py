"""Write the files behind docs/compression.md, and print their sizes and accuracies.

    python scripts/compression/make_files.py WORK_FOLDER --photos PHOTOS [--fashion IDX_FOLDER] [--only NAME...]

PHOTOS holds `calib` and `val`. What is already in WORK_FOLDER is reused. On one core it takes about an hour.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import edgekit
from edgekit.compress import prune_heads, prune_weights
from edgekit.data import Preprocessing, open_data, spool


def export(model: Any, folder: Path, **options: Any) -> None:
    if not (folder / "report.json").exists():
        edgekit.export(model, out=folder, **options)
    report = edgekit.Report.model_validate_json((folder / "report.json").read_text("utf-8"))
    for file in report.files:
        figures = file.accuracy.model_dump(include={"top1", "agreement", "kl", "drop", "drop_interval"})
        print(folder / file.name, f"{file.size_bytes:,} bytes", figures, flush=True)


def few_bits(work: Path, options: argparse.Namespace) -> None:
    photos = {"calib": options.photos / "calib", "val": options.photos / "val"}
    for form in ("dense", "mixed-4"):
        export("mobilenet_v2", work / "v2" / form, to="onnx", storage=form, **photos)


def fashion(work: Path, options: argparse.Namespace) -> None:
    work, data = work / "fashion", options.fashion
    schedule = {"batch_size": 128, "augment": "flip"}
    if not (work / "dense" / "model.safetensors").exists():
        edgekit.train(
            "mobilenet_v1", data, work / "dense", scratch=True, channels=1, size=32, epochs=5, holdout=0.05, **schedule
        )
    if not (work / "sparse" / "model.safetensors").exists():
        edgekit.prune(
            work / "dense", work / "sparse", data=data, sparsity=0.9, scope="global", steps=300, lr=0.002, **schedule
        )
    if not (work / "tuned" / "model.safetensors").exists():
        edgekit.train(work / "sparse", data, work / "tuned", steps=400, lr=0.002, holdout=0, seed=1, **schedule)
    export(work / "tuned", work / "int8", calib=data)
    export(work / "dense", work / "float", precision="float32")
    files = [work / "float" / "model.onnx", work / "int8" / "model.onnx", work / "int8" / "model.tflite"]
    print("top-1 on the test half:", {file.name: file.accuracy.top1 for file in edgekit.validate(files, data).files})


def channels(work: Path, options: argparse.Namespace) -> None:
    """For timing only: the models are not trained again, so a few samples calibrate."""
    for name in ("mobilenet_v1", "mobilenet_v2", "mobilenext"):
        model = edgekit.models.resolve(name)
        with spool(open_data(options.photos / "calib", model.preprocessing), 20) as photos:
            half = edgekit.prune(model.module, work / name / "half", macs=0.5).module
            for label, module in (("whole", model.module), ("half", half)):
                edgekit.models.settle(module, [photos.take(slice(None)).inputs])
                # Strict, so that both files are int8 throughout, whatever their accuracy.
                export(module, work / name / label, calib=photos, strict=True)


def sparse_tensors(work: Path, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    layers = [nn.Conv2d(512, 512, 1) for _ in range(8)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=0.06)
    model = prune_weights(nn.Sequential(*layers), 0.8).module
    x = np.random.default_rng(0).standard_normal((20, 512, 7, 7), np.float32)
    for label, form in (("dense", "dense"), ("sparse", None)):
        export(model, work / "tensors" / label, calib=x, storage=form, strict=True)
    for name in ("model.onnx", "model.tflite"):
        dense, sparse = (work / "tensors" / label / name for label in ("dense", "sparse"))
        bits = 8 - 8 * (dense.stat().st_size - sparse.stat().st_size) / (8 * 512**2)
        print(
            name,
            f"{bits:.2f} bits a weight; same outputs:",
            np.array_equal(edgekit.load(dense)(x), edgekit.load(sparse)(x)),
        )


def arm_kernels(work: Path, options: argparse.Namespace) -> None:
    model = edgekit.models.resolve("mobilenet_v2").module
    for label, module in (("dense", model), ("sparse", prune_weights(model, 0.8).module)):
        export(module, work / "arm" / label, to="tflite", precision="float32")
    report = edgekit.profile(
        [work / "arm" / label / "model.tflite" for label in ("dense", "sparse")], "qemu:cortex-a53"
    )
    print({file.name: file.profile.instructions for file in report.files})


def heads(work: Path, options: argparse.Namespace) -> None:
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    half = (0.5, 0.5, 0.5)
    preprocessing = Preprocessing(resize=None, interpolation="bilinear", mean=half, std=half)
    calib, val = (open_data(options.photos / name, preprocessing) for name in ("calib", "val"))
    with spool(calib, 8) as scoring, spool(val, options.vit_photos) as judging:
        batches = list(judging.batches(10))
        labels = np.concatenate([batch.labels for batch in batches])

        def answers(module: nn.Module) -> np.ndarray:
            with torch.no_grad():
                return np.concatenate([module(torch.from_numpy(batch.inputs[0])).logits.argmax(1) for batch in batches])

        before = answers(model)
        print(f"144 heads: top-1 {np.mean(before == labels):.0%}", flush=True)
        for order, seed in (("scored", None), ("random", 0)):
            pruned, left = model, 144
            for target in (115, 86):
                pruned, left = prune_heads(pruned, 1 - target / left, scoring, random_seed=seed).module, target
                now = answers(pruned)
                top1, agreement = np.mean(now == labels), np.mean(now == before)
                print(f"{left} heads, {order}: top-1 {top1:.0%}, agreement {agreement:.0%}", flush=True)


EXPERIMENTS = {each.__name__: each for each in (few_bits, fashion, channels, sparse_tensors, arm_kernels, heads)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--vit-photos", type=int, default=30)
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=EXPERIMENTS)
    options = parser.parse_args()
    for name in options.only:
        EXPERIMENTS[name](options.work, options)


if __name__ == "__main__":
    main()
