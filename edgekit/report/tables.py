"""A report's figures as plain text in tables, for the terminal and the page alike."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from edgekit.results.accuracy import Accuracy, ClassRecall, MetricValue
from edgekit.results.profile import CycleEstimate, Profile, Speedup
from edgekit.results.report import FileReport, Report
from edgekit.results.tradeoff import Candidate, TradeOff
from edgekit.runtimes.cpu import summarize_cpu
from edgekit.units import format_duration, format_millions, format_size

Column = Callable[[FileReport], str]

_METRIC_FORMATS = {"cosine": ".4f", "R²": ".4f", "SSIM": ".4f", "mean error": ".3g", "CER": ".2f", "PSNR": ".2f"}
_TASK_BASES = {"given": "as given", "metadata": "from the model's metadata", "outputs": "recognized from the outputs"}
_CLASSES_SHOWN = 10


@dataclass(frozen=True)
class TextTable:
    headings: list[str]
    rows: list[list[str]]
    """A cell's further lines are the interval or details."""
    text_columns: int = 1
    """These first columns hold names, and the rest figures."""


@dataclass(frozen=True)
class LayerCost:
    module: str
    operators: list[str]
    value: float
    text: str


def _percent(value: float) -> str:
    return f"{value:.1f}%"


def column(field: str, show: Callable[[Any], str]) -> Column:
    """Show a field of a file, such as `accuracy.top1`. The cell is empty where it or its parent is None."""

    def cell(file: FileReport) -> str:
        parent = getattr(file, field.partition(".")[0])
        value = None if parent is None else attrgetter(field)(file)
        return "" if value is None else show(value)

    return cell


def whole_share(share: float) -> str:
    """Only a share with nothing missing shows 100%."""
    return f"{min(share, 0.99) if share < 1 else 1:.0%}"


def _drop(accuracy: Accuracy) -> str:
    if accuracy.drop is None:
        return ""
    mark = "≈" if accuracy.drop_is_estimate else ""
    interval = "\n{:.1f} to {:.1f}".format(*accuracy.drop_interval) if accuracy.drop_interval else ""
    return f"{mark}{accuracy.drop:.1f}{interval}"


def _worst_snr(accuracy: Accuracy) -> str:
    if accuracy.kl is not None or not accuracy.outputs:
        return ""
    return f"{accuracy.worst_snr_db:.1f} dB"


def _speedup(speedup: Speedup) -> str:
    low, high = speedup.interval
    return f"{speedup.ratio:.2f}×\n{low:.2f}–{high:.2f}"


def _throughput(profile: Profile) -> str:
    lines = []
    for threads, rate in profile.runs_per_second.items():
        decimals = 0 if rate >= 10 else 2
        lines.append(f"{rate:,.{decimals}f} on {threads}")
    return "\n".join(lines)


_FILE_COLUMNS: dict[str, Column] = {
    "int8 share": column("int8_share", whole_share),
    "size": lambda file: format_size(file.size_bytes) if file.size_bytes else "",
    "top-1": column("accuracy.top1", _percent),
    "agreement": column("accuracy.agreement", _percent),
    "KL": column("accuracy.kl", "{:.4f}".format),
    "drop": column("accuracy", _drop),
    "SNR": column("accuracy", _worst_snr),
}
_SPEED_COLUMNS: dict[str, Column] = {
    "runtime": column("profile.runtime", str),
    "latency": column("profile.median_ms", format_duration),
    "latency\n(estimated)": column("profile.estimate", lambda each: format_duration(each.ms) if each.ms else ""),
    "cycles\n(estimated)": column("profile.estimate", lambda each: format_millions(each.cycles)),
    "instructions\n(emulated)": column("profile.instructions", format_millions),
    "speed-up": column("profile.speedup", _speedup),
    "over": column("profile.speedup", attrgetter("over")),
}
_TIMING_DETAIL_COLUMNS: dict[str, Column] = {
    "load": column("profile.load_ms", format_duration),
    "first run": column("profile.first_run_ms", format_duration),
    "p90": column("profile.p90_ms", format_duration),
    "p99": column("profile.p99_ms", format_duration),
    "memory": column("profile.peak_memory_bytes", format_size),
    "runs/s on\nthreads": column("profile", _throughput),
}


def _without_empty_columns(rows: Sequence[Mapping[str, str]], text_columns: int = 1) -> TextTable:
    headings = [heading for heading in (rows[0] if rows else ()) if any(row[heading] for row in rows)]
    return TextTable(headings, [[row[heading] for heading in headings] for row in rows], text_columns)


def file_table(files: Iterable[FileReport], columns: Mapping[str, Column], text_columns: int = 1) -> TextTable:
    rows = [{"file": file.name} | {heading: cell(file) for heading, cell in columns.items()} for file in files]
    return _without_empty_columns(rows, text_columns)


