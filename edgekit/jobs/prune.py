"""Compress a model by any mix of the methods, fine-tune it if asked, and write a checkpoint."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from edgekit.compress.calibration import CalibrationSamples, example_inputs_for, open_data_for
from edgekit.compress.masks import Sparsity
from edgekit.compress.outputs import float_outputs
from edgekit.compress.stepwise import Compression, FineTuning, Methods
from edgekit.data import Data, IndexedData, Preprocessing, spool
from edgekit.data.decode import is_image_shape
from edgekit.data.folders import Split
from edgekit.data.labels import LabelUse
from edgekit.errors import InputError
from edgekit.files import needs_temporary_folder
from edgekit.models import resolve
from edgekit.models.card import card_of, update_card
from edgekit.models.locations import files_read
from edgekit.models.untrained import mark_untrained
from edgekit.options.declaration import takes_options
from edgekit.options.training import PruneOptions
from edgekit.pipeline.compare import infer_outputs
from edgekit.pipeline.images import changes_preprocessing, with_image_options
from edgekit.pipeline.inputs import parse_input_shapes
from edgekit.pipeline.labelled_data import peek
from edgekit.pipeline.splits import split_off_test
from edgekit.pipeline.verify_module import ModuleRunner, verify_module
from edgekit.results.pruning import Cost, MethodOutcome, Pruning
from edgekit.tasks.verdict import check_max_drop
from edgekit.training.defaults import recovery_regime, schedule_for
from edgekit.training.mixture import Mixture, without_copies
from edgekit.training.objective import Inputs
from edgekit.training.run import TrainingRun
from edgekit.training.samples import Samples, indexed

_MIN_SAMPLES_TO_SPLIT = 10
"""Fewer would leave a test split of one sample."""
_MIN_SAMPLES_TO_VALIDATE, _VALIDATION_SAMPLES = 50, 16
"""Heuristics: the distance from the original needs no labels, and shows on few samples."""
_MAX_TEST_SAMPLES = 2000
"""With these a top-1 has a standard error of about a point. The rest are better spent on fine-tuning."""


@takes_options(PruneOptions)
@needs_temporary_folder()
def prune(options: PruneOptions) -> Pruning:
    """Compress a copy of `model`, in the order blocks, heads, channels, factors, sharing, weights.

    With `epochs` or `steps` it prunes in steps, and learns from the original on `data` and `unlabelled` between and
    after them. The result is judged on `val`, or else on a test split of `data`.
    """
    _check(options)
    run = TrainingRun.start(
        options.out,
        "prune",
        [*files_read([options.model], options.weights), options.data, options.unlabelled, options.val],
    )
    source = resolve(options.model, options.weights)  # type: ignore[arg-type]
    original = source.module
    preprocessing = _preprocessing(source.preprocessing, options)
    update_card(original, preprocessing=preprocessing)

    with ExitStack() as stack:
        training, test = _open_splits(original, options, stack)
        unlabelled = _open_unlabelled(original, training, test, options, stack)
        calibration = None
        if training is not None:
            parts = [training, *unlabelled]
            calibration = CalibrationSamples.of_parts(original, parts, options.samples, options.schedule.seed)
        shape = _input_shape(options)
        if shape is None and calibration is None and test is not None:
            shape = test.sample_shapes[0]
        example = example_inputs_for(original, calibration, shape) if calibration or shape or preprocessing else None

        methods = Methods(options.structure, options.zeroing, options.score, options.exclude or (), shape)
        compression = Compression(original, methods, calibration)
        trained_steps = 0
        if options.fine_tunes and training is not None:
            tuning = _fine_tuning(original, training, unlabelled, options, run)
            compression.with_training(tuning)
            trained_steps = tuning.schedule.total_steps(len(tuning.samples))
        else:
            compression.at_once()
        module, outcomes = compression.module, compression.outcomes
        if source.random_weights and not trained_steps:
            mark_untrained(module)
        after = _cost(module, example)
        run.save(module)
        verdict = None if test is None else verify_module(original, module, test, options.max_drop)

    notes = [*source.notes, *(training.notes if training else [])]
    if verdict is None:
        notes.append(f"accuracy was not checked: give --val, or at least {_MIN_SAMPLES_TO_SPLIT} samples as --data")
    elif verdict.failures and not trained_steps:
        notes.append("fine-tuning recovers accuracy: add --epochs")
    notes += [f"{method}: nothing could be changed" for method, outcome in outcomes.items() if not outcome.changed]
    if card_of(module).origin is None:
        notes.append("edgekit did not build this module: to load the checkpoint, give it as the weights")
    result = Pruning(
        model=source.name,
        checkpoint=run.checkpoint,
        before=_cost(original, example),
        after=after,
        steps=[
            MethodOutcome(method=name, changed=each.changed, skipped=each.skipped) for name, each in outcomes.items()
        ],
        trained_steps=trained_steps,
        notes=notes,
        **(vars(verdict) if verdict else {}),
    )
    result._module = module
    return result


def _check(options: PruneOptions) -> None:
    zeroing, structure = options.zeroing, options.structure
    if not zeroing.requested and not structure.requested:
        raise InputError(
            "say what to remove: --sparsity, --channels, --macs, --parameters, --heads, --blocks, --rank or --share"
        )
    if len(structure.narrowings) > 1:
        raise InputError(f"give --{' or --'.join([*structure.narrowings][:2])}, and not both")
    if options.data is None and (options.fine_tunes or structure.heads is not None or structure.blocks is not None):
        raise InputError("fine-tuning, --heads and --blocks need --data")
    if options.max_drop is not None and options.data is None and options.val is None:
        raise InputError("--max-drop needs --data or --val to measure the drop on")
    if zeroing.requested:
        Sparsity.parse(zeroing.sparsity, zeroing.pattern, zeroing.scope)
    if options.unlabelled is not None and not options.fine_tunes:
        raise InputError("--unlabelled is for fine-tuning: add --epochs or --steps")
    check_max_drop(options.max_drop)
    _input_shape(options)


def _input_shape(options: PruneOptions) -> Sequence[Any] | None:
    specs = parse_input_shapes(options.input_shape)
    if len(specs) > 1 or any(spec.dtype != "float32" or spec.ranges or spec.batch_axis != 0 for spec in specs):
        raise InputError(
            "prune takes --input-shape for one float input of a fixed shape: for any other model, give --data"
        )
    return specs[0].shape if specs else None


def _preprocessing(own: Preprocessing | None, options: PruneOptions) -> Preprocessing | None:
    """Return the model's own, as the options change it. A model with none takes its size from `input_shape`."""
    images = options.images
    stated = own if images.preprocessing is None else Preprocessing.of(images.preprocessing)
    if not changes_preprocessing(images):
        return stated
    shape: Any = _input_shape(options)
    guess = Preprocessing().with_shape(shape) if shape and is_image_shape(shape) else Preprocessing()
    return with_image_options(stated or guess, images)


