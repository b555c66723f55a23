"""Driving LiteRT's `benchmark_model`. Its flags and output are those of tflite/tools/benchmark in LiteRT's source."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgekit.errors import InputError
from edgekit.manifest import Manifest
from edgekit.runtimes import ports
from edgekit.runtimes.harness.tflite_engine import TFLiteEngine, outside_xnnpack
from edgekit.runtimes.targets.base import ColdStart
from edgekit.runtimes.targets.connection import Process
from edgekit.runtimes.targets.shell import Shell, ShellEngine

RUNTIME = "LiteRT's benchmark_model"

_DONE = "edgekit-status"
_NUMBER = r"(\d[\d.e+]*)"
# The tool runs in the background, so that the shell notices at once when its input ends.
_SERVE = (
    "while read -r flags; do (sh -c 'echo $$ >pid; exec \"$@\"' sh {launcher} ./benchmark_model $flags 2>&1; "
    f"status=$?; : >pid; echo; echo {_DONE} $status) & done"
)


@contextlib.contextmanager
def open_benchmark(shell: Shell, tool: Path, path: Path, manifest: Manifest, threads: int) -> Iterator[ShellEngine]:
    files = {"benchmark_model": tool.read_bytes(), "model.tflite": path.read_bytes()}
    with shell.run_beside(files, _SERVE.format(launcher=shell.launcher)) as process:
        yield _Benchmark(process, shell.timeout, path, manifest, threads)


class _Benchmark(ShellEngine):
    runtime = RUNTIME
    times_each_run = False

    def __init__(self, process: Process, timeout: float, path: Path, manifest: Manifest, threads: int) -> None:
        self._process, self._timeout, self._path, self._threads = process, timeout, path, threads
        self.manifest, self.input_shapes = manifest, [list(ports.single_shape(port)) for port in manifest.inputs]

    def _benchmark(self, **flags: object) -> str:
        fixed = {"graph": "model.tflite", "num_threads": self._threads, "use_xnnpack": "true", "warmup_min_secs": 0}
        lines = []
        with self._process.exchange(self._timeout, f"running {self._path}"):
            self._process.send(
                " ".join(f"--{name}={value}" for name, value in (fixed | flags).items()).encode() + b"\n"
            )
            while not (line := self._process.output.readline().decode(errors="replace")).startswith(_DONE):
                if not line:
                    raise EOFError
                lines.append(line)
        output = "".join(lines)
        if (status := line.split()[1]) != "0":
            raise self._problem(f"ended with status {status}", output)
        return output

    def _problem(self, what: str, output: str) -> InputError:
        reason = f"{self._process.name}, running {self._path}: benchmark_model {what}"
        return InputError("\n  ".join([reason, *output.strip().splitlines()[-4:]]))

    def _timings_ms(self, output: str) -> list[float]:
        """Of loading, the first run and the average run."""
        pattern = rf"timings in us: Init: {_NUMBER}, First inference: {_NUMBER}, .*Inference \(avg\): {_NUMBER}"
        if found := re.search(pattern, output):
            return [float(microseconds) / 1000 for microseconds in found.groups()]
        raise self._problem("printed no timings", output)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        raise InputError(
            f"{self._process.name} can only profile TFLite files: benchmark_model loads the model anew for each input. "
            "Check their accuracy with --target qemu:cortex-a76"
        )

    def first_run(self) -> ColdStart:
        output = self._benchmark(num_runs=1, min_secs=0)
        load_ms, first_ms, _ = self._timings_ms(output)
        mebibytes = re.search(rf"Memory footprint delta .* overall={_NUMBER}", output)
        return ColdStart(load_ms, first_ms, round(float(mebibytes[1]) * 2**20) if mebibytes else None)

    def take_turn(self, seconds: float) -> list[float]:
        output = self._benchmark(warmup_runs=2, num_runs=3, min_secs=seconds)
        average_ms = self._timings_ms(output)[2]
        medians = re.findall(r" median=(\d+)", output)  # of the warm-up, then of the runs. Older builds print none.
        return [int(medians[-1]) / 1000 if medians else average_ms]

    def _kernels(self, runs: int) -> list[dict[str, Any]]:
        """The table in run order, as `harness.litert_profiler.profile_operators` gives it."""
        output = self._benchmark(num_runs=runs, min_secs=0, enable_op_profiling="true")
        table = output.partition("for Regular Benchmark Runs:")[2].partition(" Run Order ")[2].partition("\n\n")[0]
        rows = [[cell.strip() for cell in line.split("\t")[1:]] for line in table.splitlines()[1:]]
        if not rows or "[avg ms]" not in rows[0]:
            raise self._problem("printed no table of operators", output)
        kernels = []
        for row in rows[1:]:
            if node := re.fullmatch(r"(?:\[.*\]:(\d+))|Delegate/.*", row[-1]):
                index = int(node[1]) if node[1] else None
                kernels.append({"operator": row[0], "node": index, "ms": float(row[rows[0].index("[avg ms]")])})
        return kernels

    def time_layers(self, runs: int) -> list[dict[str, Any]]:
        # The table names XNNPACK's kernels but not their nodes. The file does, and the LiteRT here can read it.
        return TFLiteEngine(str(self._path), 1, {}).name_kernels(self._kernels(runs))

    def slow_operators(self) -> list[dict[str, str]]:
        return outside_xnnpack(step for step in self.time_layers(1) if step["node"] is not None)
