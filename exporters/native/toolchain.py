"""From LLVM IR to an object file, and from that to a shared library."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from llvmlite import binding

from edgekit.errors import InputError
from edgekit.exporters.native.module import Module

# The triple for each system, and the oldest CPU, which all code but the kernels keeps to.
_TARGETS = {
    "x86-64": ({"linux": "x86_64-unknown-linux-gnu", "android": "x86_64-linux-android"}, "x86-64", ""),
    "aarch64": ({"linux": "aarch64-unknown-linux-gnu", "android": "aarch64-linux-android"}, "generic", ""),
    "armv7": ({"linux": "armv7-unknown-linux-gnueabihf"}, "cortex-a7", "-neon,-vfp4"),
}
_ANDROID_PAGE_BYTES = 16384


def target_machine(architecture: str, system: str) -> binding.TargetMachine:
    triples, cpu, features = _TARGETS[architecture]
    if system not in triples:
        raise InputError(f"there is no {system} library for {architecture}: choose a 64-bit --cpu")
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triples[system]).create_target_machine(cpu, features, 3, "pic", "small")


def parse(module: Module, machine: binding.TargetMachine) -> binding.ModuleRef:
    """The IR is written as it should run, so it goes to the code generator without LLVM's optimizer."""
    module.ir.triple, module.ir.data_layout = machine.triple, str(machine.target_data)
    parsed = binding.parse_assembly(str(module.ir), binding.create_context())
    parsed.verify()
    return parsed


def find_linker() -> list[str]:
    if lld := shutil.which("ld.lld"):
        return [lld]
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "ld.lld"]
    raise InputError("native code needs a linker: install edgekit's `native` extra, or your system's lld")


def link(linker: list[str], object_file: Path, library: Path, system: str, prefix: str) -> None:
    options = ["-shared", "-Bsymbolic", "--strip-all", "--hash-style=both", "-z", "noexecstack", "-z", "now"]
    if system == "android":
        options += ["--no-undefined", "-z", f"max-page-size={_ANDROID_PAGE_BYTES}", f"-soname=lib{prefix}.so"]
    files = [str(object_file.absolute()), "-o", str(library.absolute())]
    done = subprocess.run([*linker, *options, *files], capture_output=True, text=True, check=False)
    if done.returncode:
        raise InputError(f"cannot link {library.name}: {done.stderr.strip()}")
