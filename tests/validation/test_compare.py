from dataclasses import dataclass

import numpy as np
import pytest
from scipy.special import rel_entr, softmax

from edgekit import InputError
from edgekit.data import open_data
from edgekit.manifest import Manifest, Port
from edgekit.metrics.classification import paired_interval
from edgekit.steps.compare import compare, judge


@dataclass
class Function:
    """A stand-in for a file: the float model is the identity, and the file is `function`."""

    manifest: Manifest
    function: object

    def run(self, inputs):
        return [self.function(inputs[0])]


def measure(function, x, y=None, classifier=True, named=True, **port):
    shape = (-1, *x.shape[1:])
    manifest = Manifest(
        format="onnx",
        model="m",
        precision="int8",
        inputs=[Port(name="x", shape=shape, dtype="float32", **port)],
        outputs=[Port(name="y", shape=shape, dtype="float32")],
    )
    names = [f"c{i}" for i in range(x.shape[1])] if classifier and named else None
    data = open_data(x if y is None else (x, y))
    own, found = compare({"f": Function(manifest, function)}, data, list, classifier=classifier, labels=names)
    return own, found["f"]


def calibrated(samples, classes=20, seed=0):
    """Logits, and labels drawn from their softmax."""
    random = np.random.default_rng(seed)
    logits = 4 * random.normal(size=(samples, classes))
    return logits, (logits + random.gumbel(size=logits.shape)).argmax(axis=1)


def noisy(level):
    random = np.random.default_rng(1)
    return lambda x: x + level * random.normal(size=x.shape)


def test_metrics_equal_their_definitions():
    x, y = calibrated(101)
    bias = np.linspace(-2, 2, 20)
    own, found = measure(lambda x: x + bias, x, y)
    before, after = x.argmax(1), (x + bias).argmax(1)
    assert own.top1 == pytest.approx(100 * np.mean(before == y))
    assert found.top1 == pytest.approx(100 * np.mean(after == y))
    assert found.top5 == pytest.approx(100 * np.mean((np.argsort(x + bias)[:, -5:] == y[:, None]).any(1)))
    assert found.drop == pytest.approx(own.top1 - found.top1)
    assert found.agreement == pytest.approx(100 * np.mean(before == after))
    assert found.kl == pytest.approx(rel_entr(softmax(x, 1), softmax(x + bias, 1)).sum(1).mean(), rel=1e-4)
    assert found.outputs[0].snr_db == pytest.approx(10 * np.log10(np.mean(x**2) / np.mean(bias**2)), rel=1e-4)
    assert found.outputs[0].max_abs == pytest.approx(2)
    changed = np.flatnonzero(before != after)
    assert [(c.sample, c.after) for c in found.changed] == [(f"sample {i}", f"c{after[i]}") for i in changed]


def test_probabilities_give_the_same_kl_as_logits():
    x = calibrated(50, 4)[0] / 4
    _, from_logits = measure(lambda x: x / 2, x)
    _, from_probabilities = measure(lambda p: softmax(np.log(p) / 2, 1), softmax(x, 1))
    assert from_probabilities.kl == pytest.approx(from_logits.kl, rel=1e-3)


@pytest.mark.parametrize("samples", [20, 200, 2000])
def test_the_interval_covers_the_true_drop(samples):
    counts = np.random.default_rng(0).multinomial(samples, [0.06, 0.03, 0.91], 2000)
    intervals = np.array([paired_interval(lost, gained, samples) for lost, gained, _ in counts])
    coverage = np.mean((intervals[:, 0] <= 3) & (intervals[:, 1] >= 3))
    assert 0.93 <= coverage <= (0.97 if samples > 100 else 1)


@pytest.mark.parametrize("level", [0.7, 2])
def test_the_estimate_follows_the_real_drop_not_the_disagreement(level):
    x, y = calibrated(200_000)
    real = 100 * (np.mean(x.argmax(1) == y) - np.mean(noisy(level)(x).argmax(1) == y))
    _, estimate = measure(noisy(level), x[:4000])
    assert estimate.drop_is_estimate
    assert estimate.drop == pytest.approx(real, rel=0.15)
    assert 100 - estimate.agreement > 2 * estimate.drop


@pytest.mark.parametrize("samples", [2, 8, 100])
@pytest.mark.parametrize("confidence", [1, 0.001])
@pytest.mark.parametrize("collapse", [np.zeros_like, lambda x: np.roll(x, 1, axis=1), lambda x: x * np.nan])
def test_a_collapse_never_passes(samples, confidence, collapse):
    x = calibrated(samples)[0] * confidence
    for labels in (None, x.argmin(axis=1)):  # labels on which the float model is wrong too
        assert judge("f", measure(collapse, x, labels)[1], None)
        assert not judge("f", measure(noisy(0.01 * confidence), x, labels)[1], None)


def test_max_drop_moves_the_limit():
    _, found = measure(noisy(2), *calibrated(500))
    assert "more than the 5 allowed" in judge("f", found, None)[0]
    assert judge("f", found, found.drop - 0.1)
    assert not judge("f", found, found.drop)


def test_a_signal_fails_under_ten_decibels():
    x = np.random.default_rng(0).normal(size=(20, 3, 9))
    assert not judge("f", measure(noisy(0.25), x, classifier=False)[1], None)
    assert "signal-to-noise" in judge("f", measure(noisy(0.4), x, classifier=False)[1], None)[0]


def test_a_constant_near_a_large_mean_is_a_collapse():
    x = 100 + 3 * np.random.default_rng(0).normal(size=(20, 1))
    assert "collapsed" in judge("f", measure(lambda x: np.full_like(x, 100), x, classifier=False)[1], None)[0]


@pytest.mark.parametrize(("shape", "axis"), [((16, 8, 5, 5), 1), ((16, 30, 8), 2), ((16, 8), 1)])
def test_a5_a_dead_slice_is_noticed(shape, axis):
    scale = np.repeat([640, 1], 4).reshape(-1, *[1] * (len(shape) - axis - 1))
    x = np.random.default_rng(0).uniform(size=shape) * scale
    options = {"classifier": len(shape) == 2, "named": False}
    _, shared_scale = measure(lambda x: np.rint(x / 2.5) * 2.5, x, **options)
    assert shared_scale.outputs[0].snr_db > 40
    assert f"4 of 8 slices along axis {axis} (between 4 and 7)" in judge("f", shared_scale, None)[0]
    assert not judge("f", measure(lambda x: np.rint(x / scale * 255) * scale / 255, x, **options)[1], None)


def test_a9_a_range_mismatch_is_named():
    x = np.random.default_rng(0).uniform(size=(8, 3, 4))
    _, found = measure(np.copy, x, classifier=False, calibrated_range=(0, 255))
    assert "calibrated on 0..255" in judge("f", found, None)[0]
    assert not judge("f", measure(np.copy, x, classifier=False, calibrated_range=(0, 1.5))[1], None)


def test_labels_beyond_the_outputs_are_refused():
    x, y = calibrated(8)
    with pytest.raises(InputError, match="outside the classes 0 to 19"):
        measure(np.copy, x, y + 20)
