"""The strategy alone, against made-up models whose costs and errors follow simple laws."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from edgekit.optimization.budget import Budget
from edgekit.optimization.space import SearchSpace
from edgekit.optimization.strategy import CoordinateSearch, OutOfTime
from edgekit.results.tradeoff import Candidate, Precision, Setting, Structure, TradeOff

ONNX = SearchSpace(get_args(Precision), restructurable=True, break_even_density=0.75)
RESIZING = SearchSpace(get_args(Precision), restructurable=True, sides=(224, 208, 192, 176, 160, 144, 128))
ARITHMETIC = {"fastest": 3, "default": 1, "wider": 0.3, "widest": 0.1, "float32": 0.03, "exact": 0}


class FakeEvaluator:
    """A million weights and 10 ms. `harm` says what each way of shrinking costs."""

    def __init__(self, most=math.inf, fewest_bits=1, **harm):
        self.harm = {"bits": 10, "macs": 1, "sparsity": 1, "rank": 1, "side": 0.1, "arithmetic": 0.004} | harm
        self.most, self.fewest_bits, self.asked = most, fewest_bits, []

    def __call__(self, setting):
        assert setting not in self.asked
        if len(self.asked) >= self.most:
            raise OutOfTime
        self.asked.append(setting)
        made, harm, exact = setting.structure, self.harm, setting.precision == "exact"
        area = ((made.side or 224) / 224) ** 2
        width = (1 - made.macs) * (1 - made.parameters) * (1 - made.rank_error / 2) * (1 - made.channels) ** 2
        weights = round(1e6 * width * (1 - made.sparsity))
        size = (
            50_000
            + weights * (32 if exact else max(setting.bits, self.fewest_bits)) / 8
            + 125_000 * width * bool(made.sparsity)
        )
        pruned = harm["macs"] * made.macs**2 + harm["sparsity"] * made.sparsity**4 + harm["rank"] * made.rank_error**2
        pruned += harm["macs"] * (made.channels**2 + made.parameters**2)
        error = pruned / (1 + made.steps / 100) + harm["side"] * (1 - area) ** 2
        error += harm["arithmetic"] * ARITHMETIC[setting.precision] + harm["bits"] * 4**-setting.bits * (not exact)
        error *= 0.6 if setting.learned else 1
        slower = {"fastest": 0.95, "default": 1}.get(setting.precision, 1.5)
        return Candidate(
            setting=setting,
            size_bytes=round(size),
            latency_ms=10 * area * width**0.7 * slower,
            arena_bytes=round(20_000 + 400_000 * area * (1 - made.channels) * (1 if slower < 1 else 1.2)),
            error=error,
            drop=20 * error,
            weights=weights,
            fewest_bits=self.fewest_bits,
        )


def run_search(budget, goal="accuracy", space=ONNX, evaluate=None):
    search = CoordinateSearch(space, evaluate or FakeEvaluator())
    with suppress(OutOfTime):
        search.run(budget, goal)
    return budget.best(search.candidates, goal), search


def test_a_model_that_already_fits_is_left_alone():
    best, search = run_search(Budget(2, 2e6, 20))
    assert best.setting == Setting()
    assert len(search.candidates) == 1


def test_nothing_is_pruned_where_fewer_bits_lose_next_to_nothing():
    for max_drop, prunes in ((2, False), (0.5, True)):
        best, search = run_search(Budget(max_drop, 700_000))
        assert 0.125 < best.drop < 0.5
        assert any(each.setting.structure != Structure() for each in search.candidates) == prunes


def test_the_error_decides_between_misses_that_cannot_be_told_apart():
    def miss(error, drop, ms=1):
        return Candidate(setting=Setting(), size_bytes=1, latency_ms=ms, error=error, drop=drop, drop_spread=1)

    too_slow = [miss(0.4, 2, ms=2), miss(0.2, 2, ms=2.01), miss(0.1, 2, ms=2.2)]
    assert Budget(3, latency_ms=2).best(too_slow, "accuracy").error == 0.2
    assert Budget(3).best([miss(0.15, 4.5), miss(0.13, 5), miss(0.1, 6)], "accuracy").error == 0.13


def test_bits_fill_the_size_within_three_candidates():
    best, _ = run_search(Budget(2, 550_000), evaluate=FakeEvaluator(most=3))
    assert 0.975 * 550_000 <= best.size_bytes <= 550_000


@pytest.mark.parametrize("gentle", ["macs", "sparsity", "rank"])
def test_whichever_way_does_least_harm_is_found(gentle):
    harm = {"macs": 50, "sparsity": 50, "rank": 50, gentle: 0.01}
    best, _ = run_search(Budget(5, 400_000), evaluate=FakeEvaluator(**harm))
    made = best.setting.structure
    used = {"macs": made.parameters, "sparsity": made.sparsity, "rank": made.rank_error}
    assert [name for name in used if used[name]] == [gentle]


def test_a_model_that_prunes_well_is_pruned_on_until_its_weights_have_enough_bits():
    best, _ = run_search(Budget(5, 280_000), evaluate=FakeEvaluator(fewest_bits=2, macs=0.05))
    assert best.size_bytes <= 280_000
    assert best.setting.structure.parameters > 0.5 and best.setting.bits > 4


def test_before_fine_tuning_pruning_leaves_room_for_three_bits():
    search = CoordinateSearch(ONNX, FakeEvaluator(fewest_bits=2, bits=0.1), fine_tunes=True)
    search.run(Budget(100, 280_000), "accuracy")
    by_structure = {each.setting.structure: each for each in search.candidates if each.setting.structure.parameters}
    assert next(iter(by_structure.values())).setting.bits > 2.6


def test_images_shrink_only_where_that_is_allowed():
    budget = Budget(5, latency_ms=6)
    assert all(each.setting.structure.side is None for each in run_search(budget)[1].candidates)
    best, _ = run_search(budget, space=RESIZING)
    assert best.setting.structure.side == 160
    assert budget.is_feasible(best)


def test_precision_widens_until_the_drop_holds():
    best, _ = run_search(Budget(1, 2e6), evaluate=FakeEvaluator(arithmetic=0.3))
    assert best.setting == Setting(precision="widest")


@pytest.mark.parametrize("goal", ["size", "latency"])
def test_a_cost_as_the_goal_uses_up_the_drop(goal):
    best, search = run_search(Budget(1), goal, RESIZING)
    assert 0.5 < best.drop <= 1
    assert len(search.candidates) < 80


def test_an_impossible_budget_gives_the_nearest():
    budget = Budget(2, 1000)
    best, search = run_search(budget)
    assert not any(map(budget.meets_costs, search.candidates))
    assert best.size_bytes < 700_000


def test_a_way_that_the_model_refuses_is_passed_over():
    evaluate = FakeEvaluator(macs=0.01)
    best, _ = run_search(
        Budget(5, 400_000), evaluate=lambda setting: None if setting.structure.parameters else evaluate(setting)
    )
    assert best.size_bytes <= 400_000


def test_only_changed_models_are_tuned_and_the_best_one_for_longer():
    budget, search = Budget(5, latency_ms=7), CoordinateSearch(ONNX, FakeEvaluator(), tuning_steps=10)
    search.run(budget, "accuracy")
    search.fine_tune_best(budget, "accuracy", 500)
    assert search.candidates[0].setting.structure == Structure()
    assert budget.best(search.candidates, "accuracy").setting.structure.steps == 500


@pytest.mark.parametrize("seed", range(40))
def test_any_reachable_budget_is_reached_in_few_candidates(seed):
    random = np.random.default_rng(seed)
    harm = {name: 10 ** random.uniform(-2, 1) for name in ("macs", "sparsity", "rank", "side")}
    size, latency = random.choice([None, random.uniform(2e5, 1e6)]), random.choice([None, random.uniform(3.5, 11)])
    budget = Budget(100, size, latency)
    best, search = run_search(budget, space=[ONNX, RESIZING][seed % 2], evaluate=FakeEvaluator(**harm))
    assert budget.meets_costs(best)
    assert len(search.candidates) <= 45


@pytest.mark.parametrize("seed", range(20))
def test_a_budget_for_ram_is_reached_beside_the_others(seed):
    random = np.random.default_rng(seed)
    harm = {name: 10 ** random.uniform(-2, 1) for name in ("macs", "sparsity", "rank", "side")}
    size, latency = random.choice([None, random.uniform(2e5, 1e6)]), random.choice([None, random.uniform(3.5, 11)])
    budget = Budget(1000, size, latency, ram_bytes=random.uniform(8e4, 5e5))
    best, search = run_search(budget, space=[ONNX, RESIZING][seed % 2], evaluate=FakeEvaluator(**harm))
    assert best.arena_bytes <= budget.ram_bytes and budget.meets_costs(best)
    assert len(search.candidates) <= 45


def test_ram_is_first_saved_by_int8_and_then_by_smaller_images():
    assert run_search(Budget(5, ram_bytes=450_000), space=RESIZING)[0].setting == Setting(precision="fastest")
    best, _ = run_search(Budget(5, ram_bytes=260_000), space=RESIZING)
    assert best.arena_bytes <= 260_000
    assert best.setting.structure.side <= 176 and best.setting.structure.channels < 0.15


def test_the_curve_holds_only_candidates_that_nothing_beats():
    _, search = run_search(Budget(2, 400_000))
    front = TradeOff(goal="accuracy", candidates=search.candidates, chosen=0).pareto_front("size_bytes")
    for each in search.candidates:
        others = (other for other in search.candidates if other is not each)
        assert (each in front) != any(o.size_bytes <= each.size_bytes and o.error <= each.error for o in others)


def test_below_the_bits_that_the_format_stores_the_model_is_made_smaller():
    best, search = run_search(Budget(5, size_bytes=450_000), evaluate=FakeEvaluator(fewest_bits=3.876))
    assert best.size_bytes <= 450_000 and best.setting.structure != Structure()
    assert min(each.setting.bits for each in search.candidates) == 3.88


@pytest.mark.parametrize(("size_bytes", "learns"), [(600_000, True), (2_000_000, False)])
def test_only_a_candidate_with_few_bits_is_learned(size_bytes, learns):
    budget = Budget(5, size_bytes=size_bytes)
    before, search = run_search(budget)
    search.learn_best(budget, "accuracy")
    best = budget.best(search.candidates, "accuracy")
    assert best.setting == before.setting.model_copy(update={"learned": learns})


def test_where_size_is_the_goal_learning_buys_fewer_bits():
    before, search = run_search(Budget(1), "size", replace(ONNX, restructurable=False))
    search.learn_best(Budget(1), "size")
    best = Budget(1).best(search.candidates, "size")
    assert best.setting.learned and best.size_bytes < 0.94 * before.size_bytes
