"""The options of the jobs that train or prune, and write a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar

from edgekit.files import PathLike
from edgekit.options.declaration import Option
from edgekit.options.shared import (
    AcceleratorName,
    Formats,
    ImageOptions,
    InputShapes,
    Labels,
    Names,
    OneFormat,
    Quantity,
    RecipeFile,
    ScheduleOptions,
    Strict,
    TargetName,
    Unlabelled,
    Val,
    Weights,
    data_option,
    model_argument,
    out_option,
)

TrainableModel = Annotated[
    Any, model_argument("A zoo name, timm:NAME, torchvision:NAME, file.py:factory or a checkpoint.")
]
LabelledData = Annotated[Any, data_option("A folder with a subfolder of images for each class, a CSV, .npz or IDX.")]
CheckpointPath = Annotated[PathLike, out_option("The checkpoint: a .safetensors file, or a folder for one.")]


class DefaultShare(float):
    """A default that a job may adapt to the data. The same number from a user is a plain float, and stands."""


DEFAULT_HOLDOUT = DefaultShare(0.1)
_HOLDOUT_HELP = "The share of the data that is the validation split."
Holdout = Annotated[float, Option(_HOLDOUT_HELP)]
ImageSide = Annotated[int | None, Option("The images' side in pixels.", shown_default="the model's own, or 224")]


@dataclass(frozen=True)
class InitializationOptions:
    """The model that training starts from."""

    title: ClassVar[str] = "Model"

    weights: Weights = None
    scratch: Annotated[bool, Option("Start from random weights.")] = False
    width: Annotated[float | None, Option("A zoo model's width multiplier.")] = None
    channels: Annotated[int | None, Option("A zoo model's input channels.")] = None
    size: ImageSide = None


@dataclass(frozen=True)
class QatOptions:
    title: ClassVar[str] = "For --method qat"

    to: Formats = None
    strict: Strict = None
    accelerator: AcceleratorName = None
    recipe: RecipeFile = None


@dataclass(frozen=True)
class TrainOptions:
    """Train or fine-tune a classifier, as suits the amount of data. After a kill, the same command goes on."""

    model: TrainableModel
    data: LabelledData
    out: CheckpointPath
    _: KW_ONLY
    val: Val = None
    method: Annotated[str, Option("float, adder, binary, binary-stochastic, or qat, which writes int8 files.")] = (
        "float"
    )
    all_layers: Annotated[bool, Option("Make the first and last layers adder or binary too.")] = False
    labels: Labels = None
    freeze: Annotated[
        Names | None,
        Option(
            "A module or wildcard that does not train, or none. Repeatable.",
            list[str],
            "PATTERN",
            shown_default="the first half of a trained model, below 1,000 samples",
        ),
    ] = None
    balance: Annotated[bool, Option("Let classes of unequal size count alike.")] = True
    holdout: Annotated[float, Option(_HOLDOUT_HELP, shown_default="0.1, or 0.2 for few samples of new classes")] = (
        DEFAULT_HOLDOUT
    )
    estimate: Annotated[str | None, Option("Also estimate accuracy by retraining: holdout, kfold or bootstrap.")] = None
    rounds: Annotated[int, Option("The estimate's folds or repeats.")] = 5
    initialization: InitializationOptions
    schedule: ScheduleOptions
    qat: QatOptions


@dataclass(frozen=True)
class DistillOptions:
    """Train a small MODEL to answer as larger ones do, for 10 epochs by default."""

    model: TrainableModel
    teacher: Annotated[Any, Option("A trained MODEL. Give several to learn from their mean.", list[str], "MODEL")]
    data: Annotated[Any, data_option("Images or arrays, with or without labels.")]
    out: CheckpointPath
    _: KW_ONLY
    val: Val = None
    assistant: Annotated[
        Any, Option("A MODEL between teacher and student. Give several largest first.", list[str], "MODEL")
    ] = None
    temperature: Annotated[float, Option("Divides both models' logits.")] = 4.0
    soft_weight: Annotated[float, Option("The teacher's share of the loss. The labels get the rest.")] = 0.9
    hint: Annotated[
        Mapping[str, str] | Sequence[str] | None,
        Option("STUDENT_LAYER=TEACHER_LAYER, whose outputs should match. Repeatable.", list[str], "PAIR"),
    ] = None
    hint_weight: Annotated[float, Option("The weight of each hint in the loss.")] = 1.0
    holdout: Holdout = DEFAULT_HOLDOUT
    initialization: InitializationOptions
    schedule: ScheduleOptions


@dataclass(frozen=True)
class SparsityOptions:
    title: ClassVar[str] = "Zeroing weights"

    sparsity: Annotated[float | None, Option("The share of the weights to zero, such as 0.8.")] = None
    pattern: Annotated[str, Option("unstructured, 1x4, or N:M such as 2:4.")] = "unstructured"
    scope: Annotated[str, Option("layer, or global to rank the weights of all layers together.")] = "layer"

    @property
    def requested(self) -> bool:
        return self.sparsity is not None or self.pattern != "unstructured"


@dataclass(frozen=True)
class StructureOptions:
    title: ClassVar[str] = "Changing the structure"

    channels: Annotated[float | None, Option("The share of the channels and neurons to remove.")] = None
    macs: Annotated[float | None, Option("The share of the MACs to remove, by channels: 0.6 leaves 40%.")] = None
    parameters: Annotated[float | None, Option("The share of the parameters to remove, by channels.")] = None
    align: Annotated[int, Option("New widths are multiples of this.")] = 8
    heads: Annotated[float | None, Option("The share of the attention heads to remove.")] = None
    blocks: Annotated[int | None, Option("How many residual blocks to remove.")] = None
    rank: Annotated[int | None, Option("Factorize layers to this rank, where that saves weights.")] = None
    rank_error: Annotated[float | None, Option("Factorize layers to the lowest rank within this relative error.")] = (
        None
    )
    share: Annotated[
        Sequence[str] | None,
        Option("Modules that are to share weights: a,b,c or a wildcard. Repeatable.", list[str], "MODULES"),
    ] = None

    @property
    def narrowings(self) -> dict[str, float]:
        """The shares that are to go with channels, by the option's name."""
        shares = {"macs": self.macs, "parameters": self.parameters, "channels": self.channels}
        return {name: share for name, share in shares.items() if share is not None}

    @property
    def requested(self) -> bool:
        amounts = (self.heads, self.blocks, self.rank, self.rank_error)
        return bool(self.narrowings or self.share) or any(amount is not None for amount in amounts)


