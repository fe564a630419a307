"""Rounds new rows for an array that already has a format, each by itself."""

import functools
import math

import jax
import jax.numpy as jnp

from jax_mxmma._backends.xla import packing, quantizing
from jax_mxmma._backends.xla.scaling import IntegerScales
from jax_mxmma._core.formats import F32, Format
from jax_mxmma._core.problem import round_up
from jax_mxmma._core.rounding import Quantize, Rounding
from jax_mxmma._ops.mxarray import MXArray, changed, format_of, parts_of
from jax_mxmma._ops.quantize import standing_for
from jax_mxmma._rules.operand import Operand, refuse_gradient
from jax_mxmma._rules.quantize import rounded


def rounded_like(q: MXArray, x: jax.Array, implementation: str | None = None) -> MXArray:
    """`x` in the format of `q`. Counted from the end, it has the same blocked axes."""
    format, first = format_of(q), x.ndim - q.ndim + q.blocked_axes[0]
    end = first + len(q.blocked_axes)
    x = x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])
    return changed(q, _rounded_rows(x, first, format, implementation))


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _rounded_rows(
    x: jax.Array, axis: int, format: Format, implementation: str | None
) -> dict[str, jax.Array]:
    rows = jnp.moveaxis(x, axis, -1)
    # Scales are shared only inside a matrix, so each row is made one.
    lines = rows[..., None, :] if format.shares_scales or rows.ndim == 1 else rows
    parts = _parts(lines, format, implementation)
    return parts_of(standing_for(rows, rows.ndim - 1, format, parts))


def _parts(x: jax.Array, format: Format, implementation: str | None) -> dict[str, jax.Array]:
    if format.has_offset:
        return _with_offsets(refuse_gradient(x).astype(jnp.float32), format)
    if format.for_values(x.dtype) != format:
        x = x.astype(jnp.float32)
    if format.for_values(x.dtype) == format:
        operand, _ = rounded(x, Rounding(format), None, implementation)
        assert operand is not None
        return operand.parts
    # A kernel gives integers a scale of its input's type, and this format has a narrower one.
    problem = Quantize(F32, x.shape, Rounding(format))
    outputs = quantizing.quantize(problem, {"x": refuse_gradient(x)})
    return Operand.among(outputs, "rows", format).parts


def _with_offsets(x: jax.Array, format: Format) -> dict[str, jax.Array]:
    """A block has the scale that it would have beside a zero point, and starts at its lower end."""
    size = format.block or format.stored_length(x.shape[-1])
    blocks = packing.split_last(packing.pad_last(x, round_up(x.shape[-1], size)), size)
    below, above = (jnp.max(side, -1, initial=0) for side in (-blocks, blocks))
    offset = (-below).astype(format.parts[2].dtype)
    scales = IntegerScales.spanning(format, below, above)
    is_lost = ~(jnp.isfinite(blocks).all(-1) & jnp.isfinite(offset) & jnp.isfinite(scales.floats))
    scale, start = scales.floats[..., None], offset.astype(jnp.float32)[..., None]
    units = packing.divide(blocks, scale) - packing.divide(start, scale)
    codes = packing.encode(jnp.where(is_lost[..., None], 0, units), format.element)
    return {
        "data": packing.pack(packing.merge_last(codes), format.element.bits),
        "scale": scales.with_nan(is_lost).bits,
        "offset": offset.view(format.parts[2].bits_dtype),
    }
