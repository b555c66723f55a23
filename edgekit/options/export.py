"""The options of the jobs that turn a trained model into files."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from edgekit.options.declaration import DefaultText, Option
from edgekit.options.shared import (
    AcceleratorName,
    ExportFolder,
    Formats,
    Metric,
    Names,
    OneFormat,
    Quantity,
    RecipeFile,
    SourceOptions,
    Strict,
    TargetName,
    Unlabelled,
    Val,
    data_option,
    model_argument,
)

if TYPE_CHECKING:
    from edgekit.graph import Graph

Refine = Callable[["Graph"], "Graph"]
"""Improves a quantized graph's weights, as quantization-aware training does. It must keep their scales."""

Model = Annotated[
    Any,
    model_argument("A zoo name, timm:NAME, torchvision:NAME, file.py:factory, a checkpoint, .pt2, .onnx or .tflite."),
]
Calib = Annotated[Any, data_option("Samples to calibrate on. They need no labels.")]
Fast = Annotated[bool, Option("Calibrate quickly, on few samples.")]
Nms = Annotated[bool | None, Option("Put a detector's decoding and non-maximum suppression inside the files.")]
InputType = Annotated[
    str | None, Option("The inputs' type: float32, uint8 (raw pixels) or int8.", shown_default="float32")
]
OutputType = Annotated[str | None, Option("The outputs' type: float32 or int8.", shown_default="float32")]
MaxRam = Annotated[
    Quantity | None, Option("The arena's size, such as 256kB: in TFLite Micro, or of native code or wasm.", str)
]
MetricFunction = Annotated[
    Metric | None,
    Option("Scores a model in points, higher being better. `max_drop` is then in these points.", python_only=True),
]
_ONNX_BY_DEFAULT = DefaultText("onnx")


@dataclass(frozen=True)
class QuantizationOptions:
    """Each overrides the recipe's key of its name, unless it is None."""

    title: ClassVar[str] = "Quantization"

    precision: Annotated[
        str | None, Option("int8, which keeps sensitive layers in float, or float32.", shown_default="int8")
    ] = None
    storage: Annotated[
        str | None, Option("How weights are stored: float16, intN, codebook-N, gmm-N, mixed-N, pq, binary or dense.")
    ] = None
    strict: Strict = None
    accelerator: AcceleratorName = None
    input: InputType = None
    output: OutputType = None
    max_drop: Annotated[
        float | None, Option("Keep more layers in float until the task's metric loses at most these points.")
    ] = None


@dataclass(frozen=True)
class NativeOptions:
    """Each overrides the recipe's key of its name, unless it is None."""

    title: ClassVar[str] = "Native code"

    cpu: Annotated[
        Names | None,
        Option("The CPUs to compile for.", str, shown_default="the target's, or those of all the devices of --os"),
    ] = None
    os: Annotated[str | None, Option("linux, android, ios, macos or windows.", shown_default="the target's")] = None
    prefix: Annotated[str | None, Option("The prefix of the C symbols.", shown_default="model")] = None


@dataclass(frozen=True)
class ExportOptions:
    """Quantize a model, write its files, and check and time them."""

    model: Model
    calib: Calib = None
    out: ExportFolder = "build"
    to: Formats = None
    _: KW_ONLY
    val: Val = None
    metric: MetricFunction = None
    refine: Annotated[
        Refine | None,
        Option(
            "Takes each quantized graph before it is written, and returns it with better weights.", python_only=True
        ),
    ] = None
    recipe: RecipeFile = None
    fast: Fast = False
    nms: Nms = None
    max_ram: MaxRam = None
    learning_time: Annotated[
        Quantity | None,
        Option(
            "The most time for learning each file's rounding and ranges from the samples. 0 turns that off.",
            str,
            shown_default="2m where it pays, with --strict or under 8 bits",
        ),
    ] = None
    target: TargetName = "local"
    quantization: QuantizationOptions
    source: SourceOptions
    native: NativeOptions


@dataclass(frozen=True)
class BudgetOptions:
    title: ClassVar[str] = "Budgets"

    max_drop: Annotated[float | None, Option("The points that the task's metric may lose.", shown_default="5")] = None
    max_size: Annotated[Quantity | None, Option("The file's size, such as 2MB.", str)] = None
    max_latency: Annotated[Quantity | None, Option("The latency on one thread, such as 1.5ms.", str)] = None
    max_ram: MaxRam = None
    goal: Annotated[
        str | None,
        Option(
            "What to make best within the budgets: accuracy, size or latency.",
            shown_default="accuracy, or size if only --max-drop is given",
        ),
    ] = None
    time: Annotated[Quantity, Option("How long the whole job may take.", str)] = "8m"


@dataclass(frozen=True)
class IntegerOptions:
    """The options of quantization that `optimize` does not choose. Each overrides the recipe's key of its name."""

    title: ClassVar[str] = "Quantization"

    strict: Strict = None
    accelerator: AcceleratorName = None
    input: InputType = None
    output: OutputType = None


@dataclass(frozen=True)
class OptimizeOptions:
    """Find the best file within budgets for accuracy, size, latency and RAM. After a kill, the same command goes on."""

    model: Model
    calib: Calib
    out: ExportFolder = "build"
    to: OneFormat = _ONNX_BY_DEFAULT
    _: KW_ONLY
    train: Annotated[Any, data_option("Samples to fine-tune pruned and factorized models on.")] = None
    unlabelled: Unlabelled = None
    val: Val = None
    min_input_size: Annotated[int | None, Option("Allow smaller images, down to this side in pixels.")] = None
    metric: MetricFunction = None
    recipe: RecipeFile = None
    fast: Fast = False
    nms: Nms = None
    target: TargetName = "local"
    budgets: BudgetOptions
    quantization: IntegerOptions
    source: SourceOptions

    @property
    def fine_tunes(self) -> bool:
        return self.train is not None or self.unlabelled is not None
