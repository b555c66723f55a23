import os
import sys
import types

import pytest

from support import devices, tiny_files


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    devices.need("cc")
    folder = tmp_path_factory.mktemp("tiny")
    return types.SimpleNamespace(
        float_onnx=tiny_files.float_onnx(folder / "float.onnx"),
        onnx=tiny_files.int8_onnx(folder / "model.onnx"),
        tflite=tiny_files.int8_tflite(folder / "model.tflite"),
        native=tiny_files.native(folder / "model.so"),
        slow_onnx=tiny_files.int8_onnx(folder / "slow.onnx", hard_swish=True),
        slow_tflite=tiny_files.int8_tflite(folder / "slow.tflite", hard_swish=True),
        crashing=tiny_files.native(folder / "crashing.so", before_run="if (runs > 2) raise(SIGSEGV)"),
        hanging=tiny_files.native(folder / "hanging.so", before_run="if (runs) for (;;) pause()"),
    )


@pytest.fixture
def device(tmp_path):
    device = devices.Device(tmp_path / "device")
    yield device
    device.assert_clean()  # whatever a test did, it holds


@pytest.fixture
def ssh(tmp_path, device, monkeypatch):
    """`ssh://device` reaches `device`, which has a Python with the runtimes."""
    device.install_python([sys.executable])
    with devices.ssh_server(tmp_path, device) as port:
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
        yield port


@pytest.fixture
def adb(tmp_path, device, monkeypatch):
    """`adb://phone1` reaches `device`."""
    devices.write_adb(tmp_path, device)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("EDGEKIT_BENCHMARK_MODEL", str(devices.write_benchmark_model(tmp_path / "benchmark_model")))
