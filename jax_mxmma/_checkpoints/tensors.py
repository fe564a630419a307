"""Tensors described by a file's header, so that a whole checkpoint is checked before it is read."""

import dataclasses
import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_mxmma._checkpoints.errors import CheckpointError
from jax_mxmma._checkpoints.snapshot import File
from jax_mxmma._core.formats import U8, Format

# Conversions work on this many bytes at a time, so that their temporaries stay small.
PIECE_BYTES = 1 << 18
# XLA's CPU client takes over memory that is aligned like this, and copies any other.
_ALIGNMENT = 64


@dataclasses.dataclass(frozen=True, slots=True)
class Tensor:
    """A tensor that has not been read yet, with the conversions that reading it will apply."""

    file: File
    offset: int
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    conversion: Callable[[], np.ndarray] | None = None
    packed_as: str = ""
    """The header's name for a type that NumPy lacks, if these are the bytes of one."""
    slicer: "Callable[[int, int], Tensor] | None" = None
    """Gives part of the first axis without reading the rest, if the conversion allows that."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype.name}{list(self.shape)})"

    def error(self, complaint: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: tensor {self} {complaint}")

    def converted(
        self,
        shape: Sequence[int],
        convert: Callable[[np.ndarray], np.ndarray] = np.asarray,
        dtype: np.dtype[Any] | None = None,
    ) -> "Tensor":
        """This tensor as it is after `convert` and a reshape."""
        return dataclasses.replace(
            self,
            dtype=self.dtype if dtype is None else dtype,
            shape=tuple(shape),
            conversion=lambda: convert(self.read()),
            slicer=None,
        )

    def row_wise(
        self,
        columns: int,
        convert: Callable[[np.ndarray], np.ndarray],
        dtype: np.dtype[Any] | None = None,
    ) -> "Tensor":
        """This tensor after a `convert` that makes `columns` values of each row by itself."""
        result = self.converted((*self.shape[:-1], columns), convert, dtype)
        return self._sliceable(result, lambda part: part.row_wise(columns, convert, dtype))

    def _sliceable(self, result: "Tensor", redo: Callable[["Tensor"], "Tensor"]) -> "Tensor":
        if len(self.shape) < 2:
            return result
        return dataclasses.replace(result, slicer=lambda *span: redo(self.sliced(*span)))

    def viewed(self, dtype: np.dtype[Any], shape: Sequence[int] | None = None) -> "Tensor":
        """The same bytes under another type or shape."""
        shape = self.shape if shape is None else shape
        if self.conversion and shape and tuple(shape[:-1]) == self.shape[:-1]:
            return self.row_wise(shape[-1], lambda array: array.view(dtype), dtype)
        if self.conversion:
            return self.converted(shape, lambda array: array.view(dtype), dtype)
        return dataclasses.replace(self, dtype=dtype, shape=tuple(shape))

    def transposed(self) -> "Tensor":
        *stack, rows, columns = self.shape
        return self.converted((*stack, columns, rows), lambda array: array.mT.copy())

    def sliced(self, start: int, stop: int) -> "Tensor":
        """Part of the first axis. Unless a conversion mixes rows, the rest is never read."""
        if (start, stop) == (0, self.shape[0]):
            return self
        if self.slicer:
            return self.slicer(start, stop)
        shape = (stop - start, *self.shape[1:])
        if self.conversion:
            return self.converted(shape, lambda array: array[start:stop].copy())
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return dataclasses.replace(self, offset=offset, shape=shape)

    def regrouped(
        self,
        before: int,
        after: int,
        convert: Callable[[np.ndarray], np.ndarray],
        dtype: np.dtype[Any] = U8.dtype,
    ) -> "Tensor":
        """Bytes, with `convert` mapping each `before` of them to `after` values."""
        assert self.dtype == U8.dtype

        def in_pieces() -> np.ndarray:
            result, start = aligned((self.nbytes // before, after), dtype), 0
            for piece in self._pieces(before):
                result[start : start + len(piece)] = convert(piece)
                start += len(piece)
            return result

        shape = (*self.shape[:-1], self.shape[-1] // before * after)
        whole = dataclasses.replace(
            self, dtype=dtype, shape=shape, conversion=in_pieces, slicer=None
        )
        return self._sliceable(whole, lambda part: part.regrouped(before, after, convert, dtype))

    def _pieces(self, width: int) -> Iterator[np.ndarray]:
        """The bytes in rows of `width`, a few rows at a time."""
        count, step = self.nbytes // width, max(PIECE_BYTES // width, 1)
        if self.conversion:
            yield from np.split(self.read().reshape(count, width), range(step, count, step))
            return
        rows = np.empty((step, width), np.uint8)
        with self.file.opened() as stream:
            for start in range(0, count, step):
                self._fill(piece := rows[: count - start], stream, start * width)
                yield piece

    def read(self) -> np.ndarray:
        if self.conversion:
            return self.conversion().reshape(self.shape)
        # A memory map would keep every page that was read resident, doubling the peak.
        raw = aligned((self.nbytes,), U8.dtype)
        with self.file.opened() as stream:
            self._fill(raw, stream, 0)
        return raw.view(self.dtype).reshape(self.shape)

    def _fill(self, array: np.ndarray, stream: io.BufferedReader, start: int) -> None:
        stream.seek(self.offset + start)
        if stream.readinto(array.data) != array.nbytes:
            raise self.error("is truncated: the file shrank while it was being read")


def aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


class Pending(NamedTuple):
    """One item of `load`'s result, checked but not yet read."""

    leaves: tuple[Tensor, ...]
    """An array, or the leaves of an `MXArray`."""
    shape: tuple[int, ...]
    format: Format | None = None
    axis: int | tuple[int, ...] = -1
    dtype: str | None = None
    """The float type that a quantised weight was made from, if its file records that."""


class Entry(NamedTuple):
    """One item that `load` can be asked for."""

    name: str
    parts: Mapping[str, Tensor]
    """The stored tensors that it is made of, under their stored names."""
    check: Callable[[], Pending]
    """Checks the headers. Only chosen entries are checked, so a caller can leave out bad ones."""
    owner: str | None = None
    """The weight whose scale this is. It is returned only when chosen without that weight."""


def as_array(tensor: Tensor) -> Pending:
    return Pending((tensor,), tensor.shape)


def plain(tensor: Tensor, owner: str | None = None) -> Entry:
    return Entry(tensor.name, {tensor.name: tensor}, lambda: as_array(tensor), owner)


def refused(tensor: Tensor, complaint: str) -> Entry:
    def check() -> Pending:
        raise tensor.error(complaint)

    return Entry(tensor.name, {tensor.name: tensor}, check)


def first_fit(checks: Iterable[Callable[[], Pending]]) -> Pending:
    """The result of the first check that passes: types and shapes tell layouts apart."""
    complaints = []
    for check in checks:
        try:
            return check()
        except CheckpointError as error:
            complaints.append(str(error))
    raise CheckpointError("\n".join(dict.fromkeys(complaints)))


def among(tensors: Mapping[str, Tensor], *names: str) -> dict[str, Tensor]:
    return {name: tensors[name] for name in names if name in tensors}


def needed(parts: Mapping[str, Tensor], *names: str) -> list[Tensor]:
    """The named parts of a weight of which at least one part exists."""
    for name in names:
        if name not in parts:
            raise next(iter(parts.values())).error(f"needs {name!r}, which is missing")
    return [parts[name] for name in names]
