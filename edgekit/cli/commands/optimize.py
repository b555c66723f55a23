from pathlib import Path
from typing import Annotated, Any

import typer

import edgekit
from edgekit.cli import export_options as shared
from edgekit.cli.common import Json, Model, OneFormat, Target, Weights, finish


def _budget(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Budgets")


def optimize(
    model: Model,
    calib: Annotated[Path, typer.Option(metavar="DATA", help="Samples to calibrate and choose on; no labels needed.")],
    out: shared.Out = Path("build"),
    to: OneFormat = "onnx",
    max_drop: Annotated[float | None, _budget("The top-1 points that may be lost: 5 by default.")] = None,
    max_size: Annotated[str | None, _budget("Of the file, such as 2MB.")] = None,
    max_latency: Annotated[str | None, _budget("On one thread of the target, such as 1.5ms.")] = None,
    goal: Annotated[
        str | None, _budget("What is best within them: accuracy, size or latency. With only a drop it is size.")
    ] = None,
    time: Annotated[str, _budget("For the whole job.")] = "8m",
    train: Annotated[Path | None, typer.Option(metavar="DATA", help="Samples to fine-tune changed models on.")] = None,
    val: shared.Val = None,
    min_input_size: Annotated[int | None, typer.Option(help="Allow smaller images, down to this side.")] = None,
    recipe: shared.Recipe = None,
    fast: shared.Fast = False,
    target: Target = "local",
    weights: Weights = None,
    input_shape: shared.InputShapes = None,
    preprocessing: shared.Preprocessing = None,
    labels: shared.Labels = None,
    as_json: Json = False,
) -> None:
    """Find the best file within budgets for accuracy, size and latency. After a kill, the same command goes on."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    finish(edgekit.optimize(**options), as_json)
