import numpy as np
import pytest
import torch

import edgekit
from edgekit import models
from edgekit.models.card import apply_edit
from edgekit.models.edits import AdderLayers
from edgekit.training import binary_connect, to_adder


def binarize(model):
    with binary_connect(model):
        pass


@pytest.mark.parametrize(
    ("name", "width", "convert"),
    [
        ("sandglass_tiny", 0.5, None),
        ("ghost_tiny", 0.5, None),
        ("generator", 0.05, None),
        ("lenet", 1, binarize),
        ("lenet", 1, lambda model: to_adder(model, keep_ends=False)),
        (
            "resnet20",
            0.25,
            lambda model: apply_edit(model, AdderLayers(layers=["blocks.3.first.conv", "blocks.3.shortcut.conv"])),
        ),
    ],
    ids=["sandglass", "ghost", "generator", "binary", "adder-lenet", "strided-adder"],
)
def test_checkpoints_export_to_both_formats_and_match(tmp_path, name, width, convert):
    torch.manual_seed(0)
    model = models.create(name, width=width)
    if convert:
        convert(model)
    x = torch.randn(8, *models.resolve(model).preprocessing.shape)
    checkpoint = models.save_checkpoint(models.settle(model, [x]), tmp_path)
    assert edgekit.export(checkpoint, x, tmp_path, precision="float32").ok
    wanted = model(x[:3]).detach().numpy()
    for file in ("model.onnx", "model.tflite"):
        found = edgekit.load(tmp_path / file)(x[:3].numpy())
        assert np.linalg.norm(found - wanted) < 1e-3 * np.linalg.norm(wanted)
