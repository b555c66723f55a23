"""Quantizes one graph for one format, in three stages. None of them measures anything: `repair` does that.

    first_plan   which nodes compute in int8                                       `mixed_precision`
    simulate     the fake-quantized graph, whose tensors keep their real values    `equalization`, `weights`, `lowering`
    lower        the graph as the exporter writes it, but with float ports         `lowering`

`simulate` rounds few-bit weights first, then learns the ranges if it is asked to, and rounds the 8-bit weights last.

The range search runs several times. Two runs with all in int8 give the planner each tensor's error: one that equalizes
through no hard-swish or SiLU, and one that does so through all that it can. It then runs once for each plan and set of
techniques that is tried, because a plan's float nodes change what can be equalized.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from edgekit.graph import Graph, Kind, Node
from edgekit.manifest import Format
from edgekit.quantize.accelerator_limits import check_accelerator_scales
from edgekit.quantize.calibration.statistics import Statistics
from edgekit.quantize.equalization.range_search import FAST_SEARCH, FULL_SEARCH, ChosenRanges, choose_ranges
from edgekit.quantize.formats import rules_for_recipe, suits_dynamic_quantization
from edgekit.quantize.learning.ranges import RangeLearner
from edgekit.quantize.learning.reconstruction import reconstruct_layers
from edgekit.quantize.lowering.channel_padding import pad_depthwise_channels
from edgekit.quantize.lowering.dead_channels import remove_dead_channels
from edgekit.quantize.lowering.decomposition import decompose_integer_ops
from edgekit.quantize.lowering.equalization_folding import fold_equalization_scales
from edgekit.quantize.lowering.int16_activations import with_int16_activations
from edgekit.quantize.lowering.placement import place_qparams
from edgekit.quantize.lowering.scale_limits import with_scales_that_fit
from edgekit.quantize.lowering.short_scales import shorten_scales_and_biases
from edgekit.quantize.lowering.sparsity import sparse_linear_to_conv, store_weights_densely, store_weights_for_strict
from edgekit.quantize.mixed_precision.constraints import find_constraints
from edgekit.quantize.mixed_precision.estimates import RESCALE_CYCLES_PER_ELEMENT, SELF_GATED_OPS, PlanEstimator
from edgekit.quantize.mixed_precision.layer_errors import layer_errors
from edgekit.quantize.mixed_precision.plan import PrecisionPlan, TensorUsers
from edgekit.quantize.mixed_precision.planner import PrecisionPlanner
from edgekit.quantize.weights.bias_correction import correct_biases
from edgekit.quantize.weights.dynamic import multiplying_floats, quantize_dynamically
from edgekit.quantize.weights.int16 import multiply_in_int16
from edgekit.quantize.weights.layers import layers_with_shared_weights, quantize_weights
from edgekit.quantize.weights.storage import bit_width, is_low_bit, low_bit_errors, low_bit_storages
from edgekit.quantize.weights.weight_only import shrink_float_weights
from edgekit.recipe import Recipe, ResolvedPlan
from edgekit.results.report import LayerError

_STALE_ESTIMATE_RATIO = 1.5
"""A heuristic: where the planner's estimate is this many times that from the plan's own ranges, it plans again."""
_MIN_DEAD_SHARE_IF_NARROW = 0.5
"""Removing channels changes which rounded weights meet in a narrow accumulator. Their sums may then exceed its limit,
which can halve the kernel's speed, so at least half of the work must go."""


@dataclass(frozen=True)
class Techniques:
    """The techniques that usually help, and that `repair` turns off where they are measured not to."""

    equalize: bool = True
    clip_outliers: bool = True
    """Without it, every range is min-max, with the widest margin."""
    clipping_penalty: float = 1.0
    """Multiplies feature maps' clipping sensitivity, so their clipping error by its square. Under 1, ranges narrow."""
    compensate_rounding: bool = True
    """GPTQ, in place of rounding to nearest."""
    correct_biases: bool = True
    """Empirical bias correction. The analytic correction for the weights' rounding is always made."""
    float_weights: Literal["int8", "float16", "float32"] = "int8"
    """How the large weights of layers that compute in float are stored. With int8, small ones may run in int16."""
    dynamic: bool = True
    """With int8 weights, those of them that are linear layers on a sequence are quantized dynamically."""
    per_tensor_inputs: frozenset[str] = frozenset()
    """The inputs of such layers that get one range for all their rows, where that is faster."""
    low_bit: bool = True
    """Without it, a storage of under 8 bits is ignored. `repair` then sees only what it can mend."""
    reconstruction_samples: int = 0
    """For learning the rounding of few-bit weights."""
    range_steps: int = 0
    """For learning the ranges and biases."""

    @property
    def quantizes_dynamically(self) -> bool:
        return self.dynamic and self.float_weights == "int8"


