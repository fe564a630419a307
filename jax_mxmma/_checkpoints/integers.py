"""Integer codes with a scale for each group: packed if a format holds them, or else expanded."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jax_mxmma._checkpoints import bit_strings
from jax_mxmma._checkpoints.layouts import quantized
from jax_mxmma._checkpoints.tensors import PIECE_BYTES, Pending, Tensor, aligned, as_array
from jax_mxmma._core.formats import F32, INTEGER_FORMATS, U8, WHOLE, WIDE_FLOATS, Format

_BLOCKS = sorted({format.block for format in INTEGER_FORMATS.values()} - {WHOLE}, reverse=True)


def check_scheme(bits: int, group: int) -> None:
    if type(bits) is not int or type(group) is not int or not 1 <= bits <= 8 or group < 0:
        raise ValueError(f"bits is {bits!r} and group_size is {group!r}")


def check_shape(part: Tensor, shape: Sequence[int], data: Tensor, scheme: str) -> None:
    if part.shape != tuple(shape):
        raise data.error(f"disagrees with the shape of {part}: expected {list(shape)} for {scheme}")


def group_count(k: int, group: int) -> int:
    return 1 if group == WHOLE else -(-k // group)


def described(bits: int, group: int) -> str:
    return f"{bits} bits " + ("by row" if group == WHOLE else f"in groups of {group}")


@dataclasses.dataclass(frozen=True)
class Integers:
    """A weight as every producer's comes down to: `scale * (code - zero) + offset`.

    Attributes:
      data: for each row, a little-endian string of `k` unsigned codes, which may go on after them.
      group: how many neighbours share a scale.
      zero: a zero point for each scale. With neither it nor `offset`, it is the middle code.
      order: the group of each input, if the file lists them.
    """

    data: Tensor
    k: int
    bits: int
    group: int
    scale: Tensor
    zero: Tensor | None = None
    offset: Tensor | None = None
    order: Tensor | None = None

    def checked(self) -> Pending:
        shape = (*self.data.shape[:-1], group_count(self.k, self.group))
        for part in filter(None, (self.scale, self.zero, self.offset)):
            check_shape(part, shape, self.data, described(self.bits, self.group))
            if part is not self.zero and part.dtype not in [x.dtype for x in WIDE_FLOATS]:
                raise part.error("has the wrong type; expected float32, bfloat16 or float16")
        format = self._format() if self._is_in_order() else None
        return self._packed(format) if format else as_array(self._expanded())

    @property
    def _middle(self) -> int:
        """The code that stands for zero in every group, if they have no zero points."""
        return 0 if self.zero or self.offset else 1 << self.bits - 1

    def _groups(self) -> np.ndarray:
        return np.arange(self.k) // (self.group or self.k)

    def _is_in_order(self) -> bool:
        if self.order is None:
            return True
        check_shape(self.order, [self.k], self.data, "the group of each input")
        order, count = self.order.read(), self.scale.shape[-1]
        if order.dtype.kind not in "iu" or np.any((order < 0) | (order >= count)):
            raise self.order.error(f"holds {order}; expected groups from 0 to {count - 1}")
        return np.array_equal(order, self._groups())

    def _format(self) -> Format | None:
        """The smallest format that holds every value."""
        block = next((x for x in _BLOCKS if self.group % x == 0), None)
        if self.group not in _BLOCKS and self.scale.shape[-1] == 1:
            block = WHOLE
        zero = self.zero or self.offset
        wanted = (4 if self.bits <= 4 else 8, block, self.scale.dtype, zero and zero.dtype)
        for x in INTEGER_FORMATS.values():
            if (x.element.bits, x.block, x.parts[1].dtype, x.zero and x.zero.dtype) == wanted:
                return x
        return None

    def _packed(self, format: Format) -> Pending:
        columns = format.columns(format.stored_length(self.k))

        def signed(rows: np.ndarray) -> np.ndarray:
            # Taking away the middle code turns over the top bit.
            rows ^= 0x88 if self.bits == 4 else 0x80
            return rows

        def repacked(rows: np.ndarray) -> np.ndarray:
            codes = bit_strings.unpacked(rows, self.bits, self.k) - self._middle
            return bit_strings.paired(codes) if format.is_packed else codes

        data, length = self.data, self.data.shape[-1]
        if self.bits != format.element.bits or self.k * self.bits != length * 8:
            data = data.regrouped(length, columns, repacked)
        elif self._middle:
            data = data.row_wise(columns, signed)
        parts = [x for x in (self.scale, self.zero, self.offset) if x]
        if format.block not in (WHOLE, self.group):
            times, blocks = self.group // format.block, format.blocks(self.k)
            times = min(times, blocks)
            parts = [x.row_wise(blocks, lambda x: x.repeat(times, -1)[..., :blocks]) for x in parts]
        return quantized(format, data, *parts)._replace(shape=(*data.shape[:-1], self.k))

    def _expanded(self) -> Tensor:
        def expand(raw: np.ndarray) -> np.ndarray:
            rows = raw.reshape(-1, raw.shape[-1])
            groups = self.order.read() if self.order else self._groups()
            parts = {np.subtract: self.zero, np.multiply: self.scale, np.add: self.offset}
            steps = {f: x.read().reshape(len(rows), x.shape[-1]) for f, x in parts.items() if x}
            result, height = aligned((len(rows), self.k), F32.dtype), PIECE_BYTES // 4 // self.k + 1
            for start in range(0, len(rows), height):
                piece = slice(start, start + height)
                values = result[piece]
                values[...] = bit_strings.unpacked(rows[piece], self.bits, self.k)
                values -= self._middle
                for apply, part in steps.items():
                    apply(values, part[piece].astype(np.float32).take(groups, 1), values)
            return result

        return self.data.converted((*self.data.shape[:-1], self.k), expand, F32.dtype)


def as_bytes(words: Tensor) -> Tensor:
    return words.viewed(U8.dtype, (*words.shape[:-1], words.shape[-1] * words.dtype.itemsize))
