"""The values of blocks, and 2:4 selection, in plain JAX operations."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax

from jax_mxmma._backends.xla import packing, scaling
from jax_mxmma._core.formats import Format


def factor_blocks(parts: Mapping[str, jax.Array], format: Format) -> tuple[jax.Array, jax.Array]:
    """An operand as `runs * 2**exponents`, since their product may be beyond float32."""
    return scaling.of(format, parts).apply(_runs(parts["data"], format))


def values(parts: Mapping[str, jax.Array], format: Format) -> jax.Array:
    """The values of a scaled or plain operand, in float32."""
    data = parts["data"]
    if format.scale:
        return packing.merge_last(scaling.of(format, parts).values(_runs(data, format)))
    # Retyping has no derivative, so it is for raw bytes alone.
    data = packing.decode(data, format.element) if data.dtype == jnp.uint8 else data
    return data.astype(jnp.float32)


def _runs(data: jax.Array, format: Format) -> jax.Array:
    return packing.split_last(packing.decode(data, format.element).astype(jnp.float32), format.run)


def unfused(x: jax.Array) -> jax.Array:
    """ROCm plugins from 0.11.2 on crash if they fuse a transpose with work on blocks."""

    def through_memory(x: jax.Array) -> jax.Array:
        return lax.optimization_barrier(x.reshape(-1)).reshape(x.shape)

    return lax.platform_dependent(x, rocm=through_memory, default=lambda x: x)


def densify(values: jax.Array, index: jax.Array) -> jax.Array:
    """Spreads each pair of kept values over its group of four."""
    chosen = _chosen(index, values.shape[-1])
    pairs = packing.split_last(values, 2)[..., None]
    zero = jnp.zeros((), values.dtype)
    first, second = (jnp.where(chosen[..., i, :], pairs[..., i, :], zero) for i in range(2))
    return packing.merge_last(first + second)


def select_kept(dense: jax.Array, index: jax.Array) -> jax.Array:
    """The entries of `dense` at the kept positions: the transpose of `densify`."""
    chosen = _chosen(index, dense.shape[-1] // 2)
    groups = packing.split_last(dense, 4)[..., None, :]
    kept = groups[..., 0]
    for position in range(1, 4):
        kept = jnp.where(chosen[..., position], groups[..., position], kept)
    return packing.merge_last(kept)


def _chosen(index: jax.Array, kept: int) -> jax.Array:
    """`[..., group, 2, 4]`: whether each kept value sits at each position of its group."""
    positions = packing.split_last(packing.unpack(index, 2)[..., :kept], 2)[..., None]
    shape = (*positions.shape[:-1], 4)
    return positions == lax.broadcasted_iota(jnp.uint8, shape, len(shape) - 1)
