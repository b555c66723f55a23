"""Huffman codes in ONNX files, and the bit allocation that uses them."""

from dataclasses import replace
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from scipy.stats import entropy
from torch import nn

import edgekit
from edgekit.data import open_data
from edgekit.exporters import encodings
from edgekit.exporters.onnx import weights as onnx_weights
from edgekit.exporters.onnx.builder import OnnxBuilder
from edgekit.graph import QParams, Tensor
from edgekit.quantize import calibrate_graph
from edgekit.quantize.formats import FORMATS
from edgekit.quantize.weights import bit_allocation
from edgekit.quantize.weights.int8_rounding import MIN_WEIGHT_SCALE, RowLimits
from edgekit.quantize.weights.sensitivity import weight_errors
from edgekit.quantize.weights.storage import low_bit_storages, quantize_rows
from edgekit.runtimes.harness.onnx_engine import OnnxEngine
from support.graphs import Lambda, noise, predict, prepare, snr_db

LIMITS = RowLimits(64, MIN_WEIGHT_SCALE)


def bell(seed, deviation, count):
    return np.rint(deviation * np.random.default_rng(seed).standard_t(8, count)).clip(-31, 31).astype(np.int8)


@pytest.mark.parametrize("seed", range(12))
def test_onnx_runtime_decodes_exactly_what_was_encoded(seed, monkeypatch):
    monkeypatch.setattr(encodings, "_MAX_HUFFMAN_SHARE", 2)  # also where it would not pay
    random = np.random.default_rng(seed)
    values = bell(seed, random.uniform(0.6, 6), random.integers(100_000, 150_000)).astype(np.float32)
    values *= random.random(len(values)) < random.choice([1, 1, 0.3])
    builder = OnnxBuilder([])
    name = onnx_weights.float_weight(builder, Tensor("w", values.shape, data=values))
    output = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
    graph = onnx.helper.make_graph(builder.nodes, "g", [], [output], builder.initializers)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 13)], ir_version=7)
    np.testing.assert_array_equal(onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})[0], values)
    assert "Compress" in {node.op_type for node in builder.nodes}


@pytest.mark.parametrize("deviation", [0.9, 1.3, 1.9, 2.6, 3.7, 5])
def test_the_code_is_near_the_entropy_and_as_long_as_predicted(deviation):
    values = bell(0, deviation, 500_000)
    counts = np.bincount(values + 31)
    builder = OnnxBuilder([])
    onnx_weights.integer_weight(builder, Tensor("w", values.shape, data=values, quantization=QParams.symmetric(1, 64)))
    size_bytes = onnx.helper.make_graph(builder.nodes, "g", [], [], builder.initializers).ByteSize()
    predicted_bytes, lengths = encodings.index_bytes(counts[counts > 0])
    assert size_bytes == pytest.approx(predicted_bytes, rel=0.02)
    assert 0 < np.average(lengths, weights=counts[counts > 0]) - entropy(counts, base=2) < 0.15


def test_ordinary_int8_weights_stay_plain():
    values = np.rint(9 * np.random.default_rng(0).standard_t(4, 200_000)).clip(-64, 64).astype(np.int8)
    assert isinstance(encodings.smallest_encoding(values), encodings.PlainValues)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_a_rate_is_kept_and_has_less_error_than_a_codebook_of_as_many_bits(bits):
    weights = np.random.default_rng(bits).standard_t(8, (1, 512, 512)).astype(np.float32)
    errors = {}
    for storage in (f"codebook-{bits}", f"entropy-{bits}"):
        levels, scale = quantize_rows(weights, None, storage, LIMITS)
        errors[storage] = np.square(levels * scale[..., None] - weights).mean()
    assert bits - 0.05 < 8 * encodings.smallest_encoding(levels.astype(np.int8).ravel()).size_bytes / weights.size
    assert 8 * encodings.smallest_encoding(levels.astype(np.int8).ravel()).size_bytes / weights.size < bits + 0.01
    assert errors[f"entropy-{bits}"] < 0.9 * errors[f"codebook-{bits}"]


