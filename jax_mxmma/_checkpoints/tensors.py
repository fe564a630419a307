"""Tensors described by a file's header, so that a whole checkpoint is checked before it is read."""

import contextlib
import dataclasses
import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_mxmma._core.formats import U8, Format
from jax_mxmma._ops.mxarray import MXArray

Read = Callable[[], MXArray | jax.Array]

# Conversions work on this many bytes at a time, so that their temporaries stay small.
_PIECE_BYTES = 1 << 18
# XLA's CPU client takes over memory that is aligned like this, and copies any other.
_ALIGNMENT = 64


class CheckpointError(ValueError):
    """A fault in a checkpoint, in a message that starts with the file."""


@contextlib.contextmanager
def interpreting(file: Path, what: str) -> Iterator[None]:
    """Blames `what`, in `file`, for JSON that is not as its producer writes it."""
    try:
        yield
    except CheckpointError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{file}: {what} is malformed ({error!r})") from error


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor that has not been read yet, with the conversions that reading it will apply."""

    file: Path
    offset: int
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    conversion: Callable[[], np.ndarray] | None = None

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
        )

    def regrouped(
        self,
        before: int,
        after: int,
        convert: Callable[[np.ndarray], np.ndarray],
        dtype: np.dtype[Any] = U8.dtype,
    ) -> "Tensor":
        """Stored bytes, with `convert` mapping each `before` of them to `after` values."""
        assert self.conversion is None and self.dtype == U8.dtype

        def in_pieces() -> np.ndarray:
            result = _empty((self.nbytes // before, after), dtype)
            groups = np.empty((_PIECE_BYTES // before, before), np.uint8)
            with self.file.open("rb") as stream:
                for start in range(0, len(result), len(groups)):
                    piece = groups[: len(result) - start]
                    self._fill(piece, stream, start * before)
                    result[start : start + len(piece)] = convert(piece)
            return result

        shape = (*self.shape[:-1], self.shape[-1] // before * after)
        return dataclasses.replace(self, dtype=dtype, shape=shape, conversion=in_pieces)

    def read(self) -> np.ndarray:
        if self.conversion:
            return self.conversion().reshape(self.shape)
        # A memory map would keep every page that was read resident, doubling the peak.
        raw = _empty((self.nbytes,), U8.dtype)
        with self.file.open("rb") as stream:
            self._fill(raw, stream, 0)
        return raw.view(self.dtype).reshape(self.shape)

    def to_device(self) -> jax.Array:
        # JAX would otherwise cut 64-bit values down to 32 bits without a word. Waiting lets go of
        # the host's copy before the next tensor is read.
        with jax.enable_x64(True):
            return jax.device_put(self.read(), may_alias=True).block_until_ready()

    def _fill(self, array: np.ndarray, stream: io.BufferedReader, start: int) -> None:
        stream.seek(self.offset + start)
        if stream.readinto(array.data) != array.nbytes:
            raise self.error("is truncated: the file shrank while it was being read")


def _empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


class Entry(NamedTuple):
    """One item of `load`'s result."""

    name: str
    parts: Mapping[str, Tensor]
    """The stored tensors that it is made of, under their stored names."""
    check: Callable[[], Read]
    """Checks the headers. Only chosen entries are checked, so a caller can leave out bad ones."""


def plain(tensor: Tensor) -> Entry:
    return Entry(tensor.name, {tensor.name: tensor}, lambda: tensor.to_device)


def refused(tensor: Tensor, complaint: str) -> Entry:
    def check() -> Read:
        raise tensor.error(complaint)

    return Entry(tensor.name, {tensor.name: tensor}, check)


def among(tensors: Mapping[str, Tensor], *names: str) -> dict[str, Tensor]:
    return {name: tensors[name] for name in names if name in tensors}


def needed(parts: Mapping[str, Tensor], *names: str) -> list[Tensor]:
    """The named parts of a weight of which at least one part exists."""
    for name in names:
        if name not in parts:
            raise next(iter(parts.values())).error(f"needs {name!r}, which is missing")
    return [parts[name] for name in names]


def quantized(
    format: Format,
    data: Tensor,
    scale: Tensor,
    global_scale: Tensor | None = None,
    *,
    shape: tuple[int, ...] | None = None,
    axis: int = -1,
) -> Read:
    """Checks the parts of a weight that is in `MXArray`'s layout; returns the function to read it.

    By default the weight has the shape that `data` holds.
    """
    assert format.scale is not None
    data, scale = (
        _typed(data, format.storage_dtype, format),
        _typed(scale, format.scale.dtype, format),
    )
    if not data.shape:
        raise data.error(f"is a scalar; expected rows of {format.name}")
    *rows, row_bytes = data.shape
    k, spare_bits = divmod(row_bytes * 8, format.element.bits)
    if spare_bits or scale.shape != (*rows, format.blocks(k)):
        raise data.error(
            f"disagrees with the shape of {scale}: {format.name} has one scale for every "
            f"{format.row_bytes(format.block)} bytes of a row"
        )
    if padding := format.row_bytes(format.blocks(k) * format.block) - row_bytes:
        widths = [(0, 0)] * len(rows) + [(0, padding)]
        data = data.converted((*rows, row_bytes + padding), lambda array: np.pad(array, widths))
    multiplier = None if global_scale is None else _multiplier(global_scale, data)

    def read() -> MXArray:
        scales, elements = scale.to_device(), data.to_device()
        try:
            return MXArray(
                elements,
                scales,
                None if multiplier is None else multiplier.to_device(),
                format=format.name,
                shape=(*rows, k) if shape is None else shape,
                axis=axis,
            )
        except (TypeError, ValueError) as error:
            raise data.error(f"is no valid {format.name} weight: {error}") from error

    return read


def _typed(tensor: Tensor, dtype: np.dtype[Any], format: Format) -> Tensor:
    """`tensor` as `dtype`, which it has already or holds the bytes of."""
    if tensor.dtype not in (dtype, U8.dtype):
        expected = " or ".join(dict.fromkeys([dtype.name, "uint8"]))
        raise tensor.error(f"has the wrong type for {format.name}; expected {expected}")
    return tensor.converted(tensor.shape, lambda array: array.view(dtype), dtype)


def _multiplier(tensor: Tensor, data: Tensor) -> Tensor:
    """A global scale for the whole weight, each expert or each row, with the rank of `data`."""
    shape = tensor.shape + (1,) * (len(data.shape) - len(tensor.shape))
    allowed = (*data.shape[:-1], 1)
    if len(shape) != len(allowed) or any(
        n not in (1, m) for n, m in zip(shape, allowed, strict=True)
    ):
        raise tensor.error(f"is not one global scale for each tensor, expert or row of {data}")
    if tensor.dtype.name not in ("float32", "bfloat16", "float16"):
        raise tensor.error("has the wrong type for a global scale; expected float32")
    return tensor.converted(shape, lambda array: array.astype(np.float32), np.dtype(np.float32))
