from pathlib import Path
from typing import Annotated

import typer

import edgekit
from edgekit.cli import training_options as shared
from edgekit.cli.common import Json, OneFormat, Target, finish


def search(
    data: Annotated[Path, typer.Option(help="Labelled images: a folder with a subfolder per class, a CSV, .npz, IDX.")],
    max_latency: Annotated[str, typer.Option(help="Of the int8 file on the target, such as 0.5ms.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder for the checkpoint and its file.")] = Path(
        "build"
    ),
    to: OneFormat = "onnx",
    target: Target = "local",
    time: Annotated[str, typer.Option(help="For the whole job, training included.")] = "1h",
    val: shared.Val = None,
    size: Annotated[int | None, typer.Option(help="The images' side in pixels: 224 for photos by default.")] = None,
    labels: shared.Labels = None,
    epochs: shared.Epochs = None,
    batch_size: shared.BatchSize = None,
    lr: shared.Lr = None,
    weight_decay: shared.WeightDecay = None,
    augment: shared.Augment = None,
    holdout: shared.Holdout = 0.1,
    seed: shared.Seed = 0,
    as_json: Json = False,
) -> None:
    """Find, train and export a classifier that meets a latency budget. After a kill, the same command goes on."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    finish(edgekit.search(**options), as_json)
