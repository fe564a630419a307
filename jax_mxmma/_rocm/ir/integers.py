"""Decodes integers with float scales: each element less its zero point, exactly, to bfloat16.

The scales multiply the sums. An offset is split into the nearest zero point and a rest, which
multiplies the sum of the other operand. No term is then much larger than the weight itself.
"""

from collections.abc import Mapping

from jax_mxmma._core.formats import E4M3, F16, F32, I4, U4, U8, Element, Format
from jax_mxmma._rocm.hardware.chips import Chip
from jax_mxmma._rocm.hardware.instructions import FNUZ
from jax_mxmma._rocm.ir import decode, emit, floats
from jax_mxmma._rocm.ir.emit import Value

_NIBBLES = 0x0F0F0F0F
_ROUNDER = 1.5 * 2.0**F32.mantissa_bits  # A sum with this has no fraction.


def to_bfloat16(
    chip: Chip, element: Element, words: Value, zero: Value | None, step: int, steps: int
) -> Value:
    """One of the `steps` in a lane's words. `zero` is the float32 zero point of unsigned ones."""
    if element == I4:
        words, zero = words ^ 8 * 0x11111111, emit.constant(8.0, "f32")
    if element.bits == 4 and chip.widens_mx and zero:
        return _widen_nibbles(chip, emit.part(words, step, steps), zero)
    count, per_word = 32 * words.length // element.bits // steps, 32 // element.bits
    source, each = emit.elements(words), []
    for word, at in (divmod(index, per_word) for index in range(step * count, (step + 1) * count)):
        if element.bits == 8:
            each.append(_byte(source[word], zero, at))
            continue
        codes = source[word] >> at % 2 * 4 & _NIBBLES
        if chip.converted_fp8 == 2 and zero:
            each.append(_small_byte(chip, codes, zero, at // 2))
        else:  # Or LLVM masks each byte again.
            each.append(_byte(emit.opaque(codes), zero, at // 2))
    return decode.top_halves([floats.to_bits(x) for x in each])


def _byte(word: Value, zero: Value | None, at: int) -> Value:
    if zero is None:
        return emit.convert("sitofp", emit.convert("trunci", word >> 8 * at, "i8"), "f32")
    pair = [widened(U8, word >> 8 * x) for x in (at & 2, at | 1)]
    return emit.element(emit.from_elements(pair) - decode.paired(zero), at % 2)


def _small_byte(chip: Chip, word: Value, zero: Value, at: int) -> Value:
    """The first 16 codes of FP8 are evenly spaced, and one instruction converts two of them."""
    half = "true" if at >= 2 else "false"
    pair = emit.pure("rocdl.cvt.pk.f32.fp8", "vector<2xf32>", word, wordSel=half)
    spacing = float((FNUZ if chip.has_fnuz else E4M3).values()[1])
    return emit.element(floats.fma(pair, 1 / spacing, floats.negated(decode.paired(zero))), at % 2)


def _widen_nibbles(chip: Chip, words: Value, zero: Value) -> Value:
    """As `_small_byte`, with eight conversions at a time and arithmetic in bfloat16."""
    (codes,) = decode.to_int8(U4, words)
    (wide,) = decode.plain(chip, E4M3, codes, 0, 1)
    negated = decode.top_halves([floats.to_bits(floats.negated(zero))] * 2 * wide.length)
    values, addend = (emit.bitcast(x, emit.vector(2 * x.length, "bf16")) for x in (wide, negated))
    return emit.bitcast(floats.fma(values, 1 / float(E4M3.values()[1]), addend), wide.type)


def factor(format: Format, name: str, stored: Mapping[str, Value]) -> Value:
    """A block's "scale", "zero_point" or "offset" in float32, from a word of each stored part.

    Where the format has an offset, that is what the zero point leaves of it.
    """
    assert format.scale
    if name == "zero_point" and not format.has_offset:
        return widened(U8, stored[name])
    scale = widened(format.scale, stored["scale"])
    if name == "scale":
        return scale
    offset = widened(format.scale, stored["offset"])
    zero = _nearest_zero(format, scale, offset)
    return zero if name == "zero_point" else floats.fma(zero, scale, offset)


def widened(element: Element, word: Value) -> Value:
    """The value in the low bits of a word whose others are zero."""
    if element == U8:
        return emit.convert("uitofp", word & 0xFF, "f32")
    if element == F16:
        return emit.convert("extf", emit.bitcast(emit.convert("trunci", word, "i16"), "f16"), "f32")
    return floats.from_bits(word << 32 - element.bits)


def _nearest_zero(format: Format, scale: Value, offset: Value) -> Value:
    """The reciprocal flushes subnormals, so its input is kept in the middle of the range."""
    shift = emit.constant(1.0, "f32")
    if format.has_wide_range:
        is_small = floats.is_below(floats.absolute(scale), 1.0)
        shift = emit.select(is_small, *(emit.constant(2.0**x, "f32") for x in (64, -64)))
        offset *= shift
    divisor = floats.fma(scale, shift, 2.0**F32.min_exponent)
    reciprocal = emit.intrinsic("llvm.amdgcn.rcp", "f32", divisor)
    place = floats.fma(floats.negated(offset), reciprocal, _ROUNDER)
    (nearest,) = emit.elements(floats.clamp(place, _ROUNDER, _ROUNDER + format.element.largest))
    return nearest - emit.constant(_ROUNDER, "f32")
