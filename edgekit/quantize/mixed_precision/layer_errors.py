"""Sums a plan's estimated errors by the user's modules, for the report."""

from collections import defaultdict
from collections.abc import Mapping

from edgekit.graph import Node
from edgekit.quantize.mixed_precision.constraints import FloatReason, PrecisionConstraints
from edgekit.quantize.mixed_precision.estimates import PlanEstimator
from edgekit.quantize.mixed_precision.plan import PrecisionPlan
from edgekit.results.report import LayerError


def layer_errors(
    plan: PrecisionPlan,
    estimator: PlanEstimator,
    constraints: PrecisionConstraints,
    int16_nodes: frozenset[str],
    low_bit_errors: Mapping[str, float],
) -> list[LayerError]:
    """A module is charged for its weights, the tensors that it produces, and the model's inputs that it reads."""
    graph = estimator.graph
    tensor_errors, node_errors = estimator.tensor_errors(plan.equalized_through), estimator.node_errors()
    nodes_by_module: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        nodes_by_module[node.module].append(node)

    layers = []
    for module, nodes in nodes_by_module.items():
        tensors = []
        for node in nodes:
            tensors += [node.output, *(x for x in node.inputs if x in graph.inputs)]
        quantized = [x for x in tensors if estimator.users.is_quantized(x, plan.float32)]
        wider_nodes = [node.output for node in nodes if node.output in plan.float32 and node.op != "reshape"]
        float_nodes = [name for name in wider_nodes if name not in int16_nodes]
        reasons = [constraints.float32.get(name, FloatReason.SENSITIVE).value for name in float_nodes]
        own_errors = {node.output: node_errors.get(node.output, 0.0) for node in nodes}
        int8_node_error = sum(error for name, error in own_errors.items() if name not in float_nodes)
        low_bit_error = sum(low_bit_errors.get(node.output, 0.0) for node in nodes)
        layers.append(
            LayerError(
                module=module or "(model)",
                precision="float32" if float_nodes else "int16" if wider_nodes else "int8",
                error=sum(tensor_errors[x] for x in quantized) + int8_node_error + low_bit_error,
                error_in_int8=sum(tensor_errors.get(x, 0.0) for x in tensors)
                + sum(own_errors.values())
                + low_bit_error,
                reason=reasons[0] if reasons else "",
            )
        )
    return layers
