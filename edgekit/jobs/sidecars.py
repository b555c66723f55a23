"""What an app needs beside the model files: labels, the preprocessing, and a script that runs them."""

import json
from pathlib import Path

from edgekit.manifest import Format, Manifest
from edgekit.runtimes.harness.engine import engine_class
from edgekit.standalone.bundle import bundle

_FILES: dict[Format, str] = {"onnx": "model.onnx", "tflite": "model.tflite", "native": "model.so"}


def write_sidecars(folder: Path, manifest: Manifest) -> None:
    """Call it on a staged folder, after the model files are in it: `run.py` gets the code for their formats."""
    if manifest.labels:
        lines = (" ".join(label.splitlines()) for label in manifest.labels)  # a line break would shift the rest
        (folder / "labels.txt").write_text("".join(f"{line}\n" for line in lines), "utf-8")
    if manifest.preprocessing:
        (folder / "preprocessing.json").write_text(json.dumps(manifest.preprocessing, indent=2) + "\n", "utf-8")
    engines = {
        name: engine_class(name) for name, file in _FILES.items() if name == manifest.format or (folder / file).exists()
    }
    table = "{" + ", ".join(f'"{name}": {engine.__name__}' for name, engine in engines.items()) + "}"
    script = bundle("edgekit.standalone.run", [engine.__module__ for engine in engines.values()], {"ENGINES": table})
    (folder / "run.py").write_text(script, "utf-8")
