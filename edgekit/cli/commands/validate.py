from pathlib import Path
from typing import Annotated

import typer

import edgekit
from edgekit.cli.common import Files, Json, Target, finish


def validate(
    files: Files,
    data: Annotated[Path, typer.Option(metavar="DATA", help="A folder of images, a CSV, .npy, .npz or IDX.")],
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The float model, or a float file, to compare with.")
    ] = None,
    max_drop: Annotated[float | None, typer.Option(help="Top-1 points that a file may lose; 5 by default.")] = None,
    target: Target = "local",
    weights: Annotated[Path | None, typer.Option(help="The reference's weights.")] = None,
    labels: Annotated[Path | None, typer.Option(help="Class names in the model's order, one a line.")] = None,
    preprocessing: Annotated[Path | None, typer.Option(help="A preprocessing.json, if the files lack one.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A folder for report.json and report.html.")] = None,
    as_json: Json = False,
) -> None:
    """Measure files on data, against its labels and the float model."""
    report = edgekit.validate(
        files, data, reference, max_drop, target, weights=weights, labels=labels, preprocessing=preprocessing, out=out
    )
    finish(report, as_json)
