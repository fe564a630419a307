"""One tile of a buffer in global memory. Past the edges, loads give zeros and stores do nothing."""

import functools
import math
import operator

from jax_mxmma._core.problem import Buffer, UnsupportedError
from jax_mxmma._rocm.hardware.chips import SPAN_LIMIT, Chip
from jax_mxmma._rocm.ir import emit, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.quantizer.tiling import VECTOR_BYTES


class Window:
    """A tile's descriptor starts at its corner, so offsets fit 32 bits in any buffer."""

    def __init__(
        self,
        chip: Chip,
        buffer: Buffer,
        pointer: Value,
        matrix: Int,
        index: tuple[Int, Int],
        extents: tuple[int, int],
    ) -> None:
        """Each matrix is cut into tiles of `extents`, in rows and bytes, and this is at `index`."""
        sizes = rows, self._row_bytes = buffer.shape[-2], buffer.row_bytes
        span = (min(rows, extents[0]) - 1) * self._row_bytes + min(self._row_bytes, extents[1])
        if span >= SPAN_LIMIT:
            raise UnsupportedError(
                f"{buffer.name} has rows of {self._row_bytes} bytes; a quantising kernel needs "
                f"{min(rows, extents[0])} of them to span less than 2 GiB"
            )
        row = emit.widen(matrix) * rows + emit.widen(index[0]) * extents[0]
        corner = emit.offset(pointer, row * self._row_bytes + emit.widen(index[1]) * extents[1])
        self._descriptor = tile.Descriptor.at(corner, span, chip.buffer_flags)
        self._limits = [_limit(*axis) for axis in zip(index, extents, sizes, strict=True)]
        self.extents = extents
        # No access is wider, so that none straddles the end of a row.
        self.granule = math.gcd(VECTOR_BYTES, self._row_bytes, extents[1])

    def load(self, row: Int, byte: Int, size: int) -> Value:
        step = math.gcd(size, self.granule)
        offsets = [self._offset(row, byte + at) for at in range(0, size, step)]
        pieces = [self._descriptor.load(step, offset, 0) for offset in offsets]
        return emit.bitcast(emit.concatenate(pieces), emit.bytes_type(size))

    def store(self, value: Value, row: Int, byte: Int, only: Value | None = None) -> None:
        """Takes one integer, or a vector of words."""
        parts = value.length // math.gcd(value.length, self.granule // 4)
        for index in range(parts):
            piece = emit.part(value, index, parts)
            self._descriptor.store(piece, self._offset(row, byte + index * 4 * piece.length, only))

    def _offset(self, row: Int, byte: Int, only: Value | None = None) -> Value:
        offset = emit.constant(row * (self._row_bytes % 2**32) + byte)
        limits = zip((row, byte), self._limits, strict=True)
        tests = [emit.less(at, limit) for at, limit in limits if limit is not None]
        if tests := tests + ([only] if only else []):
            return emit.select(functools.reduce(operator.and_, tests), offset, tile.MASKED)
        return offset


def _limit(index: Int, extent: int, size: int) -> Int | None:
    """How much of tile `index` exists along one axis, unless every tile is whole."""
    whole, rest = divmod(size, extent)
    if not rest:
        return None
    return emit.select(emit.less(index, whole), extent, rest) if whole else rest
