"""Paired image-to-image GANs (pix2pix: Isola et al., 2017) and their distillation (Chen et al., 2020).

A batch's inputs are (source, target). A discriminator takes (source, image), and returns (logits, features).

Each objective returns the generator's loss plus the discriminator's. Neither loss has a gradient for the other
network, so one backward pass and one optimizer update both, where GAN training usually alternates.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.training.objective import Inputs, Objective, frozen


def adversarial_loss(logits: Tensor, real: bool) -> Tensor:
    """Return the binary cross-entropy of a discriminator's logits, against the label real or fake."""
    return functional.softplus(-logits if real else logits).mean()


def triplet_loss(real: Tensor, teacher: Tensor, student: Tensor, margin: float) -> Tensor:
    """Return the mean of max(0, ‖real − teacher‖₁ − ‖real − student‖₁ + margin) over the samples. Norms are means."""
    teacher_distance = (real - teacher).abs().flatten(1).mean(1)
    student_distance = (real - student).abs().flatten(1).mean(1)
    return (teacher_distance - student_distance + margin).relu().mean()


@dataclass(frozen=True)
class GanWeights:
    """The weights of a GAN's loss terms, relative to the adversarial ones.

    `target` has pix2pix's value. The others are edgekit's own choice, and not those of the distillation paper.
    """

    target: float = 100.0
    """The L1 distance from the generated image to the target."""
    pixel: float = 100.0
    """The L1 distance from the student's image to the teacher's."""
    perceptual: float = 50.0
    """The L1 distance between those two images' features in the teacher's discriminator. At this weight its gradient
    was measured to be about as large as the pixel term's."""
    teacher_as_real: float = 1.0
    """The discriminator's loss on the teacher's image, labelled real."""
    triplet: float = 1.0
    """The loss that puts the target's features nearer to the teacher image's than to the student image's."""
    margin: float = 0.1
    """The margin of the triplet loss."""


class PairedGan(Objective):
    """The pix2pix objective: the adversarial losses, plus the L1 distance from the generated image to the target.

    A batch's inputs are (source, target). The discriminator takes (source, image) and returns (logits, features), as
    `edgekit.models.PatchDiscriminator` does. One optimizer trains both networks.
    """

    def __init__(self, generator: nn.Module, discriminator: nn.Module, weights: GanWeights | None = None) -> None:
        super().__init__(generator)
        self.discriminator = discriminator
        self.weights = weights or GanWeights()

    def forward(self, inputs: Inputs, labels: Tensor | None = None) -> Tensor:
        """Return the sum of the terms. Labels are ignored."""
        return torch.stack(list(self.terms(*inputs).values())).sum()

    def terms(self, source: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Return each weighted term of the loss by name, for logging."""
        generated = self.model(source)
        # The generator's loss passes through the discriminator without training it, and the reverse.
        detached = {name: parameter.detach() for name, parameter in self.discriminator.named_parameters()}
        logits_for_generator, _ = torch.func.functional_call(self.discriminator, detached, (source, generated))
        real_logits, real_features = self.discriminator(source, target)
        fake_logits, fake_features = self.discriminator(source, generated.detach())
        terms = {
            "generator": adversarial_loss(logits_for_generator, real=True),
            "target": self.weights.target * functional.l1_loss(generated, target),
            "discriminator": adversarial_loss(real_logits, real=True) + adversarial_loss(fake_logits, real=False),
        }
        return terms | self._distillation_terms(source, generated, real_features, fake_features)

    def _distillation_terms(
        self, source: Tensor, generated: Tensor, real_features: Tensor, fake_features: Tensor
    ) -> dict[str, Tensor]:
        return {}

    def extra_repr(self) -> str:
        """Describe the weights."""
        return repr(self.weights)


class GanDistillation(PairedGan):
    """`PairedGan` with a trained teacher (Chen et al., 2020, "Distilling portable generative adversarial networks").

    The pixel and perceptual terms train the student's generator. The teacher-as-real and triplet terms train its
    discriminator. `GanWeights` describes them. The teacher's two networks are copied, and never change.
    """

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

    def _distillation_terms(
        self, source: Tensor, generated: Tensor, real_features: Tensor, fake_features: Tensor
    ) -> dict[str, Tensor]:
        with torch.no_grad():
            teacher_image = self.teacher_generator(source)
            _, perceptual_target = self.teacher_discriminator(source, teacher_image)
        _, perceptual_features = self.teacher_discriminator(source, generated)
        teacher_logits, teacher_features = self.discriminator(source, teacher_image)
        weights = self.weights
        return {
            "pixel": weights.pixel * functional.l1_loss(generated, teacher_image),
            "perceptual": weights.perceptual * functional.l1_loss(perceptual_features, perceptual_target),
            "teacher_as_real": weights.teacher_as_real * adversarial_loss(teacher_logits, real=True),
            "triplet": weights.triplet * triplet_loss(real_features, teacher_features, fake_features, weights.margin),
        }
