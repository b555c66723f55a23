"""The checks that a file must pass, given its measured `Accuracy`. docs/validation.md describes them for users.

A file fails if any of these holds:

    drop            the task's metric gets worse by more than `max_drop` points
    disagreement    its answers are far from the float model's, whatever the labels say
    collapse        its output is constant, or its class scores hardly correlate with the float model's
    too few         it is not a float file, and was tested on one sample, or on copies of a few
    SNR             an output has under 15 dB, or under 10 dB if it holds logits or is mostly background
    dead slices     one index along some axis has lost its signal                        (signal.py)
    clipping        the float model's peak is outside the file's range in 10% of samples (signal.py)
    decisions       an outcome becomes 10% more or less frequent                         (decisions.py)
    score error     a score of 0.5 would move by more than 0.08                          (decisions.py)
"""

from edgekit.errors import InputError
from edgekit.results.accuracy import TOP_1, Accuracy, OutputError
from edgekit.tasks.outputs import Outputs, RowKind

DEFAULT_MAX_DROP = 5.0
"""In points. A heuristic: loose enough for the noise of a small test set, so that it flags only a broken file."""
ACCEPT_ANY_LOSS_DROP = 50.0
"""A `max_drop` this large says that the user does not care about accuracy, and turns off the checks of it."""
_DROP_ROUNDING = 1e-9
"""A drop that equals its limit passes, however its quotient is rounded."""

MIN_DISTINCT_SAMPLES = 6
"""Two each for the calibration, validation and test splits: one sample shows no variation."""
FLOAT_SNR_DB = 60.0
"""A heuristic that tells float files from quantized ones: int8 gives at most about 50 dB, and float32 far more."""
MIN_SNR_DB = 15.0
"""A heuristic: it is a cosine similarity of 0.985. Damage that leaves more, and changes no decision, passes."""
MIN_LOGIT_SNR_DB = 10.0
"""A heuristic, below the 14 dB or so that were measured on the logits of good int8 ImageNet classifiers."""
MAX_CHANGED_SHARE = 0.1
"""A heuristic: an integer output in which at most this share differs holds class numbers, whose SNR means nothing."""
MAX_SCORE_ERROR = 0.08
"""A heuristic: about ten times the 0.007 by which good int8 exports of YOLOv8n were measured to move its scores."""
_MAX_DECISION_SHIFT = 0.1
"""A heuristic, as a share of the outcome's count. Good exports of YOLOv8n moved their detections' by under 0.01."""
_MAX_CLIPPED_SHARE = 0.1
_MIN_CLIPPED_SAMPLES = 3
"""Heuristics, with the one above: calibration clips rare outliers on purpose, so a few clipped samples pass."""
_MIN_CORRELATION = 0.5
_MIN_CORRELATION_IF_MOST_DIFFER = 0.9
"""Heuristics, with the one above. A model whose top classes nearly tie changes most predictions, yet correlates."""


def check_max_drop(max_drop: float | None) -> None:
    if max_drop is not None and not 0 <= max_drop <= 100:
        raise InputError(f"--max-drop is in points of the task's metric, from 0 to 100, not {max_drop}")


def drop_limit(max_drop: float | None) -> float:
    return DEFAULT_MAX_DROP if max_drop is None else max_drop


def failed_checks(
    accuracy: Accuracy, outputs: Outputs | None, max_drop: float | None = None, *, predictions_only: bool = False
) -> list[str]:
    """Return a sentence for each check that a file fails. `outputs` is None where there is no float model.

    `predictions_only` skips the checks of each output. It is for a model that was pruned or retrained, which may
    reach the same answers by other values.
    """
    limit = drop_limit(max_drop)
    failures = list(accuracy.problems)
    if outputs is not None and limit < ACCEPT_ANY_LOSS_DROP:
        failures += _check_sample_count(accuracy)
        collapse = _check_collapse(accuracy) if outputs.row else []
        failures += collapse
        if not collapse and not predictions_only:
            failures += _check_outputs(accuracy, _min_snr_db(outputs, has_max_drop=max_drop is not None))
            failures += _check_disagreement(accuracy, max(limit, DEFAULT_MAX_DROP))
        if max_drop is not None and not has_drop(accuracy, outputs):
            failures.append(f"a drop of at most {max_drop:g} points cannot be measured, as {_why_no_drop(accuracy)}")
    has_only_estimate = accuracy.estimated_drop is not None and accuracy.drop_is_estimate
    if has_only_estimate and max_drop is None and not predictions_only:
        return failures  # on few samples one changed answer would fail it, so the check of disagreement decides
    return failures + _check_drop(accuracy, limit)


def failed_checks_on_noise(accuracy: Accuracy, max_drop: float | None) -> list[str]:
    """Return the failed checks of a file that was tested on random inputs.

    A model's outputs hardly vary over those, and stand for no real decision. So only the plain SNR is checked.
    """
    failures = list(accuracy.problems)
    if max_drop is not None and max_drop >= ACCEPT_ANY_LOSS_DROP:
        return failures
    for output in accuracy.outputs:
        if output.snr_db < MIN_LOGIT_SNR_DB:
            failures.append(f"output `{output.name}` {_low_snr_message(output.snr_db, MIN_LOGIT_SNR_DB)}")
    if max_drop is not None:
        failures.append(f"a drop of at most {max_drop:g} points cannot be measured on noise: give --val or --calib")
    return failures


