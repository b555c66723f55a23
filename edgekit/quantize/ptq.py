"""Post-training quantization from end to end: what the pipeline calls.

`calibrate_graph` runs once. `quantize_graph` then runs for each format:

    plan → quantize → measure on the validation split → while the error is too large, keep more nodes in float
         → round to the storage's bits → learn the rounding and the ranges
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from edgekit.data import IndexedData, Preprocessing
from edgekit.graph import Graph
from edgekit.manifest import Format
from edgekit.quantize.calibration.statistics import Statistics, collect_statistics
from edgekit.quantize.formats import rules_for_recipe
from edgekit.quantize.lowering import ports
from edgekit.quantize.lowering.sparsity import store_weights_densely
from edgekit.quantize.mixed_precision.plan import PrecisionPlan
from edgekit.quantize.quantizer import Quantizer
from edgekit.quantize.repair.fallback import add_margin, fall_back_to_float
from edgekit.quantize.repair.learning import Learning
from edgekit.quantize.repair.trials import QuantizationTrial, try_plan, with_low_bit_weights
from edgekit.quantize.repair.validation_set import ValidationSet
from edgekit.quantize.weights.dynamic import multiplying_floats, quantize_dynamically
from edgekit.quantize.weights.layers import quantize_weights
from edgekit.quantize.weights.storage import is_low_bit, large_layers, low_bit_layers, low_bit_storages, weight_count
from edgekit.quantize.weights.weight_only import shrink_float_weights
from edgekit.recipe import Recipe, ResolvedPlan
from edgekit.results.report import LayerError
from edgekit.tasks.task import Task

_MAX_VALIDATION_SAMPLES = 50
"""A heuristic that bounds the time: every trial runs them all."""
_NOTEWORTHY_SHARE = 0.2
"""A heuristic: if fewer weights keep their 8 bits, a file has about the size that was asked for."""


@dataclass(frozen=True)
class GraphCalibration:
    """All that the quantizer learns from samples. It serves every format."""

    statistics: Statistics
    validation_set: ValidationSet | None = None
    """Without it, the quantizer goes by its estimates alone."""
    learned: dict[Hashable, QuantizationTrial] = field(default_factory=dict)
    """What learning has given so far. `optimize` builds its best candidate a second time."""

    def observed_range(self, tensor: str) -> tuple[float, float] | None:
        """Return the least and greatest value of a float tensor over the calibration split."""
        return self.statistics.observed_range(tensor) if tensor in self.statistics.activations else None


def calibrate_graph(
    graph: Graph,
    calibration: IndexedData,
    validation: IndexedData | None = None,
    seed: int = 0,
    has_class_names: bool = False,
    task: Task | None = None,
) -> GraphCalibration:
    """Collect a float graph's statistics on the calibration split, and keep the validation split to measure on.

    `has_class_names` says that the user named classes. If the output also looks like logits, then only its class
    probabilities count, and not its values. A model whose outputs alone prove it a classifier needs no names for that.
    """
    statistics = collect_statistics(graph, calibration, seed, has_class_names, task)
    if validation is None or not len(validation):
        return GraphCalibration(statistics)
    samples = validation if graph.state else validation[:_MAX_VALIDATION_SAMPLES]
    validation_set = ValidationSet(graph, statistics.distortion, samples)
    statistics.held_out = None if graph.state else samples  # only the calibration split comes with its states
    return GraphCalibration(statistics, validation_set)


@dataclass(frozen=True)
class QuantizedGraph:
    """One format's result for one precision plan."""

    quantizer: Quantizer
    trial: QuantizationTrial
    simulated: Graph
    """Fake-quantized, with every tensor still on the float model's scale. Training may change its weights."""
    was_repaired: bool = False
    """Whether the validation split showed too much error, so that more layers stay in float."""
    learning_steps: int | None = None
    """None if there was no cause to learn."""
    learning_note: str | None = None

    @property
    def plan(self) -> ResolvedPlan:
        return _as_stored(self.trial.plan).model_copy(update={"learning_steps": self.learning_steps})

    def with_weights_of(self, simulated: Graph) -> "QuantizedGraph":
        """`simulated` must have the same quantization parameters."""
        return replace(self, simulated=simulated)

    def layer_errors(self) -> list[LayerError]:
        """Return each module's precision and estimated error."""
        dynamic = {node.module or "(model)" for node in self.trial.lowered.nodes if node.op == "dynamic_linear"}
        return [
            layer.model_copy(update={"precision": "dynamic", "reason": ""}) if layer.module in dynamic else layer
            for layer in self.quantizer.layer_errors(self.trial.plan)
        ]

    def lowered(self, preprocessing: Preprocessing | None) -> Graph:
        """Return the graph as its exporter writes it, with the recipe's input and output types."""
        recipe, statistics = self.quantizer.recipe, self.quantizer.statistics
        graph = _with_pixel_input(self.simulated, recipe, preprocessing)
        is_as_measured = graph is self.trial.simulated
        graph = self.trial.lowered if is_as_measured else self.quantizer.lower(graph, self.trial.techniques)
        if recipe.input == "int8":
            inputs = [x for x in graph.inputs if x in statistics.activations]
            graph = ports.with_quantized_inputs(graph, {x: statistics.observed_range(x) for x in inputs})
        if recipe.output == "int8":
            outputs = {port: x for port, x in self.quantizer.graph.outputs.items() if x in statistics.activations}
            ranges = {port: statistics.needed_range(x) for port, x in outputs.items()}
            graph = ports.with_quantized_outputs(graph, ranges)
        return graph


