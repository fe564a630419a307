"""Reads arrays as the operands of a product: their formats, and the length that they share."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jax_mxmma._core.formats import (
    E4M3,
    E8M0,
    PLAIN_FORMATS,
    SCALED_FORMATS,
    U8,
    Format,
    scaled_format,
)
from jax_mxmma._core.messages import either
from jax_mxmma._core.rounding import Rounding
from jax_mxmma._ops import checks, float_scales
from jax_mxmma._rules.multiply import Choices, Sizes, multiply
from jax_mxmma._rules.operand import Operand
from jax_mxmma._rules.product import Options

# Bytes with no scale are far more likely to be packed data whose scale was forgotten.
_PLAIN_DTYPES = [format.element.dtype for format in PLAIN_FORMATS.values() if format.element != U8]


@dataclasses.dataclass(frozen=True)
class Argument:
    """A checked operand, as the caller gave it."""

    operand: Operand
    # Every K that it could stand for: stored data does not say how much of it is padding.
    lengths: range
    rounding: Rounding | None = None


def product(
    left: Argument,
    right: Argument,
    dtype: Any,
    implementation: Any = None,
    config: Any = None,
    bias: Any = None,
    routing: Sizes | Choices | None = None,
) -> jax.Array:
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


def _read_bias(bias: Any, a: Operand, b: Operand, routing: Sizes | Choices | None) -> jax.Array:
    """As one row: `[..., 1, N]`."""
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


def read(name: str, data: Any, scale: Any = None, format_name: Any = None) -> Argument:
    named = None if format_name is None else scaled_format(format_name, f"{name}_format")
    data = checks.array(name, data, min_ndim=2)
    if scale is None:
        if named:
            checks.wide_float(name, data, f" to quantise as {named}, since {name}_scale is None")
        checks.dtype_in(name, data, _PLAIN_DTYPES, f", since {name}_scale is None")
        k = data.shape[-1]
        return Argument(Operand.plain(data), range(k, k + 1), Rounding(named) if named else None)
    scale = checks.array(f"{name}_scale", scale)
    if named and named.has_float_scale:
        checks.dtype_in(name, data, _data_dtypes(named), f" for {named}")
        scale = float_scales.for_each_row(f"{name}_scale", scale, named, data.shape)
        return Argument(Operand(data, named, scale), range(data.shape[-1], data.shape[-1] + 1))
    format = named or _infer_format(name, data, scale)
    return Argument(Operand(data, format, scale), _check_scaled(name, data, scale, format))


def _infer_format(name: str, data: jax.Array, scale: jax.Array) -> Format:
    formats = [format for format in SCALED_FORMATS.values() if not format.has_float_scale]
    dtypes = [dtype for format in formats for dtype in _data_dtypes(format)]
    checks.dtype_in(name, data, dtypes, f", since {name}_scale is not None")
    formats = [format for format in formats if data.dtype in _data_dtypes(format)]
    dtypes = [format.scale.dtype for format in formats if format.scale]
    named = either([format.name for format in SCALED_FORMATS.values() if format.has_float_scale])
    hint = f", unless {name}_format is {named}" if data.dtype == E4M3.dtype else ""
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


def _check_scaled(name: str, data: jax.Array, scale: jax.Array, format: Format) -> range:
    assert format.scale is not None
    checks.dtype_in(name, data, _data_dtypes(format), f" for {format}")
    checks.dtype_in(f"{name}_scale", scale, [format.scale.dtype, np.uint8], f" for {format}")
    block_bytes = format.row_bytes(format.block)
    if format.is_packed and data.dtype == np.uint8 and data.shape[-1] % block_bytes:
        raise ValueError(
            f"{name} has {data.shape[-1]} bytes in a row; expected whole {format} blocks of "
            f"{block_bytes} bytes"
        )
    k = Operand(data, format).length
    expected = (*data.shape[:-1], format.blocks(k))
    if scale.shape != expected:
        raise ValueError(
            f"{name}_scale has shape {scale.shape}; expected {expected}, one scale for every "
            f"{format.block} of the {k} {format} elements in a row of {name}"
        )
    may_be_padded = k > 0 and k % format.block == 0
    return range(k - format.block + 1 if may_be_padded else k, k + 1)


def _data_dtypes(format: Format) -> list[Any]:
    # JAX 0.10 cannot hold FP6 elements, so those come as bytes alone.
    return [np.uint8] if format.element.bits == 6 else [format.element.dtype, np.uint8]
