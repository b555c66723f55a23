from pathlib import Path
from typing import Annotated

import typer

import edgekit
from edgekit.cli import export_options as shared
from edgekit.cli.common import Json, Model, Target, Weights, finish

_IMAGES, _NATIVE = shared.IMAGES, "Native code"


def export(
    model: Model,
    calib: Annotated[
        Path | None, typer.Option(metavar="DATA", help="Samples to calibrate on; no labels needed.")
    ] = None,
    val: shared.Val = None,
    out: shared.Out = Path("build"),
    to: Annotated[str | None, typer.Option(help="Any of onnx, tflite, native.", show_default="onnx,tflite")] = None,
    precision: Annotated[str | None, typer.Option(help="int8 or float32 arithmetic.", show_default="int8")] = None,
    storage: Annotated[
        str | None, typer.Option(help="float16, intN, codebook-N, gmm-N, mixed-N, pq, binary or dense.")
    ] = None,
    strict: Annotated[
        bool | None, typer.Option("--strict", help="No float arithmetic between input and output.")
    ] = None,
    input: Annotated[
        str | None, typer.Option(help="float32, uint8 (raw pixels) or int8.", show_default="float32")
    ] = None,
    output: Annotated[str | None, typer.Option(help="float32 or int8.", show_default="float32")] = None,
    max_drop: Annotated[float | None, typer.Option(help="Widen precision until at most these points are lost.")] = None,
    recipe: shared.Recipe = None,
    fast: shared.Fast = False,
    target: Target = "local",
    weights: Weights = None,
    input_shape: shared.InputShapes = None,
    preprocessing: shared.Preprocessing = None,
    mean: Annotated[
        str | None, typer.Option(help="Taken from pixels / 255: one, or one a channel.", rich_help_panel=_IMAGES)
    ] = None,
    std: Annotated[str | None, typer.Option(help="Divides them next, likewise.", rich_help_panel=_IMAGES)] = None,
    resize: Annotated[
        int | None, typer.Option(help="The short side before the centre crop; 0 stretches.", rich_help_panel=_IMAGES)
    ] = None,
    interpolation: Annotated[
        str | None, typer.Option(help="nearest, bilinear, bicubic, lanczos, box or hamming.", rich_help_panel=_IMAGES)
    ] = None,
    labels: shared.Labels = None,
    cpu: Annotated[
        str | None, typer.Option(help="CPUs to compile for.", show_default="the target's", rich_help_panel=_NATIVE)
    ] = None,
    os: Annotated[
        str | None, typer.Option(help="linux or android.", show_default="linux", rich_help_panel=_NATIVE)
    ] = None,
    prefix: Annotated[
        str | None, typer.Option(help="Of the C symbols.", show_default="model", rich_help_panel=_NATIVE)
    ] = None,
    as_json: Json = False,
) -> None:
    """Quantize a model, write its files, and check and time them."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    finish(edgekit.export(**options), as_json)
