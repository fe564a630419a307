"""Quantising under scales that are given or searched for, in plain JAX operations."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._backends.xla import packing
from jax_mxmma._backends.xla.decoding import in_one_loop, unfused
from jax_mxmma._backends.xla.quantizing import elements_under
from jax_mxmma._backends.xla.scaling import BlockScales, IntegerScales, PowersOfTwo, across_rows
from jax_mxmma._core.formats import F32, Format

# Inputs that never fired still count for something, so that their blocks get a sensible scale.
_LEAST_IMPORTANCE = 1e-12
_HUGE = F32.largest / 4


def search(rows: jax.Array, start: BlockScales, importance: jax.Array | None) -> BlockScales:
    """The scales near `start` that leave the least squared error, weighted by `importance`."""
    format = start.format
    # In these units no square overflows or vanishes.
    units = start.remove(_blocks_of(rows, format))
    units = units if start.zero is None else units - start.origins[..., None]
    weights: jax.Array | float = 1.0
    if importance is not None:
        most = jnp.max(importance, (-2, -1), keepdims=True, initial=0)
        shares = jnp.maximum(packing.divide(importance, most), _LEAST_IMPORTANCE)
        weights = _blocks_of(shares, format)

    def attempt(best: tuple[jax.Array, jax.Array], step: jax.Array) -> tuple[object, None]:
        tried = start.stepped(step)
        ratio, origins = tried.over(start)[..., None], tried.origins[..., None]
        missed = units - ratio * steps_from(origins, units * (1 / ratio), format)
        error = across_rows(jnp.sum, jnp.sum(in_one_loop(weights * missed * missed), -1), format)
        is_better = error < best[0]
        return (jnp.where(is_better, error, best[0]), jnp.where(is_better, step, best[1])), None

    # Shaped after `units` and `weights`, so that it varies as they do under `shard_map`.
    like = jnp.sum(weights * units, -1)
    worst = jnp.full_like(like, jnp.inf), jnp.zeros_like(like, jnp.int32)
    (_, steps), _ = lax.scan(attempt, worst, np.int32(start.neighbours))  # type: ignore
    return start.stepped(steps)


def steps_from(origins: jax.Array, x: jax.Array, format: Format) -> jax.Array:
    """The nearest to `x` of the elements less `origins`."""
    if not format.zero:
        return packing.nearest(x, format.element)
    return packing.nearest(x + origins, format.element) - origins


def round_under(
    rows: jax.Array, scales: BlockScales, key: jax.Array | None = None
) -> tuple[jax.Array, BlockScales]:
    """The stored elements of `rows`; and `scales`, with NaN for each block that is not finite."""
    format, blocks = scales.format, _blocks_of(rows, scales.format)
    scales = scales.with_nan(across_rows(jnp.sum, jnp.sum(~jnp.isfinite(blocks), -1), format) > 0)
    thresholds = None if key is None else jax.random.uniform(key, blocks.shape, jnp.float32)
    data = elements_under(scales, _kept_finite(blocks, scales), thresholds)
    return data[..., : format.columns(format.stored_length(rows.shape[-1]))], scales


def _kept_finite(blocks: jax.Array, scales: BlockScales) -> jax.Array:
    """Clamps values that could round up past float32's largest, to the last element short of it."""
    if isinstance(scales, PowersOfTwo | IntegerScales):
        return blocks  # Their `remove` does it.

    def clamped() -> jax.Array:
        element, unit = scales.format.element, jnp.abs(scales.units)[..., None]
        near = packing.nearest(packing.divide(jnp.float32(F32.largest), unit), element)
        limit = jnp.where(jnp.isfinite(near * unit), near, packing.preceding(near, element)) * unit
        return jnp.where(
            jnp.abs(blocks) > jnp.maximum(limit, _HUGE), jnp.copysign(limit, blocks), blocks
        )

    # This is seldom needed, and makes the rounding ten times slower on a CPU.
    # The zeros make both branches vary alike under `shard_map`.
    blocks = jnp.where(jnp.zeros_like(scales.units, bool)[..., None], 0, blocks)
    return lax.cond(jnp.any(jnp.abs(blocks) > _HUGE), clamped, lambda: blocks)


def _blocks_of(rows: jax.Array, format: Format) -> jax.Array:
    """`[..., blocks, block]` in float32, with zeros to fill the last."""
    size = format.block or format.stored_length(max(rows.shape[-1], 1))
    length = format.blocks(rows.shape[-1]) * size
    return packing.split_last(packing.pad_last(unfused(rows).astype(jnp.float32), length), size)
