"""One training loop, and the objectives that it trains. Each loss and wrapper also works in a loop of your own."""

from edgekit.training.loop import History, fit
from edgekit.training.objective import Objective, Supervised, frozen
from edgekit.training.samples import Samples
from edgekit.training.schedule import Schedule
from edgekit.training.scores import top1

__all__ = ["History", "Objective", "Samples", "Schedule", "Supervised", "fit", "frozen", "top1"]
