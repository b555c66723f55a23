"""The methods that change a trained model's structure.

Most run on a half-width ResNet-20 for Fashion-MNIST. Each is set against the plainest way to a file of about that size,
and both get the same fine-tuning. MobileNetV3-Large and DeiT-Tiny run on photos, with no fine-tuning.
"""

from functools import partial
from pathlib import Path
from typing import Any

from trials import Comparison, Figures, Trial, Workspace, classifier_figures, file_figures

import edgekit
from edgekit.compress import prune_channels, prune_heads
from edgekit.compress.calibration import CalibrationSamples

TRAINING_STEPS, TUNING_STEPS = 1500, 150
TRANSFORMER = "timm:deit_tiny_patch16_224.fb_in1k"
MOBILENET, MOBILENET_SAMPLES = "mobilenet_v3_large", 128
HEAD_SHARE, HEAD_SAMPLES = 0.25, 64


def train_resnet(workspace: Workspace, folder: Path, seed: int) -> Figures:
    shape = {"width": 0.5, "channels": 1, "size": 28}
    schedule = {"steps": TRAINING_STEPS, "augment": "flip", "holdout": 0, "seed": seed}
    result = edgekit.train("resnet20", workspace.training_set(), folder, **shape, **schedule)
    return classifier_figures(result.checkpoint, workspace, folder, seed)


RESNET = Trial("resnet", train_resnet, shared=True)


def prune_resnet(workspace: Workspace, folder: Path, seed: int, **options: Any) -> Figures:
    source = RESNET.folder(workspace, seed) / "model.safetensors"
    result = edgekit.prune(source, folder, data=workspace.training_set(), seed=seed, **options)
    return classifier_figures(result.checkpoint, workspace, folder, seed)


def remove_heads(workspace: Workspace, folder: Path, seed: int, at_random: bool) -> Figures:
    model = edgekit.models.resolve(TRANSFORMER).module
    samples = CalibrationSamples(model, workspace.photos / "calib", HEAD_SAMPLES, seed)
    pruned = prune_heads(model, HEAD_SHARE, samples, random_seed=seed if at_random else None).module
    return photo_figures(pruned, workspace, folder)


def narrow_mobilenet(workspace: Workspace, folder: Path, seed: int, score: str) -> Figures:
    model = edgekit.models.resolve(MOBILENET).module
    samples = CalibrationSamples(model, workspace.photos / "calib", MOBILENET_SAMPLES, seed)
    return photo_figures(prune_channels(model, data=samples, macs=0.2, score=score).module, workspace, folder)


def photo_figures(model: Any, workspace: Workspace, folder: Path) -> Figures:
    edgekit.export(model, out=folder, to="onnx", precision="float32")
    return file_figures(folder / "model.onnx", workspace.photos / "val")


def pruned(name: str, **options: Any) -> Trial:
    return Trial(f"pruned-{name}", partial(prune_resnet, **options))


def tuned(name: str, **options: Any) -> Trial:
    return pruned(name, steps=TUNING_STEPS, **options)


NARROWER = tuned("narrower", parameters=0.5, align=2)
SHALLOWER = tuned("blocks", blocks=3)
SPARSE = tuned("sparse", sparsity=0.8, scope="global")
COMPARISONS = [
    Comparison(
        "A fifth of MobileNetV3's MACs, by Fisher scores",
        Trial("mobilenet-fisher", partial(narrow_mobilenet, score="second-order")),
        "Every layer alike, by magnitude",
        Trial("mobilenet-uniform", partial(narrow_mobilenet, score="magnitude")),
    ),
    Comparison(
        "Half of ResNet's MACs, by Fisher scores",
        tuned("fisher", macs=0.5, align=2),
        "Every layer alike, by magnitude",
        tuned("uniform", macs=0.5, align=2, score="magnitude"),
    ),
    Comparison(
        "60% zeros by second-order scores, no training",
        pruned("second-order", sparsity=0.6),
        "By magnitude",
        pruned("magnitude", sparsity=0.6, score="magnitude"),
    ),
    Comparison(
        "80% zeros in steps",
        SPARSE,
        "Gradually, by magnitude",
        tuned("gradual", sparsity=0.8, scope="global", score="magnitude"),
    ),
    Comparison("The same", SPARSE, "Fewer channels", NARROWER),
    Comparison("Tucker factors of rank 12", tuned("factors", rank=12), "Fewer channels", NARROWER),
    Comparison(
        "Three blocks removed",
        SHALLOWER,
        "As many MACs, by channels",
        tuned("third", macs=0.35, align=2),
    ),
    Comparison(
        "Each stage's last two blocks share weights",
        tuned("shared", share=["blocks.[12]", "blocks.[45]", "blocks.[78]"]),
        "Three blocks removed",
        SHALLOWER,
    ),
    Comparison(
        "A quarter of the heads, by importance",
        Trial("heads", partial(remove_heads, at_random=False)),
        "At random",
        Trial("heads-random", partial(remove_heads, at_random=True)),
    ),
]
