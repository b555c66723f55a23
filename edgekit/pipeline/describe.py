"""Makes the manifest that a file stores about itself."""

from edgekit.data.interfaces import given_inputs
from edgekit.graph import Graph, Tensor
from edgekit.graph.qparams import INT8_OFFSET
from edgekit.graph.sizes import Size
from edgekit.graph.source_quantization import IntegerPort
from edgekit.manifest import ANY_SIZE, Audio, Format, Interface, Manifest, Port
from edgekit.pipeline.calibrate import Calibrated


def manifest_for(graph: Graph, format: Format, calibrated: Calibrated) -> Manifest:
    """`graph` is the one that is written, which has the ports' final types."""
    captured = calibrated.captured
    recipe = captured.recipe
    calibration = calibrated.calibration if recipe.precision == "int8" else None

    integers = captured.stored.quantization if captured.is_converted else None

    inputs = []
    for name in graph.inputs:
        port = _port(name, graph[name], recipe.input, integers.inputs.get(name) if integers else None)
        port.valid_range = graph.valid_ranges.get(name)
        port.calibrated_range = calibration.observed_range(name) if calibration else None
        inputs.append(port)
    outputs = [
        _port(name, graph[tensor], recipe.output, integers.outputs.get(name) if integers else None)
        for name, tensor in graph.outputs.items()
    ]
    interface, stored = captured.interface, captured.stored
    if interface and not interface.is_batch_first:
        for port, own in zip(inputs + outputs, interface.inputs + interface.outputs, strict=True):
            port.batch_axis, port.held_value = own.batch_axis, own.held_value
    return Manifest(
        format=format,
        model=captured.name,
        precision=recipe.precision,
        inputs=inputs,
        outputs=outputs,
        structure=graph.structure,
        preprocessing=captured.preprocessing.model_dump(mode="json") if captured.preprocessing else None,
        labels=captured.labels,
        task=captured.file_task.spec if captured.file_task else None,
        cut=list(captured.cut),
        open_sizes=graph.open_sizes,
        state=graph.state,
        audio=_audio(interface, graph),
        metadata=dict(stored.metadata),
        binary_metadata=dict(stored.binary_metadata),
        appended_archive=stored.appended_archive,
        tflite_ports=stored.tflite_ports,
        symbol_prefix=recipe.prefix,
        cpus=recipe.cpu if format == "native" else [],
        os=recipe.os or "linux",
    )


def _audio(interface: Interface | None, graph: Graph) -> Audio | None:
    """Where the length was left to the samples, the windows get the range that those led to."""
    if interface is None or interface.audio is None:
        return None
    audio, signal = interface.audio, graph[given_inputs(interface)[0].name]
    low, high, step = signal.size, signal.size, 1
    for size in graph.open_sizes:
        low, high, step = size.low, size.high, size.step
    hop = high if audio.hop == audio.window else audio.hop
    return Audio(rate=audio.rate, window=high, hop=hop, min_window=low, window_step=step)


def _port(name: str, tensor: Tensor, quantized_dtype: str, in_source: IntegerPort | None) -> Port:
    shape = tuple(ANY_SIZE if isinstance(length, Size) else length for length in tensor.shape)
    open_axes = {
        axis: length.open_sizes[0].name
        for axis, length in enumerate(tensor.shape)
        if isinstance(length, Size) and length.op == "open"
    }
    port = Port(name=name, shape=shape, open_axes=open_axes, dtype=tensor.dtype)
    qparams = tensor.quantization
    if qparams is None:
        return port
    port.dtype = in_source.dtype if in_source else quantized_dtype
    port.pixels = port.dtype == "uint8" and in_source is None
    if not port.pixels:
        port.scale = float(qparams.scale)
        port.zero_point = int(qparams.zero_point) - (
            INT8_OFFSET if port.dtype == "int8" and not qparams.is_signed else 0
        )
    return port
