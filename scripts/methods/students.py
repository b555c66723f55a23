"""Distillation, adder networks and binary networks, all on LeNets."""

from functools import partial
from pathlib import Path
from typing import Any

from trials import Comparison, Figures, Trial, Workspace, classifier_figures

import edgekit

STUDENT_SAMPLES = 1000
STUDENT_SCHEDULE = {"width": 0.5, "steps": 400, "batch_size": 64, "augment": "flip", "holdout": 0}
LAYER_SCHEDULE = {"steps": 800, "batch_size": 64, "augment": "none", "holdout": 0}


def train_teacher(workspace: Workspace, folder: Path, seed: int) -> Figures:
    edgekit.train("lenet", workspace.training_set(), folder, width=2, steps=1600, augment="flip", holdout=0, seed=seed)
    return classifier_figures(folder / "model.safetensors", workspace, folder, seed)


TEACHER = Trial("teacher", train_teacher)


def train_student(workspace: Workspace, folder: Path, seed: int, teachers: int, **options: Any) -> Figures:
    """The student has few labelled images, and the teachers have seen all."""
    common = {"data": workspace.training_set(STUDENT_SAMPLES), "out": folder, "seed": seed, **STUDENT_SCHEDULE}
    if teachers:
        checkpoints = [TEACHER.folder(workspace, index) for index in range(teachers)]
        result = edgekit.distill("lenet", checkpoints, **common, **options)
    else:
        result = edgekit.train("lenet", **common)
    return classifier_figures(result.checkpoint, workspace, folder, seed)


def train_layers(workspace: Workspace, folder: Path, seed: int, method: str, storage: str | None = None) -> Figures:
    result = edgekit.train("lenet", workspace.training_set(), folder, method=method, seed=seed, **LAYER_SCHEDULE)
    return classifier_figures(result.checkpoint, workspace, folder, seed, precision="float32", storage=storage)


def student(name: str, teachers: int = 1, **options: Any) -> Trial:
    return Trial(f"student-{name}", partial(train_student, teachers=teachers, **options))


def layers(method: str, storage: str | None = None) -> Trial:
    return Trial(f"layers-{method}-{storage}", partial(train_layers, method=method, storage=storage))


SOFT = student("soft")
COMPARISONS = [
    Comparison("Soft targets", SOFT, "The student alone", student("alone", teachers=0)),
    Comparison("A hint", student("hint", hint={"pool2": "pool2"}), "Soft targets alone", SOFT),
    Comparison("Two teachers", student("two", teachers=2), "One", SOFT),
    Comparison("A teacher assistant", student("assistant", assistant="lenet"), "None", SOFT),
    Comparison("Adder layers", layers("adder"), "Convolutions", layers("float")),
    Comparison("BinaryConnect", layers("binary", "binary"), "Signs taken after training", layers("float", "binary")),
    Comparison("Its stochastic form", layers("binary-stochastic"), "Plain training", layers("float")),
]
