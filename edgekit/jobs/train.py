"""Train or fine-tune a classifier, and write a checkpoint."""

import copy
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import nn

from edgekit.data import IndexedData
from edgekit.errors import InputError
from edgekit.files import needs_temporary_folder
from edgekit.models.locations import files_read
from edgekit.models.untrained import seeded, settle
from edgekit.options.declaration import takes_options
from edgekit.options.training import TrainOptions
from edgekit.progress import say
from edgekit.results.report import Report
from edgekit.results.training import EstimateMethod, History, Training
from edgekit.training import Samples, Schedule, Supervised, binary_connect, estimate, to_adder, top1
from edgekit.training.defaults import FINE_TUNING, FROM_SCRATCH, schedule_for
from edgekit.training.holdout import fit_classifier, hold_out
from edgekit.training.learner import Learner
from edgekit.training.run import TrainingRun
from edgekit.training.snapshot import run_digest

METHODS: dict[str, dict[str, Any]] = {
    "float": {},
    "adder": {"optimizer": "sgd", "lr": 0.1, "weight_decay": 5e-4},  # the paper's, for which its η is chosen
    "binary": {"weight_decay": 0},  # decay would only make signs flip more often
    "binary-stochastic": {"weight_decay": 0, "lr": 0.03},  # the draws are noise until weights reach their bounds
}
"""What each method changes in the default schedule."""

_BATCH_NORM_SAMPLES = 8192


@takes_options(TrainOptions)
@needs_temporary_folder()
def train(options: TrainOptions) -> Training | Report:
    """Train a copy of `model` on `data`, and write the checkpoint `out`. Called again after a kill, it goes on.

    The `holdout` share of `data` chooses the epoch to keep. `val` is only reported on.
    The method "qat" needs no labels. It writes int8 files into `out` and returns their report, as `export` does.
    """
    method = options.method
    if method == "qat":
        from edgekit.jobs.train_quantized import train_quantized  # the other methods need no exporter or runtime

        return train_quantized(options)
    if method not in METHODS:
        raise InputError(f"unknown method {method!r}; there are {', '.join(METHODS)} and qat")
    if any(vars(options.qat).values()):
        raise InputError(
            "accelerator, to, strict and recipe apply to the method qat only: other methods write a checkpoint to "
            "export"
        )

    seed = options.schedule.seed
    with ExitStack() as stack:
        learner = Learner.open(options.model, options.initialization, seed)
        data = learner.open_training_data(options.data, stack, options.labels)
        test = learner.open_test_data(options.val, stack)
        for note in learner.notes:
            say(note)
        defaults = (FROM_SCRATCH if learner.from_scratch else FINE_TUNING) | METHODS[method]
        schedule = schedule_for(data, defaults, options.schedule)
        training, validation = hold_out(data, options.holdout, seed)
        digest = run_digest(learner.module, repr((method, options.all_layers, schedule)), training.digest())
        inputs = [
            *files_read([options.model], options.initialization.weights),
            options.data,
            options.val,
            options.labels,
        ]
        run = TrainingRun.start(options.out, "train", inputs, digest)

        def retrain_and_score(training_part: IndexedData, unseen_part: IndexedData) -> float:
            module = copy.deepcopy(learner.module)
            _fit(run, module, Samples(training_part), None, schedule, options)
            return top1(module, Samples(unseen_part))

        estimated = None
        if options.estimate:
            estimate_method = cast(EstimateMethod, options.estimate)
            estimated = estimate(retrain_and_score, data, estimate_method, options.rounds, options.holdout or 0.1, seed)
        history = _fit(run, learner.module, training, validation, schedule, options)
        return run.finish(
            learner.module, validation, test, method=method, history=history, estimate=estimated, notes=learner.notes
        )


def _fit(
    run: TrainingRun,
    module: nn.Module,
    training: Samples,
    validation: Samples | None,
    schedule: Schedule,
    options: TrainOptions,
) -> History:
    is_stochastic = options.method == "binary-stochastic"
    if is_stochastic:
        validation = None  # until the end, its batch norms describe its draws, and misjudge its real weights
    with ExitStack() as stack:
        with seeded(schedule.seed):
            if options.method == "adder":
                to_adder(module, keep_ends=not options.all_layers)
            elif options.method.startswith("binary"):
                stack.enter_context(binary_connect(module, is_stochastic, keep_ends=not options.all_layers))
        history = fit_classifier(Supervised(module), training, validation, schedule, run.next_snapshot())
    if is_stochastic:
        _recalibrate_batch_norms(module, training, schedule)
    return history


def _recalibrate_batch_norms(module: nn.Module, training: Samples, schedule: Schedule) -> None:
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(schedule.seed))
    rows = order[:_BATCH_NORM_SAMPLES].numpy()
    starts = range(0, len(rows) - 1, schedule.batch_size)  # a batch of one has no variance
    settle(
        module, (training.take(rows[start : start + schedule.batch_size], torch.device("cpu"))[0] for start in starts)
    )
