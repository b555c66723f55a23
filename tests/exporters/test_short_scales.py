"""Beside few-bit weights, an ONNX file holds scales and biases as float16."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import edgekit
from edgekit.graph.packing import rounded_to_float16
from edgekit.quantize import Executor
from edgekit.runtimes.harness.onnx_engine import OnnxEngine
from support.graphs import noise, prepare, snr_db

CHANNELS = 256


@pytest.mark.parametrize("magnitude", [1e-20, 1e-3, 1, 2**23, 1e20])
def test_rounding_keeps_11_bits_and_is_stable(magnitude):
    values = np.float32(magnitude) * noise(1000)
    rounded = rounded_to_float16(values)
    np.testing.assert_allclose(rounded, values, rtol=2**-11)
    np.testing.assert_array_equal(rounded_to_float16(rounded), rounded)


def test_short_scales_and_biases_keep_the_outputs_and_the_integer_kernels(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(32, CHANNELS, 1), nn.ReLU()), noise(16, 32, 3, 3)
    build = prepare(model, x, storage="int4", strict=True, fast=True)
    path = build.file("onnx", tmp_path).path
    by_channel = [each.data_type for each in onnx.load(path).graph.initializer if list(each.dims) == [CHANNELS]]
    assert by_channel == [onnx.TensorProto.FLOAT16] * 2
    optimized = onnx.load_from_string(OnnxEngine(str(path), 1, {}).optimized_graph()["graph"])
    assert "QLinearConv" in {node.op_type for node in optimized.graph.node}
    quantizer = build.quantizer("onnx")
    (unshortened,) = Executor(quantizer.simulate(quantizer.first_plan())).predict([x])
    assert snr_db(edgekit.load(path)(x), unshortened) > 45
