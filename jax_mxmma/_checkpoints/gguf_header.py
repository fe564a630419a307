"""The header of one GGUF file.

The `gguf` library's reader opens files only by path, and stops at any type that it does not know.
"""

import bisect
import os
import struct
from io import BufferedReader
from typing import Any, NamedTuple

from jax_mxmma._checkpoints.errors import CheckpointError
from jax_mxmma._checkpoints.nesting import check_depth
from jax_mxmma._checkpoints.snapshot import File

MAGIC = b"GGUF"

# The types of metadata values, by number, and `struct`'s letters for the scalar ones.
_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_DEFAULT_ALIGNMENT = 32


class Described(NamedTuple):
    """A tensor as the header gives it."""

    name: str
    shape: tuple[int, ...]
    kind: int
    offset: int
    room: int
    """How many bytes there are up to the next tensor, or to the end of the file."""


class Header(NamedTuple):
    file: File
    settings: dict[str, Any]
    """The metadata's numbers. Its strings and lists are None."""
    alignment: int
    tensors: list[Described]


def read_header(file: File) -> Header:
    start = file.read(6)
    if start == MAGIC + b"\0\0":  # The high bytes of the version come first.
        raise CheckpointError(f"{file}: big-endian GGUF is unsupported")
    with file.opened() as stream:
        stream.seek(0)
        try:
            return _HeaderReader(stream, file).header()
        except (OverflowError, ValueError, struct.error) as error:
            raise CheckpointError(f"{file}: truncated or damaged GGUF file ({error})") from error


class _HeaderReader:
    def __init__(self, stream: BufferedReader, file: File) -> None:
        self.stream, self.file, self.size = stream, file, file.version.size

    def header(self) -> Header:
        magic, version, tensor_count, setting_count = self.unpack("4sIQQ")
        if magic != MAGIC or version not in (2, 3):
            raise ValueError(f"it starts with {magic} and version {version}; expected 2 or 3")
        self.check_room(tensor_count + setting_count)
        settings = {self.text(): self.value(*self.unpack("I")) for _ in range(setting_count)}
        places = [self.place() for _ in range(tensor_count)]
        alignment = settings.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment <= 0:
            raise ValueError(f"general.alignment is {alignment}; expected a positive integer")
        base = self.stream.tell() + -self.stream.tell() % alignment
        starts = sorted({base + offset for *_, offset in places})
        tensors = []
        for name, shape, kind, offset in places:
            after = bisect.bisect(starts, start := base + offset)
            end = starts[after] if after < len(starts) else max(self.size, start)
            tensors.append(Described(name, shape, kind, start, end - start))
        return Header(self.file, settings, alignment, tensors)

    def place(self) -> tuple[str, tuple[int, ...], int, int]:
        name, (rank,) = self.text(), self.unpack("I")
        *sizes, kind, offset = self.unpack(f"{self.check_room(rank)}QIQ")
        return name, tuple(reversed(sizes)), kind, offset

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.unpack(_SCALARS[kind])[0]
        return self.skip(kind, 1, depth=0)

    def skip(self, kind: int, count: int, depth: int) -> None:
        check_depth(depth)
        self.check_room(count)
        if kind in _SCALARS:
            self.stream.seek(self.check_room(count * struct.calcsize(_SCALARS[kind])), os.SEEK_CUR)
        elif kind == _STRING:
            self.skip_strings(count)
        elif kind == _ARRAY:
            for _ in range(count):
                item, length = self.unpack("IQ")
                self.skip(item, length, depth + 1)
        else:
            raise ValueError(f"a value in its metadata has the unknown type {kind}")

    def skip_strings(self, count: int) -> None:
        """A vocabulary has so many that they are stepped over in memory, a buffer at a time."""
        length_at = struct.Struct("<Q").unpack_from
        while count:
            self.check_room(8 * count)
            buffer, at = self.stream.read(1 << 16), 0
            last = max(len(buffer) - 8, 0)
            while count and at <= last:
                at += 8 + length_at(buffer, at)[0]
                count -= 1
            self.stream.seek(self.check_room(at - len(buffer)), os.SEEK_CUR)

    def text(self) -> str:
        return self.stream.read(self.check_room(*self.unpack("Q"))).decode()

    def unpack(self, letters: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{letters}", self.stream.read(struct.calcsize(f"<{letters}")))

    def check_room(self, count: int) -> int:
        if (end := self.stream.tell() + count) > self.size:
            raise ValueError(f"its header goes on to byte {end}, and the file has {self.size}")
        return count
