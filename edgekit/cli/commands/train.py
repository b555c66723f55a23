from pathlib import Path
from typing import Annotated

import typer

import edgekit
from edgekit.cli import training_options as shared
from edgekit.cli.common import Json


def train(
    model: shared.Trainable,
    data: Annotated[Path, typer.Option(help="A folder with a subfolder of images per class, a CSV, .npz or IDX.")],
    out: shared.Out,
    val: shared.Val = None,
    method: Annotated[
        str, typer.Option(help="float, adder, binary, binary-stochastic, or qat, which writes int8 files.")
    ] = "float",
    all_layers: Annotated[
        bool, typer.Option("--all-layers", help="Make the first and last layers adder or binary too.")
    ] = False,
    to: Annotated[str | None, typer.Option(help="For qat: the formats, as for export.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="For qat: allow no float arithmetic.")] = False,
    recipe: Annotated[Path | None, typer.Option(help="For qat: an export recipe.")] = None,
    labels: shared.Labels = None,
    estimate: Annotated[
        str | None, typer.Option(help="Also estimate accuracy by retraining: holdout, kfold or bootstrap.")
    ] = None,
    rounds: Annotated[int, typer.Option(help="The estimate's folds or repeats.")] = 5,
    weights: shared.Weights = None,
    scratch: shared.Scratch = False,
    width: shared.Width = None,
    channels: shared.Channels = None,
    size: shared.Size = None,
    epochs: shared.Epochs = None,
    steps: shared.Steps = None,
    batch_size: shared.BatchSize = None,
    optimizer: shared.Optimizer = None,
    lr: shared.Lr = None,
    weight_decay: shared.WeightDecay = None,
    augment: shared.Augment = None,
    holdout: shared.Holdout = 0.1,
    seed: shared.Seed = 0,
    as_json: Json = False,
) -> None:
    """Train or fine-tune a classifier. After a kill, the same command goes on where it stopped."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    shared.finish_once(edgekit.train(**options), as_json)
