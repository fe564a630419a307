"""Block scaling and 2:4 selection in plain JAX operations."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._core import packing
from jax_mxmma._core.formats import E8M0, E8M0_BIAS, E8M0_NAN, Format
from jax_mxmma._core.packing import MANTISSA_BITS
from jax_mxmma._core.rounding import Rounding


def quantize(
    x: jax.Array, rounding: Rounding, seeds: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Quantises whole blocks to a format with E8M0 scales.

    `seeds` holds a random uint32 for each block to round stochastically.
    """
    format = rounding.format
    blocks, largest = _finite_blocks(x, format)
    top_exponent = format.element.max_exponent + format.shift
    carry = jnp.minimum(largest, packing.INFINITY_BITS) + rounding.scale_carry
    scale = jnp.clip((carry >> MANTISSA_BITS) - top_exponent, 0, E8M0_NAN - 1)
    data = _store(packing.ldexp(blocks, E8M0_BIAS - format.shift - scale), format, seeds)
    scale = jnp.where(largest < packing.INFINITY_BITS, scale, E8M0_NAN)
    return data, scale[..., 0].astype(jnp.uint8).view(E8M0.dtype)


def quantize_with_global_scale(
    x: jax.Array, rounding: Rounding, seeds: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Quantises whole blocks so that each matrix's largest value takes the largest block scale."""
    format = rounding.format
    assert format.scale is not None
    blocks, largest = _finite_blocks(x, format)
    finite = largest < packing.INFINITY_BITS
    largest = packing.from_bits(jnp.where(finite, largest, 0))
    matrix_axes = tuple(range(max(blocks.ndim - 3, 0), blocks.ndim))
    overall = jnp.max(largest, matrix_axes, keepdims=True, initial=0)
    global_scale = overall / (format.element.largest * format.scale.largest)
    global_scale = jnp.where(overall > 0, jnp.maximum(global_scale, 2.0**-126), 1)
    round_up = jnp.float32(0) if rounding.scale_rule in ("ceil", "rceil") else None
    scale = packing.encode(largest / global_scale / format.element.largest, format.scale, round_up)
    scale = jnp.where(largest > 0, jnp.maximum(scale, 1), 0)
    divisor = jnp.where(largest > 0, packing.decode(scale, format.scale), 1)
    data = _store(blocks / global_scale / divisor, format, seeds)
    nan = np.array(np.nan, format.scale.dtype).view(np.uint8)
    scale = jnp.where(finite, scale, nan)[..., 0].view(format.scale.dtype)
    return data, scale, jnp.broadcast_to(global_scale[..., 0], (*x.shape[:-1], 1))


def factor_blocks(data: jax.Array, scale: jax.Array, format: Format) -> tuple[jax.Array, jax.Array]:
    """An operand as `blocks * 2**exponents`, exactly: the product may be beyond float32."""
    assert format.scale is not None
    blocks = packing.decode(data, format.element).astype(jnp.float32)
    blocks = packing.split_last(blocks, format.block)
    scale = scale.view(jnp.uint8)[..., None]
    if format.scale != E8M0:
        return blocks * packing.decode(scale, format.scale), jnp.zeros_like(scale, jnp.int32)
    exponents = scale.astype(jnp.int32) - E8M0_BIAS + format.shift
    return jnp.where(scale == E8M0_NAN, jnp.nan, blocks), exponents


def dequantize(data: jax.Array, scale: jax.Array, format: Format) -> jax.Array:
    return packing.merge_last(packing.ldexp(*factor_blocks(data, scale, format)))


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


def _finite_blocks(x: jax.Array, format: Format) -> tuple[jax.Array, jax.Array]:
    """Blocks, zeroed where one holds NaN or infinity, and the bits of their largest magnitudes."""
    blocks = packing.split_last(x.astype(jnp.float32), format.block)
    largest = jnp.max(packing.magnitude_bits(blocks), -1, keepdims=True)
    return jnp.where(largest < packing.INFINITY_BITS, blocks, 0), largest


def _store(blocks: jax.Array, format: Format, seeds: jax.Array | None) -> jax.Array:
    threshold = None if seeds is None else _thresholds(seeds, format.block)
    codes = packing.merge_last(packing.encode(blocks, format.element, threshold))
    return packing.pack(codes, format.element.bits).view(format.storage_dtype)


def _thresholds(seeds: jax.Array, block: int) -> jax.Array:
    """A uniform number below 1 for each element, at a fraction of the cost of drawing them all.

    The mixer, with MurmurHash3's multipliers, is a bijection, so each is as uniform as its seed.
    """
    position = lax.broadcasted_iota(jnp.uint32, (*seeds.shape, block), seeds.ndim)
    bits = seeds[..., None] + position * np.uint32(0x9E3779B9)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return (bits >> 8).astype(jnp.float32) * 2.0**-24
