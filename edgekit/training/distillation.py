"""Distillation by softened logits (Hinton et al., 2015) and by hints (Romero et al., 2015)."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.data import IndexedData, Preprocessing
from edgekit.errors import InputError
from edgekit.models.card import card_of
from edgekit.training.objective import Inputs, Objective, frozen, logits_of
from edgekit.training.scores import evaluating


def soft_target_loss(student: Tensor, teachers: Tensor | Sequence[Tensor], temperature: float = 4.0) -> Tensor:
    """T²·KL(teacher ‖ student), from logits softened by T. Several teachers' probabilities are averaged."""
    teachers = [teachers] if isinstance(teachers, Tensor) else teachers
    if any(logits.shape != student.shape for logits in teachers):
        counts = ", ".join(str(logits.shape[-1]) for logits in teachers)
        raise InputError(f"the student has {student.shape[-1]} classes, and the teachers {counts}")
    target = torch.stack([(logits.detach() / temperature).softmax(-1) for logits in teachers]).mean(0)
    return temperature**2 * functional.kl_div((student / temperature).log_softmax(-1), target, reduction="batchmean")


class HintLoss(nn.Module):
    """The error of a student's features, passed through a learned adapter, relative to the teacher's mean square.

    It is built from an example of each. Maps (NCHW) may differ in channels and size; other tensors in their last axis.
    """

    def __init__(self, student: Tensor, teacher: Tensor) -> None:
        super().__init__()
        self.adapter: nn.Module
        if student.ndim == teacher.ndim == 4:
            self.adapter = nn.Conv2d(student.shape[1], teacher.shape[1], 1)
        elif student.shape[:-1] == teacher.shape[:-1]:
            self.adapter = nn.Linear(student.shape[-1], teacher.shape[-1])
        else:
            raise InputError(f"no adapter maps features of shape {tuple(student.shape)} to {tuple(teacher.shape)}")
        self.adapter.to(student.device)

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        adapted, teacher = self.adapter(student), teacher.detach()
        if adapted.shape != teacher.shape:
            teacher = functional.interpolate(teacher, adapted.shape[2:], mode="area")
        return functional.mse_loss(adapted, teacher) / teacher.square().mean().clamp(min=1e-12)


def run_tapped(model: nn.Module, inputs: Inputs, layers: Iterable[str]) -> tuple[Any, list[Tensor]]:
    """The model's output, and the outputs of the named layers."""
    layers = list(layers)
    modules = dict(model.named_modules()) if layers else {}
    outputs: dict[nn.Module, Tensor] = {}

    def keep(layer: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            outputs[layer] = output.clone()  # the next layer may work in place

    with ExitStack() as hooks:
        for name in layers:
            if name not in modules:
                near = difflib.get_close_matches(name, modules) or [child for child, _ in model.named_children()]
                raise InputError(f"there is no layer {name!r} to take a hint at; there are {', '.join(near)}, ...")
            hooks.enter_context(modules[name].register_forward_hook(keep))
        output = model(*inputs)
    if silent := [name for name in layers if modules[name] not in outputs]:
        raise InputError(f"layer {silent[0]!r} never runs, or does not return one tensor, so it can carry no hint")
    return output, [outputs[modules[name]] for name in layers]


class Distillation(Objective):
    """(1 − soft_weight)·cross-entropy + soft_weight·soft targets + hint_weight·hints. Without labels, no cross-entropy.

    `hints` maps the student's layer names to the first teacher's, and needs `example` inputs to size its adapters.
    The teachers are copied, so the caller's keep their weights, statistics and mode.
    """

    def __init__(
        self,
        student: nn.Module,
        teachers: nn.Module | list[nn.Module],
        temperature: float = 4.0,
        soft_weight: float = 0.9,
        hints: Mapping[str, str] | None = None,
        hint_weight: float = 1.0,
        example: Inputs | None = None,
    ) -> None:
        super().__init__(student)
        if not (0 < temperature < math.inf and 0 <= soft_weight <= 1 and 0 <= hint_weight < math.inf):
            raise InputError("temperature must be positive, soft_weight within 0..1, and hint_weight not negative")
        self.teachers = nn.ModuleList(map(frozen, [teachers] if isinstance(teachers, nn.Module) else teachers))
        self.temperature, self.soft_weight, self.hint_weight = temperature, soft_weight, hint_weight
        self.hints = dict(hints or {})
        self.hint_losses = nn.ModuleList()
        if self.hints:
            if example is None:
                raise InputError("hints need example inputs")
            with evaluating(self):
                _, ours = run_tapped(student, example, self.hints)
                _, theirs = self._first_teacher(example)
            self.hint_losses.extend(map(HintLoss, ours, theirs))

    def _first_teacher(self, inputs: Inputs) -> tuple[Any, list[Tensor]]:
        return run_tapped(self.teachers[0].get_submodule("module"), inputs, self.hints.values())

    def forward(self, inputs: Inputs, labels: Tensor | None = None) -> Tensor:
        with torch.no_grad():
            first, theirs = self._first_teacher(inputs)
            answers = [first, *(teacher(*inputs) for teacher in list(self.teachers)[1:])]
        output, ours = run_tapped(self.model, inputs, self.hints)
        loss = soft_target_loss(logits_of(output), [logits_of(answer) for answer in answers], self.temperature)
        if labels is not None:
            hard = functional.cross_entropy(logits_of(output), labels)
            loss = self.soft_weight * loss + (1 - self.soft_weight) * hard
        for hint_loss, student, teacher in zip(self.hint_losses, ours, theirs, strict=True):
            loss = loss + self.hint_weight * hint_loss(student, teacher)
        return loss

    def extra_repr(self) -> str:
        return f"T={self.temperature}, soft_weight={self.soft_weight}, hints={self.hints} × {self.hint_weight}"


def feed_from(teacher: nn.Module, data: IndexedData) -> None:
    """Let `teacher` take images prepared for the student, whose size, channels and normalization may differ."""
    given, wanted = data.preprocessing, card_of(teacher).preprocessing
    if given is None or wanted is None or given == wanted:
        return

    def convert(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        mean, std = _statistics(given, inputs[0])
        pixels = inputs[0] * std + mean
        if given.channels != wanted.channels:
            pixels = pixels[:, :3].mean(1, keepdim=True)  # grey, which broadcasts to any number of channels
        mean, std = _statistics(wanted, pixels)
        return (functional.interpolate(pixels, wanted.size, mode="bilinear", antialias=True) - mean) / std

    teacher.register_forward_pre_hook(convert)


def _statistics(preprocessing: Preprocessing, like: Tensor) -> Tensor:
    return like.new_tensor([preprocessing.mean, preprocessing.std])[:, :, None, None]