def all_files(report: Report) -> list[FileReport]:
    return [report.reference, *report.files] if report.reference else report.files


def size_and_accuracy(report: Report) -> TextTable:
    return file_table(all_files(report), _FILE_COLUMNS)


def task_metrics(report: Report) -> list[TextTable]:
    """Return a table of the task's metrics against the labels, and one against the float model."""
    found = []
    for against, heading in (("labels", "against labels"), ("float", "against float")):
        rows = []
        for file in all_files(report):
            metrics = [each for each in file.accuracy.metrics if each.against == against] if file.accuracy else []
            if file.accuracy and metrics:
                cells = {name: cell for metric in metrics for name, cell in _metric_cells(metric).items()}
                rows.append({heading: file.name} | cells | (_box_cells(file.accuracy) if against == "float" else {}))
        headings = dict.fromkeys((name for row in reversed(rows) for name in row), "")
        found.append(_without_empty_columns([headings | row for row in rows]))
    return [table for table in found if table.rows]


def _metric_cells(metric: MetricValue) -> dict[str, str]:
    form = _METRIC_FORMATS.get(metric.name, ".1f")
    value = _with_interval(metric.value, metric.interval, form)
    if metric.drop is None or metric.drop_interval is None:
        return {metric.name: value}
    return {metric.name: value, f"{metric.name}\nworse by": _with_interval(metric.drop, metric.drop_interval, form)}


def _with_interval(value: float, interval: tuple[float, float], form: str) -> str:
    return f"{value:{form}}\n{interval[0]:{form}} to {interval[1]:{form}}"


def _box_cells(accuracy: Accuracy) -> dict[str, str]:
    boxes = accuracy.boxes
    return {"boxes lost": f"{boxes.lost:,} of {boxes.expected:,}", "gained": f"{boxes.gained:,}"} if boxes else {}


def weakest_classes(accuracy: Accuracy) -> TextTable:
    """Return the classes that lose the most samples against the float model, or without one against the labels."""

    def lost_samples(each: ClassRecall) -> float:
        return each.samples * ((100 if each.float_recall is None else each.float_recall) - each.recall)

    ranked = sorted(accuracy.class_recalls, key=lost_samples, reverse=True)
    rows = [
        {
            "class": each.name,
            "samples": f"{each.samples:,}",
            "float recall": "" if each.float_recall is None else _percent(each.float_recall),
            "recall": _percent(each.recall),
        }
        for each in ranked[:_CLASSES_SHOWN]
    ]
    return _without_empty_columns(rows)


def confusions(accuracy: Accuracy) -> TextTable:
    rows = [
        {
            "label → answer": f"{each.label} → {each.answer}",
            "float": "" if each.float_count is None else f"{each.float_count:,}",
            "file": f"{each.count:,}",
        }
        for each in accuracy.confusions
    ]
    return _without_empty_columns(rows)


def speed(report: Report) -> TextTable:
    """Return a row for each file that was timed, the baselines of the speed-ups included."""
    baselines = report.baselines
    if not baselines and report.reference and report.reference.profile:
        # A report of version 0.1.0 kept only the fastest float file's profile.
        baselines = [report.reference.model_copy(update={"name": "float file"})]
    return file_table([file for file in [*baselines, *report.files] if file.profile], _SPEED_COLUMNS, text_columns=2)


def layer_costs(profile: Profile) -> list[LayerCost]:
    """Return each layer's time, or on an emulator its estimated cycles."""
    if profile.estimate:
        layers = profile.estimate.layers
        return [LayerCost(each.module, each.operators, each.cycles, format_millions(each.cycles)) for each in layers]
    return [LayerCost(each.module, each.operators, each.ms, format_duration(each.ms)) for each in profile.layers]


def timing_details(report: Report) -> TextTable:
    timed = [file for file in report.files if file.profile and not file.profile.emulated]
    return file_table(timed, _TIMING_DETAIL_COLUMNS)


def _candidate_cells(candidate: Candidate) -> dict[str, str]:
    drop = "" if candidate.drop is None else f"{candidate.drop:.1f}"
    latency = "estimated latency" if candidate.latency_is_estimate else "latency"
    return {
        "size": format_size(candidate.size_bytes),
        "arena": "" if candidate.arena_bytes is None else format_size(candidate.arena_bytes),
        latency: "" if candidate.latency_ms is None else format_duration(candidate.latency_ms),
        "error": f"{candidate.error:.2g}",
        "expected drop": "failed" if candidate.faults else drop,
    }


