"""Dynamic quantization, embedding tables, and the masks that a transformer's layers share."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import edgekit
from edgekit.capture import capture
from edgekit.exporters.stored_weights import stored_weights
from edgekit.quantize import Executor
from edgekit.quantize.formats import FORMATS
from edgekit.quantize.weights.dynamic import quantize_dynamically
from support.graphs import Lambda, noise, predict, snr_db


@pytest.mark.parametrize("format", ["onnx", "tflite", "native"])
def test_outlying_channels_are_moved_into_the_weights(format, tmp_path):
    torch.manual_seed(0)
    model, loudness = nn.Linear(128, 128), np.where(np.arange(128) < 2, 100, 1).astype(np.float32)
    model.weight.data /= torch.tensor(loudness)
    calib, x = noise(60, 8, 128) * loudness, noise(4, 8, 128, seed=9) * loudness

    def snr(samples, folder):
        report = edgekit.export(model, samples, folder, format, input_shape="8x128", storage="int8", fast=True)
        return snr_db(edgekit.load(folder / report.files[0].name)(x), predict(model, x)[0])

    assert snr(calib, tmp_path / "smoothed") > 30 > 20 > snr(None, tmp_path / "plain")


@pytest.mark.parametrize(("tokens", "head"), [(20, "dynamic_linear"), (2, "linear")])
def test_a_head_is_dynamic_where_nearly_all_the_work_is_on_tokens(tokens, head):
    model = Lambda(lambda m, x: m.head(m.mix(x).tanh()[:, 0]), mix=nn.Linear(128, 128), head=nn.Linear(128, 128))
    graph = quantize_dynamically(capture(model, [noise(2, tokens, 128)]), None, FORMATS["onnx"], ())
    assert [layer.op for layer in graph.layers()] == ["dynamic_linear", head]


@pytest.mark.parametrize(("storage", "encoding", "least_snr"), [(None, "int8", 38), ("int4", "int4", 18)])
def test_a_large_table_has_the_bits_of_the_storage(storage, encoding, least_snr, tmp_path):
    torch.manual_seed(0)
    model, ids = nn.Embedding(4096, 64), np.random.default_rng(0).integers(4096, size=(40, 6))
    report = edgekit.export(model, ids, tmp_path, "onnx,tflite,native", storage=storage, fast=True)
    assert [weight.encoding for weight in stored_weights(tmp_path / "model.onnx", "onnx")] == [encoding]
    table_bytes = model.weight.numel() * int(encoding[-1]) / 8
    for file in report.files:
        assert table_bytes < file.size_bytes < table_bytes + 50_000
        assert snr_db(edgekit.load(tmp_path / file.name)(ids), predict(model, ids)[0]) > least_snr


class MaskedLayers(nn.Module):
    def forward(self, x, mask):
        visible = mask[:, None] > 0
        for _ in range(3):
            x = F.scaled_dot_product_attention(x, x, x, visible)
        return x


def test_layers_share_one_computed_mask():
    model, inputs = MaskedLayers(), [noise(2, 5, 8), noise(2, 5, seed=1)]
    graph = capture(model, inputs)
    assert [node.op for node in graph.nodes].count("amax") == 1
    np.testing.assert_allclose(Executor(graph).predict(inputs)[0], model(*map(torch.tensor, inputs)), atol=1e-5)


def test_the_report_names_the_dynamic_layers(tmp_path):
    model = Lambda(lambda m, x: m.norm(m.mix(x)), mix=nn.Linear(128, 128), norm=nn.LayerNorm(128))
    (file,) = edgekit.export(model, noise(30, 8, 128), tmp_path, "onnx", fast=True).files
    assert {layer.module: layer.precision for layer in file.layers} == {"mix": "dynamic", "norm": "float32"}
