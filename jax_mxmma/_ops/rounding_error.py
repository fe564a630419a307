"""How far a quantised array lies from its original, measured a panel at a time."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_mxmma._ops.mxarray import MXArray, move_rows
from jax_mxmma._ops.quantize import dequantize
from jax_mxmma._rules import sharding

_PANEL_ELEMENTS = 1 << 20


def measure_errors(x: jax.Array | np.ndarray, q: MXArray) -> tuple[float, float]:
    """The norm of the error over that of `x`, and its largest element. NaN while being traced."""
    if isinstance(q.data_bits, Tracer):
        return math.nan, math.nan
    if x.size == 0:
        return 0.0, 0.0
    x = jnp.asarray(x)
    # Panels cut across an axis that each device has whole: any other would be gathered.
    local = x.sharding.shard_shape(x.shape)
    axes = [axis for axis in range(x.ndim) if axis != q.axis]
    axis = max(axes, key=lambda axis: (local[axis] == x.shape[axis], x.shape[axis]))
    length = x.shape[axis]
    rows = max(1, _PANEL_ELEMENTS * length // x.size) if local[axis] == length else length
    starts = range(0, length, rows)
    return of_panels(
        [np.asarray(measure_panel(x, q, at, min(rows, length - at), axis)) for at in starts]
    )


def of_panels(panels: Sequence[ArrayLike]) -> tuple[float, float]:
    """What `measure_errors` gives, from the results of `measure_panel`."""
    largest, error_norm, norm, max_error = np.array(panels, np.float64).T
    with np.errstate(invalid="ignore"):
        error, whole = np.linalg.norm(largest * error_norm), np.linalg.norm(largest * norm)
    return float(error / whole) if whole else 0.0, float(max_error.max())


@functools.partial(jax.jit, static_argnums=(3, 4))
def measure_panel(x: jax.Array, q: MXArray, start: int, rows: int, axis: int) -> jax.Array:
    def run(x: jax.Array, q: MXArray, start: int) -> jax.Array:
        def panel(x: jax.Array, axis: int) -> jax.Array:
            return x if rows == x.shape[axis] else lax.dynamic_slice_in_dim(x, start, rows, axis)

        x = panel(x, axis).astype(jnp.float32)
        q = move_rows(lambda leaf: panel(leaf, axis - (axis > q.axis)), q)
        error = jnp.abs(dequantize(q) - x)
        # Dividing by the largest magnitude keeps the squares from overflowing or vanishing.
        largest = jnp.max(jnp.abs(x))
        norms = [jnp.linalg.norm(y / jnp.where(largest == 0, 1, largest)) for y in (error, x)]
        return jnp.stack([largest, *norms, jnp.max(error)])

    return sharding.follow_explicit_axes(run, (x, q, start), lambda _: PartitionSpec())
