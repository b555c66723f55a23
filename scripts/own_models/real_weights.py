"""Export published models with their real weights, and compare the int8 files with the float model.

    python scripts/own_models/real_weights.py export [--photos N] [--fast] [MODEL...]
    python scripts/own_models/real_weights.py export-float [MODEL...]
    python scripts/own_models/real_weights.py time [MODEL...]

The first two leave int8 and float files in --out, and `time` times those in turns.
"""

import argparse
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import edgekit
from edgekit.data import Preprocessing, open_data
from edgekit.exporters import FILE_NAMES
from edgekit.runtimes.profiler import profile_files
from edgekit.runtimes.targets import open_target

PHOTOS = Path(os.environ.get("EDGEKIT_DATA", Path(__file__).resolve().parents[3] / "shared" / "data")) / "photos"
VIT, DISTILBERT = "google/vit-base-patch16-224", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOKENS = 32

# Model-written. A review joins two remarks, which may disagree. No remark both calibrates and reports.
CALIBRATING_REMARKS = (
    "the acting is superb",
    "the plot makes no sense at all",
    "i checked my watch twice",
    "it has real warmth and wit",
    "the score is loud and forgettable",
    "the children in the audience loved it",
    "it runs for nearly three hours",
    "nothing here feels new",
    "the last scene is quietly devastating",
    "the jokes never land",
    "it is hard to dislike",
)
REPORTING_REMARKS = (
    "the photography is breathtaking",
    "the dialogue sounds like a first draft",
    "i would gladly see it again",
    "the villain is a bore",
    "it was shot in two weeks",
    "the leads have no chemistry",
    "the story keeps surprising you",
    "it is not as bad as you have heard",
    "the ending feels rushed and cheap",
    "every small role is played with care",
    "it tries very hard to be clever",
    "half the audience walked out",
    "the sequel improves on the original",
    "the pace is slow",
    "few debuts are this assured",
)


def reviews(remarks: Sequence[str]) -> dict[str, np.ndarray]:
    from transformers import AutoTokenizer

    links = itertools.cycle((", and", ", but", ", although", "."))
    texts = [f"{first}{next(links)} {second}." for first, second in itertools.permutations(remarks, 2)]
    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    return dict(tokenizer(texts, padding="max_length", max_length=TOKENS, truncation=True, return_tensors="np"))


def on_photos(model: Any, preprocessing: Preprocessing | None, count: int) -> dict[str, Any]:
    assert preprocessing is not None
    val: Any = open_data(PHOTOS / "val", preprocessing)
    evenly = np.linspace(0, len(val), min(count, len(val)), endpoint=False).astype(int)
    return {"model": model, "preprocessing": preprocessing, "calib": PHOTOS / "calib", "val": val[evenly]}


def resnet50(photos: int) -> dict[str, Any]:
    source = edgekit.models.resolve("timm:resnet50.a1_in1k")
    if source.random_weights:
        raise SystemExit("; ".join(source.notes))
    return on_photos(source.module, source.preprocessing, photos)


def vit_base(photos: int) -> dict[str, Any]:
    from transformers import AutoModelForImageClassification

    preprocessing = Preprocessing(resize=None, interpolation="bilinear", mean=(0.5,) * 3, std=(0.5,) * 3)
    return on_photos(AutoModelForImageClassification.from_pretrained(VIT), preprocessing, photos)


def distilbert(_: int) -> dict[str, Any]:
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    return {"model": model, "calib": reviews(CALIBRATING_REMARKS), "val": reviews(REPORTING_REMARKS)}


def distilbert_half_heads(photos: int) -> dict[str, Any]:
    job = distilbert(photos)
    few = {name: values[::7] for name, values in job["calib"].items() if name != "token_type_ids"}
    return job | {"model": edgekit.compress.prune_heads(job["model"], 0.5, few).module}


MODELS = {each.__name__: each for each in (resnet50, vit_base, distilbert, distilbert_half_heads)}


def export(name: str, options: argparse.Namespace) -> None:
    job = MODELS[name](options.photos) | {"to": options.to, "fast": options.fast}
    report = edgekit.export(**job, out=options.out / name / "int8")
    for file in report.files:
        assert file.accuracy is not None
        row = (name, file.format, f"{file.size_bytes / 1e6:.1f} MB", f"{file.accuracy.agreement:.1f}% agree")
        print(*row, f"KL {file.accuracy.kl:.4f}", f"{file.accuracy.samples} samples", sep=" | ", flush=True)
    print(*report.failures, sep="\n")


def export_float(name: str, options: argparse.Namespace) -> None:
    job = MODELS[name](2) | {"to": options.to, "val": None}
    edgekit.export(**job, out=options.out / name / "float32", recipe=edgekit.Recipe(precision="float32", samples=2))


def time(names: Sequence[str], options: argparse.Namespace) -> None:
    for format in options.to.split(","):
        paths = [options.out / name / kind / FILE_NAMES[format] for name in names for kind in ("float32", "int8")]
        with open_target("local") as device:
            medians = [each.median_ms or 0 for each in profile_files(paths, device, seconds=options.seconds)]
        for name, wide, narrow in zip(names, medians[::2], medians[1::2], strict=True):
            print(name, format, f"float {wide:.1f} ms", f"int8 {narrow:.1f} ms", f"{wide / narrow:.2f}×", sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["export", "export-float", "time"])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("build/real_weights"))
    parser.add_argument("--to", default="onnx,tflite,native")
    parser.add_argument("--photos", type=int, default=1000, help="how many photos to report on")
    parser.add_argument("--fast", action="store_true", help="calibrate on few samples")
    parser.add_argument("--seconds", type=float, default=1.5, help="to time each file for")
    options = parser.parse_intermixed_args()
    names = options.models or [*MODELS]
    if options.step == "time":
        time(names, options)
    else:
        for name in names:
            (export if options.step == "export" else export_float)(name, options)


if __name__ == "__main__":
    main()
