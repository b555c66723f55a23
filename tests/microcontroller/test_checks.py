"""An export's checks in TFLite Micro and Vela, and its budget for RAM."""

import ctypes
import io
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from rich.console import Console
from torch import nn

import edgekit
from edgekit.data import open_data
from edgekit.pipeline.files import describe_file
from edgekit.pipeline.microcontroller import check_for_microcontroller
from edgekit.recipe import Override, Recipe
from edgekit.report.terminal import render
from edgekit.runtimes import micro, vela
from edgekit.runtimes.arena import arena_bytes
from edgekit.runtimes.load import read_manifest
from edgekit.runtimes.targets import open_target
from support.graphs import Lambda, noise, prepare

runtime = pytest.importorskip("tflite_micro").runtime

X = noise(40, 3, 16, 16)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Hardswish(), nn.Conv2d(8, 4, 3)).eval()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    return edgekit.export(network(), X, folder, accelerator="ethos-u", output="int8", fast=True), folder


@pytest.fixture(scope="module")
def device():
    with open_target() as target:
        yield target


@pytest.fixture
def without_vela(monkeypatch):
    monkeypatch.setattr(vela, "vela_version", lambda: None)


def check(path, device, **recipe):
    file = describe_file(path.name, path, read_manifest(path))
    return check_for_microcontroller(file, path, Recipe(**recipe), open_data(X), device)


def test_an_accelerator_implies_strict_and_its_format(exported):
    report, folder = exported
    recipe = Recipe.load(folder / "recipe.toml")
    assert report.ok and (recipe.strict, recipe.to) == (True, ["tflite"])


def test_the_file_runs_in_the_arena_that_is_reported(exported):
    report, folder = exported
    (file,) = report.files
    runtime.Interpreter.from_file(str(folder / "model.tflite"), arena_size=file.arena_bytes).invoke()
    float_and_int8_input = 5 * X[0].size
    assert float_and_int8_input <= file.micro.activation_bytes < file.arena_bytes < 2 * float_and_int8_input
    assert file.micro.samples == 4 and file.micro.snr_db > 30 and not file.micro.is_wrong


def test_an_operator_that_stays_on_the_cpu_is_plain_to_see(exported):
    report, folder = exported
    npu = report.files[0].npu
    assert [each.operator for each in npu.cpu_operators] == ["QUANTIZE"] and npu.mac_share == 1
    assert npu.sram_bytes >= 5 * X[0].size and npu.flash_bytes > 0

    console = Console(file=io.StringIO(), width=300)
    console.print(render(report))
    printed = console.file.getvalue()
    assert f"leaves 1 of its {npu.operators} operators to the CPU" in printed.splitlines()[0]
    for text in (printed, (folder / "report.html").read_text("utf-8")):
        assert re.search(r"QUANTIZE stays on the CPU .*Float32.*--input int8", text)
        assert f"{report.files[0].arena_bytes / 1e3:.1f} kB" in text


def test_the_share_of_macs_leaves_out_a_layer_that_the_npu_refuses(tmp_path):
    model = Lambda(lambda m, x: m.last(m.first(x).relu()), first=nn.Conv2d(3, 8, 1), last=nn.Conv2d(8, 1, 1))
    layers = [Override(pattern="first", precision="int8"), Override(pattern="last", precision="float32")]
    build = prepare(model, X, layers=layers, fast=True, input="int8")
    npu = vela.compile_in_vela(build.file("tflite", tmp_path).path)
    (conv,) = (each for each in npu.cpu_operators if each.operator != "DEQUANTIZE")
    assert conv.module == "last" and "Float32" in conv.reason and npu.mac_share == pytest.approx(0.75)


def test_an_arena_has_room_for_planning_many_small_tensors(tmp_path):
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(2, 2), nn.Tanh())))
    path = prepare(model, noise(8, 2), precision="float32").file("tflite", tmp_path).path
    arena = arena_bytes(path, "tflite")
    runtime.Interpreter.from_file(str(path), arena_size=arena).invoke()
    assert arena < 10_000


