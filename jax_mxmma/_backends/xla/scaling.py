"""The arithmetic of each kind of scale, in plain JAX operations.

Rows come as `[..., N, pieces, size]`, where a piece is a whole block or an equal part of one.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jax_mxmma._backends.xla import packing
from jax_mxmma._backends.xla.packing import INFINITY_BITS, MANTISSA_BITS, divide
from jax_mxmma._core.formats import E8M0_BIAS, E8M0_NAN, F32, WHOLE, Element, Format
from jax_mxmma._core.problem import round_up
from jax_mxmma._core.rounding import Rounding

_SMALLEST_NORMAL = 2.0**-126
# How many multiples of an integer block's scale a search tries.
_FACTORS = 16


@dataclasses.dataclass(frozen=True)
class BlockScales(abc.ABC):
    """The scales of rows `[..., N, K]`.

    Attributes:
      bits: those of each block's scale, unsigned, as `[..., N, blocks]`.
      global_scale: float32 `[..., N, 1]`, if there is one.
      zero: the bits of each block's zero point or offset, if the elements are unsigned.
    """

    format: Format = dataclasses.field(metadata={"static": True})
    bits: jax.Array
    global_scale: jax.Array | None = None
    zero: jax.Array | None = None

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(cls)

    @classmethod
    @abc.abstractmethod
    def choose(cls, rounding: Rounding, peaks: jax.Array, overall: jax.Array | None) -> Self:
        """The scales for blocks whose largest magnitudes are the finite `peaks`.

        `overall` is the largest magnitude in each matrix, if the format has a global scale.
        """

    @property
    @abc.abstractmethod
    def neighbours(self) -> tuple[int, ...]:
        """The steps that a search tries. The first is none, which therefore wins ties."""

    def remove(self, pieces: jax.Array) -> jax.Array:
        """The values in units of their elements."""
        if self.global_scale is not None:
            pieces = divide(pieces, self.global_scale[..., None])
        return divide(pieces, self.spread(self.floats, pieces))

    def apply(self, pieces: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The values of elements as `values * 2**exponents`, since they may be beyond float32."""
        fractions, exponents = jnp.frexp(self.spread(self.floats, pieces))
        return pieces * fractions, exponents

    def values(self, pieces: jax.Array) -> jax.Array:
        return packing.ldexp(*self.apply(pieces))

    @property
    def element(self) -> Element:
        return self.format.parts[1].element

    @property
    def floats(self) -> jax.Array:
        """The value of each block's own scale."""
        return self.bits.view(self.element.dtype).astype(jnp.float32)

    @property
    def units(self) -> jax.Array:
        """What an element of 1 stands for in each block, or 0 if that is below 2^-126."""
        return self.floats if self.global_scale is None else self.floats * self.global_scale

    @property
    def origins(self) -> jax.Array:
        """The element that stands for 0 in each block, as a float."""
        return (
            jnp.zeros_like(self.bits, jnp.float32) if self.zero is None else jnp.float32(self.zero)
        )

    @property
    def least(self) -> int:
        """The bits of the smallest scale that a block which is not all zeros gets."""
        smallest = float(ml_dtypes.finfo(self.element.dtype).smallest_subnormal)
        return self.element.bits_of(max(smallest, _SMALLEST_NORMAL))

    @property
    def parts(self) -> dict[str, jax.Array]:
        """The bits of the operand's parts that these are."""
        if self.zero is not None:
            return {"scale": self.bits, self.format.parts[2].name: self.zero}
        if self.global_scale is None:
            return {"scale": self.bits}
        return {"scale": self.bits, "global_scale": self.global_scale.view(jnp.uint32)}

    def with_bits(self, bits: jax.Array) -> Self:
        return dataclasses.replace(self, bits=bits.astype(self.format.parts[1].bits_dtype))

    def with_nan(self, is_lost: jax.Array) -> Self:
        return self.with_bits(jnp.where(is_lost, self.element.bits_of(np.nan), self.bits))

    def stepped(self, step: jax.Array | int) -> Self:
        """The scales `step` codes further on, within the type's range. Zero and NaN stay."""
        bits, top = self.bits.astype(jnp.int32), self.element.bits_of(self.element.largest)
        moves = (bits >= self.least) & (bits <= top)
        return self.with_bits(jnp.where(moves, jnp.clip(bits + step, self.least, top), bits))

    def over(self, other: Self) -> jax.Array:
        """How many times `other` each scale is, for scales that were stepped from `other`."""
        return jnp.where(jnp.abs(other.floats) > 0, self.floats / other.floats, 1)

    def spread(self, x: jax.Array, pieces: jax.Array) -> jax.Array:
        """Lines a value for each block up with the elements of `pieces`."""
        *_, count, size = pieces.shape
        if self.format.block > size:
            x = jnp.repeat(x, self.format.block // size, -1)[..., :count]
        return x[..., None]


class PowersOfTwo(BlockScales):
    """E8M0 scales. They are worked with as integers, since XLA takes 2^-127 for zero."""

    neighbours = (0, 1, -1)
    least = 0

    @classmethod
    def choose(cls, rounding: Rounding, peaks: jax.Array, overall: jax.Array | None) -> Self:
        format = rounding.format
        field = (packing.magnitude_bits(peaks) + rounding.scale_carry) >> MANTISSA_BITS
        bits = jnp.clip(field - format.element.max_exponent - format.shift, 0, E8M0_NAN - 1)
        return cls(format, bits.astype(jnp.uint8))

    def remove(self, pieces: jax.Array) -> jax.Array:
        limit = self.format.element.finite_limit
        pieces = jnp.where(jnp.abs(pieces) > limit, jnp.copysign(limit, pieces), pieces)
        return packing.ldexp(pieces, -self.spread(self._exponents, pieces))

    def apply(self, pieces: jax.Array) -> tuple[jax.Array, jax.Array]:
        is_nan = self.spread(self.bits == E8M0_NAN, pieces)
        return jnp.where(is_nan, jnp.nan, pieces), self.spread(self._exponents, pieces)

    @property
    def units(self) -> jax.Array:
        return packing.power_of_two(jnp.maximum(self._exponents, -packing.EXPONENT_BIAS))

    def over(self, other: Self) -> jax.Array:
        return packing.power_of_two(self._exponents - other._exponents)

    @property
    def _exponents(self) -> jax.Array:
        return self.bits.astype(jnp.int32) - E8M0_BIAS + self.format.shift


class TwoLevelScales(BlockScales):
    """8-bit floats, under a global scale with which a matrix's largest value takes the largest."""

    # In E4M3, these put the maximum of a block of E2M1 between about 3.3 and 8.
    neighbours = (0, 1, -1, 2, -2, 3, -3, 4, 5, 6)

    @classmethod
    def choose(cls, rounding: Rounding, peaks: jax.Array, overall: jax.Array | None) -> Self:
        assert overall is not None
        element, scale = (part.element for part in rounding.format.parts[:2])
        ratio = overall * np.float32(1 / (element.largest * scale.largest))
        global_scale = jnp.where(overall > 0, jnp.maximum(ratio, _SMALLEST_NORMAL), 1)
        wanted = divide(peaks, global_scale) * np.float32(1 / element.largest)
        codes = packing.encode(wanted, scale, jnp.float32(0) if rounding.rounds_scales_up else None)
        bits = jnp.where(peaks > 0, jnp.maximum(codes, 1), 0)
        return cls(rounding.format, bits, jnp.broadcast_to(global_scale, (*bits.shape[:-1], 1)))

    def apply(self, pieces: jax.Array) -> tuple[jax.Array, jax.Array]:
        values = pieces * self.spread(self.floats, pieces)
        if self.global_scale is None:
            return values, jnp.zeros((*pieces.shape[:-1], 1), jnp.int32)
        fractions, exponents = jnp.frexp(self.global_scale[..., None])
        return values * fractions, exponents


class FloatScales(BlockScales):
    """Wide floats, which put each block's largest value on the largest element under any rule."""

    @classmethod
    def choose(cls, rounding: Rounding, peaks: jax.Array, overall: jax.Array | None) -> Self:
        largest = jnp.float32(rounding.format.element.largest)
        wanted = divide(peaks, largest)
        # The largest value of all may round up to a scale under which it would be infinite.
        wanted = packing.from_bits(wanted.view(jnp.int32) - jnp.isinf(wanted * largest))
        return cls.at_least(rounding.format, wanted, peaks > 0)

    @classmethod
    def at_least(cls, format: Format, wanted: jax.Array, is_used: jax.Array) -> Self:
        """A narrow scale rounds up, so that no element saturates. One that cannot becomes NaN."""
        scale, wanted = format.parts[1], jnp.maximum(wanted, _SMALLEST_NORMAL)
        chosen = cls(format, wanted.astype(scale.dtype).view(scale.bits_dtype))
        chosen = chosen.with_bits(jnp.where(is_used, chosen.bits + (chosen.floats < wanted), 0))
        return chosen.with_nan(wanted > scale.element.largest)

    def values(self, pieces: jax.Array) -> jax.Array:
        if self.format.block != WHOLE:
            return super().values(pieces)
        # Two products are quicker. XLA would take a subnormal scale for zero, so that is lifted.
        lift = jnp.where(packing.magnitude_bits(self.floats) > packing.MANTISSA_MASK, 0, 64)
        lifted, back = packing.ldexp(self.floats, lift), packing.power_of_two(-lift)
        return pieces * lifted[..., None] * back[..., None]

    @property
    def neighbours(self) -> tuple[int, ...]:
        """Eight steps that span a factor of two."""
        return tuple(step << self.element.mantissa_bits - 3 for step in range(8))


class IntegerScales(FloatScales):
    """Wide floats of either sign for integers. Unsigned ones have a zero point or an offset too."""

    @classmethod
    def spanning(cls, format: Format, below: jax.Array, above: jax.Array) -> Self:
        """The least scales that reach so far below zero, and so far above."""
        top, is_used = jnp.float32(format.element.largest), (below > 0) | (above > 0)
        if format.zero:
            chosen = cls.at_least(format, divide(below, top) + divide(above, top), is_used)
            return chosen.with_zeros(jnp.round(divide(below, chosen.floats)))
        # There is one more negative element, so the sign gives that side to the largest magnitude.
        far, near = jnp.maximum(below, above), jnp.minimum(below, above)
        chosen = cls.at_least(format, jnp.maximum(divide(far, top + 1), divide(near, top)), is_used)
        sign = (above > below).astype(chosen.bits.dtype) << chosen.element.bits - 1
        return chosen.with_bits(chosen.bits | sign)

    def with_zeros(self, origins: jax.Array) -> Self:
        zero = jnp.clip(jnp.nan_to_num(origins), 0, self.format.element.largest).astype(jnp.uint8)
        return dataclasses.replace(self, zero=zero)

    def remove(self, pieces: jax.Array) -> jax.Array:
        # No value may round up past float32's largest.
        size = jnp.abs(self.floats)
        most = jnp.floor(divide(jnp.float32(F32.largest), size))
        most = self.spread(jnp.where(jnp.isinf(most * size), most - 1, most), pieces)
        units = jnp.clip(super().remove(pieces), -most, most)
        return units if self.zero is None else units + self.spread(self.origins, pieces)

    def apply(self, pieces: jax.Array) -> tuple[jax.Array, jax.Array]:
        sizes = functools.reduce(jnp.maximum, map(packing.magnitude_bits, self._coefficients))
        exponents = jnp.maximum(sizes >> MANTISSA_BITS, 1) - packing.EXPONENT_BIAS
        lowered = (packing.ldexp(x, -exponents) for x in self._coefficients)
        return self._affine(pieces, *lowered), self.spread(exponents, pieces)

    def values(self, pieces: jax.Array) -> jax.Array:
        if not self.format.has_wide_range:
            return self._affine(pieces, *self._coefficients)
        values, exponents = self.apply(pieces)
        return values * packing.power_of_two(jnp.minimum(exponents, packing.EXPONENT_BIAS))

    @property
    def neighbours(self) -> tuple[int, ...]:
        """Each is a factor, and for unsigned elements one of the two nearest zero points."""
        return tuple(range(1 + _FACTORS * (1 if self.zero is None else 2)))

    def stepped(self, step: jax.Array | int) -> Self:
        # Clipping pays most where the elements are few, and where many values share them.
        spare = (2 if self.format.block == WHOLE else 1) / (self.format.element.largest + 1)
        spare *= 1 if self.zero is None else 2
        factors = np.linspace(1 - 2.6 * spare, 1 + 0.4 * spare, _FACTORS, dtype=np.float32)
        factor = jnp.asarray(factors)[(step - 1) % _FACTORS]
        scale = self.format.parts[1]
        moved = self.with_bits((self.floats * factor).astype(scale.dtype).view(scale.bits_dtype))
        moves = (step > 0) & (jnp.abs(moved.floats) > 0) & jnp.isfinite(moved.floats)
        moved = self.with_bits(jnp.where(moves, moved.bits, self.bits))
        if self.zero is None:
            return moved
        middle = self.format.element.largest / 2
        origins = jnp.floor(middle + (self.origins - middle) / factor) + (step > _FACTORS)
        return moved.with_zeros(jnp.where(moves, origins, self.origins))

    @property
    def _coefficients(self) -> list[jax.Array]:
        """Each block's scale, and its offset if it has one."""
        if self.zero is None or not self.format.has_offset:
            return [self.floats]
        return [self.floats, self.with_bits(self.zero).floats]

    def _affine(
        self, pieces: jax.Array, scale: jax.Array, offset: jax.Array | None = None
    ) -> jax.Array:
        scale = self.spread(scale, pieces)
        if offset is None:
            return (pieces - self.spread(self.origins, pieces)) * scale
        # The offset may cancel a product, so that must be exact. It is, with a part of the scale.
        coarse = packing.from_bits(scale.view(jnp.int32) & -(1 << self.format.element.bits))
        values = pieces * coarse + self.spread(offset, pieces)
        return values + pieces * (scale - coarse) if self.element == F32 else values


def kind_of(format: Format) -> type[BlockScales]:
    if format.has_float_scale:
        return IntegerScales if format.element.is_integer else FloatScales
    return TwoLevelScales if format.has_global_scale else PowersOfTwo


def of(format: Format, parts: Mapping[str, jax.Array]) -> BlockScales:
    """The scales among an operand's `parts`, each of which may be in its own type, or bits."""
    bits = {x.name: parts[x.name].view(x.bits_dtype) for x in format.parts[1:] if x.name in parts}
    global_scale = bits["global_scale"].view(jnp.float32) if "global_scale" in bits else None
    zero = bits[format.parts[2].name] if format.zero else None
    return kind_of(format)(format, bits["scale"], global_scale, zero)


def by_rule(
    rounding: Rounding, runs: jax.Array, largest: jax.Array, overall: jax.Array | None
) -> BlockScales:
    """The scales of `runs`, whose largest magnitudes have the bits `largest`, `[..., N, runs]`.

    `overall` is the result of the first pass, `[..., 1]`, where the format needs one.
    """
    format = rounding.format

    def of_blocks(x: jax.Array) -> jax.Array:
        size = format.block // format.run or x.shape[-1]
        return across_rows(jnp.max, _pooled(jnp.max, x, size), format)

    if format.block == WHOLE and overall is not None:
        largest = jnp.broadcast_to(packing.magnitude_bits(overall), (*largest.shape[:-1], 1))
    else:
        largest = of_blocks(largest)
    is_lost = largest >= INFINITY_BITS
    if format.is_lopsided:
        sides = (jnp.where(is_lost, 0, of_blocks(jnp.max(x, -1, initial=0))) for x in (-runs, runs))
        return IntegerScales.spanning(format, *sides).with_nan(is_lost)
    peaks = packing.from_bits(jnp.where(is_lost, 0, largest))
    return kind_of(format).choose(rounding, peaks, overall).with_nan(is_lost)


def across_rows(reduce: Callable[..., jax.Array], x: jax.Array, format: Format) -> jax.Array:
    """Reduces each of `[..., N, blocks]` with those of the rows that share its scale."""
    rows = x.shape[-2]
    size = min(format.block_rows or rows, rows)
    return jnp.repeat(_pooled(reduce, x.mT, size), size, -1)[..., :rows].mT if size > 1 else x


def _pooled(reduce: Callable[..., jax.Array], x: jax.Array, size: int) -> jax.Array:
    return reduce(packing.split_last(packing.pad_last(x, round_up(x.shape[-1], size)), size), -1)
