"""The recipe: an export's settings, stored as TOML."""

import tomllib
from collections.abc import Collection
from fnmatch import fnmatchcase
from os import PathLike
from os.path import relpath
from pathlib import Path
from typing import Any, Literal, Self

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from edgekit.errors import InputError
from edgekit.manifest import Format, SystemName

Precision = Literal["int8", "float32"]
InputType = Literal["float32", "uint8", "int8"]
OutputType = Literal["float32", "int8"]

_FAST_SAMPLES = 32
_FAULTS = {"extra_forbidden": "is not a known key", "missing": "is missing"}


def _path_from(folder: Path, path: str) -> Path:
    try:
        return Path(relpath(path, folder))
    except ValueError:  # on Windows, they are on different drives
        return Path(path).absolute()


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Override(_Strict):
    pattern: str
    """A shell-style pattern for module paths. It also covers the modules inside those that it matches."""
    precision: Precision

    def covers(self, module: str) -> bool:
        return fnmatchcase(module, self.pattern) or fnmatchcase(module, f"{self.pattern}.*")


class ResolvedPlan(_Strict):
    """The choices made for one format, by node name."""

    float32: list[str] = []
    """The nodes that compute in float."""
    gated: list[str] = []
    """The hard-swish and SiLU nodes that equalization scales pass through."""
    price: float = Field(gt=0)
    """The Lagrange multiplier of the plan: the error that one cycle of latency is worth."""
    learning_steps: int | None = Field(default=None, ge=0, le=1_000_000)
    """For how long the rounding and the ranges were learned, if there was cause to."""

    def check_modules(self, modules: Collection[str]) -> None:
        """A release may give a module other nodes than an earlier one did, so only the modules must all be there."""
        unknown = {name for name in (*self.float32, *self.gated) if name.rpartition("#")[0] not in modules}
        if unknown:
            raise InputError(f"the recipe's plan is for another model: this one has no `{min(unknown)}`")


FASTEST = ResolvedPlan(price=1.0)
"""Int8 wherever there is a kernel for it, and no operator spent on accuracy."""


class Recipe(_Strict):
    """Everything that decides an export's bytes, besides the model and the samples."""

    version: Literal[1] = 1
    weights: str | None = None
    """A checkpoint whose edits and weights the model gets first. In a file, the path starts from the file's folder."""
    to: list[Format] = Field(default=["onnx", "tflite"], min_length=1)
    """The formats. This key and the next ten are the options of `export` with these names."""
    precision: Precision = "int8"
    storage: str | None = None
    strict: bool = False
    input: InputType = "float32"
    output: OutputType = "float32"
    max_drop: float | None = Field(default=None, ge=0)
    accelerator: str | None = None
    """The profile whose limits the files keep to. It implies `strict`."""
    max_ram: int | None = Field(default=None, gt=0)
    """The bytes that a file's arena may have."""
    learning_time: float | None = Field(default=None, ge=0, le=86_400)
    """The most seconds for learning each file's rounding and ranges. By default they are learned where that pays."""
    nms: bool | None = None
    """Whether a detector's files hold its non-maximum suppression. By default they do if the model does."""
    samples: int = Field(default=200, ge=2, le=10_000)
    """The most samples in the calibration split."""
    held_back: int | None = Field(default=None, ge=1, le=10_000)
    """The most samples in the validation split, and in the test split. A float export then has both too."""
    fast: bool = False
    """Tries few clip ranges, and corrects biases for the weights only."""
    seed: int = Field(default=0, ge=0)
    """For the choice of samples, and the random directions of calibration."""
    cpu: list[str] = []
    """For native code, as are `os` and `prefix`. An export settles the first two, if they are left out."""
    os: SystemName | None = None
    prefix: str = Field(default="model", pattern=r"^[A-Za-z][A-Za-z0-9_]*$")
    layers: list[Override] = []
    """Precisions by module path. Where several patterns match, the last one counts."""
    plans: dict[Format, ResolvedPlan] = {}
    """The precision plan of each format, as an export resolved it. A format without one gets its plan chosen."""

    @model_validator(mode="before")
    @classmethod
    def _imply_strict(cls, fields: Any) -> Any:
        return fields | {"strict": True} if isinstance(fields, dict) and fields.get("accelerator") else fields

    @property
    def is_for_micro(self) -> bool:
        """Whether a TFLite file is checked in TFLite Micro, and gets sources for firmware."""
        return self.strict or self.max_ram is not None

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a TOML file. An unknown key or a bad value raises `InputError`."""
        try:
            fields = tomllib.loads(Path(path).read_text("utf-8-sig"))
        except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
            raise InputError(f"cannot read the recipe {path}: {error}") from error
        if not fields:
            raise InputError(f"the recipe {path} is empty")
        recipe = cls._checked(fields, f"the recipe {path}")
        return recipe.with_options(weights=recipe.weights and str(Path(path).parent / recipe.weights))

    @classmethod
    def of(cls, given: "str | PathLike[str] | Self | None", fast: bool, weights: object) -> Self:
        """Return the recipe for a job's `recipe`, `fast` and `weights` options. The last replaces the recipe's own."""
        recipe = cls.load(given) if isinstance(given, str | PathLike) else given or cls()
        if fast:
            recipe = recipe.with_options(fast=True, samples=_FAST_SAMPLES)
        return recipe if weights is None else recipe.model_copy(update={"weights": None})

    def with_options(self, **options: Any) -> Self:
        """Return a copy with these keys changed, but for those that are None. A list may be text with commas."""
        given = {key: value for key, value in options.items() if value is not None}
        for key in given.keys() & {"to", "cpu"}:
            names = given[key].split(",") if isinstance(given[key], str) else given[key]
            given[key] = list(dict.fromkeys(name.strip() for name in names))
        return self._checked(self.model_dump(exclude_unset=True) | given, "the options")

    def precision_of(self, module: str) -> Precision | None:
        """Return the precision that `layers` asks for a module, if any."""
        return next((each.precision for each in reversed(self.layers) if each.covers(module)), None)

    def to_toml(self, folder: Path = Path()) -> str:
        """Return the text of a recipe file that lies in `folder`."""
        stored = self.with_options(weights=self.weights and _path_from(folder, self.weights).as_posix())
        return tomli_w.dumps(stored.model_dump(exclude_none=True))

    @classmethod
    def _checked(cls, fields: dict[str, Any], source: str) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            faults = (
                f"`{'.'.join(map(str, fault['loc']))}` "
                + _FAULTS.get(fault["type"], f"is {fault['input']!r}: {fault['msg']}")
                for fault in error.errors()
            )
            raise InputError(f"in {source}, " + "; ".join(faults)) from error
