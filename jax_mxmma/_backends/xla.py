"""Products in plain JAX operations, for any platform."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._backends import xla_blocks
from jax_mxmma._core import packing
from jax_mxmma._core.formats import Format
from jax_mxmma._core.problems import Problem

# Packed weights are expanded this many elements at a time, which bounds the workspace.
_PANEL_ELEMENTS = 1 << 22
_MIN_PANEL_ROWS = 128
# Each row is shifted to peak at 2^50: sums of products stay finite, with most room below.
_ROW_PEAK = 50


def matmul(
    problem: Problem, a: jax.Array, a_side: jax.Array, b: jax.Array, b_side: jax.Array
) -> jax.Array:
    is_scaled = problem.a.scale or problem.b.scale
    if is_scaled:
        a, a_shift = _shifted_rows(a, a_side, problem.a)
    else:
        a = packing.decode(a, problem.a.element)

    def panel_product(b: jax.Array, b_side: jax.Array) -> jax.Array:
        if is_scaled:
            b, b_shift = _shifted_rows(b, b_side, problem.b)
            return packing.ldexp(dense_matmul(a, b.mT), a_shift + b_shift.mT)
        b = packing.decode(b, problem.b.element)
        return dense_matmul(a, (xla_blocks.densify(b, b_side) if problem.sparse else b).mT)

    def add_panel(out: jax.Array, start: jax.Array | int, rows: int) -> jax.Array:
        panel = panel_product(*(lax.dynamic_slice_in_dim(x, start, rows, -2) for x in (b, b_side)))
        return lax.dynamic_update_slice_in_dim(out, panel.astype(out.dtype), start, -1)

    out = jnp.zeros(problem.out_shape, problem.out.dtype)
    return _fold_panels(add_panel, out, b.shape[:-1], problem.k)


def transposed_matmul(g: jax.Array, b: jax.Array, b_scale: jax.Array, format: Format) -> jax.Array:
    """`g @ dequantize(b)` in float32: the contraction runs across blocks, not along them."""

    def add_panel(out: jax.Array, start: jax.Array | int, rows: int) -> jax.Array:
        data, scale = (lax.dynamic_slice_in_dim(x, start, rows, -2) for x in (b, b_scale))
        g_panel = lax.dynamic_slice_in_dim(g, start, rows, -1)
        return out + dense_matmul(g_panel, xla_blocks.dequantize(data, scale, format))

    # Without this, XLA may expand the weights during the forward pass and keep them.
    g, b, b_scale = lax.optimization_barrier((g.astype(jnp.float32), b, b_scale))
    k = b_scale.shape[-1] * format.block
    out = jnp.zeros((*np.broadcast_shapes(g.shape[:-2], b.shape[:-2]), g.shape[-2], k), jnp.float32)
    return _fold_panels(add_panel, out, b.shape[:-1], k)


def dense_matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _shifted_rows(data: jax.Array, scale: jax.Array, format: Format) -> tuple[jax.Array, jax.Array]:
    """An operand as `rows * 2**shift`, so that extreme scales cancel outside the float sum."""
    if format.scale:
        blocks, exponents = xla_blocks.factor_blocks(data, scale, format)
    else:
        blocks, exponents = data.astype(jnp.float32)[..., None, :], jnp.int32(0)
    largest = jnp.max(packing.magnitude_bits(blocks), -1, keepdims=True)
    peaks = (largest >> packing.MANTISSA_BITS) - packing.EXPONENT_BIAS + exponents
    # A block of zeros has no say, whatever its scale.
    shift = jnp.max(jnp.where(largest > 0, peaks, -512), -2, keepdims=True) - _ROW_PEAK
    shift = shift if format.scale else jnp.maximum(shift, -127)
    factor = packing.power_of_two(jnp.clip(exponents - shift, -127, 127))
    return packing.merge_last(blocks * factor), shift[..., 0]


def _fold_panels(
    add_panel: Callable[[jax.Array, jax.Array | int, int], jax.Array],
    out: jax.Array,
    rows_shape: tuple[int, ...],
    k: int,
) -> jax.Array:
    rows = max(_PANEL_ELEMENTS // (math.prod(rows_shape[:-1]) * k), _MIN_PANEL_ROWS)
    panels, rest = divmod(rows_shape[-1], rows)
    if panels:
        out = lax.fori_loop(0, panels, lambda i, out: add_panel(out, i * rows, rows), out)
    return add_panel(out, panels * rows, rest) if rest else out
