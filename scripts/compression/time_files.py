"""Time each file that make_files.py compressed against its uncompressed baseline. It takes about a minute.

python scripts/compression/time_files.py WORK_FOLDER
"""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from doc_tables import FORMAT_LABELS, DocTable, add_write_option

import edgekit

SPEED = DocTable(
    "compression speed", ["Change", "Format", "Latency, ms", "Speed-up", "Load, ms", "Memory, MB"], text_columns=2
)
BEFORE_AND_AFTER = {
    "MobileNetV1, half the MACs": ("mobilenet_v1/whole", "mobilenet_v1/half"),
    "MobileNetV2, half the MACs": ("mobilenet_v2/whole", "mobilenet_v2/half"),
    "MobileNeXt, half the MACs": ("mobilenext/whole", "mobilenext/half"),
    "The eight layers with 80% zeros": ("tensors/dense", "tensors/sparse"),
}


def comparison_cells(paths: list[Path]) -> list[str]:
    before, after = (file.profile for file in edgekit.profile(paths, scaling=False).files)
    return [
        f"{before.median_ms:.2f} → {after.median_ms:.2f}",
        f"{before.median_ms / after.median_ms:.2f}×",
        f"{before.load_ms:.0f} → {after.load_ms:.0f}",
        f"{before.peak_memory_bytes / 1e6:.0f} → {after.peak_memory_bytes / 1e6:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    add_write_option(parser)
    options = parser.parse_args()
    rows = []
    for change, folders in BEFORE_AND_AFTER.items():
        for format in ("onnx", "tflite"):
            paths = [options.work / folder / f"model.{format}" for folder in folders]
            if all(path.exists() for path in paths):
                rows.append([change, FORMAT_LABELS[format], *comparison_cells(paths)])
    SPEED.publish(rows, options.write)


if __name__ == "__main__":
    main()
