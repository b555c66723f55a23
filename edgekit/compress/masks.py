"""Which weights to keep, given a score for each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from edgekit.compress.common import check_share
from edgekit.errors import InputError

BLOCK = 4


@dataclass(frozen=True)
class Sparsity:
    """A target. Blocks and N:M groups are runs of input channels, at one kernel position of one output channel."""

    share: float
    run: int = 1
    """The length of a block or group."""
    kept_per_run: int | None = None
    """N of N:M."""
    across_layers: bool = False

    @classmethod
    def parse(cls, sparsity: float | None, pattern: str, scope: str) -> "Sparsity":
        if scope not in ("layer", "global"):
            raise InputError(f"the scope is layer or global, not {scope!r}")
        if found := re.fullmatch(r"(\d{1,3}):(\d{1,3})", pattern):
            kept, run = map(int, found.groups())
            if not 0 < kept < run:
                raise InputError(f"the pattern N:M keeps N of every M weights, so {pattern} is not possible")
            if scope == "global" or (sparsity is not None and abs(sparsity - (1 - kept / run)) > 0.01):
                raise InputError(f"the pattern {pattern} fixes every layer's sparsity at {1 - kept / run:.3g}")
            return cls(1 - kept / run, run, kept)
        if pattern not in ("unstructured", "1x4"):
            raise InputError(f"the pattern is unstructured, 1x4 or N:M such as 2:4, not {pattern!r}")
        if sparsity is None:
            raise InputError(f"the pattern {pattern} needs a sparsity")
        check_share("sparsity", sparsity)
        return cls(sparsity, BLOCK if pattern == "1x4" else 1, None, scope == "global")

    def masks(self, scores: Mapping[str, Tensor], progress: float = 1.0) -> dict[str, Tensor]:
        """True where a weight stays. Part of the way, the share follows Zhu and Gupta's cubic."""
        share = self.share * (1 - (1 - progress) ** 3)
        runs = {name: score.movedim(1, -1).reshape(-1, self.run) for name, score in scores.items()}
        if self.kept_per_run:
            keep = {name: self._keep_per_run(score, share) for name, score in runs.items()}
        elif self.across_layers:
            keep = _keep_across({name: score.sum(1) for name, score in runs.items()}, share)
        else:
            keep = {name: _keep_best(score.sum(1), share) for name, score in runs.items()}
        return {
            name: keep[name]
            .reshape(len(runs[name]), -1)
            .expand(-1, self.run)
            .reshape(score.movedim(1, -1).shape)
            .movedim(-1, 1)
            for name, score in scores.items()
        }

    def _keep_per_run(self, runs: Tensor, share: float) -> Tensor:
        safe = runs.scatter(1, runs.topk(self.kept_per_run or 0).indices, torch.inf)
        return _keep_best(safe.flatten(), share)


def _keep_best(scores: Tensor, share: float) -> Tensor:
    """Drop exactly this share. Among equals, the first go."""
    count = round(share * len(scores))
    if count == 0:
        return torch.ones_like(scores, dtype=torch.bool)
    values = scores.cpu().numpy().copy()
    values.partition(count - 1)
    threshold = float(values[count - 1])
    below, equal = scores < threshold, scores == threshold
    return ~(below | (equal & (equal.cumsum(0) <= count - below.sum())))


def _keep_across(scores: dict[str, Tensor], share: float) -> dict[str, Tensor]:
    # A layer that lost everything would cut the network, so each keeps a fifth of the mean density.
    safe = [
        score.masked_fill(_keep_best(score, 1 - (1 - share) / 5) & (score > 0), torch.inf) for score in scores.values()
    ]
    keep = _keep_best(torch.cat(safe), share)
    return dict(zip(scores, keep.split([len(score) for score in safe]), strict=True))
