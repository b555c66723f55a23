"""From a model to files that have been loaded, compared with the model, and timed."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from edgekit.data import IndexedData, Preprocessing, read_labels
from edgekit.errors import InputError
from edgekit.exporters import FILE_NAMES
from edgekit.files import staged
from edgekit.jobs.build import Build, Refine, Twin
from edgekit.jobs.checker import Checker, Metric
from edgekit.jobs.compare import check_max_drop, looks_like_classifier
from edgekit.jobs.inputs import InputShape, Numbers, declare_inputs, set_preprocessing
from edgekit.jobs.samples import open_calibration, open_for, split_samples, stand_in
from edgekit.jobs.sidecars import write_sidecars
from edgekit.jobs.subject import Subject, open_subject
from edgekit.models import settle
from edgekit.quantize import statistics, storage
from edgekit.quantize.recipe import FAST_SAMPLES, Recipe
from edgekit.quantize.storage import notes as storage_notes
from edgekit.report.schema import Report
from edgekit.report.write import write_report
from edgekit.runtimes.cpu import runs_native
from edgekit.runtimes.load import read_manifest
from edgekit.runtimes.profiler import PathLike
from edgekit.runtimes.targets import Target, open_target


def export(
    model: Any,
    calib: Any = None,
    out: PathLike = "build",
    to: str | Sequence[str] | None = None,
    *,
    val: Any = None,
    precision: str | None = None,
    storage: str | None = None,
    strict: bool | None = None,
    input: str | None = None,
    output: str | None = None,
    max_drop: float | None = None,
    metric: Metric | None = None,
    recipe: PathLike | Recipe | None = None,
    fast: bool = False,
    target: str = "local",
    cpu: str | Sequence[str] | None = None,
    os: str | None = None,
    prefix: str | None = None,
    weights: PathLike | None = None,
    input_shape: InputShape = None,
    preprocessing: PathLike | Preprocessing | None = None,
    mean: Numbers = None,
    std: Numbers = None,
    resize: int | None = None,
    interpolation: str | None = None,
    labels: PathLike | Sequence[str] | None = None,
    refine: Refine | None = None,
) -> Report:
    """Write `model` into `out` in each format of `to`, and report on the files as they run on `target`.

    Options that are left out come from `recipe`, or else from the default one. A failed check is in the report's
    `failures`; bad input raises `InputError` and leaves `out` as it was.

    `input_shape` is one sample's, or a list with one for each input; text such as `ids=128:int64` also names and types
    it. `mean`, `std`, `resize` and `interpolation` change the model's own preprocessing, or the one given.
    """
    check_max_drop(max_drop)
    chosen = recipe if isinstance(recipe, Recipe) else Recipe() if recipe is None else Recipe.load(recipe)
    chosen = chosen.with_options(
        **{"to": _listed(to), "precision": precision, "storage": storage, "strict": strict, "max_drop": max_drop},
        **{"input": input, "output": output, "cpu": _listed(cpu), "os": os, "prefix": prefix},
        **({"fast": True, "samples": FAST_SAMPLES} if fast else {}),
    )
    _check_options(chosen, calib, metric)
    subject = open_subject(model, weights)
    subject.labels = subject.labels if labels is None else read_labels(labels)  # type: ignore[arg-type]
    declare_inputs(subject, input_shape)
    set_preprocessing(subject, preprocessing, mean=mean, std=std, resize=resize, interpolation=interpolation)
    data = stand_in(subject) if calib is None else open_calibration(subject, calib)
    if subject.preprocessing and (subject.preprocessing.shape,) != data.sample_shapes:
        subject.preprocessing = None  # it was for another size, and would mislead whoever runs the files

    with ExitStack() as stack:
        device = stack.enter_context(open_target(target))
        samples = stack.enter_context(split_samples(data, chosen, chosen.max_drop is not None and metric is None))
        if subject.random_weights and isinstance(model, str) and not Path(model.rpartition(":")[0] or model).exists():
            settle(subject.module, (batch.inputs for batch in samples.calibrating[:32].batches(16)))
        build = _prepare(subject, samples.calibrating, chosen, device)
        build.refine = refine
        if (
            "native" in chosen.to
            and (own := device.cpu().native_cpu)
            and not runs_native(device.cpu(), build.recipe.cpu)
        ):
            build.twin = Twin(own, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        checker = Checker(subject, build, device, metric)
        val_data = None if val is None else open_for(subject, val, "test", checker.classes)
        if val_data:
            val_data.check_shapes(data.sample_shapes)
        if build.recipe.precision == "int8" or (build.recipe.storage and calib is not None):
            build.statistics = statistics.gather(build.graph, samples.calibrating, build.recipe.seed)

        scratch = stack.enter_context(staged(Path(out)))
        budget = None if chosen.max_drop is None else lambda path: checker.within_budget(path, samples.choosing)
        built = {format: build.file(format, scratch, budget) for format in build.recipe.to}
        build.statistics = None  # the largest thing in memory, and done with
        report = checker.report([*built.values()], val_data or samples.checking)
        report.notes += dict.fromkeys([*subject.notes, *data.notes, *(val_data.notes if val_data else [])])
        if val is None:
            source = "seeded noise" if calib is None else "calibration samples that were held back"
            report.notes.append(f"checked on {len(samples.checking)} {source}; --val checks on your own data")
        report.notes += storage_notes(chosen.storage, chosen.to) + _leftovers(Path(out), scratch)

        plans = {format: each.plan for format, each in built.items() if each.plan}
        (scratch / "recipe.toml").write_text(build.recipe.model_copy(update={"plans": plans}).to_toml(), "utf-8")
        write_sidecars(scratch, read_manifest(built[build.recipe.to[0]].path))
        write_report(report, scratch)
    return report


def _listed(names: str | Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    return [*dict.fromkeys(name.strip() for name in (names.split(",") if isinstance(names, str) else names))]


def _check_options(recipe: Recipe, calib: Any, metric: Metric | None) -> None:
    storage.check_form(recipe.storage, recipe.precision)
    if recipe.precision == "int8" and calib is None:
        raise InputError("int8 needs samples to calibrate on: give --calib, or --precision float32")
    if recipe.precision != "int8" and (recipe.strict or "int8" in (recipe.input, recipe.output)):
        raise InputError("--strict, and int8 input or output, need --precision int8")
    if recipe.strict and any(override.precision != "int8" for override in recipe.layers):
        raise InputError("--strict allows no float32 layer, but the recipe asks for one")
    if metric is not None and recipe.max_drop is None:
        raise InputError("a metric needs max_drop: how many of its points a file may lose")


def _prepare(subject: Subject, samples: IndexedData, recipe: Recipe, device: Target) -> Build:
    for format in recipe.to:
        device.runtime(format)
    if "native" in recipe.to and not recipe.cpu:
        if (own := device.cpu().native_cpu) is None:
            raise InputError(f"there is no native code for the CPU of {device.name}")
        recipe = recipe.with_options(cpu=[own])
    graph = subject.graph(samples.take(slice(1)).inputs)
    if recipe.input == "uint8" and subject.preprocessing is None:
        raise InputError("--input uint8 needs a model that takes one image, and its preprocessing")
    shapes = [graph[x].shape for x in graph.outputs.values()]
    labels = subject.labels
    if labels and looks_like_classifier(shapes) and len(labels) != shapes[0][1]:
        raise InputError(f"there are {len(labels)} class names for the model's {shapes[0][1]} outputs")
    return Build(subject.name, graph, recipe, subject.preprocessing, labels)


def _leftovers(folder: Path, scratch: Path) -> list[str]:
    stale = [name for name in FILE_NAMES.values() if (folder / name).exists() and not (scratch / name).exists()]
    return [f"{folder / name} is from an earlier export" for name in stale]
