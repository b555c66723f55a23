"""The options that `export` and `optimize` share."""

from pathlib import Path
from typing import Annotated

import typer

IMAGES = "Preprocessing of images"

Out = Annotated[Path, typer.Option("--out", "-o", help="The folder for the files and the report.")]
Val = Annotated[Path | None, typer.Option(metavar="DATA", help="Samples to report on. They steer nothing.")]
Recipe = Annotated[Path | None, typer.Option(help="A TOML recipe. Options given here override it.")]
Fast = Annotated[bool, typer.Option("--fast", help="Calibrate quickly, on few samples.")]
Labels = Annotated[Path | None, typer.Option(help="Class names in the model's order, one a line.")]
InputShapes = Annotated[
    list[str] | None,
    typer.Option(help="One sample's shape, such as 3x224x224 or input_ids=128:int64. Once for each input."),
]
Preprocessing = Annotated[
    Path | None, typer.Option(help="A preprocessing.json, as an export writes.", rich_help_panel=IMAGES)
]
