"""Each profile's files, read back against the limits in its target's documentation."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional as F

import edgekit
from edgekit import InputError
from edgekit.capture import capture
from edgekit.data import Preprocessing
from edgekit.graph import Graph, QParams
from edgekit.pipeline.build import build
from edgekit.pipeline.calibrate import Calibrated
from edgekit.pipeline.capture import Captured
from edgekit.quantize.accelerator_limits import check_accelerator, check_accelerator_scales
from edgekit.quantize.formats import FORMATS
from edgekit.recipe import Recipe, ResolvedPlan
from support.graphs import Lambda, noise, predict, prepare, snr_db
from support.hand_graphs import open_size
from support.tflite_files import TYPE_NAMES, operators, run_in_micro

PREPROCESSING = Preprocessing(size=(12, 12))
PIXELS = np.random.default_rng(0).integers(0, 256, (48, 3, 12, 12), np.uint8)
X = ((PIXELS / 255 - np.c_[[PREPROCESSING.mean]].T[..., None]) / np.c_[[PREPROCESSING.std]].T[..., None]).astype("f4")


class Network(nn.Module):
    """It has every operator with an int16 kernel, and a few without."""

    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.excite, self.left, self.right = (nn.Conv2d(16, 16, 1) for _ in range(3))
        self.head = nn.Linear(32 * 9, 16)
        self.stem.weight.data *= torch.logspace(-1, 0.7, 16)[:, None, None, None]

    def forward(self, x):
        x = F.hardswish(self.stem(x))
        y = F.relu6(self.depthwise(x))
        y = y * torch.sigmoid(self.excite(y.mean((2, 3), keepdim=True))) + x
        left, right = F.silu(self.left(y)), (self.right(y) - x).clamp(-1, 2)
        y = F.channel_shuffle(torch.cat([left, F.leaky_relu(right) * 0.5], 1), 2)
        y = F.max_pool2d(F.pad(y, (1, 0, 1, 0)), 3, 2)
        return self.head(y.flatten(1))


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    model = Network()
    return prepare(model, X, fast=True), predict(model, X)[0]


def written(network, folder, format="tflite", **options):
    exportable = network[0]
    recipe = exportable.recipe.with_options(strict=True, **options)
    captured = Captured("test", exportable.graph, recipe, preprocessing=PREPROCESSING)
    folder.mkdir(exist_ok=True)
    return build(Calibrated(captured, exportable.calibration), format, folder, layer_errors=False).path


def plan_with_int16(network, nodes=slice(None)):
    names = [node.output for node in network[0].graph.nodes]
    return {"tflite": ResolvedPlan(float32=names[nodes], gated=[x for x in names if "silu" in x], price=1e-9)}


def activation_types(path):
    return {TYPE_NAMES[output.type] for *_, output in operators(path)} - {"float32"}


def test_plain_strict_is_all_int8(network, tmp_path):
    assert activation_types(written(network, tmp_path, plans=plan_with_int16(network))) == {"int8"}


@pytest.mark.parametrize("nodes", [slice(None), slice(0, None, 2), slice(1, None, 2)], ids=["all", "even", "odd"])
def test_int16_activations_are_right_in_litert_and_micro(network, nodes, tmp_path):
    path = written(network, tmp_path, accelerator="tflite-micro", plans=plan_with_int16(network, nodes))
    assert activation_types(path) == {"int8", "int16"}
    for name, _, inputs, output in operators(path):
        if output.quantization and TYPE_NAMES[output.type] == "int16":
            assert not output.quantization.zeroPoint.any()
            if name in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
                assert [TYPE_NAMES[x.type] for x in inputs] == ["int16", "int8", "int64"]
    in_litert = edgekit.load(path)(X)
    assert snr_db(in_litert, network[1]) > 27
    assert snr_db(run_in_micro(path, X[:1]), in_litert[:1]) > 33
    assert edgekit.load(path).manifest.min_runtime == "LiteRT 2.1.3"


def test_the_planner_gives_16_bits_to_a_tensor_that_8_would_ruin(tmp_path):
    """A small signal rides on a large one, and a subtraction takes it back off."""
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3))
    model = Lambda(lambda m, x: m.body(m.first(x) + x - x), first=nn.Conv2d(3, 3, 1, bias=False), body=body)
    model.first.weight.data *= 0.02
    network = prepare(model, X, fast=True), predict(model, X)[0]
    narrow, wide = (written(network, tmp_path / str(each), accelerator=each) for each in (None, "tflite-micro"))
    with_narrow, with_wide = (snr_db(edgekit.load(path)(X), network[1]) for path in (narrow, wide))
    assert with_wide > with_narrow + 6
    assert [TYPE_NAMES[y.type] for name, *_, y in operators(wide) if name == "CONV_2D"] == ["int16", "int8", "int8"]


@pytest.mark.parametrize("input", ["int8", "uint8"])
def test_vela_puts_every_operator_on_the_npu(network, input, tmp_path):
    pytest.importorskip("ethosu.vela")
    options = {"input": input, "output": "int8", "plans": plan_with_int16(network)}
    path = written(network, tmp_path, accelerator="ethos-u", storage="int4", **options)
    assert "int16" in activation_types(path)
    assert all(TYPE_NAMES[x.type] != "int4" for _, _, inputs, _ in operators(path) for x in inputs)
    model = edgekit.load(path)
    assert [port.dtype for port in model.manifest.inputs + model.manifest.outputs] == [input, "int8"]
    assert snr_db(model(PIXELS if input == "uint8" else X), network[1]) > 15
    if input == "uint8":
        (scores,) = model.manifest.outputs
        assert (
            snr_db((run_in_micro(path, PIXELS[:1]).astype(int) - scores.zero_point) * scores.scale, model(PIXELS[:1]))
            > 30
        )
    vela = [Path(sys.executable).with_name("vela"), path, "--accelerator-config=ethos-u55-128"]
    summary = subprocess.check_output([*vela, "--output-dir", tmp_path], text=True)
    assert re.search(r"CPU operators = (\d+)", summary)[1] == "0"


NNAPI_VERSIONS = {"CONV_2D": 5, "DEPTHWISE_CONV_2D": 3, "RESHAPE": 1, "LEAKY_RELU": 1, "MAXIMUM": 3, "MINIMUM": 3}
NNAPI_VERSIONS |= dict.fromkeys(("ADD", "MUL", "MEAN", "LOGISTIC", "CONCATENATION", "MAX_POOL_2D", "PAD"), 2)
NNAPI_VERSIONS |= {"SUB": 3, "TRANSPOSE": 2, "QUANTIZE": 2, "DEQUANTIZE": 2}
"""The highest that the delegate takes. FULLY_CONNECTED is left out, as it could have only one scale."""


def test_nnapi_files_keep_to_its_limits(network, tmp_path):
    path = written(network, tmp_path, accelerator="nnapi", storage="int4")
    for name, version, inputs, output in operators(path):
        assert version <= NNAPI_VERSIONS[name]
        assert all(len(x.shape) <= 4 and TYPE_NAMES[x.type] in ("int8", "int32", "float32") for x in (*inputs, output))
    assert snr_db(edgekit.load(path)(X), network[1]) > 15


@pytest.mark.parametrize(("accelerator", "is_under_one"), [(None, False), ("nnapi", True)])
def test_nnapi_products_have_a_multiplier_under_one(accelerator, is_under_one, tmp_path):
    """Where one operand is large the other is small, so their product would take a very fine scale."""
    x = noise(32, 8)
    exportable = prepare(Lambda(lambda m, x: F.relu(x) * F.relu(0.05 - x)), x, fast=True)
    path = written([exportable], tmp_path, accelerator=accelerator)
    ((first, second), product) = next((xs, y) for name, _, xs, y in operators(path) if name == "MUL")
    assert (first.quantization.scale * second.quantization.scale < product.quantization.scale) == is_under_one


@pytest.mark.parametrize("ports", ["float32", "int8"])
def test_tensorrt_files_are_symmetric_int8_with_plain_constants(network, ports, tmp_path):
    path = written(network, tmp_path, "onnx", accelerator="tensorrt", input=ports, output=ports)
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    constants = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    producers = {node.output[0]: node for node in model.graph.node}
    for node in model.graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = (constants[name] for name in node.input[1:])
            assert zero_point.dtype == np.int8 and not zero_point.any() and zero_point.shape == scale.shape
            assert (scale > 0).all() and (scale.size == 1 or node.input[0] in constants)
        elif node.op_type != "Identity":
            assert all(producers[x].op_type != "QuantizeLinear" for x in node.input if x not in constants)
        if node.op_type in ("Conv", "Gemm"):
            assert constants[producers[node.input[1]].input[0]].dtype == np.int8
            assert constants[node.input[2]].dtype == np.float32
    loaded = edgekit.load(path)
    assert all(port.zero_point == 0 for port in loaded.manifest.inputs + loaded.manifest.outputs)
    assert snr_db(loaded(X), network[1]) > 24


def test_tensorrt_takes_operators_that_onnx_runtime_has_no_integer_kernel_for(tmp_path):
    model, x = Lambda(lambda m, x: torch.maximum(x.tanh(), torch.minimum(x, x * 0.1))), noise(32, 8)
    path = written([prepare(model, x, fast=True)], tmp_path, "onnx", accelerator="tensorrt")
    assert snr_db(edgekit.load(path)(x), predict(model, x)[0]) > 25


def test_a_mean_whose_sum_could_overflow_keeps_8_bits():
    graph, rules = Graph(), FORMATS["tflite"].for_strict("ethos-u")
    for width in (256, 257):
        graph.add("mean", graph.input(f"x{width}", (1, 3, 256, width)), axes=(2, 3))
    assert [rules.has_int16_kernel(graph, node) for node in graph.nodes] == [True, False]


@pytest.mark.parametrize(
    ("accelerator", "module", "fault"),
    [
        ("nnapi", nn.Conv2d(4, 4, 1, groups=2), "a grouped conv"),
        ("nnapi", Lambda(lambda m, x: x @ x), "matmul"),
        ("nnapi", Lambda(lambda m, x: x.reshape(-1, 4, 2, 4, 8).tanh()), "a tensor of 5 axes"),
        ("ethos-u", nn.Conv2d(4, 4, 4, 4, groups=4), "a stride of 4"),
        ("ethos-u", nn.Upsample(scale_factor=3), "a nearest resize from 8×8 to 24×24"),
        ("ethos-u", nn.Upsample(scale_factor=4, mode="bilinear"), "a bilinear resize"),
        ("ethos-u", nn.PixelShuffle(2), "depth_to_space"),
        ("ethos-u", Lambda(lambda m, x: x[:, [3, 0, 0]]), "gather"),
        ("ethos-u", Lambda(lambda m, x: x[:, ::2]), "a slice with a step"),
    ],
)
def test_what_a_target_cannot_run_is_refused_by_name(accelerator, module, fault):
    graph = capture(Lambda(lambda m, x: m.culprit(x), culprit=module), [noise(2, 4, 8, 8)])
    with pytest.raises(InputError, match=f"{accelerator} cannot run .*{fault}.* in `culprit`"):
        check_accelerator(graph, Recipe(accelerator=accelerator))
    check_accelerator(graph, Recipe(accelerator="tflite-micro"))


def test_ports_and_scales_that_a_target_cannot_take_are_refused():
    graph = Graph()
    x = graph.add("convert", graph.input("x", (1, open_size("length", 1, 9, 4))), quantization=QParams.affine(1, 3))
    graph = replace(graph, outputs={"y": graph.add("mul", x, x, quantization=QParams.affine(0.5))})
    for check, recipe, fault in [
        (check_accelerator, Recipe(accelerator="ethos-u"), "`length` is open"),
        (check_accelerator, Recipe(accelerator="tensorrt", input="uint8"), "--input uint8"),
        (check_accelerator_scales, Recipe(accelerator="tensorrt"), "with a zero point"),
        (check_accelerator_scales, Recipe(accelerator="nnapi"), "a finer scale"),
    ]:
        with pytest.raises(InputError, match=fault):
            check(graph, recipe)
