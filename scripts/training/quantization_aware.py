"""Compare strict int8 MobileNetV3-Small after calibration alone, and after training on the same unlabelled photos."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from data_folders import PHOTOS
from doc_tables import FORMAT_LABELS, DocTable
from experiment import create_parser

import edgekit

QUANTIZATION_AWARE = DocTable(
    "quantization-aware training", ["Format", "Weights", "Drop, points", "Agreement %", "Mean KL"], text_columns=2
)


def main() -> None:
    parser = create_parser(__doc__, "quantization_aware")
    parser.add_argument("--model", default="mobilenet_v3_small", help="the model to quantize")
    parser.add_argument("--to", default="onnx,tflite", help="the formats")
    parser.add_argument("--epochs", type=float, default=3, help="for each format")
    options = parser.parse_args()
    photos = PHOTOS / "calib"
    common = {"to": options.to, "strict": True, "recipe": edgekit.Recipe(learning_time=0), "val": PHOTOS / "val"}
    calibrated = edgekit.export(options.model, photos, options.out / "calibrated", **common)
    trained = edgekit.train(
        options.model, photos, options.out / "trained", method="qat", epochs=options.epochs, **common
    )

    rows = []
    for calibrated_file, trained_file in zip(calibrated.files, trained.files, strict=True):
        for weights, file in (("Calibrated", calibrated_file), ("Trained", trained_file)):
            accuracy = file.accuracy
            figures = [f"{accuracy.drop:.1f}", f"{accuracy.agreement:.1f}", f"{accuracy.kl:.3f}"]
            rows.append([FORMAT_LABELS[file.format], weights, *figures])
    QUANTIZATION_AWARE.publish(rows, options.write)


if __name__ == "__main__":
    main()
