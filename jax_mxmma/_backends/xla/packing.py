"""From float32 to element codes to packed bytes and back, in plain JAX operations."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

from jax_mxmma._core.formats import Element

MANTISSA_BITS = 23
MANTISSA_MASK = (1 << MANTISSA_BITS) - 1
EXPONENT_BIAS = 127
INFINITY_BITS = 0xFF << MANTISSA_BITS


def magnitude_bits(x: jax.Array) -> jax.Array:
    """`abs(x)` as integers of the same order, with NaN above infinity."""
    return lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF


def exponent_of(magnitude: jax.Array) -> jax.Array:
    """From `magnitude_bits`. Zero and subnormal numbers give -127."""
    return (magnitude >> MANTISSA_BITS) - EXPONENT_BIAS


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def power_of_two(exponent: jax.Array) -> jax.Array:
    """For exponents from -126 to 127; -127 gives zero."""
    return from_bits((exponent + EXPONENT_BIAS) << MANTISSA_BITS)


def ldexp(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """`x * 2**exponent`, in integers because XLA flushes subnormal floats such as 2^-127."""
    magnitude = magnitude_bits(x)
    renormalised = magnitude_bits(magnitude.astype(jnp.float32)) - (149 << MANTISSA_BITS)
    normal = jnp.where(magnitude > MANTISSA_MASK, magnitude, renormalised)
    field = (normal >> MANTISSA_BITS) + exponent
    mantissa = normal & MANTISSA_MASK
    subnormal = (mantissa | (MANTISSA_MASK + 1)) >> jnp.clip(1 - field, 0, 31)
    scaled = jnp.where(field < 0xFF, (field << MANTISSA_BITS) | mantissa, INFINITY_BITS)
    scaled = jnp.where(field > 0, scaled, subnormal)
    scaled = jnp.where((magnitude == 0) | (magnitude >= INFINITY_BITS), magnitude, scaled)
    return from_bits(scaled | (lax.bitcast_convert_type(x, jnp.int32) ^ magnitude))


def divide(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """The nearest float32 to `x / divisor`, or zero if that is subnormal or `x` is zero.

    XLA's own quotient can be two steps off: it divides approximately on GPUs, and multiplies by
    reciprocals on any platform. So the remainder of a rough quotient settles it, in integers.
    """
    top, bottom = magnitude_bits(x), magnitude_bits(divisor)
    n, d = (bits & MANTISSA_MASK | MANTISSA_MASK + 1 for bits in (top, bottom))
    is_less = (n < d).astype(jnp.int32)
    n, inverse = n << is_less, 1 / d.astype(jnp.float32)
    steps = (n.astype(jnp.float32) * inverse * 2.0**MANTISSA_BITS).astype(jnp.int32)
    # Both terms wrap around, but their difference is small.
    remainder = (n << MANTISSA_BITS) - steps * d
    missing = jnp.floor(remainder.astype(jnp.float32) * inverse).astype(jnp.int32)
    steps += missing + (2 * (remainder - missing * d) > d).astype(jnp.int32)

    field = (top >> MANTISSA_BITS) - (bottom >> MANTISSA_BITS) + EXPONENT_BIAS - is_less
    bits = jnp.where(field < 0xFF, ((field - 1) << MANTISSA_BITS) + steps, INFINITY_BITS)
    sign = (x.view(jnp.int32) ^ divisor.view(jnp.int32)) & -(2**31)
    nearest = from_bits(jnp.where(field > 0, bits, 0) | sign)
    are_normal = jnp.minimum(top, bottom) > MANTISSA_MASK
    are_normal &= jnp.maximum(top, bottom) < INFINITY_BITS
    return jnp.where(are_normal, nearest, jnp.where(x == 0, x, x / divisor))


def encode(x: jax.Array, element: Element, threshold: jax.Array | None = None) -> jax.Array:
    """The codes of finite values, saturated.

    Rounds to nearest even, or away from zero where the fraction of a step exceeds `threshold`.
    """
    negative = lax.bitcast_convert_type(x, jnp.int32) < 0
    magnitude = jnp.abs(jnp.clip(x, element.smallest, element.largest))
    exponent = exponent_of(magnitude_bits(magnitude))
    exponent = jnp.clip(exponent, element.min_exponent, element.max_exponent)
    steps = magnitude * power_of_two(element.mantissa_bits - exponent)
    if threshold is None:
        code = jnp.round(steps).astype(jnp.int32)
    else:
        # Only some platforms take a subnormal value for zero.
        steps = jnp.where(magnitude_bits(x) > MANTISSA_MASK, steps, 0)
        code = steps.astype(jnp.int32) + (steps - jnp.floor(steps) > threshold).astype(jnp.int32)
    # A value that rounds up to the next power of two carries into the exponent field.
    code += (exponent - element.min_exponent) << element.mantissa_bits
    sign_bit = 1 << (element.bits - 1)
    negated = -code & (2 * sign_bit - 1) if element.is_integer else code | sign_bit
    return jnp.where(negative, negated, code).astype(jnp.uint8)


def nearest(x: jax.Array, element: Element) -> jax.Array:
    """The values of `encode`'s codes, in far fewer operations than decoding those."""
    x = jnp.clip(x, element.smallest, element.largest)
    step = _step_exponent(magnitude_bits(x), element)
    steps = lax.round(x * power_of_two(-step), lax.RoundingMethod.TO_NEAREST_EVEN)
    return steps * power_of_two(step)


