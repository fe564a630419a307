"""Writing a file so that nobody ever sees part of it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which then replaces `path`. The old mode stays, if there is one."""
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as scratch:
        draft, ordinary = Path(scratch, "draft"), Path(scratch, "ordinary")
        yield draft
        ordinary.touch()
        settle(draft, path if path.exists() else ordinary)
        draft.replace(path)


def settle(file: Path, like: Path) -> None:
    """Flushes `file` to the disk, and gives it the mode of `like`: safetensors makes it private."""
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
    shutil.copymode(like, file)
