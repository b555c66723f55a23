"""How the formats differ, as one table. Every stage of the quantizer reads it, and the exporters only write."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from edgekit.accelerators import ACCELERATORS, Accelerator
from edgekit.exporters.native import isa
from edgekit.graph import OPS, Graph, Kind, Node, QParams, packing
from edgekit.graph.qparams import INT8_MAX
from edgekit.graph.weight_limits import NarrowAccumulator, WeightLimits
from edgekit.manifest import Format
from edgekit.recipe import Recipe

_MIN_COMPUTE_BOUND_MACS, _MIN_COMPUTE_BOUND_MACS_PER_WEIGHT = 100_000, 8
"""Heuristics. A layer with fewer MACs takes microseconds, and one that uses each weight less waits for memory."""
_MIN_DYNAMIC_WEIGHTS = 16_384
"""A heuristic: in a smaller layer, finding the input's range takes about as long as int8 saves."""
_MIN_DYNAMIC_SHARE = 0.8
"""Of the multiply-accumulates. A heuristic: with less, the layers that stay in float would take most of the time."""
_DYNAMIC_CYCLES_PER_ELEMENT = 1.0
"""A heuristic, for each input and output: finding a row's range and rounding it, or scaling the result."""
MAX_MULTIPLIER = 2**7
"""Input scale / output scale. It lies one bit inside what XNNPACK takes."""
_MULTIPLIER_UNDER_ONE = 0.99
_MAX_INT16_ADDENDS = 2**16
"""Of a mean. More could overflow its 32-bit sum, and Vela refuses them."""
_INT16_SLOWDOWN = 2
"""A heuristic: an int16 kernel moves twice the bytes, and has half the lanes."""


def can_be_dynamic(graph: Graph, node: Node) -> bool:
    """Whether a node is a large linear layer on a sequence, whose tokens can each get a range of their own."""
    return is_large_linear(graph, node) and len(graph[node.inputs[0]].shape) > 2


def is_large_linear(graph: Graph, node: Node) -> bool:
    return node.op == "linear" and graph[node.inputs[1]].size >= _MIN_DYNAMIC_WEIGHTS


def is_compute_bound(graph: Graph, layer: Node) -> bool:
    min_macs = max(_MIN_COMPUTE_BOUND_MACS, _MIN_COMPUTE_BOUND_MACS_PER_WEIGHT * graph[layer.inputs[1]].size)
    return graph.macs(layer) >= min_macs


def suits_dynamic_quantization(graph: Graph) -> bool:
    """Whether nearly all of the model's work is on sequences, as in a transformer or a recurrent network."""
    weighted = [node for node in graph.nodes if node.kind is Kind.WEIGHTED or node.op == "recurrent"]
    on_sequences = [node for node in weighted if node.op == "recurrent" or can_be_dynamic(graph, node)]
    return sum(map(graph.macs, on_sequences)) > _MIN_DYNAMIC_SHARE * sum(map(graph.macs, weighted))


@dataclass(frozen=True)
class CycleCosts:
    """A linear model of a kernel's time, in CPU cycles.

    The values are heuristics: rough throughputs of each runtime on one core with 256-bit vectors. Only their ratios
    matter, and being fixed they make the choice of precision repeatable.
    """

    per_mac: float
    per_depthwise_mac: float
    per_weight: float
    """For loading it, which is most of a linear layer's time."""
    per_element: float
    """Of the node's first input or its output, whichever is larger."""
    large_depthwise_penalty: float = 1.0
    """How many times more a depthwise MAC costs in a filter beyond 3×3."""

    def on_int16(self) -> "CycleCosts":
        per_activation = ("per_mac", "per_depthwise_mac", "per_element")
        return replace(self, **{name: _INT16_SLOWDOWN * getattr(self, name) for name in per_activation})


