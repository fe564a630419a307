"""From the types, shapes and orders of a weight's stored parts to those of an `MXArray`."""

import math
from typing import Any

import numpy as np

from jax_mxmma._checkpoints.tensors import Pending, Tensor
from jax_mxmma._core.formats import F32, U8, Format
from jax_mxmma._ops import leaves

# cuBLAS's swizzle: scales are padded to tiles of 128 rows by 4, and in a tile row 32i + j is
# stored as row 4j + i.
SWIZZLE_ROWS, SWIZZLE_COLUMNS, _INTERLEAVE = 128, 4, 4


def quantized(format: Format, data: Tensor, scale: Tensor, third: Tensor | None = None) -> Pending:
    """Checks the parts of a weight in `MXArray`'s layout, with its blocks along the last axis.

    `third` is the global scale, or else the zero points or offsets of a format that has them.
    """
    data, scale = (
        _typed(x, part.dtype, format) for x, part in zip((data, scale), format.parts, strict=False)
    )
    if not data.shape:
        raise data.error(f"is a scalar; expected rows of {format.name}")
    *rows, row_bytes = data.shape
    k, spare_bits = divmod(row_bytes * 8, format.element.bits)
    if spare_bits or scale.shape != (*rows, format.blocks(k)):
        run = f"{format.row_bytes(format.block)} bytes of a row" if format.block else "row"
        raise data.error(
            f"disagrees with the shape of {scale}: {format.name} has one scale for every {run}"
        )
    if padding := format.row_bytes(format.stored_length(k)) - row_bytes:
        widths = [(0, 0)] * len(rows) + [(0, padding)]
        data = data.converted((*rows, row_bytes + padding), lambda array: np.pad(array, widths))
    if third and not format.zero:
        if not format.has_global_scale:
            raise third.error(f"belongs to an unsupported scheme; {format.name} has no such scale")
        third = for_each_row(third, data)
    parts = zip(format.parts, filter(None, (data, scale, third)), strict=False)
    bits = tuple(tensor.viewed(part.bits_dtype) for part, tensor in parts)
    return Pending(bits, (*rows, k), format)


def for_each_row(scale: Tensor, data: Tensor) -> Tensor:
    """One float32 for each row of `data`, from one for the tensor, each expert or each row."""
    return as_float32(spread(scale, data))


def spread(scale: Tensor, data: Tensor) -> Tensor:
    """As `for_each_row`, in the type that `scale` has."""
    shape, full = scale.shape + (1,) * (len(data.shape) - len(scale.shape)), (*data.shape[:-1], 1)
    if len(shape) != len(full) or any(n not in (1, m) for n, m in zip(shape, full, strict=True)):
        raise scale.error(f"is not one global scale for each tensor, expert or row of {data}")
    return scale.converted(full, lambda x: np.broadcast_to(x.reshape(shape), full).copy())


def unswizzled(scale: Tensor, data: Tensor, columns: int) -> Tensor:
    rows = math.prod(data.shape[:-1])  # torchao swizzles stacked experts as one tall matrix.
    down, across = -(-rows // SWIZZLE_ROWS), -(-columns // SWIZZLE_COLUMNS)
    padded = (down * SWIZZLE_ROWS, across * SWIZZLE_COLUMNS)
    if math.prod(scale.shape) != math.prod(padded):
        raise data.error(
            f"disagrees with the shape of {scale}: expected {math.prod(padded)} swizzled scales"
        )

    def unswizzle(array: np.ndarray) -> np.ndarray:
        tile = (SWIZZLE_ROWS // _INTERLEAVE, _INTERLEAVE, SWIZZLE_COLUMNS)
        tiles = array.reshape(down, across, *tile)
        return tiles.transpose(0, 3, 2, 1, 4).reshape(padded)[:rows, :columns]

    return scale.converted((*data.shape[:-1], columns), unswizzle)


def pack_six_bits(codes: np.ndarray) -> np.ndarray:
    """Packs rows of four codes into rows of three bytes."""
    a, b, c, d = (codes & 0x3F).T
    return np.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], axis=1)


def _typed(tensor: Tensor, dtype: np.dtype[Any], format: Format) -> Tensor:
    """`tensor` as `dtype`, which it has already or holds the bytes of."""
    allowed = [dtype, U8.dtype] if dtype.itemsize == 1 else [dtype]
    if tensor.dtype not in allowed:
        expected = " or ".join(dict.fromkeys(x.name for x in allowed))
        raise tensor.error(f"has the wrong type for {format.name}; expected {expected}")
    return tensor.viewed(dtype)


def as_float32(scale: Tensor) -> Tensor:
    if scale.dtype not in leaves.FLOAT_SCALE_DTYPES:
        expected = ", ".join(dtype.name for dtype in leaves.FLOAT_SCALE_DTYPES)
        raise scale.error(f"has the wrong type for this scale; expected one of {expected}")
    return scale.converted(scale.shape, lambda array: array.astype(np.float32), F32.dtype)