def quantize_graph(
    graph: Graph, calibration: GraphCalibration, format: Format, recipe: Recipe
) -> Iterator[QuantizedGraph]:
    """Yield the default result, and then ever more precise ones for as long as the caller asks."""
    quantizer, validation_set = Quantizer(graph, calibration.statistics, format, recipe), calibration.validation_set
    dynamic_plan = quantizer.dynamic_plan() if validation_set else None
    default = try_plan(quantizer, validation_set, dynamic_plan) if dynamic_plan else None
    is_dynamic = default is not None and default.passes and default.techniques.quantizes_dynamically
    if default is None or not is_dynamic:
        default = try_plan(quantizer, validation_set, quantizer.first_plan())
    was_repaired = False
    if validation_set and quantizer.may_fall_back_to_float and not is_dynamic:
        repaired = fall_back_to_float(quantizer, validation_set, default)
        was_repaired = repaired is not default
        default = add_margin(quantizer, validation_set, repaired)
    trial, steps, note = with_low_bit_weights(quantizer, validation_set, default), None, None
    if validation_set:
        trial, steps, note = Learning(quantizer, validation_set, trial, default).result(calibration.learned)
    yield QuantizedGraph(quantizer, trial, trial.simulated, was_repaired, steps, note)
    for plan in quantizer.more_precise_plans(default.plan):
        other = with_low_bit_weights(quantizer, validation_set, try_plan(quantizer, validation_set, plan))
        if not steps or other.distortion < trial.distortion:  # the time for learning is spent
            yield QuantizedGraph(quantizer, other, other.simulated, learning_steps=None if steps is None else 0)


def pareto_plans(graph: Graph, calibration: GraphCalibration, format: Format, recipe: Recipe) -> list[ResolvedPlan]:
    """Return the plans of `quantize_graph`, in its order, having quantized by the first alone."""
    default = next(quantize_graph(graph, calibration, format, recipe))
    return [default.plan, *map(_as_stored, default.quantizer.more_precise_plans(default.trial.plan))]


def float_graph(
    graph: Graph,
    calibration: GraphCalibration | None,
    format: Format,
    recipe: Recipe,
    preprocessing: Preprocessing | None,
) -> Graph:
    """Return the graph for float arithmetic, with the recipe's weight storage and input type."""
    if recipe.storage == "dense":
        graph = store_weights_densely(graph)
    elif recipe.storage:
        statistics, rules = calibration.statistics if calibration else None, rules_for_recipe(format, recipe)
        storages = low_bit_storages(graph, statistics, rules, recipe.storage, float32=graph.producers())
        low_bit = quantize_weights(graph, statistics, rules, storages)
        graph = shrink_float_weights(low_bit, statistics, recipe.storage, keep_exact=(), calibrated=graph)
    return _with_pixel_input(graph, recipe, preprocessing)


def dynamic_graph(graph: Graph, format: Format, recipe: Recipe, preprocessing: Preprocessing | None) -> Graph:
    """Quantize without samples: int8 weights, and activations that get their ranges as the file runs."""
    keep_exact = {node.output for node in graph.nodes if recipe.precision_of(node.module) == "float32"}
    rules = rules_for_recipe(format, recipe)
    float32 = multiplying_floats(graph, graph.producers())
    storages = low_bit_storages(graph, None, rules, recipe.storage, float32, keep_exact)
    graph = quantize_dynamically(quantize_weights(graph, None, rules, storages), None, rules, keep_exact)
    graph = shrink_float_weights(graph, None, recipe.storage, keep_exact, graph)
    return _with_pixel_input(graph, recipe, preprocessing)


class LowBitWeights(NamedTuple):
    """Those that get a recipe's storage of under 8 bits, as the format stores them in fewer bytes."""

    number: int
    fewest_bits: float
    """The least mean that the format can store them in."""


def low_bit_weights(graph: Graph, format: Format, recipe: Recipe, plan: ResolvedPlan | None) -> LowBitWeights:
    """Without a plan, no layer is static int8."""
    rules, float32 = rules_for_recipe(format, recipe), set(plan.float32 if plan else graph.producers())
    may_be_dynamic = recipe.precision == "int8" and not recipe.strict
    float32 = multiplying_floats(graph, float32) if may_be_dynamic else float32
    layers = low_bit_layers(graph, rules, recipe.storage, float32)
    counts = [weight_count(graph, [layer]) for layer in layers]
    bits = [min(rules.stored_bits(graph, layer), default=8) for layer in layers]
    return LowBitWeights(weight_count(graph, layers), float(np.average(bits, weights=counts)) if layers else 8)


def storage_notes(graph: Graph, format: Format, recipe: Recipe, plan: ResolvedPlan | None) -> list[str]:
    """Say so if many of the weights that a storage of under 8 bits is meant for keep their 8."""
    if not is_low_bit(recipe.storage) or not large_layers(graph):
        return []
    share = 1 - low_bit_weights(graph, format, recipe, plan).number / weight_count(graph, large_layers(graph))
    note = f"the {format} file keeps 8 bits for {share:.0%} of its weights, as it cannot store them as {recipe.storage}"
    return [note] if share > _NOTEWORTHY_SHARE else []


def _with_pixel_input(graph: Graph, recipe: Recipe, preprocessing: Preprocessing | None) -> Graph:
    if recipe.input != "uint8":
        return graph
    assert preprocessing is not None
    return ports.with_pixel_input(graph, preprocessing.mean, preprocessing.std, on_integers=recipe.strict)


def _as_stored(plan: PrecisionPlan) -> ResolvedPlan:
    return ResolvedPlan(
        float32=sorted(plan.float32), gated=sorted(plan.equalized_through), price=plan.lagrange_multiplier
    )