@dataclass(frozen=True)
class FormatRules:
    int8_ops: frozenset[str]
    """Operators with a fast integer kernel."""
    strict_ops: frozenset[str]
    """Further operators with a slow one, which only `--strict` uses."""
    float_output_ops: frozenset[str]
    """Operators whose integer kernel can write floats."""
    weight_limits: WeightLimits
    int8_costs: CycleCosts
    float32_costs: CycleCosts
    conversion_cycles: float
    """For each element that is quantized or dequantized."""
    packed_bits: tuple[int, ...] | Callable[[Graph, Node], tuple[int, ...]]
    """What `stored_bits` returns, or how it finds that."""
    has_codebooks: bool = True
    """Any 2^N levels are stored in N bits. Otherwise only the integers from −2^(N−1) to 2^(N−1) − 1 are."""
    has_entropy_coding: bool = False
    """The file decodes its weights as it loads, so that common levels can have shorter codes."""
    packs_float_layers: bool = True
    """A layer that computes in float, and is not dynamic, can have few-bit weights too."""
    per_channel_activations: bool = False
    """Kernels take a scale and a zero point for each channel of an activation, and fuse the elementwise nodes that
    follow. Otherwise each activation has one scale, and each node is a kernel."""
    depthwise_channel_multiple: int = 1
    """Integer depthwise convs are faster with a multiple of this many channels."""
    fixed_output_qparams: Mapping[str, QParams] = field(default_factory=dict)
    """By operator: the only quantization parameters that its kernel can write."""
    lacks_integer_sub: bool = False
    strict_needs_dense_weights: bool = False
    """The runtimes that `--strict` is for, such as TFLite Micro, read no sparse encoding."""
    quantizes_constant_arrays: bool = False
    """An elementwise operator's constant may be rounded to 8 bits even if it is more than one number."""
    prefers_dynamic: bool = False
    """A transformer runs faster with all its linear layers dynamic than with static int8 between its float nodes."""
    has_fast_per_tensor_dynamic: bool = False
    """A dynamic layer is faster with one range for its whole input than with one for each row."""
    has_fast_int16: bool = False
    """A conv is faster on 16-bit integers than on floats."""
    has_float16_scales: bool = False
    """A layer's scales and quantized biases take half the bytes if float16 holds them."""
    accelerator: Accelerator | None = None
    """The profile whose limits hold too."""
    int16_ops: frozenset[str] = frozenset()
    """Operators with a kernel for int16 activations. If there are any, those kernels take the place of the float ones:
    `float32_costs` are theirs, and they run the nodes that a plan lists as `float32`."""
    symmetric_activations: bool = False
    max_mul_multiplier: float = MAX_MULTIPLIER
    """The most that the product of a mul's input scales may be, over its output scale."""

    def stored_bits(self, graph: Graph, layer: Node) -> tuple[int, ...]:
        """Return the widths under 8 at which the format stores an integer layer in fewer bytes, at full speed."""
        return self.packed_bits(graph, layer) if callable(self.packed_bits) else self.packed_bits

    def has_integer_kernel(self, graph: Graph, node: Node) -> bool:
        activations = graph.activations(node)
        if not activations or node.op not in self.int8_ops:
            return False
        if node.op == "mean" and node.attrs["axes"] != (2, 3):  # only global average pooling has one
            return False
        if node.kind is Kind.WEIGHTED or (self.per_channel_activations and node.kind is not Kind.MOVE):
            return True  # these kernels need no constant quantized as an activation is
        # One number can be quantized exactly. An array cannot, and calibration does not measure that error.
        constants = [graph[x] for x in node.inputs if x not in activations and graph[x].dtype == "float32"]
        if all(constant.size <= 1 for constant in constants):
            return True
        return self.quantizes_constant_arrays and node.kind is Kind.ELEMENTWISE

    def has_int16_kernel(self, graph: Graph, node: Node) -> bool:
        if node.op == "mean" and graph[node.inputs[0]].size > _MAX_INT16_ADDENDS * graph[node.output].size:
            return False
        return node.op in self.int16_ops

    def narrow_accumulator(self, graph: Graph, layer: Node) -> NarrowAccumulator | None:
        """Its limit costs precision, and speeds up only a layer that spends its time multiplying."""
        accumulator, weight = self.weight_limits.accumulator, graph[layer.inputs[1]]
        may_gain = is_compute_bound(graph, layer) and not graph.is_depthwise(layer)
        return accumulator if accumulator and may_gain and accumulator.serves(weight.shape[1]) else None

    def weight_qmax(self, graph: Graph, layer: Node, is_low_bit: bool = False) -> int:
        """Return the largest magnitude that the layer's quantized weights may have."""
        if self.narrow_accumulator(graph, layer) and not is_low_bit:
            return INT8_MAX  # the limit on their sums is enough, so one large weight among small ones may use 8 bits
        # With a channel multiplier, ONNX Runtime takes the matrix kernel, which saturates.
        has_depthwise_kernel = graph.is_depthwise(layer) and graph[layer.output].channels == layer.attrs["groups"]
        return self.weight_limits.depthwise if has_depthwise_kernel else self.weight_limits.matrix

    def kernel_cycles(self, graph: Graph, node: Node, int8: bool) -> float:
        if not int8 and not self.int16_ops and can_be_dynamic(graph, node):
            elements = graph[node.inputs[0]].size + graph[node.output].size
            return self.kernel_cycles(graph, node, int8=True) + _DYNAMIC_CYCLES_PER_ELEMENT * elements
        costs = self.int8_costs if int8 else self.float32_costs
        per_mac = costs.per_mac
        if graph.is_depthwise(node):
            is_large = max(graph[node.inputs[1]].shape[2:]) > 3
            per_mac = costs.per_depthwise_mac * (costs.large_depthwise_penalty if is_large else 1)
        weights = graph[node.inputs[1]].size if node.kind is Kind.WEIGHTED else 0
        elements = 0 if node.op == "reshape" else max(graph[x].size for x in (node.output, node.inputs[0]))
        return graph.macs(node) * per_mac + weights * costs.per_weight + elements * costs.per_element

    def for_strict(self, accelerator: str | None = None) -> "FormatRules":
        """Return the rules for `--strict`, under which every node is int8, however slow or coarse."""
        rules = replace(
            self,
            int8_ops=self.int8_ops | self.strict_ops,
            float_output_ops=self.float_output_ops if self.per_channel_activations else frozenset(),
            quantizes_constant_arrays=True,
            packed_bits=packing.micro_bits if self.strict_needs_dense_weights else self.packed_bits,
        )
        return rules._within(ACCELERATORS[accelerator]) if accelerator else rules

    def _within(self, accelerator: Accelerator) -> "FormatRules":
        return replace(
            self,
            accelerator=accelerator,
            int8_ops=self.int8_ops | accelerator.further_ops,
            strict_needs_dense_weights=True,
            packed_bits=self.packed_bits if accelerator.takes_int4 else (),
            has_entropy_coding=False,
            has_float16_scales=False,
            lacks_integer_sub=False,
            depthwise_channel_multiple=1,
            int16_ops=_INT16_OPS if accelerator.takes_int16 else frozenset(),
            float32_costs=self.int8_costs.on_int16() if accelerator.takes_int16 else self.float32_costs,
            symmetric_activations=accelerator.needs_symmetric_activations,
            max_mul_multiplier=_MULTIPLIER_UNDER_ONE if accelerator.needs_mul_multiplier_under_one else MAX_MULTIPLIER,
        )


