"""Checks a file where a microcontroller would run it: in TFLite Micro, in Vela, and against the budget for RAM."""

from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from edgekit.data import Data
from edgekit.manifest import Manifest, Port
from edgekit.pipeline.file_model import Recorder, input_ports, predict_file
from edgekit.recipe import Recipe
from edgekit.results.microcontroller import MicroCheck
from edgekit.results.report import FileReport
from edgekit.runtimes import micro, vela
from edgekit.runtimes.arena import FORMATS_WITH_ARENA, arena_bytes
from edgekit.runtimes.conversion import from_file, to_file
from edgekit.runtimes.load import read_manifest
from edgekit.runtimes.targets import Target
from edgekit.tasks.signal import snr_db
from edgekit.units import format_size

_MICRO_ACCELERATORS = ("tflite-micro", "ethos-u")
_SAMPLES = 4

# These are heuristics. The two runtimes round differently, and a deep network amplifies that as it does its own noise.
_MIN_SNR_DB, _NOISE_MARGIN_DB = 15, 10
"""Micro is wrong under the first, and also this far under the SNR of the file itself against the float model."""
_ROUNDING_STEPS = 3
"""An output that is no further from LiteRT's is right, however faint its signal."""


@dataclass
class Checked:
    file: FileReport
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, finding: str, *, fails: bool) -> None:
        (self.failures if fails else self.notes).append(f"{self.file.name}: {finding}")


def check_for_microcontroller(file: FileReport, path: Path, recipe: Recipe, data: Data, device: Target) -> Checked:
    """Return the file's report with what the recipe asks to be measured. A few samples of `data` are run."""
    checked, manifest = Checked(file.model_copy()), read_manifest(path)
    if manifest.format == "tflite" and recipe.is_for_micro:
        _check_in_micro(checked, path, manifest, recipe, data, device)
        if recipe.strict and not manifest.open_sizes:
            _check_in_vela(checked, path, is_required=recipe.accelerator == "ethos-u")
    elif recipe.max_ram and manifest.format in FORMATS_WITH_ARENA:
        checked.file.arena_bytes = arena_bytes(path, manifest.format)
    elif recipe.max_ram:
        checked.add("--max-ram does not apply to it, as ONNX Runtime has no arena of a set size", fails=False)

    arena = checked.file.arena_bytes
    if recipe.max_ram and arena and arena > recipe.max_ram:
        miss = f"its arena has {arena:,} bytes, more than the {recipe.max_ram:,} allowed"
        checked.add(f"{miss}. It shrinks with {', '.join(_ways_to_less_ram(manifest, recipe))}", fails=True)
    return checked


def with_microcontroller_figures(file: FileReport, path: Path, manifest: Manifest) -> Checked:
    """Measure a file whose recipe is not known, if it looks made for a microcontroller: all int8, its inputs too."""
    checked = Checked(file.model_copy())
    takes_integers = all(port.dtype != "float32" for port in manifest.inputs)
    if manifest.format == "tflite" and file.int8_share == 1 and takes_integers and not manifest.open_sizes:
        try:
            if micro.has_micro():
                _record(checked.file, micro.run_in_micro(path))
        except micro.MicroError as error:
            checked.add(str(error), fails=False)
        _check_in_vela(checked, path, is_required=False)
    return checked


