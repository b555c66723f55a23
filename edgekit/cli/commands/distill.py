from pathlib import Path
from typing import Annotated

import typer

import edgekit
from edgekit.cli import training_options as shared
from edgekit.cli.common import Json


def distill(
    model: shared.Trainable,
    teacher: Annotated[list[str], typer.Option(help="A trained MODEL. Repeat it to learn from the mean of several.")],
    data: Annotated[Path, typer.Option(help="Images or arrays, with or without labels.")],
    out: shared.Out,
    val: shared.Val = None,
    assistant: Annotated[
        list[str] | None, typer.Option(help="A MODEL between teacher and student. Repeat it, largest first.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="How far both models' logits are softened.")] = 4.0,
    soft_weight: Annotated[float, typer.Option(help="The teacher's share of the loss; labels get the rest.")] = 0.9,
    hint: Annotated[
        list[str] | None, typer.Option(help="STUDENT_LAYER=TEACHER_LAYER, whose outputs should match. Repeatable.")
    ] = None,
    hint_weight: Annotated[float, typer.Option(help="The weight of each hint in the loss.")] = 1.0,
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
    """Train a small MODEL to answer as larger ones do."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    shared.finish_once(edgekit.distill(**options), as_json)
