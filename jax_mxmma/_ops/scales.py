"""Quantising under scales that are given or searched for, in plain JAX operations."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._backends.xla import packing
from jax_mxmma._backends.xla.decoding import unfused
from jax_mxmma._backends.xla.packing import divide
from jax_mxmma._core.formats import E4M3, E8M0, E8M0_BIAS, E8M0_NAN, F32, Element, Format
from jax_mxmma._core.problem import round_up

# What a search adds to the bits of the `floor` rule's scale. That comes first, and so wins ties.
# In E4M3 these put a block's maximum between about 3.3 and 8; in float32 they span one binade.
STEPS = {
    E8M0: (0, 1, -1),
    E4M3: (0, 1, -1, 2, -2, 3, -3, 4, 5, 6),
    F32: tuple(range(0, 1 << 23, 1 << 20)),
}
# Inputs that never fired still count for something, so that their blocks get a sensible scale.
_LEAST_IMPORTANCE = 1e-12


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockScales:
    """The scales of rows `[..., N, K]`.

    Attributes:
      bits: those of each block's scale as int32, `[..., N, blocks]`.
      global_scale: `[..., N, 1]`, if there is one.
    """

    format: Format = dataclasses.field(metadata={"static": True})
    bits: jax.Array
    global_scale: jax.Array | None = None

    @classmethod
    def of(cls, format: Format, scale: jax.Array, global_scale: jax.Array | None) -> Self:
        bits = scale.view(f"u{scale.dtype.itemsize}").astype(jnp.int32)
        return cls(format, bits, global_scale)

    @property
    def element(self) -> Element:
        assert self.format.scale is not None
        return self.format.scale

    @property
    def stored(self) -> jax.Array:
        return self.bits.astype(f"u{self.element.dtype.itemsize}").view(self.element.dtype)

    @property
    def is_nan(self) -> jax.Array:
        return self.bits == E8M0_NAN if self.element == E8M0 else jnp.isnan(self._floats)

    @property
    def units(self) -> jax.Array:
        """What an element of 1 stands for in each block, or 0 if that is below 2^-126."""
        if self.element == E8M0:
            exponent = self.bits - E8M0_BIAS + self.format.shift
            return packing.power_of_two(jnp.maximum(exponent, -packing.EXPONENT_BIAS))
        return self._floats if self.global_scale is None else self._floats * self.global_scale

    def stepped(self, step: jax.Array | int) -> Self:
        """Those `step` codes further on, within the type's range. Zero and NaN stay."""
        top = _bits_of(self.element.largest, self.element)
        least = {E8M0: 0, E4M3: 1, F32: 1 << packing.MANTISSA_BITS}[self.element]
        moves = (self.bits >= least) & (self.bits <= top)
        bits = jnp.where(moves, jnp.clip(self.bits + step, least, top), self.bits)
        return dataclasses.replace(self, bits=bits)

    def over(self, other: Self) -> jax.Array:
        """How many times `other` each is, for scales that were stepped from it."""
        if self.element == E8M0:
            return packing.power_of_two(self.bits - other.bits)
        return jnp.where(other._floats > 0, self._floats / other._floats, 1)

    def remove_from(self, blocks: jax.Array) -> jax.Array:
        """`[..., N, blocks, block]` in units of its elements."""
        if self.element == E8M0:
            return packing.ldexp(blocks, E8M0_BIAS - self.format.shift - self.bits[..., None])
        if self.global_scale is not None:
            blocks = divide(blocks, self.global_scale[..., None])
        return divide(blocks, self._floats[..., None])

    @property
    def _floats(self) -> jax.Array:
        return self.stored.astype(jnp.float32)


def blocks_of(rows: jax.Array, format: Format) -> jax.Array:
    """`[..., blocks, block]` in float32, with zeros to fill the last."""
    size = format.block or max(rows.shape[-1], 1)
    length = format.blocks(rows.shape[-1]) * size
    return packing.split_last(packing.pad_last(unfused(rows).astype(jnp.float32), length), size)


