"""Float32 scales as checkpoints store them: in any float type, and not repeated for each row."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_mxmma._core.formats import E8M0, WHOLE, WIDE_FLOATS, Format
from jax_mxmma._core.messages import either
from jax_mxmma._core.problem import Shape
from jax_mxmma._ops import checks

_DTYPES = [element.dtype for element in (*WIDE_FLOATS, E8M0)]


def for_each_row(name: str, scale: Any, format: Format, shape: Shape) -> Any:
    """`scale` as an `MXArray` holds it, for elements of `shape` that are blocked along its end."""
    checks.dtype_in(name, scale, _DTYPES, f" for {format}")
    *rows, k = shape
    full, scale = (*rows, format.blocks(k)), scale.astype(np.float32)
    if scale.shape == full:
        return scale
    shapes: list[Shape] = []
    if format.block_rows == WHOLE:
        stack = tuple(rows[:-1])
        shapes = [(*stack, 1, 1)[-len(full) :], (*stack, 1), stack]
        shapes += [(1,), ()]
    elif format.block == WHOLE:
        shapes = [tuple(rows)]
    elif format.block_rows > 1 and rows:
        shapes = [(*rows[:-1], -(-rows[-1] // format.block_rows), full[-1])]
    if scale.shape not in shapes:
        expected = either([*map(str, dict.fromkeys([full, *shapes]))])
        raise ValueError(
            f"{name} has shape {scale.shape}; expected {expected} for {format} elements of shape "
            f"{shape}"
        )
    if format.block != WHOLE:
        return jnp.repeat(scale, format.block_rows, -2)[..., : rows[-1], :]
    return jnp.broadcast_to(scale.reshape(scale.shape + (1,) * (len(full) - scale.ndim)), full)
