"""Improves rounded rows by moving one element at a time, under the scales that they have."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_mxmma._backends.xla import packing, searching
from jax_mxmma._backends.xla.scaling import BlockScales
from jax_mxmma._calibration import gptq
from jax_mxmma._core.formats import Format
from jax_mxmma._core.problem import round_up

# Within a run of this many elements, the moves before it count through one matrix product.
_RUN = 32


def levels_by_element(scales: BlockScales, length: int) -> gptq.Levels:
    """As `[length, rows]`."""
    blocks = jnp.arange(length) // (scales.format.block or length)
    return gptq.Levels(*(x.T.take(blocks, 0, mode="clip") for x in (scales.units, scales.origins)))


def nearest(x: jax.Array, levels: gptq.Levels, format: Format) -> jax.Array:
    return levels.units * searching.steps_from(
        levels.origins, x * gptq.inverse(levels.units), format
    )


def sweep(
    values: jax.Array, scales: BlockScales, errors: jax.Array, moments: jax.Array
) -> jax.Array:
    """Moves for `values` that lower each row's `e H e`, where `e` is `errors` less the moves.

    GPTQ rounds an element before it knows the errors of later ones. Here each sees all the others.
    """
    length = round_up(len(moments), _RUN)
    shares = jnp.pad(moments / jnp.diag(moments)[:, None], (0, length - len(moments)))
    values, errors = (packing.pad_last(x, length).T for x in (values, errors))

    def move_run(left: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        first, values, shares, *levels = inputs
        wanted = values + jnp.matmul(shares, left, precision="highest")
        own = lax.dynamic_slice_in_dim(shares, first, _RUN, 1)

        def move_one(k: jax.Array, moves: jax.Array) -> jax.Array:
            best = wanted[k] - jnp.matmul(own[k], moves, precision="highest")
            value = nearest(best, gptq.Levels(*(x[k] for x in levels)), scales.format)
            return moves.at[k].set(value - values[k])

        moves = lax.fori_loop(0, _RUN, move_one, jnp.zeros_like(values))
        rest = lax.dynamic_slice_in_dim(left, first, _RUN) - moves
        return lax.dynamic_update_slice_in_dim(left, rest, first, 0), moves

    inputs = (values, shares, *levels_by_element(scales, length))
    runs = (x.reshape(-1, _RUN, x.shape[1]) for x in inputs)
    _, moves = lax.scan(move_run, errors, (jnp.arange(0, length, _RUN), *runs))
    return moves.reshape(length, -1)[: len(moments)].T
