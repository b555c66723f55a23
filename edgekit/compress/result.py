"""The result of a compression method."""

from dataclasses import dataclass, field

from torch import Tensor, nn


@dataclass
class Compressed:
    """A compressed model, with an account of which layers were changed and which were not."""

    module: nn.Module
    """The compressed copy of the model, in eval mode."""
    changed: dict[str, str] = field(default_factory=dict)
    """What was done to each changed layer, by the layer's name."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each of the other layers was left alone, by the layer's name."""


@dataclass
class Narrowed(Compressed):
    """The result of removing channels."""

    widths: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Each changed layer's number of channels, before and after."""
    kept_inputs: dict[str, Tensor] = field(default_factory=dict)
    """The original positions of each layer's input channels."""
    cost_left: float = 1.0
    """The share that is left of the MACs, or of the parameters if a share of those was asked for."""

    def __post_init__(self) -> None:
        self.changed = {name: f"{before} to {after} channels" for name, (before, after) in self.widths.items()}

    def followed_by(self, later: "Narrowed") -> "Narrowed":
        """Return the result of both steps, the later of which narrowed this one's module."""
        widths = self.widths | {name: (self.widths.get(name, own)[0], own[1]) for name, own in later.widths.items()}
        kept_inputs = {
            name: self.kept_inputs[name][kept] for name, kept in later.kept_inputs.items() if name in self.kept_inputs
        }
        return Narrowed(
            later.module,
            skipped={name: reason for name, reason in later.skipped.items() if name not in widths},
            widths=widths,
            kept_inputs=kept_inputs,
            cost_left=self.cost_left * later.cost_left,
        )
