"""The options of the jobs that measure or describe, and change no model."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

from edgekit.files import PathLike
from edgekit.options.declaration import Option
from edgekit.options.shared import (
    ImageOptions,
    InputShapes,
    Labels,
    Names,
    SampleRate,
    Shapes,
    TargetName,
    TaskOptions,
    Timeout,
    Weights,
    data_option,
    model_argument,
    out_option,
)

Files = Annotated[
    PathLike | Sequence[PathLike],
    Option("ONNX, TFLite or native files, or an export's folder.", list[Path], metavar="FILE...", is_argument=True),
]
ReportFolder = Annotated[PathLike | None, out_option("A folder for report.json and report.html.")]


@dataclass(frozen=True)
class ValidateOptions:
    """Measure files on data, against its labels and the float model."""

    files: Files
    data: Annotated[Any, data_option("A folder of images, a labelled data set, a CSV, .npy, .npz or IDX.")]
    reference: Annotated[Any, Option("The float model, or a float file, to compare with.", str, metavar="MODEL")] = None
    max_drop: Annotated[float | None, Option("The points that the task's metric may lose.", shown_default="5")] = None
    target: TargetName = "local"
    _: KW_ONLY
    weights: Weights = None
    labels: Labels = None
    outputs: Annotated[
        Names | None, Option("Where to cut the reference.", str, "NAME,...", shown_default="as the files were cut")
    ] = None
    sample_rate: SampleRate = None
    out: ReportFolder = None
    images: ImageOptions
    task_options: TaskOptions


@dataclass(frozen=True)
class ProfileOptions:
    """Time files side by side, here or on a device."""

    files: Files
    target: TargetName = "local"
    threads: Annotated[int, Option("The threads that share one input.")] = 1
    per_layer: Annotated[bool, Option("Also time each module.")] = False
    _: KW_ONLY
    input_shape: Annotated[
        Shapes | None,
        Option(
            "One sample's shape, such as 3x48x320 or ids=16, for a file with open sizes.",
            list[str],
            "SHAPE",
            shown_default="its typical size",
        ),
    ] = None
    seconds: Annotated[float, Option("How long to time each file.")] = 2.0
    cores: Annotated[str | Sequence[int] | None, Option("Pin the runtimes to these cores: 3, 0,2 or 4-7.", str)] = None
    scaling: Annotated[bool, Option("Also measure throughput at other thread counts.")] = True
    timeout: Timeout = None
    out: ReportFolder = None


@dataclass(frozen=True)
class InspectOptions:
    """Show a model's or a file's layers, size and arithmetic."""

    model: Annotated[Any, model_argument("A model, or an exported file.", metavar="MODEL|FILE")]
    _: KW_ONLY
    weights: Weights = None
    input_shape: InputShapes = None


@dataclass(frozen=True)
class DoctorOptions:
    """Say what a target has, what it lacks, and how to get that."""

    target: TargetName = "local"
    _: KW_ONLY
    timeout: Timeout = None
