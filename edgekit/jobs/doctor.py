"""What a target has, what it lacks, and how to get that."""

import functools
import importlib.metadata
import sys
from collections.abc import Callable
from typing import get_args

from edgekit.errors import InputError, require
from edgekit.files import needs_temporary_folder
from edgekit.manifest import Format
from edgekit.options.declaration import takes_options
from edgekit.options.measurement import DoctorOptions
from edgekit.results.diagnosis import Check, Diagnosis
from edgekit.runtimes import micro
from edgekit.runtimes.cpu import summarize_cpu
from edgekit.runtimes.targets import open_target
from edgekit.runtimes.targets.estimate.llvm import find_llvm
from edgekit.runtimes.targets.host import need_program
from edgekit.runtimes.targets.qemu import plugin_for

_EXTRAS = {
    "torch": "",
    "llvmlite": "native",
    "ethos-u-vela": "ethos-u",
    "accelerate": "train",
    "optuna": "train",
    "timm": "zoo",
    "torchvision": "zoo",
}
_PROGRAMS = {"ssh": "openssh-client", "adb": "adb", "qemu-aarch64": "qemu-user"}
_UNUSED_PROGRAMS = {"win32": ("adb", "qemu-aarch64"), "darwin": ("qemu-aarch64",)}


@takes_options(DoctorOptions)
@needs_temporary_folder()
def doctor(options: DoctorOptions) -> Diagnosis:
    """Look for each format's runtime on `target`. For `local`, also for what exporting and the other targets need."""
    target = options.target
    diagnosis = Diagnosis(target=target)

    def check(name: str, find: Callable[[], object]) -> bool:
        try:
            diagnosis.checks.append(Check(name=name, found=True, detail=str(find())))
        except InputError as error:
            diagnosis.checks.append(Check(name=name, found=False, detail=str(error)))
        return diagnosis.checks[-1].found

    opening = open_target(target, options.timeout)  # a misspelt target is bad input, and no finding
    try:
        with opening as device:
            diagnosis.cpu = device.cpu()
            check("CPU", functools.partial(summarize_cpu, diagnosis.cpu))
            found = [check(name, functools.partial(device.runtime, name)) for name in get_args(Format)]
    except InputError as error:
        diagnosis.failures.append(str(error))
        return diagnosis
    if not any(found):
        diagnosis.failures.append(f"{target} can run no format")
    if target.startswith("qemu:"):
        check("instruction counter", functools.partial(plugin_for, target))
        check("cycle estimates", lambda: find_llvm().mca)
    if target == "local":
        for package, extra in _EXTRAS.items():
            check(package, functools.partial(_installed_version, package, extra))
        check("TFLite Micro", _find_micro)
        check("linker", _find_linker)
        for program, package in _PROGRAMS.items():
            if program not in _UNUSED_PROGRAMS.get(sys.platform, ()):
                check(program, functools.partial(need_program, program, package))
    return diagnosis


def _find_micro() -> str:
    if not micro.has_micro():
        raise InputError(micro.MISSING)
    return micro.micro_version()


def _find_linker() -> str:
    return " ".join(require("edgekit.exporters.native.toolchain", "native").find_linker())


def _installed_version(package: str, extra: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError as error:
        raise InputError(f"edgekit's `{extra}` extra installs it" if extra else f"pip install {package}") from error
