"""Strict int8 MobileNetV3-Small, after calibration alone and after training on the same unlabelled photos."""

from experiment import PHOTOS, parser, print_table

import edgekit

if __name__ == "__main__":
    arguments = parser(__doc__, "quantization_aware")
    arguments.add_argument("--to", default="onnx,tflite", help="the formats")
    arguments.add_argument("--epochs", type=float, default=3, help="for each format")
    options = arguments.parse_args()
    common = {"to": options.to, "strict": True, "val": PHOTOS / "val"}
    model, photos = "mobilenet_v3_small", PHOTOS / "calib"
    reports = {
        "calibrated": edgekit.export(model, photos, options.out / "calibrated", **common),
        "trained": edgekit.train(model, photos, options.out / "trained", method="qat", epochs=options.epochs, **common),
    }
    rows = [
        (file.name, how, *(f"{value:.1f}" for value in (found.top1, found.drop, found.agreement)), f"{found.kl:.3f}")
        for how, report in reports.items()
        for file in report.files
        if (found := file.accuracy)
    ]
    print_table(["File", "Weights", "Top-1 %", "Drop", "Agreement %", "KL"], sorted(rows))
