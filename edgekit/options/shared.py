"""The options and groups that several jobs take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from edgekit.files import PathLike
from edgekit.options.declaration import Option

if TYPE_CHECKING:
    from edgekit.data import Preprocessing
    from edgekit.recipe import Recipe

Names = str | Sequence[str]
"""A list, or its items joined by commas."""
Shapes = str | Sequence[int | range] | Sequence[str | Sequence[int | range]]
PerChannel = str | float | Sequence[float]
Quantity = str | float
"""Text with a unit, or a number in the unit that the option states."""
Metric = Callable[[Callable[..., Any]], float]
"""Takes something that is called like `edgekit.load`'s result, and scores it in points. Higher is better."""


def data_option(help: str, *extra_flags: str) -> Option:
    """Declare an option that is a path on the command line, and also arrays or an iterable in Python."""
    return Option(help, Path, metavar="DATA", extra_flags=extra_flags)


def out_option(help: str) -> Option:
    return Option(help, Path, extra_flags=("-o",))


def model_argument(help: str, metavar: str = "MODEL") -> Option:
    return Option(help, str, metavar=metavar, is_argument=True)


ExportFolder = Annotated[PathLike, out_option("The folder for the files and the report.")]
Formats = Annotated[Names | None, Option("Any of onnx, tflite, native and wasm.", str, shown_default="onnx,tflite")]
OneFormat = Annotated[Names, Option("One of onnx, tflite, native and wasm.", str)]
Unlabelled = Annotated[
    Any, data_option("More samples to fine-tune on. They may show anything, and labels are ignored.")
]
Strict = Annotated[bool | None, Option("Compute every layer in int8, and refuse an operator that has no int8 kernel.")]
AcceleratorName = Annotated[
    str | None,
    Option(
        "Keep to the limits of this accelerator, such as tflite-micro or ethos-u. It implies --strict and its format.",
        metavar="NAME",
    ),
]
RecipeFile = Annotated["PathLike | Recipe | None", Option("A TOML recipe. Options given here override it.", Path)]
SampleRate = Annotated[
    int | None, Option("The hertz that the model takes. Sound is resampled to it.", shown_default="the files'")
]
TargetName = Annotated[str, Option("Where files run: local, ssh://HOST, adb://SERIAL[?delegate=gpu] or qemu:CPU.")]
Timeout = Annotated[float | None, Option("Seconds that the target may take over one request.")]
Val = Annotated[Any, data_option("Samples to report on. They steer no choice.")]
Weights = Annotated[PathLike | None, Option("A safetensors file or state dict to load into the model.", Path)]
Labels = Annotated[
    PathLike | Sequence[str] | None,
    Option("Class names in the model's order: a file with one on each line, or data.yaml.", Path),
]
InputShapes = Annotated[
    Shapes | None,
    Option(
        "One sample's shape, such as 3x224x224, 3x48x32..960 or input_ids=128:int64. Give one for each input.",
        list[str],
        "SHAPE",
    ),
]
OutputNames = Annotated[Names | None, Option("Cut the model at these modules or tensors.", str, "NAME,...")]
PreprocessingFile = Annotated[
    "PathLike | Preprocessing | None", Option("A preprocessing.json, as an export writes it.", Path)
]


@dataclass(frozen=True)
class ImageOptions:
    """How an image becomes the model's input. The others change the model's own preprocessing, or the one given."""

    title: ClassVar[str] = "Preprocessing of images"

    preprocessing: PreprocessingFile = None
    mean: Annotated[PerChannel | None, Option("Subtracted from pixels / 255: one, or one for each channel.", str)] = (
        None
    )
    std: Annotated[PerChannel | None, Option("Divides the result: one, or one for each channel.", str)] = None
    resize: Annotated[int | None, Option("The short side before the centre crop. 0 stretches the image.")] = None
    interpolation: Annotated[str | None, Option("nearest, bilinear, bicubic, lanczos, box or hamming.")] = None
    fit: Annotated[str | None, Option("How a photo gets the input's size: crop, stretch, letterbox or line.")] = None
    bgr: Annotated[bool | None, Option("The model takes blue first. --mean and --std are then in that order.")] = None
    pixel_range: Annotated[
        int | None, Option("1 or 255: pixels run from 0 to this, and --mean and --std are 0 and 1 unless given.")
    ] = None


@dataclass(frozen=True)
class TaskOptions:
    """What a model's outputs mean."""

    title: ClassVar[str] = "Task"

    task: Annotated[
        str | None,
        Option(
            "classify, tag, detect, segment, embed, transcribe, regress or image.",
            shown_default="from the model's metadata and outputs",
        ),
    ] = None
    decode: Annotated[
        str | Callable[..., Any] | None,
        Option("From a detector's outputs to boxes: a layout such as yolov8, or file.py:function.", str, "NAME"),
    ] = None
    anchors: Annotated[Any, Option("An .npy file with the anchors, for ssd and yolov5-heads.", Path)] = None
    threshold: Annotated[
        float | None, Option("The score over which a box, tag or pixel counts.", shown_default="0.25 for boxes, or 0.5")
    ] = None
    iou: Annotated[
        float | None, Option("Non-maximum suppression drops a box that overlaps by more.", shown_default="0.45")
    ] = None


@dataclass(frozen=True)
class StreamOptions:
    """For a model that is called again and again along a signal."""

    title: ClassVar[str] = "State and sound"

    state: Annotated[
        Names | Mapping[str, str] | None,
        Option("An input, and the output that it takes on the next call. Give one for each.", list[str], "IN=OUT"),
    ] = None
    sample_rate: SampleRate = None
    hop: Annotated[
        int | None, Option("The samples from one window of sound to the next.", shown_default="the input's length")
    ] = None


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """What a user says about a model that the model may not say itself."""

    title: ClassVar[str] = "Model"

    weights: Weights = None
    input_shape: InputShapes = None
    outputs: OutputNames = None
    labels: Labels = None
    images: ImageOptions
    task_options: TaskOptions
    stream: StreamOptions


@dataclass(frozen=True)
class ScheduleOptions:
    """None leaves the default of the job and its method."""

    title: ClassVar[str] = "Training schedule"

    epochs: Annotated[float | None, Option("Passes over the data.")] = None
    steps: Annotated[int | None, Option("A number of updates, in place of --epochs.")] = None
    batch_size: Annotated[int | None, Option("Over all processes.", shown_default="64, or less for little data")] = None
    optimizer: Annotated[str | None, Option("adamw or sgd.", shown_default="adamw")] = None
    lr: Annotated[
        float | None, Option("The peak learning rate.", shown_default="0.01 from scratch, else by the job and the data")
    ] = None
    weight_decay: Annotated[
        float | None, Option("Of weights, not biases or norms.", shown_default="0.01 to fine-tune, 0.05 from scratch")
    ] = None
    augment: Annotated[
        Names | None, Option("Any of shift, flip, crop and mix, or none.", str, shown_default="shift")
    ] = None
    seed: Annotated[int, Option("For new weights, the splits, the order of samples and the augmentation.")] = 0
