"""Random operands in any format, and their values, worked out without the code under test."""

from typing import Any

import numpy as np

from jax_mxmma._core.formats import Format
from jax_mxmma._ops.mxarray import MXArray


def random_operand(
    rng: np.random.Generator, format: Format, shape: tuple[int, ...], size: float = 1
) -> tuple[np.ndarray | MXArray, np.ndarray | None, np.ndarray]:
    """Data, scales that differ in every block, and the values that they stand for.

    Wide elements, or else the scales, are about `size`. Data with a zero comes as one `MXArray`,
    which holds its scales too.
    """
    element = format.element
    if element.bits > 8:
        elements = rng.normal(0, size, shape).astype(element.dtype)
    else:
        finite = np.flatnonzero(np.isfinite(element.values())).astype(np.uint8)
        elements = rng.choice(finite, shape).view(element.dtype)
    values = elements.astype(np.float64) * 2.0**format.shift
    if format.scale is None:
        return elements, None, values
    *rows, k = shape
    scale = rng.uniform(size / 20, size * 20, (*rows, format.blocks(k))).astype(format.scale.dtype)
    data = pack(elements.view(np.uint8), element.bits)

    def for_each(x: np.ndarray) -> np.ndarray:
        return np.repeat(x.astype(np.float64), format.block or k, -1)[..., :k]

    values *= for_each(scale)
    if format.zero is None:
        return data, scale, values
    zero = rng.integers(1 << element.bits, size=scale.shape).astype(format.zero.dtype)
    if format.has_offset:
        zero *= -scale
    values += for_each(zero) if format.has_offset else -for_each(zero) * for_each(scale)
    part: dict[str, Any] = {format.parts[2].name: zero}
    return MXArray(data, scale, format=format.family, shape=shape, **part), None, values


def random_array(
    rng: np.random.Generator, format: Format, shape: tuple[int, ...]
) -> tuple[MXArray, np.ndarray]:
    """The same as one `MXArray`, with a global scale if the format has one."""
    data, scale, values = random_operand(rng, format, shape)
    if isinstance(data, MXArray):
        return data, values
    factor = np.float32(0.375) if format.name == "nvfp4" else None
    return MXArray(data, scale, factor, format=format.family, shape=shape), values * (factor or 1)


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    stream = np.unpackbits(codes.astype(np.uint8)[..., None], -1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(*codes.shape[:-1], -1), -1, bitorder="little")
