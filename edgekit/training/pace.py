"""How many steps fit into some time."""

import copy
import time

from edgekit.training.loop import fit
from edgekit.training.objective import Objective
from edgekit.training.samples import Samples
from edgekit.training.schedule import Schedule

_ENOUGH_SECONDS = 0.7


def seconds_per_step(objective: Objective, samples: Samples, schedule: Schedule) -> float:
    """From training a copy for a moment."""
    trial = copy.deepcopy(objective)

    def timed(steps: int) -> float:
        start = time.monotonic()
        fit(trial, samples, schedule.model_copy(update={"steps": steps}), quiet=True)
        return time.monotonic() - start

    timed(1)  # pays for imports and caches
    steps = 2
    while (seconds := timed(steps)) < _ENOUGH_SECONDS:
        steps *= 3
    return seconds / steps
