from typing import Annotated

import typer

import edgekit
from edgekit.cli.common import Json, Target, finish


def doctor(
    target: Target = "local",
    timeout: Annotated[float | None, typer.Option(help="Seconds that the target may take over one step.")] = None,
    as_json: Json = False,
) -> None:
    """Say what a target has, what it lacks, and how to get that."""
    finish(edgekit.doctor(target, timeout=timeout), as_json)
