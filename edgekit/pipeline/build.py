"""The fifth stage: one format's file."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from edgekit.capture.nms import append_nms, decoding_graph
from edgekit.exporters import Program, write_model
from edgekit.graph import Graph
from edgekit.manifest import COMPILED_FORMATS, Format
from edgekit.options.export import Refine
from edgekit.pipeline.calibrate import Calibrated
from edgekit.pipeline.capture import Captured
from edgekit.pipeline.describe import manifest_for
from edgekit.pipeline.own_ports import with_own_layout, with_own_types
from edgekit.quantize import converted_graph, dequantized_graph, dynamic_graph, float_graph, quantize_graph
from edgekit.recipe import Recipe, ResolvedPlan
from edgekit.results.report import LayerError


@dataclass(frozen=True)
class Built:
    path: Path
    format: Format
    recipe: Recipe
    host_build: Path | None = None
    plan: ResolvedPlan | None = None
    """None for float arithmetic."""
    layers: tuple[LayerError, ...] = ()
    was_repaired: bool = False
    """The validation split showed too much error, so more layers stay in float than the estimates chose."""
    learning_note: str | None = None
    program: Program | None = None
    """What a native library was compiled from, until its package has been written from that."""

    @property
    def runnable(self) -> Path:
        return self.host_build or self.path


def build(
    calibrated: Calibrated,
    format: Format,
    folder: Path,
    *,
    accept: Callable[[Built], bool] | None = None,
    refine: Refine | None = None,
    layer_errors: bool = True,
) -> Built:
    """Quantize the graph by its recipe, and write it into `folder`.

    With `accept`, ever more precise files are written until one is accepted or none is left. `refine` may change each
    one's weights first. Without `layer_errors` the result has no `layers`, which spares the search for them.
    """
    captured = calibrated.captured
    source_quantization = captured.stored.quantization
    if source_quantization and captured.is_converted:
        graph = converted_graph(captured.graph, source_quantization, format, captured.recipe)
        return _write(calibrated, graph, format, folder)

    if captured.recipe.precision == "float32":
        graph = dequantized_graph(captured.graph) if source_quantization else captured.graph
        graph = float_graph(graph, calibrated.calibration, format, captured.recipe, captured.preprocessing)
        return _write(calibrated, graph, format, folder)

    if calibrated.calibration is None:
        return _write(
            calibrated, dynamic_graph(captured.graph, format, captured.recipe, captured.preprocessing), format, folder
        )

    for quantized in quantize_graph(captured.graph, calibrated.calibration, format, captured.recipe):
        if refine:
            quantized = quantized.with_weights_of(refine(quantized.simulated))
        built = _write(calibrated, quantized.lowered(captured.preprocessing), format, folder)
        if accept is None or accept(built):
            break
    layers = tuple(quantized.layer_errors()) if layer_errors else ()
    return replace(
        built,
        plan=quantized.plan,
        layers=layers,
        was_repaired=quantized.was_repaired,
        learning_note=quantized.learning_note,
    )


def build_float_baseline(captured: Captured, format: Format, folder: Path) -> Built:
    """Write the plain float file that a quantized one is timed against."""
    plain = Recipe(precision="float32", cpu=captured.recipe.cpu, os=captured.recipe.os, prefix=captured.recipe.prefix)
    plain = plain.with_options(nms=captured.recipe.nms)
    return build(Calibrated(replace(captured, recipe=plain, host_build=None)), format, folder)


def _write(calibrated: Calibrated, graph: Graph, format: Format, folder: Path) -> Built:
    task = calibrated.captured.task
    if calibrated.captured.recipe.nms and task and task.spec.decoder:
        graph = append_nms(graph, task.spec.decoder)
    interface = calibrated.captured.interface
    if interface and not interface.is_batch_first:
        graph = with_own_layout(graph, interface)
    if format not in COMPILED_FORMATS:
        graph = with_own_types(graph, calibrated.captured.stored.port_types)
    manifest = manifest_for(graph, format, calibrated)
    if format not in COMPILED_FORMATS:
        return Built(write_model(graph, manifest, folder), format, calibrated.captured.recipe)
    decoding = _decoding(graph, calibrated.captured)
    built = Built(write_model(graph, manifest, folder, decoding=decoding), format, calibrated.captured.recipe)
    if format != "native":
        return built
    built = replace(built, program=Program(graph, manifest, decoding))
    host = calibrated.captured.host_build
    if host is None:
        return built
    host_manifest = manifest.model_copy(update={"cpus": [host.cpu], "os": host.os})
    return replace(built, host_build=write_model(graph, host_manifest, host.folder, decoding=decoding))


def _decoding(graph: Graph, captured: Captured) -> Graph | None:
    """Return the graph from a detector's outputs to its boxes, where one is needed and can be made."""
    decoder = captured.task.spec.decoder if captured.task else None
    if decoder is None or captured.recipe.nms or (captured.interface and not captured.interface.is_batch_first):
        return None
    return decoding_graph([graph[name] for name in graph.outputs.values()], decoder)
