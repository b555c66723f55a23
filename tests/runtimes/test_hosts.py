"""macOS and Windows as hosts, through stand-ins. `scripts/check_windows.py` runs a real Windows Python."""

import ctypes
import ntpath
import os
import struct
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from packaging.requirements import Requirement

import edgekit
from edgekit import InputError, Recipe, recipe
from edgekit.runtimes import targets
from edgekit.runtimes.cpu import describe_cpu
from edgekit.runtimes.harness import machine, macos
from edgekit.runtimes.targets import open_target, process

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
QUICK = {"seconds": 0.01, "scaling": False}
WITHOUT_LITERT = """
import sys
sys.modules["ai_edge_litert"] = None
import edgekit.options
for job in edgekit.options.JOBS:
    getattr(edgekit, job)
report = edgekit.export(sys.argv[1], out=sys.argv[2], precision="float32", fast=True)
print(report.ok, *(file.name for file in report.files), edgekit.inspect(sys.argv[2] + "/model.onnx").format)
"""


@pytest.fixture(params=["darwin", "win32"])
def host(request, monkeypatch, tmp_path):
    """The host's side of a target takes this system's branches. Nothing may be left in its temporary folder."""
    for module in (targets, process):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform=request.param, executable=sys.executable))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield request.param
    assert not os.listdir(tmp_path)


def test_files_are_timed_and_measured_in_workers_of_their_own(host, files):
    report = edgekit.profile([files.onnx, files.tflite], **QUICK)
    assert report.files[1].profile.speedup.ratio > 0 and report.files[0].profile.peak_memory_bytes > 0


def test_a_crash_is_an_error(host, files):
    with pytest.raises(InputError, match=r"crashed \(SIGSEGV\) while .*crashing\.so"):
        edgekit.profile(files.crashing, **QUICK)


def test_a_hang_is_an_error(host, files, monkeypatch):
    monkeypatch.setattr(process, "CLEANUP_SECONDS", 0.1)
    with open_target() as target, target.open(files.hanging) as run:
        x = np.zeros([1, *run.manifest.inputs[0].shape[1:]], np.float32)
        run(x)
        target.connection._timeout = 0.2
        with pytest.raises(InputError, match=r"no answer within 0\.2 s"):
            run(x)


def test_targets_that_cannot_work_there_say_why(host):
    with pytest.raises(InputError, match="runs only on Linux"):
        open_target("qemu:cortex-a53")
    if host == "win32":
        with pytest.raises(InputError, match="needs Linux or macOS"):
            open_target("adb://")


class LibSystem:
    def __init__(self, name, *features):
        self.values = {"machdep.cpu.brand_string": name + b"\0", "hw.optional.arm.FEAT_I8MM": bytes(4)}
        self.values |= {f"hw.optional.{feature}": struct.pack("i", 1) for feature in features}

    def sysctlbyname(self, key, value, size, *_):
        if (found := self.values.get(key.decode())) is None:
            return -1
        ctypes.memmove(value, found, len(found))
        size._obj.value = len(found)
        return 0

    def mach_task_self(self):
        return 259

    def task_info(self, task, flavor, info, words):
        ctypes.memmove(info, struct.pack("3Q6i", 9000, 100, 200, *range(6)), 48)
        return (task, flavor, words._obj.value) != (259, 20, 12)


@pytest.mark.parametrize(
    ("name", "architecture", "features", "native"),
    [
        (b"Apple M1", "arm64", ["neon", "arm.FEAT_DotProd"], "neon-dot"),
        (b"Apple M2", "arm64", ["neon", "arm.FEAT_DotProd", "arm.FEAT_I8MM"], "neon-i8mm"),
        (b"Intel Core i7", "x86_64", ["avx2_0", "fma", "bmi1", "bmi2"], "avx2"),
    ],
)
def test_a_mac_is_described_through_sysctl(name, architecture, features, native, monkeypatch):
    monkeypatch.setattr(macos, "_system_library", lambda: LibSystem(name, *features))
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(machine, "platform", SimpleNamespace(machine=lambda: architecture, system=lambda: "Darwin"))
    monkeypatch.setattr(machine, "glob", SimpleNamespace(glob=lambda _: []))
    cpu = describe_cpu(machine.describe())
    assert (cpu.model, cpu.native_cpu, machine.resident_and_peak_bytes()) == (name.decode(), native, (100, 200))


@pytest.mark.parametrize(
    ("leaf_7_1_eax", "xcr0", "native"),
    [(0, 7, "avx2"), (16, 7, "avx-vnni"), (0, 0xE7, "avx512-vnni"), (16, 3, "portable-x86-64")],
)
def test_on_windows_a_feature_counts_if_the_system_saves_its_registers(leaf_7_1_eax, xcr0, native):
    leaves = {"leaf 1 ecx": 2**32 - 1, "leaf 7 ebx": 2**32 - 1, "leaf 7 ecx": 1 << 11, "leaf 7.1 eax": leaf_7_1_eax}
    facts = {"machine": "amd64", "bits": 64, "system": "Windows", "cores": 1, "emulated": False}
    files = {pattern: [] for pattern in machine.DESCRIPTION}
    assert describe_cpu(facts | {"files": files, "cpuid": leaves | {"xcr0": xcr0}}).native_cpu == native


def test_a_recipe_names_weights_on_another_drive_by_their_whole_path(monkeypatch):
    monkeypatch.setattr(recipe, "relpath", lambda *_: ntpath.relpath("D:/weights", "C:/out"))
    assert tomllib.loads(Recipe(weights="/data/w.pt").to_toml(Path("out")))["weights"] == "/data/w.pt"


@pytest.mark.parametrize(
    ("system", "machine_name", "left_out"),
    [
        ("linux", "x86_64", set()),
        ("linux", "aarch64", {"tflite-micro"}),
        ("darwin", "arm64", {"tflite-micro"}),
        ("win32", "AMD64", {"tflite-micro"}),
        ("linux", "ppc64le", {"ai-edge-litert", "tflite-micro"}),
        (
            "darwin",
            "x86_64",
            {"ai-edge-litert", "tflite-micro", "torch", "llvmlite", "accelerate", "timm", "torchvision"},
        ),
    ],
)
def test_a_dependency_is_left_out_only_where_it_has_no_wheel(system, machine_name, left_out):
    extras = PROJECT["optional-dependencies"]
    requirements = map(Requirement, PROJECT["dependencies"] + extras["native"] + extras["train"] + extras["zoo"])
    environment = {"sys_platform": system, "platform_machine": machine_name, "python_version": "3.13"}
    assert {each.name for each in requirements if each.marker and not each.marker.evaluate(environment)} == left_out


def test_no_job_imports_litert_for_other_formats(files, tmp_path):
    command = [sys.executable, "-c", WITHOUT_LITERT, files.float_onnx, tmp_path]
    assert subprocess.check_output(command, text=True).split() == ["True", "model.onnx", "onnx"]


def test_without_pytorch_a_command_that_needs_it_says_so():
    command = [sys.executable, "-c", "import sys; sys.modules['torch'] = None; import edgekit.__main__"]
    done = subprocess.run([*command, "export", "mobilenet_v2"], capture_output=True, text=True)
    assert done.returncode == 2 and "this needs PyTorch" in done.stderr
