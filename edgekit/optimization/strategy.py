"""Which candidate `optimize` builds next: a coordinate search.

A candidate takes up to a minute, so there are only a dozen or two. A line search follows each dimension alone until
it meets the budget, and then from the incumbent, the most accurate candidate within the limits on cost. Each
candidate gets as many bits per weight as the size allows. Where size or latency is the goal, its limit is bisected.

The constants are heuristics, held to made-up models in the tests: any reachable budget is met in at most 45 candidates.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from edgekit.optimization.budget import Budget, objective
from edgekit.optimization.space import Dimension, Reductions, SearchSpace
from edgekit.results.tradeoff import Candidate, Goal, Precision, Setting, Structure

_MAX_ITERATIONS = 3
"""Of a line search, and of fitting the bits."""
_MAX_RAM_ITERATIONS = 6
"""Of a line search while no candidate fits the RAM. A part of the arena does not shrink, so the secant falls short."""
_MIN_REDUCTION, _MAX_REDUCTION = 0.03, 2.3
"""From 3% of the cost to nine tenths."""
_DESCENT_REDUCTION = 0.3
"""Each move's, where a line search has no violation to aim by."""
_MIN_SLOPE = 0.25
"""Keeps a dimension that hardly helped from being followed to its end at once."""
_TOLERANCE = 0.06
"""A candidate that is this little within a limit has converged."""
_KEPT_WHEN_COMBINING = 0.6
"""The share of the incumbent's reductions that stay while another dimension is tried for the rest."""

_MIN_BITS, _MAX_FEW_BITS = 2.0, 7.9
_MIN_BITS_BEFORE_TUNING = 3.0
"""Fine-tuning mends what pruning loses, and not what rounding does. So pruning then aims to leave room for these."""
_WORTHWHILE_BITS = 0.05
_FULL_SIZE = 0.975
"""A file of this share of its limit has no bits to gain."""
_ERROR_RATIO_PER_BIT = 4
"""Halving a quantizer's scale quarters its squared error."""

_WORTHWHILE_ERROR_RATIO = 0.8
"""More precise arithmetic that gains less than this was not the cause of the error."""
_BITS_BISECTION_FLOOR, _STRUCTURE_BISECTION_FLOOR = 0.35, 0.7
"""The share of the best cost so far that a bisection's bracket reaches down to."""


class OutOfTime(Exception):
    """Raised by `evaluate`, in place of a candidate that there is no time for."""


