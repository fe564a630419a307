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


def in_one_loop(x: jax.Array) -> jax.Array:
    """On a CPU, XLA then neither repeats the steps to `x` in its users, nor stores each of them."""
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def densify(values: jax.Array, index: jax.Array) -> jax.Array:
    """Spreads each pair of kept values over its group of four."""
    pairs, zero = packing.split_last(values, 2), jnp.zeros((), values.dtype)
    both = packing.unpack(index, 4)[..., : pairs.shape[-2], None]
    places = lax.broadcasted_iota(jnp.uint8, (*both.shape[:-1], 4), both.ndim - 1)
    first = jnp.where(both & 3 == places, pairs[..., :1], zero)
    second = jnp.where(both >> 2 == places, pairs[..., 1:], zero)
    return packing.merge_last(first + second)


def select_kept(dense: jax.Array, index: jax.Array) -> jax.Array:
    """The entries of `dense` at the kept positions: the transpose of `densify`."""
    positions = packing.split_last(packing.unpack(index, 2)[..., : dense.shape[-1] // 2], 2)
    groups = packing.split_last(dense, 4)
    kept = groups[..., :1]
    for place in range(1, 4):
        kept = jnp.where(positions == place, groups[..., place : place + 1], kept)
    return packing.merge_last(kept)
