"""Decodes stored elements, in registers and exactly, to the type that an instruction takes.

Each function takes the words that a lane read for several steps along K, and gives those of one
`step`. What the steps have in common is built only once, as all pure operations are.
"""

import functools
import operator
from collections.abc import Callable

from jax_mxmma._core.formats import (
    BF16,
    E2M1,
    E4M3,
    E8M0,
    E8M0_BIAS,
    E8M0_NAN,
    F16,
    F32,
    I8,
    U8,
    Element,
    Format,
)  # fmt: skip
from jax_mxmma._rocm.hardware.chips import Chip
from jax_mxmma._rocm.hardware.conversions import TYPE_NAMES
from jax_mxmma._rocm.hardware.instructions import FNUZ, MX_BLOCK, TERMS
from jax_mxmma._rocm.ir import emit
from jax_mxmma._rocm.ir.emit import Value

_BF16_NAN = 0x7FC0
_TOP_HALF = 0xFFFF0000
_EACH_BYTE, _EACH_HALF = 0x01010101, 0x00010001
_SIGNS = 0x80 * _EACH_BYTE


def plain(chip: Chip, element: Element, words: Value, step: int, steps: int) -> list[Value]:
    """Terms whose sum is the operand."""
    if element.is_integer:
        per_word = max(1, steps // words.length)  # A step of a wave64 may take half a word.
        terms = to_int8(element, emit.part(words, step // per_word, steps // per_word))
        return [emit.part(term, step % per_word, per_word) for term in terms]
    if element in (F32, F16):
        words = emit.part(words, step, steps)
        typed = emit.bitcast(words, emit.vector(32 * words.length // element.bits, element.name))
        return _split(emit.convert("extf", typed, "f32"), TERMS[element])
    if chip.widens_mx:
        return [_widen(element, words, step, steps)]
    to_bf16 = _convert if chip.converts_mx else functools.partial(_multiply, chip)
    return [to_bf16(element, words, emit.constant(1.0, "f32"), step, steps)]


def scaled(
    chip: Chip,
    format: Format,
    words: Value,
    scales: Value,
    step: int,
    steps: int,
    *,
    may_be_nan: bool = True,
    evens_first: bool = False,
) -> Value:
    """32 elements times their scales. E8M0 ones must be moderate or NaN: see `bands`.

    `evens_first` reorders each eight, on a chip without conversions for MX.
    """
    element = format.element
    to_bf16: Callable[[Element, Value, Value, int, int], Value]
    to_bf16 = functools.partial(_multiply, chip, evens_first=evens_first)
    if element == E2M1:
        to_bf16 = functools.partial(_look_up, is_e8m0=format.scale == E8M0, evens_first=evens_first)
    if chip.widens_mx and element in TYPE_NAMES:
        to_bf16 = _widen_and_multiply
    if format.scale == E4M3:
        scale = _e4m3_scale(chip, format, scales, step, steps)
        if chip.converts_mx:
            one = emit.constant(1.0, "f32")
            values = emit.concatenate(_convert_pairs(element, "f32", words, one, step, steps))
            return _truncate(_times(values, scale))
        return to_bf16(element, words, scale, step, steps)
    assert format.scale == E8M0
    if chip.converts_mx and element in TYPE_NAMES:
        to_bf16 = _convert
    result = to_bf16(element, words, power_of_two(scales + format.shift), step, steps)
    return result if step or not may_be_nan else spoiled(result, emit.equal(scales, E8M0_NAN))


def to_float16(
    chip: Chip, format: Format, words: Value, scales: Value, step: int, steps: int
) -> Value:
    """32 FP4 elements times their E4M3 scales. Each is a normal float16, or zero or NaN."""
    if chip.converts_mx:
        one = emit.constant(1.0, "f32")
        halves = emit.concatenate(_convert_pairs(E2M1, "f16", words, one, step, steps))
    else:  # The low byte of each is zero, which is what selector 12 gives.
        highs = bytes(F16.bits_of(float(x)) >> 8 for x in E2M1.values()[:8])
        table = [emit.constant(int.from_bytes(highs[at : at + 4], "little")) for at in (0, 4)]
        count, pairs = 4 * words.length // steps, []
        for word, at in (divmod(pair, 4) for pair in range(step * count, (step + 1) * count)):
            nibbles = (_nibbles(emit.element(words, word), is_high) for is_high in (False, True))
            evens, odds = (permute(table[0], table[1], index) | signs for index, signs in nibbles)
            pairs.append(permute(evens, odds, 0x040C000C + at * 0x01000100))
        halves = emit.bitcast(emit.from_elements(pairs), emit.vector(2 * count, "f16"))
    if chip.converted_fp8 and not chip.has_fnuz:
        scale = emit.convert("truncf", _e4m3_scale(chip, format, scales, step, steps), "f16")
    else:
        both, factor = _as_float16(E4M3, permute(scales, scales, 0x0C010C00), 0)
        scale = emit.element(both * factor, step * MX_BLOCK // steps // format.block)
    product = halves * emit.broadcast(scale, halves.length)
    return emit.bitcast(product, emit.vector(halves.length // 2, "i32"))


def _e4m3_scale(chip: Chip, format: Format, scales: Value, step: int, steps: int) -> Value:
    values, factor = _to_float32(chip, E4M3, emit.concatenate([scales]))
    return emit.element(values, step * MX_BLOCK // steps // format.block) * factor


def spoiled(words: Value, is_nan: Value) -> Value:
    """One NaN is enough to reach every sum that a block of bfloat16 is part of."""
    first, *rest = emit.elements(words)
    return emit.from_elements([emit.select(is_nan, _BF16_NAN, first), *rest])


def values(element: Element, words: Value, count: int) -> Value:
    """The first `count` in float32, by short code that is not quick."""
    if element == F16:
        return emit.convert("extf", emit.bitcast(words, emit.vector(count, "f16")), "f32")
    source, bits, codes = emit.elements(words), element.bits, []
    for word, at in (divmod(index * bits, 32) for index in range(count)):
        codes.append(source[word] >> at | (source[word + 1] << 32 - at if at + bits > 32 else 0))
    each = emit.from_elements(codes)
    if element == E8M0:  # Byte 0 is subnormal, and byte 255 is NaN.
        each = each << 1 | emit.convert("extui", emit.less((each + 1) & 0xFF, 2), "i32")
    if element.is_integer and element != I8:  # A signed one has its top bit flipped and taken off.
        top = element.is_signed << bits - 1
        found = emit.convert("uitofp", each & (1 << bits) - 1 ^ top, "f32")
        return found - top
    if bits > 8 or element == E8M0:
        return emit.bitcast(each << (32 - bits if bits > 8 else 22), emit.vector(count, "f32"))
    found, factor = _decode(element, each)
    return emit.shuffle(found, found, range(0, 4 * count, 4)) * factor


def to_fnuz(words: Value) -> Value:
    """E4M3 of one row as the FNUZ codes of half its values. -0 becomes 0.

    A NaN fills the first word instead of its own byte, which no sum along the row can tell.
    """
    # Or LLVM rearranges the AND and the OR below, which are one instruction.
    magnitudes = emit.opaque(words & 0x7F * _EACH_BYTE)
    # Any magnitude but zero carries into the top bit, and so keeps its sign.
    first, *rest = emit.elements(magnitudes + 0x7F * _EACH_BYTE & words | magnitudes)
    nans = functools.reduce(operator.or_, emit.elements(magnitudes + _EACH_BYTE)) & _SIGNS
    codes = [emit.select(emit.equal(nans, 0), first, _SIGNS), *rest]
    return emit.bitcast(emit.from_elements(codes), words.type)


def power_of_two(biased_exponent: Value) -> Value:
    return emit.bitcast(biased_exponent << F32.mantissa_bits, "f32")


def _convert(element: Element, words: Value, scale: Value, step: int, steps: int) -> Value:
    """Decodes with the instructions made for that, which read only the exponent of `scale`."""
    if element.bits == 6:
        name = f"rocdl.cvt.scalef32.pk32.bf16.{TYPE_NAMES[element]}"
        whole = emit.pure(name, "vector<32xbf16>", words, scale)
        return emit.part(emit.bitcast(whole, "vector<16xi32>"), step, steps)
    pairs = _convert_pairs(element, "bf16", words, scale, step, steps)
    return emit.from_elements([emit.bitcast(pair, "i32") for pair in pairs])


def _convert_pairs(
    element: Element, scalar: str, words: Value, scale: Value, step: int, steps: int
) -> list[Value]:
    name = f"rocdl.cvt.scalef32.pk.{scalar}.{TYPE_NAMES[element]}"
    per_word = 16 // element.bits
    count = per_word * words.length // steps
    pairs = []
    for pair in range(step * count, (step + 1) * count):
        word, at = divmod(pair, per_word)
        pick: dict[str, str | int] = (
            {"srcSelIndex": at} if per_word == 4 else {"srcLoHiSel": "true" if at else "false"}
        )
        pairs += [emit.pure(name, emit.vector(2, scalar), emit.element(words, word), scale, **pick)]
    return pairs


def _widen(element: Element, words: Value, step: int, steps: int) -> Value:
    """Decodes with scales of one, as the ISA guide and LLVM disagree on a scale's lane."""
    count = 16 if element.bits == 6 else 8
    if (ways := steps * count * element.bits // (32 * words.length)) > 1:  # Steps that share one.
        return emit.part(_widen(element, words, step // ways, steps // ways), step % ways, ways)
    name = f"rocdl.cvt.scale.pk{count}.bf16.{TYPE_NAMES[element]}"
    words, ones = emit.part(words, step, steps), emit.constant(E8M0_BIAS * _EACH_BYTE)
    groups, parts = 32 * words.length // (count * element.bits), []
    for group in range(groups):
        codes = emit.bitcast(
            emit.part(words, group, groups), emit.bytes_type(count * element.bits // 8)
        )
        parts.append(emit.pure(name, emit.vector(count, "bf16"), codes, ones, scaleSel=0))
    return emit.bitcast(emit.concatenate(parts), emit.vector(groups * count // 2, "i32"))


def _widen_and_multiply(
    element: Element, words: Value, scale: Value, step: int, steps: int
) -> Value:
    values, bits = _widen(element, words, step, steps), emit.bitcast(scale, "i32")
    scales = emit.broadcast(permute(bits, bits, 0x03020302), values.length)
    left, right = (emit.bitcast(x, emit.vector(2 * x.length, "bf16")) for x in (values, scales))
    return emit.bitcast(left * right, values.type)


def _look_up(
    element: Element,
    words: Value,
    scale: Value,
    step: int,
    steps: int,
    *,
    is_e8m0: bool,
    evens_first: bool,
) -> Value:
    """FP4 has eight magnitudes, so one byte permutation finds half of each of four results."""
    magnitudes = [float(value) for value in element.values()[:8]]
    if is_e8m0:  # A power of two only adds to the exponents of those that are not zero.
        bits = emit.bitcast(scale, "i32")
        both, moves = (
            top_halves([bits, bits]),
            [BF16.bits_of(x) - BF16.bits_of(1) for x in magnitudes],
        )
        table = [bits + (moves[1] << 16) % 2**32]
        table += [emit.element(both, 0) + (moves[at] | moves[at + 1] << 16) for at in (2, 4, 6)]
    else:
        table = emit.elements(_truncate(emit.from_elements([scale * x for x in magnitudes])))
    low, high = (
        [permute(table[at], table[at + 1], order) for at in (0, 2)]
        for order in (0x06040200, 0x07050301)
    )
    count = 2 * words.length // steps
    pairs = []
    for word, half in (divmod(at, 2) for at in range(step * count, (step + 1) * count)):
        codes = emit.element(words, word)
        if not evens_first:
            codes = permute(codes, codes >> 4, 0x07030602 if half else 0x05010400)
        index, signs = _nibbles(codes, is_high=evens_first and half == 1)
        lows, highs = permute(low[0], low[1], index), permute(high[0], high[1], index)
        highs = highs | signs if is_e8m0 else highs ^ signs  # An OR fuses with the AND.
        pairs += [permute(lows, highs, order) for order in (0x05010400, 0x07030602)]
    return emit.from_elements(pairs)


def _nibbles(word: Value, is_high: bool) -> tuple[Value, Value]:
    """Of one FP4 in each byte: the number of its magnitude, and its sign as the top bit."""
    low, high = (word >> 4, word) if is_high else (word, word << 4)
    return low & 7 * _EACH_BYTE, high & _SIGNS


def _multiply(
    chip: Chip,
    element: Element,
    words: Value,
    scale: Value,
    step: int,
    steps: int,
    *,
    evens_first: bool = False,
) -> Value:
    """Decodes through float32, which serves any type on any chip."""
    words = _spread_fp6(words) if element.bits == 6 else words
    ways = max(1, 8 * steps // MX_BLOCK) if evens_first else 1  # Steps that share eight elements.
    values, factor = _to_float32(chip, element, emit.part(words, step // ways, steps // ways))
    each = emit.elements(
        emit.bitcast(_times(values, scale * factor), emit.vector(values.length, "i32"))
    )
    if evens_first:
        each = [each[at] for at in sorted(range(len(each)), key=lambda at: (at // 8, at % 2))]
    return emit.part(top_halves(each), step % ways, ways)


def _to_float32(chip: Chip, element: Element, words: Value) -> tuple[Value, float]:
    """As `_decode`, but by the chip's conversion if the elements are its own kind of FP8."""
    if element != (FNUZ if chip.has_fnuz else E4M3) or not chip.converted_fp8:
        return _decode(element, words)
    name, type = "rocdl.cvt.f32.fp8", "f32"
    picks: list[dict[str, str | int]] = [{"byteSel": x} for x in range(4)]
    if chip.converted_fp8 == 2:
        name, type = "rocdl.cvt.pk.f32.fp8", "vector<2xf32>"
        picks = [{"wordSel": x} for x in ("false", "true")]
    parts = [emit.pure(name, type, word, **pick) for word in emit.elements(words) for pick in picks]
    return emit.concatenate(parts), 2.0 if chip.has_fnuz else 1.0


def _times(values: Value, scale: Value) -> Value:
    return values * paired(scale, values.length)


def paired(value: Value, count: int = 2) -> Value:
    """So many copies of a float32, for which packed instructions get a whole pair of registers.

    LLVM would pair it with any neighbour, and then wait for a load that is in flight to that.
    """
    return emit.from_elements([value, emit.opaque(value)] * (count // 2))


def _decode(element: Element, words: Value) -> tuple[Value, float]:
    """Four elements a word as float32, and the power of two that they still lack."""
    if element.is_integer:
        # One by one, or LLVM spends a shift on every other sign.
        moved = [word >> at for word in emit.elements(words) for at in range(0, 32, 8)]
        codes = [emit.convert("trunci", each, "i8") for each in moved]
        return emit.from_elements([emit.convert("sitofp", code, "f32") for code in codes]), 1.0
    (even, factor), (odd, _) = (_as_float16(element, words, at) for at in (0, element.bits))
    positions = [at + start for at in range(even.length) for start in (0, even.length)]
    return emit.convert("extf", emit.shuffle(even, odd, positions), "f32"), factor


def _as_float16(element: Element, words: Value, at: int) -> tuple[Value, float]:
    """The same of the small float at that bit of each half word. Its bits only have to move."""
    bits, gap = element.bits, F16.mantissa_bits - element.mantissa_bits
    magnitude = _moved(words, gap - at) & ((1 << bits - 1) - 1 << gap) * _EACH_HALF
    if element == E4M3:  # Its one NaN carries into the top bit of the exponent.
        magnitude |= magnitude + 0x80 * _EACH_HALF & 0x4000 * _EACH_HALF
    pairs = magnitude | _moved(words, 16 - bits - at) & 0x8000 * _EACH_HALF
    factor = 2.0 ** (element.min_exponent - F16.min_exponent)
    return emit.bitcast(pairs, emit.vector(2 * words.length, "f16")), factor


def _spread_fp6(words: Value) -> Value:
    """Moves four codes in every three bytes to two in the low bits of every half word."""
    source, groups = emit.elements(words), []
    for bit in range(0, 32 * words.length, 24):
        word, at = divmod(bit, 32)
        groups.append(source[word] >> at | (source[word + 1] << 32 - at if at > 8 else 0))
    packed = emit.from_elements(groups)
    return packed & 0xFFF | packed << 4 & 0xFFF0000


def _split(values: Value, terms: int) -> list[Value]:
    """Peels off eight bits of precision at a time."""
    result = [_truncate(values)]
    for term in range(1, terms):
        bits = emit.bitcast(values, emit.vector(values.length, "i32"))
        values = values - emit.bitcast(bits & _TOP_HALF, values.type)
        if term == 1:  # Infinity less itself is NaN.
            values = emit.select(emit.equal(bits << 16, 0), 0, values)
        result.append(_truncate(values))
    return result


def _truncate(values: Value) -> Value:
    return top_halves(emit.elements(emit.bitcast(values, emit.vector(values.length, "i32"))))


def top_halves(words: list[Value]) -> Value:
    """The bits of float32 values as bfloat16, two to a word."""
    pairs = zip(words[::2], words[1::2], strict=True)
    return emit.from_elements([permute(even, odd, 0x07060302) for even, odd in pairs])


def to_int8(element: Element, words: Value) -> list[Value]:
    if element == U8:  # 255 = 127 + 127 + 1
        half = words >> 1 & 0x7F * _EACH_BYTE
        return [half, half, words & _EACH_BYTE]
    nibbles = [words & 0xF * _EACH_BYTE, words >> 4 & 0xF * _EACH_BYTE]
    if element.is_signed:
        nibbles = [each | (each & 8 * _EACH_BYTE) * 0x1E for each in nibbles]
    pairs = zip(*map(emit.elements, nibbles), strict=True)
    orders = (0x05010400, 0x07030602)
    return [emit.from_elements([permute(x, y, order) for x, y in pairs for order in orders])]


def permute(first: Value, second: Value, order: emit.Int) -> Value:
    """Each byte of `order` picks one of the eight bytes of `first` and `second`."""
    return emit.intrinsic("llvm.amdgcn.perm", "i32", second, first, emit.constant(order))


def _moved(words: Value, places: int) -> Value:
    return words << places if places >= 0 else words >> -places
