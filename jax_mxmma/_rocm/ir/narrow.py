"""Rounds a lane's float32 values to narrow codes, and packs those into words."""

import functools
import operator

from jax_mxmma._core.formats import F32, Element
from jax_mxmma._rocm.hardware.conversions import Conversion
from jax_mxmma._rocm.ir import emit, floats
from jax_mxmma._rocm.ir.decode import permute
from jax_mxmma._rocm.ir.emit import Int, Value

# Codes are worked out in fixed point. A threshold has this many bits, which leaves the top byte.
FRACTION_BITS = 24
_ONE = 1 << FRACTION_BITS
_EACH_BYTE, _EACH_HALF = 0x01010101, 0x00010001
_ZERO_BYTE = 12  # As a permutation selects it.
_SHIFTS_OUT_FRACTIONS = 1.5 * 2**F32.mantissa_bits
_LARGEST_SUBNORMAL = 2.0**F32.min_exponent * (1 - 2.0**-F32.mantissa_bits)


def convert(conversion: Conversion, element: Element, values: Value, scale: Value) -> Value:
    """The words of `values / 2**(scale - 127)`, by the chip's own instruction."""
    name, bits = f"rocdl.{conversion.op}", conversion.count * element.bits
    # Byte 0 gives 2^-127 both as an exponent and as a whole float, which may be what is read.
    divisor = floats.larger(scale << F32.mantissa_bits, floats.SMALLEST_NORMAL // 2)
    scales = [floats.from_bits(divisor)] if conversion.is_scaled else []
    words: list[Value] = []
    for index in range(values.length // conversion.count):
        sources = _deal(values, index * conversion.count, conversion)
        if not conversion.selector:
            words += emit.elements(emit.pure(name, emit.bytes_type(bits // 8), *sources, *scales))
            continue
        at = index % (32 // bits)
        type = "vector<2xi16>" if bits == 16 and conversion.is_scaled else "i32"
        # The first part may overwrite any register, and its own source saves a move.
        old = emit.bitcast(words.pop() if at else sources[0], type)
        if conversion.needs_gap and at == 1:
            # LLVM leaves the gap after every part but the first, and after any inline assembly.
            old = emit.opaque(old)
        operands = [old, *sources, *scales] if conversion.is_scaled else [*sources, old]
        part: dict[str, str | int] = {
            conversion.selector: ("false", "true")[at] if bits == 16 else at
        }
        words.append(emit.bitcast(emit.pure(name, type, *operands, **part), "i32"))
    return emit.from_elements(words)


def _deal(values: Value, start: int, conversion: Conversion) -> list[Value]:
    end, step = start + conversion.count, conversion.sources
    hands = [range(first, end, step) for first in range(start, start + step)]
    return [emit.shuffle(values, values, x) if x[1:] else emit.element(values, x[0]) for x in hands]


def encode(element: Element, values: Value, boosts: Value | None, top: Value | float) -> Value:
    """The words of `values`, saturated at `top`, on any chip. `magnitude_codes` has `boosts`."""
    if element.is_integer:
        return _encode_integers(element, values, boosts, top)
    magnitudes, bits = magnitude_codes(element, values, boosts, top), element.bits

    def codes(first: int, step: int) -> Value:
        """The codes of every `step`th value from `first` on, one in each byte."""
        positions = range(first, values.length, step)
        code, sign = (
            _bytes(emit.shuffle(x, x, positions), 3) for x in (magnitudes, floats.to_bits(values))
        )
        return code | sign >> 8 - bits & _EACH_BYTE << bits - 1

    if bits == 4:
        return codes(0, 2) | codes(1, 2) << 4
    return codes(0, 1) if bits == 8 else _squeeze_fp6(codes(0, 1))


def magnitude_codes(
    element: Element, values: Value, boosts: Int | None, top: Value | float
) -> Value:
    """Words whose top bytes are the codes of `abs(values)`, saturated at `top`.

    Args:
      boosts: fractions of a step, which are added before the rest is cut off. Without them,
        rounding is to nearest even.
    """
    magnitudes, normal = floats.absolute(values), 2.0**element.min_exponent
    # Codes rise in proportion up to the first normal value, and then as a float's bits do.
    low = floats.clamp(magnitudes, 0.0, normal)
    high = floats.to_bits(floats.clamp(magnitudes, normal, top))
    shift = FRACTION_BITS + element.mantissa_bits - F32.mantissa_bits
    fixed = (high << shift) + _fixed_point(element, low, is_exact=boosts is not None)
    boosts = (fixed >> FRACTION_BITS & 1) + (_ONE // 2 - 1) if boosts is None else boosts
    return fixed + boosts - (floats.bits_of(normal) << shift) % 2**32


def _fixed_point(element: Element, magnitudes: Value, *, is_exact: bool) -> Value:
    """Counts the element's smallest steps. Only values below half a step lose bits.

    If those matter they round up, so that they still exceed the thresholds that they did.
    """
    factor = _ONE * 2.0 ** (element.mantissa_bits - element.min_exponent)
    if not is_exact:
        return emit.convert("fptoui", magnitudes * factor, "i32")
    # As on the xla path, a float32 subnormal does not exceed even a threshold of zero.
    scaled = floats.fma(magnitudes, factor, -_LARGEST_SUBNORMAL * factor)
    return emit.convert("fptoui", emit.intrinsic("llvm.ceil", scaled.type, scaled), "i32")


def nearest_integers(values: Value) -> Value:
    """Of values below 2^22, with ties to even."""
    return values + floats.like(values, _SHIFTS_OUT_FRACTIONS) - _SHIFTS_OUT_FRACTIONS


def _encode_integers(
    element: Element, values: Value, boosts: Value | None, top: Value | float
) -> Value:
    top = emit.constant(top, "f32")
    low = floats.negated(top) if element.is_signed else 0.0
    values = floats.clamp(values, low, floats.smaller(top, element.largest))
    if boosts is None:
        codes = floats.to_bits(values + floats.like(values, _SHIFTS_OUT_FRACTIONS))
    else:
        steps = _fixed_point(element, floats.absolute(values), is_exact=True)
        codes = steps + boosts >> FRACTION_BITS
        codes = emit.select(floats.is_below(values, 0.0), 0 - codes, codes)
    if element.bits == 8:
        return _bytes(codes, 0)
    even, odd = (
        _bytes(emit.shuffle(codes, codes, range(first, codes.length, 2)), 0) & 0xF * _EACH_BYTE
        for first in (0, 1)
    )
    return even | odd << 4


def _bytes(words: Value, *kept: int) -> Value:
    """Packs these bytes of every word."""
    picks = [(word, byte) for word in emit.elements(words) for byte in kept]
    return emit.from_elements([_gather(picks[at : at + 4]) for at in range(0, len(picks), 4)])


def _gather(picks: list[tuple[Value, int]]) -> Value:
    """A word of four bytes. One permutation takes those of two words, where LLVM would shift."""
    sources, parts = [*dict.fromkeys(word for word, _ in picks)], []
    for pair in zip(sources[::2], sources[1::2], strict=True):
        order = [
            4 * pair.index(word) + byte if word in pair else _ZERO_BYTE for word, byte in picks
        ]
        parts.append(permute(*pair, int.from_bytes(order, "little")))
    return functools.reduce(operator.or_, parts)


def _squeeze_fp6(words: Value) -> Value:
    """Packs a code in every byte to four codes in every three bytes."""
    pairs = words & 0x3F * _EACH_HALF | words >> 2 & 0xFC0 * _EACH_HALF
    return _bytes(pairs & 0xFFF | pairs >> 4 & 0xFFF000, 0, 1, 2)
