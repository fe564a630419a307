"""Replaces several files of a folder at one instant, even if the process is killed meanwhile.

Each file first becomes a link through `.swapping/current`, which leads to the old files. One rename
then points that at the new ones, and the links become files again. A folder that still has links
is whole, and the next swap finishes the job.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

_SCRATCH = ".swapping"


@contextlib.contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Keeps this host's other writers out, and finishes any swap that one of them left."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        _finish(folder)
        yield
    finally:
        os.close(descriptor)


def swap(folder: Path, old: Iterable[Path], draft: Path) -> None:
    """The files in `draft` take the place of those in `old`. Call it `exclusively`."""
    scratch = folder / _SCRATCH
    try:
        (scratch / "old").mkdir(parents=True)
        for file in old:
            _keep(file, scratch / "old" / file.name)
        draft.rename(scratch / "new")
        _link(scratch / "current", "old", scratch)
        for name in {*os.listdir(scratch / "old"), *os.listdir(scratch / "new")}:
            _link(folder / name, f"{_SCRATCH}/current/{name}", scratch)
        _link(scratch / "current", "new", scratch)
        _finish(folder)
    except BaseException:
        _finish(folder)
        raise


def _keep(file: Path, second_name: Path) -> None:
    if file.is_symlink():
        second_name.symlink_to(file.resolve())
        return
    try:
        second_name.hardlink_to(file)
    except OSError:  # Mounted buckets have no hard links.
        shutil.copy2(file, second_name)


def _link(name: Path, target: str, scratch: Path) -> None:
    try:
        (scratch / "link").symlink_to(target)
    except OSError as error:
        error.add_note("Overwriting a model safely needs symbolic links; export to a new folder.")
        raise
    (scratch / "link").replace(name)


def _finish(folder: Path) -> None:
    """Puts the current files in the place of their links."""
    scratch = folder / _SCRATCH
    if not scratch.exists():
        return
    for name in [*folder.iterdir()]:
        if name.is_symlink() and name.readlink().parts[:1] == (_SCRATCH,):
            if os.path.lexists(current := scratch / "current" / name.name):
                current.replace(name)
            else:
                name.unlink()
    shutil.rmtree(scratch)