def nearest(x: jax.Array, element: Element) -> jax.Array:
    """The values of `packing.encode`'s codes, in far fewer operations than decoding those."""
    x = jnp.clip(x, -element.largest - element.is_integer, element.largest)
    exponent = (packing.magnitude_bits(x) >> packing.MANTISSA_BITS) - packing.EXPONENT_BIAS
    step = jnp.clip(exponent, element.min_exponent, element.max_exponent) - element.mantissa_bits
    steps = lax.round(x * packing.power_of_two(-step), lax.RoundingMethod.TO_NEAREST_EVEN)
    return steps * packing.power_of_two(step)


def search(rows: jax.Array, start: BlockScales, importance: jax.Array | None) -> BlockScales:
    """The scales near `start` that leave the least squared error, weighted by `importance`."""
    format = start.format
    # In these units no square overflows or vanishes.
    units = start.remove_from(blocks_of(rows, format))
    weights: jax.Array | float = 1.0
    if importance is not None:
        most = jnp.max(importance, (-2, -1), keepdims=True, initial=0)
        weights = blocks_of(jnp.maximum(divide(importance, most), _LEAST_IMPORTANCE), format)

    def attempt(best: tuple[jax.Array, jax.Array], step: jax.Array) -> tuple[object, None]:
        ratio = start.stepped(step).over(start)[..., None]
        missed = units - ratio * nearest(units * (1 / ratio), format.element)
        error = _pooled(jnp.sum(weights * missed * missed, -1), format)
        is_better = error < best[0]
        return (jnp.where(is_better, error, best[0]), jnp.where(is_better, step, best[1])), None

    # Shaped after `units` and `weights`, so that it varies as they do under `shard_map`.
    like = jnp.sum(weights * units, -1)
    worst = jnp.full_like(like, jnp.inf), jnp.zeros_like(like, jnp.int32)
    (_, steps), _ = lax.scan(attempt, worst, np.int32(STEPS[start.element]))  # type: ignore
    return start.stepped(steps)


def round_under(
    rows: jax.Array, scales: BlockScales, key: jax.Array | None = None
) -> tuple[jax.Array, BlockScales]:
    """The stored elements of `rows`; and `scales`, with NaN for each block that is not finite."""
    format, blocks = scales.format, blocks_of(rows, scales.format)
    is_lost = _pooled(jnp.sum(~jnp.isfinite(blocks), -1), format) > 0
    bits = jnp.where(is_lost, _bits_of(np.nan, scales.element), scales.bits)
    scales = dataclasses.replace(scales, bits=bits)
    units = jnp.where(scales.is_nan[..., None], 0, scales.remove_from(blocks))
    thresholds = None if key is None else jax.random.uniform(key, units.shape, jnp.float32)
    return stored_elements(units, format, rows.shape[-1], thresholds), scales


def stored_elements(
    units: jax.Array, format: Format, k: int, thresholds: jax.Array | None = None
) -> jax.Array:
    """An `MXArray`'s `data`, from blocks in units of their elements."""
    codes = packing.merge_last(packing.encode(units, format.element, thresholds))
    data = packing.pack(codes[..., : format.stored_length(k)], format.element.bits)
    return data.view(format.storage_dtype)


def _pooled(x: jax.Array, format: Format) -> jax.Array:
    """For each of `[..., N, blocks]`, the sum over the rows that share its scale."""
    rows = x.shape[-2]
    size = min(format.block_rows or rows, rows)
    if size <= 1:
        return x
    sums = packing.split_last(packing.pad_last(x.mT, round_up(rows, size)), size).sum(-1)
    return jnp.repeat(sums, size, -1)[..., :rows].mT


def _bits_of(value: float, element: Element) -> int:
    return int(np.array(value, element.dtype).view(f"u{element.dtype.itemsize}"))
