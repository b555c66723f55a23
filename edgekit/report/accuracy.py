"""How far a file's answers are from the labels and from the float model's."""

from pydantic import BaseModel


class OutputError(BaseModel):
    name: str
    snr_db: float
    max_abs: float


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
    drop: float | None = None
    drop_interval: tuple[float, float] | None = None
    """Paired, at 95%."""
    drop_is_estimate: bool = False
    outputs: list[OutputError] = []
    changed: list[ChangedAnswer] = []
