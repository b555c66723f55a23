"""`report.json`: the files of a job, their accuracy and their speed."""

from typing import Literal

from pydantic import BaseModel, Field

from edgekit.manifest import TaskSpec
from edgekit.results.accuracy import Accuracy
from edgekit.results.microcontroller import MicroCheck, NpuCheck
from edgekit.results.profile import Cpu, Profile
from edgekit.results.result import Result
from edgekit.results.tradeoff import TradeOff


class LayerError(BaseModel):
    module: str
    precision: Literal["int8", "int16", "dynamic", "float32"]
    """A dynamic layer computes in int8, with a range that it finds in each call. Int16 is of the activations."""
    error: float
    """What the layer adds to the output's error as exported: KL for a classifier, else its distortion as a signal."""
    error_in_int8: float
    reason: str = ""
    """Why it is not int8."""


class FileReport(BaseModel):
    """What was measured of one file, or of the source model. What was not measured is None."""

    name: str
    format: str
    precision: str
    size_bytes: int
    int8_share: float | None = None
    """The share of its multiply-accumulates that are computed in int8."""
    min_runtime: str = ""
    """The oldest runtime that loads it."""
    accuracy: Accuracy | None = None
    layers: list[LayerError] = []
    """Each module's precision, and its share of the error."""
    profile: Profile | None = None
    arena_bytes: int | None = None
    """The working memory on one thread, which `--max-ram` limits: in TFLite Micro, or of compiled code."""
    micro: MicroCheck | None = None
    npu: NpuCheck | None = None


class Report(Result):
    """What `export`, `optimize`, `validate` and `profile` return, and `report.json` stores."""

    version: Literal[1] = 1
    model: str = ""
    task: TaskSpec | None = None
    """What the outputs were taken to mean."""
    target: str = "local"
    cpu: Cpu | None = None
    """The target's CPU."""
    accelerator: str | None = None
    """The profile whose limits the files keep to."""
    reference: FileReport | None = None
    """The source model. Its `profile` is that of the fastest of the `baselines`."""
    files: list[FileReport] = Field(default_factory=list)
    baselines: list[FileReport] = Field(default_factory=list)
    """The float files that an export wrote only to time its own against."""
    trade_off: TradeOff | None = None
    """The candidates that `optimize` tried."""