def preceding(x: jax.Array, element: Element) -> jax.Array:
    """The element's value next below each positive one in `x`."""
    return x - power_of_two(_step_exponent(magnitude_bits(x) - 1, element))


def _step_exponent(magnitude: jax.Array, element: Element) -> jax.Array:
    """The exponent of the gap between the element's values, at the float32 with these bits."""
    exponent = exponent_of(magnitude)
    return jnp.clip(exponent, element.min_exponent, element.max_exponent) - element.mantissa_bits


def decode(data: jax.Array, element: Element) -> jax.Array:
    """The values of stored elements: int32 for integers, otherwise float32."""
    wide = jnp.int32 if element.is_integer else jnp.float32
    if data.dtype != jnp.uint8 or element.bits == 8:
        return lax.bitcast_convert_type(data, element.dtype).astype(wide)
    code = unpack(data, element.bits).astype(jnp.int32)
    sign_bit = 1 << (element.bits - 1)
    if element.is_integer:
        return (code ^ sign_bit) - sign_bit if element.is_signed else code
    magnitude = code & (sign_bit - 1)
    binade = jnp.maximum((magnitude >> element.mantissa_bits) - 1, 0)
    steps = (magnitude - (binade << element.mantissa_bits)).astype(jnp.float32)
    value = steps * power_of_two(binade + element.min_exponent - element.mantissa_bits)
    return jnp.where(code >= sign_bit, -value, value)


def pack(codes: jax.Array, bits: int) -> jax.Array:
    """Joins codes into one little-endian string of bits along the last axis."""
    return _regroup(codes, bits, 8)


def unpack(data: jax.Array, bits: int) -> jax.Array:
    def from_bytes(data: jax.Array) -> jax.Array:
        return _regroup(data, 8, bits)

    def from_words(data: jax.Array) -> jax.Array:
        return _regroup(lax.bitcast_convert_type(split_last(data, 4), jnp.uint32), 32, bits)

    # A CPU's vectors are filled better from the eight codes of a word than from the two of a byte.
    if bits == 4 and data.shape[-1] % 4 == 0:
        return lax.platform_dependent(data, cpu=from_words, default=from_bytes)
    return from_bytes(data)


def as_bytes(data: jax.Array) -> jax.Array:
    """Packs an array of a 4-bit dtype into bytes, and leaves any other as it is."""
    if jax.dtypes.itemsize_bits(data.dtype) >= 8:
        return data
    return lax.bitcast_convert_type(split_last(data, 2), jnp.uint8)


def split_last(x: jax.Array, size: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def merge_last(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def pad_last(x: jax.Array, size: int, fill: int = 0) -> jax.Array:
    """Extends the last axis to `size` with `fill`, which for a float8 type is a byte."""
    if x.shape[-1] == size:
        return x
    widths = [(0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1])]
    return move_bits(lambda x: jnp.pad(x, widths, constant_values=fill), x)


def zero_from(data: jax.Array, k: int, element: Element) -> jax.Array:
    """Keeps the first `k` elements of each stored row, and makes the rest zero."""
    if jax.dtypes.itemsize_bits(data.dtype) < 8:
        return pad_last(data[..., :k], data.shape[-1])
    mask = np.packbits(np.arange(8 * data.shape[-1]) < k * element.bits, bitorder="little")
    return (data.view(jnp.uint8) & mask.reshape(*[1] * (data.ndim - 1), -1)).view(data.dtype)


def move_bits(move: Callable[..., jax.Array], x: jax.Array, *arguments: Any) -> jax.Array:
    """`move(x, *arguments)`, for a function that only rearranges elements.

    Products take float8 arrays as they come. XLA widens those to move them, and across devices it
    adds zeros, which E8M0 lacks. So they move as bytes.
    """
    if jax.dtypes.itemsize_bits(x.dtype) != 8 or not jnp.issubdtype(x.dtype, jnp.floating):
        return move(x, *arguments)
    moved = move(x.view(jnp.uint8), *arguments).view(x.dtype)
    return _with_tangent_of(moved, move(x, *arguments)) if isinstance(x, Tracer) else moved


@jax.custom_jvp
def _with_tangent_of(x: jax.Array, twin: jax.Array) -> jax.Array:
    """Bytes have no tangent, and a lost one would read as a gradient of zero."""
    return x


_with_tangent_of.defjvp(lambda primals, tangents: (_with_tangent_of(*primals), tangents[1]))


def _regroup(fields: jax.Array, bits: int, new_bits: int) -> jax.Array:
    if bits == new_bits:
        return fields
    word_bits = math.lcm(bits, new_bits)
    groups = split_last(fields, word_bits // bits).astype(jnp.uint32)
    word = sum(
        (groups[..., i : i + 1] << i * bits for i in range(1, groups.shape[-1])), groups[..., :1]
    )
    if word_bits > max(bits, new_bits):  # XLA's CPU code for the other form is not vectorised.
        cut = [word >> shift & (1 << new_bits) - 1 for shift in range(0, word_bits, new_bits)]
        return merge_last(jnp.concatenate([x.astype(jnp.uint8) for x in cut], -1))
    shape = (*word.shape[:-1], word_bits // new_bits)
    shifts = lax.broadcasted_iota(jnp.uint32, shape, word.ndim - 1) * new_bits
    return merge_last((word >> shifts) & ((1 << new_bits) - 1)).astype(jnp.uint8)