@dataclass
class CoordinateSearch:
    space: SearchSpace
    evaluate: Callable[[Setting], Candidate | None]
    """It gives None where the model cannot be changed in that way."""
    tuning_steps: int = 0
    """Of fine-tuning, for each restructured model."""
    fine_tunes: bool = False
    """Whether the best of them will be fine-tuned afterwards."""
    _evaluated: dict[Setting, Candidate | None] = field(default_factory=dict)
    _reductions: dict[Structure, Reductions] = field(default_factory=dict)
    _slopes: dict[tuple[Dimension, bool, bool], float] = field(default_factory=dict)
    """The fall in violation per reduction, by dimension and by whether the latency and the RAM were over."""

    @property
    def candidates(self) -> list[Candidate]:
        return [candidate for candidate in self._evaluated.values() if candidate]

    def run(self, budget: Budget, goal: Goal) -> None:
        self._search_within(budget, stop_when_feasible=goal != "accuracy")
        if goal != "accuracy":
            self._minimize_bits(Structure(), budget, goal)
            self._bisect(
                budget,
                goal,
                _STRUCTURE_BISECTION_FLOOR,
                lambda tighter: self._search_within(tighter, stop_when_feasible=True),
            )

    def best_restructured(self, budget: Budget, goal: Goal) -> Setting | None:
        restructured = [each for each in self.candidates if each.setting.structure != Structure()]
        return budget.best(restructured, goal).setting if restructured else None

    def fine_tune_best(self, budget: Budget, goal: Goal, steps: int) -> None:
        """Fine-tune the most promising of the restructured models for longer."""
        setting = self.best_restructured(budget, goal)
        if setting is None:
            return
        structure = setting.structure.model_copy(update={"steps": steps})
        self._fit_bits(setting.model_copy(update={"structure": structure}), budget)
        self._minimize_bits(structure, budget, goal)

    def learn_best(self, budget: Budget, goal: Goal) -> None:
        """Learn the best candidate's rounding and ranges. Where size is the goal, spend the gain on fewer bits."""
        best = budget.best(self.candidates, goal)
        if not self.space.gains_from_learning(best.setting):
            return
        learned = self._candidate(best.setting.model_copy(update={"learned": True}))
        if learned and budget.size_violation(learned) > 0 >= budget.size_violation(best):
            self._fit_bits(learned.setting, budget)  # its code came out longer
        elif learned and goal == "size" and budget.is_feasible(best) and 0 < learned.error < best.error:
            spare_bits = math.log(best.error / learned.error, _ERROR_RATIO_PER_BIT)
            bits = round(max(best.setting.bits - spare_bits, _fewest_bits(best)), 2)
            if bits < best.setting.bits - _WORTHWHILE_BITS:
                self._candidate(learned.setting.model_copy(update={"bits": bits}))

    def _candidate(self, setting: Setting) -> Candidate | None:
        if setting not in self._evaluated:
            self._evaluated[setting] = self.evaluate(setting)
        return self._evaluated[setting]

    def _any_feasible(self, budget: Budget) -> bool:
        return any(map(budget.is_feasible, self.candidates))

    def _incumbent(self, budget: Budget) -> Candidate:
        """Return the most accurate candidate within the size, latency and RAM, or else the nearest to them."""
        return min(self.candidates, key=lambda candidate: (budget.cost_violation(candidate), candidate.error))

    def _search_within(self, budget: Budget, stop_when_feasible: bool) -> None:
        """Look for the most accurate candidate within the budget, or only for any."""
        unchanged = self._unchanged_model(budget)
        start = self._fit_bits(unchanged.setting, budget) or unchanged
        start_is_lossless = budget.meets_costs(start) and start.setting.bits == 8
        nothing_to_gain = start_is_lossless or (not self.fine_tunes and budget.loses_negligibly(start))

        def is_done() -> bool:
            return nothing_to_gain or (stop_when_feasible and self._any_feasible(budget))

        dimensions = self._dimensions_for(start, budget)
        for dimension in dimensions:
            if not is_done():
                self._line_search({}, dimension, start, budget)
        further = self.space.dimensions_for_size() if budget.size_bytes else []
        for dimension in dict.fromkeys(dimensions + further):
            if not is_done():
                self._combine_with_incumbent(dimension, start, budget, may_back_off=dimension in dimensions)
        self._raise_precision(budget)

    def _dimensions_for(self, start: Candidate, budget: Budget) -> list[Dimension]:
        for_ram = self.space.dimensions_for_ram() if budget.ram_violation(start) > 0 else []
        for_latency = self.space.dimensions_for_latency() if budget.latency_violation(start) > 0 else []
        return [*dict.fromkeys(for_ram + for_latency)] or self.space.dimensions_for_size()

    def _unchanged_model(self, budget: Budget) -> Candidate:
        """Return the model at the default precision, or at another where that is too slow or needs too much RAM."""
        default = self._candidate(Setting())
        assert default is not None
        found = [default]
        may_mend: dict[Precision, Callable[[Candidate], float]] = {
            "fastest": budget.runtime_violation,
            "float32": budget.latency_violation,
        }
        for precision, violation in may_mend.items():
            if precision in self.space.precisions and all(violation(each) > 0 for each in found):
                found += filter(None, [self._candidate(Setting(precision=precision))])
        # A precision must be clearly cheaper to be worth its error.
        return min(found, key=lambda each: max(budget.runtime_violation(each), 0) + 0.5 * math.sqrt(each.error))

    def _combine_with_incumbent(
        self, dimension: Dimension, start: Candidate, budget: Budget, may_back_off: bool
    ) -> None:
        incumbent = self._incumbent(budget)
        reductions = self._reductions.get(incumbent.setting.structure, {})
        if not reductions or dimension in reductions:
            return
        if may_back_off and budget.meets_costs(incumbent) and not budget.meets_costs(start):
            kept = {name: reduction * _KEPT_WHEN_COMBINING for name, reduction in reductions.items()}
            self._line_search(kept, dimension, start, budget, share=1 - _KEPT_WHEN_COMBINING)
        else:
            self._line_search(reductions, dimension, incumbent, budget)

    def _structural_violation(self, candidate: Candidate, budget: Budget) -> float:
        """Return how far it is over the budget in a way that fewer bits cannot mend."""
        can_drop_bits = candidate.setting.bits > _fewest_bits(candidate)
        size_violation = -math.inf if can_drop_bits else budget.size_violation(candidate)
        return max(budget.runtime_violation(candidate), size_violation)

    def _line_search(
        self, origin: Reductions, dimension: Dimension, start: Candidate, budget: Budget, share: float = 1
    ) -> None:
        """Go along one dimension just far enough to remove `share` of `start`'s violation, by the secant method."""
        violation = share * self._structural_violation(start, budget)
        if self.fine_tunes and budget.size_bytes and start.setting.bits < _MIN_BITS_BEFORE_TUNING:
            size = start.size_bytes + start.weights * (_MIN_BITS_BEFORE_TUNING - start.setting.bits) / 8
            violation = max(violation, share * math.log(size / budget.size_bytes))
        if violation <= 0:
            self._descend(origin, dimension, start, budget)
            return
        slope_key = (dimension, budget.latency_violation(start) > 0, budget.ram_violation(start) > 0)
        reduction = violation / self._slopes.get(slope_key, 1)
        # What goes beyond the size is spent on bits, so there it is better to overshoot, and to go on.
        is_for_size = budget.runtime_violation(start) <= 0
        overshoot = _DESCENT_REDUCTION / 2 if is_for_size else 0
        for iteration in range(_MAX_RAM_ITERATIONS):
            reduction = _clamp_reduction(reduction)
            incumbent = self._incumbent(budget)
            if iteration >= _MAX_ITERATIONS and budget.ram_violation(incumbent) <= 0:
                return
            found = self._reduced(start, {**origin, dimension: reduction}, budget)
            if found is None:
                reduction /= 2
                continue
            if is_for_size and budget.meets_costs(found):
                self._descend(origin, dimension, found, budget, reduction)
                return
            remaining = max(self._structural_violation(found, budget), -violation)
            slope = self._slopes[slope_key] = max((violation - remaining) / reduction, _MIN_SLOPE)
            # One that overshot gets more accurate on the way back, so it may be further behind.
            allowed_error = incumbent.error * (1 if remaining > 0 else 4)
            is_dominated = budget.meets_costs(incumbent) and found.error > allowed_error
            has_converged = -_TOLERANCE <= remaining <= 0
            is_at_end = remaining > 0 and reduction == _MAX_REDUCTION
            if is_dominated or has_converged or is_at_end:
                return
            reduction += (remaining + _TOLERANCE / 2) / slope + overshoot

    def _descend(
        self, origin: Reductions, dimension: Dimension, start: Candidate, budget: Budget, reached: float = 0
    ) -> None:
        """Go along one dimension while the error falls, as it can where fewer weights get more bits each."""
        step, previous = _DESCENT_REDUCTION, start
        for _ in range(_MAX_ITERATIONS):
            found = self._reduced(previous, {**origin, dimension: _clamp_reduction(reached + step)}, budget)
            if found is None:
                step /= 2
            elif found.error < previous.error and budget.meets_costs(found):
                reached, previous = reached + step, found
            else:
                return

    def _reduced(self, start: Candidate, reductions: Reductions, budget: Budget) -> Candidate | None:
        structure = self.space.structure(reductions, self.tuning_steps)
        self._reductions.setdefault(structure, reductions)
        return self._fit_bits(start.setting.model_copy(update={"structure": structure}), budget)

    def _fit_bits(self, setting: Setting, budget: Budget) -> Candidate | None:
        """Return the setting's candidate with as many bits per weight as the size allows."""
        found = self._candidate(setting)
        for _ in range(_MAX_ITERATIONS):
            if not (found and found.weights and budget.size_bytes):
                break
            spare_bytes = (1 + _FULL_SIZE) / 2 * budget.size_bytes - found.size_bytes
            bits = found.setting.bits + 8 * spare_bytes / found.weights
            bits = 8 if bits >= 8 else round(min(max(bits, _fewest_bits(found)), _MAX_FEW_BITS), 2)
            least_error = found.error * min(_ERROR_RATIO_PER_BIT ** (found.setting.bits - bits), 1)
            incumbent = self._incumbent(budget)
            is_dominated = budget.meets_costs(incumbent) and least_error > incumbent.error
            if is_dominated or _FULL_SIZE <= found.size_bytes / budget.size_bytes <= 1:
                break
            found = self._candidate(found.setting.model_copy(update={"bits": bits}))
        return found

    def _raise_precision(self, budget: Budget) -> None:
        """Spend what is left of the limits on more precise arithmetic, until a file is accurate enough."""
        incumbent = self._incumbent(budget)
        setting, precisions = incumbent.setting, self.space.precisions
        is_compressed = setting.bits < 8 or setting.structure != Structure()
        for precision in precisions[precisions.index(setting.precision) + 1 :]:
            if self._any_feasible(budget) or not budget.meets_costs(incumbent):
                return
            if precision == "exact" and setting.bits < 8:
                return
            found = self._fit_bits(setting.model_copy(update={"precision": precision}), budget)
            if found is None or (is_compressed and found.error > _WORTHWHILE_ERROR_RATIO * incumbent.error):
                return

    def _minimize_bits(self, structure: Structure, budget: Budget, goal: Goal) -> None:
        feasible = [
            each for each in self.candidates if each.setting.structure == structure and budget.is_feasible(each)
        ]
        if feasible and goal == "size":
            setting = feasible[0].setting
            self._bisect(budget, goal, _BITS_BISECTION_FLOOR, lambda tighter: self._fit_bits(setting, tighter))

    def _bisect(self, budget: Budget, goal: Goal, floor: float, attempt: Callable[[Budget], object]) -> None:
        """Bisect on the goal's cost, between the best so far and the highest that was missed."""
        missed = 0.0
        while self._any_feasible(budget):
            reached = objective(budget.best(self.candidates, goal), goal)
            if missed > reached / (1 + 2 * _TOLERANCE):
                return
            aim = math.sqrt(max(missed, floor * reached) * reached)
            attempt(budget.tightened(goal, aim))
            if objective(budget.best(self.candidates, goal), goal) > aim:
                missed = aim


def _fewest_bits(candidate: Candidate) -> float:
    return max(math.ceil(100 * candidate.fewest_bits) / 100, _MIN_BITS)


def _clamp_reduction(reduction: float) -> float:
    return min(max(reduction, _MIN_REDUCTION), _MAX_REDUCTION)
