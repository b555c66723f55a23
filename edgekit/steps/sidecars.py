"""What goes beside the model files: the recipe, the report, and what an app needs to run them."""

import json
from pathlib import Path

from edgekit.exporters import FILE_NAMES
from edgekit.manifest import Manifest
from edgekit.quantize.recipe import Recipe
from edgekit.report.schema import Report
from edgekit.report.write import write_report
from edgekit.runtimes.harness.engine import engine_class
from edgekit.runtimes.load import read_manifest
from edgekit.standalone.bundle import bundle
from edgekit.steps.build import Built


def write_beside(built: list[Built], recipe: Recipe, report: Report, scratch: Path) -> None:
    """`scratch` is a staged folder that holds the files, one for each of the recipe's formats."""
    out = scratch.parent
    stale = [name for name in FILE_NAMES.values() if (out / name).exists() and not (scratch / name).exists()]
    report.notes += [f"{out / name} is from an earlier export" for name in stale]
    plans = {format: each.plan for format, each in zip(recipe.to, built, strict=True) if each.plan}
    (scratch / "recipe.toml").write_text(recipe.model_copy(update={"plans": plans}).to_toml(out), "utf-8")
    write_sidecars(scratch, read_manifest(built[0].path))
    write_report(report, scratch)


def write_sidecars(folder: Path, manifest: Manifest) -> None:
    """Call it on a staged folder, after the model files are in it: `run.py` gets the code for their formats."""
    if manifest.labels:
        lines = (" ".join(label.splitlines()) for label in manifest.labels)  # a line break would shift the rest
        (folder / "labels.txt").write_text("".join(f"{line}\n" for line in lines), "utf-8")
    if manifest.preprocessing:
        (folder / "preprocessing.json").write_text(json.dumps(manifest.preprocessing, indent=2) + "\n", "utf-8")
    formats = [name for name, file in FILE_NAMES.items() if name == manifest.format or (folder / file).exists()]
    engines = {name: engine_class(name) for name in formats}
    table = "{" + ", ".join(f'"{name}": {engine.__name__}' for name, engine in engines.items()) + "}"
    script = bundle("edgekit.standalone.run", [engine.__module__ for engine in engines.values()], {"ENGINES": table})
    (folder / "run.py").write_text(script, "utf-8")
