"""The networks on which native code is compared with the runtimes, each with the export that a user would make."""

import argparse
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

sys.path += [str(Path(__file__).resolve().parents[1] / folder) for folder in (".", "shipped", "tasks")]

import numpy as np
from doc_tables import ROOT
from models import ALL_INT8, FORMATS, MODELS, load
from samples import sentences
from text_lines import write_lines

import edgekit
from edgekit.data import Preprocessing, open_data
from edgekit.pipeline.datasets import seeded_noise
from edgekit.pipeline.inputs import with_input_shapes
from edgekit.pipeline.source_model import open_source_model

TOKENS = 32
"""The length at which MiniLM is measured. Its files take any up to 256."""
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_MINILM_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_PEER_CALIBRATION_SAMPLES = 8  # the peers' files are only timed

Export = dict[str, Any]
"""The arguments of `edgekit.export`."""


@dataclass(frozen=True)
class Sources:
    data: Path
    """It has photos/calib, coco/images/train and models/fastestdet.onnx."""
    work: Path
    yolo: Path | None = None
    recognizer: Path | None = None


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="a folder with photos/, coco/ and models/")
    parser.add_argument("work", type=Path, help="model files are kept here, and reused")


def _pretrained(name: str, sources: Sources) -> Export:
    return {"model": name, "calib": sources.data / "photos" / "calib"}


def _random_weights(name: str, sources: Sources, sparsity: float = 0) -> Export:
    module, preprocessing, samples = load(MODELS[name], sources.data / "photos")
    if sparsity:
        module = edgekit.models.settle(
            edgekit.compress.prune_weights(module, sparsity, pattern="1x4").module, [samples]
        )
    return {"model": module, "calib": samples, "recipe": ALL_INT8, "preprocessing": preprocessing}


def _fastestdet(sources: Sources) -> Export:
    return {
        "model": sources.data / "models" / "fastestdet.onnx",
        "calib": sources.data / "coco" / "images" / "train",
        "decode": f"{ROOT / 'examples' / 'fastestdet_decoder.py'}:decode",
        "fit": "stretch",
        "interpolation": "bilinear",
        "bgr": True,
        "pixel_range": 1,
    }


def _yolo(sources: Sources) -> Export:
    return {"model": sources.yolo, "calib": sources.data / "coco" / "images" / "train"}


def _recognizer(sources: Sources) -> Export:
    return {
        "model": sources.recognizer,
        "calib": write_lines(sources.work / "lines", 200, 3),
        "input_shape": "3x48x320",
    }


def _tokenized(texts: list[str], **options: Any) -> list[dict[str, np.ndarray]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(_MINILM)
    encoded = [tokenizer(text, truncation=True, **options) for text in texts]
    return [{name: np.array([each[name]]) for name in _MINILM_INPUTS} for each in encoded]


def unseen_texts() -> list[dict[str, np.ndarray]]:
    """Return sentences that do not calibrate MiniLM."""
    return _tokenized(sentences()[200:700], max_length=256)


def _minilm(sources: Sources) -> Export:
    from transformers import AutoModel

    return {
        "model": AutoModel.from_pretrained(_MINILM),
        "calib": _tokenized(sentences()[:200], max_length=256),
        "input_shape": [f"{name}=1..256:int64" for name in _MINILM_INPUTS],
    }


DENSE, PRUNED = "MobileNetV1", "MobileNetV1, pruned"
NETWORKS: dict[str, Callable[[Sources], Export]] = {
    "MobileNetV2": partial(_pretrained, "mobilenet_v2"),
    "MobileNetV3-Large": partial(_pretrained, "mobilenet_v3_large"),
    "MobileNetV3-Small": partial(_pretrained, "mobilenet_v3_small"),
    "GhostNet": partial(_random_weights, "GhostNet"),
    "ShuffleNetV2": partial(_random_weights, "ShuffleNetV2"),
    DENSE: partial(_random_weights, "MobileNetV1"),
    PRUNED: partial(_random_weights, "MobileNetV1", sparsity=0.75),
    "FastestDet": _fastestdet,
    "MiniLM": _minilm,
    "EfficientNet-B0": partial(_pretrained, "timm:efficientnet_b0.ra_in1k"),
    "YOLOv8n": _yolo,
    "PP-OCRv4 recognizer": _recognizer,
    "RegNetY-200MF": partial(_pretrained, "timm:regnety_002.pycls_in1k"),
    "ConvNeXt-Atto": partial(_pretrained, "timm:convnext_atto.d2_in1k"),
    "ResNet-50": partial(_pretrained, "timm:resnet50.a1_in1k"),
}


def folder_of(name: str, sources: Sources, variant: str) -> Path:
    return sources.work.joinpath(*(re.sub(r"\W+", "-", part.strip().lower()) for part in (name, variant)))


def exported(name: str, sources: Sources, variant: str, **options: Any) -> Path:
    """Return the folder of an export, after making it if it is missing. `options` replace the default arguments."""
    folder = folder_of(name, sources, variant)
    if not (folder / "report.json").exists():
        report = edgekit.export(**NETWORKS[name](sources) | {"out": folder, "to": FORMATS} | options)
        print(f"{name}, {variant}:", "; ".join(report.failures) or "passes", flush=True)
    return folder


def sample_inputs(name: str, sources: Sources, file: Path) -> list[np.ndarray]:
    """Return real samples for each input of one of the network's files."""
    if name == "MiniLM":
        texts = [" ".join(sentences()[first : first + 8]) for first in range(_PEER_CALIBRATION_SAMPLES)]
        tokens = _tokenized(texts, max_length=TOKENS)
        return [np.concatenate([each[port] for each in tokens]) for port in _MINILM_INPUTS]
    preprocessing = Preprocessing(**edgekit.load(file).manifest.preprocessing)
    return [*open_data(sources.data / "photos" / "calib", preprocessing).take(slice(_PEER_CALIBRATION_SAMPLES)).inputs]


def count_macs(name: str, sources: Sources) -> int:
    """Count those of the source model, at the size at which it is measured."""
    export = NETWORKS[name](sources)
    open_shapes = {"MiniLM": [f"{port}={TOKENS}:int64" for port in _MINILM_INPUTS], "YOLOv8n": "3x320x320"}
    shape = open_shapes.get(name, export.get("input_shape"))
    model = with_input_shapes(open_source_model(export["model"], None), shape)
    graph = model.graph(seeded_noise(model).take(slice(1)).inputs)
    return sum(map(graph.macs, graph.nodes))
