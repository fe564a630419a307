"""From the types, shapes and orders of a weight's stored parts to those of an `MXArray`."""

import math
from typing import Any

import numpy as np

from jax_mxmma._checkpoints.tensors import Pending, Tensor
from jax_mxmma._core.formats import E4M3, E8M0, F32, SCALED_FORMATS, U8, WHOLE, Format
from jax_mxmma._ops import leaves

# How many rows and columns share a stored scale.
Block = tuple[int, int]
TENSOR, ROW, TILE = (WHOLE, WHOLE), (1, WHOLE), (128, 128)

# cuBLAS's swizzle: scales are padded to tiles of 128 rows by 4, and in a tile row 32i + j is
# stored as row 4j + i.
SWIZZLE_ROWS, SWIZZLE_COLUMNS, _INTERLEAVE = 128, 4, 4


def quantized(
    format: Format, data: Tensor, scale: Tensor, global_scale: Tensor | None = None
) -> Pending:
    """Checks the parts of a weight in `MXArray`'s layout, with its blocks along the last axis."""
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
    multiplier = [] if global_scale is None else [for_each_row(global_scale, data)]
    parts = zip(format.parts, (data, scale, *multiplier), strict=False)
    bits = tuple(tensor.viewed(part.bits_dtype) for part, tensor in parts)
    return Pending(bits, (*rows, k), format)


def fp8(data: Tensor, scale: Tensor, block: Block, matrices: int = 1) -> Pending:
    """E4M3 elements with a scale for each `block`, in the format that holds them exactly."""
    if data.dtype != E4M3.dtype or len(data.shape) < 2:
        raise data.error("is in an unsupported scheme; expected matrices of float8_e4m3fn")
    if block in (TENSOR, ROW):
        is_shared = math.prod(scale.shape[len(data.shape) - 2 :]) == 1
        if block == ROW and is_shared and data.shape[-2] > 1:
            raise data.error(f"disagrees with the shape of {scale}: expected one for each row")
        name = "fp8_tensor" if is_shared and block == TENSOR else "fp8_row"
        return quantized(SCALED_FORMATS[name], data, for_each_row(scale, data))

    if not all(isinstance(n, int) and n > 0 for n in block):
        raise ValueError(f"the block size is {block}; expected two positive integers")
    if scale.dtype == U8.dtype:
        scale = scale.viewed(E8M0.dtype)
    if block[1] % 128 == 0:
        format, scale = SCALED_FORMATS["fp8_128x128" if block == TILE else "fp8_1x128"], _f32(scale)
    elif block[1] % 32 == 0 and scale.dtype == E8M0.dtype:
        format = SCALED_FORMATS["mxfp8_e4m3"]
    else:
        raise data.error(
            f"is in an unsupported scheme: FP8 in blocks of {list(block)} with {scale}; expected "
            "blocks that are a multiple of 128 long, or of 32 with E8M0 scales"
        )
    return quantized(format, data, repeated(scale, data, block, format, matrices))


def repeated(
    scale: Tensor, data: Tensor, block: Block, format: Format, matrices: int = 1
) -> Tensor:
    """A scale for each `block` as one for each of `format`'s smaller ones.

    The rows may be those of several equal `matrices`, each of which starts a new block.
    """
    *stack, n, k = *data.shape[:-1], data.shape[-1] * 8 // format.element.bits
    height = max(n // matrices, 1)
    each, across = -(-height // block[0]), -(-k // block[1])
    down = each * (n // height)
    # ModelOpt keeps the axes that it reduced.
    if scale.shape not in ((*stack, down, across), (*stack, down, 1, across, 1)):
        raise data.error(
            f"disagrees with the shape of {scale}: expected {[*stack, down, across]} for blocks "
            f"of {list(block)}"
        )

    def repeat(array: np.ndarray) -> np.ndarray:
        grids = array.reshape(*stack, n // height, each, across)
        return leaves.repeated(grids, block, format, (*grids.shape[:-2], height, k)).copy()

    return scale.converted((*stack, n, format.blocks(k)), repeat)


def for_each_row(scale: Tensor, data: Tensor) -> Tensor:
    """One float32 for each row of `data`, from one for the tensor, each expert or each row."""
    shape, full = scale.shape + (1,) * (len(data.shape) - len(scale.shape)), (*data.shape[:-1], 1)
    if len(shape) != len(full) or any(n not in (1, m) for n, m in zip(shape, full, strict=True)):
        raise scale.error(f"is not one global scale for each tensor, expert or row of {data}")
    return _f32(scale).converted(full, lambda x: np.broadcast_to(x.reshape(shape), full).copy())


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


def _f32(scale: Tensor) -> Tensor:
    if scale.dtype not in leaves.FLOAT_SCALE_DTYPES:
        expected = ", ".join(dtype.name for dtype in leaves.FLOAT_SCALE_DTYPES)
        raise scale.error(f"has the wrong type for this scale; expected one of {expected}")
    return scale.converted(scale.shape, lambda array: array.astype(np.float32), F32.dtype)
