"""The models of the benchmark, and everyone's files of them."""

import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

import edgekit
from edgekit.data import Preprocessing, open_data
from edgekit.models import resolve, settle

ALL_INT8 = edgekit.Recipe(layers=[{"pattern": "*", "precision": "int8"}])
FORMATS = ["onnx", "tflite", "native"]

CONTESTANTS = {
    "edgekit native": "int8/model.so",
    "ONNX Runtime, edgekit's int8": "int8/model.onnx",
    "LiteRT, edgekit's int8": "int8/model.tflite",
    "OpenVINO, edgekit's int8": "int8/model.onnx",
    "ONNX Runtime, int8": "peer-int8.onnx",
    "LiteRT, int8": "peer-int8.tflite",
    "OpenVINO, int8": "peer-int8.xml",
    "ONNX Runtime, edgekit's float": "float/model.onnx",
    "LiteRT, edgekit's float": "float/model.tflite",
    "ONNX Runtime, float": "peer-float.onnx",
    "LiteRT, float": "peer-float.tflite",
    "OpenVINO, float": "peer-float.xml",
}


@dataclass(frozen=True)
class Entry:
    model: str
    trained: bool = False
    side: int = 224
    options: dict = field(default_factory=dict)


HEADLINE = {
    "MobileNetV2": Entry("mobilenet_v2", trained=True),
    "MobileNetV3-Large": Entry("mobilenet_v3_large", trained=True),
    "MobileNetV3-Small": Entry("mobilenet_v3_small", trained=True),
    "GhostNet": Entry("ghostnet"),
    "ShuffleNetV2": Entry("shufflenet_v2"),
}
ENTRIES = HEADLINE | {
    "MobileNetV1": Entry("mobilenet_v1"),
    "MobileNeXt": Entry("mobilenext"),
    "ResNet-18": Entry("timm:resnet18.a1_in1k", trained=True),
    "MnasNet-A1, 192 px": Entry("timm:semnasnet_100", side=192),
    "MobileNetV2 0.5, 160 px": Entry("mobilenet_v2", side=160, options={"width": 0.5}),
}


def load(entry: Entry, photos: Path) -> tuple[torch.nn.Module, Preprocessing, np.ndarray]:
    """The module, its preprocessing, and calibration samples: few for random weights, which only speed is read from."""
    if entry.trained:
        source = resolve(entry.model)
        assert not source.random_weights and source.preprocessing, source.notes
        return (
            source.module,
            source.preprocessing,
            open_data(photos / "calib", source.preprocessing).take(slice(250)).inputs[0],
        )
    torch.manual_seed(0)
    if entry.model.startswith("timm:"):
        import timm

        module = timm.create_model(entry.model.removeprefix("timm:"))
    else:
        module = edgekit.models.create(entry.model, **entry.options)
    preprocessing = Preprocessing(size=(entry.side, entry.side), resize=entry.side * 8 // 7)
    samples = open_data(photos / "calib", preprocessing).take(slice(0, 250, 8)).inputs[0]
    return settle(module, [samples]), preprocessing, samples


def make_files(entry: Entry, folder: Path, photos: Path, peers_python: Path) -> None:
    """Files that are already there are kept."""
    if all((folder / name).exists() for name in ("peer-int8.xml", "float/model.so", "int8/model.so")):
        return
    module, preprocessing, samples = load(entry, photos)
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "peer-int8.xml").exists():
        np.save(folder / "calib.npy", samples)
        torch.export.save(torch.export.export(module, (torch.tensor(samples[:1]),)), folder / "model.pt2")
        with (folder / "peers.log").open("w") as log:
            script = Path(__file__).with_name("peers.py")
            subprocess.run([peers_python, script, folder], stdout=log, stderr=log, check=True)
    if not (folder / "float/model.so").exists():
        edgekit.export(
            module, samples[:10], folder / "float", FORMATS, precision="float32", preprocessing=preprocessing
        )
    if not (folder / "int8/model.so").exists():
        # Random weights amplify any noise, so a choice of precision would say nothing of the trained model's.
        calib, recipe = (photos / "calib", None) if entry.trained else (samples, ALL_INT8)
        edgekit.export(module, calib, folder / "int8", FORMATS, recipe=recipe, preprocessing=preprocessing)
