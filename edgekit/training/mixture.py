"""The samples that a compressed model is fine-tuned on: the task's own, mixed with any others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from edgekit.data import IndexedData
from edgekit.training.samples import JoinedSamples, Samples

_MAX_OTHERS_PER_OWN, _MAX_REPEATS = 2, 10
"""Heuristics: the task's own samples are most like those that the model will meet, so they are repeated."""


@dataclass(frozen=True)
class Mixture:
    samples: Samples
    sources: Sequence[IndexedData]
    """The data sets that have samples, each once, with the task's own first."""

    @classmethod
    def of(cls, own: IndexedData, others: Sequence[IndexedData]) -> Self:
        others = [data for data in others if len(data)]
        repeats = min(max(round(sum(map(len, others)) / _MAX_OTHERS_PER_OWN / len(own)), 1), _MAX_REPEATS)
        parts = [Samples(own)] * repeats + [Samples(data) for data in others]
        return cls(JoinedSamples(parts) if len(parts) > 1 else parts[0], [own, *others])

    @property
    def distinct_samples(self) -> int:
        return sum(map(len, self.sources))


def without_copies(parts: Sequence[IndexedData], barred: Sequence[IndexedData]) -> list[IndexedData]:
    """Return each part without the samples that are in `barred`, or in an earlier part."""
    seen = {fingerprint for data in barred for fingerprint in data.fingerprints()}
    kept = []
    for data in parts:
        fingerprints = data.fingerprints()
        kept.append(data[[row for row, fingerprint in enumerate(fingerprints) if fingerprint not in seen]])
        seen.update(fingerprints)
    return kept
