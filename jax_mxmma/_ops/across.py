"""Products that contract the rows of an `MXArray`, and so run across its blocks."""

from typing import TypeGuard

import jax

from jax_mxmma._ops.mxarray import AnyArray, MXArray, check_leaves, format_of, parts_of
from jax_mxmma._ops.quantize import dequantize
from jax_mxmma._rules.multiply import Sizes, multiply_across
from jax_mxmma._rules.operand import Operand
from jax_mxmma._rules.product import Options


def has_blocked_columns(x: AnyArray) -> TypeGuard[MXArray]:
    return isinstance(x, MXArray) and x.ndim > 1 and x.blocked_axes == (x.ndim - 1,)


def multiply(
    x: AnyArray, q: MXArray, options: Options, routing: Sizes | None = None, inner_axes: int = 0
) -> jax.Array:
    """`[..., M, N] @ [..., N, K]`, where `q` is blocked along K. Only `q` is read packed."""
    check_leaves("an operand", q)
    rows = dequantize(x, "float32") if isinstance(x, MXArray) else x
    # Each FP8 value is exact in bfloat16.
    rows = rows.astype("bfloat16") if rows.dtype.itemsize == 1 else rows
    b = Operand(format=format_of(q), inner_axes=inner_axes, **parts_of(q))
    return multiply_across(rows, b, q.shape[-1], options, routing)
