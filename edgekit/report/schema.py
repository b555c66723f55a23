"""`report.json`: what export, validate and profile return."""

from typing import Literal

from pydantic import BaseModel

from edgekit.report.accuracy import Accuracy
from edgekit.report.result import Result


class LayerError(BaseModel):
    module: str
    precision: Literal["int8", "float32"]
    error: float
    """What the layer adds to the output's error as exported: KL for a classifier, else noise over signal power."""
    error_in_int8: float
    reason: str = ""
    """Why it is not int8."""


class FileReport(BaseModel):
    name: str
    format: str
    precision: str
    size_bytes: int
    min_runtime: str = ""
    accuracy: Accuracy | None = None
    layers: list[LayerError] = []


class Report(Result):
    version: Literal[1] = 1
    model: str = ""
    target: str = "local"
    reference: FileReport | None = None
    """The float PyTorch model."""
    files: list[FileReport] = []
