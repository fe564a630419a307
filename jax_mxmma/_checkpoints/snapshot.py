"""One version of a checkpoint's files, whatever happens to them during a load.

An open descriptor outlives a rename or a deletion. Any other change is noticed, and raises.
"""

import contextlib
import functools
import os
import stat
import time
from collections.abc import Callable, Iterator
from io import BufferedReader, FileIO
from pathlib import Path
from typing import NamedTuple

from jax_mxmma._checkpoints.errors import CheckpointError

# Writes within one tick of the kernel's clock leave the same time on a file.
_TICK_SECONDS = 0.01
# By default each open file would have a block of its file system, which can be megabytes.
_BUFFER_BYTES = 1024


class _Version(NamedTuple):
    device: int
    inode: int
    size: int
    written: float


def _version(file: Path | int) -> _Version | None:
    """None if there is no ordinary file."""
    try:
        status = os.stat(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return _Version(status.st_dev, status.st_ino, status.st_size, status.st_mtime)


def _changed(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path}: this changed during the load, which would mix two versions; load it again once "
        "it has been written"
    )


class File:
    """A file as it was when it was found."""

    def __init__(self, path: Path, version: _Version, held: BufferedReader | None) -> None:
        self.path, self.version, self.held = path, version, held

    def __str__(self) -> str:
        return str(self.path)

    @contextlib.contextmanager
    def opened(self) -> Iterator[BufferedReader]:
        """A stream at any position. Without a descriptor of its own, the path must still hold."""
        if self.held:
            yield self.held
            return
        self.check(self.path)
        with self.path.open("rb") as stream:
            yield stream
            self.check(stream.fileno())

    def read(self, count: int = -1) -> bytes:
        with self.opened() as stream:
            stream.seek(0)
            return stream.read(count)

    def check(self, now: Path | int) -> None:
        if _version(now) != self.version:
            raise _changed(self.path)


class Snapshot(contextlib.ExitStack):
    """Finds files, and holds them open until it is left."""

    def __init__(self) -> None:
        super().__init__()
        self._files: list[File] = []
        self._sights: list[tuple[Path, Callable[[], object], object]] = []

    def find(self, path: Path) -> File | None:
        held = self._hold(path) if _version(path) else None
        version = _version(held.fileno() if held else path)
        self._sights.append((path, functools.partial(_version, path), version))
        if version is None:
            return None
        self._files.append(file := File(path, version, held))
        return file

    def glob(self, folder: Path, pattern: str) -> list[Path]:
        def look() -> list[Path]:
            return sorted(folder.glob(pattern))

        self._sights.append((folder, look, paths := look()))
        return paths

    def settle(self) -> None:
        """Makes sure that all that was found lay there at one moment. Reading comes after this."""
        # A file on its own is one version, even if it has been replaced since.
        alone = self._files[0].path if len(self._files) == 1 else None
        for path, look, seen in self._sights:
            if path != alone and look() != seen:
                raise _changed(path)
        ages = (time.time() - file.version.written for file in self._files)
        time.sleep(max((_TICK_SECONDS - x for x in ages if 0 <= x < _TICK_SECONDS), default=0))

    def check_unwritten(self) -> None:
        """Raises if a file was written in place, from which a descriptor is no shelter."""
        for file in self._files:
            if file.held:
                file.check(file.held.fileno())

    def _hold(self, path: Path) -> BufferedReader | None:
        # A file that cannot be opened raises only if it is needed.
        with contextlib.suppress(OSError):
            stream: BufferedReader = BufferedReader(FileIO(path), _BUFFER_BYTES)
            self.enter_context(stream)
            # Descriptors are numbered from the lowest, so this leaves the process half of its own.
            if stream.fileno() < os.sysconf("SC_OPEN_MAX") // 2:
                return stream
            stream.close()
        return None
