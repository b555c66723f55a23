"""Time the files that make_files.py wrote, each in turns with the file that it replaces. It takes about a minute.

python scripts/compression/time_files.py WORK_FOLDER
"""

import argparse
from pathlib import Path

import edgekit

PAIRS = {
    "MobileNetV2, `mixed-4` against plain int8": ("v2/dense", "v2/mixed-4"),
    "MobileNetV1, half the MACs": ("mobilenet_v1/whole", "mobilenet_v1/half"),
    "MobileNetV2, half the MACs": ("mobilenet_v2/whole", "mobilenet_v2/half"),
    "MobileNeXt, half the MACs": ("mobilenext/whole", "mobilenext/half"),
    "2.1 M int8 weights, 80% zeros": ("tensors/dense", "tensors/sparse"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    work = parser.parse_args().work
    print("| Change | Format | Latency, ms | Speed-up | Load, ms | Memory, MB |\n|---|---|--:|--:|--:|--:|")
    for title, folders in PAIRS.items():
        for format in ("onnx", "tflite"):
            paths = [work / folder / f"model.{format}" for folder in folders]
            if all(path.exists() for path in paths):
                old, new = (file.profile for file in edgekit.profile(paths, scaling=False).files)
                print(
                    f"| {title} | {format} | {old.median_ms:.2f} → {new.median_ms:.2f} "
                    f"| {old.median_ms / new.median_ms:.2f}× | {old.load_ms:.0f} → {new.load_ms:.0f} "
                    f"| {old.peak_memory_bytes / 1e6:.0f} → {new.peak_memory_bytes / 1e6:.0f} |"
                )


if __name__ == "__main__":
    main()
