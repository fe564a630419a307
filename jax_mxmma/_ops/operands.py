"""Reads arrays as the operands of a product: their formats, and the length that they share."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_mxmma._core.formats import (
    E8M0,
    PLAIN_FORMATS,
    SCALED_FORMATS,
    U8,
    Format,
    scaled_format,
)
from jax_mxmma._core.messages import either
from jax_mxmma._core.rounding import Rounding
from jax_mxmma._ops import across, checks, leaves
from jax_mxmma._ops.mxarray import AnyArray, MXArray, check_leaves, format_of, parts_of
from jax_mxmma._rules.multiply import Choices, Sizes, multiply
from jax_mxmma._rules.operand import Operand
from jax_mxmma._rules.product import Options

# Bytes with no scale are far more likely to be packed data whose scale was forgotten.
_PLAIN_DTYPES = [format.element.dtype for format in PLAIN_FORMATS.values() if format.element != U8]
_FLOAT_DTYPES = [x.element.dtype for x in PLAIN_FORMATS.values() if not x.is_plain_integer]


@dataclasses.dataclass(frozen=True)
class Argument:
    """A checked operand, as the caller gave it."""

    operand: Operand
    # Every K that it could stand for: stored data does not say how much of it is padding.
    lengths: range
    rounding: Rounding | None = None


def multiply_arguments(
    left: Argument,
    right: Argument,
    dtype: DTypeLike | None,
    implementation: str | None = None,
    config: object = None,
    bias: object = None,
    routing: Sizes | Choices | None = None,
) -> jax.Array:
    """Checks that the arguments of a public call go together, and multiplies them."""
    formats = left.operand.format, right.operand.format
    if formats[0].is_plain_integer != formats[1].is_plain_integer:
        raise TypeError(
            f"a is {formats[0]} and b is {formats[1]}; expected plain integers on both sides "
            "or on neither (mxint8 needs its scale)"
        )
    if not set(left.lengths) & set(right.lengths):
        raise ValueError(
            f"a ({formats[0]}) has K={left.lengths[-1]} and b ({formats[1]}) has "
            f"K={right.lengths[-1]}; expected the same K, as the last axis of both"
        )
    if routing is None:
        checks.batches_broadcast(left.operand.data, right.operand.data)
    checks.backend(implementation, config)
    options = Options(
        checks.result_element(dtype, formats[0].is_plain_integer), implementation, config
    )
    k, roundings = min(left.lengths[-1], right.lengths[-1]), (left.rounding, right.rounding)
    bias = None if bias is None else _read_bias(bias, left.operand, right.operand, routing)
    return multiply(left.operand, right.operand, bias, None, k, roundings, options, routing)


def _read_bias(bias: object, a: Operand, b: Operand, routing: Sizes | Choices | None) -> jax.Array:
    """The bias as one row: `[..., 1, N]`."""
    bias = checks.array("bias", bias)
    if a.format.is_plain_integer:
        checks.dtype_in("bias", bias, [np.int32], ", as the operands are integers")
    else:
        checks.wide_float("bias", bias)
    if routing is not None:
        groups, n = b.data.shape[:2]
        if bias.shape not in ((groups, n), (1, n), (n,)):
            raise ValueError(
                f"bias has shape {bias.shape}; expected {(groups, n)}, one value for each row of "
                f"b, or {(n,)} for all its matrices"
            )
        return bias.reshape(math.prod(bias.shape[:-1]), 1, n)
    batch, n = np.broadcast_shapes(a.data.shape[:-2], b.data.shape[:-2]), b.data.shape[-2]
    pairs = zip(bias.shape[-2::-1], batch[::-1], strict=False)
    if bias.shape[-1:] != (n,) or any(x != y and 1 not in (x, y) for x, y in pairs):
        raise ValueError(
            f"bias has shape {bias.shape}; expected {n} values, one for each row of b, after any "
            f"leading dimensions that broadcast with {batch}"
        )
    return bias[..., None, :]


def read(
    name: str, x: Any, scale: Any = None, format_name: object = None, inner_axes: int = 0
) -> Argument:
    """One side of a product: an `MXArray`, a plain array, or elements and their scales.

    Serving gives a `Rounding` as the format of a plain array.
    """
    if isinstance(format_name, Rounding):
        return dataclasses.replace(read(name, x), rounding=format_name)
    named = None if format_name is None else scaled_format(format_name, f"{name}_format")
    if isinstance(x, MXArray):
        return _read_quantised(name, x, scale, named, inner_axes)
    data = checks.array(name, x, min_ndim=2)
    k = data.shape[-1]
    if scale is None:
        if named:
            checks.wide_float(name, data, f" to quantise as {named}, since {name}_scale is None")
        checks.dtype_in(name, data, _PLAIN_DTYPES, f", since {name}_scale is None")
        return Argument(Operand.plain(data), range(k, k + 1), Rounding(named) if named else None)
    scale = checks.array(f"{name}_scale", scale)
    format = (named or _infer_format(name, data, scale)).with_scales(scale.dtype)
    if format.zero:
        raise TypeError(
            f"{name} is a plain array; expected an MXArray, which holds the zero points or offsets "
            f"of {format.family}"
        )
    checks.dtype_in(name, data, _data_dtypes(format), f" for {format}")
    k = Operand(data, format).length
    if format.has_float_scale:
        scale = leaves.float_scale(f"{name}_scale", scale, format, (*data.shape[:-1], k))
    else:
        _check_blocks(name, data, scale, format, k)
    unit = format.padding_unit if k and k % format.padding_unit == 0 else 1
    operand = Operand(leaves.untyped(data), format, leaves.untyped(scale))
    return Argument(operand, range(k - unit + 1, k + 1))


def _read_quantised(
    name: str, q: MXArray, scale: object, named: Format | None, inner_axes: int
) -> Argument:
    if scale is not None:
        raise TypeError(f"{name}_scale was given; expected None, since {name} is an MXArray")
    if named and named.name not in (q.format, format_of(q).name):
        raise ValueError(f"{name}_format is {named}; expected None or {q.format}, as {name} is {q}")
    if q.ndim < 2 or q.blocked_axes != (q.ndim - 1,):
        raise ValueError(f"{name} is {q}; expected at least 2 dimensions, blocked along the last")
    check_leaves(name, q)
    k = q.shape[-1]
    return Argument(
        Operand(format=format_of(q), inner_axes=inner_axes, **parts_of(q)), range(k, k + 1)
    )


def _infer_format(name: str, data: jax.Array, scale: jax.Array) -> Format:
    formats = [format for format in SCALED_FORMATS.values() if not format.has_float_scale]
    dtypes = [dtype for format in formats for dtype in _data_dtypes(format)]
    checks.dtype_in(name, data, dtypes, f", since {name}_scale is not None")
    formats = [format for format in formats if data.dtype in _data_dtypes(format)]
    dtypes = [format.scale.dtype for format in formats if format.scale]
    wide = (x for x in SCALED_FORMATS.values() if x.has_float_scale and not x.zero)
    named = [x.name for x in wide if data.dtype in (x.storage_dtype, x.element.dtype)]
    hint = f", unless {name}_format is {either(named)}" if named else ""
    checks.dtype_in(f"{name}_scale", scale, [*dtypes, np.uint8], f" for {data.dtype} data{hint}")
    scale_dtype = E8M0.dtype if scale.dtype == np.uint8 else scale.dtype
    formats = [format for format in formats if format.scale and format.scale.dtype == scale_dtype]
    if len(formats) == 1:
        return formats[0]
    size, blocks = data.shape[-1], scale.shape[-1] if scale.ndim else 0
    fits = [format for format in formats if size == blocks * format.row_bytes(format.block)]
    if len(fits) == 1 or (fits and size == 0):
        return fits[0]
    if fits:
        raise ValueError(
            f"{name} is ambiguous: {size} bytes for {blocks} scales could be "
            f"{either(list(map(str, fits)))}; expected {name}_format to say which"
        )
    sizes = sorted({format.row_bytes(format.block) for format in formats})
    raise ValueError(
        f"{name}_scale has shape {scale.shape} for {name} of shape {data.shape}; expected a scale "
        f"for every {either(list(map(str, sizes)))} bytes of a row, or {name}_format"
    )


def _check_blocks(name: str, data: jax.Array, scale: jax.Array, format: Format, k: int) -> None:
    checks.dtype_in(f"{name}_scale", scale, [format.parts[1].dtype, np.uint8], f" for {format}")
    block_bytes = format.row_bytes(format.padding_unit)
    if format.is_packed and data.dtype == np.uint8 and data.shape[-1] % block_bytes:
        raise ValueError(
            f"{name} has {data.shape[-1]} bytes in a row; expected whole {format} blocks of "
            f"{block_bytes} bytes"
        )
    expected = (*data.shape[:-1], format.blocks(k))
    if scale.shape != expected:
        raise ValueError(
            f"{name}_scale has shape {scale.shape}; expected {expected}, one scale for every "
            f"{format.block} of the {k} {format} elements in a row of {name}"
        )


def _data_dtypes(format: Format) -> list[DTypeLike]:
    # JAX 0.10 cannot hold FP6 elements, so those come as bytes alone.
    return [format.element.dtype, np.uint8] if format.element.bits in (4, 8) else [np.uint8]


def _matmul(a: Any, b: Any) -> jax.Array:
    """`a @ b` by NumPy's rules, where at least one is an `MXArray`."""
    a, b = (x if isinstance(x, MXArray) else checks.array("an operand of @", x, 1) for x in (a, b))
    for side, x in (("left", a), ("right", b)):
        if isinstance(x, MXArray) and x.blocked_axes not in ((x.ndim - 1,), (x.ndim - 2,)):
            raise ValueError(
                f"the {side} operand of @ is {x}; expected it to be blocked along one of its last "
                "two axes. Transpose it, or call dot_general"
            )
    plain = [x.dtype for x in (a, b) if not isinstance(x, MXArray) and x.dtype.itemsize > 1]
    left, right = a[None] if a.ndim == 1 else a, b[None].mT if b.ndim == 1 else b
    dtype = next(iter(plain), None)
    if across.has_blocked_columns(right):
        out = _across(left, right, dtype, a, b)
    elif across.has_blocked_columns(left.mT):
        out = _across(right.mT, left.mT, dtype, a, b).mT
    else:
        out = multiply_arguments(read("a", left), read("b", right.mT), dtype)
    return jnp.squeeze(out, [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])


def _across(x: AnyArray, q: MXArray, dtype: DTypeLike | None, *given: AnyArray) -> jax.Array:
    """`x @ q`. Errors speak of the operands as they were `given`."""
    if not isinstance(x, MXArray):
        checks.dtype_in("an operand of @", x, _FLOAT_DTYPES)
    pairs = zip(x.shape[-3::-1], q.shape[-3::-1], strict=False)
    if x.shape[-1] != q.shape[-2] or any(i != j and 1 not in (i, j) for i, j in pairs):
        raise ValueError(
            f"the operands of @ have shapes {given[0].shape} and {given[1].shape}; expected "
            "[..., M, K] and [..., K, N], with leading dimensions that broadcast"
        )
    return across.multiply(x, q, Options(checks.result_element(dtype)))


MXArray.__matmul__ = _matmul
MXArray.__rmatmul__ = lambda q, other: _matmul(other, q)