def _open_splits(module: nn.Module, options: PruneOptions, stack: ExitStack) -> tuple[IndexedData | None, Data | None]:
    """Return the data to score and train on, and the data to judge by."""
    training, test = None, None
    if options.data is not None:
        seed = options.schedule.seed
        opened = _open_data(module, options.data, "train", needs_labels=options.fine_tunes)
        most = sys.maxsize if options.fine_tunes else 2 * options.samples
        training = opened if isinstance(opened, IndexedData) else stack.enter_context(spool(opened, most, seed))
        if options.val is None and len(training) >= _MIN_SAMPLES_TO_SPLIT:
            splits = split_off_test(training, _MAX_TEST_SAMPLES if options.fine_tunes else options.samples, seed)
            training, test = splits.calibration, splits.test
    if options.val is not None:
        return training, _open_data(module, options.val, "test", needs_labels=True)
    return training, test


def _open_data(module: nn.Module, data: Any, split: Split, needs_labels: bool) -> Data:
    """Targets count as labels only for a model that gives a row of classes."""
    start, data = peek(data)
    has_classes = ModuleRunner(module, open_data_for(module, start, "ignored", split)).classes
    use: LabelUse = "strict" if needs_labels else "if_certain"
    return open_data_for(module, data, use if has_classes else "ignored", split)


def _open_unlabelled(
    module: nn.Module, training: IndexedData | None, test: Data | None, options: PruneOptions, stack: ExitStack
) -> list[IndexedData]:
    """Return the unlabelled samples that are new, as a list of one data set or none."""
    if options.unlabelled is None or training is None:
        return []
    unlabelled = indexed(open_data_for(module, options.unlabelled), stack)
    unlabelled.check_shapes(training.sample_shapes)
    if unlabelled.holds_images != training.holds_images:
        raise InputError("give --data and --unlabelled both as images, or both as float arrays")
    known = [training, test] if isinstance(test, IndexedData) else [training]
    return [data for data in without_copies([unlabelled], known) if len(data)]


def _fine_tuning(
    original: nn.Module, data: IndexedData, unlabelled: list[IndexedData], options: PruneOptions, run: TrainingRun
) -> FineTuning:
    runner = ModuleRunner(original, data)
    gives_logits = infer_outputs(data, runner.run).gives_logits(bool(data.labelled or card_of(original).labels))
    if gives_logits and data.labels is not None and data.labels.max() >= (runner.classes or 0):
        raise InputError(f"{data.source} has more classes than the model's {runner.classes}")
    regime = recovery_regime(sum(map(len, [data, *unlabelled])), data, options.schedule)
    validation = None
    if regime.schedule.get("relative_lr") and len(data) >= _MIN_SAMPLES_TO_VALIDATE:  # the gentle default
        splits = split_off_test(data, _VALIDATION_SAMPLES, options.schedule.seed)
        data, validation = splits.calibration, Samples(splits.test)
    samples = Mixture.of(data, unlabelled).samples
    schedule = schedule_for(samples, regime.schedule, options.schedule)
    return FineTuning(samples, schedule, gives_logits, regime, run.snapshots, validation)


def _cost(module: nn.Module, example: Inputs | None) -> Cost:
    parameters = list(module.parameters())
    cost = Cost(parameters=sum(p.numel() for p in parameters), nonzero=sum(int(p.count_nonzero()) for p in parameters))
    if example:
        float_outputs(module, example)  # a failure is reported in the user's terms
        # With gradients on, torch's attention does not take a fused path that the counter cannot see into.
        with torch.enable_grad(), FlopCounterMode(display=False) as counter:
            module(*(x.clone() for x in example))
        cost.macs = counter.get_total_flops() // 2
    return cost
