"""Which formats a job writes, and whether it can, before any work is done."""

from edgekit.accelerators import ACCELERATORS
from edgekit.errors import InputError, require
from edgekit.manifest import COMPILED_FORMATS, Format
from edgekit.pipeline.native_choices import host_of
from edgekit.recipe import Recipe
from edgekit.runtimes import micro
from edgekit.runtimes.arena import FORMATS_WITH_ARENA
from edgekit.runtimes.litert import has_litert, require_litert
from edgekit.runtimes.targets import Target


def with_default_formats(recipe: Recipe) -> tuple[Recipe, list[str]]:
    """Where nobody named the formats, take the accelerator's, or leave TFLite out if it cannot be written.

    Return notes that say so.
    """
    if recipe.accelerator and "to" not in recipe.model_fields_set:
        return recipe.with_options(to=[accelerator_format(recipe.accelerator)]), []
    if "to" in recipe.model_fields_set or has_litert():
        return recipe, []
    formats = [format for format in recipe.to if format != "tflite"]
    note = f"LiteRT is not installed, so --to is {','.join(formats)} by default, and no TFLite file was written"
    return recipe.with_options(to=formats), [note]


def accelerator_format(name: str) -> Format:
    if name not in ACCELERATORS:
        raise InputError(f"unknown accelerator {name!r}; there are {', '.join(ACCELERATORS)}")
    return ACCELERATORS[name].format


def check_formats_fit(recipe: Recipe) -> None:
    """Refuse formats that the recipe's accelerator does not take, or for which its budget cannot be checked."""
    if recipe.accelerator is not None and recipe.to != [format := accelerator_format(recipe.accelerator)]:
        raise InputError(f"--accelerator {recipe.accelerator} takes only {format} files: give --to {format}")
    if recipe.max_ram is None:
        return
    if not set(recipe.to) & set(FORMATS_WITH_ARENA):
        raise InputError("--max-ram limits an arena, which ONNX Runtime lacks: give --to tflite, native or wasm")
    if "tflite" in recipe.to and not micro.has_micro():
        raise InputError(f"--max-ram needs the arena of the TFLite file, but {micro.MISSING}")


def check_format(format: Format, device: Target) -> None:
    """Raise `InputError` unless this machine can write the format, and the target can run it."""
    if format == "tflite":
        require_litert()
    if format in COMPILED_FORMATS:
        require("llvmlite", "native")
    device.runtime(format)
    if format == "native":
        host_of(device)
