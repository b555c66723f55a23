"""Compare strict int8 MobileNetV3-Small with and without training on the unlabelled photos that calibrate it."""

import sys
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from data_folders import PHOTOS
from doc_tables import DocTable
from experiment import create_parser

import edgekit

QUANTIZATION_AWARE = DocTable(
    "quantization-aware training", ["Ranges", "Weights", "Drop, points", "Agreement %", "Mean KL"], text_columns=2
)
RECIPES = {"Calibrated": edgekit.Recipe(learning_time=0), "Learned": edgekit.Recipe()}


def main() -> None:
    parser = create_parser(__doc__, "quantization_aware")
    parser.add_argument("--model", default="mobilenet_v3_small", help="the model to quantize")
    parser.add_argument("--to", default="tflite", help="one format")
    options = parser.parse_args()

    rows = []
    for ranges, recipe in RECIPES.items():
        for weights, job in (("Untrained", edgekit.export), ("Trained", partial(edgekit.train, method="qat"))):
            out = options.out / ranges / weights
            report = job(
                options.model, PHOTOS / "calib", out, to=options.to, strict=True, recipe=recipe, val=PHOTOS / "val"
            )
            accuracy = report.files[0].accuracy
            rows.append([ranges, weights, f"{accuracy.drop:.1f}", f"{accuracy.agreement:.1f}", f"{accuracy.kl:.3f}"])
    QUANTIZATION_AWARE.publish(rows, options.write)


if __name__ == "__main__":
    main()
