"""Recovery: a pruned or factorized model learns to give its original's outputs, and its features on the way there.

A few outputs say little about what went wrong inside, and few samples then let the model overfit them. So some layers'
inputs are matched too, as hints (Romero et al., 2015). A pruned layer's channels are a part of the original's, so the
hints need no adapters.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.models.untrained import batch_norms
from edgekit.training.defaults import Regime
from edgekit.training.layers import WeightedLayer
from edgekit.training.objective import Inputs
from edgekit.training.scores import evaluating
from edgekit.training.self_distillation import SelfDistillation, output_tensors, relative_error

_HINTS = 6
"""A heuristic: one for each stage of a mobile network."""
_LEAST_VARIANCE = 1e-12


@dataclass(frozen=True)
class _Hint:
    layer: str
    side: Literal["input", "output"]
    channel_axis: int

    def error(self, actual: Tensor, expected: Tensor) -> Tensor:
        if self.side == "input":
            return relative_error(actual, expected)
        # A last layer's channels may be in any units, so each is held to its own variance, and counts at most 1.
        actual, expected = (
            x.movedim(self.channel_axis, -1).reshape(-1, x.shape[self.channel_axis]) for x in (actual, expected)
        )
        errors = (actual - expected).square().mean(0)
        return (errors / (expected.var(0, correction=0) + errors.detach()).clamp(min=_LEAST_VARIANCE)).mean()


class Recovery(SelfDistillation):
    """The loss is `SelfDistillation`'s, and in training also the hints' mean relative squared error.

    `kept_inputs` has the original positions of the input channels, for each layer that has lost some. The model runs
    in eval mode, as it will be used. Only its batch norms are in training mode, unless the `regime` freezes them.
    """

    def __init__(
        self,
        model: nn.Module,
        original: nn.Module,
        example: Inputs,
        gives_logits: bool,
        regime: Regime,
        kept_inputs: Mapping[str, Tensor],
        image_size: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(model, original, gives_logits, image_size)
        self.kept_inputs = kept_inputs
        self.regime = regime
        self.hints = self._choose_hints(example)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.model.eval()
        for norm in batch_norms(self.model):
            norm.train(mode and not self.regime.freezes_statistics)
        return self

    def forward(self, inputs: Inputs, labels: Tensor | None = None) -> Tensor:
        loss, pairs = self._loss_and_features(inputs, labels, self.hints if self.training else [])
        errors = [hint.error(*pair) for hint, pair in pairs.items()]
        return loss + self.regime.hint_weight * torch.stack(errors).mean() if errors else loss

    def _loss_and_features(
        self, inputs: Inputs, labels: Tensor | None, hints: list[_Hint]
    ) -> tuple[Tensor, dict[_Hint, tuple[Tensor, Tensor]]]:
        """Return the outputs' loss, and both models' features at each of the hints where they have one shape."""
        with _recording(self.model, hints) as actual, _recording(self._original, hints) as expected:
            loss = super().forward(inputs, labels)
        pairs = {}
        for hint, target in expected.items():
            if hint.side == "input" and hint.layer in self.kept_inputs:
                target = target.index_select(hint.channel_axis, self.kept_inputs[hint.layer].to(target.device))
            if hint not in actual:
                continue
            if self.image_size and target.ndim == 4 and hint.channel_axis == 1:
                # With the pooled features as its only hint, a model ends worse than it began.
                target = functional.interpolate(target, actual[hint].shape[2:], mode="bilinear")
            if actual[hint].shape == target.shape:
                pairs[hint] = actual[hint], target
        return loss, pairs

    @property
    def _original(self) -> nn.Module:
        return self.original.get_submodule("module")

    def _choose_hints(self, example: Inputs) -> list[_Hint]:
        """Take the narrowest features of each stretch of the network, which are those that its shortcuts carry."""
        names = dict(self.model.named_modules())
        layers = {
            name: layer
            for name, layer in self._original.named_modules()
            if isinstance(layer, WeightedLayer) and getattr(layer, "groups", 1) == 1 and name in names
        }
        axes = {name: -1 if isinstance(layer, nn.Linear) else 1 for name, layer in layers.items()}
        inputs = [_Hint(name, "input", axes[name]) for name in layers]
        # Scores that were squashed, or that stand beside coordinates in pixels, count for little in the outputs' error.
        last_layers = [] if self.gives_logits else _last_layers(self._original, layers, example)
        outputs = [_Hint(name, "output", axes[name]) for name in last_layers]
        with evaluating(self):
            _, pairs = self._loss_and_features(example, None, inputs + outputs)

        def positions_per_channel(hint: _Hint) -> float:
            features = pairs[hint][1]
            return features.numel() / features.shape[hint.channel_axis] / layers[hint.layer].weight.shape[1]

        in_order = [hint for hint in pairs if hint.side == "input"][1:]  # the first layer reads the sample itself
        stretches = np.array_split(np.array(in_order[:-1]), _HINTS - 1)
        narrowest = [max(stretch, key=positions_per_channel) for stretch in stretches if len(stretch)]
        return [*narrowest, *in_order[-1:], *(hint for hint in outputs if hint in pairs)]

    def extra_repr(self) -> str:
        return f"hints={self.hints}, regime={self.regime}, image_size={self.image_size}"


@contextmanager
def _recording(model: nn.Module, hints: Iterable[_Hint]) -> Iterator[dict[_Hint, Tensor]]:
    """Yield a dict that a run of the model fills, in the order of the calls. A layer's first call counts."""
    features: dict[_Hint, Tensor] = {}

    def record(hint: _Hint, _: nn.Module, inputs: Any, output: Any) -> None:
        if inputs and hint not in features:
            features[hint] = (inputs[0] if hint.side == "input" else output).clone()  # the model may work in place

    with ExitStack() as hooks:
        for hint in hints:
            hooks.enter_context(model.get_submodule(hint.layer).register_forward_hook(partial(record, hint)))
        yield features


def _last_layers(model: nn.Module, layers: Mapping[str, nn.Module], example: Inputs) -> list[str]:
    """Return the names of those layers whose outputs reach the model's through no other of them."""
    leaves: dict[str, list[Tensor]] = defaultdict(list)

    def cut_off(name: str, _layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        leaves[name].append(output.detach().requires_grad_())
        return leaves[name][-1].clone()

    with ExitStack() as hooks, torch.enable_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(cut_off, name)))
        sums = [output.sum() for output in output_tensors(model(*example)) if output.requires_grad]
        if sums:
            torch.stack(sums).sum().backward()
    return [name for name, outputs in leaves.items() if any(output.grad is not None for output in outputs)]