def _check_in_micro(
    checked: Checked, path: Path, manifest: Manifest, recipe: Recipe, data: Data, device: Target
) -> None:
    """A strict file may be meant for an NPU, so only other options make it a failure that Micro cannot load it."""
    is_required = recipe.max_ram is not None or recipe.accelerator in _MICRO_ACCELERATORS
    if not (micro.has_micro() or manifest.open_sizes):
        checked.add(f"it was not checked for microcontrollers, and its arena is unknown. {micro.MISSING}", fails=False)
        return
    try:
        micro.check_sizes(manifest)
        with device.open(path) as in_litert:
            calls = Recorder(in_litert, keep_inputs=True)
            for batch in islice(data.batches(_samples_in_a_call(manifest)), _SAMPLES):
                predict_file(calls, data.preprocessing, batch.inputs)
        run = micro.run_in_micro(path, [list(map(to_file, manifest.inputs, each)) for each in calls.inputs])
    except micro.MicroError as error:
        checked.add(str(error) + ("" if recipe.strict else f". {micro.TRY_STRICT}"), fails=is_required)
        return

    for fault in _compare_with_litert(_record(checked.file, run), run, calls, checked.file, path):
        checked.add(fault, fails=is_required or recipe.accelerator is None)


def _samples_in_a_call(manifest: Manifest) -> int:
    shape = input_ports(manifest)[0].shape
    return shape[0] if shape and min(shape) > 0 else 1


def _record(file: FileReport, run: micro.MicroRun) -> MicroCheck:
    file.arena_bytes = run.arena_bytes
    file.micro = MicroCheck(
        runtime=micro.micro_version(), activation_bytes=run.activation_bytes, samples=len(run.outputs)
    )
    return file.micro


def _compare_with_litert(
    check: MicroCheck, run: micro.MicroRun, calls: Recorder, file: FileReport, path: Path
) -> list[str]:
    """Put the outcome into `check`, and return a sentence for each output that is wrong."""
    own_snr_db = min((each.snr_db for each in file.accuracy.outputs), default=0) if file.accuracy else 0
    least_snr_db = min(_MIN_SNR_DB, own_snr_db - _NOISE_MARGIN_DB)
    faults, ratios = [], []
    for index, (port, step) in enumerate(zip(calls.manifest.outputs, micro.output_steps(path), strict=True)):
        if not _holds_reals(port):  # one tie that falls the other way changes an index by any amount
            continue
        actual = np.concatenate([from_file(port, outputs[index]).ravel() for outputs in run.outputs])
        expected = np.concatenate([outputs[index].ravel() for outputs in calls.outputs[: len(run.outputs)]])
        error = np.nan_to_num(actual - expected, nan=np.inf).astype(float)
        ratios.append(float(snr_db(np.square(expected, dtype=float).sum(), np.square(error).sum())))
        if ratios[-1] < least_snr_db and np.abs(error).max() > (_ROUNDING_STEPS + 0.5) * step:
            faults.append(
                f"TFLite Micro runs it wrongly: `{port.name}` differs from LiteRT's by up to "
                f"{np.abs(error).max():.3g}, with an SNR of {ratios[-1]:.1f} dB"
            )
    check.snr_db, check.is_wrong = min(ratios, default=None), bool(faults)
    return faults


def _holds_reals(port: Port) -> bool:
    return port.dtype == "float32" or port.scale is not None


def _check_in_vela(checked: Checked, path: Path, is_required: bool) -> None:
    if vela.vela_version() is None:
        if is_required:
            checked.add(f"it was not compiled for the NPU. {vela.MISSING}", fails=False)
        return
    try:
        checked.file.npu = vela.compile_in_vela(path)
    except vela.VelaError as error:
        checked.add(str(error), fails=is_required)


def _ways_to_less_ram(manifest: Manifest, recipe: Recipe) -> list[str]:
    ways = [] if recipe.strict or recipe.precision != "int8" else ["--strict"]
    if recipe.precision != "int8":
        ways.append("--precision int8")
    float_inputs = [port for port in manifest.inputs if port.dtype == "float32"]
    if float_inputs and manifest.format == "tflite" and not manifest.open_sizes:  # only its arena holds the ports
        size = sum(4 * abs(int(np.prod(port.shape))) for port in float_inputs)
        ways.append(f"--input int8 (its float input takes {format_size(size)})")
    if manifest.open_sizes:
        ways.append("a narrower range in --input-shape")
    return [*ways, "a smaller input, or fewer channels, which `optimize` can search for"]
