"""Train or fine-tune a classifier, and write a checkpoint."""

import copy
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import nn

from edgekit.compress.layers import matching_names
from edgekit.data import IndexedData
from edgekit.errors import InputError
from edgekit.files import needs_temporary_folder
from edgekit.models.locations import files_read
from edgekit.models.untrained import seeded, settle
from edgekit.options.declaration import takes_options
from edgekit.options.training import DEFAULT_HOLDOUT, DefaultShare, TrainOptions
from edgekit.progress import say
from edgekit.report.training import with_training_page
from edgekit.results.report import Report
from edgekit.results.training import EstimateMethod, Training
from edgekit.training import Samples, Schedule, binary_connect, estimate, to_adder, top1
from edgekit.training.balance import Balance
from edgekit.training.classifier_training import ClassifierTraining, Fitted
from edgekit.training.defaults import FINE_TUNING, FROM_SCRATCH, Regime, fine_tuning_regime, schedule_for
from edgekit.training.freezing import early_layers
from edgekit.training.holdout import hold_out
from edgekit.training.learner import Learner, beats_guessing, count_classes
from edgekit.training.probe import LinearProbe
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

    A pretrained model with new classes starts from its linear probe, and the defaults follow the amount of data. The
    `holdout` share of `data` chooses the epoch to keep, or the probe if that is better. `val` is only reported on.
    The method "qat" needs no labels. It writes int8 files into `out` and returns their report, as `export` does.
    """
    method = options.method
    if method == "qat":
        from edgekit.jobs.train_quantized import train_quantized  # the other methods need no exporter or runtime

        return train_quantized(options)
    if method not in METHODS:
        raise InputError(f"unknown method {method!r}; there are {', '.join(METHODS)} and qat")
    if options.freeze and method != "float":
        raise InputError("freeze applies to the method float only")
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
        plan, holdout = _plan(learner, data, options)
        training, validation = hold_out(data, holdout, seed)
        digest = run_digest(learner.module, repr((method, options.all_layers, plan)), training.digest())
        inputs = [
            *files_read([options.model], options.initialization.weights),
            options.data,
            options.val,
            options.labels,
        ]
        run = TrainingRun.start(options.out, "train", inputs, digest)

        def retrain_and_score(training_part: IndexedData, unseen_part: IndexedData) -> float:
            module = copy.deepcopy(learner.module)
            _fit(run, plan, module, Samples(training_part), None, options)
            return top1(module, Samples(unseen_part))

        estimated = None
        if options.estimate:
            estimate_method = cast(EstimateMethod, options.estimate)
            share = options.holdout or DEFAULT_HOLDOUT
            estimated = estimate(retrain_and_score, data, estimate_method, options.rounds, share, seed)
        fitted = _fit(run, plan, learner.module, training, validation, options)
        result = run.finish(
            learner.module,
            fitted.held_out,
            test,
            method=method,
            history=fitted.history,
            estimate=estimated,
            metric=plan.balance.metric,
            transfer=fitted.transfer,
            frozen=plan.frozen,
            notes=learner.notes,
        )
        return with_training_page(result, run.page, run.folder)


def _plan(learner: Learner, data: IndexedData, options: TrainOptions) -> tuple[ClassifierTraining, float]:
    """Return how to train, and the share of the data to hold out."""
    module, probed_layer = learner.module, None
    example = tuple(map(torch.from_numpy, data.take([0]).inputs))
    class_count = count_classes(module, data)
    regime = Regime((FROM_SCRATCH if learner.from_scratch else FINE_TUNING) | METHODS[options.method])
    if options.method == "float" and not learner.from_scratch:
        new_layer = learner.new_classifier
        if new_layer and LinearProbe(module, new_layer).gives_the_logits(example):
            probed_layer = new_layer
        # A last layer that knows nothing yet would learn too little at a gentle pace.
        if probed_layer or (not new_layer and beats_guessing(module, data)):
            regime = fine_tuning_regime(len(data), options.schedule)

    if options.freeze is None:
        frozen = early_layers(module, example, regime.frozen_share) if regime.frozen_share else set()
    else:
        patterns = [options.freeze] if isinstance(options.freeze, str) else options.freeze
        frozen = matching_names(module, [pattern for pattern in patterns if pattern != "none"])
    if learner.new_classifier in frozen:
        raise InputError(f"freeze matches {learner.new_classifier}, which is new and must learn the classes")

    assert data.labels is not None
    plan = ClassifierTraining(
        schedule_for(data, regime.schedule, options.schedule),
        Balance.of(data.labels, class_count, options.balance),
        [name for name, _ in module.named_modules() if name in frozen],
        regime.freezes_statistics,
        probed_layer,
    )
    adapts_holdout = probed_layer and isinstance(options.holdout, DefaultShare)
    return plan, regime.holdout if adapts_holdout else options.holdout


def _fit(
    run: TrainingRun,
    plan: ClassifierTraining,
    module: nn.Module,
    training: Samples,
    validation: Samples | None,
    options: TrainOptions,
) -> Fitted:
    is_stochastic = options.method == "binary-stochastic"
    with ExitStack() as stack:
        with seeded(plan.schedule.seed):
            if options.method == "adder":
                to_adder(module, keep_ends=not options.all_layers)
            elif options.method.startswith("binary"):
                stack.enter_context(binary_connect(module, is_stochastic, keep_ends=not options.all_layers))
        # Until the end, a stochastic model's batch norms describe its draws, and misjudge its real weights.
        fitted = plan.run(module, training, None if is_stochastic else validation, run.snapshots)
    if not is_stochastic:
        return fitted
    _recalibrate_batch_norms(module, training, plan.schedule)
    return Fitted(fitted.history, validation)


def _recalibrate_batch_norms(module: nn.Module, training: Samples, schedule: Schedule) -> None:
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(schedule.seed))
    rows = order[:_BATCH_NORM_SAMPLES].numpy()
    starts = range(0, len(rows) - 1, schedule.batch_size)  # a batch of one has no variance
    settle(
        module, (training.take(rows[start : start + schedule.batch_size], torch.device("cpu"))[0] for start in starts)
    )
