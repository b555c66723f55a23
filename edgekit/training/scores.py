"""Evaluating a model during training."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.errors import InputError
from edgekit.training.objective import Objective, logits_of
from edgekit.training.samples import Samples


def device_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Run the block in eval mode without gradients. Afterwards each layer is back in the mode that it had."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


@dataclass(frozen=True)
class Outcomes:
    """A classifier's answers, beside the labels. Scores are in percent."""

    labels: np.ndarray
    answers: np.ndarray

    def top1(self) -> float:
        return 100 * int((self.answers == self.labels).sum()) / len(self.labels)

    def recalls(self) -> dict[int, tuple[int, float]]:
        """Return the number of samples and the recall of each class that has any."""
        sizes = np.bincount(self.labels)
        correct = np.bincount(self.labels, self.answers == self.labels)
        return {int(label): (int(sizes[label]), 100 * correct[label] / sizes[label]) for label in np.flatnonzero(sizes)}

    def mean_recall(self) -> float:
        return statistics.fmean(recall for _, recall in self.recalls().values())


def classify(model: nn.Module, samples: Samples, batch_size: int | None = None) -> Outcomes:
    answers = _for_each_batch(model, samples, batch_size, lambda logits, _: logits.argmax(1))
    assert samples.labels is not None
    return Outcomes(samples.labels, torch.cat(answers).cpu().numpy())


def top1(model: nn.Module, samples: Samples, batch_size: int | None = None) -> float:
    """Return a classifier's top-1 accuracy on labelled `samples`, in percent. The model's mode is left as it was."""
    return classify(model, samples, batch_size).top1()


def cross_entropy(model: nn.Module, samples: Samples, batch_size: int | None = None) -> float:
    """Return a classifier's mean cross-entropy on labelled `samples`."""
    totals = _for_each_batch(model, samples, batch_size, partial(functional.cross_entropy, reduction="sum"))
    return sum(map(float, totals)) / len(samples)


def _for_each_batch(
    model: nn.Module, samples: Samples, batch_size: int | None, measure: Callable[[Tensor, Tensor], Tensor]
) -> list[Tensor]:
    """Return `measure(logits, labels)` of each batch."""
    results = []
    with evaluating(model):
        for inputs, labels in samples.in_order(batch_size, device_of(model)):
            if labels is None:
                raise InputError(f"{samples.data.source} has no labels to measure accuracy against")
            results.append(measure(logits_of(model(*inputs)), labels))
    return results


def mean_loss(objective: Objective, samples: Samples, batch_size: int | None = 16, use_labels: bool = True) -> float:
    """Return the objective's loss in eval mode, averaged over the samples."""
    total = 0.0
    with evaluating(objective):
        for inputs, labels in samples.in_order(batch_size, device_of(objective)):
            total += float(objective(inputs, labels if use_labels else None)) * len(inputs[0])
    return total / len(samples)
