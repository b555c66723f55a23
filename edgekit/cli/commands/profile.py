from pathlib import Path
from typing import Annotated

import typer

import edgekit
from edgekit.cli.common import Files, Json, Target, finish


def profile(
    files: Files,
    target: Target = "local",
    threads: Annotated[int, typer.Option(help="Threads for one input.")] = 1,
    per_layer: Annotated[bool, typer.Option("--per-layer", help="Also time each module.")] = False,
    seconds: Annotated[float, typer.Option(help="How long to time each file.")] = 2.0,
    cores: Annotated[str | None, typer.Option(help="Pin to these cores: 3, 0,2 or 4-7.")] = None,
    scaling: Annotated[bool, typer.Option(help="Also measure throughput at other thread counts.")] = True,
    timeout: Annotated[float | None, typer.Option(help="Seconds that the target may take over one step.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A folder for report.json and report.html.")] = None,
    as_json: Json = False,
) -> None:
    """Time files side by side, here or on a device."""
    report = edgekit.profile(
        files, target, threads, per_layer, seconds=seconds, cores=cores, scaling=scaling, timeout=timeout, out=out
    )
    finish(report, as_json)