@dataclass(frozen=True)
class PruneOptions:
    """Remove weights, channels, heads or blocks, or factorize or share layers. --epochs or --steps then fine-tunes."""

    model: TrainableModel
    out: CheckpointPath
    _: KW_ONLY
    data: Annotated[Any, data_option("Samples to score, refit and fine-tune on. They need no labels.", "--calib")] = (
        None
    )
    unlabelled: Unlabelled = None
    val: Val = None
    max_drop: Annotated[float | None, Option("The top-1 points that may be lost.", shown_default="5")] = None
    score: Annotated[
        str | None, Option("magnitude or second-order.", shown_default="second-order with --data, else magnitude")
    ] = None
    exclude: Annotated[
        Sequence[str] | None, Option("A module or wildcard to leave alone. Repeatable.", list[str], "MODULE")
    ] = None
    samples: Annotated[int, Option("At most this many samples score and refit.")] = 256
    weights: Weights = None
    input_shape: InputShapes = None
    images: ImageOptions
    zeroing: SparsityOptions
    structure: StructureOptions
    schedule: ScheduleOptions

    @property
    def fine_tunes(self) -> bool:
        return self.schedule.epochs is not None or self.schedule.steps is not None


@dataclass(frozen=True)
class SearchOptions:
    """Find, train and export a classifier that meets a latency budget. After a kill, the same command goes on."""

    data: LabelledData
    out: Annotated[PathLike, out_option("The folder for the checkpoint and its file.")] = "build"
    _: KW_ONLY
    max_latency: Annotated[Quantity, Option("The int8 file's latency on the target, such as 0.5ms.", str)]
    to: OneFormat = "onnx"
    target: TargetName = "local"
    time: Annotated[Quantity, Option("How long the whole job may take, training included.", str)] = "1h"
    val: Val = None
    size: ImageSide = None
    labels: Labels = None
    holdout: Holdout = DEFAULT_HOLDOUT
    schedule: ScheduleOptions
