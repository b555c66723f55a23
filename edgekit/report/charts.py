"""The geometry of the page's charts. Positions are percentages of the plot, from its left and top."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from edgekit.report import tables
from edgekit.results.accuracy import Accuracy
from edgekit.results.report import FileReport, Report
from edgekit.results.tradeoff import Candidate, TradeOff

_LEAST_ERROR = 1e-6
_AGREEMENT = "Agreement (%)"
_SIZE = "size (MB)"
_ACCURACIES: dict[str, Callable[[Accuracy], float | None]] = {
    "Top-1 (%)": lambda accuracy: accuracy.top1,
    _AGREEMENT: lambda accuracy: accuracy.agreement,
    "Signal to noise (dB)": lambda accuracy: accuracy.worst_snr_db,
}
_COSTS: dict[str, Callable[[FileReport], float | None]] = {
    "latency (ms)": lambda file: file.profile.median_ms if file.profile else None,
    "estimated cycles (M)": lambda file: (
        file.profile.estimate.cycles / 1e6 if file.profile and file.profile.estimate else None
    ),
    "emulated instructions (M)": lambda file: (
        (file.profile.instructions or 0) / 1e6 if file.profile and not file.profile.estimate else None
    ),
    _SIZE: lambda file: file.size_bytes / 1e6,
}


@dataclass
class Axis:
    ticks: list[float]

    @classmethod
    def covering(cls, low: float, high: float) -> "Axis":
        """Return an axis with about four ticks at round numbers."""
        least_spacing = (high - low) / 4
        power = 10 ** math.floor(math.log10(least_spacing))
        spacing = next(digit * power for digit in (1, 2, 5, 10, 20) if digit * power >= least_spacing)
        return cls([index * spacing for index in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)])

    def place(self, value: float) -> float:
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


@dataclass
class Point:
    series: int
    """The file's row in the table of size and accuracy."""
    name: str
    x: float
    y: float


@dataclass
class Scatter:
    title: str
    x: Axis
    y: Axis
    points: list[Point]
    float_level: float | None


def accuracy_charts(report: Report) -> list[Scatter]:
    """Chart the best measure of accuracy that the files have, against each cost that they have."""
    for title, measure in (_task_measures(report) | _ACCURACIES).items():
        scores = [measure(file.accuracy) if file.accuracy else None for file in tables.all_files(report)]
        if any(score is not None for score in scores[bool(report.reference) :]):
            if report.reference and title == _AGREEMENT:
                scores[0] = 100
            return list(filter(None, (_scatter(report, title, scores, cost) for cost in _COSTS)))
    return []


def _task_measures(report: Report) -> dict[str, Callable[[Accuracy], float | None]]:
    """A drop is on one scale for all tasks, which their own metrics are not."""
    accuracy = next((file.accuracy for file in report.files if file.accuracy and file.accuracy.metrics), None)
    if accuracy is None or accuracy.drop is None:
        return {}
    title = f"{'Estimated drop' if accuracy.drop_is_estimate else 'Drop'} in {accuracy.metric}"
    return {title: lambda each: each.drop or 0}


def _scatter(report: Report, title: str, scores: list[float | None], cost: str) -> Scatter | None:
    points = []
    for series, (file, score) in enumerate(zip(tables.all_files(report), scores, strict=True)):
        x = _COSTS[cost](file)
        # The source model itself is never timed: its profile is that of its fastest float file.
        name = "fastest float file" if file is report.reference and cost != _SIZE else file.name
        if x and score is not None and math.isfinite(score):
            points.append(Point(series, name, x, score))
    if not points:
        return None
    known = [score for score in scores if score is not None and math.isfinite(score)]
    # A point of margin keeps a difference within the noise from filling the whole plot.
    low, high = min(known) - 1, max(known) + 1
    y = Axis.covering(max(low, 0), min(high, 100)) if "%" in title else Axis.covering(low, high)
    x_axis = Axis.covering(0, 1.05 * max(point.x for point in points))
    return Scatter(f"{title} against {cost}", x_axis, y, points, scores[0] if report.reference else None)


@dataclass
class Curve:
    """Candidates' error against one cost. The error's axis is in powers of ten."""

    title: str
    x: Axis
    y: Axis
    points: list[Point]
    """Series 1 is the chosen one."""
    front: list[Point]
    budget: float | None


def trade_off_curves(trade_off: TradeOff) -> list[Curve]:
    return [_curve(trade_off, cost, limit) for cost, limit in trade_off.costs.items()]


def _curve(trade_off: TradeOff, cost: str, limit: float | None) -> Curve:
    latency = "estimated latency" if any(each.latency_is_estimate for each in trade_off.candidates) else "latency"
    axes = {"size_bytes": (_SIZE, 1e6), "latency_ms": (f"{latency} (ms)", 1), "arena_bytes": ("arena (kB)", 1e3)}
    title, unit = axes[cost]

    def point(candidate: Candidate) -> Point:
        chosen = candidate is trade_off.candidates[trade_off.chosen]
        power = math.log10(min(max(candidate.error, _LEAST_ERROR), 1 / _LEAST_ERROR))
        return Point(int(chosen), tables.candidate_line(candidate), getattr(candidate, cost) / unit, power)

    points = sorted(map(point, trade_off.candidates), key=lambda each: each.series)
    low, high = math.floor(min(each.y for each in points) - 0.1), math.ceil(max(each.y for each in points) + 0.1)
    budget = limit and limit / unit
    x = Axis.covering(0, 1.05 * max(budget or 0, *(each.x for each in points)))
    front = [*map(point, trade_off.pareto_front(cost))]
    return Curve(f"Error against {title}", x, Axis([*range(low, high + 1)]), points, front, budget)


@dataclass
class Bar:
    module: str
    value: float
    text: str
    tag: str
    share: float = 0
    length: float = 0
    """In percent of the longest bar."""


def _scaled(bars: list[Bar]) -> list[Bar]:
    values = [max(bar.value, 0) if math.isfinite(bar.value) else 0 for bar in bars]
    total, longest = sum(values) or 1, max(values, default=0) or 1
    for bar, value in zip(bars, values, strict=True):
        bar.value, bar.share, bar.length = value, 100 * value / total, round(100 * value / longest, 1)
    return bars


def time_bars(file: FileReport) -> list[Bar]:
    if not file.profile:
        return []
    tags = {module: "float" for modules in tables.float_layers(file).values() for module in modules}
    tags |= {module: "slow path" for modules in tables.slow_operators(file).values() for module in modules}
    layers = tables.layer_costs(file.profile)
    return _scaled([Bar(layer.module, layer.value, layer.text, tags.get(layer.module, "")) for layer in layers])


def error_bars(file: FileReport) -> list[Bar]:
    return _scaled(
        [
            Bar(layer.module, layer.error, f"{layer.error:.2g}", "float" if layer.precision == "float32" else "")
            for layer in file.layers
        ]
    )
