"""Writing a file so that nobody ever sees part of it, and nothing else is lost."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


def check_replaceable(argument: str, path: Path) -> None:
    """Raises if a rename onto `path` would destroy what the caller cannot have meant."""
    if not os.path.lexists(path):
        return
    place = path.parent.resolve() / path.name
    if place.match("*--*/blobs/*") or any(x.match("*--*/snapshots") for x in place.parents):
        raise PermissionError(
            f"{argument} would replace {path}, in Hugging Face's cache, which other programs take "
            "for the published file; expected a place outside it"
        )
    if not path.is_symlink() and not (path.is_file() and os.access(path, os.W_OK)):
        raise PermissionError(
            f"{argument} would replace {path}; expected an ordinary file that may be written"
        )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which then replaces `path`. The old mode stays, if there is one.

    A link is replaced, and the file that it leads to is left alone.
    """
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as scratch:
        draft, ordinary = Path(scratch, "draft"), Path(scratch, "ordinary")
        yield draft
        ordinary.touch()
        settle(draft, path if path.is_file() else ordinary)
        draft.replace(path)


def settle(file: Path, like: Path) -> None:
    """Flushes `file` to the disk, and gives it the mode of `like`: safetensors makes it private."""
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
    shutil.copymode(like, file)