def candidate_line(candidate: Candidate) -> str:
    figures = (f"{name} {cell}" for name, cell in _candidate_cells(candidate).items() if cell)
    return f"{candidate.setting}: {', '.join(figures)}"


def candidates(trade_off: TradeOff, every: bool) -> TextTable:
    """Return the candidates by size. Without `every`, only the chosen one and those on a Pareto front."""
    chosen = trade_off.candidates[trade_off.chosen]
    notable = [chosen, *(each for cost in trade_off.costs for each in trade_off.pareto_front(cost))]
    rows = []
    for candidate in sorted(trade_off.candidates, key=attrgetter("size_bytes")):
        if every or candidate in notable:
            name = f"{candidate.setting}\nchosen" if candidate is chosen else str(candidate.setting)
            rows.append({"candidate": name, **_candidate_cells(candidate)})
    return _without_empty_columns(rows)


def legend(report: Report) -> list[str]:
    """Say where and how the figures were measured."""
    accuracies = [file.accuracy for file in report.files if file.accuracy]
    profiles = [file.profile for file in report.files if file.profile]
    if report.cpu:
        lines = [f"On {report.target}: {summarize_cpu(report.cpu)}."]
    else:
        lines = [f"On {report.target} (emulated)." if report.target.startswith("qemu:") else f"On {report.target}."]
    if any(file.int8_share is not None for file in report.files):
        rest = "have 16-bit activations" if report.accelerator else "are in float"
        lines.append(f"The int8 share is of the multiply-accumulates. The rest {rest}.")
    if accuracies:
        lines.append(_task_sentence(report))
        samples, labelled = accuracies[0].samples, accuracies[0].labelled_samples
        with_labels = f", of which {labelled:,} have labels" if labelled not in (None, samples) else ""
        lines.append(f"Accuracy is on {samples:,} samples{with_labels}.")
        if any(accuracy.drop is not None for accuracy in accuracies):
            lines[-1] += f" Drops are points of {accuracies[0].metric}, with 95% intervals."
        if any(accuracy.drop_is_estimate for accuracy in accuracies):
            lines[-1] += " ≈ marks an estimate made without labels."
    if profiles and profiles[0].estimate:
        lines.append(_estimate_sentences(profiles[0].estimate))
    elif profiles and profiles[0].emulated:
        lines.append("The CPU was emulated. Instruction counts are not latency.")
    elif profiles:
        threads = profiles[0].threads
        lines.append(f"Latency is the median on {threads} {'thread' if threads == 1 else 'threads'}.")
    if profiles and report.accelerator:
        lines.append(f"Speeds are the target's, and say nothing of {report.accelerator}.")
    return lines


def _estimate_sentences(estimate: CycleEstimate) -> str:
    sentences = (
        f"Nothing was timed. Cycles are an estimate by {estimate.scheduling_model} model, "
        "without cache misses or mispredicted branches."
    )
    if estimate.clock_hz:
        memory = ", and the time to read the file from memory" if estimate.memory_ms else ""
        sentences += f" The estimated latency is those cycles at {estimate.clock_hz / 1e9:g} GHz{memory}."
    return sentences


def _task_sentence(report: Report) -> str:
    task = report.task
    if task is None:
        return "The task is not known: --task names it."
    sentence = f"The task is {task.name}, {_TASK_BASES[task.basis]}."
    if task.decoder:
        decoder = task.source_decoder or task.decoder
        sentence += f" Boxes are decoded by {decoder.name}, and count over a score of {task.threshold:g}."
    return sentence


def grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for key, member in dict.fromkeys(pairs):
        groups[key].append(member)
    return groups


def float_layers(file: FileReport) -> dict[str, list[str]]:
    """Return the modules that are kept in float, by reason."""
    return grouped((layer.reason, layer.module) for layer in file.layers if layer.precision == "float32")


def slow_operators(file: FileReport) -> dict[str, list[str]]:
    """Return the modules off the fast path, by operator and reason, without those kept in float on purpose."""
    planned = {module for modules in float_layers(file).values() for module in modules}
    return grouped(
        (f"{slow.operator} {slow.reason}", slow.module)
        for slow in (file.profile.slow_operators if file.profile else [])
        if slow.module not in planned or "float" not in slow.reason
    )


def notes(report: Report) -> list[str]:
    lines = list(report.notes)
    box_counts = [file.accuracy.boxes for file in report.files if file.accuracy and file.accuracy.boxes]
    if box_counts and not box_counts[0].expected:
        lines.append("the float model finds no box on these samples, so they say little: give photos with its objects")
    warnings = grouped((text, file.name) for file in report.files if file.profile for text in file.profile.warnings)
    return [*lines, *(f"{', '.join(names)}: {text}" for text, names in warnings.items())]
