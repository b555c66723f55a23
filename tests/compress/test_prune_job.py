import copy
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from sklearn.datasets import load_digits
from torch import nn
from typer.testing import CliRunner

import edgekit
from edgekit.cli import create_app
from edgekit.models import resolve

FACTORY = """
from torch import nn

def build():
    return nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The digits, and a checkpoint trained on them."""
    folder = tmp_path_factory.mktemp("digits")
    x, y = load_digits(return_X_y=True)
    np.savez(folder / "digits.npz", x_train=x[:1400] / 16, y_train=y[:1400], x_test=x[1400:] / 16, y_test=y[1400:])
    (folder / "net.py").write_text(FACTORY)
    edgekit.train(f"{folder}/net.py:build", folder / "digits.npz", folder / "dense", lr=0.01, augment="none")
    return folder


def command(folder, options):
    arguments = f"prune {folder}/dense -o {folder}/out " + options.replace("DATA", f"{folder}/digits.npz")
    return CliRunner().invoke(create_app(), arguments.split())


def test_gradual_pruning_reaches_a_sparsity_that_one_shot_cannot(folder):
    one_shot = command(folder, "--sparsity 0.95 --data DATA")
    assert one_shot.exit_code == 1
    assert "FAILED" in one_shot.output
    gradual = command(folder, "--sparsity 0.95 --data DATA --val DATA --epochs 30 --lr 0.02 --augment none --json")
    assert gradual.exit_code == 0
    assert json.loads(gradual.stdout)["accuracy"]["samples"] == 397
    for layer in resolve(folder / "out").module[::2]:
        assert float((layer.weight == 0).float().mean()) == pytest.approx(0.95, abs=1e-3)


def test_the_methods_compose_and_reload(folder):
    options = {"channels": 0.25, "rank": 16, "share": ["2,4"], "pattern": "2:4", "exclude": ["6"], "augment": "none"}
    result = edgekit.prune(folder / "dense", folder / "all", data=folder / "digits.npz", epochs=15, lr=0.01, **options)
    assert [step.method for step in result.steps] == ["channels", "factors", "sharing", "weights"]
    assert result.accuracy.top1 > 85
    reloaded = resolve(result.checkpoint).module
    assert reloaded[2][0].weight is reloaded[4][0].weight
    assert reloaded[2][0].weight.shape == (16, 48)
    assert (reloaded[2][0].weight.reshape(-1, 4) != 0).sum(1).max() == 2
    torch.testing.assert_close(reloaded.state_dict(), result.module.state_dict())


def test_d2_zeros_survive_training_reloading_and_quantization(folder):
    data = folder / "digits.npz"
    pruned = edgekit.prune(folder / "dense", folder / "sparse", sparsity=0.75)
    edgekit.train(pruned.checkpoint, data, folder / "tuned", optimizer="sgd", lr=0.05, epochs=2, augment="none")
    options = "--method qat --steps 20 --lr 0.3 --augment none --to onnx"
    arguments = ["train", folder / "tuned", "--data", data, "-o", folder / "files", *options.split()]
    subprocess.run([sys.executable, "-m", "edgekit", *arguments], check=True, capture_output=True)
    model = onnx.load(folder / "files" / "model.onnx")
    model.opset_import[0].version = 19  # the evaluator has no older DequantizeLinear
    names = [node.input[1] for node in model.graph.node if node.op_type in ("Conv", "Gemm")]
    weights = ReferenceEvaluator(model).run(names, {model.graph.input[0].name: np.zeros((1, 64), np.float32)})
    for stored, layer in zip(weights, pruned.module[::2], strict=True):
        zeros = (layer.weight == 0).numpy()
        assert not stored.reshape(zeros.shape)[zeros].any()
        assert np.mean(stored == 0) < 0.76


def test_a_model_that_is_no_classifier_is_tuned_towards_its_original(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(4, 32, 3), nn.ReLU(), nn.Conv1d(32, 4, 3)).train()
    before, x = copy.deepcopy(model.state_dict()), torch.randn(200, 4, 16)
    blind, tuned = (
        edgekit.prune(model, tmp_path, val=x[150:], sparsity=0.7, **options).accuracy.outputs[0].snr_db
        for options in ({}, {"data": x[:150], "steps": 100, "lr": 0.01, "augment": "none"})
    )
    assert tuned > blind + 2
    assert model.training
    torch.testing.assert_close(model.state_dict(), before)


def test_random_weights_are_still_known_as_such(tmp_path):
    edgekit.prune("lenet", tmp_path, sparsity=0.5)
    assert resolve(tmp_path).random_weights


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "say what to remove"),
        ("--heads 0.5", "need --data"),
        ("--heads 0.5 --data DATA", "no heads"),
        ("--channels 0.5", "input of"),
        ("--channels 0.5 --input-shape 63", "(1, 63)"),
        ("--channels 0.5 --macs 0.5 --data DATA", "not both"),
        ("--sparsity 0.5 --max-drop 1", "--max-drop needs"),
    ],
)
def test_bad_input(folder, options, message):
    result = command(folder, options)
    assert result.exit_code == 2
    assert message in result.output
