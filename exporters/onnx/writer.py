"""Writes a graph as an ONNX model in QDQ form.

An integer node is its float operator between DequantizeLinear and QuantizeLinear. Each is written in the pattern
that ONNX Runtime fuses into one integer kernel. Signed activations are for TensorRT, and get its plainer form: only
QuantizeLinear and DequantizeLinear touch integers, and biases are floats.
"""

from collections.abc import Sequence
from math import inf
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from edgekit import __version__
from edgekit.errors import InputError
from edgekit.exporters.onnx.attention import project_tokens_first, scale_tokens_after_heads_merge
from edgekit.exporters.onnx.builder import OnnxBuilder
from edgekit.exporters.onnx.layer_norms import LayerNorm, layer_norms
from edgekit.exporters.onnx.operators import OPERATORS, OWN_CONSTANTS, tanh_gelu
from edgekit.exporters.onnx.weights import float_weight, integer_weight, scales_and_biases, would_saturate
from edgekit.exporters.onnx.workarounds import block_transposes_before_resize, flatten_linear_inputs
from edgekit.graph import NO_CLIP, Graph, Kind, Node, QParams, Tensor, passes
from edgekit.graph.qparams import INT8_OFFSET, quantize_bias
from edgekit.manifest import ANY_SIZE, MANIFEST_KEY, Manifest, Port

_MAX_BYTES = 2**31 - 2**20
"""Protobuf's limit of 2 GB, less room for the nodes."""
_OPS_WITHOUT_QDQ = ("pad", "depth_to_space")
"""ONNX Runtime would run these in float between a QDQ pair, so they take the quantized values directly."""
_LAYER_NORM_OPSET = 17


def write(graph: Graph, manifest: Manifest, path: Path) -> None:
    """Write a float graph, or one that is lowered for ONNX, with the manifest in its metadata."""
    graph = block_transposes_before_resize(flatten_linear_inputs(graph))
    graph = scale_tokens_after_heads_merge(project_tokens_first(graph))
    passes.check_lowered(graph, "ONNX")
    builder = _QdqWriter(graph, manifest).build()
    if sum(len(tensor.raw_data) for tensor in builder.initializers) > _MAX_BYTES:
        raise InputError("the model's weights exceed the 2 GB that one ONNX file holds")
    inputs, outputs = list(map(_value_info, manifest.inputs)), list(map(_value_info, manifest.outputs))
    opsets = [helper.make_opsetid("", builder.opset)]
    model = helper.make_model(
        helper.make_graph(
            builder.nodes, "model", inputs, outputs, builder.initializers, value_info=builder.value_infos
        ),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="edgekit",
        producer_version=__version__,
    )
    described = manifest.model_copy(update={"min_runtime": _min_runtime(graph), "metadata": {}})
    helper.set_model_props(model, manifest.metadata | {MANIFEST_KEY: described.model_dump_json()})
    path.write_bytes(model.SerializeToString())


def _min_runtime(graph: Graph) -> str:
    has_integer_depth_to_space = any(
        node.op == "depth_to_space" and graph[node.output].quantization for node in graph.nodes
    )
    return "onnxruntime 1.21" if has_integer_depth_to_space else "onnxruntime 1.18"


def _value_info(port: Port) -> onnx.ValueInfoProto:
    shape = [port.open_axes.get(axis) or _dimension(length) for axis, length in enumerate(port.shape)]
    return helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype)), shape)


def _dimension(length: int) -> int | str | None:
    if length == ANY_SIZE:
        return None
    if length > 0:
        return length
    return "batch" if length == -1 else f"batch_times_{-length}"


