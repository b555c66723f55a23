"""Finds the nodes whose precision is decided before planning: by the format, the values, the recipe or `--strict`."""

from dataclasses import dataclass
from enum import Enum

from edgekit.errors import InputError
from edgekit.graph import Graph, Kind, Node
from edgekit.graph.float_only import must_stay_float
from edgekit.manifest import Format
from edgekit.quantize.calibration.statistics import Statistics
from edgekit.quantize.formats import FormatRules
from edgekit.quantize.mixed_precision.singularities import singularity_guards
from edgekit.recipe import Recipe

_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-15, 1e15
"""Variances and accumulator scales are products of two such values, and must stay well inside float32's 1e±38."""


class FloatReason(Enum):
    """Why a node computes in float, as the report says it."""

    SINGULARITY = "it keeps a logarithm, root or division finite"
    NO_KERNEL = "no int8 kernel"
    EXTREME_VALUES = "its values are too large or too small for int8's scales"
    STATE = "it carries state, in which rounding would add up"
    RECIPE = "set by the recipe"
    SENSITIVE = "int8 would not be worth its error"


@dataclass(frozen=True)
class PrecisionConstraints:
    float32: dict[str, FloatReason]
    """The nodes that must compute in float."""
    int8: frozenset[str]
    """The nodes that must compute in int8."""

    @property
    def keep_exact(self) -> set[str]:
        """The float nodes whose weights and biases must not change either."""
        return {name for name, reason in self.float32.items() if reason is not FloatReason.NO_KERNEL}


def find_constraints(
    graph: Graph, statistics: Statistics, format: Format, rules: FormatRules, recipe: Recipe
) -> PrecisionConstraints:
    """Raises `InputError` where the recipe does not fit the model, or `--strict` cannot be met."""
    _require_patterns_to_match(graph, recipe)
    never_quantized = must_stay_float(graph)
    guards = set() if recipe.strict else singularity_guards(graph)
    on_state_path = set() if recipe.strict else _state_path(graph)
    float32, int8 = {}, set()
    for node in graph.nodes:
        asked = recipe.precision_of(node.module)
        if node.output in guards:
            float32[node.output] = FloatReason.SINGULARITY
        elif asked == "float32":
            float32[node.output] = FloatReason.RECIPE
        elif node.output in never_quantized or not rules.has_integer_kernel(graph, node):
            float32[node.output] = FloatReason.NO_KERNEL
        elif node.output in on_state_path and asked is None:
            float32[node.output] = FloatReason.STATE
        elif _has_extreme_values(node, statistics, recipe.strict):
            float32[node.output] = FloatReason.EXTREME_VALUES
        elif asked == "int8" or (recipe.strict and not rules.has_int16_kernel(graph, node)):
            int8.add(node.output)  # with an int16 kernel, a strict node gets 16 bits or 8, as the planner finds best
    if recipe.strict:
        _require_integer_kernels(graph, format, float32)
    return PrecisionConstraints(float32, frozenset(int8))


def _state_path(graph: Graph) -> set[str]:
    """Return the nodes that lead from a state to the next without a layer between, as an LSTM's cell state does."""
    nodes = [node for node in graph.nodes if node.kind is not Kind.WEIGHTED]
    after_input, before_output = set(graph.state), {graph.outputs[port] for port in graph.state.values()}
    for node in nodes:
        if not after_input.isdisjoint(node.inputs):
            after_input.add(node.output)
    for node in reversed(nodes):
        if node.output in before_output:
            before_output.update(node.inputs)
    return after_input & before_output


def _has_extreme_values(node: Node, statistics: Statistics, strict: bool) -> bool:
    """A strict graph may round a vanishing tensor to zero, which is harmless in a dead branch."""
    magnitudes = [statistics.max_magnitude(x) for x in (*node.inputs, node.output) if x in statistics.activations]
    is_huge = any(magnitude > _MAX_MAGNITUDE for magnitude in magnitudes)
    vanishes = any(0 < magnitude < _MIN_MAGNITUDE for magnitude in magnitudes)
    return is_huge or (vanishes and not strict)


def _require_patterns_to_match(graph: Graph, recipe: Recipe) -> None:
    modules = {node.module for node in graph.nodes}
    for override in recipe.layers:
        if not any(map(override.covers, modules)):
            raise InputError(f"the recipe's pattern {override.pattern!r} matches no module of the model")


def _require_integer_kernels(graph: Graph, format: Format, float32: dict[str, FloatReason]) -> None:
    obstacles = []
    for node in graph.nodes:
        reason, module = float32.get(node.output), node.module or "(model)"
        if reason is FloatReason.NO_KERNEL and graph[node.output].dtype == "float32":
            obstacles.append(f"{node.op} in `{module}`")
        elif reason is FloatReason.EXTREME_VALUES:
            obstacles.append(f"the huge values of `{module}`")
    if obstacles:
        listed = ", ".join(dict.fromkeys(obstacles))
        raise InputError(f"--strict cannot be met: {format} has no int8 kernel for {listed}")
