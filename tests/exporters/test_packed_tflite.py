"""int4 and int2 weights in TFLite files."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import edgekit
from edgekit.exporters.int8_share import int8_mac_share
from edgekit.exporters.stored_weights import stored_weights
from edgekit.graph import Graph, QParams, compose
from edgekit.quantize import Executor
from edgekit.quantize.formats import FORMATS
from edgekit.quantize.lowering.sparsity import store_weights_densely
from edgekit.runtimes.harness.tflite_engine import TFLiteEngine
from support.graphs import noise, predict, prepare, snr_db, write_graph
from support.hand_graphs import open_size
from support.tflite_files import TYPE_NAMES, operators, run_in_micro, run_without_xnnpack

X_QPARAMS, Y_QPARAMS = QParams.affine(0.03, 120), QParams.affine(0.05, 131)
OUTPUTS = 256
FORMS = {
    "conv": ((1, 32, 5, 6), {}),
    "strided conv": ((1, 32, 5, 6), {"stride": (2, 3)}),
    "padded conv": ((1, 32, 5, 6), {"stride": (2, 2), "pads": (1, 0, 2, 1)}),
    "large conv": ((1, 7, 6, 7), {"kernel": (2, 3), "pads": (1, 2, 0, 1), "dilation": (1, 2)}),
    "odd conv": ((1, 33, 3, 3), {}),
    "linear": ((1, 3, 30), {}),
    "float result": ((1, 31), {}),
    "dynamic": ((1, 4, 32), {}),
}


def layer_graph(form, bits, shape=None, density=1):
    shape, attrs = shape or FORMS[form][0], dict(FORMS[form][1])
    is_conv, random = "conv" in form, np.random.default_rng(bits)
    weight_shape = (OUTPUTS, shape[1], *attrs.pop("kernel", (1, 1))) if is_conv else (OUTPUTS, shape[-1])
    levels = random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), weight_shape)
    scale = random.uniform(0.2, 0.6, (OUTPUTS,) + (1,) * (len(weight_shape) - 1)) / 2**bits
    qparams, graph = QParams.symmetric(scale, 127), Graph()
    x = graph.input("x", shape)
    weight = graph.constant(qparams.dequantize(levels * (random.random(weight_shape) < density)), qparams)
    operands = weight, graph.constant(noise(OUTPUTS))
    if form == "dynamic":
        y = graph.add("dynamic_linear", x, *operands, per_row=True)
    elif form == "float result":
        y = graph.add("linear", graph.add("convert", x, quantization=X_QPARAMS), *operands)
    else:
        op, attrs = ("conv", {**compose.POINTWISE, "groups": 1, **attrs}) if is_conv else ("linear", {})
        x = graph.add("convert", x, quantization=X_QPARAMS)
        y = graph.add("convert", graph.add(op, x, *operands, clip=(0, 6), quantization=Y_QPARAMS, **attrs))
    return replace(graph, outputs={"y": y})


@pytest.mark.parametrize(("bits", "runtime"), [(4, "LiteRT 1.2"), (2, "LiteRT 2.1.2")])
@pytest.mark.parametrize("form", FORMS)
def test_packed_weights_are_right_and_stay_on_xnnpack(form, bits, runtime, tmp_path):
    graph, x = layer_graph(form, bits), noise(*FORMS[form][0])
    path = write_graph(graph, "tflite", tmp_path)
    model, (expected,) = edgekit.load(path), Executor(graph).predict([x])
    np.testing.assert_allclose(model(x), expected, atol=1.01 * Y_QPARAMS.scale)
    np.testing.assert_allclose(run_without_xnnpack(path, x), expected, atol=1.01 * Y_QPARAMS.scale)
    assert TFLiteEngine(str(path), 1, {}).slow_operators() == []
    assert model.manifest.min_runtime == runtime
    assert int8_mac_share(path, "tflite") == 1
    stored = stored_weights(path, "tflite")[-1]
    assert (stored.encoding, 8 * stored.size_bytes) == (f"int{bits}", bits * stored.count)


@pytest.mark.parametrize(
    ("layer", "size", "fast", "strict"),
    [
        (nn.Conv2d(64, 64, 1), 1, (2, 4), (4,)),
        (nn.Conv2d(64, 64, 1), 8, (4,), (4,)),
        (nn.Conv2d(8, 256, 3), 8, (4,), (4,)),
        (nn.Conv2d(8, 256, 3, stride=2), 8, (), (4,)),
        (nn.Conv2d(8, 64, 3), 8, (), (4,)),
        (nn.Conv2d(64, 64, 1, groups=2), 8, (), ()),
        (nn.Conv2d(8, 8, 1), 8, (), ()),
    ],
)
def test_the_rules_offer_only_the_widths_that_are_fast(layer, size, fast, strict):
    graph, rules = Graph(), FORMATS["tflite"]
    x, attrs = graph.input("x", (1, layer.in_channels, size, size)), {"stride": layer.stride, "groups": layer.groups}
    graph.add("conv", x, layer.weight.detach().numpy(), np.zeros(layer.out_channels), **compose.POINTWISE | attrs)
    (conv,) = graph.nodes
    assert (rules.stored_bits(graph, conv), rules.for_strict().stored_bits(graph, conv)) == (fast, strict)
    assert rules.for_strict("nnapi").stored_bits(graph, conv) == ()


def test_a_packed_conv_takes_any_size(tmp_path):
    graph = layer_graph("large conv", 4, (1, 7, open_size("height", 2, 20, 6), open_size("width", 3, 20, 7)))
    path = write_graph(graph, "tflite", tmp_path)
    assert stored_weights(path, "tflite")[-1].encoding == "int4"
    for x in (noise(1, 7, 2, 3), noise(1, 7, 11, 9)):
        np.testing.assert_allclose(edgekit.load(path)(x), Executor(graph).predict([x])[0], atol=1.01 * Y_QPARAMS.scale)


@pytest.mark.parametrize(
    ("graph", "encoding"),
    [
        (layer_graph("conv", 5), "int8"),
        (store_weights_densely(layer_graph("conv", 4)), "int8"),
        (layer_graph("conv", 4, (1, 3, 2, 2)), "int8"),
        (layer_graph("conv", 4, (1, 256, 2, 2), density=0.1), "sparse int8"),
    ],
    ids=["five bits", "dense", "small", "sparse"],
)
def test_other_weights_need_no_newer_runtime(graph, encoding, tmp_path):
    path = write_graph(graph, "tflite", tmp_path)
    assert edgekit.inspect(path).layers[0].encoding == encoding
    assert edgekit.load(path).manifest.min_runtime == "tflite-runtime 2.14"


def test_packing_is_taken_where_sparse_rows_would_be_larger(tmp_path):
    path = write_graph(layer_graph("conv", 4, (1, 256, 2, 2), density=0.3), "tflite", tmp_path)
    assert edgekit.inspect(path).layers[0].encoding == "int4"


def test_zero_points_are_stored_once_and_bias_scales_are_right(tmp_path):
    channels, depth = 512, 4
    model = nn.Sequential(*(nn.Conv2d(channels, channels, 1, groups=channels) for _ in range(depth)))
    model = nn.Sequential(*(part for layer in model for part in (layer, nn.ReLU())))
    path = prepare(model, noise(8, channels, 2, 2), strict=True, fast=True).file("tflite", tmp_path).path
    layers = [inputs for name, _, inputs, _ in operators(path) if name == "DEPTHWISE_CONV_2D"]
    assert len(layers) == depth
    for x, weight, bias in layers:
        np.testing.assert_array_equal(bias.quantization.scale, x.quantization.scale * weight.quantization.scale)
        assert len(bias.quantization.zeroPoint) == len(weight.quantization.zeroPoint) == len(weight.quantization.scale)
    # Each channel has a weight, a bias and two scales. Its two zero points would take 16 bytes more.
    assert path.stat().st_size < channels * (13 * depth + 8) + 4000


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    convs = [nn.Conv2d(16, 64, 3), nn.ReLU(), nn.Conv2d(64, 96, 1, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    model, x = nn.Sequential(*convs, nn.Flatten(), nn.Linear(96, 48)), noise(32, 16, 6, 6)
    return prepare(model, x, storage="int4", fast=True), x, predict(model, x)[0]


def weight_types(path):
    layers = ("CONV_2D", "FULLY_CONNECTED")
    return [(name, TYPE_NAMES[inputs[1].type]) for name, _, inputs, _ in operators(path) if name in layers]


def test_strict_files_have_the_int4_convs_that_tflite_micro_runs(network, tmp_path):
    build, x, expected = network
    path = replace(build, recipe=build.recipe.with_options(strict=True)).file("tflite", tmp_path).path
    assert weight_types(path) == [("CONV_2D", "int4")] * 3
    model = edgekit.load(path)
    assert model.manifest.min_runtime == "tflite-runtime 2.14"
    assert snr_db(model(x), expected) > 15
    assert snr_db(run_in_micro(path, x[:1]), model(x[:1])) > 35


@pytest.mark.parametrize("strict", [False, True])
def test_a_packed_file_works_as_a_model_and_keeps_its_form(network, strict, tmp_path):
    build, x, _ = network
    recipe = build.recipe.with_options(strict=strict, layers=[{"pattern": "*", "precision": "int8"}])
    path = replace(build, recipe=recipe).file("tflite", tmp_path).path
    report = edgekit.export(path, to="tflite", out=tmp_path / "again")
    again = tmp_path / "again" / "model.tflite"
    assert not report.failures
    assert weight_types(again) == weight_types(path)
    assert "TRANSPOSE" not in {name for name, *_ in operators(again)}
    assert snr_db(edgekit.load(again)(x), edgekit.load(path)(x)) > 40
