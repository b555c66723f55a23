"""The default measures its result on the validation split, and repairs it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import edgekit
from edgekit.data import open_data
from edgekit.graph import Kind
from edgekit.quantize import Executor, calibrate_graph, quantize_graph
from edgekit.quantize import quantizer as quantizer_module
from edgekit.quantize.equalization import range_search
from support.formats import FORMATS
from support.graphs import Lambda, noise, predict, prepare, run_file, snr_db
from support.task_models import pictures, task_model


def measured(module, x, validation, **recipe):
    build = prepare(module, x, **recipe)
    return replace(build, calibration=calibrate_graph(build.graph, open_data(x), open_data(validation)))


def default_result(build, format):
    return next(quantize_graph(build.graph, build.calibration, format, build.recipe))


def default_trial(build, format):
    return default_result(build, format).trial


def float_layers(build, trial):
    return {
        node.module for node in build.graph.nodes if node.kind is Kind.WEIGHTED and node.output in trial.plan.float32
    }


def test_bias_correction_removes_a_shift():
    x = pictures(64, 0).numpy()
    build = prepare(task_model("image"), x, strict=True)
    quantizer, expected = build.quantizer("tflite"), predict(task_model("image"), x)[0]
    graph = quantizer.simulate(quantizer.first_plan(), quantizer_module.Techniques(correct_biases=False))
    bias = graph.nodes[1].inputs[2]
    graph.update(bias, data=graph[bias].values + 0.3)
    before, after = (
        snr_db(Executor(each).predict([x])[0], expected) for each in (graph, quantizer.correct_biases(graph))
    )
    assert before < 20 and after > 30


def test_bias_correction_ignores_positions_that_the_output_does_not_see():
    """Rounding shifts the plain background, which is most of each picture, and the output reads only the corner."""
    x = np.full((32, 1, 16, 16), 0.4 * 2 / 255, np.float32)
    x[..., :4, :4] = np.random.default_rng(0).uniform(-1, 1, (32, 1, 4, 4))
    module = Lambda(lambda m, x: m.conv(x)[..., :4, :4], conv=nn.Conv2d(1, 8, 1))
    quantizer = prepare(module, x, strict=True).quantizer("tflite")
    graph = quantizer.simulate(quantizer.first_plan(), quantizer_module.Techniques(correct_biases=False))
    before, after = (each[each.nodes[1].inputs[2]].values for each in (graph, quantizer.correct_biases(graph)))
    background_shift = np.abs(module.conv.weight.detach().numpy().ravel()) * x[0, 0, -1, -1]
    assert (np.abs(after - before) < 0.2 * background_shift + 1e-6).all()


def test_a_bias_correction_that_does_harm_is_dropped(monkeypatch):
    def harmful(graph, *_):
        graph = graph.copy()
        bias = next(node for node in graph.nodes if node.kind is Kind.WEIGHTED).inputs[2]
        graph.update(bias, data=graph[bias].values + 1)
        return graph

    monkeypatch.setattr(quantizer_module, "correct_biases", harmful)
    trial = default_trial(measured(task_model("image"), pictures(64, 0).numpy(), pictures(16, 1), strict=True), "onnx")
    assert not trial.techniques.correct_biases and trial.error_to_tolerance < 1


def test_compensated_rounding_that_does_harm_is_dropped(monkeypatch):
    rounded = quantizer_module.quantize_weights

    def harmful(graph, statistics, rules, storages, compensate):
        return rounded(
            graph,
            statistics,
            replace(rules, weight_limits=replace(rules.weight_limits, matrix=2)) if compensate else rules,
            storages,
            False,
        )

    monkeypatch.setattr(quantizer_module, "quantize_weights", harmful)
    trial = default_trial(measured(task_model("image"), pictures(64, 0).numpy(), pictures(16, 1), strict=True), "onnx")
    assert not trial.techniques.compensate_rounding and trial.error_to_tolerance < 1


@pytest.mark.parametrize(("gain", "float_weights"), [(30, "float16"), (3000, "float32")])
def test_weights_that_8_bits_would_harm_get_the_fewest_bits_that_do(gain, float_weights, tmp_path):
    """The output is a small difference between two halves of a layer."""
    torch.manual_seed(0)
    layer = nn.Linear(128, 256, bias=False)
    layer.weight.data[128:] = layer.weight.data[:128] + layer.weight.data[128:] / gain
    module = Lambda(lambda m, x: gain * torch.sub(*m.layer(x).chunk(2, 1)), layer=layer)
    build, x = measured(module, noise(64, 128), noise(16, 128, seed=1)), noise(16, 128, seed=2)
    assert snr_db(run_file(build, "onnx", tmp_path, x)[0], predict(module, x)[0]) > 30
    (path,) = tmp_path.rglob("model.onnx")
    assert path.stat().st_size == pytest.approx(layer.weight.numel() * np.dtype(float_weights).itemsize, rel=0.1)


@pytest.mark.parametrize("format", FORMATS)
def test_a_layer_whose_error_no_gradient_shows_is_found_and_kept_in_float(format, monkeypatch):
    """`fragile` gives a weak signal on a large offset, and `restore` takes the offset away."""
    fragile, restore = nn.Conv2d(16, 2, 1, bias=False), nn.Conv2d(2, 16, 1)
    with torch.no_grad():
        fragile.weight[1] = fragile.weight[0] + fragile.weight[1] / 300
        restore.weight[:, 0] *= 300
        restore.weight[:, 1] = -restore.weight[:, 0]
    wide = [nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()) for _ in range(4)]
    module = nn.Sequential(*wide[:2], fragile, restore, *wide[2:])
    for layer in wide:
        nn.init.dirac_(layer[0].weight).data += 0.002 * torch.randn(16, 16, 3, 3)
    for layer in wide[2:]:  # a channel that is nearly always off would need more layers in float, for its own sake
        layer[1] = nn.Identity()
    choose = range_search.choose_ranges

    def blind(*args, **options):
        found = choose(*args, **options)
        return replace(found, **{x: dict.fromkeys(getattr(found, x), 1e-9) for x in ("tensor_errors", "weight_errors")})

    monkeypatch.setattr(quantizer_module, "choose_ranges", blind)
    build = measured(module, noise(32, 16, 32, 32), noise(16, 16, 32, 32, seed=1))
    result = default_result(build, format)
    trial = result.trial
    assert result.was_repaired and trial.error_to_tolerance <= 1
    assert {"2", "3"} <= float_layers(build, trial) and len(float_layers(build, trial)) < 6
    attributed = {layer.module for layer in result.layer_errors() if layer.error_in_int8 > 0.1}
    assert attributed == {"2", "3"}


@pytest.mark.parametrize("format", FORMATS)
def test_scores_near_a_threshold_stay_within_a_hundredth(format, tmp_path):
    module, x = task_model("detector"), pictures(50, 2).numpy()
    (got,) = run_file(measured(module, pictures(64, 0).numpy(), pictures(24, 1)), format, tmp_path, x)
    before, after = predict(module, x)[0][:, 4:], got[:, 4:]
    assert np.abs(after - before)[(before > 0.2) & (before < 0.6)].mean() < 0.01
    assert (after > 0.25).sum() == pytest.approx((before > 0.25).sum(), rel=0.02)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "finish", [lambda e: (e + 1e-8).log(), lambda e: e.clamp(min=1e-8).log10(), lambda e: (e + 1e-4).rsqrt()]
)
def test_silence_that_calibration_never_heard_stays_finite_and_right(finish, format, tmp_path):
    bank = nn.Conv1d(32, 8, 1, bias=False)
    bank.weight.data.abs_()
    module = Lambda(
        lambda m, x: finish(m.bank(m.frames(x).square())), frames=nn.Conv1d(1, 32, 16, 8, bias=False), bank=bank
    )
    silence = np.zeros((1, 1, 256), np.float32)
    (got,) = run_file(prepare(module, noise(32, 1, 256)), format, tmp_path, silence)
    np.testing.assert_allclose(got, predict(module, silence)[0], rtol=0.3)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layers", [[], [{"pattern": "*", "precision": "int8"}]])
def test_the_inside_of_a_quotient_is_never_rounded(layers, format, tmp_path):
    module, x = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Mish(), nn.Conv2d(16, 4, 1)), 6 * noise(32, 3, 12, 12)
    assert snr_db(run_file(prepare(module, x, layers=layers), format, tmp_path, x)[0], predict(module, x)[0]) > 28


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1e-14, 1e14, 1e20])
def test_activations_far_from_one_export_rightly(scale, tmp_path):
    module = nn.Sequential(nn.Linear(8, 16, bias=False), nn.ReLU(), nn.Linear(16, 4, bias=False))
    x = noise(100, 8) * np.float32(scale)
    assert edgekit.export(module, x, tmp_path, FORMATS, fast=True).ok
    got = edgekit.load(tmp_path / "model.tflite")(x)
    assert snr_db(got.astype(float) / scale, predict(module, x)[0].astype(float) / scale) > 20


@pytest.mark.parametrize("format", FORMATS)
def test_strict_takes_constant_arrays(format, tmp_path):
    cells = torch.arange(36.0).reshape(1, 1, 6, 6)
    module, x = (
        Lambda(lambda m, x: (cells - m.conv(x)) * (1 + cells / 36), conv=nn.Conv2d(3, 2, 3)),
        9 * noise(32, 3, 8, 8),
    )
    assert snr_db(run_file(prepare(module, x, strict=True), format, tmp_path, x)[0], predict(module, x)[0]) > 30


def test_a_repaired_export_says_so_and_its_recipe_gives_the_same_bytes(tmp_path):
    module = nn.Sequential(task_model("regression"), Lambda(lambda m, x: (x[:, 1:2] * 40).floor() % 7))
    x = pictures(60, 0)
    report = edgekit.export(module, x, tmp_path / "first", "onnx")
    assert report.ok and any("more of it stays in float" in note for note in report.notes)
    edgekit.export(module, x, tmp_path / "again", recipe=tmp_path / "first/recipe.toml")
    assert (tmp_path / "first/model.onnx").read_bytes() == (tmp_path / "again/model.onnx").read_bytes()
