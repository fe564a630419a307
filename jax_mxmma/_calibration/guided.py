"""GPTQ on both sides, so that later rows make up for the errors of earlier ones too.

With `G` the second moments of the outputs' gradients, a matrix's error `E` costs
`trace(G E H E.T)`. Factoring `G` as `R.T R`, with `R` lower triangular, makes that a sum over the
rows of `R E`. So a panel `p` of rows is best rounded, by GPTQ with `H`, from
`W[p] + inv(R[p, p]) R[p, :p] E[:p]`. The ideas are those of YAQA and GuidedQuant.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._backends.xla.scaling import BlockScales
from jax_mxmma._calibration import gptq
from jax_mxmma._core.problem import round_up

# Panels are rounded in turn, and the rows of one cannot make up for each other.
_PANELS = 16
_ROWS_IN_A_VECTOR = 16


def round_matrix(
    rows: jax.Array, start: BlockScales, feedback: gptq.Feedback, gradients: np.ndarray
) -> tuple[jax.Array, BlockScales]:
    """As `gptq.round_rows`, given the positive definite moments of the `gradients`."""
    size = round_up(-(-len(rows) // _PANELS), _ROWS_IN_A_VECTOR)
    order, carry = _factor(rows, gradients, size)
    if not jnp.isfinite(carry).all():
        raise FloatingPointError("the gradients' second moments could not be factored in float32")
    return _round_panels(rows, start, feedback, order, carry)


@functools.partial(jax.jit, static_argnums=2)
def _factor(rows: jax.Array, gradients: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The order of the rows, and in that order each panel's `inv(R[p, p]) R[p]`.

    The rows whose errors will cost most go first.
    """
    rows = rows.astype(jnp.float32)
    rows /= jnp.maximum(jnp.max(jnp.abs(rows)), 2.0**-100)
    order = jnp.argsort(-jnp.diag(gradients) * jnp.sum(rows * rows, 1))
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
    rows: jax.Array, start: BlockScales, feedback: gptq.Feedback, order: jax.Array, carry: jax.Array
) -> tuple[jax.Array, BlockScales]:
    count, size, length = carry.shape

    def round_panel(errors: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, object]:
        first, chosen, carry = inputs
        own, scales = jax.tree.map(lambda x: x[chosen], (rows, start))
        shift = jnp.matmul(carry, errors, precision="highest")
        rounded, missed = gptq.round_with_errors(own.astype(jnp.float32) + shift, scales, feedback)
        return lax.dynamic_update_slice_in_dim(errors, missed - shift, first, 0), rounded

    panels = jnp.pad(order, (0, length - len(rows))).reshape(count, size)
    errors = jnp.zeros((length, rows.shape[1]), jnp.float32)
    _, rounded = lax.scan(round_panel, errors, (jnp.arange(0, length, size), panels, carry))
    return jax.tree.map(lambda x: x.reshape(length, -1)[jnp.argsort(order)], rounded)
