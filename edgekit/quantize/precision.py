"""Which nodes run on integers.

At a given price of time, in output error per cycle, the best split is a minimum cut: a tensor costs its rounding
error if any node beside it is int8, and a conversion if they differ. Lower prices give wider and wider plans.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import log, sqrt

import networkx as nx
import numpy as np

from edgekit.graph import Graph, Node
from edgekit.graph.ir import fuses_into_reader
from edgekit.quantize.formats import FormatRules
from edgekit.quantize.ranges import Ranges

GATED_OPS = ("hardswish", "silu")

_ERROR_WEIGHT = 0.8
"""The default plan has the least of this × √error + ln(time): the larger the error, the more time a cut in it is worth."""
_LEAST_SAVING = 0.5
"""It also keeps this share of the time that int8 everywhere would save, however bad the model is at int8."""
_GATE_CYCLES = 0.6
RESCALE_CYCLES = 0.3
_NODE_CYCLES = 2000
_PRICES = np.geomspace(100, 1e-4, 25)
"""In output error per total time."""


@dataclass(frozen=True)
class Plan:
    float32: frozenset[str]
    gated: frozenset[str]
    """Hard-swish and SiLU nodes that spend one more operator to let their channels be equalized."""
    price: float
    """Output error per cycle."""


@dataclass
class Planner:
    graph: Graph
    rules: FormatRules
    plain: Ranges
    """With everything int8 and no node gated."""
    gated: Ranges
    """With everything int8 and all nodes gated that can be."""
    gates: frozenset[str]
    """The nodes that can be."""
    forced: Mapping[str, bool]
    """True for nodes that must be int8, and False for those that must not."""

    def __post_init__(self) -> None:
        self._voters = grid_voters(self.graph, self.rules)
        self._helped = {x.output: self._gains_from_gate(x) for x in self.graph.nodes if x.output in self.gates}
        self._ports = {*self.graph.inputs, *self.graph.outputs.values()}

    def ladder(self) -> list[Plan]:
        """The default plan, then ever more precise ones."""
        fastest = sum(self.rules.cycles(self.graph, node, True) + _NODE_CYCLES for node in self.graph.nodes)
        plans = [self._cut(price / fastest) for price in _PRICES]
        slowest = self.cycles(Plan(frozenset(node.output for node in self.graph.nodes), frozenset(), 0))
        allowed = max(slowest - _LEAST_SAVING * (slowest - self.cycles(plans[0])), self.cycles(plans[0]))
        default = min(
            (plan for plan in plans if self.cycles(plan) <= allowed),
            key=lambda plan: _ERROR_WEIGHT * sqrt(self.error(plan)) + log(self.cycles(plan)),
        )
        # Many prices give one plan. Its ranges work with the one at which the two terms balance.
        balance = 2 * sqrt(self.error(default) + 1e-12) / _ERROR_WEIGHT / self.cycles(default)
        ladder = [Plan(default.float32, default.gated, balance)]
        for plan in plans:
            if self.error(plan) < 0.7 * self.error(ladder[-1]):
                ladder.append(plan)
        return ladder

    def errors(self, gated: frozenset[str]) -> tuple[dict[str, float], dict[str, float]]:
        """Of tensors and of weights, with everything int8."""
        tensors, weights = dict(self.plain.errors), dict(self.plain.weight_errors)
        for name in sorted(gated & self.gates):
            tensors |= {x: self.gated.errors[x] for x in self._helped[name]}
        return tensors, weights

    def error(self, plan: Plan) -> float:
        tensors, weights = self.errors(plan.gated)
        rounded = [x for x in tensors if any(voter not in plan.float32 for voter in self._voters[x])]
        return sum(tensors[x] for x in rounded) + sum(e for x, e in weights.items() if x not in plan.float32)

    def cycles(self, plan: Plan) -> float:
        total = sum(self._cycles(node, node.output not in plan.float32, plan.gated) for node in self.graph.nodes)
        for name, voters in self._voters.items():
            sides = {voter in plan.float32 for voter in voters} | ({True} if name in self._ports else set())
            total += self._conversion(name) if len(sides) == 2 else 0
        return total

    def _cycles(self, node: Node, int8: bool, gated: frozenset[str]) -> float:
        gate = _GATE_CYCLES * self.graph[node.output].size + _NODE_CYCLES if int8 and node.output in gated else 0
        return self.rules.cycles(self.graph, node, int8) + _NODE_CYCLES + gate

    def _conversion(self, name: str) -> float:
        if self.rules.channel_grids:
            return 0.0
        rescaled = name in self.gated.grids and self.gated.grids[name].factor is not None and name not in self._ports
        return (self.rules.conversion_cycles + RESCALE_CYCLES * rescaled) * self.graph[name].size + _NODE_CYCLES

    def _gains_from_gate(self, node: Node) -> list[str]:
        """The node's input and output, and what shares their factors downstream."""
        reached = [node.inputs[0], node.output]
        for later in self.graph.nodes:
            if later.op not in ("conv", "linear", *GATED_OPS) and any(x in reached[1:] for x in later.inputs):
                reached.append(later.output)
        return [x for x in reached if x in self.plain.errors]

    def _cut(self, price: float) -> Plan:
        gated = frozenset(
            node.output
            for node in self.graph.nodes
            if node.output in self.gates
            and sum(self.plain.errors[x] - self.gated.errors[x] for x in self._helped[node.output])
            > price * (_GATE_CYCLES * self.graph[node.output].size + _NODE_CYCLES)
        )
        tensor_errors, weight_errors = self.errors(gated)
        network = nx.DiGraph()  # an edge without a capacity cannot be cut
        network.add_nodes_from(["int8", "float32"])

        def charge(start: object, end: object, cycles: float) -> None:
            network.add_edge(start, end, capacity=round(min(cycles, 1e18)))

        for node in self.graph.nodes:
            name = node.output
            if name in self.forced:
                network.add_edge(*(("int8", name) if self.forced[name] else (name, "float32")))
            else:
                charge(name, "float32", self._cycles(node, True, gated) + weight_errors.get(name, 0) / price)
                charge("int8", name, self._cycles(node, False, gated) + 1)
        for name, error in tensor_errors.items():
            charge((name, "rounded"), "float32", error / price + self._conversion(name))
            charge("int8", (name, "kept"), 0 if name in self._ports else self._conversion(name))
            for voter in self._voters[name]:
                network.add_edges_from([(voter, (name, "rounded")), ((name, "kept"), voter)])
        _, (_, wide) = nx.minimum_cut(network, "int8", "float32")
        float32 = frozenset(node.output for node in self.graph.nodes if node.output in wide)
        return Plan(float32, gated, price)


def grid_voters(graph: Graph, rules: FormatRules) -> dict[str, list[str]]:
    """For each activation, the nodes of which any one, being int8, makes it quantized."""
    voters: dict[str, list[str]] = {x: [] for x, t in graph.tensors.items() if t.data is None and t.dtype == "float32"}
    readers, producers = graph.consumers(), graph.producers()
    for node in graph.nodes:
        for name in graph.activations(node):
            if not (rules.channel_grids and fuses_into_reader(graph, name, producers, readers)):
                voters[name].append(node.output)
        if node.op not in rules.float_output_ops and node.output in voters:
            voters[node.output].append(node.output)
    return voters
