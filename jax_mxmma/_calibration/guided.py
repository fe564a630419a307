"""GPTQ on both sides, so that later rows make up for the errors of earlier ones too.

With `G` the second moments of the outputs' gradients, a matrix's error `E` costs
`trace(G E H E.T)`. Factoring `G` as `R.T R`, with `R` lower triangular, makes that a sum over the
rows of `R E`. So a panel `p` of rows is best rounded, by GPTQ with `H`, from
`W[p] + inv(R[p, p]) R[p, :p] E[:p]`. The ideas are those of YAQA and GuidedQuant.

Each panel is rounded twice, and `descent` then improves the whole.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._backends.xla import searching
from jax_mxmma._backends.xla.scaling import BlockScales
from jax_mxmma._calibration import descent, gptq
from jax_mxmma._core.problem import round_up

# Panels are rounded in turn, and the rows of one cannot make up for each other.
_PANELS = 16
_ROWS_IN_A_VECTOR = 16
_SWEEPS = 2
_SAMPLED_ROWS = 1024

_matmul = functools.partial(jnp.matmul, precision="highest")


class Inputs(NamedTuple):
    """Their `moments`, factored for the pass that chooses scales and for the next."""

    moments: jax.Array
    first: gptq.Feedback
    second: gptq.Feedback


@jax.jit
def prepare(
    rows: jax.Array, start: BlockScales, moments: jax.Array, first: gptq.Feedback
) -> Inputs:
    """In the second pass, the columns whose plain rounding costs most go first."""
    rows, start = jax.tree.map(lambda x: x[:: -(-len(x) // _SAMPLED_ROWS)], (rows, start))
    columns, levels = rows.astype(jnp.float32).T, descent.levels_by_element(start, len(moments))
    errors = columns - descent.nearest(columns, levels, start.format)
    return Inputs(moments, first, gptq.factor(moments, start.format, _by_cost(errors, moments)))


@jax.jit
def round_rows(
    rows: jax.Array, start: BlockScales, inputs: Inputs
) -> tuple[jax.Array, BlockScales]:
    """As `gptq.round_rows`, for rows that have no moments of gradients."""
    rows = rows.astype(jnp.float32)
    values, scales = _round_twice(rows, start, inputs)

    def improve(_: int, values: jax.Array) -> jax.Array:
        return values + descent.sweep(values, scales, rows - values, inputs.moments)

    return searching.round_under(lax.fori_loop(0, _SWEEPS, improve, values), scales)


def round_matrix(
    rows: jax.Array, start: BlockScales, inputs: Inputs, gradients: np.ndarray
) -> tuple[jax.Array, BlockScales]:
    """The same, given the positive definite moments of the `gradients`."""
    size = round_up(-(-len(rows) // _PANELS), _ROWS_IN_A_VECTOR)
    order, carry = _factor(rows, gradients, size)
    if not jnp.isfinite(carry).all():
        raise FloatingPointError("the gradients' second moments could not be factored in float32")
    values, scales = _round_panels(rows, start, inputs, order, carry)
    return _improve(rows, values, scales, inputs.moments, gradients, size)


def _by_cost(x: jax.Array, moments: jax.Array) -> jax.Array:
    """The order of the rows of `x`, by their squares times the diagonal, largest first."""
    x = x / jnp.maximum(jnp.max(jnp.abs(x)), 2.0**-100)
    return jnp.argsort(-jnp.diag(moments) * jnp.sum(x * x, 1))


def _round_twice(
    rows: jax.Array, start: BlockScales, inputs: Inputs
) -> tuple[jax.Array, BlockScales]:
    """Each row's better values, and their scales. Once those are chosen, any order will do."""
    (_, scales), first = gptq.round_with_errors(rows, start, inputs.first)
    _, second = gptq.round_with_errors(rows, scales, inputs.second)
    saving = jnp.sum(_matmul(first - second, inputs.moments) * (first + second), 1, keepdims=True)
    return rows - jnp.where(saving > 0, second, first), scales


@functools.partial(jax.jit, static_argnums=2)
def _factor(rows: jax.Array, gradients: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The order of the rows, and in that order each panel's `inv(R[p, p]) R[p]`."""
    order = _by_cost(rows.astype(jnp.float32), gradients)
    root = gptq.lower_root(gradients, order)
    length = round_up(len(rows), size)
    root = jnp.pad(root, (0, length - len(rows))) + jnp.diag(
        jnp.float32(jnp.arange(length) >= len(rows))
    )

    def solve(first: jax.Array) -> jax.Array:
        panel = lax.dynamic_slice_in_dim(root, first, size)
        own = lax.dynamic_slice_in_dim(panel, first, size, 1)
        return lax.linalg.triangular_solve(own, panel, left_side=True, lower=True)

    return order, lax.map(solve, jnp.arange(0, length, size))


@jax.jit
def _round_panels(
    rows: jax.Array, start: BlockScales, inputs: Inputs, order: jax.Array, carry: jax.Array
) -> tuple[jax.Array, BlockScales]:
    count, size, length = carry.shape

    def round_panel(errors: jax.Array, panel: tuple[jax.Array, ...]) -> tuple[jax.Array, object]:
        first, chosen, carry = panel
        own, scales = jax.tree.map(lambda x: x[chosen], (rows, start))
        own = own.astype(jnp.float32)
        values, scales = _round_twice(own + _matmul(carry, errors), scales, inputs)
        return lax.dynamic_update_slice_in_dim(errors, own - values, first, 0), (values, scales)

    panels = jnp.pad(order, (0, length - len(rows))).reshape(count, size)
    errors = jnp.zeros((length, rows.shape[1]), jnp.float32)
    _, rounded = lax.scan(round_panel, errors, (jnp.arange(0, length, size), panels, carry))
    return jax.tree.map(lambda x: x.reshape(length, -1)[jnp.argsort(order)], rounded)


@functools.partial(jax.jit, static_argnums=5)
def _improve(
    rows: jax.Array,
    values: jax.Array,
    scales: BlockScales,
    moments: jax.Array,
    gradients: jax.Array,
    size: int,
) -> tuple[jax.Array, BlockScales]:
    """A panel's rows move at once, so they may overshoot together. Such moves are dropped."""
    rows, count = rows.astype(jnp.float32), -(-len(rows) // size)

    def move_panel(turn: jax.Array, errors: jax.Array) -> jax.Array:
        chosen = jnp.arange(size) * count + turn % count
        is_real = (chosen < len(rows))[:, None]
        chosen = jnp.minimum(chosen, len(rows) - 1)
        own = jax.tree.map(lambda x: x[chosen], scales)
        pull = _matmul(gradients[chosen], errors)
        among = gradients[chosen[:, None], chosen[None]]
        felt = pull / jnp.diag(among)[:, None]
        moves = descent.sweep(rows[chosen] - errors[chosen], own, felt, moments)
        moves = jnp.where(is_real, moves, 0)
        saving = jnp.sum(_matmul(moves, moments) * (2 * pull - _matmul(among, moves)))
        return errors.at[chosen].add(jnp.where(saving > 0, -moves, 0))

    errors = lax.fori_loop(0, _SWEEPS * count, move_panel, rows - values)
    return searching.round_under(rows - errors, scales)
