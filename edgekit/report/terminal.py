"""Results on the terminal: the verdict first, then the figures, then the notes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import singledispatch

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from edgekit.console import PrintableConsole
from edgekit.manifest import Port
from edgekit.report import microcontroller, tables
from edgekit.report.tables import TextTable
from edgekit.report.training import training_summary
from edgekit.report.verdict import verdict_of
from edgekit.report.widgets import DrawnTable, plain, properties, some_names
from edgekit.results.diagnosis import Diagnosis
from edgekit.results.inspection import Inspection, Layer
from edgekit.results.profile import Profile
from edgekit.results.pruning import Pruning
from edgekit.results.report import Report
from edgekit.results.result import Result
from edgekit.results.search import Search
from edgekit.results.training import Training
from edgekit.units import format_duration, format_millions, format_size

_STATUS_STYLES = {"PASSED": "bold green", "FAILED": "bold red", "DONE": "bold"}
_BAR_WIDTH = 16


def show(result: Result) -> None:
    """Print any job's result, as its command does."""
    PrintableConsole(markup=False, highlight=False, emoji=False).print(render(result))


def render(result: Result) -> RenderableType:
    verdict = verdict_of(result)
    lead = [plain(f"{verdict.status}: {sentence}", _STATUS_STYLES[verdict.status]) for sentence in verdict.sentences]
    report = result.export if isinstance(result, Search) else result
    notes = tables.notes(report) if isinstance(report, Report) else result.notes
    gap = [Text()] if lead else []
    return Group(*lead, *gap, *_figures(result), *(plain(f"note: {note}", "yellow") for note in notes))


@singledispatch
def _figures(result: Result) -> Iterator[RenderableType]:
    raise NotImplementedError(f"there is no terminal view of {type(result).__name__}")


@_figures.register
def _of_report(report: Report) -> Iterator[RenderableType]:
    # Where accuracy is the subject, the details of timing are left to the page and the JSON.
    is_profile = not any(file.accuracy for file in report.files)
    shown = [tables.size_and_accuracy(report), *tables.task_metrics(report), tables.speed(report)]
    shown.append(microcontroller.table(report))
    if report.trade_off:
        shown.append(tables.candidates(report.trade_off, every=False))
    if is_profile:
        shown.append(tables.timing_details(report))
        shown += [_layer_costs(file.name, file.profile) for file in report.files if file.profile]
    yield from (DrawnTable(table) for table in shown if table.rows)
    yield from (plain(line, "dim") for line in [*tables.legend(report), *microcontroller.legend(report)])

    for file in report.files:
        if file.accuracy and (commonest := [each for each in file.accuracy.confusions[:3] if each.count > 1]):
            listed = "; ".join(f"{each.label} with {each.answer} ({each.count})" for each in commonest)
            yield plain(f"{file.name} most often confuses {listed}", "dim")
        for reason, modules in tables.float_layers(file).items():
            because = f" ({reason})" if reason else ""
            yield plain(f"{file.name} keeps in float{because}: {some_names(modules)}", "dim")
        slow = {} if report.accelerator else tables.slow_operators(file)  # they are the slow ones of a CPU's runtime
        for finding, modules in slow.items():
            names_all = is_profile and file.profile and tables.layer_costs(file.profile)
            yield plain(f"{file.name}: {finding}: {', '.join(modules) if names_all else some_names(modules)}", "yellow")
        for finding, modules in microcontroller.cpu_operators(file).items():
            yield plain(f"{file.name}: {finding}: {some_names(modules)}", "yellow")


def _layer_costs(file_name: str, profile: Profile) -> TextTable:
    layers = tables.layer_costs(profile)
    total = sum(layer.value for layer in layers)
    largest = max((layer.value for layer in layers), default=0)
    rows = []
    for layer in layers:
        bar = ("█" * round(_BAR_WIDTH * layer.value / (largest or 1))).ljust(_BAR_WIDTH, "·")
        rows.append([layer.module, ", ".join(layer.operators), layer.text, f"{layer.value / (total or 1):.1%} {bar}"])
    heading, show = ("cycles\n(estimated)", format_millions) if profile.estimate else ("time", format_duration)
    if rows:
        rows.append(["sum", "", show(total), ""])
    return TextTable([file_name, "operators", heading, "share"], rows, text_columns=2)


@_figures.register
def _of_training(training: Training) -> Iterator[RenderableType]:
    files = {"checkpoint": training.checkpoint, "report": training.page}
    yield properties([*training_summary(training), *[(name, str(path)) for name, path in files.items() if path]])


