"""Accuracy and size of the int8 files on the `val` photos, beside edgekit's float ONNX file of the same model."""

import tempfile
from pathlib import Path

import numpy as np
from models import FILES, MODELS, Workspace
from tables import ACCURACY, ROBUSTNESS, Results
from timing import open_file

import edgekit
from edgekit.data import Preprocessing, open_data
from edgekit.pipeline.compare import compare

INT8_FILES = [label for label in FILES if "float" not in label and label != "OpenVINO, edgekit's int8"]
FLOAT_FILE = "float/model.onnx"


class OpenVinoRunner:
    """Runs an OpenVINO file one sample at a time, behind the interface of `edgekit.load`'s result."""

    def __init__(self, path: Path, manifest) -> None:
        self.manifest = manifest
        self._input_buffer = np.zeros(np.abs(manifest.inputs[0].shape), np.float32)
        self._run = open_file(path, self._input_buffer, 1, in_openvino=True)

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        outputs = []
        for sample in inputs[0]:
            self._input_buffer[0] = sample
            outputs.append(self._run().copy())
        return [np.concatenate(outputs)]


def _test_photos(workspace: Workspace, manifest):
    return open_data(workspace.photos / "val", Preprocessing.model_validate(manifest.preprocessing), manifest.labels)


def _accuracy_cells(accuracy) -> list[str]:
    return [f"{accuracy.top1:.1f}", f"{accuracy.agreement:.1f}", f"{accuracy.kl:.4f}"]


def _megabytes(path: Path) -> str:
    size_bytes = path.stat().st_size
    if path.suffix == ".xml":  # OpenVINO keeps the weights in a second file
        size_bytes += path.with_suffix(".bin").stat().st_size
    return f"{size_bytes / 1e6:.2f}"


def measure_accuracy(workspace: Workspace) -> Results:
    rows = []
    for model in workspace.models:
        if not MODELS[model].pretrained:
            continue
        folder = workspace.files_of(model)
        reference = edgekit.load(folder / FLOAT_FILE)
        runs = {}
        for label in INT8_FILES:
            path = folder / FILES[label]
            runs[label] = OpenVinoRunner(path, reference.manifest) if path.suffix == ".xml" else edgekit.load(path)
        compared = compare(runs, _test_photos(workspace, reference.manifest), reference.run)
        rows.append([model, "Float", _megabytes(folder / FLOAT_FILE), f"{compared.reference.top1:.1f}", "", ""])
        for label in INT8_FILES:
            rows.append(["", label, _megabytes(folder / FILES[label]), *_accuracy_cells(compared.files[label])])
    yield ACCURACY, rows


def measure_robustness(workspace: Workspace) -> Results:
    """Measure files calibrated on few photos, and files calibrated on a quarter of the `val` photos."""
    rows = []
    for model in workspace.models:
        if not model.startswith("MobileNetV3"):
            continue
        reference = workspace.files_of(model) / FLOAT_FILE
        val = _test_photos(workspace, edgekit.load(reference).manifest)
        calib = open_data(workspace.photos / "calib", val.preprocessing)
        is_fourth = np.arange(len(val)) % 4 == 0
        cases = {
            "32 photos": (calib[::7][:32], val),
            "250 other photos": (val[np.flatnonzero(is_fourth)], val[np.flatnonzero(~is_fourth)]),
        }
        for case, (calibration_photos, test_photos) in cases.items():
            with tempfile.TemporaryDirectory() as out:
                edgekit.export(MODELS[model].name, calibration_photos, out, "onnx,tflite")
                report = edgekit.validate(out, test_photos, reference)
            rows += [[model, case, file.name, *_accuracy_cells(file.accuracy)] for file in report.files]
    yield ROBUSTNESS, rows
