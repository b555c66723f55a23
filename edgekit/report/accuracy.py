"""How far a file's answers are from the labels and from the float model's."""

from pydantic import BaseModel


class DeadSlices(BaseModel):
    """Positions along one axis of an output where the file has lost the float model's signal."""

    axis: int
    length: int
    count: int
    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.count} of {self.length} slices along axis {self.axis} (between {self.first} and {self.last})"


class OutputError(BaseModel):
    name: str
    snr_db: float
    """Held within ±200, so that an exact match is still a JSON number."""
    max_abs: float
    dead: DeadSlices | None = None
    constant: bool = False
    """The file gave the same values for every sample, and the float model did not."""


class ChangedAnswer(BaseModel):
    sample: str
    """The image's path, or the sample's index."""
    label: str | None
    before: str
    after: str


class Accuracy(BaseModel):
    """Rates are in percent and drops in top-1 points. A field is None where labels, classes or a reference lack."""

    samples: int
    top1: float | None = None
    top5: float | None = None
    agreement: float | None = None
    kl: float | None = None
    """Mean KL(float ‖ file), in nats."""
    correlation: float | None = None
    """Between the two models' class scores, each sample's mean removed."""
    drop: float | None = None
    drop_interval: tuple[float, float] | None = None
    """Paired, at 95%."""
    drop_is_estimate: bool = False
    assumed_classifier: bool = False
    """Only the output's shape suggests classes. It may be an embedding, so it is judged as a signal too."""
    outputs: list[OutputError] = []
    changed: list[ChangedAnswer] = []
    """The first hundred; `agreement` counts them all."""
    problems: list[str] = []
    """Faults seen on the way, each a failed check: NaN in an output, or inputs unlike the calibration data."""
