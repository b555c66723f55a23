"""Applying several methods in turn, either at once or in steps with training between them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from edgekit.compress.calibration import CalibrationSamples
from edgekit.compress.channels import prune_channels
from edgekit.compress.depth import prune_blocks
from edgekit.compress.factorization import factorize
from edgekit.compress.gradual import GradualPruning
from edgekit.compress.heads import prune_heads
from edgekit.compress.result import Compressed, Narrowed
from edgekit.compress.sharing import share_weights
from edgekit.compress.surgery import editable_copy
from edgekit.compress.weights import prune_weights
from edgekit.options.training import SparsityOptions, StructureOptions
from edgekit.training import Objective, Samples, Schedule, fit
from edgekit.training.defaults import Regime
from edgekit.training.recovery import Recovery
from edgekit.training.scores import device_of, mean_loss
from edgekit.training.snapshot import Snapshots

# These are heuristics.
_MIN_TRAINING_FOR_STEPS = 100
"""A shorter training is better spent whole, on the final model."""
_SHARE_BETWEEN_STEPS = 0.3
"""Of the training."""
_CHANNEL_PROGRESS = (1 / 3, 1 / 2, 1)
"""Each is a part of what is left to remove, so the three steps are equal."""
_WEIGHT_PROGRESS = (0.25, 0.5, 1)
"""Points on the cubic schedule: 58%, 88% and all of the sparsity."""
_SAMPLES_FOR_EARLY_STEPS = 64
"""Later steps mend what these misjudge."""


@dataclass(frozen=True)
class Methods:
    structure: StructureOptions = field(default_factory=StructureOptions)
    zeroing: SparsityOptions = field(default_factory=SparsityOptions)
    score: str | None = None
    exclude: Sequence[str] = ()
    input_shape: Sequence[int] | None = None


@dataclass(frozen=True)
class FineTuning:
    """How a compressed model learns from its original."""

    samples: Samples
    schedule: Schedule
    gives_logits: bool
    regime: Regime
    snapshots: Snapshots | None
    validation: Samples | None = None
    """Each training keeps the state that is nearest to the original on these, which may be the one it began with."""
    image_size: tuple[int, int] | None = None
    """The compressed model's, if it is not that of the samples."""
    quiet: bool = False

    def objective(self, module: nn.Module, original: nn.Module, kept_inputs: dict[str, Tensor]) -> Recovery:
        example, _ = next(self.samples.in_order(2, device_of(module)))
        return Recovery(module, original, example, self.gives_logits, self.regime, kept_inputs, self.image_size)


