"""Train a student to answer as its teachers do, and write a checkpoint."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

from edgekit.data import IndexedData
from edgekit.errors import InputError
from edgekit.files import needs_temporary_folder
from edgekit.models import resolve
from edgekit.models.card import card_of
from edgekit.models.locations import files_read
from edgekit.models.untrained import seeded
from edgekit.options.declaration import takes_options
from edgekit.options.training import DistillOptions, InitializationOptions
from edgekit.report.training import with_training_page
from edgekit.results.training import Training
from edgekit.training import Distillation
from edgekit.training.defaults import FINE_TUNING, FROM_SCRATCH, schedule_for
from edgekit.training.distillation import adapt_teacher_inputs
from edgekit.training.holdout import fit_classifier, hold_out
from edgekit.training.learner import Learner, Model, count_classes
from edgekit.training.run import TrainingRun
from edgekit.training.samples import open_indexed
from edgekit.training.snapshot import run_digest


@takes_options(DistillOptions)
@needs_temporary_folder()
def distill(options: DistillOptions) -> Training:
    """Distil `teacher`, or the mean of several, into a copy of `model`. `data` needs no labels.

    Each `assistant`, largest first, learns from the model before it and teaches the next. `hint` pairs the student's
    layers with those of the model that teaches it, as a dict or as "student_layer=teacher_layer" strings.
    """
    seed = options.schedule.seed
    hints = _parse_hints(options.hint)
    teachers, classes = _open_teachers(_listed(options.teacher))
    student = Learner.open(options.model, options.initialization, seed)
    assistants = [Learner.open(model, InitializationOptions(), seed) for model in _listed(options.assistant)]
    learners = [*assistants, student]
    with ExitStack() as stack:
        # One reading of the data, as the student takes it, serves every model.
        preprocessing = card_of(student.module).preprocessing or card_of(teachers[0]).preprocessing
        data = open_indexed(options.data, stack, preprocessing, classes)
        for teacher in teachers:
            adapt_teacher_inputs(teacher, data)
        classes = _class_names(teachers[0], classes, data)
        for learner in learners:
            learner.adapt_to_classes(classes, data)
        test = student.open_test_data(options.val, stack)
        training, validation = hold_out(data, options.holdout if data.labelled else 0, seed)
        schedules = [
            schedule_for(data, FROM_SCRATCH if learner.from_scratch else FINE_TUNING, options.schedule)
            for learner in learners
        ]

        every_module = nn.ModuleList([*teachers, *(learner.module for learner in learners)])
        settings = repr((options.temperature, options.soft_weight, hints, options.hint_weight, schedules))
        models = [options.model, *_listed(options.teacher), *_listed(options.assistant)]
        inputs = [*files_read(models, options.initialization.weights), options.data, options.val]
        run = TrainingRun.start(options.out, "distill", inputs, run_digest(every_module, settings, training.digest()))

        example = tuple(map(torch.from_numpy, data.take([0]).inputs))
        for learner, schedule in zip(learners, schedules, strict=True):
            own_hints = hints if learner is student else None
            with seeded(seed):
                objective = Distillation(
                    learner.module,
                    teachers,
                    options.temperature,
                    options.soft_weight,
                    own_hints,
                    options.hint_weight,
                    example,
                )
            history = fit_classifier(objective, training, validation, schedule, run.snapshots.next())
            teachers = [learner.module]
        notes = list(dict.fromkeys(note for learner in learners for note in learner.notes))
        result = run.finish(student.module, validation, test, method="distilled", history=history, notes=notes)
        return with_training_page(result, run.page, run.folder)


def _class_names(teacher: nn.Module, teacher_names: list[str] | None, data: IndexedData) -> list[str]:
    """Return the teacher's names, or else the data's if it has one for each class, or else numbers."""
    count = count_classes(teacher, data)
    if data.labels is not None and data.labels.max() >= count:
        raise InputError(f"{data.source} has more classes than the teacher's {count}")
    if teacher_names is not None:
        return teacher_names
    if data.classes is not None and len(data.classes) == count:
        return data.classes
    return [str(index) for index in range(count)]


def _listed(models: Model | Sequence[Model] | None) -> list[Model]:
    if models is None:
        return []
    return [models] if isinstance(models, str | Path | nn.Module) else list(models)


def _parse_hints(hints: Mapping[str, str] | Sequence[str] | None) -> dict[str, str]:
    if isinstance(hints, Mapping):
        return dict(hints)
    pairs = [text.partition("=") for text in ([hints] if isinstance(hints, str) else hints or [])]
    return {ours: theirs or ours for ours, _, theirs in pairs}


def _open_teachers(models: list[Model]) -> tuple[list[nn.Module], list[str] | None]:
    sources = [resolve(model) for model in models]
    if not sources:
        raise InputError("distillation needs a teacher")
    for source in sources:
        if source.random_weights:
            raise InputError("; ".join([f"the teacher {source.name} is untrained", *source.notes]))
    named = [source.labels for source in sources if source.labels]
    if any(labels != named[0] for labels in named):
        raise InputError("the teachers have different classes")
    return [source.module for source in sources], named[0] if named else None
