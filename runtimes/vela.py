"""Compiles a TFLite file for Arm's Ethos-U with Vela, to see what runs on that NPU."""

import csv
import importlib.metadata
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from edgekit.results.microcontroller import NpuCheck
from edgekit.results.profile import SlowOperator
from edgekit.runtimes.child import ChildError, run_python

if TYPE_CHECKING:
    from edgekit.exporters.readers.tflite_reader import SubgraphOperator, TfliteSubgraph

MISSING = "Vela is not installed: edgekit's `ethos-u` extra has it"

_NPU = "ethos-u55-256"
"""Vela's default. The U65 takes the same operators, and the U85 more."""
_NOT_A_CAUSE = re.compile(r"Warning|Reason")
_REASON = re.compile(r"^Warning .*ofm: '(.*)'\nReason: (.*)", re.MULTILINE)


class VelaError(ChildError):
    action = "Vela cannot compile it"


def vela_version() -> str | None:
    """Return None where it is not installed."""
    try:
        return f"Vela {importlib.metadata.version('ethos-u-vela')}"
    except importlib.metadata.PackageNotFoundError:
        return None


def compile_in_vela(path: Path) -> NpuCheck:
    """The compiled file is the truth: the operators that are still in it are those of the CPU."""
    from edgekit.exporters.readers.tflite_reader import TfliteReader  # it needs LiteRT

    with tempfile.TemporaryDirectory() as folder:
        options = ["--accelerator-config", _NPU, "--optimise", "Size", "--output-dir", folder]
        log = run_python(["-m", "ethosu.vela", str(path.absolute()), *options], VelaError, _NOT_A_CAUSE)
        (compiled_path,), (summary_path,) = Path(folder).glob("*.tflite"), Path(folder).glob("*.csv")
        compiled, flash_bytes = TfliteReader(compiled_path).subgraphs, compiled_path.stat().st_size
        (summary,) = csv.DictReader(summary_path.read_text(errors="replace").splitlines())

    source = TfliteReader(path).subgraphs
    modules = {_output_name(graph, each): each.module for graph in source for each in graph.operators}
    reasons = dict(_REASON.findall(log))
    on_cpu = [
        SlowOperator(module=modules.get(name) or name, operator=each.name, reason=reasons.get(name, "no reason given"))
        for graph in compiled
        for each in graph.operators
        if each.name != "CUSTOM"  # which stands for a run of operators on the NPU
        for name in [_output_name(graph, each)]
    ]
    macs = _macs(source)
    return NpuCheck(
        compiler=vela_version() or "Vela",
        npu=_NPU,
        operators=sum(len(graph.operators) for graph in source),
        cpu_operators=on_cpu,
        mac_share=1 - _macs(compiled) / macs if macs else None,
        sram_bytes=round(1024 * float(summary["sram_memory_used"])),
        flash_bytes=flash_bytes,
    )


def _output_name(graph: "TfliteSubgraph", operator: "SubgraphOperator") -> str:
    return (graph.tensors[operator.output].name or b"").decode(errors="replace")


def _macs(graphs: list["TfliteSubgraph"]) -> int:
    return sum(work.macs or 0 for graph in graphs for work in graph.layer_work(runs=1))