def test_a_missed_budget_fails_and_says_what_helps(exported, device, without_vela):
    report, folder = exported
    arena = report.files[0].arena_bytes
    assert not check(folder / "model.tflite", device, strict=True, max_ram=arena).failures
    (failure,) = check(folder / "model.tflite", device, strict=True, max_ram=arena - 1).failures
    assert f"{arena:,} bytes" in failure and "--input int8 (its float input takes 3.1 kB)" in failure


def test_compiled_code_is_held_to_its_own_arena_and_onnx_to_none(tmp_path):
    report = edgekit.export(network(), X, tmp_path, "onnx,native,wasm", precision="float32", max_ram="100", fast=True)
    onnx, native, wasm = report.files
    library = ctypes.CDLL(str(tmp_path / native.name))
    assert onnx.arena_bytes is None and native.arena_bytes == library.model_arena_size(1) and wasm.arena_bytes > 100
    assert [failure.partition(":")[0] for failure in report.failures] == [native.name, wasm.name]
    assert any("--max-ram does not apply" in note for note in report.notes)
    assert Recipe.load(tmp_path / "recipe.toml").max_ram == 100


def test_a_missing_operator_fails_only_a_file_that_is_meant_for_micro(tmp_path, device, without_vela):
    path = prepare(nn.GELU(), X, precision="float32").file("tflite", tmp_path).path
    plain = check(path, device, strict=True)
    assert not plain.failures and "GELU" in plain.notes[0] and plain.file.arena_bytes is None
    for options in ({"max_ram": 10**6}, {"accelerator": "tflite-micro"}):
        assert "GELU" in check(path, device, **options).failures[0]


def test_wrong_answers_in_micro_fail_the_export_and_give_no_firmware(tmp_path, monkeypatch, without_vela):
    def with_channels_reversed(path, samples, run_in_micro=micro.run_in_micro):
        run = run_in_micro(path, samples)
        return replace(run, outputs=[[each[..., ::-1] for each in outputs] for outputs in run.outputs])

    monkeypatch.setattr(micro, "run_in_micro", with_channels_reversed)
    report = edgekit.export(network(), X, tmp_path, "tflite", strict=True, fast=True)
    assert "TFLite Micro runs it wrongly" in report.failures[0] and not (tmp_path / "microcontroller").exists()


def test_a_crash_is_reported_and_ends_nothing_else(tmp_path, monkeypatch):
    (tmp_path / "worker.py").write_text("import os\nprint('bad tensor', flush=True)\nos.abort()")
    monkeypatch.setattr(micro, "_WORKER", tmp_path / "worker.py")
    with pytest.raises(micro.MicroError, match="cannot run it: bad tensor; it crashed"):
        micro.run_in_micro(tmp_path / "model.tflite")


def test_a_host_without_the_tools_says_so(exported, device, monkeypatch, without_vela, tmp_path):
    monkeypatch.setattr(micro, "has_micro", lambda: False)
    checked = check(exported[1] / "model.tflite", device, accelerator="ethos-u")
    assert not checked.failures and "arena is unknown" in checked.notes[0] and "Vela is not" in checked.notes[1]
    with pytest.raises(edgekit.InputError, match="TFLite Micro is not installed"):
        edgekit.export(network(), X, tmp_path, max_ram="1MB")


def test_profile_measures_a_file_with_integer_inputs(shared_data):
    (file,) = edgekit.profile(shared_data / "models/kws_int8.tflite", seconds=0.01, scaling=False).files
    assert 16_000 < file.arena_bytes < 30_000 and not file.npu.cpu_operators


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accelerator": "abacus"}, "unknown accelerator 'abacus'; there are tflite-micro"),
        ({"accelerator": "abacus", "to": "tflite"}, "unknown accelerator"),
        ({"accelerator": "ethos-u", "to": "onnx,tflite"}, "takes only tflite"),
        ({"accelerator": "tflite-micro", "precision": "float32"}, "need --precision int8"),
        ({"max_ram": "a lot"}, "cannot read --max-ram"),
        ({"max_ram": 0}, "above 0"),
        ({"max_ram": "1MB", "to": "onnx"}, "ONNX Runtime lacks"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_read(options, message, tmp_path):
    with pytest.raises(edgekit.InputError, match=message):
        edgekit.export("no such model", np.zeros((4, 2)), tmp_path / "out", **options)
