"""Messages between host and target: JSON, with arrays and bytes sent raw behind it."""

from __future__ import annotations

import io
import json
import struct
from typing import Any

GREETING = b"edgekit harness ready\n"
HEARTBEAT = b""

_LENGTH = struct.Struct("<Q")


def framed(frame: bytes) -> bytes:
    return _LENGTH.pack(len(frame)) + frame


def write_all(stream: io.RawIOBase, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[stream.write(rest) :]


def write_frame(stream: io.RawIOBase, frame: bytes) -> None:
    write_all(stream, framed(frame))


def read_frame(stream: io.RawIOBase) -> bytes:
    (length,) = _LENGTH.unpack(read_exactly(stream, _LENGTH.size))
    return read_exactly(stream, length)


def read_exactly(stream: io.RawIOBase, length: int) -> bytes:
    parts = []
    while length:
        parts.append(stream.read(min(length, 1 << 16)) or b"")
        if not parts[-1]:
            raise EOFError
        length -= len(parts[-1])
    return b"".join(parts)


def encode(message: Any) -> bytes:
    blobs: list[bytes] = []

    def set_aside(value: Any) -> dict[str, Any]:
        if isinstance(value, bytes):
            blobs.append(value)
            return {"$blob": len(value)}
        blobs.append(value.tobytes())
        return {"$blob": value.nbytes, "dtype": value.dtype.str, "shape": value.shape}

    return b"".join([json.dumps(message, default=set_aside).encode(), b"\n", *blobs])


def decode(frame: bytes) -> Any:
    position = frame.index(b"\n") + 1

    def take_back(fields: dict[str, Any]) -> Any:
        nonlocal position
        if "$blob" not in fields:
            return fields
        blob = memoryview(frame)[position : position + fields["$blob"]]
        position += len(blob)
        if "dtype" not in fields:
            return bytes(blob)
        import numpy as np  # late, so that a target without NumPy can still say so

        return np.frombuffer(blob, fields["dtype"]).reshape(fields["shape"]).copy()

    return json.loads(frame[:position], object_hook=take_back)
