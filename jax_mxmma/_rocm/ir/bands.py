"""Keeps extreme E8M0 scales exact where scales are folded into bfloat16 elements.

bfloat16 has no room for an element times 2**-127 or 2**127. So scales fall in three bands, and a
pass along K takes the blocks of one: it shifts their scales towards the middle and undoes that on
its sums. The pass over the moderate band notes whether the others are needed, which is rare.
"""

import functools
import operator
from collections.abc import Iterable

from jax_mxmma._core.formats import E8M0_BIAS, E8M0_NAN, Format
from jax_mxmma._rocm.ir import emit
from jax_mxmma._rocm.ir.emit import Value
from jax_mxmma._rocm.ir.expand import power_of_two

COUNT = 3  # Moderate, low and high, in that order.
_MODERATE = range(32, 224)
_SHIFT = 64


def keep(band: Value, words: Value, scale: Value) -> tuple[Value, Value]:
    """A block and its shifted scale if that is in `band`, and otherwise zeros. NaN stays NaN."""
    is_kept = _is_in(band, scale)
    unused = emit.select(emit.equal(scale, E8M0_NAN), E8M0_NAN, E8M0_BIAS)
    return emit.select(is_kept, words, 0), emit.select(is_kept, scale + _shift(band), unused)


def dropped(band: Value, format: Format, words: Value, scale: Value) -> Value:
    """Not zero if `keep` loses something. A block of zeros has scale byte 0, and loses nothing."""
    bits = format.element.bits
    magnitude = (1 << bits) - 1 if format.element.is_integer else (1 << bits - 1) - 1
    mask = sum(magnitude << bits * index for index in range(format.block))
    masked = [word & (mask >> 32 * at) % 2**32 for at, word in enumerate(emit.elements(words))]
    is_safe = _is_in(band, scale) | emit.equal(scale, E8M0_NAN)
    return emit.select(is_safe, 0, functools.reduce(operator.or_, masked))


def unshift(bands: Iterable[Value], sums: Value) -> Value:
    """Undoes the shifts of `keep`, in two halves because 2**128 is no float32."""
    exponent = (2 * E8M0_BIAS - emit.constant(sum(map(_shift, bands)))) // 2
    half = emit.broadcast(power_of_two(exponent), sums.length)
    return emit.convert("extf", sums, "f32") * half * half


def _is_in(band: Value, scale: Value) -> Value:
    first = _by_band(band, _MODERATE.start, 0, _MODERATE.stop)
    count = _by_band(band, len(_MODERATE), _MODERATE.start, E8M0_NAN - _MODERATE.stop)
    return emit.less(scale - first, count)


def _shift(band: Value) -> Value:
    return _by_band(band, 0, _SHIFT, -_SHIFT)


def _by_band(band: Value, moderate: int, low: int, high: int) -> Value:
    return emit.select(emit.equal(band, 0), moderate, emit.select(emit.equal(band, 1), low, high))
