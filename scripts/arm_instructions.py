"""Count the instructions of one run of each zoo model under emulated ARM CPUs, float beside int8.

    python scripts/arm_instructions.py CALIB_PHOTOS WORK_FOLDER

Exports in WORK_FOLDER are reused. It takes about twenty minutes of one core, half of them for Xception, whose float
files need EDGEKIT_TIMEOUT=3000 on a slow machine.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path

import edgekit
from edgekit.runtimes.profiler import profile_files
from edgekit.runtimes.targets import open_target

MODELS = (
    *("mobilenet_v2", "mobilenet_v3_large", "mobilenet_v3_small", "shufflenet_v2", "ghostnet"),
    *("shufflenet_v1", "mobilenext", "mobilenet_v1", "xception"),
)
CPUS = ("cortex-a53", "cortex-a76")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("calib", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--cpus", nargs="+", default=CPUS)
    options = parser.parse_args()
    print("| Model | CPU | ONNX Runtime float | int8 | ratio | LiteRT float | int8 | ratio |\n|---|---|" + "--:|" * 6)
    with ExitStack() as stack:
        targets = {cpu: stack.enter_context(open_target(f"qemu:{cpu}")) for cpu in options.cpus}
        for model in options.models:
            folders = {precision: options.work / f"{model}-{precision}" for precision in ("float32", "int8")}
            for precision, folder in folders.items():
                if not (folder / "report.json").exists():
                    edgekit.export(model, calib=options.calib, out=folder, precision=precision, fast=True)
            for cpu, target in targets.items():
                cells = [model, cpu]
                for name in ("model.onnx", "model.tflite"):
                    profiles = profile_files([folder / name for folder in folders.values()], target)
                    as_float, as_int8 = (profile.instructions / 1e6 for profile in profiles)
                    cells += [f"{as_float:,.1f}", f"{as_int8:,.1f}", f"{as_float / as_int8:.2f}×"]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