class Compression:
    """One run of the methods on a model, which is not changed. `module` and `outcomes` are the results so far."""

    def __init__(self, original: nn.Module, methods: Methods, samples: CalibrationSamples | None) -> None:
        self.module = self._original = original
        self.outcomes: dict[str, Compressed] = {}
        self._methods, self._samples = methods, samples
        self._narrowed: Narrowed | None = None
        self._costs_left: dict[str, float] = {}

    def at_once(self) -> None:
        for step in self._steps(is_stepwise=False, zeroes=True):
            step()

    def with_training(self, tuning: FineTuning) -> None:
        """Compress in steps, train a little between them, and train for the rest of the schedule after the last."""
        methods, zeroing = self._methods, self._methods.zeroing
        is_gradual = zeroing.requested and methods.score == "magnitude"
        total = left = tuning.schedule.total_steps(len(tuning.samples))
        is_stepwise = total >= _MIN_TRAINING_FOR_STEPS
        steps = [*self._steps(is_stepwise, zeroes=not is_gradual)]
        for stage, step in enumerate(steps):
            if stage and is_stepwise:
                between = int(_SHARE_BETWEEN_STEPS * total / (len(steps) - 1))
                self._train(self._objective(tuning), tuning, between, stage, tuning.validation)
                left -= between
            step()

        recovery = self._objective(tuning)
        if is_gradual:
            gradual = GradualPruning(
                recovery, zeroing.sparsity, pattern=zeroing.pattern, scope=zeroing.scope, exclude=methods.exclude
            )
            self._train(gradual, tuning, left)
            self.outcomes["weights"] = gradual.result()
        else:
            self._train(recovery, tuning, left, validation=tuning.validation)

    def _steps(self, is_stepwise: bool, zeroes: bool) -> Iterator[Callable[[], None]]:
        structure, samples, exclude = self._methods.structure, self._samples, self._methods.exclude
        if structure.blocks is not None:
            yield partial(self._apply, "blocks", prune_blocks, structure.blocks, samples, exclude=exclude)
        if structure.heads is not None:
            yield partial(self._apply, "heads", prune_heads, structure.heads, samples, exclude=exclude)
        for kind, share in structure.narrowings.items():
            # Equal shares of every layer would be rounded anew in each step, and add up to other widths.
            for progress in _CHANNEL_PROGRESS if is_stepwise and kind != "channels" else (1,):
                yield partial(self._narrow, kind, share, progress)
        if structure.rank is not None or structure.rank_error is not None:
            options = {"error": structure.rank_error, "exclude": exclude}
            yield partial(self._apply, "factors", factorize, structure.rank, samples, **options)
        if structure.share:
            groups = [structure.share] if isinstance(structure.share, str) else structure.share
            yield partial(self._apply, "sharing", share_weights, *groups)
        if self._methods.zeroing.requested and zeroes:
            for progress in _WEIGHT_PROGRESS if is_stepwise else (1,):
                yield partial(self._zero, progress)

    def _apply(self, name: str, method: Callable[..., Compressed], *arguments: Any, **options: Any) -> None:
        outcome = self.outcomes[name] = method(self.module, *arguments, **options)
        self.module = outcome.module

    def _samples_for(self, progress: float) -> CalibrationSamples | None:
        if self._samples is None or progress == 1:
            return self._samples
        return self._samples.draw(_SAMPLES_FOR_EARLY_STEPS, seed=round(100 * progress))

    def _narrow(self, kind: str, share: float, progress: float) -> None:
        methods, cost_left = self._methods, self._costs_left.get(kind, 1)
        options: dict[str, Any] = {
            kind: share if cost_left == 1 else max(1 - (1 - share) / cost_left, 0),
            "align": methods.structure.align,
            "score": methods.score,
            "exclude": methods.exclude,
            "input_shape": methods.input_shape,
        }
        narrowed = prune_channels(self.module, data=self._samples_for(progress), progress=progress, **options)
        self._costs_left[kind] = cost_left * narrowed.cost_left
        self._narrowed = self._narrowed.followed_by(narrowed) if self._narrowed else narrowed
        self.module, self.outcomes["channels"] = narrowed.module, self._narrowed

    def _zero(self, progress: float) -> None:
        methods, zeroing = self._methods, self._methods.zeroing
        options = {"pattern": zeroing.pattern, "scope": zeroing.scope, "score": methods.score}
        samples = self._samples_for(progress)
        self._apply(
            "weights", prune_weights, zeroing.sparsity, samples, exclude=methods.exclude, progress=progress, **options
        )

    def _objective(self, tuning: FineTuning) -> Recovery:
        if self.module is self._original:
            self.module = editable_copy(self.module)
        return tuning.objective(self.module, self._original, self._narrowed.kept_inputs if self._narrowed else {})

    def _train(
        self, objective: Objective, tuning: FineTuning, steps: int, stage: int = 0, validation: Samples | None = None
    ) -> None:
        score = (lambda _: -mean_loss(objective, validation, None, use_labels=False)) if validation else None
        schedule = tuning.schedule.model_copy(update={"steps": steps, "seed": tuning.schedule.seed + stage})
        snapshot = tuning.snapshots.next() if tuning.snapshots else None
        fit(objective, tuning.samples, schedule, score, snapshot, quiet=tuning.quiet)
