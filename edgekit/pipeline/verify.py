"""The sixth stage: runs the files on the target beside the source model, and gives the verdict."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from edgekit.data import Data
from edgekit.pipeline.build import Built
from edgekit.pipeline.compare import Compared, Reference, compare
from edgekit.pipeline.file_model import file_inputs
from edgekit.pipeline.files import describe_file
from edgekit.pipeline.microcontroller import check_for_microcontroller
from edgekit.pipeline.other_sizes import measure_at_other_sizes
from edgekit.pipeline.prepare import Prepared
from edgekit.pipeline.timing import time_files
from edgekit.quantize import storage_notes
from edgekit.recipe import Recipe
from edgekit.results.accuracy import Accuracy
from edgekit.results.report import FileReport, Report
from edgekit.runtimes.conversion import allowed_lengths
from edgekit.runtimes.load import read_manifest
from edgekit.tasks.verdict import FLOAT_SNR_DB, MIN_DISTINCT_SAMPLES, failed_checks_on_noise, has_drop

_WORST_LAYERS_NAMED = 5


def verify(
    prepared: Prepared,
    files: Sequence[Built],
    *,
    test_data: Data | None = None,
    reference: Reference | None = None,
    restructured: bool = False,
) -> Report:
    """Measure the files' accuracy on the test data, and their speed beside float files.

    A model that was pruned or resized after `prepared` is `restructured`. It may take other `test_data`, for which
    `reference` then gives the source model's outputs.
    """
    compared = _compare(prepared, files, prepared.test_data if test_data is None else test_data, reference)
    at_other_sizes = measure_at_other_sizes(prepared, files)
    timings = time_files(prepared, files)
    few_samples = prepared.splits.test if reference is None or test_data is None else test_data
    file_reports, failures, notes = list[FileReport](), list[str](), list[str]()
    for built in files:
        name = built.path.name
        found = {"accuracy": compared.files[name], "layers": list(built.layers), "profile": timings.files.get(name)}
        file = describe_file(name, built.path, read_manifest(built.path)).model_copy(update=found)
        metric_failures, metric_notes = _judge_by_metric(prepared, built)
        own_failures = _accuracy_failures(prepared, built, compared, restructured) + metric_failures
        own_failures += _failures_at_other_sizes(prepared, built, at_other_sizes)
        checked = check_for_microcontroller(file, built.path, built.recipe, few_samples, prepared.device)
        file_reports.append(checked.file)
        failures += own_failures + (_worst_layers(file) if own_failures else []) + checked.failures
        notes += metric_notes + _build_notes(prepared, built) + checked.notes

    measured = {"accuracy": compared.reference, "profile": timings.fastest_baseline}
    file_task = prepared.captured.file_task
    notes += _source_notes(prepared)
    return Report(
        model=prepared.model.name,
        task=file_task.spec if file_task else None,
        target=prepared.device.name,
        cpu=prepared.device.cpu(),
        accelerator=prepared.recipe.accelerator,
        reference=prepared.model.describe().model_copy(update=measured),
        files=file_reports,
        baselines=timings.baselines,
        failures=failures + _sample_failures(prepared),
        notes=notes,
    )


def within_max_drop(prepared: Prepared, built: Built) -> bool:
    """Whether a file keeps to the recipe's `max_drop` on the validation split. It does where there is none."""
    max_drop = prepared.recipe.max_drop
    if max_drop is None:
        return True
    if prepared.metric:
        return metric_drop(prepared, built.runnable) <= max_drop
    compared = _compare(prepared, [built], prepared.splits.validation)
    accuracy = compared.files[built.path.name]
    if not has_drop(accuracy, compared.outputs):
        return True  # no more precise file would make it measurable, and the report says so
    # Other samples will judge the file, so it must hold with a standard error to spare.
    return not compared.failures(built.path.name, max_drop - accuracy.drop_standard_error)


def metric_drop(prepared: Prepared, path: Path) -> float:
    """Return the points of the user's own metric that a file loses."""
    assert prepared.metric is not None
    with prepared.device.open(path) as run:
        score = prepared.metric.score(lambda *inputs: run(*file_inputs(run.manifest, inputs, None)))
    return prepared.metric.float_score - score


def _compare(prepared: Prepared, files: Sequence[Built], data: Data, reference: Reference | None = None) -> Compared:
    with ExitStack() as stack:
        runs = {built.path.name: stack.enter_context(prepared.device.open(built.runnable)) for built in files}
        reference = reference or prepared.model.predict
        task = prepared.captured.file_task
        return compare(runs, data, reference, labels=prepared.model.labels, outputs=prepared.outputs, task=task)


