"""What every target offers."""

import abc
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from edgekit.manifest import Manifest
from edgekit.runtimes.load import LoadedModel, check_threads, read_manifest
from edgekit.runtimes.model import Runnable


class Target(abc.ABC):
    """A place where files run."""

    name: str

    @contextlib.contextmanager
    def open(self, path: str | os.PathLike[str], threads: int = 1) -> Iterator[LoadedModel]:
        """Like `edgekit.load`, but the file runs on the target. Each call sends its inputs there."""
        check_threads(threads)
        manifest = read_manifest(path)
        with self.open_engine(Path(path), manifest, threads) as engine:
            yield LoadedModel(Path(path).name, manifest, engine)

    @abc.abstractmethod
    def open_engine(
        self, path: Path, manifest: Manifest, threads: int
    ) -> contextlib.AbstractContextManager[Runnable]: ...

    @abc.abstractmethod
    def close(self) -> None: ...