ALL_TECHNIQUES = Techniques()
IN_8_BITS = Techniques(low_bit=False)


class Quantizer:
    def __init__(self, graph: Graph, statistics: Statistics, format: Format, recipe: Recipe) -> None:
        self.graph, self.statistics, self.format, self.recipe = graph, statistics, format, recipe
        self.rules = rules_for_recipe(format, recipe)
        self._users = TensorUsers(graph, self.rules)
        self._constraints = find_constraints(graph, statistics, format, self.rules, recipe)
        self._cached_ranges: dict[tuple[PrecisionPlan, bool, bool, float, bool], ChosenRanges] = {}
        self._cached_storages: dict[frozenset[str], dict[str, str]] = {}
        self._last_low_bit: tuple[tuple[PrecisionPlan, Techniques], Graph] | None = None

    def first_plan(self) -> PrecisionPlan:
        """Return the plan that the recipe stores, or else the best one by the estimates."""
        stored = self.recipe.plans.get(self.format)
        return self._estimated_plan() if stored is None else self._stored_plan(stored)

    def dynamic_plan(self) -> PrecisionPlan | None:
        """Return the plan without static int8, if the format runs this graph fastest so, and the recipe allows it."""
        recipe = self.recipe
        wants_static = self._constraints.int8 or "int8" in (recipe.input, recipe.output) or recipe.storage == "dense"
        if (
            wants_static
            or self.format in recipe.plans
            or not (self.rules.prefers_dynamic and suits_dynamic_quantization(self.graph))
        ):
            return None
        return PrecisionPlan(frozenset(node.output for node in self.graph.nodes), frozenset(), 1.0)

    def is_all_float(self, plan: PrecisionPlan) -> bool:
        return not self._int8_nodes(self._float_nodes(plan))

    def simulate(self, plan: PrecisionPlan, techniques: Techniques = ALL_TECHNIQUES) -> Graph:
        """Return the fake-quantized graph. Its tensors have the float model's names and, up to rounding, its values."""
        rules, float32, graph = self.rules, self._float_nodes(plan), self._with_low_bit_weights(plan, techniques)
        if techniques.range_steps:
            learner = self.range_learner(plan, techniques)
            learner.learn(techniques.range_steps)
            graph = self._within_scale_limits(learner.applied_to(graph), plan)
        unrounded = (layer.output for layer in graph.layers() if not graph[layer.inputs[1]].quantization)
        storages = {name: "int8" for name in unrounded if name not in float32}
        graph = quantize_weights(graph, self.statistics, rules, storages, techniques.compensate_rounding)
        graph = self._with_int16(graph, plan)
        if not rules.per_channel_activations:
            graph = decompose_integer_ops(graph, rules, plan.equalized_through)
        return self.correct_biases(graph) if techniques.correct_biases and not self.recipe.fast else graph

    def range_learner(self, plan: PrecisionPlan, techniques: Techniques) -> RangeLearner:
        graph = self._with_int16(self._with_low_bit_weights(plan, techniques), plan)
        ranges, keep_exact = self._ranges(plan, techniques), self._constraints.keep_exact
        return RangeLearner(graph, self.graph, self.statistics, ranges, keep_exact, self.recipe.seed)

    def low_bit_storages(self, plan: PrecisionPlan) -> dict[str, str]:
        """Return the storage of each layer that gets fewer than 8 bits."""
        if plan.float32 not in self._cached_storages:
            graph, keep_exact = self.graph, self._constraints.keep_exact
            float32 = plan.float32 if self.recipe.strict else multiplying_floats(graph, plan.float32)
            storages = low_bit_storages(graph, self.statistics, self.rules, self.recipe.storage, float32, keep_exact)
            self._cached_storages[plan.float32] = storages
        return self._cached_storages[plan.float32]

    def correct_biases(self, simulated: Graph) -> Graph:
        return correct_biases(simulated, self.statistics, self._constraints.keep_exact)

    def lower(self, simulated: Graph, techniques: Techniques = ALL_TECHNIQUES) -> Graph:
        """Return the graph for the exporter. Its outputs differ only by the rounding within float layers."""
        graph, storage = simulated, self.recipe.storage
        if is_low_bit(storage) and not techniques.low_bit:
            storage = None
        if techniques.quantizes_dynamically and storage != "dense":
            graph = quantize_dynamically(
                graph, self.statistics, self.rules, self._constraints.keep_exact, techniques.per_tensor_inputs
            )
        if not self.rules.per_channel_activations:
            graph = fold_equalization_scales(graph)
        if storage is None:  # a codebook may have no zero for the padding
            graph = pad_depthwise_channels(graph, self.rules.depthwise_channel_multiple)
        if self.recipe.strict and self.rules.strict_needs_dense_weights:
            check_accelerator_scales(graph, self.recipe)
            return store_weights_for_strict(self._without_dead_channels(graph), self.rules, may_pack=storage != "dense")
        if storage == "dense":
            return store_weights_densely(self._without_dead_channels(graph))
        if storage is None and techniques.float_weights == "float16":
            storage = "float16"
        if storage or techniques.float_weights == "int8":
            graph = shrink_float_weights(graph, self.statistics, storage, self._constraints.keep_exact, self.graph)
        graph = sparse_linear_to_conv(self._without_dead_channels(graph))
        if self.rules.has_float16_scales and is_low_bit(storage):
            graph = shorten_scales_and_biases(graph)
        if self.rules.has_fast_int16 and storage is None and techniques.float_weights == "int8":
            graph = multiply_in_int16(graph, self.statistics, self._constraints.keep_exact)
        return graph

    @property
    def may_fall_back_to_float(self) -> bool:
        return self.format not in self.recipe.plans and not self.recipe.strict

    def more_precise_plans(self, plan: PrecisionPlan) -> list[PrecisionPlan]:
        return [] if self.format in self.recipe.plans else self.planner.more_precise_plans(plan)

    def estimate_error(self, plan: PrecisionPlan) -> float:
        """Estimate the distortion from the plan's own ranges, which is slower and closer than the planner."""
        return self._ranges(plan, IN_8_BITS).total_error

    def layer_errors(self, plan: PrecisionPlan) -> list[LayerError]:
        int16_nodes = plan.float32 - self._float_nodes(plan)
        of_low_bits = low_bit_errors(self.graph, self.statistics, self.low_bit_storages(plan))
        return layer_errors(plan, self.planner.estimator, self._constraints, int16_nodes, of_low_bits)

    @cached_property
    def planner(self) -> PrecisionPlanner:
        float32 = frozenset(self._constraints.float32)
        equalizable = frozenset(node.output for node in self._int8_nodes(float32) if self._can_equalize_through(node))
        through_none = self._ranges(PrecisionPlan(float32, frozenset(), 0.0), IN_8_BITS)
        through_all = self._ranges(PrecisionPlan(float32, equalizable, 0.0), IN_8_BITS)
        estimator = PlanEstimator(self.graph, self.rules, self._users, equalizable, through_none, through_all)
        return PrecisionPlanner(estimator, self._constraints)

    def _with_low_bit_weights(self, plan: PrecisionPlan, techniques: Techniques) -> Graph:
        """Return the graph with its activations quantized, and the weights of fewer than 8 bits."""
        key = (plan, replace(techniques, correct_biases=False, range_steps=0))
        if self._last_low_bit is None or self._last_low_bit[0] != key:
            graph = place_qparams(
                self.graph, self.rules, self._ranges(plan, techniques).qparams, self._float_nodes(plan)
            )
            graph = self._within_scale_limits(graph, plan)
            storages = self.low_bit_storages(plan) if techniques.low_bit else {}
            if storages and techniques.reconstruction_samples:
                keep_exact, samples = self._constraints.keep_exact, techniques.reconstruction_samples
                graph = reconstruct_layers(
                    graph, self.statistics, self.rules, storages, keep_exact, samples, self.recipe.seed
                )
            elif storages:
                graph = quantize_weights(graph, self.statistics, self.rules, storages, techniques.compensate_rounding)
            self._last_low_bit = key, graph
        return self._last_low_bit[1]

    def _within_scale_limits(self, placed: Graph, plan: PrecisionPlan) -> Graph:
        if self.rules.per_channel_activations:
            return placed
        return with_scales_that_fit(placed, self._float_nodes(plan), self.rules.max_mul_multiplier)

    def _with_int16(self, placed: Graph, plan: PrecisionPlan) -> Graph:
        int16_nodes = plan.float32 - self._float_nodes(plan)
        return with_int16_activations(placed, int16_nodes, self._int8_ports()) if int16_nodes else placed

    def _without_dead_channels(self, graph: Graph) -> Graph:
        """Rounding has made vanishing weights zero, and has bounded every activation."""
        return remove_dead_channels(graph, _MIN_DEAD_SHARE_IF_NARROW if self.rules.weight_limits.accumulator else 0)

    def _can_equalize_through(self, node: Node) -> bool:
        """It takes a depthwise conv, which needs NCHW. Kernels with per-channel activations have no need of it."""
        is_nchw = len(self.graph[node.output].shape) == 4
        return node.op in SELF_GATED_OPS and is_nchw and not self.rules.per_channel_activations

    def _stored_plan(self, stored: ResolvedPlan) -> PrecisionPlan:
        stored.check_modules({node.module for node in self.graph.nodes})
        names = frozenset(node.output for node in self.graph.nodes)
        float32 = names.intersection([*stored.float32, *self._constraints.float32]) - self._constraints.int8
        return PrecisionPlan(float32, names.intersection(stored.gated), stored.price)

    def _estimated_plan(self) -> PrecisionPlan:
        planner = self.planner
        plan = planner.default_plan()
        if planner.estimator.error(plan) < _STALE_ESTIMATE_RATIO * self.estimate_error(plan):
            return plan
        # The planner's errors are those with all in int8, but a float neighbour can free a tensor to be equalized.
        planner.estimator.revise_tensor_errors(self._ranges(plan, IN_8_BITS).tensor_errors)
        return min(plan, planner.default_plan(), key=lambda each: planner.objective(each, self.estimate_error(each)))

    def _float_nodes(self, plan: PrecisionPlan) -> frozenset[str]:
        """Where the rules have int16 kernels, those take all that the planner has chosen to keep from int8."""
        return plan.float32.intersection(self._constraints.float32) if self.rules.int16_ops else plan.float32

    def _int8_ports(self) -> list[str]:
        inputs = self.graph.inputs if self.recipe.input == "int8" else []
        return [*inputs, *(self.graph.outputs.values() if self.recipe.output == "int8" else [])]

    def _int8_nodes(self, float32: Collection[str]) -> list[Node]:
        return [node for node in self.graph.nodes if node.output not in float32]

    def _ranges(self, plan: PrecisionPlan, techniques: Techniques) -> ChosenRanges:
        techniques = replace(techniques, low_bit=techniques.low_bit and is_low_bit(self.recipe.storage))
        key = (plan, techniques.equalize, techniques.clip_outliers, techniques.clipping_penalty, techniques.low_bit)
        if key not in self._cached_ranges:
            self._cached_ranges[key] = self._search_ranges(plan, techniques)
        return self._cached_ranges[key]

    def _search_ranges(self, plan: PrecisionPlan, techniques: Techniques) -> ChosenRanges:
        search = FAST_SEARCH if self.recipe.fast else FULL_SEARCH
        if not techniques.equalize:
            search = search.without_equalization()
        if not techniques.clip_outliers:
            search = search.without_clipping()
        float32 = self._float_nodes(plan)
        quantized_tensors = [x for x in self._users.by_tensor if self._users.is_quantized(x, float32)]
        int8_tensors = [x for x in quantized_tensors if self._users.is_quantized(x, plan.float32)]
        storages = self.low_bit_storages(plan) if techniques.low_bit else {}
        return choose_ranges(
            self.graph,
            self.statistics,
            self.rules,
            quantized_tensors=quantized_tensors,
            int16_tensors=set(quantized_tensors).difference(int8_tensors, self._int8_ports()),
            int8_nodes=self._int8_nodes(float32),
            equalized_through=plan.equalized_through,
            unequalized=self._unequalized_tensors(),
            rescaling_costs=self._rescaling_costs(quantized_tensors, plan),
            low_bit_qmax={name: 2 ** (bit_width(storage) - 1) for name, storage in storages.items()},
            clipping_penalty=techniques.clipping_penalty,
            search=search,
        )

    def _unequalized_tensors(self) -> list[str]:
        """A shared weight cannot absorb two inputs' scales, and an integer port has no float mul to apply them."""
        tensors = [layer.inputs[0] for layer in layers_with_shared_weights(self.graph)]
        if self.recipe.strict or self.recipe.input != "float32" or self.recipe.output != "float32":
            tensors += [*self.graph.inputs, *self.graph.outputs.values()]
        return tensors

    def _rescaling_costs(self, quantized_tensors: list[str], plan: PrecisionPlan) -> dict[str, float]:
        """Equalizing a tensor takes a float mul at a port, or beside a float node that has no weights to absorb it."""
        if self.rules.per_channel_activations:
            return {}
        rescaled, float32 = {*self.graph.inputs, *self.graph.outputs.values()}, self._float_nodes(plan)
        for node in self.graph.nodes:
            if node.output in float32 and node.kind is not Kind.WEIGHTED:
                rescaled.update([*node.inputs, node.output])
        cost_per_element = plan.lagrange_multiplier * RESCALE_CYCLES_PER_ELEMENT
        return {name: cost_per_element * self.graph[name].size for name in quantized_tensors if name in rescaled}
