"""Paired image-to-image GANs, and their distillation (Chen et al., 2020, "Distilling portable GANs").

A batch's inputs are (source, target). A discriminator takes (source, image) and returns (logits, features).
Each objective returns the generator's loss plus the discriminator's. Neither loss has a gradient for the other
network, so one backward pass and one optimizer update both.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.training.objective import Inputs, Objective, frozen


def adversarial_loss(logits: Tensor, real: bool) -> Tensor:
    return functional.softplus(-logits if real else logits).mean()


def triplet_loss(real: Tensor, teacher: Tensor, student: Tensor, margin: float) -> Tensor:
    """max(0, ‖real − teacher‖₁ − ‖real − student‖₁ + margin) for each sample's features, with norms as means."""
    near, far = ((real - other).abs().flatten(1).mean(1) for other in (teacher, student))
    return (near - far + margin).relu().mean()


@dataclass(frozen=True)
class GanWeights:
    """`target` is pix2pix's. The four distillation weights and the margin are edgekit's own, not the paper's."""

    target: float = 100.0
    pixel: float = 100.0
    perceptual: float = 10.0
    teacher_as_real: float = 1.0
    triplet: float = 1.0
    margin: float = 0.1


class PairedGan(Objective):
    """pix2pix: the adversarial loss, plus the L1 distance to the target."""

    def __init__(self, generator: nn.Module, discriminator: nn.Module, weights: GanWeights | None = None) -> None:
        super().__init__(generator)
        self.discriminator = discriminator
        self.weights = weights or GanWeights()

    def forward(self, inputs: Inputs, labels: Tensor | None = None) -> Tensor:
        return torch.stack(list(self.terms(*inputs).values())).sum()

    def terms(self, source: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Each weighted term by name, for logging."""
        made = self.model(source)
        held = {name: parameter.detach() for name, parameter in self.discriminator.named_parameters()}
        fooling, _ = torch.func.functional_call(self.discriminator, held, (source, made))
        real, real_features = self.discriminator(source, target)
        fake, fake_features = self.discriminator(source, made.detach())
        return {
            "generator": adversarial_loss(fooling, real=True),
            "target": self.weights.target * functional.l1_loss(made, target),
            "discriminator": adversarial_loss(real, real=True) + adversarial_loss(fake, real=False),
        } | self._extra_terms(source, made, real_features, fake_features)

    def _extra_terms(self, source: Tensor, made: Tensor, real: Tensor, fake: Tensor) -> dict[str, Tensor]:
        return {}

    def extra_repr(self) -> str:
        return repr(self.weights)


class GanDistillation(PairedGan):
    """Pixel and perceptual terms teach the student generator; teacher-as-real and triplet teach its discriminator."""

    def __init__(
        self,
        generator: nn.Module,
        discriminator: nn.Module,
        teacher_generator: nn.Module,
        teacher_discriminator: nn.Module,
        weights: GanWeights | None = None,
    ) -> None:
        super().__init__(generator, discriminator, weights)
        self.teacher_generator = frozen(teacher_generator)
        self.teacher_discriminator = frozen(teacher_discriminator)

    def _extra_terms(self, source: Tensor, made: Tensor, real: Tensor, fake: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            taught = self.teacher_generator(source)
            _, wanted = self.teacher_discriminator(source, taught)
        _, perceived = self.teacher_discriminator(source, made)
        verdict, taught_features = self.discriminator(source, taught)
        weights = self.weights
        return {
            "pixel": weights.pixel * functional.l1_loss(made, taught),
            "perceptual": weights.perceptual * functional.l1_loss(perceived, wanted),
            "teacher_as_real": weights.teacher_as_real * adversarial_loss(verdict, real=True),
            "triplet": weights.triplet * triplet_loss(real, taught_features, fake, weights.margin),
        }
