"""Check that native code gives the same bits under emulated ARM CPUs as here, and count its instructions.

    python scripts/arm_native.py CALIB_PHOTOS WORK_FOLDER

The int8 ONNX and TFLite files beside it are those of `arm_instructions.py`, and are reused from WORK_FOLDER.
Exits with 1 unless the outputs are identical, in fewer instructions than both runtimes take.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import edgekit
from edgekit.data import Preprocessing, open_data
from edgekit.runtimes.profiler import profile_files
from edgekit.runtimes.targets import open_target

MODELS = ("mobilenet_v2", "mobilenet_v3_large", "mobilenet_v3_small", "ghostnet", "shufflenet_v2")
PHOTOS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("calib", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    options = parser.parse_args()
    exports = {
        "int8": {},
        "native-here": {"to": "native"},
        "native-arm": {"to": "native", "cpu": "neon-dot,neon", "target": "qemu:cortex-a76"},
    }
    print("| Model | CPU | Outputs | Native | ONNX Runtime | LiteRT |\n|---|---|---|--:|--:|--:|")
    met = True
    for model in options.models:
        peers, here, arm = folders = [options.work / f"{model}-{name}" for name in exports]
        for folder, settings in zip(folders, exports.values(), strict=True):
            if not (folder / "report.json").exists():
                edgekit.export(model, calib=options.calib, out=folder, fast=True, **settings)
        run_here = edgekit.load(here / "model.so")
        data = open_data(options.calib, Preprocessing.model_validate(run_here.manifest.preprocessing))
        (photos,) = next(iter(data.batches(PHOTOS))).inputs
        for cpu in ("cortex-a53", "cortex-a76"):
            with open_target(f"qemu:{cpu}") as target, target.open(arm / "model.so") as run_there:
                difference = np.abs(run_there(photos) - run_here(photos)).max()
                profiles = profile_files([arm / "model.so", peers / "model.onnx", peers / "model.tflite"], target)
            counts = [profile.instructions / 1e6 for profile in profiles]
            verdict = "identical" if difference == 0 else f"differ by {difference:.2g}"
            print(f"| {model} | {cpu} | {verdict} | {' | '.join(f'{count:.1f}' for count in counts)} |", flush=True)
            met &= difference == 0 and counts[0] < min(counts[1:])
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
