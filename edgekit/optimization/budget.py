"""Whether a candidate keeps to the user's limits, by how much it violates them, and which candidate is the best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from edgekit.budgets.checks import LATENCY_MARGIN
from edgekit.results.tradeoff import Candidate, Goal

_TIMING_NOISE = 0.03
"""A heuristic, as a share of the latency."""
_LATENCY_MARGIN = LATENCY_MARGIN * (1 + _TIMING_NOISE)
"""The chosen file is timed again, and must keep the final check's margin then too."""
_STANDARD_ERRORS = 1.3
"""The normal distribution's 90% quantile: with this much to spare, the final check passes nine times in ten."""
_COST_PENALTY = 0.3
"""A heuristic: a cost over its limit is sure to fail, while a drop expected to be a little over may not."""
_DROP_OFFSET = 0.1
"""In points. It keeps the ratio of two drops finite at zero."""
_NEGLIGIBLE_DROP, _NEGLIGIBLE_SHARE_OF_LIMIT = 0.5, 0.25
"""Heuristics: half a point is about the standard error of a drop that is counted on a thousand samples."""


@dataclass(frozen=True)
class Budget:
    """A violation is the logarithm of a figure over its limit: negative within the limit, and −∞ without one."""

    drop: float
    size_bytes: float | None = None
    latency_ms: float | None = None
    ram_bytes: float | None = None

    def size_violation(self, candidate: Candidate) -> float:
        return math.log(candidate.size_bytes / self.size_bytes) if self.size_bytes else -math.inf

    def latency_violation(self, candidate: Candidate) -> float:
        if not self.latency_ms or not candidate.latency_ms:
            return -math.inf
        return math.log(candidate.latency_ms * _LATENCY_MARGIN / self.latency_ms)

    def ram_violation(self, candidate: Candidate) -> float:
        if not self.ram_bytes or not candidate.arena_bytes:
            return -math.inf
        return math.log(candidate.arena_bytes / self.ram_bytes)

    def runtime_violation(self, candidate: Candidate) -> float:
        """Return the worse of those for latency and RAM, which the storage of the weights does not change."""
        return max(self.latency_violation(candidate), self.ram_violation(candidate))

    def cost_violation(self, candidate: Candidate) -> float:
        """Return 0 where size, latency and RAM are all within their limits."""
        violations = (self.size_violation(candidate), self.latency_violation(candidate), self.ram_violation(candidate))
        return sum(max(violation, 0) for violation in violations)

    def meets_costs(self, candidate: Candidate) -> bool:
        return not self.cost_violation(candidate)

    def meets_accuracy(self, candidate: Candidate) -> bool:
        pessimistic_drop = (candidate.drop or 0) + _STANDARD_ERRORS * candidate.drop_spread
        return not candidate.faults and pessimistic_drop <= self.drop

    def is_feasible(self, candidate: Candidate) -> bool:
        return self.meets_costs(candidate) and self.meets_accuracy(candidate)

    def loses_negligibly(self, candidate: Candidate) -> bool:
        """Whether it is feasible, and no other candidate could be more accurate by enough to be worth building."""
        negligible = min(_NEGLIGIBLE_DROP, _NEGLIGIBLE_SHARE_OF_LIMIT * self.drop)
        return self.is_feasible(candidate) and candidate.drop is not None and candidate.drop <= negligible

    def penalty(self, candidate: Candidate) -> float:
        """Rank infeasible candidates. It is 0 where the budget is expected to hold, if with nothing to spare."""
        penalty = self.cost_violation(candidate)
        if penalty > 0:
            penalty += _COST_PENALTY
        drop = max(candidate.drop or 0, 0)
        penalty += max(math.log((drop + _DROP_OFFSET) / (self.drop + _DROP_OFFSET)), 0)
        if candidate.faults:
            penalty += 1 + math.log1p(candidate.error)
        return penalty

    def tightened(self, goal: Goal, cost: float) -> Self:
        """Return the budget with the goal's own limit set so that `cost` just fits."""
        if goal == "size":
            return replace(self, size_bytes=cost)
        return replace(self, latency_ms=cost * _LATENCY_MARGIN)

    def best(self, candidates: Sequence[Candidate], goal: Goal) -> Candidate:
        """Return the best of the feasible candidates, or else the nearest to feasible."""
        feasible = [candidate for candidate in candidates if self.is_feasible(candidate)]
        if feasible:
            return min(feasible, key=lambda candidate: objective(candidate, goal))
        nearest = min(candidates, key=lambda candidate: (self.penalty(candidate), candidate.error))
        # Figures within their noise of the nearest one's are a tie, which the far steadier error breaks.
        tied_violation = 0 if self.meets_costs(nearest) else self.cost_violation(nearest) + _TIMING_NOISE
        tied = [
            candidate
            for candidate in candidates
            if self.cost_violation(candidate) <= tied_violation
            and len(candidate.faults) <= len(nearest.faults)
            and (candidate.drop or 0) <= (nearest.drop or 0) + nearest.drop_spread
        ]
        return min(tied, key=lambda candidate: candidate.error)


def objective(candidate: Candidate, goal: Goal) -> float:
    """Return the figure that the goal minimizes."""
    return {"accuracy": candidate.error, "size": candidate.size_bytes, "latency": candidate.latency_ms or 0}[goal]
