"""The last stage: puts the files into the user's folder, with the recipe, the report and what an app needs."""

import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import get_args

from edgekit.data import Preprocessing, read_labels
from edgekit.exporters import MODEL_FILES, firmware, write_package, written_names
from edgekit.exporters.systems import SYSTEMS
from edgekit.files import write_text
from edgekit.manifest import Format, Manifest
from edgekit.output import OutputFolder
from edgekit.output.texts import labels_text, preprocessing_text
from edgekit.pipeline.build import Built
from edgekit.pipeline.native_choices import this_system
from edgekit.recipe import Recipe
from edgekit.report.write import REPORT_FILES, write_report_files
from edgekit.results.report import Report
from edgekit.runtimes.load import read_manifest
from edgekit.runtimes.micro import has_micro
from edgekit.standalone import render_run_script
from edgekit.standalone.views import DECODER_FILE
from edgekit.units import format_size

_OF_FORMAT = {
    format: [*dict.fromkeys(name for os in SYSTEMS for name in written_names(format, os))]
    for format in get_args(Format)
}
_EARLIER = "earlier-export/"
"""Holds an earlier export's files of a format that has now failed."""
_ALWAYS_WRITTEN = ("run.py", "recipe.toml", *REPORT_FILES)
_SIDECARS = ("labels.txt", "preprocessing.json", DECODER_FILE)
EXPORT_FILES = (*chain(*_OF_FORMAT.values()), firmware.FOLDER, _EARLIER, *_SIDECARS, *_ALWAYS_WRITTEN)
"""All that an export can write. Those of an earlier export that it does not write again are stale."""


def claim_export(
    folder: OutputFolder,
    recipe: Recipe,
    labels: list[str] | None,
    preprocessing: Preprocessing | None,
    decoder_file: Path | None = None,
    rewritten: Collection[str] = (),
) -> OutputFolder:
    """Refuse, before any work, unless the export's files can be written. Return the folder to write through.

    An earlier export's recipe, labels and preprocessing can be inputs, and then stay as they are. That is refused for
    those that would no longer fit the files, or that the job's result needs `rewritten`.
    """
    names = [name for format in recipe.to for name in written_names(format, recipe.os or this_system())]
    names += [*_ALWAYS_WRITTEN, _EARLIER]
    if "tflite" in recipe.to and recipe.is_for_micro:
        names.append(firmware.FOLDER)
    if labels:
        names.append("labels.txt")
    if preprocessing:
        names.append("preprocessing.json")
    if decoder_file:
        names.append(DECODER_FILE)
    still_fits: dict[str, Callable[[Path], bool]] = {
        "recipe.toml": lambda _: True,
        "labels.txt": lambda path: read_labels(path) == labels,
        "preprocessing.json": lambda path: Preprocessing.of(path) == preprocessing,
        DECODER_FILE: lambda path: decoder_file is not None and path.samefile(decoder_file),
    }
    kept = {name for name, fits in still_fits.items() if folder.reads(name) and fits(folder.path / name)}
    folder = replace(folder, kept=kept - set(rewritten))
    folder.claim(names)
    return folder


def packaged(built: Built) -> Built:
    """Write the file's package for apps beside it, if it has one that is still to be written."""
    if built.program:
        write_package(built.program, built.path)
    return replace(built, program=None)


def publish(
    files: Sequence[Built], recipe: Recipe, report: Report, folder: OutputFolder, decoder_file: Path | None = None
) -> Report:
    """Write all else beside the files, which lie in the scratch folder of `folder.writing`.

    The recipe's formats that have no file have failed. Return the report as it was written, with notes on what stays
    in `folder` from before.
    """
    scratch = files[0].path.parent
    for built in files:
        packaged(built)
        if built.format == "tflite" and recipe.is_for_micro:
            report = report.with_findings(notes=_write_firmware(built.path, report))
    failed = [format for format in recipe.to if format not in {built.format for built in files}]
    report = report.with_findings(notes=[note for format in failed for note in _set_aside(format, folder, scratch)])
    plans = {built.format: built.plan for built in files if built.plan}
    resolved = recipe.model_copy(update={"plans": plans})
    write_text(scratch / "recipe.toml", resolved.to_toml(folder.path))
    write_sidecars(scratch, read_manifest(files[0].path))
    if decoder_file:
        shutil.copyfile(decoder_file, scratch / DECODER_FILE)
        report = report.with_findings(notes=[f"{decoder_file} was copied to {DECODER_FILE}, for run.py"])

    unwritten = [name for name in EXPORT_FILES if name not in _ALWAYS_WRITTEN and not (scratch / name).exists()]
    notes = [f"{folder.path / name} is not part of this export" for name in folder.staying(unwritten)]
    if "recipe.toml" in folder.kept:
        notes.append(f"{folder.path / 'recipe.toml'} was the input, so the resolved recipe was not written")
    report = report.with_findings(notes=notes)
    write_report_files(report, scratch)
    return report


def _write_firmware(path: Path, report: Report) -> list[str]:
    """Write the sources for TFLite Micro, unless it is known not to run the file. Return notes."""
    (file,), manifest = (each for each in report.files if each.name == path.name), read_manifest(path)
    may_run = not file.micro.is_wrong if file.micro else not (has_micro() or manifest.open_sizes)
    if not may_run:
        return []
    if file.size_bytes > firmware.MAX_FILE_BYTES:
        return [f"{file.name} is over {format_size(firmware.MAX_FILE_BYTES)}, so it was not written as a C array"]
    firmware.write_firmware(path, manifest, file.arena_bytes)
    return []


def _set_aside(format: Format, folder: OutputFolder, scratch: Path) -> list[str]:
    """Keep a failed format's files from an earlier export, where they cannot pass for this one's. Return notes."""
    names = _OF_FORMAT[format]
    sources = {_EARLIER + name: name for name in folder.replaceable(names)}
    sources = sources or {name: name for name in folder.replaceable([_EARLIER + name for name in names])}
    for name, source in sources.items():
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder.path / source, scratch / name)
    return [f"an earlier export's {format} files are in {folder.path / _EARLIER}"] if sources else []


def write_sidecars(folder: Path, manifest: Manifest) -> None:
    """Call it after the model files are in `folder`: `run.py` gets the code for their formats."""
    if manifest.labels:
        write_text(folder / "labels.txt", labels_text(manifest.labels))
    if manifest.preprocessing:
        write_text(folder / "preprocessing.json", preprocessing_text(manifest.preprocessing))
    formats = {manifest.format, *(format for name, format in MODEL_FILES.items() if (folder / name).exists())}
    write_text(folder / "run.py", render_run_script(formats, manifest.task))
