"""The other tests here build their files by hand. These check that the exporters and the runtimes agree."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import edgekit
from edgekit.runtimes.targets import open_target
from support.tiny_files import images


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    layers = OrderedDict(stem=nn.Conv2d(3, 16, 3, padding=1), act=nn.ReLU(), head=nn.Conv2d(16, 8, 1))
    folder = tmp_path_factory.mktemp("exported")
    edgekit.export(nn.Sequential(layers).eval(), images(32), folder, "onnx,tflite,native", strict=True)
    return folder


def test_layers_carry_the_users_module_names(exported):
    paths = [exported / name for name in ("model.onnx", "model.tflite", "model.so")]
    for file in edgekit.profile(paths, per_layer=True, seconds=0.01, scaling=False).files:
        modules = {layer.module for layer in file.profile.layers}
        assert modules & {"stem", "head"} and modules <= {"stem", "act", "head", "(model)"}, file.name
        assert file.profile.slow_operators == []


@pytest.mark.parametrize("threads", [1, 2])
def test_the_static_runner_and_the_library_agree(adb, exported, threads):
    x, path = images(3, seed=1), exported / "model.so"
    with open_target("adb://") as target, target.open(path, threads) as run:
        np.testing.assert_array_equal(run(x), edgekit.load(path)(x))
        np.testing.assert_array_equal(run(x), edgekit.load(path, threads)(x))
