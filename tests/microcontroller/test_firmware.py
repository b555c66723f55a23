"""The sources that put a TFLite file into firmware."""

import json

import pytest
from torch import nn

import edgekit
from edgekit.exporters.firmware import write_firmware
from edgekit.pipeline import publish
from edgekit.runtimes import micro, vela
from edgekit.runtimes.load import read_manifest
from support.firmware import run_firmware
from support.graphs import Lambda, noise, prepare

LABELS = ['a "b" \\', "??/ */ %s", "naïve\t猫 1"]
PROGRAM = """
#include <cstring>
#include "Net_data.h"
#include "Net_operators.h"

static_assert(NET_INPUT0_FROM_OUTPUT == 0, "the state");

int main() {
    Net_resolver_t resolver;
    if (!Net_add_operators(resolver)) return 1;
    for (const char *label : Net_labels) std::puts(label);
    const int shape[NET_INPUT0_RANK] = NET_INPUT0_SHAPE;
    std::printf("[[%d, %d, %d, %d], %d, %.9g, %d, %d]\\n", shape[0], shape[1], shape[2], shape[3], NET_INPUT0_COUNT,
                NET_INPUT0_SCALE, NET_INPUT0_ZERO_POINT, NET_ARENA_SIZE);
    std::FILE *file = std::fopen("array.bin", "wb");
    std::fwrite(Net_data, 1, sizeof Net_data, file);
    return std::fclose(file) || reinterpret_cast<uintptr_t>(Net_data) % 16;
}
"""


def test_the_sources_compile_and_hold_the_file_its_ports_and_its_labels(tmp_path):
    def forward(m, x):
        rows = m.pool(m.conv(x))[:, :, 0]
        return rows @ rows.mT

    model = Lambda(forward, conv=nn.Conv2d(3, 4, 3), pool=nn.MaxPool2d(2))
    build = prepare(model, noise(8, 3, 6, 10), strict=True, fast=True, input="int8", prefix="Net")
    path = build.file("tflite", tmp_path).path
    manifest = read_manifest(path).model_copy(update={"labels": LABELS, "model": "*/\n#error ??/"})
    (port,) = manifest.inputs
    port.name = "*/ x \\"
    manifest.state = {port.name: manifest.outputs[0].name}
    write_firmware(path, manifest, arena_bytes=4096)

    *labels, ports = run_firmware(tmp_path, PROGRAM)
    assert labels == LABELS and (tmp_path / "array.bin").read_bytes() == path.read_bytes()
    assert json.loads(ports) == [[1, 6, 10, 3], 180, pytest.approx(port.scale), port.zero_point, 4096]


def test_a_host_without_micro_gets_sources_which_a_later_export_removes(tmp_path, monkeypatch):
    for module in (micro, publish):
        monkeypatch.setattr(module, "has_micro", lambda: False)
    monkeypatch.setattr(vela, "vela_version", lambda: None)
    folder, model = tmp_path / "microcontroller", nn.Linear(4, 3)
    edgekit.export(model, noise(40, 4), tmp_path, "tflite", strict=True, fast=True, prefix="first")
    assert sorted(path.name for path in folder.iterdir()) == ["first_data.c", "first_data.h", "first_operators.h"]
    assert "#define FIRST_ARENA_SIZE" not in (folder / "first_data.h").read_text()

    (folder / "mine.cc").write_text("int main() {}")
    edgekit.export(model, noise(40, 4), tmp_path, "tflite", precision="float32", fast=True)
    assert [path.name for path in folder.iterdir()] == ["mine.cc"]
