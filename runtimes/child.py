"""Runs another maker's tool in a Python of its own, where an abort or a hang cannot take the job with it."""

import re
import signal
import subprocess
import sys
from collections.abc import Sequence

from edgekit.errors import InputError

_MAX_SECONDS = 600
_LOG_LINES_SHOWN = 3
_TRACEBACK_OR_BLANK = re.compile(r"Traceback|\s|$")


class ChildError(InputError):
    action: str
    """What could not be done with the file, as the message starts."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{self.action}: {cause}")


def run_python(arguments: Sequence[str], error_class: type[ChildError], not_a_cause: re.Pattern[str]) -> str:
    """Return all that it printed. If it fails, the error has the first lines of that which may tell why."""
    command = [sys.executable, "-P", "-X", "utf8", *arguments]  # -P: the user's folder must not shadow a module
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=_MAX_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise error_class(f"it gave no answer in {_MAX_SECONDS} s") from error
    lines = done.stdout.decode(errors="replace").splitlines()
    if done.returncode == 0:
        return "\n".join(lines)
    causes = [line.rstrip(". ") for line in lines if not (_TRACEBACK_OR_BLANK.match(line) or not_a_cause.match(line))]
    del causes[_LOG_LINES_SHOWN:]
    if done.returncode < 0:
        causes.append(f"it crashed ({signal.strsignal(-done.returncode)})")
    raise error_class("; ".join(causes) or f"it ended with status {done.returncode}")
