"""The host's end of the line to a harness."""

import contextlib
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import IO, Any, cast

from edgekit.errors import InputError
from edgekit.runtimes.harness import wire

CLEANUP_SECONDS = 5

# The program for `python -c`: no quotes or newlines, so that any remote shell passes it on.
BOOTSTRAP = "import sys;exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))"

# Imports the harness from memory, so that none of it is ever a file on the device.
_LOADER = """
import importlib.util, json, sys
sys.path[:] = filter(None, sys.path)
sources = json.loads({sources!r})
class Loader:
    def find_spec(self, name, path=None, target=None):
        if name in sources:
            return importlib.util.spec_from_loader(name, self, is_package="." not in name)
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        exec(compile(sources[module.__name__], module.__name__, "exec"), vars(module))
if sys.version_info < (3, 8):
    sys.exit("the harness needs Python 3.8 or newer")
sys.meta_path.insert(0, Loader())
importlib.import_module("edgekit_harness.supervisor").main({lease})
"""


class TargetError(InputError):
    """The target can no longer be used: it is unreachable, hung or crashed."""


def _harness_program(lease_seconds: int) -> bytes:
    sources = {
        f"edgekit_harness.{file.name[:-3]}".removesuffix(".__init__"): file.read_text(encoding="utf-8")
        for file in resources.files("edgekit.runtimes.harness").iterdir()
        if file.name.endswith(".py")
    }
    program = _LOADER.format(sources=json.dumps(sources), lease=lease_seconds).encode()
    return b"%d\n%s" % (len(program), program)


class Process:
    """A child process that answers on its standard output, and is ended when an answer takes too long."""

    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
        self.name = name
        self._failure: TargetError | None = None
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (closed with the process)
        try:
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=environment
            )
        except OSError as error:
            self._log.close()
            raise TargetError(f"{name}: cannot start {command[0]}: {error.strerror}") from error
        self.input, self.output = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)

    @property
    def alive(self) -> bool:
        return self._failure is None

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def log(self) -> str:
        """What it has written to standard error."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    @contextlib.contextmanager
    def exchange(self, seconds: float, doing: str) -> Iterator[None]:
        """Guard one request and its answer. After any failure in between, the two ends are out of step for good."""
        if self._failure:
            raise self._failure
        overdue = threading.Event()

        def give_up() -> None:
            overdue.set()
            self._process.terminate()
            self._wait_or_kill()

        watchdog = threading.Timer(seconds, give_up)
        watchdog.daemon = True
        watchdog.start()
        try:
            yield
        except (EOFError, OSError) as error:
            if overdue.is_set():
                raise self.fail(f"no answer within {seconds:g} s while {doing}") from None
            raise self.fail(f"the connection ended while {doing}") from error
        except BaseException:
            self._failure = self._failure or TargetError(f"{self.name}: interrupted while {doing}")
            raise
        finally:
            watchdog.cancel()

    def fail(self, reason: str) -> TargetError:
        self.input.close()
        self._wait_or_kill()
        said = [line for line in self.log().splitlines() if line.strip() and not line.startswith("INFO:")]
        self._failure = TargetError("\n  ".join([f"{self.name}: {reason}", *said[-4:]]))
        return self._failure

    def _wait_or_kill(self) -> None:
        try:
            self._process.wait(CLEANUP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def skip_to(self, line: bytes) -> None:
        """Read past whatever a login script prints."""
        while (read := self.output.readline()) != line:
            if not read:
                raise EOFError

    def close(self) -> None:
        """The end of its input is the other side's sign to clean up and leave."""
        self._failure = self._failure or TargetError(f"{self.name} is closed")
        self.input.close()
        self.output.close()
        self._wait_or_kill()
        self._log.close()


class Connection:
    """Calls the methods of a harness's `Service` in the Python that `process` runs on `BOOTSTRAP`.

    With a lease, the harness leaves when it has heard nothing for that many seconds, and heartbeats keep it there.
    """

    def __init__(self, process: Process, timeout: float, lease_seconds: int = 0) -> None:
        self.process, self._timeout = process, timeout
        self._writing = threading.Lock()
        with process.exchange(timeout, "starting"):
            program = memoryview(_harness_program(lease_seconds))
            while program:
                program = program[process.input.write(program) :]
            process.skip_to(wire.GREETING)
            self._send(b"+")
        if lease_seconds:
            threading.Thread(target=self._beat, args=[lease_seconds / 6], daemon=True).start()

    def _send(self, frame: bytes) -> None:
        with self._writing:
            wire.write_frame(self.process.input, frame)

    def _beat(self, seconds: float) -> None:
        with contextlib.suppress(OSError, ValueError):  # the line is closed, which the next call reports
            while self.process.alive:
                self._send(wire.HEARTBEAT)
                time.sleep(seconds)

    def call(self, method: str, doing: str, extra_seconds: float = 0, **arguments: Any) -> Any:
        with self.process.exchange(self._timeout + extra_seconds, doing):
            self._send(b"?" + wire.encode({"method": method, "arguments": arguments}))
            reply = wire.decode(wire.read_frame(self.process.output))
        if "crash" in reply:
            raise self.process.fail(f"the runtime crashed ({reply['crash']}) while {doing}")
        if "error" in reply:
            raise InputError(f"{self.process.name}, {doing}: {reply['error']}")
        return reply["result"]

    @contextlib.contextmanager
    def fresh_worker(self) -> Iterator[None]:
        """Calls within go to a new process, which has loaded nothing."""
        with self.process.exchange(self._timeout, "starting a worker"):
            self._send(b"+")
        try:
            yield
        finally:
            if self.process.alive:
                with self.process.exchange(self._timeout, "ending a worker"):
                    self._send(b"-")


@contextlib.contextmanager
def connect(
    name: str,
    command: Sequence[str],
    timeout: float,
    lease_seconds: int = 0,
    environment: Mapping[str, str] | None = None,
) -> Iterator[Connection]:
    """Start the harness by `command`, which runs a Python on `BOOTSTRAP`."""
    with contextlib.closing(Process(name, command, environment)) as process:
        yield Connection(process, timeout, lease_seconds)


def local_python() -> list[str]:
    return [sys.executable, "-c", BOOTSTRAP]
