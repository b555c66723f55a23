import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import edgekit
from edgekit import InputError
from edgekit.blocks import ConvNorm
from edgekit.compress import prune_weights, share_weights
from edgekit.data import open_data
from edgekit.exporters.onnx import weights as onnx_weights
from edgekit.exporters.onnx.builder import OnnxBuilder
from edgekit.graph import Tensor
from edgekit.models import settle
from edgekit.quantize import calibrate_graph, check_storage, storage_notes
from edgekit.quantize.weights import codebooks
from edgekit.quantize.weights.int8_rounding import RowLimits
from edgekit.quantize.weights.storage import quantize_rows
from edgekit.recipe import FASTEST
from support.graphs import STOCK_FORMATS, Lambda, noise, predict, prepare, snr_db

X = noise(16, 256, 3, 3)
WEIGHTS = 256 * 256


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def layer(kind=nn.Conv2d, *sizes):
    made = kind(*(sizes or (256, 256, 1)))
    nn.init.normal_(made.weight, std=0.05)
    return made


def written(build, folder, format, storage=None):
    folder = folder / str(storage)
    folder.mkdir(exist_ok=True)
    build.recipe = build.recipe.with_options(storage=storage)
    path = build.file(format, folder).path
    build.recipe = build.recipe.model_copy(update={"storage": None})
    return path


def encoded_and_dense(module, x, folder, format, **recipe):
    """Both files, once it is known that their outputs are the same."""
    build = prepare(module, x, **recipe)
    encoded, dense = written(build, folder, format), written(build, folder, format, "dense")
    np.testing.assert_array_equal(edgekit.load(encoded)(x), edgekit.load(dense)(x))
    return encoded, dense


def bits_per_weight(encoded, dense, weights=WEIGHTS, dense_bits=8):
    return dense_bits - 8 * (dense.stat().st_size - encoded.stat().st_size) / weights


@pytest.mark.parametrize(
    ("sparsity", "pattern", "most_bits"),
    [
        (0, "unstructured", {"onnx": 8, "tflite": 8}),
        (0.5, "unstructured", {"onnx": 5.4, "tflite": 8}),
        (0.75, "unstructured", {"onnx": 3.4, "tflite": 4.2}),
        (0.9, "unstructured", {"onnx": 2.1, "tflite": 1.8}),
        (0.75, "1x4", {"onnx": 2.7, "tflite": 2.7}),
    ],
)
def test_each_tensor_gets_its_smallest_encoding(tmp_path, sparsity, pattern, most_bits):
    module = prune_weights(layer(), sparsity, pattern=pattern).module
    for format in STOCK_FORMATS:
        assert bits_per_weight(*encoded_and_dense(module, X, tmp_path, format)) <= most_bits[format]


@pytest.mark.parametrize(("format", "most_bits"), [("onnx", 3), ("tflite", 6)])
def test_a_large_tensor_at_80_percent_zeros(tmp_path, format, most_bits):
    module = prune_weights(layer(nn.Conv2d, 512, 512, 1), 0.8).module
    assert bits_per_weight(*encoded_and_dense(module, noise(8, 512, 2, 2), tmp_path, format), 512**2) <= most_bits


def mixed(pattern="unstructured"):
    """A 3×3 conv, a conv with few outputs, a hidden linear layer and a classifier, all sparse."""
    convs = [layer(nn.Conv2d, 32, 320, 3), nn.ReLU(), layer(nn.Conv2d, 320, 96, 1), nn.AdaptiveAvgPool2d(1)]
    linears = [nn.Flatten(), layer(nn.Linear, 96, 300), nn.ReLU(), layer(nn.Linear, 300, 101)]
    return prune_weights(nn.Sequential(*convs, *linears), 0.9, pattern=pattern).module, noise(16, 32, 5, 5)


@pytest.mark.parametrize("precision", ["int8", "float32"])
@pytest.mark.parametrize("pattern", ["unstructured", "1x4"])
def test_every_kind_of_layer_is_stored_sparsely(tmp_path, precision, pattern):
    body, x = mixed(pattern)
    # Not `strict`, whose TFLite files are dense. The sum keeps the last layer's result in integers too.
    module, all_int8 = Lambda(lambda m, x: (y := m.body(x)) + y, body=body), [{"pattern": "*", "precision": "int8"}]
    for format in STOCK_FORMATS:
        encoded, dense = encoded_and_dense(module, x, tmp_path, format, precision=precision, layers=all_int8)
        assert encoded.stat().st_size < 0.42 * dense.stat().st_size
        assert snr_db(edgekit.load(encoded)(x), predict(module, x)[0]) > 25
        layers = edgekit.inspect(encoded).layers
        assert [each.encoding for each in layers] == [f"sparse {precision}"] * 4
        assert [each.sparsity for each in layers] == pytest.approx([0.9] * 4, abs=0.002)
        assert 0.5 < sum(each.size_bytes for each in layers) / encoded.stat().st_size < 1


