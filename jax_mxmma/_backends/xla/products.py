"""Products in plain JAX operations, for any platform."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._backends.backend import Arrays
from jax_mxmma._backends.xla import bands, decoding, packing, segments
from jax_mxmma._core.formats import parts_among
from jax_mxmma._core.grouped import Stacked
from jax_mxmma._core.problem import Problem
from jax_mxmma._core.products import (
    Matmul,
    Product,
    TransposedMatmul,
)

# Packed weights are expanded this many at a time, which bounds the workspace.
PANEL_ELEMENTS, _MIN_PANEL_ROWS = 1 << 22, 128
# Up to this many partial sums are made side by side, which spares a GPU a launch for each.
_PARTIAL_SUMS = 1 << 19
# No float sum takes more terms than this before it is set aside, and no more than eight of those
# are added at a time. For K = 8192 that is at most 142 roundings, which is under 1e-5.
_CHAIN, _FAN_IN = 128, 8
# Narrow values that take up to so many powers of two from their global scale stay exact, and keep
# their sums with any other operand in range. csrc/cuda/expand.cuh has it too.
LARGEST_SHARE = 40


def matmul(problem: Matmul, buffers: Arrays, config: object = None) -> Arrays:
    if problem.a.scale or problem.b.scale or bands.global_scales(buffers):
        sums = bands.multiplier(problem, buffers, _long_product)
    else:
        a = packing.decode(buffers["a"], problem.a.element)

        def sums(panel: Arrays) -> jax.Array:
            b = packing.decode(panel["b"], problem.b.element)
            return _long_product(a, decoding.densify(b, panel["b_index"]) if problem.sparse else b)

    return {"out": by_panels(problem, buffers, PANEL_ELEMENTS, sums)}


def transposed_matmul(problem: TransposedMatmul, buffers: Arrays, config: object = None) -> Arrays:
    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        return _long_product(a.astype(jnp.float32), b.mT)

    def split(scale: jax.Array) -> tuple[jax.Array, jax.Array]:
        share = jnp.clip(abs(scale), 2.0**-LARGEST_SHARE, 2.0**LARGEST_SHARE)
        return share, scale / share

    return {"out": across_panels(problem, buffers, PANEL_ELEMENTS, product, split)}


def by_panels(
    problem: Matmul, buffers: Arrays, elements: int, sums: Callable[[Arrays], jax.Array]
) -> jax.Array:
    """The result, from the scaled `sums` of inputs with `b` cut to so many elements at a time."""

    def add_panel(out: jax.Array, start: jax.Array | int, rows: int) -> jax.Array:
        panel = panel_of(problem, buffers, start, rows)
        return lax.dynamic_update_slice_in_dim(out, finish(sums(panel), problem, panel), start, -1)

    out = jnp.zeros(problem.out_shape, problem.out.dtype)
    return fold_panels(add_panel, out, problem, elements)


def across_panels(
    problem: TransposedMatmul,
    buffers: Arrays,
    elements: int,
    product: Callable[[jax.Array, jax.Array], jax.Array],
    split: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
) -> jax.Array:
    """The sum of `product(a, b)` over panels, each with the values of so many elements of `b`.

    `split` divides a global scale into a share for those values, and the rest for `a`.
    """
    # Without this, XLA may expand the weights during the forward pass and keep them.
    buffers = lax.optimization_barrier(buffers)

    def add_panel(out: jax.Array, start: jax.Array | int, rows: int) -> jax.Array:
        panel = panel_of(problem, buffers, start, rows)
        a, b = panel["a"], decoding.values(parts_among(panel, "b", problem.b), problem.b)
        if (scale := panel.get("b_global_scale")) is not None:
            share, rest = split(scale.view(jnp.float32))
            a, b = a * rest.mT, b * share
        return out + product(a, b)

    out = jnp.zeros(problem.outputs["out"].shape, jnp.float32)
    return fold_panels(add_panel, out, problem, elements).astype(problem.out.dtype)


def finish(sums: jax.Array, problem: Matmul, buffers: Arrays) -> jax.Array:
    """Bias and rounding, here and wherever a kernel has only a part of each scaled sum."""
    if (bias := buffers.get("bias")) is not None:
        if isinstance(problem, Stacked):
            matrix = segments.matrix_of_results(buffers, problem.m)
            bias = segments.pick(bias.reshape(len(bias), problem.n), matrix, problem.groups)
        bias = bias.astype(sums.dtype)
        if problem.clamp:
            limits = np.iinfo(sums.dtype)
            sums = jnp.clip(
                sums, limits.min - jnp.minimum(bias, 0), limits.max - jnp.maximum(bias, 0)
            )
        sums += bias
    return sums.astype(problem.out.dtype)


def _long_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b.mT`, summed as a tree. XLA may add a row in sequence, which drifts."""
    k, step = a.shape[-1], _CHAIN
    if k <= step or a.dtype == jnp.int32:
        return jnp.matmul(a, b.mT, precision=lax.Precision.HIGHEST)
    while step * _FAN_IN < k:
        step *= _FAN_IN
    count, rest = divmod(k, step)
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2])

    def add_part(i: jax.Array, total: jax.Array) -> jax.Array:
        part = (lax.dynamic_slice_in_dim(x, i * step, step, -1) for x in (a, b))
        return total + _long_product(*part)

    if math.prod(shape) * (k // _CHAIN) <= _PARTIAL_SUMS:
        parts = (packing.split_last(x[..., : count * step], step).swapaxes(-2, -3) for x in (a, b))
        # Added one by one, or XLA would merge the levels of the tree into one reduction.
        total = functools.reduce(lax.add, jnp.unstack(_long_product(*parts), axis=-3))
    else:
        total = lax.fori_loop(0, count, add_part, jnp.zeros(shape, a.dtype))
    return total + _long_product(a[..., -rest:], b[..., -rest:]) if rest else total


def panel_of(problem: Problem, buffers: Arrays, start: jax.Array | int, rows: int) -> Arrays:
    """The inputs, with those that run along N cut to `rows` of it."""

    def cut(x: jax.Array, labels: str) -> jax.Array:
        axis = labels.index("n") - len(labels)
        return packing.move_bits(lax.dynamic_slice_in_dim, x, start, rows, axis)

    along_n = {name: x.labels for name, x in problem.inputs.items() if "n" in x.labels}
    return buffers | {name: cut(buffers[name], labels) for name, labels in along_n.items()}


def fold_panels(
    add_panel: Callable[[jax.Array, jax.Array | int, int], jax.Array],
    out: jax.Array,
    problem: Product,
    elements: int,
) -> jax.Array:
    rows = max(elements // (math.prod(problem.b_batch) * problem.k), _MIN_PANEL_ROWS)
    if problem.n <= rows:
        return add_panel(out, 0, problem.n)
    panels, rest = divmod(problem.n, rows)
    out = lax.fori_loop(0, panels, lambda i, out: add_panel(out, i * rows, rows), out)
    return add_panel(out, panels * rows, rest) if rest else out
