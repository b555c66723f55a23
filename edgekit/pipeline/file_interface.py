"""What `validate` knows of the files that it is given: their class names, preprocessing and task.

The user's options come first, then what the files store, and then what the reference does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgekit.data import Preprocessing, open_data, read_labels
from edgekit.data.audio import holds_sounds
from edgekit.data.decode import is_image_shape
from edgekit.data.labels import LabelUse
from edgekit.errors import InputError
from edgekit.files import PathLike
from edgekit.manifest import Audio, Interface, Manifest, TaskSpec
from edgekit.options.measurement import ValidateOptions
from edgekit.options.shared import ImageOptions
from edgekit.pipeline.audio_settings import DEFAULT_RATE, audio_settings, chosen_rate
from edgekit.pipeline.file_model import Runner, answer_ports, input_ports, predict_file
from edgekit.pipeline.files import foreign_metadata
from edgekit.pipeline.images import changes_preprocessing, guessed_preprocessing, with_image_options
from edgekit.pipeline.reference import ReferenceModel
from edgekit.pipeline.task_choice import gather_evidence, read_task_options
from edgekit.tasks.evidence import TaskRequest
from edgekit.tasks.outputs import single_row_length
from edgekit.tasks.recognition import make_task, recognize_task
from edgekit.tasks.task import Task


@dataclass(frozen=True)
class FileInterface:
    labels: list[str] | None
    preprocessing: Preprocessing | None
    stored_task: TaskSpec | None
    request: TaskRequest
    inputs: Interface | list[str]
    """What `open_data` needs to know of the inputs."""


def agreed(manifests: Mapping[str, Manifest], field: str) -> Any:
    """Return what the files that store this field agree on."""
    values = [(name, getattr(each, field)) for name, each in manifests.items() if getattr(each, field)]
    for name, value in values:
        if _comparable(value) != _comparable(values[0][1]):
            raise InputError(f"{values[0][0]} and {name} differ in their {field}: validate them one at a time")
    return values[0][1] if values else None


def _comparable(value: Any) -> Any:
    return value.model_dump(exclude={"basis"}) if isinstance(value, TaskSpec) else value


def describe_files(
    paths: Mapping[str, PathLike],
    manifests: Mapping[str, Manifest],
    reference: ReferenceModel | None,
    options: ValidateOptions,
) -> FileInterface:
    name, first = next(iter(manifests.items()))
    stated = foreign_metadata(paths[name], first)
    request = read_task_options(options.task_options)

    labels = agreed(manifests, "labels") if options.labels is None else read_labels(options.labels)
    labels = labels or stated.labels or (reference.labels if reference and not first.cut else None)
    classes = single_row_length([port.shape for port in answer_ports(first)])
    if classes and labels and len(labels) != classes:
        raise InputError(f"there are {len(labels)} class names for the model's {classes} outputs")

    if options.images.preprocessing is not None:
        preprocessing: Preprocessing | None = Preprocessing.of(options.images.preprocessing)
    elif stored := agreed(manifests, "preprocessing"):
        preprocessing = Preprocessing.checked(stored, "the stored preprocessing")
    else:
        preprocessing = stated.preprocessing or (reference.preprocessing if reference else None)
    preprocessing = _with_options(preprocessing, options.images, request, first.inputs[0].shape[1:])
    inputs = _inputs(manifests, options.data, options.sample_rate)
    return FileInterface(labels, preprocessing, agreed(manifests, "task"), request.or_else(stated.task), inputs)


def _inputs(manifests: Mapping[str, Manifest], data: Any, sample_rate: int | None) -> Interface | list[str]:
    interface = next(iter(manifests.values())).interface
    if any(manifest.state != interface.state for manifest in manifests.values()):
        raise InputError("the files differ in their state: validate them one at a time")
    if holds_sounds(data):
        interface.audio = _audio(agreed(manifests, "audio"), interface, data, sample_rate)
    elif interface.is_batch_first:
        return [port.name for port in interface.inputs]
    return interface


def _audio(stored: Audio | None, interface: Interface, sounds: Any, sample_rate: int | None) -> Audio | None:
    if stored is None:
        return audio_settings(interface, chosen_rate(sample_rate, sounds, {}) or DEFAULT_RATE, None, None)
    if sample_rate not in (None, stored.rate):
        raise InputError(f"the files were made for {stored.rate} Hz, not the {sample_rate} of --sample-rate")
    return stored


def _with_options(
    known: Preprocessing | None, options: ImageOptions, request: TaskRequest, shape: Any
) -> Preprocessing | None:
    if not changes_preprocessing(options):
        return known
    guess = guessed_preprocessing(request)
    return with_image_options(known or guess.with_shape(shape if is_image_shape(shape) else guess.shape), options)


def task_of_files(interface: FileInterface, run: Runner, reference: ReferenceModel | None, samples: Any) -> Task | None:
    """`run` is one of the files, and `samples` is data that may be read freely."""
    request, spec = interface.request, interface.stored_task
    if spec is None or request.name not in (None, spec.name) or request.decoder or request.anchors:
        spec = _recognize(interface, run, reference, samples)
    else:
        spec = _with_thresholds(spec, request)
    if spec is None:
        return None
    if reference and reference.task and reference.task.decoder and spec.decoder:
        own = reference.task.decoder
        has_same_outputs = (own.name, own.outputs) == (spec.decoder.name, spec.decoder.outputs)
        spec = spec.model_copy(update={"source_decoder": None if has_same_outputs else own})
    input_names = [port.name for port in input_ports(run.manifest)]
    return make_task(spec, interface.labels, interface.preprocessing, input_names, request.decode)


def output_shapes_of(interface: FileInterface, run: Runner, samples: Any) -> list[tuple[int, ...]]:
    """A file with open sizes is run on one sample."""
    ports = answer_ports(run.manifest)
    if all(all(port.shape) for port in ports):
        return [port.shape for port in ports]
    data = open_data(samples, interface.preprocessing, None, interface.inputs, "test", "ignored")
    outputs = predict_file(run, data.preprocessing, next(data.batches(1)).inputs)
    return [values.shape for values in outputs[: len(ports)]]


def _with_thresholds(spec: TaskSpec, request: TaskRequest) -> TaskSpec:
    spec = spec.model_copy(deep=True)
    if request.threshold is not None:
        spec.threshold = request.threshold
    if request.iou is not None:
        for decoder in filter(None, (spec.decoder, spec.source_decoder)):
            decoder.iou = request.iou
    return spec


def _recognize(
    interface: FileInterface, run: Runner, reference: ReferenceModel | None, samples: Any
) -> TaskSpec | None:
    manifest, request, stored = run.manifest, interface.request, interface.stored_task
    if stored and stored.decoder and request.name == "detect":
        iou = stored.decoder.iou if request.iou is None else request.iou
        request = replace(request, threshold=request.threshold or stored.threshold, iou=iou)
    input_names = [port.name for port in input_ports(manifest)]
    output_shapes = {port.name: port.shape for port in answer_ports(manifest)}
    classes = single_row_length([*output_shapes.values()])
    if classes and reference is None and request.name is None:
        return None  # only a classifier can be judged then, however damaged its scores are
    use: LabelUse = "if_certain" if classes else "ignored"
    data = open_data(samples, interface.preprocessing, interface.labels or classes, interface.inputs, "test", use)
    data.check_shapes([[size or -1 for size in port.shape[1:]] for port in input_ports(manifest)])

    def predict(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = predict_file(run, data.preprocessing, inputs)
        expected = reference.predict(inputs) if reference else outputs
        return expected if [y.shape for y in expected] == [y.shape for y in outputs] else outputs

    evidence = gather_evidence(predict, data, input_names, output_shapes, interface.labels)
    return recognize_task(evidence, request)
