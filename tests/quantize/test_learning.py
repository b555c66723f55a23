"""Learned rounding and ranges."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import edgekit
from edgekit import InputError
from edgekit.data import open_data
from edgekit.graph import QParams
from edgekit.quantize import Executor, calibrate_graph, quantize_graph
from edgekit.quantize.executor import fake_quantize
from edgekit.quantize.learning import ranges, reconstruction
from edgekit.quantize.learning.samples import draw_batches
from edgekit.quantize.quantizer import Techniques
from edgekit.quantize.repair import learning
from support.file_check import check_file
from support.formats import FORMATS
from support.graphs import Lambda, noise, predict, prepare, snr_db, write_graph


def photos(count, seed):
    """Smooth, with a few very bright pixels."""
    coarse = torch.tensor(noise(count, 3, 4, 4, seed=seed))
    sparkles = 12 * (noise(count, 3, 16, 16, seed=seed + 100) > 3.2)
    return (nn.functional.interpolate(coarse, 16, mode="bilinear").numpy() + sparkles).astype(np.float32)


CALIBRATION, UNSEEN = photos(80, 0), photos(64, 1)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    widen = [nn.Conv2d(3, 32, 3, 2), nn.Hardswish(), nn.Conv2d(32, 128, 1), nn.ReLU6()]
    narrow = [nn.Conv2d(128, 128, 3, groups=128), nn.ReLU(), nn.Conv2d(128, 64, 1), nn.Conv2d(64, 128, 1), nn.ReLU()]
    network = nn.Sequential(*widen, *narrow, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 40))
    for weight in (each for each in network.parameters() if each.ndim > 1):
        nn.init.kaiming_normal_(weight)
    network[6].weight.data[:, ::4] = 0
    return network.eval()


def unseen_db(graph, model):
    return snr_db(Executor(graph).predict([UNSEEN])[0], predict(model, UNSEEN)[0])


def simulated(quantizer, **techniques):
    return quantizer.simulate(quantizer.first_plan(), Techniques(correct_biases=False, **techniques))


@pytest.mark.parametrize("seed", range(4))
def test_gradients_are_those_of_the_straight_through_formula(seed):
    qparams = QParams.affine(0.02, 60 * seed, np.float32([1, 0.5, 0.1]).reshape(1, 3, 1))
    weights, gradients = torch.tensor(noise(5, 3, 50, seed=9)), []

    def formula(x, qparams, log_multiplier):
        scale = torch.tensor(qparams.effective_scale) * log_multiplier.exp()
        q = (x / scale + 60 * seed).clamp(-0.5, 255.5)
        return (q + (q.clamp(0, 255).round() - q).detach() - 60 * seed) * scale

    for function in (fake_quantize, formula):
        x = torch.tensor(noise(5, 3, 50, seed=seed), requires_grad=True)
        log_multiplier = torch.full((1, 3, 1), -0.3, requires_grad=True)
        gradients.append(
            torch.autograd.grad((function(x, qparams, log_multiplier) * weights).sum(), [x, log_multiplier])
        )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_only_images_are_augmented_and_only_after_a_pass_over_them(model):
    def drawn(module, x):
        batches = draw_batches(prepare(module, x[:4]).graph, open_data(x), 2 * len(x) + 3, torch.Generator())
        return [sample.numpy().tobytes() for feeds in batches for sample in next(iter(feeds.values()))]

    images, rows = drawn(model, CALIBRATION[:10]), drawn(nn.Linear(4, 2), noise(10, 4))
    assert set(images[:10]) == {x.tobytes() for x in CALIBRATION[:10]}
    assert (len(images), len(set(images)), len(rows), len(set(rows))) == (23, 23, 23, 10)


@pytest.mark.parametrize("format", FORMATS)
def test_learned_rounding_has_less_error_on_the_same_levels(model, format, tmp_path):
    quantizer = prepare(model, CALIBRATION, storage="int3").quantizer(format)
    plain, learned = simulated(quantizer), simulated(quantizer, reconstruction_samples=160)
    assert unseen_db(learned, model) > unseen_db(plain, model) + 1
    weights = {layer.module: learned[layer.inputs[1]].quantized_values for layer in learned.layers()}
    assert all(-4 <= weights[name].min() < weights[name].max() <= 3 for name in ("2", "6", "7", "11"))
    assert not weights["6"][:, ::4].any()
    check_file(quantizer.lower(learned), format, UNSEEN[:2], tmp_path)


def test_a_group_whose_inputs_never_vary_does_not_stop_the_learning():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 128, 3, groups=2), nn.ReLU(), nn.Conv2d(128, 64, 1)]
    model = nn.Sequential(*layers).eval()
    model[0].bias.data[:32] = -1000
    quantizer = prepare(model, CALIBRATION, storage="int3").quantizer("onnx")
    plain, learned = simulated(quantizer), simulated(quantizer, reconstruction_samples=160)
    assert unseen_db(learned, model) > unseen_db(plain, model)


def test_the_memory_limit_only_lowers_the_number_of_samples(model, monkeypatch):
    drawn = []

    def counted(graph, data, samples, random):
        drawn.append(samples)
        return draw_batches(graph, data, samples, random)

    monkeypatch.setattr(reconstruction, "draw_batches", counted)
    monkeypatch.setattr(reconstruction, "_MAX_CACHED_BYTES", 10**6)
    graph = simulated(prepare(model, CALIBRATION, storage="int4").quantizer("onnx"), reconstruction_samples=10**6)
    assert 16 < drawn[0] < 80 and unseen_db(graph, model) > 15


@pytest.mark.parametrize("format", FORMATS)
def test_learning_mends_ranges_that_are_too_wide(model, format, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "_LEARNING_RATE", 0.1)
    quantizer = prepare(model, CALIBRATION, strict=True).quantizer(format)
    chosen = quantizer._ranges(quantizer.first_plan(), Techniques())
    for name in ("1#hardswish", "6#conv"):
        chosen.qparams[name] = replace(chosen.qparams[name], scale=6 * chosen.qparams[name].scale)
    plain, learned = simulated(quantizer), simulated(quantizer, range_steps=40)
    assert unseen_db(learned, model) > unseen_db(plain, model) + 2
    assert learned["6#conv"].qparams.scale < 0.7 * plain["6#conv"].qparams.scale

    lowered = quantizer.lower(learned)
    assert snr_db(Executor(lowered).predict([UNSEEN])[0], Executor(learned).predict([UNSEEN])[0]) > 35
    check_file(lowered, format, UNSEEN[:2], tmp_path)


def test_no_range_outgrows_its_clip_and_the_ports_keep_theirs(model, monkeypatch):
    monkeypatch.setattr(ranges, "_LEARNING_RATE", 1.0)  # so that every multiplier meets its limits
    quantizer = prepare(model, 4 * CALIBRATION, strict=True).quantizer("tflite")
    plain, learned = simulated(quantizer), simulated(quantizer, range_steps=12)
    assert learned["2#conv"].qparams.effective_scale.max() <= 1.00001 * 6 / 255
    assert not learned["2#conv"].qparams.equals(plain["2#conv"].qparams)
    assert all(learned[name].qparams.equals(plain[name].qparams) for name in ("0#convert", "11#linear"))


def test_few_bit_weights_keep_their_integers_while_ranges_are_learned(model):
    quantizer = prepare(model, CALIBRATION, strict=True, storage="int4").quantizer("tflite")
    plain, learned = (quantizer.lower(simulated(quantizer, range_steps=steps)) for steps in (0, 10))
    packed = [
        [graph[x] for node in graph.nodes for x in node.inputs if graph[x].store_int4] for graph in (plain, learned)
    ]
    assert len(packed[0]) == 4
    for before, after in zip(*packed, strict=True):
        np.testing.assert_array_equal(before.quantized_values, after.quantized_values)


def test_a_tensor_in_both_widths_learns_one_range(model, tmp_path):
    quantizer = prepare(model, CALIBRATION, accelerator="tflite-micro").quantizer("tflite")
    plan = replace(quantizer.first_plan(), float32=frozenset({"0#conv", "1#hardswish", "2#conv"}))
    learned = quantizer.simulate(plan, Techniques(range_steps=10))
    (narrowed,) = learned.consumers()["2#conv"]
    assert learned["2#conv"].qparams.is_16_bit
    assert learned["2#conv"].qparams.equals(learned[narrowed.output].qparams.in_16_bits())
    path = write_graph(quantizer.lower(learned), "tflite", tmp_path)
    assert snr_db(edgekit.load(path)(UNSEEN), predict(model, UNSEEN)[0]) > 25


def default_result(model, **recipe):
    build = prepare(model, CALIBRATION[:4], **recipe)
    calibration = calibrate_graph(build.graph, open_data(CALIBRATION[:24]), open_data(UNSEEN[:16]))
    return next(quantize_graph(build.graph, calibration, "onnx", build.recipe))


@pytest.mark.parametrize(
    ("recipe", "learns"),
    [
        ({"storage": "int3"}, True),
        ({"storage": "int3", "fast": True}, False),
        ({"storage": "int3", "learning_time": 0}, False),
        ({}, False),
        ({"learning_time": 15}, True),
    ],
)
def test_it_learns_by_default_only_where_float_cannot_mend_the_error(model, recipe, learns):
    assert bool(default_result(model, **recipe).plan.learning_steps) == learns


def test_a_slower_machine_takes_fewer_steps(model, monkeypatch):
    steps = []
    for seconds_per_batch in (0, 2, 200):
        monkeypatch.setattr(learning, "_seconds", lambda run, seconds=seconds_per_batch: seconds + 1e-6)
        steps.append(default_result(model, storage="int2", learning_time=60).plan.learning_steps)
    assert steps == [48, 25, 0]


def test_learning_that_does_harm_is_left_out(model, monkeypatch):
    monkeypatch.setattr(ranges, "_LEARNING_RATE", 50.0)
    result = default_result(model, strict=True, learning_time=15)
    assert result.plan.learning_steps and not result.trial.techniques.range_steps
    assert "gained nothing" in result.learning_note


def test_the_recipe_gives_the_same_file_on_a_machine_of_another_pace(model, tmp_path, monkeypatch):
    report = edgekit.export(model, CALIBRATION[:40], tmp_path / "first", "tflite", storage="int3", learning_time="30s")
    assert any("learning the rounding" in note for note in report.notes)
    monkeypatch.setattr(learning, "_seconds", lambda run: 1000)
    edgekit.export(model, CALIBRATION[:40], tmp_path / "again", recipe=tmp_path / "first" / "recipe.toml")
    assert (tmp_path / "first" / "model.tflite").read_bytes() == (tmp_path / "again" / "model.tflite").read_bytes()


@pytest.mark.parametrize("format", FORMATS)
def test_sequences_of_any_length_learn_their_rounding(format, tmp_path):
    torch.manual_seed(0)
    layers = {"up": nn.Linear(96, 256), "down": nn.Linear(256, 96), "norm": nn.LayerNorm(96)}
    module = Lambda(lambda m, x: m.norm(x + m.down(m.up(x).relu())), **layers)
    mixing = noise(12, 96, seed=99)
    texts = [noise(1, 20 + seed % 7, 12, seed=seed) @ mixing for seed in range(60)]
    report = edgekit.export(module, texts, tmp_path, format, storage="int3", learning_time="20s")
    assert any("learning the rounding" in note for note in report.notes)
    assert report.files[0].int8_share == 1
    x = noise(1, 24, 12, seed=77) @ mixing
    assert snr_db(edgekit.load(tmp_path / report.files[0].name)(x), predict(module, x)[0]) > 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_time": "soon"}, "cannot read --learning-time"),
        ({"learning_time": -1}, "must be above 0"),
        ({"learning_time": "1m", "precision": "float32"}, "--precision int8"),
    ],
)
def test_bad_options_are_refused(model, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        edgekit.export(model, CALIBRATION, tmp_path, **options)