def _failures_at_other_sizes(prepared: Prepared, built: Built, at_sizes: Mapping[str, Compared]) -> list[str]:
    """The samples there are not real ones, so only gross error counts."""
    name, failures = built.path.name, []
    for where, compared in at_sizes.items():
        accuracy = compared.files[name]
        found = failed_checks_on_noise(accuracy, None) + _float_failures(prepared, built.recipe, accuracy)
        failures += [f"{name}: at {where}, {each}" for each in found]
    return failures


def _float_failures(prepared: Prepared, recipe: Recipe, accuracy: Accuracy) -> list[str]:
    if recipe.precision != "float32" or recipe.storage or recipe.input != "float32" or prepared.model.quantization:
        return []
    inexact = [output for output in accuracy.outputs if output.snr_db < FLOAT_SNR_DB]
    return [f"`{output.name}` differs from PyTorch's by up to {output.max_abs:.3g}" for output in inexact]


def _accuracy_failures(prepared: Prepared, built: Built, compared: Compared, restructured: bool) -> list[str]:
    name, recipe = built.path.name, built.recipe
    accuracy = compared.files[name]
    max_drop = None if prepared.metric else prepared.recipe.max_drop
    if prepared.source.is_noise and prepared.val is None:
        failures = [f"{name}: {failure}" for failure in failed_checks_on_noise(accuracy, max_drop)]
    else:
        has_classes = bool(prepared.model.labels) or max_drop is not None or accuracy.top1 is not None
        has_answers = compared.is_classifier(has_classes) or accuracy.estimated_drop is not None
        failures = compared.failures(name, max_drop, predictions_only=restructured and has_answers)

    float_failures = [] if restructured else _float_failures(prepared, recipe, accuracy)
    return failures + [f"{name}: {each}" for each in float_failures]


def _judge_by_metric(prepared: Prepared, built: Built) -> tuple[list[str], list[str]]:
    """Return the finding as a failure or as a note."""
    max_drop = prepared.recipe.max_drop
    if prepared.metric is None or max_drop is None:
        return [], []
    drop = metric_drop(prepared, built.runnable)
    finding = f"{built.path.name}: your metric drops by {drop:.3g} points from {prepared.metric.float_score:.4g}"
    if drop <= max_drop:
        return [], [f"{finding}, on the data that chose its precision"]
    return [f"{finding}, more than the {max_drop:g} allowed"], []


def _worst_layers(file: FileReport) -> list[str]:
    worst = sorted((layer for layer in file.layers if layer.error > 0), key=lambda layer: -layer.error)
    modules = [layer.module for layer in worst[:_WORST_LAYERS_NAMED]]
    return [f"{file.name}: most error comes from {', '.join(modules)}"] if modules else []


def _sample_failures(prepared: Prepared) -> list[str]:
    splits = prepared.splits
    was_calibrated = prepared.recipe.precision == "int8" and not (splits.is_noise or prepared.captured.is_converted)
    if not was_calibrated or splits.distinct_samples >= MIN_DISTINCT_SAMPLES:
        return []
    return [
        f"{splits.calibration.source} has only {splits.distinct_samples} distinct sample(s), too few to calibrate on: "
        f"give at least {MIN_DISTINCT_SAMPLES}, and better a hundred"
    ]


def _build_notes(prepared: Prepared, built: Built) -> list[str]:
    notes = storage_notes(prepared.captured.graph, built.format, built.recipe, built.plan)
    if built.learning_note:
        notes.append(f"{built.path.name}: {built.learning_note}")
    if built.was_repaired:
        notes.append(f"{built.path.name} had too much error on the validation split, so more of it stays in float")
    if built.host_build:
        notes.append(
            f"{built.path.name} was not run, as it is for another CPU or system than {prepared.device.name}. Its "
            "accuracy is that of the same model compiled for this one, which gives the same bits; a --target that can "
            "run the file checks and times the file itself"
        )
    return notes


def _source_notes(prepared: Prepared) -> list[str]:
    notes = [*prepared.model.notes, *prepared.source.data.notes]
    graph, interface = prepared.captured.graph, prepared.model.interface
    notes += [
        f"the files take a {size.name} of {allowed_lengths(size)}, and are timed at {size.typical}"
        for size in graph.open_sizes
    ]
    for port in interface.inputs if interface else ():
        if port.held_value is not None:
            notes.append(f"the files are for `{port.name}` = {port.held_value} alone, and ignore that input")
    if prepared.captured.is_converted:
        notes.append(f"{prepared.model.name} came quantized, so the files keep its scales and integer weights")
    elif prepared.source.is_noise and prepared.recipe.precision == "int8":
        notes.append("there were no samples, so activations are quantized dynamically: --calib makes it faster")
    if prepared.val is not None:
        notes += prepared.val.notes
    else:
        real = "samples of --calib" if prepared.model.quantization else "samples that were split off from --calib"
        samples = "samples of seeded noise" if prepared.source.is_noise else real
        notes.append(f"checked on {len(prepared.splits.test)} {samples}; --val checks on your own data")
    return list(dict.fromkeys(notes))
