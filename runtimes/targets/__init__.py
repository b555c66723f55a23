"""Where files run: this machine, a device behind ssh or adb, or an emulated CPU."""

import contextlib
from collections.abc import Iterator

from edgekit.errors import InputError
from edgekit.runtimes.targets.base import Target
from edgekit.runtimes.targets.connection import connect, local_python
from edgekit.runtimes.targets.harnessed import HarnessedTarget

__all__ = ["Target", "open_target"]


@contextlib.contextmanager
def open_target(spec: str = "local", timeout: float | None = None) -> Iterator[Target]:
    if spec != "local":
        raise InputError(f"unknown target {spec!r}")
    with connect(spec, local_python(), timeout or 120) as connection:
        yield HarnessedTarget(connection, shares_files=True)
