"""What every command shares: common options, output, and exit status."""

import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from edgekit.errors import InputError

if TYPE_CHECKING:
    from edgekit.report.result import Result

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A zoo name, timm:NAME, torchvision:NAME, file.py:factory, a checkpoint, .pt2 or .onnx."
    ),
]
Target = Annotated[str, typer.Option(help="Where files run: local, ssh://HOST, adb://SERIAL or qemu:CPU.")]


def finish(result: "Result", as_json: bool) -> None:
    """Print a job's result, and exit with 1 if one of its checks failed."""
    if as_json:
        typer.echo(result.model_dump_json(indent=2))
    else:
        Console(markup=False, highlight=False, emoji=False).print(result)
    if not result.ok:
        raise typer.Exit(1)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            command(**options)
        except InputError as error:
            if options.get("as_json"):
                typer.echo(json.dumps({"ok": False, "error": str(error)}))
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(2) from error

    return run
