"""Where files run: this machine, a device behind ssh or adb, or an emulated CPU."""

import contextlib
import math
import sys
from collections.abc import Iterator

from edgekit.errors import InputError
from edgekit.runtimes.targets.adb import AdbTarget
from edgekit.runtimes.targets.base import Target
from edgekit.runtimes.targets.connection import BOOTSTRAP, connect
from edgekit.runtimes.targets.harnessed import HarnessedTarget
from edgekit.runtimes.targets.qemu import open_qemu
from edgekit.runtimes.targets.ssh import open_ssh

__all__ = ["Target", "open_target"]

TIMEOUT_SECONDS = 60
EMULATED_TIMEOUT_SECONDS = 600


def open_target(spec: str = "local", timeout: float | None = None) -> contextlib.AbstractContextManager[Target]:
    """Connect to `local`, `ssh://[user@]host[:port]`, `adb://[serial]` or `qemu:CPU`.

    `timeout` is how many seconds one step may take there. However the block ends, nothing is left on the target.
    """
    if timeout is not None and not (math.isfinite(timeout) and timeout > 0):
        raise InputError(f"the timeout must be above 0 seconds, not {timeout}")
    if spec.startswith("qemu:"):
        return open_qemu(spec.removeprefix("qemu:"), timeout or EMULATED_TIMEOUT_SECONDS)
    timeout = timeout or TIMEOUT_SECONDS
    if spec.startswith("ssh://"):
        return open_ssh(spec, timeout)
    if spec.startswith("adb://"):
        return contextlib.nullcontext(AdbTarget(spec, timeout))
    if spec == "local":
        return _open_local(timeout)
    raise InputError(f"unknown target {spec!r}: choose local, ssh://HOST, adb://SERIAL or qemu:CPU")


@contextlib.contextmanager
def _open_local(timeout: float) -> Iterator[Target]:
    """Even here files run in another process, so that a runtime's crash is an error and not the end."""
    with connect("local", [sys.executable, "-c", BOOTSTRAP], timeout) as connection:
        yield HarnessedTarget(connection, shares_files=True)
