"""FP8 with a scale for each block of any shape: packed if a format holds it, or else expanded."""

import math
from collections.abc import Sequence

import numpy as np

from jax_mxmma._checkpoints.layouts import as_float32, for_each_row, quantized
from jax_mxmma._checkpoints.tensors import Pending, Tensor, aligned, as_array
from jax_mxmma._core.formats import E4M3, E5M2, E8M0, F32, SCALED_FORMATS, U8, WHOLE

# How many rows and columns share a stored scale.
Block = tuple[int, int]
TENSOR, ROW, TILE = (WHOLE, WHOLE), (1, WHOLE), (128, 128)

_MX = {E4M3.dtype: SCALED_FORMATS["mxfp8_e4m3"], E5M2.dtype: SCALED_FORMATS["mxfp8_e5m2"]}


def is_fp8(data: Tensor) -> bool:
    return data.dtype.name.startswith("float8") and data.dtype != E8M0.dtype


def fp8(data: Tensor, scale: Tensor, block: Block, heights: Sequence[int] = ()) -> Pending:
    """`heights` are those of the matrices joined in `data`, if each has a grid of its own."""
    if not is_fp8(data) or len(data.shape) < 2:
        raise data.error("is in an unsupported scheme; expected matrices of 8-bit floats")
    if block in (TENSOR, ROW):
        is_shared = math.prod(scale.shape[len(data.shape) - 2 :]) == 1
        if block == ROW and is_shared and data.shape[-2] > 1:
            raise data.error(f"disagrees with the shape of {scale}: expected one for each row")
        name = "fp8_tensor" if is_shared and block == TENSOR else "fp8_row"
        return _by_row(name, data, for_each_row(scale, data))

    check_block(block)
    if scale.dtype == U8.dtype:
        scale = scale.viewed(E8M0.dtype)
    (*_, k), width = data.shape, block[1]
    if data.dtype == E4M3.dtype and width % TILE[1] == 0:
        format = SCALED_FORMATS["fp8_128x128" if block == TILE else "fp8_1x128"]
        scale = repeated(as_float32(scale), data, k, block, format.block, heights)
        return quantized(format, data, scale)
    rows = repeated(as_float32(scale), data, k, block, width, heights)
    if (mx := _MX.get(data.dtype)) and width % mx.block == 0 and _are_powers_of_two(scale):
        scale = scale.converted(scale.shape, lambda x: x.astype(E8M0.dtype), E8M0.dtype)
        return quantized(mx, data, repeated(scale, data, k, block, mx.block, heights))
    return _by_row("fp8_row", data, rows) if 0 < k <= width else _expanded(data, rows, width)


def check_block(block: Block) -> None:
    if not all(isinstance(n, int) and n > 0 for n in block):
        raise ValueError(f"the block size is {block}; expected two positive integers")


def block_heights(heights: Sequence[int], height: int) -> list[int]:
    """How many rows each row of scales is for, where each of `heights` starts a new block."""
    return [min(height, n - start) for n in heights for start in range(0, n, height)]


def repeated(
    scale: Tensor, data: Tensor, k: int, block: Block, run: int, heights: Sequence[int] = ()
) -> Tensor:
    """A scale for each `block` as one for each `run` of elements, in every row of `k`."""
    *stack, n, _ = data.shape
    counts = block_heights(heights or [n], block[0]) if block[0] > 1 else None
    down, across = n if counts is None else len(counts), -(-k // block[1])
    # ModelOpt keeps the axes that it reduced.
    if scale.shape not in ((*stack, down, across), (*stack, down, 1, across, 1)):
        raise data.error(
            f"disagrees with the shape of {scale}: expected {[*stack, down, across]} for blocks "
            f"of {list(block)}"
        )
    runs = -(-k // run)

    def repeat(array: np.ndarray) -> np.ndarray:
        grid = array.reshape(*stack, down, across)
        return grid.repeat(min(block[1] // run, runs), -1)[..., :runs].repeat(counts or 1, -2)

    return scale.converted((*stack, n, runs), repeat)


def _are_powers_of_two(scale: Tensor) -> bool:
    if scale.dtype == E8M0.dtype:
        return True
    fractions, exponents = np.frexp(as_float32(scale).read())
    return bool(np.all((fractions == 0.5) & (exponents > F32.min_exponent)))


def _by_row(format: str, data: Tensor, scale: Tensor) -> Pending:
    if data.dtype == E4M3.dtype:
        return quantized(SCALED_FORMATS[format], data, scale)
    return _expanded(data, scale, data.shape[-1])


def _expanded(data: Tensor, scale: Tensor, width: int) -> Pending:
    """float32 values, from a scale for every `width` elements of a row."""

    def expand(elements: np.ndarray) -> np.ndarray:
        result, scales = aligned(data.shape, F32.dtype), scale.read()
        result[...] = elements
        for column in range(scales.shape[-1]):
            result[..., column * width : (column + 1) * width] *= scales[..., column, None]
        return result

    return as_array(data.converted(data.shape, expand, F32.dtype))
