"""Writing files so that a failure leaves what was there before."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgekit.errors import InputError


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files replace their namesakes in `folder` once all of them are written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".edgekit-", dir=folder) as scratch:
            yield Path(scratch)
            written = sorted(Path(scratch).iterdir())
            for path in written:
                if (folder / path.name).is_dir():
                    raise InputError(f"cannot write {folder / path.name}: it is a folder")
                with path.open("rb+") as file:
                    os.fsync(file.fileno())  # a full disk may only show here
            for path in written:
                path.replace(folder / path.name)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror or error}") from error


def write_atomically(path: Path, content: bytes) -> None:
    with staged(path.parent) as scratch:
        (scratch / path.name).write_bytes(content)
