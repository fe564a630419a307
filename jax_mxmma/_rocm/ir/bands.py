"""Keeps every E8M0 scale exact where scales are folded into bfloat16 elements.

bfloat16 has no room for an element times 2**-127 or 2**127. The first pass along K masks nothing:
it lifts all scales clear of the lower end, and only tracks the largest. If that was too large or
NaN, or if a sum is not finite, its sums are thrown away, which is rare. Then the scales fall in
three bands, and each further pass takes the blocks of one, shifted towards the middle.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from jax_mxmma._core.formats import E8M0_BIAS, E8M0_NAN, Format
from jax_mxmma._rocm.ir import decode, emit, floats
from jax_mxmma._rocm.ir.emit import Int, Value

_COUNT = 3  # Moderate, low and high, in that order.
_MODERATE = range(32, 224)
LIFT, _SHIFT = _MODERATE.start, 64
LARGEST_LIFTED = _MODERATE[-1] - LIFT

# Takes each operand's band, or none for the first pass. Gives sums, and the largest scale byte.
Pass = Callable[[dict[str, Value]], tuple[list[Value], Value]]


def keep(band: Value, words: Value, scale: Value) -> tuple[Value, Value]:
    """A block and its shifted scale if that is in `band`, and otherwise zeros. NaN stays NaN."""
    is_kept = _is_in(band, scale)
    unused = emit.select(emit.equal(scale, E8M0_NAN), E8M0_NAN, E8M0_BIAS)
    return emit.select(is_kept, words, 0), emit.select(is_kept, scale + _shift(band), unused)


def dropped(band: Value, format: Format, words: Value, scale: Value) -> Value:
    """A word that is not zero if `keep` loses something. A block of zeros loses nothing."""
    bits = format.element.bits
    magnitude = (1 << bits) - 1 if format.element.is_integer else (1 << bits - 1) - 1
    mask = sum(magnitude << bits * index for index in range(format.block))
    masked = [word & (mask >> 32 * at) % 2**32 for at, word in enumerate(emit.elements(words))]
    is_safe = _is_in(band, scale) | emit.equal(scale, E8M0_NAN)
    return emit.select(is_safe, 0, functools.reduce(operator.or_, masked))


def exact_sums(
    operands: Sequence[str], one_pass: Pass, anywhere: Callable[[Value], Value]
) -> list[Value]:
    """`anywhere` says whether a condition holds in any of the lanes that make passes together."""
    sums, largest_scale = one_pass({})
    if not operands:
        return sums
    sums = _unshifted(sums, LIFT * len(operands))
    failed = anywhere(emit.less(LARGEST_LIFTED, largest_scale) | any_not_finite(sums))

    def add_band(index: Value, totals: list[Value]) -> list[Value]:
        bands = {name: index // _COUNT**digit % _COUNT for digit, name in enumerate(operands)}
        parts = _unshifted(one_pass(bands)[0], sum(map(_shift, bands.values())))
        return [total + part for total, part in zip(totals, parts, strict=True)]

    passes = emit.select(failed, _COUNT ** len(operands), 0)
    return emit.repeat(passes, add_band, [emit.select(failed, 0, each) for each in sums])


def any_not_finite(sums: Sequence[Value]) -> Value:
    zeros = emit.constant(0, sums[0].type)
    for each in sums:
        zeros = floats.fma(each, 0.0, zeros)
    return emit.less(0, floats.fold("arith.ori", floats.to_bits(zeros)))


def _unshifted(sums: Iterable[Value], shift: Int) -> list[Value]:
    """A shift of 128 is undone in two halves, because 2**128 is no float32."""
    sums = [emit.convert("extf", each, "f32") for each in sums]
    if isinstance(shift, int):
        return [each * 2.0**-shift for each in sums]
    half = floats.like(sums[0], decode.power_of_two((2 * E8M0_BIAS - shift) // 2))
    return [each * half * half for each in sums]


def _is_in(band: Value, scale: Value) -> Value:
    first = _by_band(band, _MODERATE.start, 0, _MODERATE.stop)
    count = _by_band(band, len(_MODERATE), _MODERATE.start, E8M0_NAN - _MODERATE.stop)
    return emit.less(scale - first, count)


def _shift(band: Value) -> Value:
    return _by_band(band, 0, _SHIFT, -_SHIFT)


def _by_band(band: Value, moderate: int, low: int, high: int) -> Value:
    return emit.select(emit.equal(band, 0), moderate, emit.select(emit.equal(band, 1), low, high))