@_figures.register
def _of_search(search: Search) -> Iterator[RenderableType]:
    against = " of the estimates" if search.latency_is_estimate else ""
    rows = [("latency predictor", f"within {search.predictor_error:.1%}{against} on {search.networks_timed} networks")]
    if search.finalists:
        rows += [
            ("tried", f"{len(search.entries)} architectures in {search.seconds / 60:.1f} minutes"),
            ("architecture", str(search.finalists[0].architecture)),
            ("trimmed", ", ".join(trim.part for trim in search.trims) or "nothing"),
        ]
    yield properties(rows)
    for part in (search.training, search.export):
        if part:
            yield Text()
            yield from _figures(part)


@_figures.register
def _of_pruning(pruning: Pruning) -> Iterator[RenderableType]:
    rows = []
    for name, field in (("parameters", "parameters"), ("not zero", "nonzero"), ("MACs", "macs")):
        before, after = getattr(pruning.before, field), getattr(pruning.after, field)
        if before is not None:
            rows.append([name, f"{before:,}", f"{after:,}"])
    accuracy = pruning.accuracy
    if accuracy and pruning.reference:
        if accuracy.top1 is not None:
            rows.append(["top-1", f"{pruning.reference.top1:.2f}%", f"{accuracy.top1:.2f}%"])
        if accuracy.drop is not None:
            rows.append(["agreement", "", f"{accuracy.agreement:.1f}%"])
            rows.append(["estimated drop" if accuracy.drop_is_estimate else "drop", "", f"{accuracy.drop:.1f} points"])
        elif accuracy.outputs:
            rows.append(["SNR", "", f"{accuracy.worst_snr_db:.1f} dB"])
    yield DrawnTable(TextTable([pruning.model, "before", "after"], rows))

    for outcome in pruning.steps:
        yield plain(f"{outcome.method}: {len(outcome.changed)} changed")
        skipped_by_reason = defaultdict(list)
        for name, reason in outcome.skipped.items():
            skipped_by_reason[reason].append(name)
        for reason, names in skipped_by_reason.items():
            yield plain(f"  left as they were ({some_names(names)}): {reason}")
    yield plain(f"checkpoint: {pruning.checkpoint}")


_LAYER_COLUMNS: dict[str, Callable[[Layer], str]] = {
    "weights": lambda layer: f"{layer.weights:,}" if layer.weights else "",
    "zeros": lambda layer: "" if layer.sparsity is None else f"{layer.sparsity:.0%}",
    "encoding": lambda layer: layer.encoding,
    "bytes": lambda layer: f"{layer.size_bytes:,}" if layer.weights else "",
    "MACs": lambda layer: f"{layer.macs:,}" if layer.macs else "",
}


@_figures.register
def _of_inspection(inspection: Inspection) -> Iterator[RenderableType]:
    columns = {heading: cell for heading, cell in _LAYER_COLUMNS.items() if any(map(cell, inspection.layers))}
    rows = [
        [layer.module or "(model)", " ".join(layer.operators), *(cell(layer) for cell in columns.values())]
        for layer in inspection.layers
    ]
    if rows:
        yield DrawnTable(TextTable(["module", "operators", *columns], rows, text_columns=2))

    yield plain(
        f"{inspection.model}: {inspection.format}, {inspection.precision}, {format_size(inspection.size_bytes)}"
    )
    if inspection.min_runtime:
        yield plain(f"needs {inspection.min_runtime} or later")
    for side, ports in (("input", inspection.inputs), ("output", inspection.outputs)):
        yield from (plain(f"{side} {port.name}: {port.dtype} {_port_shape(port)}") for port in ports)
    counts = {
        "parameters": inspection.parameters,
        "MACs": inspection.macs,
        "multiplications": inspection.multiplications,
        "additions": inspection.additions,
    }
    yield from (plain(f"{name}: {count:,}") for name, count in counts.items() if count is not None)


def _port_shape(port: Port) -> str:
    def length(dimension: int) -> str:
        if dimension >= 0:
            return str(dimension or "any")
        return "batch" if dimension == -1 else f"{-dimension} batch"

    layout = " (held channels last)" if port.channels_last else ""
    return " × ".join(map(length, port.shape)) + layout or "scalar"


@_figures.register
def _of_diagnosis(diagnosis: Diagnosis) -> Iterator[RenderableType]:
    table = Table.grid(padding=(0, 2))
    for wraps in (False, False, True):
        table.add_column(overflow="fold", no_wrap=not wraps)
    for check in diagnosis.checks:
        mark = plain("ok", "green") if check.found else plain("missing", "yellow")
        table.add_row(mark, plain(check.name), plain(check.detail))
    yield table
