"""A precision plan, and the rule that follows from it: a tensor is quantized if any int8 node needs it to be."""

from collections.abc import Collection
from dataclasses import dataclass

from edgekit.graph import Graph
from edgekit.graph.ir import fuses_into_reader
from edgekit.quantize.formats import FormatRules


@dataclass(frozen=True)
class PrecisionPlan:
    float32: frozenset[str]
    """The nodes that compute in float, or with int16 activations where the rules have those. All others use int8."""
    equalized_through: frozenset[str]
    """The hard-swish and SiLU nodes that get an unequalizing conv (see `lowering.decomposition`), so that equalization
    scales pass through them. A recipe stores them under `gated`."""
    lagrange_multiplier: float
    """The distortion that one cycle is worth. The range search weighs the time of a rescaling with it."""

    def has_same_nodes(self, other: "PrecisionPlan") -> bool:
        return self.float32 == other.float32 and self.equalized_through == other.equalized_through


class TensorUsers:
    """For each activation, the nodes that need it quantized if they compute in int8.

    These are its consumers and its producer, but not a producer whose integer kernel can write floats, nor a consumer
    that is fused into the producer's kernel, so that the tensor is never stored.
    """

    def __init__(self, graph: Graph, rules: FormatRules) -> None:
        self.by_tensor: dict[str, list[str]] = {tensor.name: [] for tensor in graph.activation_tensors()}
        consumers, producers = graph.consumers(), graph.producers()
        for node in graph.nodes:
            for name in graph.activations(node):
                is_fused = rules.per_channel_activations and fuses_into_reader(graph, name, producers, consumers)
                if not is_fused:
                    self.by_tensor[name].append(node.output)
            if node.op not in rules.float_output_ops and node.output in self.by_tensor:
                self.by_tensor[node.output].append(node.output)

    def is_quantized(self, tensor: str, float32: Collection[str]) -> bool:
        return any(user not in float32 for user in self.by_tensor.get(tensor, ()))

    def needs_conversion(self, tensor: str, float32: Collection[str]) -> bool:
        """Whether the tensor is needed both quantized and in float."""
        return self.is_quantized(tensor, float32) and any(user in float32 for user in self.by_tensor[tensor])
