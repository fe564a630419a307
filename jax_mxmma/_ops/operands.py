"""Reads the operands of `scaled_matmul`: their formats, and the length that they share."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_mxmma._core import packing
from jax_mxmma._core.formats import E8M0, PLAIN_FORMATS, SCALED_FORMATS, U8, Format, scaled_format
from jax_mxmma._core.problems import K_MULTIPLE
from jax_mxmma._ops import checks
from jax_mxmma._ops.mxarray import MXArray, check_leaves
from jax_mxmma._ops.quantize import Rounding
from jax_mxmma._rules.product import Operand, stored_length

# Bytes with no scale are far more likely to be packed data whose scale was forgotten.
_PLAIN_DTYPES = [format.element.dtype for format in PLAIN_FORMATS.values() if format.element != U8]


@dataclasses.dataclass(frozen=True)
class Argument:
    """A checked operand, as the caller gave it."""

    operand: Operand
    # Every K that it could stand for: stored data does not say how much of it is padding.
    lengths: range
    rounding: Rounding | None = None


def read_pair(
    a: Any, a_scale: Any, b: Any, b_scale: Any, a_format: Any, b_format: Any
) -> tuple[Argument, Argument]:
    try:
        left, right = read("a", a, a_scale, a_format), read("b", b, b_scale, b_format)
    except (TypeError, ValueError) as error:
        if not _looks_like_jax_nn_order(a, a_scale, b, b_scale):
            raise
        raise type(error)(
            f"{error}. The arguments seem to be in jax.nn.scaled_matmul's order, (a, b, a_scale, "
            "b_scale); expected (a, a_scale, b, b_scale)"
        ) from None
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
    checks.batches_broadcast(left.operand.data, right.operand.data)
    return left, right


def read(name: str, data: Any, scale: Any, format_name: Any) -> Argument:
    named = None if format_name is None else scaled_format(format_name, f"{name}_format")
    if isinstance(data, MXArray):
        return _read_mxarray(name, data, scale, named)
    data = checks.array(name, data, min_ndim=2)
    if scale is None:
        if named:
            checks.wide_float(name, data, f" to quantise as {named}, since {name}_scale is None")
        checks.dtype_in(name, data, _PLAIN_DTYPES, f", since {name}_scale is None")
        k = data.shape[-1]
        return Argument(Operand.plain(data), range(k, k + 1), Rounding(named) if named else None)
    scale = checks.array(f"{name}_scale", scale)
    format = named or _infer_format(name, data, scale)
    return Argument(Operand(data, scale, format), _check_scaled(name, data, scale, format))


def pad_operand(x: Operand) -> Operand:
    k = packing.round_up(stored_length(x.data, x.format), K_MULTIPLE)
    columns = x.format.row_bytes(k) if x.data.dtype == np.uint8 else k
    data, side = packing.pad_last(x.data, columns), packing.pad_last(x.side, x.format.blocks(k))
    return dataclasses.replace(x, data=data, side=side)


def _read_mxarray(name: str, q: MXArray, scale: Any, named: Format | None) -> Argument:
    format = SCALED_FORMATS[q.format]
    if scale is not None:
        raise TypeError(f"{name}_scale was given; expected None, since {name} is an MXArray")
    if named not in (None, format):
        raise ValueError(f"{name}_format is {named}; expected None or {format}, as {name} is {q}")
    if q.ndim < 2 or q.axis != q.ndim - 1:
        raise ValueError(f"{name} is {q}; expected at least 2 dimensions, blocked along the last")
    check_leaves(name, q)
    k = q.shape[-1]
    return Argument(Operand(q.data, q.scale, format, q.global_scale), range(k, k + 1))


def _infer_format(name: str, data: jax.Array, scale: jax.Array) -> Format:
    formats = list(SCALED_FORMATS.values())
    dtypes = [dtype for format in formats for dtype in _data_dtypes(format)]
    checks.dtype_in(name, data, dtypes, f", since {name}_scale is not None")
    formats = [format for format in formats if data.dtype in _data_dtypes(format)]
    dtypes = [format.scale.dtype for format in formats if format.scale]
    checks.dtype_in(f"{name}_scale", scale, [*dtypes, np.uint8], f" for {data.dtype} data")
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
            f"{checks.either(list(map(str, fits)))}; expected {name}_format to say which"
        )
    sizes = sorted({format.row_bytes(format.block) for format in formats})
    raise ValueError(
        f"{name}_scale has shape {scale.shape} for {name} of shape {data.shape}; expected a scale "
        f"for every {checks.either(list(map(str, sizes)))} bytes of a row, or {name}_format"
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
    k = stored_length(data, format)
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


def _looks_like_jax_nn_order(*arguments: Any) -> bool:
    if not all(getattr(x, "shape", None) for x in arguments):
        return False
    a, b, a_scale, b_scale = (x.shape for x in arguments)
    same_rows = (a[:-1], b[:-1]) == (a_scale[:-1], b_scale[:-1])
    return same_rows and max(a_scale[-1], b_scale[-1]) < min(a[-1], b[-1])