@pytest.mark.parametrize("seed", range(20))
def test_the_allocation_is_the_best_that_fits(seed):
    random = np.random.default_rng(seed)
    counts = random.integers(1, 1000, 5).tolist()
    options = [
        [bit_allocation._Option("", bits, error * 4.0**-bits) for bits in random.choice(8, 3, replace=False) + 1]
        for error in random.lognormal(0, 2, 5)
    ]

    def size(chosen):
        return np.dot([option.bits for option in chosen], counts)

    def error(chosen):
        return sum(option.error for option in chosen)

    budget = random.uniform(0.9 * min(map(size, product(*options))), max(map(size, product(*options))))
    fitting = [each for each in product(*options) if size(each) <= budget] or [min(product(*options), key=size)]
    assert error(bit_allocation._least_error(options, counts, budget)) == pytest.approx(min(map(error, fitting)))


@pytest.fixture(scope="module")
def branches():
    """Two large layers, of which one matters sixteen times as much, and a small 3×3 conv."""
    torch.manual_seed(0)
    layers = {name: nn.Conv2d(384, 384, 1) for name in ("loud", "quiet")} | {"wide": nn.Conv2d(384, 8, 3, padding=1)}
    for layer in layers.values():
        nn.init.kaiming_normal_(layer.weight)
    module = Lambda(lambda m, x: torch.cat([m.loud(x) + m.quiet(x) / 4, m.wide(x)], 1), **layers)
    build = prepare(module, noise(64, 384, 3, 3, seed=1))
    build.calibration = calibrate_graph(build.graph, *(open_data(noise(64, 384, 3, 3, seed=seed)) for seed in (1, 2)))
    return module, build


def test_the_measured_errors_follow_what_each_layer_adds(branches):
    _, build = branches
    errors = weight_errors(build.graph, build.statistics, build.graph.layers())
    assert errors["loud#conv"] / errors["quiet#conv"] == pytest.approx(16, rel=0.25)


def test_the_report_charges_a_layer_for_its_few_bits(branches):
    _, build = branches

    def errors(storage):
        quantizer = replace(build, recipe=build.recipe.with_options(storage=storage)).quantizer("onnx")
        return {layer.module: layer.error for layer in quantizer.layer_errors(quantizer.first_plan())}

    assert errors("int3")["loud"] > 3 * errors("int4")["loud"] > 15 * errors("int8")["loud"]


def test_each_format_gets_only_what_it_stores(branches):
    _, build = branches

    def storages(format, storage):
        return low_bit_storages(build.graph, build.statistics, FORMATS[format], storage, float32=())

    assert storages("tflite", "mixed-6.1") == {"quiet#conv": "int4"}
    assert storages("tflite", "mixed-1") == storages("tflite", "int4") == {"loud#conv": "int4", "quiet#conv": "int4"}
    assert storages("tflite", "codebook-4") == storages("native", "pq") == {}
    native = storages("native", "mixed-4.1")
    assert (native["loud#conv"], native["quiet#conv"]) == ("codebook-5", "codebook-3")


def test_a_mixed_file_has_its_size_is_decoded_once_and_opens_as_a_model(branches, tmp_path):
    module, build = branches
    x = noise(8, 384, 3, 3)
    build.recipe = build.recipe.with_options(storage="mixed-3.4", learning_time=0)
    path = build.file("onnx", tmp_path).path
    layers = edgekit.inspect(path).layers
    assert "huffman int8" in {layer.encoding for layer in layers}
    assert 3.2 < 8 * sum(layer.size_bytes for layer in layers) / sum(layer.weights for layer in layers) <= 3.45
    assert snr_db(edgekit.load(path)(x), predict(module, x)[0]) > 18
    folded = onnx.load_from_string(OnnxEngine(str(path), 1, {}).optimized_graph()["graph"])
    assert not {node.op_type for node in folded.graph.node} & {"Compress", "Gather", "CumSum", "Conv"}
    edgekit.export(path, x, tmp_path / "again", "onnx")
    np.testing.assert_allclose(edgekit.load(tmp_path / "again" / "model.onnx")(x), edgekit.load(path)(x), atol=0.05)
