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
