"""Making up for classes of unequal size, so that each counts alike."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import nn

from edgekit.training.objective import Supervised
from edgekit.training.scores import Outcomes

_MAX_BALANCED_RATIO = 1.5
"""Of the largest class to the smallest. A heuristic: up to this, the priors move few answers."""


@dataclass(frozen=True)
class Balance:
    class_count: int
    is_needed: bool
    """Where it is not, the loss and the score are the plain ones."""

    @classmethod
    def of(cls, labels: np.ndarray, class_count: int, is_wanted: bool) -> Self:
        sizes = np.unique(labels, return_counts=True)[1]
        return cls(class_count, is_wanted and bool(sizes.max() > _MAX_BALANCED_RATIO * sizes.min()))

    @property
    def metric(self) -> str:
        return "mean recall" if self.is_needed else "top-1"

    def score(self, outcomes: Outcomes) -> float:
        return outcomes.mean_recall() if self.is_needed else outcomes.top1()

    def class_weights(self, labels: np.ndarray) -> np.ndarray:
        """Return the mean size of a class over each one's size, or 1 for a class that has no samples."""
        if not self.is_needed:
            return np.ones(self.class_count)
        sizes = np.bincount(labels, minlength=self.class_count)
        return np.where(sizes > 0, sizes[sizes > 0].mean() / np.maximum(sizes, 1), 1)

    def objective(self, model: nn.Module, labels: np.ndarray) -> Supervised:
        return Supervised(model, priors=1 / self.class_weights(labels) if self.is_needed else None)
