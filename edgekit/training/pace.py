"""Timing a training step, for the jobs that must fit their training into a time budget."""

import copy
import time

from edgekit.training.loop import fit
from edgekit.training.objective import Objective
from edgekit.training.samples import Samples
from edgekit.training.schedule import Schedule

_MIN_TIMED_SECONDS = 0.7
"""A heuristic: long enough that `fit`'s setup counts for little, and short beside any budget."""


def seconds_per_step(
    objective: Objective, samples: Samples, schedule: Schedule, min_seconds: float = _MIN_TIMED_SECONDS
) -> float:
    """Return the time of one training step, from training a copy of `objective` for a moment."""
    trial = copy.deepcopy(objective)

    def seconds_for(steps: int) -> float:
        start = time.monotonic()
        fit(trial, samples, schedule.model_copy(update={"steps": steps}), quiet=True)
        return time.monotonic() - start

    seconds_for(1)  # a warm-up, which pays for imports and caches
    steps = 2
    while True:
        seconds = seconds_for(steps)
        if seconds >= min_seconds:
            return seconds / steps
        steps *= 3
