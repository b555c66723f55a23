"""How `train` fits a classifier. With a new last layer, it starts from the linear probe and never ends below it."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import nn

from edgekit.progress import say
from edgekit.results.training import History, Transfer
from edgekit.training.balance import Balance
from edgekit.training.freezing import freezing
from edgekit.training.holdout import can_choose_epoch, fit_classifier
from edgekit.training.probe import LinearProbe
from edgekit.training.samples import JoinedSamples, Samples
from edgekit.training.schedule import Schedule
from edgekit.training.scores import Outcomes, classify
from edgekit.training.snapshot import Snapshots


@dataclass(frozen=True)
class Fitted:
    history: History
    held_out: Samples | Outcomes | None
    """The validation split. If the model has since trained on it, these are the answers that it gave before."""
    transfer: Transfer | None = None


@dataclass(frozen=True)
class ClassifierTraining:
    schedule: Schedule
    balance: Balance
    frozen: list[str]
    freezes_statistics: bool
    probed_layer: str | None
    """The new last layer, where a linear probe can set it."""

    def run(self, model: nn.Module, training: Samples, validation: Samples | None, snapshots: Snapshots) -> Fitted:
        """Train `model` in place."""
        if self.probed_layer is None:
            return Fitted(self._fit(model, training, validation, snapshots.next()), validation)
        probe = LinearProbe(model, self.probed_layer)
        features, labels = probe.read(training)
        probe.fit(features, labels, self.balance.class_weights(labels))
        probed_weights = copy.deepcopy(model.state_dict())
        history = self._fit(model, training, validation, snapshots.next())
        if validation is None:
            return Fitted(history, None)

        transfer = _choose(history, validation)
        if not transfer.refitted:
            return Fitted(history, validation, transfer)
        say(f"{'The linear probe' if transfer.kept_probe else 'Fine-tuning'} is kept, and repeated on all the samples")
        if transfer.kept_probe:
            model.load_state_dict(probed_weights)
        held_out = classify(model, validation)
        model.load_state_dict(probed_weights)
        features, labels = map(np.concatenate, zip((features, labels), probe.read(validation), strict=True))
        probe.fit(features, labels, self.balance.class_weights(labels))
        if not transfer.kept_probe:
            self._fit(model, JoinedSamples([training, validation]), None, snapshots.next())
        return Fitted(history, held_out, transfer)

    def _fit(self, model: nn.Module, training: Samples, validation: Samples | None, snapshot: Path) -> History:
        assert training.labels is not None
        objective = self.balance.objective(model, training.labels)
        with freezing(model, self.frozen, self.freezes_statistics):
            return fit_classifier(objective, training, validation, self.schedule, snapshot, self.balance.score)


def _choose(history: History, validation: Samples) -> Transfer:
    probed, last = history.records[0], history.records[-1]
    fine_tuned = history.best if history.best and history.best.step else last
    assert probed.score is not None and fine_tuned.score is not None
    kept_probe = fine_tuned.score < probed.score
    # A validation split that is too small to choose an epoch comes from data that has no sample to spare.
    refitted = kept_probe or not can_choose_epoch(validation)
    return Transfer(
        probe_score=probed.score, fine_tuned_score=fine_tuned.score, kept_probe=kept_probe, refitted=refitted
    )