def _fast_xnnpack_bits(graph: Graph, layer: Node) -> tuple[int, ...]:
    """On a Zen 5, XNNPACK multiplied int2 at half the speed of int8, unless the layer waited for its weights."""
    return tuple(bits for bits in packing.xnnpack_bits(graph, layer) if bits > 2 or not is_compute_bound(graph, layer))


def _ops_of_kind(*kinds: Kind) -> frozenset[str]:
    return frozenset(name for name, op in OPS.items() if op.kind in kinds)


_COMMON_INT8_OPS = _ops_of_kind(Kind.MOVE, Kind.WEIGHTED).union(
    ["add", "mul", "clip", "mean", "hardswish", "silu", "sigmoid", "leaky_relu"]
)
_INT16_OPS = frozenset(["conv", "linear", "add", "sub", "mul", "clip", "mean", "hardswish", "silu", "sigmoid"]).union(
    ["max_pool", "pad", "concat", "reshape", "transpose"]
)

FORMATS = {
    "onnx": FormatRules(
        int8_ops=_COMMON_INT8_OPS,
        strict_ops=frozenset({"softmax", "matmul", "sub"}),
        lacks_integer_sub=True,
        float_output_ops=frozenset({"linear"}),
        # Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits: 2 × 255 × 64 fits, and more saturates.
        weight_limits=WeightLimits(matrix=64, depthwise=127),
        int8_costs=CycleCosts(per_mac=1 / 36, per_depthwise_mac=1 / 4, per_weight=0.06, per_element=0.35),
        # On ARM only 3×3 has a float depthwise kernel. Others are unfolded into a matrix product for each channel.
        float32_costs=CycleCosts(
            per_mac=1 / 15, per_depthwise_mac=1 / 4, per_weight=0.25, per_element=0.35, large_depthwise_penalty=3
        ),
        conversion_cycles=0.6,
        packed_bits=(1, 2, 3, 4, 5, 6),
        depthwise_channel_multiple=16,
        prefers_dynamic=True,
        has_fast_per_tensor_dynamic=True,
        has_entropy_coding=True,
        has_float16_scales=True,
    ),
    "tflite": FormatRules(
        int8_ops=_COMMON_INT8_OPS | {"sub", "tanh"},
        strict_ops=frozenset({"softmax", "matmul", "maximum", "minimum"}),
        float_output_ops=frozenset({"linear"}),
        weight_limits=WeightLimits(matrix=127, depthwise=127),
        int8_costs=CycleCosts(per_mac=1 / 32, per_depthwise_mac=1 / 5, per_weight=0.06, per_element=0.25),
        float32_costs=CycleCosts(per_mac=1 / 15, per_depthwise_mac=1 / 4, per_weight=0.25, per_element=0.35),
        conversion_cycles=0.25,
        packed_bits=_fast_xnnpack_bits,
        has_codebooks=False,
        packs_float_layers=False,
        strict_needs_dense_weights=True,
        prefers_dynamic=True,
        # From TFLite's 8-bit quantization specification, with the zero points shifted to uint8.
        fixed_output_qparams={
            "sigmoid": QParams.affine(1 / 256),
            "softmax": QParams.affine(1 / 256),
            "tanh": QParams.affine(1 / 128, 128),
        },
    ),
    "native": FormatRules(
        int8_ops=_COMMON_INT8_OPS | {"sub", "tanh", "gelu"},
        strict_ops=frozenset(),
        float_output_ops=_ops_of_kind(Kind.WEIGHTED, Kind.ELEMENTWISE) | {"mean"},
        weight_limits=isa.WEIGHT_LIMITS,
        int8_costs=CycleCosts(per_mac=1 / 64, per_depthwise_mac=1 / 18, per_weight=0.04, per_element=0.08),
        float32_costs=CycleCosts(per_mac=1 / 18, per_depthwise_mac=1 / 9, per_weight=0.12, per_element=0.2),
        conversion_cycles=0.0,
        packed_bits=isa.PACKED_BITS,
        per_channel_activations=True,
    ),
}
FORMATS["wasm"] = FORMATS["native"]  # the same kernels, for any CPU


def rules_for(format: Format, cpus: Sequence[str]) -> FormatRules:
    """Native code is compiled for `cpus`, so only their limits bind its weights. Other files may meet any CPU."""
    rules = FORMATS[format]
    if format != "native":
        return rules
    return replace(rules, weight_limits=isa.weight_limits(cpus), has_fast_int16=isa.have_fast_int16(cpus))


def rules_for_recipe(format: Format, recipe: Recipe) -> FormatRules:
    rules = rules_for(format, recipe.cpu)
    if recipe.strict:
        return rules.for_strict(recipe.accelerator)
    # TFLite Micro cannot run the packed weights of a file that is made for XNNPACK.
    return replace(rules, packed_bits=()) if format == "tflite" and recipe.is_for_micro else rules
