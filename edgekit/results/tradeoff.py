"""The candidates that `optimize` built, as its report stores them."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Goal = Literal["accuracy", "size", "latency"]
Precision = Literal["fastest", "default", "wider", "widest", "float32", "exact"]

_PRECISIONS: dict[Precision, str] = {
    "fastest": "all int8",
    "default": "int8",
    "wider": "int8, more layers in float",
    "widest": "int8, most layers in float",
    "float32": "float arithmetic",
    "exact": "float32",
}


class Structure(BaseModel):
    """What is done to the model before it is exported."""

    model_config = ConfigDict(frozen=True)

    side: int | None = None
    """The images' shorter side, if not the model's own."""
    macs: float = 0
    """The share that is removed with channels."""
    parameters: float = 0
    """The same."""
    channels: float = 0
    """The share that every layer loses."""
    rank_error: float = 0
    sparsity: float = 0
    steps: int = 0
    """Of fine-tuning."""


class Setting(BaseModel):
    """One point of the search space."""

    model_config = ConfigDict(frozen=True)

    structure: Structure = Structure()
    precision: Precision = "default"
    bits: float = 8
    """Per weight, on average over the layers that can have fewer than 8."""
    learned: bool = False
    """Whether the rounding and the ranges are learned."""

    def __str__(self) -> str:
        structure = self.structure
        parts = [_PRECISIONS[self.precision]]
        if self.bits < 8:
            parts.append(f"{self.bits:g} bits a weight")
        if self.learned:
            parts.append("learned")
        if structure.side:
            parts.append(f"{structure.side} px")
        if structure.macs:
            parts.append(f"{structure.macs:.0%} fewer MACs")
        if structure.parameters:
            parts.append(f"{structure.parameters:.0%} fewer parameters")
        if structure.channels:
            parts.append(f"{structure.channels:.0%} fewer channels")
        if structure.rank_error:
            parts.append(f"ranks within {structure.rank_error:g}")
        if structure.sparsity:
            parts.append(f"{structure.sparsity:.0%} zeros")
        if structure.steps:
            parts.append(f"tuned {structure.steps} steps")
        return ", ".join(parts)


class Candidate(BaseModel):
    """A file that was written and run. Its accuracy is on the validation split, so it is not the final figure."""

    setting: Setting
    size_bytes: int
    latency_ms: float | None = None
    latency_is_estimate: bool = False
    """Whether it is an emulated core's estimated cycles at a given clock rate, and was not timed."""
    arena_bytes: int | None = None
    """Measured only where it has a budget."""
    error: float
    """KL to the original for a classifier, the estimated drop for another task, and else noise over signal power."""
    drop: float | None = None
    """Expected, in points."""
    drop_spread: float = 0
    """The standard error with which the final check will measure it."""
    faults: list[str] = []
    """Failed checks other than the drop."""
    weights: int = 0
    """How many `bits` applies to."""
    fewest_bits: float = 1
    """The least `bits` that the format can store those in."""
    seconds: float = 0


class TradeOff(BaseModel):
    goal: Goal
    max_drop: float | None = None
    max_size_bytes: float | None = None
    max_latency_ms: float | None = None
    max_ram_bytes: float | None = None
    candidates: list[Candidate]
    """In the order they were tried."""
    chosen: int

    @property
    def costs(self) -> dict[str, float | None]:
        """The candidates' fields that a budget or the goal is about, with their limits."""
        limits = {
            "size_bytes": self.max_size_bytes,
            "latency_ms": self.max_latency_ms,
            "arena_bytes": self.max_ram_bytes,
        }
        return {name: limit for name, limit in limits.items() if limit or name.startswith(self.goal)}

    def pareto_front(self, cost: str) -> list[Candidate]:
        """Return the candidates that no other beats in both error and `cost` (a field's name), cheapest first."""
        front = list[Candidate]()
        timed = (each for each in self.candidates if getattr(each, cost) is not None)
        for candidate in sorted(timed, key=lambda each: (getattr(each, cost), each.error)):
            if not front or candidate.error < front[-1].error:
                front.append(candidate)
        return front
