"""Where files run: this machine, a device behind ssh or adb, or an emulated CPU."""

import contextlib
from collections.abc import Iterator

from edgekit.errors import InputError
from edgekit.runtimes.targets.base import Target
from edgekit.runtimes.targets.connection import Connection, Process, local_python
from edgekit.runtimes.targets.harnessed import HarnessedTarget

__all__ = ["Target", "open_target"]


@contextlib.contextmanager
def open_target(spec: str = "local", timeout: float = 120) -> Iterator[Target]:
    if spec != "local":
        raise InputError(f"unknown target {spec!r}")
    target = HarnessedTarget(Connection(Process(spec, local_python()), timeout), shares_files=True)
    with contextlib.closing(target):
        yield target
