"""Compare int8 files' KL to float under each emulated ARM CPU with the same runtime's on this machine.

    python scripts/arm_accuracy.py CALIB_PHOTOS VAL_PHOTOS WORK_FOLDER --legacy-python ENV/bin/python

ENV has tflite-runtime and NumPy 1, as the Cortex-A7 has. Exports in WORK_FOLDER are reused.
Exits with 1 if any KL differs by more than 25%. It takes about twenty minutes of one core.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import edgekit
from edgekit.data import Preprocessing, open_data
from edgekit.runtimes.load import read_manifest

MODELS = ("mobilenet_v2", "mobilenet_v3_large", "mobilenet_v3_small")
PHOTOS = 100


def spread_of_photos(folder: Path, like: Path) -> np.ndarray:
    preprocessing = Preprocessing.model_validate(read_manifest(like).preprocessing)
    data = open_data(folder, preprocessing)
    chosen = set(np.linspace(0, data.count - 1, PHOTOS).astype(int))
    return np.concatenate([batch.inputs[0] for index, batch in enumerate(data.batches(1)) if index in chosen])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("calib", "val", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--legacy-python", required=True)
    parser.add_argument("--models", nargs="+", default=MODELS)
    options = parser.parse_args()
    arm64 = ["qemu:cortex-a53", "qemu:cortex-a76"]
    cases = [
        ("ONNX Runtime", "model.onnx", "local", arm64),
        ("LiteRT", "model.tflite", "local", arm64),
        ("tflite-runtime", "model.tflite", f"local?python={options.legacy_python}", ["qemu:cortex-a7"]),
    ]
    print("| Model | Runtime | CPU | KL here | KL there | Difference |\n|---|---|---|--:|--:|--:|")
    met = True
    for model in options.models:
        folder = options.work / model
        if not folder.exists():
            edgekit.export(model, calib=options.calib, out=folder)
        photos = spread_of_photos(options.val, folder / "model.onnx")
        for runtime, name, here, targets in cases:
            reports = (edgekit.validate(folder / name, photos, model, target=target) for target in (here, *targets))
            divergences = (report.files[0].accuracy.kl for report in reports)
            own = next(divergences)
            for target, kl in zip(targets, divergences, strict=True):
                print(
                    f"| {model} | {runtime} | {target[5:]} | {own:.5f} | {kl:.5f} | {kl / own - 1:+.1%} |", flush=True
                )
                met &= abs(kl / own - 1) <= 0.25
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