def test_a_sparse_classifier_with_float_scores_is_small_in_tflite(tmp_path):
    module, x = mixed()
    path = written(prepare(module, x), tmp_path, "tflite")
    assert edgekit.inspect(path).layers[-1].encoding == "sparse int8"
    assert snr_db(edgekit.load(path)(x), predict(module, x)[0]) > 25


IN_A_CHILD = """
import json, sys
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

answers = []
for resolver in (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
    for path in sys.argv[1:]:
        runtime = Interpreter(path, experimental_op_resolver_type=resolver)
        runtime.allocate_tensors()
        (source,), (result,) = runtime.get_input_details(), runtime.get_output_details()
        runtime.set_tensor(source["index"], np.random.default_rng(0).standard_normal(source["shape"], np.float32))
        runtime.invoke()
        runtime.get_tensor_details()
        answers.append(runtime.get_tensor(result["index"]).tolist())
print(json.dumps(answers))
"""


def test_sparse_int8_keeps_its_fast_kernels(tmp_path):
    from edgekit.runtimes.harness.tflite_engine import TFLiteEngine

    module, x = mixed()
    files = encoded_and_dense(module, x, tmp_path, "tflite", strict=True)
    answers = json.loads(subprocess.check_output([sys.executable, "-c", IN_A_CHILD, *files]))
    assert (answers[0], answers[2]) == (answers[1], answers[3])
    assert TFLiteEngine(str(files[0]), 1, {}).slow_operators() == []


@pytest.mark.parametrize("storage", [None, "codebook-3", "pq"])
def test_onnx_runtime_folds_the_decoding_away(tmp_path, storage):
    from edgekit.runtimes.harness.onnx_engine import OnnxEngine

    module, x = mixed("1x4")
    path = written(prepare(module, x), tmp_path, "onnx", storage)
    onnx.checker.check_model(path, full_check=True)
    assert "Gather" in {node.op_type for node in onnx.load(path).graph.node}
    operators = {
        node.op_type
        for node in onnx.load_from_string(OnnxEngine(str(path), 1, {}).optimized_graph()["graph"]).graph.node
    }
    assert "QLinearConv" in operators
    assert not operators & {"Gather", "CumSum", "Conv", "Gemm", "FusedConv"}


@pytest.mark.parametrize("storage", [None, "dense", "int4"])
def test_a_strict_pruned_model_suits_a_microcontroller(storage, tmp_path):
    micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    module, x = mixed()
    path = written(prepare(module, x, strict=True), tmp_path, "tflite", storage)
    runtime = micro.Interpreter.from_file(str(path), arena_size=2**20)
    runtime.set_input(x[:1].transpose(0, 2, 3, 1), 0)
    runtime.invoke()
    assert snr_db(runtime.get_output(0), predict(module, x[:1])[0]) > 25


@pytest.mark.parametrize("precision", ["int8", "float32"])
@pytest.mark.parametrize(
    ("storage", "bits", "least_db"),
    [("int4", 4, 18), ("codebook-5", 5, 24), ("codebook-4", 4, 19), ("gmm-3", 3, 12), ("pq", 2, 8.5), ("binary", 1, 4)],
)
def test_low_bit_weights_cost_their_bits_and_keep_the_signal_that_theory_allows(
    tmp_path, precision, storage, bits, least_db
):
    module = layer()
    build = prepare(module, noise(256, 256, 3, 3, seed=1), precision=precision)
    small, full = (written(build, tmp_path, "onnx", each) for each in (storage, "int8"))
    short_scales_and_biases = 32 / 256 if precision == "int8" else 0  # the bits a weight that float16 saves
    assert bits <= bits_per_weight(small, full) + short_scales_and_biases < bits + 0.45
    assert snr_db(edgekit.load(small)(X), predict(module, X)[0]) > least_db
    assert snr_db(edgekit.load(written(build, tmp_path, "tflite", storage))(X), predict(module, X)[0]) > least_db
    assert edgekit.inspect(small).layers[0].encoding == "codebook int8"
    recipe, plan = build.recipe.with_options(storage=storage), FASTEST if precision == "int8" else None
    is_packed = precision == "int8" and storage in ("int4", "binary")
    expected = f"the tflite file keeps 8 bits for 100% of its weights, as it cannot store them as {storage}"
    assert storage_notes(build.graph, "tflite", recipe, plan) == ([] if is_packed else [expected])
    assert not storage_notes(build.graph, "onnx", recipe, plan)