class _QdqWriter:
    def __init__(self, graph: Graph, manifest: Manifest) -> None:
        self.graph, self.manifest = graph, manifest
        self.consumers, self.producers = graph.consumers(), graph.producers()
        self.b = OnnxBuilder([port.name for port in manifest.inputs + manifest.outputs])
        # By tensor of the graph: the name in the file of its quantized values, and of its float values.
        self.quantized: dict[str, str] = {}
        self.floats: dict[str, str] = {}

    def build(self) -> OnnxBuilder:
        for name, port in zip(self.graph.inputs, self.manifest.inputs, strict=True):
            self.b.declare_input(port.name, self.graph[name].shape)
            if self.graph[name].quantization is None:
                self.floats[name] = port.name
            elif port.dtype == "int8" and not self.graph[name].qparams.is_signed:
                self.quantized[name] = self._shifted(port.name, 128, np.uint8)
            else:
                self.quantized[name] = port.name
        norms = {node: norm for norm in layer_norms(self.graph) for node in norm.nodes}
        normalized = {norm.input for norm in norms.values()}
        for node in self.graph.nodes:
            self.b.module = node.module
            if node.output in normalized and self._is_float_sum(node):
                # ONNX Runtime would fuse an Add into SkipLayerNormalization, which is several times slower than both.
                self.floats[node.output] = self.b.node("Sum", *map(self._real, node.inputs))
            elif node not in norms:
                self._write(node)
            elif node is norms[node].nodes[-1]:
                self.floats[node.output] = self._clipped(self._layer_norm(norms[node]), node.clip)
        self.b.module = ""
        for name, port in zip(self.graph.outputs.values(), self.manifest.outputs, strict=True):
            if port.dtype in ("int8", "uint8") and name in self.quantized:
                value = self.quantized[name]
                if port.dtype == "int8" and not self.graph[name].qparams.is_signed:
                    value = self._shifted(value, -128, np.int8)
            else:
                value = self._real(name)
            self.b.node("Identity", value, output=port.name)
        return self.b

    def _is_float_sum(self, node: Node) -> bool:
        is_float = self.graph[node.output].quantization is None
        return node.op == "add" and is_float and node.clip == NO_CLIP and len(self.graph.activations(node)) == 2

    def _layer_norm(self, norm: LayerNorm) -> str:
        b = self.b
        b.opset = max(b.opset, _LAYER_NORM_OPSET)
        if norm.scale is None:
            scale = b.node("Expand", b.constant(1, np.float32), b.integers(self.graph[norm.input].shape[norm.axis :]))
        else:
            scale = b.constant(norm.scale)
        bias = [] if norm.bias is None else [b.constant(norm.bias)]
        return b.node("LayerNormalization", self._real(norm.input), scale, *bias, axis=norm.axis, epsilon=norm.eps)

    def _shifted(self, quantized: str, by: int, dtype: type) -> str:
        """Signed ports are shifted as integers: signed activations would cost ONNX Runtime its fusions on x86."""
        return self.b.cast(self.b.node("Add", self.b.cast(quantized, np.int32), self.b.constant(by, np.int32)), dtype)

    def _scale_and_zero_point(self, qparams: QParams) -> tuple[str, str]:
        dtype = np.int8 if qparams.is_signed else np.uint8
        return self.b.constant(qparams.scale), self.b.constant(qparams.zero_point, dtype)

    def _real(self, name: str) -> str:
        """Return the name of a tensor's float values, dequantizing it on first use."""
        tensor = self.graph[name]
        if name not in self.floats and tensor.quantization is None:
            self.floats[name] = self.b.constant(tensor.values)
        elif name not in self.floats:
            quantized = self.quantized.get(name) or self.b.constant(tensor.quantized_values)
            self.floats[name] = self.b.node("DequantizeLinear", quantized, *self._scale_and_zero_point(tensor.qparams))
        return self.floats[name]

    def _write(self, node: Node) -> None:
        graph, qparams = self.graph, self.graph[node.output].quantization
        shapes = [graph[x].shape for x in node.inputs]
        if qparams is not None and qparams.is_signed:
            value = OPERATORS[node.op](self.b, shapes, *self._operands(node), **node.attrs)
            value = self._clipped(value, qparams.unsaturated(node.clip))
            self.quantized[node.output] = self.b.node("QuantizeLinear", value, *self._scale_and_zero_point(qparams))
            return
        if qparams is not None and node.op in _OPS_WITHOUT_QDQ:
            fill = [self._scale_and_zero_point(qparams)[1]] if node.op == "pad" else []
            x = self.quantized[node.inputs[0]]
            self.quantized[node.output] = OPERATORS[node.op](self.b, shapes, x, *fill, **node.attrs)
            return
        if self._only_rescales(node):
            self.quantized[node.output] = self.quantized[node.inputs[0]]
            return
        if node.op == "gelu" and self._is_rounded_dynamically(node.output):
            # It takes two thirds of the time, and its error is well under that of rounding to 8 bits.
            value = tanh_gelu(self.b, self._real(node.inputs[0]))
        else:
            value = OPERATORS[node.op](self.b, shapes, *self._operands(node), **node.attrs)
        if qparams is None:
            self.floats[node.output] = self._clipped(value, node.clip)
            return
        # A clip before the quantization would unfuse the operator, unless it were redundant anyway.
        quantized = self.b.node("QuantizeLinear", value, *self._scale_and_zero_point(qparams))
        if not qparams.saturates_within(node.clip):
            low, high = (self.b.constant(qparams.quantize(bound)) for bound in node.clip)
            quantized = self.b.node("Clip", quantized, low, high)
        self.quantized[node.output] = quantized

    def _is_rounded_dynamically(self, name: str) -> bool:
        """Whether only dynamic layers read a tensor, directly or after a constant scale or shift."""

        def rounds(reader: Node) -> bool:
            is_affine = reader.op in ("add", "sub", "mul") and self.graph[reader.inputs[1]].data is not None
            return self._is_rounded_dynamically(reader.output) if is_affine else reader.op == "dynamic_linear"

        return name not in self.graph.outputs.values() and all(map(rounds, self.consumers[name]))

    def _operands(self, node: Node) -> Sequence[str | Tensor]:
        own_constants = OWN_CONSTANTS.get(node.op, ())
        if node.kind is Kind.WEIGHTED and not own_constants:
            return self._layer_inputs(node)
        return [self.graph[x] if index in own_constants else self._real(x) for index, x in enumerate(node.inputs)]

    def _only_rescales(self, node: Node) -> bool:
        """Whether the node multiplies by a number and its scale by the same, so that no quantized value changes."""
        if node.op != "mul" or node.inputs[0] not in self.quantized or node.clip != NO_CLIP:
            return False
        x, number, result = (self.graph[x] for x in (*node.inputs, node.output))
        if number.data is None or number.size > 1 or result.quantization is None:
            return False
        same_scale = np.isclose(x.qparams.scale * number.values.item(), result.qparams.scale, rtol=1e-5, atol=0)
        return bool(same_scale and x.qparams.zero_point == result.qparams.zero_point)

    def _clipped(self, value: str, clip: tuple[float, float]) -> str:
        if clip == NO_CLIP:
            return value
        if clip == (0, inf):
            return self.b.node("Relu", value)
        return self.b.node("Clip", value, *(self.b.constant(np.nan_to_num(np.float32(bound))) for bound in clip))

    def _layer_inputs(self, node: Node) -> list[str]:
        b, (x, weight, bias) = self.b, (self.graph[name] for name in node.inputs)
        if x.quantization is None:
            return [self._float_layer_input(node), float_weight(b, weight), b.constant(bias.values)]
        scale = weight.qparams.scale.ravel()
        if x.qparams.is_signed:  # TensorRT computes no scale or zero point, and dequantizes no int32
            qparams = b.constant(scale), b.constant(np.zeros(len(scale), np.int8))
            real_weight = b.node("DequantizeLinear", integer_weight(b, weight), *qparams, axis=0)
            return [self._real(x.name), real_weight, b.constant(bias.values)]
        has_depthwise_kernel = self.graph.is_depthwise(node) and len(scale) == node.attrs["groups"]
        is_unsigned = would_saturate(weight) and not has_depthwise_kernel
        zero_point = b.constant(INT8_OFFSET, np.uint8) if is_unsigned else b.constant(0, np.int8)
        (zero_points,) = b.shared_node("Expand", zero_point, b.integers([len(scale)]))
        scales, quantized_bias = scales_and_biases(b, weight, quantize_bias(bias.values, scale * x.qparams.scale))
        bias_scales = b.node("Mul", scales, b.constant(x.qparams.scale))
        return [
            self._real(x.name),
            b.node("DequantizeLinear", integer_weight(b, weight, is_unsigned), scales, zero_points, axis=0),
            b.node("DequantizeLinear", quantized_bias, bias_scales, axis=0),
        ]

    def _float_layer_input(self, layer: Node) -> str:
        """ONNX Runtime quantizes a float layer that stands alone in a QDQ pair. A Max that does nothing stops that."""
        source = self.producers.get(layer.inputs[0])
        while source and source.kind is Kind.MOVE:
            source = self.producers.get(source.inputs[0])
        value = self._real(layer.inputs[0])
        if not source or source.op != "convert" or not self._is_quantized_next(layer.output):
            return value
        return self.b.node("Max", value, self.b.constant(np.finfo(np.float32).min))

    def _is_quantized_next(self, name: str) -> bool:
        return any(
            node.op == "convert" or (node.kind is Kind.MOVE and self._is_quantized_next(node.output))
            for node in self.consumers[name]
        )
