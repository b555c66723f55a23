"""The result of training."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, PrivateAttr

from edgekit.results.accuracy import ClassRecall
from edgekit.results.result import Result

EstimateMethod = Literal["holdout", "kfold", "bootstrap"]


class Record(BaseModel):
    step: int
    loss: float | None
    """The mean since the last record."""
    score: float | None


class History(BaseModel):
    """The losses and validation scores of one training run."""

    steps: int = 0
    records: list[Record] = []
    best: Record | None = None
    """The record whose weights were kept, where there was a score to choose by."""
    resumed_at: int | None = None


class Estimate(BaseModel):
    method: EstimateMethod
    scores: list[float]
    mean: float
    deviation: float
    """The standard deviation between rounds. Rounds share training data, so it is no standard error."""


class Transfer(BaseModel):
    """The choice between the linear probe and fine-tuning, by their scores on the validation split."""

    probe_score: float
    fine_tuned_score: float
    kept_probe: bool
    refitted: bool
    """Whether the kept one was then fitted again, on all the data."""


class Training(Result):
    """What `train` and `distill` return. Accuracies are top-1, in percent."""

    model: str
    method: str
    checkpoint: Path
    parameters: int
    history: History
    holdout_top1: float | None = None
    """On the validation split, before any training on it. It may have chosen the epoch."""
    val_top1: float | None = None
    """On `val`, which steers nothing."""
    estimate: Estimate | None = None
    metric: str = "top-1"
    """Of the scores in `history` and `transfer`. It is the mean recall where classes differ in size."""
    transfer: Transfer | None = None
    frozen: list[str] = Field(default_factory=list)
    """The modules that did not train."""
    holdout_recalls: list[ClassRecall] = Field(default_factory=list)
    val_recalls: list[ClassRecall] = Field(default_factory=list)
    page: Path | None = None
    """The report, with learning curves and each class's recall."""
    _module: Any = PrivateAttr()

    @property
    def module(self) -> Any:
        """The trained model, in eval mode."""
        return self._module