@pytest.mark.parametrize("format", STOCK_FORMATS)
@pytest.mark.parametrize(("storage", "ratio", "least_db"), [("float16", 0.52, 65), ("int8", 0.29, 40)])
def test_weight_only_storage(tmp_path, format, storage, ratio, least_db):
    module = layer()
    path = written(prepare(module, X, precision="float32"), tmp_path, format, storage)
    assert path.stat().st_size < ratio * 4 * WEIGHTS
    assert snr_db(edgekit.load(path)(X), predict(module, X)[0]) > least_db


def test_mixed_bits_go_where_they_matter(tmp_path):
    module = Lambda(lambda m, x: m.loud(x) + m.quiet(x) / 4, loud=layer(), quiet=layer())
    build = prepare(module, noise(64, 256, 3, 3, seed=1), precision="float32")
    build.calibration = calibrate_graph(build.graph, open_data(noise(64, 256, 3, 3, seed=1)))
    mixed, even = (written(build, tmp_path, "onnx", storage) for storage in ("mixed-4", "codebook-4"))
    assert [round(8 * each.size_bytes / each.weights) for each in edgekit.inspect(mixed).layers] == [5, 3]
    assert mixed.stat().st_size < even.stat().st_size + 6000  # odd widths need three more byte tables
    with_mixed, with_even = (snr_db(edgekit.load(path)(X), predict(module, X)[0]) for path in (mixed, even))
    assert with_mixed > with_even + 2


def test_binary_weights_are_stored_exactly(tmp_path):
    module = layer()
    module.weight.data = module.weight.data.sign() * torch.rand(256, 1, 1, 1)
    path = written(prepare(module, X, precision="float32"), tmp_path, "onnx", "binary")
    assert snr_db(edgekit.load(path)(X), predict(module, X)[0]) > 100


@pytest.mark.parametrize("storage", ["int4", "codebook-2", "gmm-2", "pq", "binary"])
def test_zeros_and_dead_rows_stay_zero(storage):
    weights = noise(2, 96, 64) * (noise(2, 96, 64, seed=1) > 0.5)
    weights[0, 3] = 0
    quantized, scale = quantize_rows(weights, None, storage, RowLimits(qmax=64, min_scale=np.float32([1e-9])))
    assert not quantized[weights == 0].any()
    assert np.abs(quantized).max() <= 64
    assert scale.min() > 0


@pytest.mark.parametrize("fit", [codebooks.k_means, codebooks.gaussian_mixture])
def test_codebooks_find_clusters(fit):
    centres = np.array([-3, -1, 0.5, 4])
    values = np.repeat(centres, [100, 400, 300, 200]) + 0.1 * noise(1000)
    np.testing.assert_allclose(fit(*codebooks.histogram(values, np.ones(1000)), 4), centres, atol=0.03)


@pytest.mark.parametrize("levels", [2, 5, 16, 23, 60, 200])
@pytest.mark.parametrize("density", [1, 0.3, 0.01, 0])
def test_onnx_decodes_exactly_what_was_encoded(levels, density):
    from onnx.reference import ReferenceEvaluator

    random = np.random.default_rng(levels)
    values = random.choice(noise(levels), (101, 33, 3, 3)) * (random.random((101, 33, 3, 3)) < density)
    builder = OnnxBuilder([])
    name = onnx_weights.float_weight(builder, Tensor("w", values.shape, data=values))
    graph = onnx.helper.make_graph(builder.nodes, "g", [], [onnx.ValueInfoProto(name=name)], builder.initializers)
    np.testing.assert_array_equal(ReferenceEvaluator(graph, opsets={"": 13}).run(None, {})[0], values)
    assert graph.ByteSize() < 0.3 * values.nbytes


@pytest.mark.parametrize("precision", ["int8", "float32"])
@pytest.mark.parametrize("format", STOCK_FORMATS)
def test_shared_weights_are_stored_once(tmp_path, format, precision):
    model = nn.Sequential(*(ConvNorm(256, 256, act=nn.ReLU) for _ in range(3)))
    shared = settle(share_weights(model, "*").module, [X])
    path = written(prepare(shared, X, precision=precision), tmp_path, format)
    assert [each.size_bytes > 0 for each in edgekit.inspect(path).layers if each.weights == WEIGHTS] == [1, 0, 0]
    assert path.stat().st_size < 1.8 * WEIGHTS * (1 if precision == "int8" else 4)
    assert snr_db(edgekit.load(path)(X), predict(shared, X)[0]) > 20


@pytest.mark.parametrize(("storage", "precision"), [("codebook-16", "int8"), ("int1", "int8"), ("float16", "int8")])
def test_impossible_storage_is_refused(storage, precision):
    with pytest.raises(InputError, match="float16"):
        check_storage(storage, precision)
