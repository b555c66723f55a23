import copy
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from typer.testing import CliRunner

import edgekit
from edgekit import InputError, models
from edgekit.cli import create_app
from edgekit.data import Preprocessing
from edgekit.models.card import update_card
from edgekit.models.download import WeightsUnavailable


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    found = load_digits()
    x = np.pad((found.images * 15).astype(np.uint8).repeat(3, 1).repeat(3, 2), ((0, 0), (2, 2), (2, 2)))
    path = tmp_path_factory.mktemp("digits") / "digits.npz"
    np.savez(path, x_train=x[:1400], y_train=found.target[:1400], x_test=x[1400:], y_test=found.target[1400:])
    return path


@pytest.fixture(scope="module")
def teacher(digits, tmp_path_factory):
    return edgekit.train("lenet", digits, tmp_path_factory.mktemp("teacher"), val=digits, epochs=3)


def colour_folder(root, per_class, seed):
    random = np.random.default_rng(seed)
    for channel, name in enumerate(["red", "green"]):
        (root / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = random.integers(0, 120, (40, 50, 3), np.uint8)
            pixels[..., channel] += 100
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


def test_training_gives_a_checkpoint_that_is_a_model(teacher):
    source = models.resolve(teacher.checkpoint)
    assert teacher.val_top1 > 85 and teacher.history.best.score == teacher.holdout_top1
    assert not source.random_weights and source.labels == list("0123456789")
    torch.testing.assert_close(source.module.state_dict(), teacher.module.state_dict(), atol=0, rtol=0)
    assert set(os.listdir(teacher.checkpoint.parent)) == {
        "model.safetensors",
        "model.training.html",
        ".written-by-edgekit.json",
    }


def test_the_command_fine_tunes_a_pretrained_model_on_a_folder(tmp_path):
    try:
        models.create("mobilenet_v3_small", pretrained=True)
    except WeightsUnavailable as error:
        pytest.skip(str(error))
    data, val = colour_folder(tmp_path / "data", 20, 0), colour_folder(tmp_path / "val", 10, 1)
    command = f"train mobilenet_v3_small --data {data} --val {val} --size 64 --epochs 4 -o {tmp_path}/out --json"
    result = json.loads(CliRunner().invoke(create_app(), command).stdout)
    source = models.resolve(result["checkpoint"])
    assert result["val_top1"] >= 90
    assert (source.labels, source.preprocessing.size, source.random_weights) == (["green", "red"], (64, 64), False)


@pytest.mark.parametrize(("method", "values"), [("adder", None), ("binary", 2), ("binary-stochastic", None)])
def test_other_methods_learn_and_reload(digits, tmp_path, method, values):
    result = edgekit.train(
        "lenet", digits, tmp_path, val=digits, method=method, epochs=4, batch_size=32, augment="none"
    )
    layer = models.load_checkpoint(tmp_path).conv2.conv
    assert result.val_top1 > 70
    assert isinstance(layer, edgekit.blocks.AdderConv2d) == (method == "adder")
    assert len(layer.weight.unique()) == values if values else len(layer.weight.unique()) > 2


def test_a_users_module_and_generator_are_taken_and_the_module_is_unchanged(tmp_path):
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 5)), torch.randn(90, 2)
    before = copy.deepcopy(module.state_dict())
    batches = ((part, (part[:, 0] > 0).long()) for part in x.split(16))
    result = edgekit.train(module, batches, tmp_path, lr=0.05, estimate="kfold", rounds=3)
    assert len(result.estimate.scores) == 3 and result.estimate.mean > 85
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert models.resolve(module, result.checkpoint).module(x).shape == (90, 2)


def test_val_steers_nothing(digits, teacher, tmp_path):
    blind = edgekit.train("lenet", digits, tmp_path, epochs=3)
    torch.testing.assert_close(blind.module.state_dict(), teacher.module.state_dict(), atol=0, rtol=0)


def test_a_student_learns_without_labels_through_an_assistant_with_hints(digits, teacher, tmp_path):
    np.save(tmp_path / "x.npy", np.load(digits)["x_train"])
    command = (
        f"distill lenet --width 0.5 --teacher {teacher.checkpoint} --teacher {teacher.checkpoint} --assistant lenet "
        f"--hint pool2=conv2 --data {tmp_path}/x.npy --val {digits} --epochs 3 -o {tmp_path}/out"
    )
    result = json.loads(CliRunner().invoke(create_app(), command + " --json").stdout)
    assert result["val_top1"] > 80 and result["parameters"] < teacher.parameters / 3


def test_a_teacher_gets_images_in_its_own_size_channels_and_normalization(digits, teacher, tmp_path):
    student = nn.Sequential(nn.Flatten(), nn.Linear(3 * 14 * 14, 10))
    update_card(student, preprocessing=Preprocessing(size=(14, 14), resize=None, std=(0.05, 0.1, 0.2)))
    result = edgekit.distill(
        student, teacher.module, digits, tmp_path, val=digits, soft_weight=1, lr=2e-3, augment="none"
    )
    assert result.val_top1 > 75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "ternary"}, "unknown method"),
        ({"augment": "blur"}, "augment"),
        ({"epochs": -1}, "epochs"),
        ({"holdout": 1}, "holdout"),
        ({"size": 12}, "fails on samples of shape"),
        ({"data": np.zeros((9, 28, 28), np.uint8)}, "no labels"),
        ({"val": np.zeros((9, 28, 28), np.uint8)}, "no labels"),
        ({"model": nn.Linear(1, 1), "width": 2}, "zoo names only"),
        ({"out": Path(__file__) / "out"}, "cannot write"),
        ({"teacher": "lenet"}, "untrained"),
    ],
)
def test_bad_input_is_named(digits, tmp_path, options, message):
    job = edgekit.distill if "teacher" in options else edgekit.train
    with pytest.raises(InputError, match=message):
        job(**{"model": "lenet", "data": digits, "out": tmp_path} | options)


def test_two_processes_train_the_model_that_one_does(digits, tmp_path):
    # Without batch norm or augmentation, two halves of each batch give the whole batch's gradient.
    (tmp_path / "net.py").write_text(
        "from torch import nn\nmake = lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10))"
    )
    options = {"steps": 30, "lr": 0.05, "optimizer": "sgd", "augment": "none"}
    one = edgekit.train(f"{tmp_path}/net.py:make", digits, tmp_path / "one", **options)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2"
    launch += f" --main_process_ip 127.0.0.1 --main_process_port {port}"
    job = f"-m edgekit train net.py:make --data {digits} -o two --json"
    command = [sys.executable, *launch.split(), *job.split(), *(f"--{k}={v}" for k, v in options.items())]
    loopback = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | loopback, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    history = json.loads(done.stdout)["history"]
    assert history["records"][-1]["loss"] != one.history.records[-1].loss  # the first process saw only its half
    torch.testing.assert_close(models.load_checkpoint(tmp_path / "two").state_dict(), one.module.state_dict())
