from typing import Annotated

import typer

import edgekit
from edgekit.cli.common import InputShape, Json, Weights, finish, parse_shape


def inspect(
    model: Annotated[str, typer.Argument(metavar="MODEL|FILE", help="A model, or an exported file.")],
    weights: Weights = None,
    input_shape: InputShape = None,
    as_json: Json = False,
) -> None:
    """Show a model's or a file's layers, size and arithmetic."""
    finish(edgekit.inspect(model, weights=weights, input_shape=parse_shape(input_shape)), as_json)
