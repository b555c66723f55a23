"""The harness's main process. It relays requests to workers, and cleans up whatever happens to them or the host.

It runs no model itself, so a runtime that hangs or crashes cannot keep it from doing so.
"""

from __future__ import annotations

import contextlib
import io
import os
import resource
import select
import shutil
import signal
import sys
import tempfile
import traceback
from typing import Any

from . import wire

_STOP_SIGNALS = (signal.SIGALRM, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


class _HostStream(io.FileIO):
    """A line to the host. SIGALRM comes once nothing has moved for `lease` seconds: a cut cable closes nothing."""

    lease = 0

    def read(self, size: int | None = -1) -> bytes:
        signal.alarm(self.lease)
        return super().read(-1 if size is None else size)

    def write(self, data: Any) -> int:
        signal.alarm(self.lease)
        return super().write(data[: 1 << 16])


class _Worker:
    def __init__(self, host_streams: list[io.FileIO]) -> None:
        (request_out, request_in), (reply_out, reply_in) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                for number in _STOP_SIGNALS:
                    signal.signal(number, signal.SIG_DFL)
                for descriptor in (request_in, reply_out, *(stream.fileno() for stream in host_streams)):
                    os.close(descriptor)
                _answer_requests(io.FileIO(request_out), io.FileIO(reply_in, "w"))
            except EOFError:
                pass
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(request_out)
        os.close(reply_in)
        self.requests, self.replies = io.FileIO(request_in, "w"), io.FileIO(reply_out)

    def stop(self) -> str:
        """End the process, and say how it ended."""
        os.kill(self.pid, signal.SIGKILL)
        _, status = os.waitpid(self.pid, 0)
        self.requests.close()
        self.replies.close()
        if os.WIFSIGNALED(status):
            return signal.Signals(os.WTERMSIG(status)).name
        return f"exit status {os.WEXITSTATUS(status)}"


def _answer_requests(requests: io.FileIO, replies: io.FileIO) -> None:
    from .service import Service

    service = Service()
    while True:
        wire.write_frame(replies, wire.encode(service.answer(wire.decode(wire.read_frame(requests)))))


def _relay(requests: io.FileIO, replies: io.FileIO, workers: list[_Worker]) -> None:
    """A frame's first byte is `+` to start a fresh worker, `-` to end it, or `?` before a request for the newest."""
    while True:
        ready, _, _ = select.select([requests, *(worker.replies for worker in workers[-1:])], [], [])
        if requests in ready:
            frame = wire.read_frame(requests)
            if frame == b"+":
                workers.append(_Worker([requests, replies]))
            elif frame == b"-":
                workers.pop().stop()
            elif frame != wire.HEARTBEAT:
                with contextlib.suppress(BrokenPipeError):  # its death shows below
                    wire.write_frame(workers[-1].requests, frame[1:])
            continue
        try:
            reply = wire.read_frame(workers[-1].replies)
        except EOFError:
            wire.write_frame(replies, wire.encode({"crash": workers.pop().stop()}))
            return
        wire.write_frame(replies, reply)


def _leave(*_: Any) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a second signal must not cut the cleaning short
    sys.exit(1)


def main(lease_seconds: int) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    requests, replies = _HostStream(os.dup(0)), _HostStream(os.dup(1), "w")
    requests.lease = replies.lease = lease_seconds
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is to leave no file either
    os.dup2(2, 1)  # whatever a runtime prints stays out of the replies
    for number in _STOP_SIGNALS:
        signal.signal(number, _leave)
    workers: list[_Worker] = []
    tempfile.tempdir = folder = tempfile.mkdtemp(prefix="edgekit-")
    try:
        replies.write(b"\n" + wire.GREETING)
        with contextlib.suppress(EOFError, BrokenPipeError):
            _relay(requests, replies, workers)
    finally:
        with contextlib.suppress(SystemExit):
            _leave()
        for worker in workers:
            worker.stop()
        shutil.rmtree(folder, ignore_errors=True)
