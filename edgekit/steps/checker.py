"""Runs an export's files on the target beside the PyTorch model, and says whether they hold up."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekit.data import Data, IndexedData
from edgekit.report.accuracy import Accuracy
from edgekit.report.schema import FileReport, Report
from edgekit.runtimes.load import read_manifest
from edgekit.runtimes.ports import nest
from edgekit.runtimes.profiler import profile_files
from edgekit.runtimes.targets import Target
from edgekit.steps.build import Build, Built
from edgekit.steps.compare import Reference, compare, file_inputs, judge, looks_like_classifier
from edgekit.steps.reference import describe_file
from edgekit.steps.subject import Subject

Metric = Callable[[Callable[..., Any]], float]
"""Takes something that is called like `edgekit.load`'s result, and scores it in points. Higher is better."""

_FLOAT_SNR_DB = 60.0
_WORST_LAYERS = 5


@dataclass
class Checker:
    subject: Subject
    build: Build
    device: Target
    metric: Metric | None
    original: Build | None = None
    """Where `build` is of a changed model, that of `subject` itself."""

    def __post_init__(self) -> None:
        shapes = [self.build.graph[x].shape for x in self.build.graph.outputs.values()]
        self.classes = shapes[0][1] if looks_like_classifier(shapes) else None
        self._max_drop = self.build.recipe.max_drop
        self.float_score = self.metric(self._run_float) if self.metric else 0.0

    def within_budget(self, path: Path, samples: IndexedData) -> bool:
        assert self._max_drop is not None
        if self.metric:
            return self.metric_drop(path) <= self._max_drop
        accuracy = self._compare([path], samples)[1][path.name]
        # Other samples will judge the file, so it must hold with about one standard error to spare.
        spare = (accuracy.drop_interval[1] - (accuracy.drop or 0)) / 2 if accuracy.drop_interval else 0
        return not judge(path.name, accuracy, self._max_drop - spare)

    def report(self, built: list[Built], data: Data, reference: Reference | None = None) -> Report:
        own, accuracies = self._compare([each.runnable for each in built], data, reference)
        report = Report(model=self.subject.name, target=self.device.name, cpu=self.device.cpu())
        report.reference = self.subject.describe().model_copy(update={"accuracy": own})
        for each in built:
            file = describe_file(each.path.name, each.path, read_manifest(each.path))
            file.accuracy, file.layers = accuracies[file.name], each.layers
            report.files.append(file)
            failures = self._failures(each.runnable, file.accuracy, report.notes)
            report.failures += failures + (_worst_layers(file) if failures else [])
            if each.twin:
                report.notes.append(
                    f"{file.name} was not run, as {self.device.name} lacks its CPU. Its accuracy is that of the same "
                    "model compiled for this one, which gives the same bits; --target checks and times the file itself"
                )
        self._time([each.path for each in built if not each.twin], report)
        return report

    def _failures(self, path: Path, accuracy: Accuracy, notes: list[str]) -> list[str]:
        recipe = self.build.recipe
        failures = judge(path.name, accuracy, None if self.metric else self._max_drop)
        if recipe.precision == "float32" and not recipe.storage and recipe.input == "float32" and not self.original:
            inexact = [output for output in accuracy.outputs if output.snr_db < _FLOAT_SNR_DB]
            failures += [f"{path.name}: `{o.name}` differs from PyTorch's by up to {o.max_abs:.3g}" for o in inexact]
        if self.metric and self._max_drop is not None:
            drop = self.metric_drop(path)
            finding = f"{path.name}: your metric drops by {drop:.3g} points from {self.float_score:.4g}"
            if drop <= self._max_drop:
                notes.append(f"{finding}, on the data that chose its precision")
            else:
                failures.append(f"{finding}, more than the {self._max_drop:g} allowed")
        return failures

    def _compare(
        self, paths: list[Path], data: Data, reference: Reference | None = None
    ) -> tuple[Accuracy, dict[str, Accuracy]]:
        reference = reference or self.subject.predict
        with ExitStack() as stack:
            runs = {path.name: stack.enter_context(self.device.open(path)) for path in paths}
            return compare(runs, data, reference, classifier=bool(self.classes), labels=self.build.labels)

    def _time(self, paths: list[Path], report: Report) -> None:
        """int8 files take turns with float files of the same formats, which are then deleted."""
        if not paths:
            return
        recipe = self.build.recipe
        stock = [format for format in recipe.to if format != "native"]
        with tempfile.TemporaryDirectory() as folder:
            formats = (stock or recipe.to) if recipe.precision == "int8" else []
            floats = [(self.original or self.build).plain_float(format, Path(folder)) for format in formats]
            names = [path.name for path in paths] + [f"float {format}" for format in formats]
            profiles = profile_files(paths + floats, self.device, names=names, per_layer=not recipe.fast)
        for file in report.files:
            file.profile = dict(zip(names, profiles, strict=True)).get(file.name)
        if report.reference and floats:
            fastest = min(profiles[len(paths) :], key=lambda p: p.median_ms or p.instructions or 0)
            report.reference.profile = fastest.model_copy(update={"speedup": None, "slow_operators": []})
            report.notes.append(f"the float model's speed is that of its own file in {fastest.runtime}")

    def _run_float(self, *inputs: Any) -> Any:
        return nest(self.build.graph.structure, self.subject.predict(inputs))

    def metric_drop(self, path: Path) -> float:
        assert self.metric is not None
        with self.device.open(path) as run:
            return self.float_score - self.metric(lambda *inputs: run(*file_inputs(run.manifest, inputs, None)))


def _worst_layers(file: FileReport) -> list[str]:
    worst = sorted((layer for layer in file.layers if layer.error > 0), key=lambda layer: -layer.error)[:_WORST_LAYERS]
    return [f"{file.name}: most error comes from {', '.join(layer.module for layer in worst)}"] if worst else []
