"""The sentence that a result starts with."""

from dataclasses import dataclass
from typing import Literal

from edgekit.results.diagnosis import Diagnosis
from edgekit.results.pruning import Pruning
from edgekit.results.report import Report
from edgekit.results.result import Result
from edgekit.results.search import Search
from edgekit.results.training import Training
from edgekit.units import format_duration, format_millions


@dataclass(frozen=True)
class Verdict:
    status: Literal["PASSED", "FAILED", "DONE"]
    """DONE is for a job that checked nothing."""
    sentences: list[str]


def verdict_of(result: Result) -> Verdict:
    if result.failures:
        return Verdict("FAILED", result.failures)
    match result:
        case Report():
            return _of_report(result)
        case Search(export=Report() as report, training=Training(val_top1=float(top1))):
            # No check is about the network's own accuracy, which is what the search was for.
            file = report.files[0].name
            meets = "is estimated to meet" if result.latency_is_estimate else "meets"
            return Verdict("PASSED", [f"{file} {meets} the latency budget, and the network's top-1 is {top1:.1f}%"])
        case Pruning(accuracy=None):
            return Verdict("DONE", [f"{result.model} was compressed, and its accuracy was not checked"])
        case Pruning(accuracy=accuracy) if accuracy:
            return Verdict(
                "PASSED", [f"the compressed {result.model} holds every check on {accuracy.samples:,} samples"]
            )
        case Training(val_top1=float(top1)):
            return Verdict("DONE", [f"{result.model} has a top-1 of {top1:.2f}% on --val"])
        case Training():
            return Verdict("DONE", [f"{result.model} was trained for {result.history.steps:,} steps"])
        case Diagnosis():
            return Verdict("PASSED", [f"{result.target} can run exported files"])
    return Verdict("DONE", [])


def _of_report(report: Report) -> Verdict:
    accuracies = [file.accuracy for file in report.files if file.accuracy]
    if accuracies:
        files = f"{report.files[0].name} holds" if len(report.files) == 1 else f"all {len(report.files)} files hold"
        checks = "every check and budget" if report.trade_off else "every check"
        sentence = f"{files} {checks} for {report.model}, on {accuracies[0].samples:,} samples"
        trade_off = report.trade_off
        if trade_off and trade_off.max_latency_ms and trade_off.candidates[trade_off.chosen].latency_is_estimate:
            sentence += ", though its latency is an estimate"
        npu = report.files[0].npu
        if report.accelerator == "ethos-u" and npu and npu.cpu_operators:
            sentence += f", but the NPU leaves {len(npu.cpu_operators)} of its {npu.operators} operators to the CPU"
        return Verdict("PASSED", [sentence])

    profiles = {file.name: file.profile for file in report.files if file.profile}
    if not profiles:
        return Verdict("DONE", [])
    name = min(profiles, key=lambda name: profiles[name].cost)
    median_ms, estimate, instructions = profiles[name].median_ms, profiles[name].estimate, profiles[name].instructions
    if median_ms is not None:
        cost = f"takes {format_duration(median_ms)}"
    elif estimate:
        at_rate = f" and {format_duration(estimate.ms)}" if estimate.ms else ""
        cost = f"takes an estimated {format_millions(estimate.cycles)} cycles{at_rate}"
    elif instructions is not None:
        cost = f"takes {format_millions(instructions)} emulated instructions"
    else:
        return Verdict("DONE", [f"the files run on {report.target}"])
    least = f", the least of the {len(profiles)} files" if len(profiles) > 1 else ""
    return Verdict("DONE", [f"{name} {cost}{least}"])
