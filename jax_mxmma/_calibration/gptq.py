"""GPTQ: rounding a row's elements in turn, so that later ones make up for earlier errors.

With `H` the second moments of the inputs, a row's error `e` costs `e H e`. Factoring `H` as
`(I + C).T D (I + C)`, with `C` strictly lower triangular, makes that the sum of `D[k]` times the
square of `e[k] + C[k] e`. So element `k` is best rounded from `w[k] + C[k] e`, which needs only
earlier errors, and no inverse.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_mxmma._backends.xla import packing, searching
from jax_mxmma._backends.xla.scaling import BlockScales
from jax_mxmma._core.formats import Format
from jax_mxmma._core.problem import round_up


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Feedback:
    """The `order` of the elements, and in that order the `carry` `C` and the `cost` `D`.

    Unless scales are settled, the order keeps each run together.
    """

    order: jax.Array
    carry: jax.Array
    cost: jax.Array
    is_settled: bool = jax.tree.static()


class Levels(NamedTuple):
    """Each block's values are its `units` times the elements less its `origins`."""

    units: jax.Array
    origins: jax.Array


def is_settled(format: Format) -> bool:
    """Whether a scale spans several runs or rows, so that it has to be chosen beforehand."""
    return format.block != format.run or format.block_rows != 1


@functools.partial(jax.jit, static_argnums=1)
def factor(moments: jax.Array, format: Format, order: jax.Array | None = None) -> Feedback:
    """Factors the positive definite `moments`. A given `order` needs settled scales.

    By default the strongest inputs go first, while most others are still free to make up for them.
    Unless scales are settled, a run stays together, so that its scale can be chosen in its turn.
    """
    length, settled = round_up(len(moments), format.run), is_settled(format) or order is not None
    strength = packing.pad_last(jnp.diag(moments), length)
    if order is None:
        runs = packing.split_last(strength, length if settled else format.run)
        within = jnp.argsort(-runs) + jnp.arange(0, length, runs.shape[-1])[:, None]
        order = within[jnp.argsort(-runs.max(-1))].ravel()
    order = jnp.concatenate([order, jnp.arange(len(order), length)])
    padded = jnp.pad(moments, (0, length - len(moments))) + jnp.diag(jnp.float32(strength == 0))
    root = lower_root(padded, order)
    pivots = jnp.diag(root)
    return Feedback(order, jnp.tril(root / pivots[:, None], -1), pivots**2, settled)


def lower_root(moments: jax.Array, order: jax.Array) -> jax.Array:
    """The lower triangular `R` for which `R.T R` is `moments` in this `order`."""
    return jnp.linalg.cholesky(moments[order[::-1]][:, order[::-1]])[::-1, ::-1].T


@jax.jit
def round_rows(
    rows: jax.Array, start: BlockScales, feedback: Feedback
) -> tuple[jax.Array, BlockScales]:
    """The stored elements of finite `rows`, and their scales. Settled ones stay at `start`."""
    return round_with_errors(rows, start, feedback)[0]


def round_with_errors(
    rows: jax.Array, start: BlockScales, feedback: Feedback
) -> tuple[tuple[jax.Array, BlockScales], jax.Array]:
    """The same, and `rows` less their new values."""
    format, length = start.format, len(feedback.order)
    run = format.run
    steps = jnp.int32((0,) if feedback.is_settled else start.neighbours)
    blocks = feedback.order // (format.block or length)
    # Rows lie along the last axis from here on, so that each operation is on whole vectors.
    weights = packing.pad_last(rows.astype(jnp.float32), length).T[feedback.order]
    # Squares of errors then neither overflow nor vanish.
    peak = jnp.maximum(jnp.max(jnp.abs(weights), 0), 2.0**-100)
    weights = weights / peak[None]

    def levels_of(scales: BlockScales) -> Levels:
        return Levels(scales.units.T / peak[None], scales.origins.T)

    levels = jax.vmap(lambda step: levels_of(start.stepped(step)), out_axes=1)(steps)

    def round_run(errors: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        first, weights, blocks, carry, cost = inputs
        earlier = jnp.matmul(carry, errors, precision="highest")
        own = lax.dynamic_slice_in_dim(carry, first, run, 1)
        tried, losses = _try_scales(weights, earlier, levels, blocks, own, cost, format)
        best = jnp.argmin(losses, 0)
        missed = jnp.take_along_axis(tried, best[None, None], 1)[:, 0]
        return lax.dynamic_update_slice_in_dim(errors, missed, first, 0), best

    inputs = (
        x.reshape(-1, run, *x.shape[1:]) for x in (weights, blocks, feedback.carry, feedback.cost)
    )
    firsts = jnp.arange(0, length, run)
    errors, best = lax.scan(round_run, jnp.zeros_like(weights), (firsts, *inputs))
    chosen = (
        start if feedback.is_settled else start.stepped(steps[best][jnp.argsort(blocks[::run])].T)
    )
    units, origins = (x[blocks] for x in levels_of(chosen))
    back = jnp.argsort(feedback.order)
    elements = ((weights - errors) * inverse(units) + origins)[back].T
    codes = packing.encode(elements[:, : format.stored_length(rows.shape[-1])], format.element)
    missed = (errors * peak[None])[back[: rows.shape[-1]]].T
    return (packing.pack(codes, format.element.bits), chosen), missed


def _try_scales(
    weights: jax.Array,
    earlier: jax.Array,
    levels: Levels,
    blocks: jax.Array,
    carry: jax.Array,
    cost: jax.Array,
    format: Format,
) -> tuple[jax.Array, jax.Array]:
    """One run's errors `[run, scales, rows]` on each of `levels`, and what each comes to."""

    def round_one(k: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        errors, losses = state
        units, origins = (x[blocks[k]] for x in levels)
        wanted = (weights[k] + earlier[k])[None] + jnp.tensordot(
            carry[k], errors, 1, precision="highest"
        )
        value = units * searching.steps_from(origins, wanted * inverse(units), format)
        return errors.at[k].set(weights[k][None] - value), losses + cost[k] * (wanted - value) ** 2

    losses = jnp.zeros_like(levels.units[0])
    errors = jnp.zeros((len(weights), *losses.shape), jnp.float32)
    return lax.fori_loop(0, len(weights), round_one, (errors, losses))


def inverse(units: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(units) > 0, 1 / units, 0)
