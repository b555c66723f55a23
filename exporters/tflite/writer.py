"""Writes a graph as a TFLite model with a batch of 1, in the forms that XNNPACK runs."""

from pathlib import Path

from edgekit.exporters.tflite.builder import TfliteBuilder, TfliteTensor
from edgekit.exporters.tflite.context import NodeContext, clip_to_apply
from edgekit.exporters.tflite.layout import CHANNELS_LAST, AxisOrder, LayoutTracker
from edgekit.exporters.tflite.metadata import append_archive, file_metadata
from edgekit.exporters.tflite.operators import OPERATORS, apply_remaining_clip
from edgekit.exporters.tflite.port_layout import channels_last_already
from edgekit.graph import Graph, Node, passes
from edgekit.manifest import Manifest, Port


def write(graph: Graph, manifest: Manifest, path: Path) -> None:
    """Write a float graph, or one that is lowered for TFLite, with the manifest in its metadata."""
    passes.check_lowered(graph, "TFLite")
    manifest = manifest.model_copy(deep=True)
    if manifest.tflite_ports is None:  # else the ports are those of a TFLite file already
        _choose_port_layouts(graph, manifest)
    builder = TfliteBuilder()
    output_orders = {name: _order(port) for name, port in zip(graph.outputs.values(), manifest.outputs, strict=True)}
    layout = LayoutTracker(graph, builder, output_orders)
    inputs = _write_inputs(graph, manifest, builder, layout)
    for node in graph.nodes:
        _write_node(graph, node, builder, layout)
    outputs = _write_outputs(graph, manifest, builder, layout, inputs)
    manifest.min_runtime = builder.min_runtime
    metadata = file_metadata(manifest)
    with path.open("wb") as file:
        file.write(builder.pack(inputs, outputs, metadata.entries, manifest.tflite_ports))
        if metadata.associated_files:
            append_archive(file, metadata.associated_files)


def _choose_port_layouts(graph: Graph, manifest: Manifest) -> None:
    already_last = channels_last_already(graph)
    for name, port in zip([*graph.inputs, *graph.outputs.values()], manifest.inputs + manifest.outputs, strict=True):
        could_be_nchw = len(port.shape) == 4 and min(port.shape[1:]) >= 0
        port.channels_last = could_be_nchw and name not in already_last
    # A state is fed back as it is, so both its ends have one layout.
    inputs, outputs = ({port.name: port for port in ports} for ports in (manifest.inputs, manifest.outputs))
    for input_name, output_name in manifest.state.items():
        outputs[output_name].channels_last = inputs[input_name].channels_last


def _write_inputs(
    graph: Graph, manifest: Manifest, builder: TfliteBuilder, layout: LayoutTracker
) -> dict[str, TfliteTensor]:
    inputs = {}
    for name, port in zip(graph.inputs, manifest.inputs, strict=True):
        order, qparams = _order(port), graph[name].quantization
        value = inputs[port.name] = builder.input([graph[name].shape[axis] for axis in order], port.dtype, qparams)
        if qparams and port.dtype == "uint8" and not all(_reads_uint8(graph, node) for node in graph.consumers()[name]):
            value = builder.operator("QUANTIZE", [value], builder.tensor(value.shape, "int8", qparams))
        layout.define(name, order, value)
    return inputs


def _reads_uint8(graph: Graph, node: Node) -> bool:
    """A conversion does, unless it is to 16 bits. The other kernels need int8."""
    result = graph[node.output].quantization
    return node.op == "convert" and not (result and result.is_16_bit)


def _write_node(graph: Graph, node: Node, builder: TfliteBuilder, layout: LayoutTracker) -> None:
    builder.module = node.module
    if node.op == "reshape":
        layout.reshape(node)
    elif node.op == "transpose":
        layout.transpose(node)
    else:
        qparams = graph[node.output].quantization
        context = NodeContext(builder, graph, layout, node, layout.order_for(node), clip_to_apply(node.clip, qparams))
        result = OPERATORS[node.op](context, **node.attrs)
        layout.define(node.output, context.order, apply_remaining_clip(context, result))


def _write_outputs(
    graph: Graph, manifest: Manifest, builder: TfliteBuilder, layout: LayoutTracker, inputs: dict[str, TfliteTensor]
) -> dict[str, TfliteTensor]:
    builder.module = ""
    outputs: dict[str, TfliteTensor] = {}
    for name, port in zip(graph.outputs.values(), manifest.outputs, strict=True):
        value = layout.read(name, _order(port))
        if port.dtype == "uint8" and value.dtype == "int8":
            value = builder.operator("QUANTIZE", [value], builder.tensor(value.shape, "uint8", value.quantization))
        is_another_port = any(value.index == other.index for other in (*inputs.values(), *outputs.values()))
        if is_another_port:  # each port needs a tensor of its own
            value = builder.copy(value, value.shape)
        outputs[port.name] = value
    return outputs


def _order(port: Port) -> AxisOrder:
    return CHANNELS_LAST if port.channels_last else tuple(range(len(port.shape)))
