from pathlib import Path
from typing import Annotated, Any

import typer

import edgekit
from edgekit.cli import training_options as shared
from edgekit.cli.common import InputShape, Json, parse_shape


def _weights(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Zeroing weights")


def _structure(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Changing the structure")


def prune(
    model: shared.Trainable,
    out: shared.Out,
    data: Annotated[
        Path | None, typer.Option("--data", "--calib", help="To score, refit and fine-tune on. It needs no labels.")
    ] = None,
    val: shared.Val = None,
    max_drop: Annotated[float | None, typer.Option(help="Top-1 points that may be lost; 5 by default.")] = None,
    score: Annotated[str | None, typer.Option(help="magnitude, or second-order, the default with --data.")] = None,
    exclude: Annotated[list[str] | None, typer.Option(help="A module or wildcard to leave alone. Repeatable.")] = None,
    samples: Annotated[int, typer.Option(help="At most this many samples score and refit.")] = 256,
    sparsity: Annotated[float | None, _weights("The share of weights to zero, such as 0.8.")] = None,
    pattern: Annotated[str, _weights("unstructured, 1x4, or N:M such as 2:4.")] = "unstructured",
    scope: Annotated[str, _weights("layer, or global to rank all layers together.")] = "layer",
    channels: Annotated[float | None, _structure("The share of channels and neurons to remove.")] = None,
    macs: Annotated[float | None, _structure("Remove channels until this share of the MACs is gone.")] = None,
    align: Annotated[int, _structure("New widths are multiples of this.")] = 8,
    heads: Annotated[float | None, _structure("The share of attention heads to remove.")] = None,
    blocks: Annotated[int | None, _structure("How many residual blocks to remove.")] = None,
    rank: Annotated[int | None, _structure("Factorize layers to this rank, where that saves.")] = None,
    rank_error: Annotated[float | None, _structure("Or to the lowest rank within this relative error.")] = None,
    share: Annotated[list[str] | None, _structure("Modules to share weights: a,b,c or a wildcard. Repeatable.")] = None,
    weights: shared.Weights = None,
    input_shape: InputShape = None,
    epochs: Annotated[
        float | None, typer.Option(help="Fine-tune, zeroing weights gradually.", rich_help_panel="Schedule")
    ] = None,
    steps: shared.Steps = None,
    batch_size: shared.BatchSize = None,
    lr: shared.Lr = None,
    augment: shared.Augment = None,
    seed: shared.Seed = 0,
    as_json: Json = False,
) -> None:
    """Remove weights, channels, heads or blocks, factorize or share layers, and write a checkpoint."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    shared.finish_once(edgekit.prune(**options | {"input_shape": parse_shape(input_shape)}), as_json)