def has_drop(accuracy: Accuracy, outputs: Outputs | None) -> bool:
    """Return whether `accuracy.drop` means anything. Tags are no distribution over classes, so theirs needs labels."""
    are_tags = outputs is not None and outputs.row is RowKind.TAGS
    return accuracy.drop is not None and not (are_tags and accuracy.drop_is_estimate)


def _why_no_drop(accuracy: Accuracy) -> str:
    if accuracy.metric != TOP_1:
        return f"the float model's answers on these samples give no {accuracy.metric}: give samples with more in them"
    return "the model is no classifier, and its task is not known: name that, or leave out --max-drop"


def _check_drop(accuracy: Accuracy, limit: float) -> list[str]:
    if accuracy.drop is not None and accuracy.drop > limit + _DROP_ROUNDING:
        amount = f"an estimated {accuracy.drop:.1f}" if accuracy.drop_is_estimate else f"{accuracy.drop:.1f}"
        verb = "rises" if accuracy.metric == "CER" else "drops"
        return [f"{accuracy.metric} {verb} by {amount} points, more than the {limit:g} allowed"]
    return []


def _check_disagreement(accuracy: Accuracy, limit: float) -> list[str]:
    """Labels can miss damage: where the float model is mostly wrong too, or was given the wrong preprocessing."""
    against_float = accuracy.find(accuracy.metric, "float")
    if against_float and accuracy.estimated_drop_interval and accuracy.estimated_drop_interval[0] > limit:
        return [
            f"its {accuracy.metric} against the float model is {against_float.value:.4g}, which stands for a drop of "
            f"about {accuracy.estimated_drop:.3g} points, more than the {limit:g} allowed"
        ]
    return []


def _check_sample_count(accuracy: Accuracy) -> list[str]:
    """One sample shows no variation, and many copies of a few only look like enough. A float file passes anyway."""
    distinct = accuracy.distinct_samples
    if distinct is None:
        return []
    mostly_distinct = distinct > 1 and 2 * distinct > accuracy.samples
    matches_float = all(output.snr_db >= FLOAT_SNR_DB for output in accuracy.outputs)
    if mostly_distinct or matches_float:
        return []
    return [f"it was checked on only {distinct} distinct sample(s), too few to judge it by"]


def _check_collapse(accuracy: Accuracy) -> list[str]:
    """The drop can miss a collapse: on few samples, or where the float model is unsure or wrong too."""
    if any(output.constant for output in accuracy.outputs):
        return ["the model has collapsed: it gives the same output for every sample"]
    agreement_percent = accuracy.agreement or 0
    correlation = accuracy.correlation or 0
    min_correlation = _MIN_CORRELATION_IF_MOST_DIFFER if agreement_percent < 50 else _MIN_CORRELATION
    if correlation < min_correlation:
        return [
            f"the model has collapsed: {agreement_percent:.1f}% of its answers agree with the float model's, "
            f"and their scores correlate by {correlation:.2f}"
        ]
    return []


def _min_snr_db(outputs: Outputs, has_max_drop: bool) -> float | None:
    """Return None where the drop decides instead: most logits are of unlikely classes, whose noise does no harm."""
    if outputs.is_certain_classifier or (outputs.is_likely_classifier and has_max_drop):
        return None
    return MIN_LOGIT_SNR_DB if outputs.is_likely_classifier or outputs.mostly_background else MIN_SNR_DB


def _check_outputs(accuracy: Accuracy, min_snr_db: float | None) -> list[str]:
    failures = []
    for output in accuracy.outputs:
        fault = _worst_fault(output, accuracy.samples, min_snr_db)
        if fault:
            failures.append(f"output `{output.name}` {fault}")
    shift = accuracy.boxes.shift if accuracy.boxes else None
    if shift and shift.share > _MAX_DECISION_SHIFT:
        failures.append(f"it changes its decisions: {shift}")
    return failures


def _worst_fault(output: OutputError, samples: int, min_snr_db: float | None) -> str | None:
    if output.constant:
        return "has collapsed: it is the same for every sample"
    # Class numbers that are nearly all right may still be far apart where they are wrong.
    mostly_equal = output.changed_share is not None and output.changed_share <= MAX_CHANGED_SHARE
    if not mostly_equal:
        if min_snr_db is not None and output.judged_snr_db < min_snr_db:
            return _low_snr_message(output.judged_snr_db, min_snr_db)
        if output.dead:
            return f"is partly dead: {output.dead} have lost their signal"
        if output.clipped >= max(_MAX_CLIPPED_SHARE * samples, _MIN_CLIPPED_SAMPLES):
            return f"is clipped: in {output.clipped} samples the float model's peak is far beyond the file's range"
    if output.shift and output.shift.share > _MAX_DECISION_SHIFT:
        return f"changes its decisions: {output.shift}"
    if output.score_error is not None and output.score_error > MAX_SCORE_ERROR:
        return f"moves its scores by {output.score_error:.2f} near a threshold, more than {MAX_SCORE_ERROR:g}"
    return None


def _low_snr_message(snr_db: float, min_db: float) -> str:
    return f"has a signal-to-noise ratio of {snr_db:.1f} dB, under {min_db:g}"
