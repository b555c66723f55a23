"""Where files run: this machine, a device behind ssh or adb, or an emulated CPU."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator

from edgekit.errors import InputError
from edgekit.runtimes.targets.adb import AdbTarget
from edgekit.runtimes.targets.base import Target
from edgekit.runtimes.targets.connection import BOOTSTRAP, InProcess, connect
from edgekit.runtimes.targets.harnessed import HarnessedTarget
from edgekit.runtimes.targets.qemu import open_qemu
from edgekit.runtimes.targets.ssh import open_ssh

__all__ = ["Target", "open_target"]

TIMEOUT_SECONDS = 60
EMULATED_TIMEOUT_SECONDS = 600
_LONGEST_TIMEOUT_SECONDS = 86400


def open_target(spec: str = "local", timeout: float | None = None) -> contextlib.AbstractContextManager[Target]:
    """Connect to `local`, `ssh://[user@]host[:port]`, `adb://[serial]` or `qemu:CPU`.

    `local` and `ssh://` may end in `?python=PATH`, for the runtimes of another environment.
    `timeout`, or else `EDGEKIT_TIMEOUT`, is how many seconds the target may stay silent over one step.
    However the block ends, nothing is left on the target.
    """
    timeout = _read_timeout(os.environ.get("EDGEKIT_TIMEOUT") or None if timeout is None else timeout)
    if not hasattr(os, "fork"):
        if spec != "local":
            raise InputError(f"the target {spec!r} needs Linux or macOS on this side: on Windows, use WSL")
        return contextlib.nullcontext(HarnessedTarget(InProcess(), shares_files=True))
    if spec.startswith("qemu:"):
        return open_qemu(spec.removeprefix("qemu:"), timeout or EMULATED_TIMEOUT_SECONDS)
    timeout = timeout or TIMEOUT_SECONDS
    if spec.startswith("ssh://"):
        return open_ssh(spec, timeout)
    if spec.startswith("adb://"):
        return contextlib.nullcontext(AdbTarget(spec, timeout))
    if local := re.fullmatch(r"local(?:\?python=(.+))?", spec):
        return _open_local(os.path.expanduser(local[1] or sys.executable), timeout)
    raise InputError(f"unknown target {spec!r}: choose local, ssh://HOST, adb://SERIAL or qemu:CPU")


def _read_timeout(given: float | str | None) -> float | None:
    with contextlib.suppress(ValueError):
        if given is None or 0 < float(given) <= _LONGEST_TIMEOUT_SECONDS:
            return None if given is None else float(given)
    raise InputError(f"the timeout must be above 0 and at most {_LONGEST_TIMEOUT_SECONDS} seconds, not {given!r}")


@contextlib.contextmanager
def _open_local(python: str, timeout: float) -> Iterator[Target]:
    """Even here files run in another process, so that a runtime's crash is an error and not the end."""
    with connect("local", [python, "-c", BOOTSTRAP], timeout) as connection:
        yield HarnessedTarget(connection, shares_files=True)
