"""The steps of quantization, in order, for one format."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from edgekit.errors import InputError
from edgekit.graph import Graph, Kind, Node
from edgekit.graph.exact import must_stay_float
from edgekit.manifest import Format
from edgekit.quantize import lowering, storage
from edgekit.quantize.alignment import align_channels
from edgekit.quantize.bias import correct_biases, layer_results
from edgekit.quantize.executor import Executor
from edgekit.quantize.formats import FORMATS
from edgekit.quantize.precision import GATED_OPS, RESCALE_CYCLES, Plan, Planner, grid_voters
from edgekit.quantize.ranges import QUICK, THOROUGH, Ranges, choose_ranges
from edgekit.quantize.recipe import Recipe
from edgekit.quantize.statistics import Statistics
from edgekit.quantize.weights import round_weights, shared_layers
from edgekit.report.schema import LayerError

_BEYOND_GRADIENTS, _BOLDER = 0.2, (0.4, 0.15)
"""An error this large is no longer linear, so bolder clipping is tried too, and judged by running the graph."""
_NO_KERNEL, _BY_RECIPE, _SENSITIVE = "no int8 kernel", "set by the recipe", "int8 would not be worth its error"


class Quantizer:
    """`plans` says what may stay float, `simulate` rounds by one of them, and `lower` readies that for a file."""

    def __init__(self, graph: Graph, statistics: Statistics, format: Format, recipe: Recipe) -> None:
        self.graph, self.statistics, self.format, self.recipe = graph, statistics, format, recipe
        self.rules = FORMATS[format].for_strict() if recipe.strict else FORMATS[format]
        self._voters = grid_voters(graph, self.rules)
        self._forced, self._reasons = self._find_forced()

    def plans(self) -> list[Plan]:
        """The default plan first, then ever more precise ones."""
        if (resolved := self.recipe.plans.get(self.format)) is None:
            return self._planner.ladder()
        if unknown := {*resolved.float32, *resolved.gated} - {node.output for node in self.graph.nodes}:
            raise InputError(f"the recipe's plan is for another model: this one has no `{min(unknown)}`")
        int8 = {node.output: node.output not in resolved.float32 for node in self.graph.nodes} | self._forced
        float32 = frozenset(name for name in int8 if not int8[name])
        return [Plan(float32, frozenset(resolved.gated), resolved.price)]

    def simulate(self, plan: Plan) -> Graph:
        """The quantized graph, with every tensor still on the float model's own scale."""
        ranges = self._ranges(plan.float32, plan.gated, plan.price)
        examples = () if self.recipe.fast else self.statistics.examples
        float_results = layer_results(self.graph, examples) if examples else {}

        def build(ranges: Ranges, with_weights: bool) -> Graph:
            grids = ranges.grids
            if not self.rules.channel_grids:
                grids = lowering.widen_for_kernels(self.graph, self._integer_nodes(plan.float32), grids)
            graph = lowering.place_grids(self.graph, self.rules, grids, plan.float32)
            if with_weights:
                graph = round_weights(graph, self.statistics, self.rules, plan.float32, self.recipe.storage)
            if not self.rules.channel_grids:
                graph = lowering.expand_activations(graph, self.rules, plan.gated)
            return correct_biases(graph, examples, float_results) if examples else graph

        if examples and sum(ranges.errors.values()) > _BEYOND_GRADIENTS:
            bolder = [self._ranges(plan.float32, plan.gated, plan.price, caution) for caution in _BOLDER]
            expected = Executor(self.graph).predict(examples)
            ranges = min([ranges, *bolder], key=lambda each: _noise(build(each, False), examples, expected))
        return build(ranges, True)

    def lower(self, graph: Graph) -> Graph:
        graph = graph if self.rules.channel_grids else lowering.fold_factors(graph)
        if self.recipe.storage is None:  # a codebook may have no zero for the idle channels
            graph = align_channels(graph, self.rules.depthwise_multiple)
        exact = [name for name, reason in self._reasons.items() if reason == _BY_RECIPE]
        return storage.store_float_layers(graph, self.statistics, self.recipe.storage, exact)

    def layer_errors(self, plan: Plan) -> list[LayerError]:
        """By module, each with the error of its weights and of the tensors that it gives."""
        tensor_errors, weight_errors = self._planner.errors(plan.gated)
        modules: dict[str, list[Node]] = defaultdict(list)
        for node in self.graph.nodes:
            modules[node.module].append(node)
        layers = []
        for module, nodes in modules.items():
            tensors = [x for node in nodes for x in (node.output, *(x for x in node.inputs if x in self.graph.inputs))]
            rounded = [x for x in tensors if any(voter not in plan.float32 for voter in self._voters.get(x, ()))]
            weights = {node.output: weight_errors.get(node.output, 0.0) for node in nodes}
            wide = [node.output for node in nodes if node.output in plan.float32 and node.op != "reshape"]
            layers.append(
                LayerError(
                    module=module or "(model)",
                    precision="float32" if wide else "int8",
                    error=sum(tensor_errors[x] for x in rounded) + sum(e for x, e in weights.items() if x not in wide),
                    error_in_int8=sum(tensor_errors.get(x, 0.0) for x in tensors) + sum(weights.values()),
                    reason=self._reasons.get(wide[0], _SENSITIVE) if wide else "",
                )
            )
        return layers

    @cached_property
    def _planner(self) -> Planner:
        float32 = [name for name, int8 in self._forced.items() if not int8]
        gates = [
            node.output
            for node in self._integer_nodes(float32)
            if node.op in GATED_OPS and len(self.graph[node.output].shape) == 4 and not self.rules.channel_grids
        ]
        plain = self._ranges(float32, (), 0.0)
        gated = self._ranges(float32, gates, 0.0) if gates else plain
        return Planner(self.graph, self.rules, plain, gated, frozenset(gates), self._forced)

    def _integer_nodes(self, float32: Collection[str]) -> list[Node]:
        return [node for node in self.graph.nodes if node.output not in float32]

    def _ranges(self, float32: Collection[str], gated: Collection[str], price: float, caution: float = 1.0) -> Ranges:
        graph, readers, producers = self.graph, self.graph.consumers(), self.graph.producers()
        tensors = [x for x, voters in self._voters.items() if any(voter not in float32 for voter in voters)]
        ports = [*graph.inputs, *graph.outputs.values()]
        integer_ports = self.recipe.strict or self.recipe.input != "float32" or self.recipe.output != "float32"
        factor_costs = {}
        for name in () if self.rules.channel_grids else tensors:
            beside = [*readers[name], *([producers[name]] if name in producers else [])]
            if name in ports or any(node.output in float32 and node.kind is not Kind.WEIGHTED for node in beside):
                factor_costs[name] = price * RESCALE_CYCLES * graph[name].size
        return choose_ranges(
            graph,
            self.statistics,
            self.rules,
            tensors=tensors,
            nodes=self._integer_nodes(float32),
            gated=gated,
            pinned=[node.inputs[0] for node in shared_layers(graph)] + (ports if integer_ports else []),
            factor_costs=factor_costs,
            caution=caution,
            search=QUICK if self.recipe.fast else THOROUGH,
            weight_levels=storage.levels(self.recipe.storage),
        )

    def _find_forced(self) -> tuple[dict[str, bool], dict[str, str]]:
        modules = {node.module for node in self.graph.nodes}
        for override in self.recipe.layers:
            if not any(map(override.covers, modules)):
                raise InputError(f"the recipe's pattern {override.pattern!r} matches no module of the model")
        exact = must_stay_float(self.graph)
        # A float layer would keep 8 bits a weight, and those do more good elsewhere.
        sharing_bits = storage.few_bit_weights(self.graph) if storage.is_mixed(self.recipe.storage) else {}
        forced, reasons, lacking = {}, {}, []
        for node in self.graph.nodes:
            asked = next((o.precision for o in reversed(self.recipe.layers) if o.covers(node.module)), None)
            if node.output in exact or not self.rules.has_integer_kernel(self.graph, node):
                forced[node.output], reasons[node.output] = False, _NO_KERNEL
                lacking += [f"{node.op} in `{node.module or '(model)'}`"] * (self.graph[node.output].dtype == "float32")
            elif asked == "float32":
                forced[node.output], reasons[node.output] = False, _BY_RECIPE
            elif asked or self.recipe.strict or node.output in sharing_bits:
                forced[node.output] = True
        if self.recipe.strict and lacking:
            raise InputError(
                f"--strict cannot be met: {self.format} has no int8 kernel for {', '.join(dict.fromkeys(lacking))}"
            )
        return forced, reasons


def _noise(graph: Graph, inputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Over the signal's power, summed over the outputs."""
    pairs = zip(Executor(graph).predict(inputs), expected, strict=True)
    return sum(
        np.square(a - b, dtype=float).sum() / (np.square(b, dtype=float).sum() + 1e-30)
        for a, b in pairs
        if b.dtype.kind == "f"
    )
