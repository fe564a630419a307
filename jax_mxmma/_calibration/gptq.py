"""GPTQ: rounding a row's elements in turn, so that later ones make up for earlier errors.

With `H` the second moments of the inputs, a row's error `e` costs `e H e`. Factoring `H` as
`(I + C).T D (I + C)`, with `C` strictly lower triangular, makes that the sum of `D[k]` times the
square of `e[k] + C[k] e`. So element `k` is best rounded from `w[k] + C[k] e`, which needs only
earlier errors, and no inverse.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_mxmma._backends.xla import packing
from jax_mxmma._backends.xla.scaling import BlockScales
from jax_mxmma._core.formats import Element, Format
from jax_mxmma._core.problem import round_up


class Feedback(NamedTuple):
    """The `order` of the elements, and in that order the `carry` `C` and the `cost` `D`."""

    order: jax.Array
    carry: jax.Array
    cost: jax.Array


def is_settled(format: Format) -> bool:
    """Whether a scale spans several runs or rows, so that it has to be chosen beforehand."""
    return format.block != format.run or format.block_rows != 1


@functools.partial(jax.jit, static_argnums=1)
def factor(moments: jax.Array, format: Format) -> Feedback:
    """Factors the positive definite `moments`.

    The strongest inputs go first, while most others are still free to make up for them. A run of
    elements stays together, so that its scale can be chosen when its turn comes.
    """
    run = format.run
    length = round_up(len(moments), run)
    strength = packing.pad_last(jnp.diag(moments), length)
    runs = packing.split_last(strength, run)
    within = jnp.argsort(-runs) + jnp.arange(0, length, run)[:, None]
    order = within[jnp.argsort(-runs.max(-1))].ravel()
    padded = jnp.pad(moments, (0, length - len(moments))) + jnp.diag(jnp.float32(strength == 0))
    root = jnp.linalg.cholesky(padded[order[::-1]][:, order[::-1]])[::-1, ::-1].T
    pivots = jnp.diag(root)
    return Feedback(order, jnp.tril(root / pivots[:, None], -1), pivots**2)


@jax.jit
def round_rows(
    rows: jax.Array, start: BlockScales, feedback: Feedback
) -> tuple[jax.Array, BlockScales]:
    """The stored elements of finite `rows`, and their scales. Settled ones stay at `start`."""
    format, length = start.format, len(feedback.order)
    run = format.run
    steps = jnp.int32((0,) if is_settled(format) else start.neighbours)
    block_of_run = feedback.order[::run] // (format.block or length)
    # Rows lie along the last axis from here on, so that each operation is on whole vectors.
    weights = packing.pad_last(rows.astype(jnp.float32), length).T[feedback.order]
    units = jax.vmap(lambda step: start.stepped(step).units.T[block_of_run], out_axes=1)(steps)
    # Squares of errors then neither overflow nor vanish.
    peak = jnp.maximum(jnp.max(jnp.abs(weights), 0), 2.0**-100)
    weights, units = weights / peak[None], units / peak[None, None]

    def round_run(errors: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        first, weights, units, carry, cost = inputs
        earlier = jnp.matmul(carry, errors, precision="highest")
        own = lax.dynamic_slice_in_dim(carry, first, run, 1)
        tried, losses = _try_scales(weights, earlier, units, own, cost, format.element)
        best = jnp.argmin(losses, 0)
        missed = jnp.take_along_axis(tried, best[None, None], 1)[:, 0]
        return lax.dynamic_update_slice_in_dim(errors, missed, first, 0), best

    def by_run(x: jax.Array) -> jax.Array:
        return x.reshape(-1, run, *x.shape[1:])

    inputs = by_run(weights), units, by_run(feedback.carry), by_run(feedback.cost)
    firsts = jnp.arange(0, length, run)
    errors, best = lax.scan(round_run, jnp.zeros_like(weights), (firsts, *inputs))
    chosen = jnp.take_along_axis(units, best[:, None], 1)
    elements = (by_run(weights - errors) * _inverse(chosen)).reshape(weights.shape)
    elements = elements[jnp.argsort(feedback.order)].T
    codes = packing.encode(elements[:, : format.stored_length(rows.shape[-1])], format.element)
    data = packing.pack(codes, format.element.bits)
    if is_settled(format):
        return data, start
    return data, start.stepped(steps[best][jnp.argsort(block_of_run)].T)


def _try_scales(
    weights: jax.Array,
    earlier: jax.Array,
    units: jax.Array,
    carry: jax.Array,
    cost: jax.Array,
    element: Element,
) -> tuple[jax.Array, jax.Array]:
    """One run's errors `[run, scales, rows]` under each of `units`, and what each comes to."""
    inverse = _inverse(units)

    def round_one(k: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        errors, losses = state
        wanted = (weights[k] + earlier[k])[None] + jnp.tensordot(
            carry[k], errors, 1, precision="highest"
        )
        value = units * packing.nearest(wanted * inverse, element)
        return errors.at[k].set(weights[k][None] - value), losses + cost[k] * (wanted - value) ** 2

    empty = jnp.zeros((len(weights), *units.shape), jnp.float32), jnp.zeros_like(units)
    return lax.fori_loop(0, len(weights), round_one, empty)


def _inverse(units: jax.Array) -> jax.Array:
    return jnp.where(units > 0, 1 / units, 0)
