"""Rotates, scales and rounds the blocks that a lane holds, to the bits of `quantizing`."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from jax_mxmma._core.formats import BF16, E8M0_BIAS, E8M0_NAN, F32, Element, Format
from jax_mxmma._core.rounding import Rounding
from jax_mxmma._rocm.hardware.chips import SWIZZLE_LANES, Chip
from jax_mxmma._rocm.hardware.conversions import find_conversion
from jax_mxmma._rocm.ir import draws, emit, floats, narrow, tile
from jax_mxmma._rocm.ir.decode import power_of_two
from jax_mxmma._rocm.ir.emit import Int, Value

_MANTISSA_MASK = floats.SMALLEST_NORMAL - 1


def largest_of_lanes(word: Value, lanes: int) -> Value:
    """The maximum over each group of so many neighbours."""
    for bit in range(lanes.bit_length() - 1):
        pattern = emit.constant(1 << bit << 10 | SWIZZLE_LANES - 1)
        word = floats.larger(word, emit.op("rocdl.ds_swizzle", "i32", word, pattern))
    return word


def largest_in_lds(start: Int, size: int) -> Value:
    """The maximum of the words in so many bytes. `start` is as aligned as that size."""
    step = math.gcd(size, 16)
    pieces = [tile.load_shared(emit.shared(start + at), step) for at in range(0, size, step)]
    return floats.fold("arith.maxui", emit.concatenate([functools.reduce(floats.larger, pieces)]))


def rotate(values: Value, size: int) -> Value:
    """Multiplies each `size` values by Sylvester's orthogonal matrix."""
    positions = range(values.length)
    for stride in (1 << bit for bit in range(size.bit_length() - 1)):
        partners = emit.shuffle(values, values, [at ^ stride for at in positions])
        signs = emit.literal([-1.0 if at & stride else 1.0 for at in positions], "f32")
        values = floats.fma(values, signs, partners)
    return values * (1 / math.sqrt(size))


def global_scale(format: Format, peak: Value) -> Value:
    """A matrix's global scale, from the bits of its largest magnitude."""
    assert format.scale
    ratio = floats.from_bits(peak) * (1 / (format.element.largest * format.scale.largest))
    bits = floats.larger(floats.to_bits(ratio), floats.SMALLEST_NORMAL)
    return floats.from_bits(emit.select(emit.less(0, peak), bits, floats.bits_of(1)))


def _split(bits: Value) -> tuple[Value, Value]:
    """A divisor's exponent as a factor, to go first lest a remainder underflow; and the rest."""
    power = power_of_two(2 * floats.BIAS - (bits >> F32.mantissa_bits))
    return power, floats.from_bits(bits & _MANTISSA_MASK | floats.bits_of(1))


def _flushed(bits: Value) -> Value:
    """The bits of a magnitude, or 0 if that is subnormal."""
    return emit.select(emit.less(bits, floats.SMALLEST_NORMAL), 0, bits)


def _quotient(top: Value | float, bottom: Value | float) -> Value:
    return emit.pure("arith.divf", "f32", emit.constant(top, "f32"), emit.constant(bottom, "f32"))


def _is_finite(value: Value) -> Value:
    return emit.less(floats.to_bits(value), floats.INFINITY)


def _wanted_scale(format: Format, extremes: list[Value]) -> Value:
    """The bits of the least float32 under which the elements reach a block's `extremes`."""
    top = format.element.largest

    def steps(bits: Int, count: float) -> Value:
        return floats.to_bits(_quotient(floats.from_bits(emit.constant(bits)), count))

    if format.zero:
        below, above = (floats.from_bits(_flushed(steps(side, top))) for side in extremes)
        return floats.to_bits(below + above)
    if format.is_lopsided:
        far, near = floats.larger(*extremes), emit.minimum(*extremes)
        return floats.larger(steps(far, top + 1), steps(near, top))
    # The largest value of all may round up to a scale under which it would be infinite.
    wanted = steps(extremes[0], top)
    return emit.select(_is_finite(floats.from_bits(wanted) * top), wanted, wanted - 1)


def _rounded_up(bits: Value, element: Element) -> tuple[Value, Value]:
    """The code of a wide float that is no less than a float32, and its own bits as a float32."""
    if element == F32:
        return bits, bits
    if element == BF16:
        return bits + 0xFFFF >> 16, bits + 0xFFFF >> 16 << 16

    def widened(code: Value) -> Value:
        codes = emit.from_elements([emit.convert("trunci", code, "i16")])
        return floats.to_bits(emit.element(floats.widen(codes, element), 0))

    nearest = emit.bitcast(emit.convert("truncf", floats.from_bits(bits), element.name), "i16")
    code = emit.convert("extui", nearest, "i32")
    code = emit.select(emit.less(widened(code), bits), code + 1, code)
    return code, widened(code)


@dataclasses.dataclass(frozen=True)
class LaneBlock:
    """The float32 values of one block, all in one lane; or a lane's part of a longer block."""

    chip: Chip
    rounding: Rounding
    values: Value

    @property
    def peak(self) -> Value:
        """The bits of the block's largest magnitude, as a first pass counts it."""
        if self.rounding.format.has_float_scale:
            return _flushed(emit.constant(emit.minimum(self.largest, floats.INFINITY)))
        least = floats.SMALLEST_NORMAL if self.rounding.format.has_global_scale else 0
        counts = emit.less(self.largest - least, floats.INFINITY - least)
        return emit.select(counts, self.largest, 0)

    def quantize(self, global_scale: Value | None, seed: Value | None) -> tuple[Value, Value]:
        """The block's words, and the byte of its scale. A seed makes the rounding stochastic."""
        format = self.rounding.format
        assert format.scale
        if global_scale is None:
            scale, nan = self._power_scale(), E8M0_NAN
            words = self._round(self.values, scale, seed)
        else:
            values, scale = self._scale_twice(global_scale, format.scale)
            nan = format.scale.bits_of(math.nan)
            words = self._round(values, None, seed)
        is_finite = emit.less(self.largest, floats.INFINITY)
        return emit.select(is_finite, words, 0), emit.select(is_finite, scale, nan)

    def quantize_under(self, extremes: list[Value], seed: Value | None) -> list[Value]:
        """The lane's words, a float scale's bits and any zero point, from a block's extremes."""
        format, extremes = self.rounding.format, [*map(_flushed, extremes)]
        assert format.scale
        largest = functools.reduce(floats.larger, extremes)
        wanted = floats.larger(_wanted_scale(format, extremes), floats.SMALLEST_NORMAL)
        scale, bits = _rounded_up(wanted, format.scale)
        values, zeros = self._over(bits), []
        is_finite, nan = emit.less(largest, floats.INFINITY), format.scale.bits_of(math.nan)
        is_kept = is_finite & emit.less(wanted, floats.bits_of(format.scale.largest) + 1)
        scale = emit.select(is_kept, emit.select(emit.equal(largest, 0), 0, scale), nan)
        if format.element.is_integer:  # No value may round up past float32's largest.
            size = floats.from_bits(bits)
            most = floats.negated(emit.intrinsic("llvm.ceil", "f32", _quotient(-F32.largest, size)))
            most = emit.select(_is_finite(most * size), most, most - 1)
            values = floats.clamp(values, floats.negated(most), most)
        if format.zero:
            steps = _quotient(floats.from_bits(extremes[0]), floats.from_bits(bits))
            origin = narrow.nearest_integers(floats.smaller(steps, format.element.largest))
            values += floats.like(values, origin)
            zeros = [emit.select(is_kept, emit.convert("fptoui", origin, "i32"), 0)]
        elif format.is_lopsided:  # The side with one more element takes the largest magnitude.
            is_flipped = is_finite & emit.less(*extremes)
            values = emit.select(is_flipped, floats.negated(values), values)
            scale |= emit.select(is_flipped, 1 << format.scale.bits - 1, 0)
        return [emit.select(is_kept, self._round(values, None, seed), 0), scale, *zeros]

    @property
    def extremes(self) -> list[Value]:
        """The bits of the largest magnitude, or of those below zero and above it."""
        if not self.rounding.format.is_lopsided:
            return [self.largest]
        bits = floats.to_bits(self.values)
        below = floats.larger(floats.fold("arith.maxui", bits), -floats.SIGN) & floats.SIGN - 1
        return [
            below,
            emit.pure("arith.maxsi", "i32", floats.fold("arith.maxsi", bits), emit.constant(0)),
        ]

    @functools.cached_property
    def largest(self) -> Value:
        return floats.largest_magnitude(self.chip, self.values)

    def _power_scale(self) -> Value:
        format = self.rounding.format
        top = format.element.max_exponent + format.shift
        exponent = self.largest + self.rounding.scale_carry >> F32.mantissa_bits
        return emit.constant(emit.minimum(floats.larger(exponent, top) - top, E8M0_NAN - 1))

    def _scale_twice(self, global_scale: Value, element: Element) -> tuple[Value, Value]:
        """The values over the global scale and then the block's own, and the byte of that."""
        bits = floats.to_bits(global_scale)
        power, mantissa = _split(bits)
        largest = floats.divide(emit.from_elements([floats.from_bits(self.peak) * power]), mantissa)
        wanted = largest * (1 / self.rounding.format.element.largest)
        boost = (1 << narrow.FRACTION_BITS) - 1 if self.rounding.rounds_scales_up else None
        code = emit.element(narrow.magnitude_codes(element, wanted, boost, element.largest), 0)
        scale = floats.larger(code >> narrow.FRACTION_BITS, 1)
        # Its bits are those of a float32 with another bias, subnormals included.
        divisor = floats.from_bits(scale << F32.mantissa_bits - element.mantissa_bits)
        divisor *= 2.0 ** (element.min_exponent - F32.min_exponent)
        values = floats.divide(self._over(bits), divisor)
        return values, emit.select(emit.less(0, self.peak), scale, 0)

    def _over(self, bits: Value) -> Value:
        """The values over the normal float32 that has these bits."""
        power, mantissa = _split(bits)
        # As on a CPU, a value counts as zero if it is subnormal, or if its quotient is.
        least = floats.from_bits(floats.larger(bits, floats.bits_of(1))) * 2.0**F32.min_exponent
        is_subnormal = floats.is_below(floats.absolute(self.values), least)
        values = self.values * emit.select(is_subnormal, 0, floats.like(self.values, power))
        return floats.divide(values, mantissa)

    def _round(self, values: Value, scale: Value | None, seed: Value | None) -> Value:
        """The words of `values`, over an E8M0 `scale` if they have one."""
        element = self.rounding.format.element
        boosts = seed and draws.boosts(seed, values.length, is_mixed=self.rounding.is_seeded)
        conversion = find_conversion(self.chip, element) if boosts is None else None
        # The largest magnitude that an element may have, lest its value be beyond float32.
        top: Value | float = element.largest + element.is_integer
        if scale is not None and self.rounding.may_pass_float32:
            exponent = E8M0_BIAS - self.rounding.format.shift - scale
            finite = floats.ldexp(emit.constant(element.finite_limit, "f32"), exponent)
            top = floats.smaller(finite, element.largest + element.is_integer)
        if scale is not None and not (conversion and conversion.is_scaled):
            values, scale = self._divide_by_power(values, scale), None
        if conversion is None:
            return narrow.encode(element, values, boosts, top)
        scale = emit.constant(E8M0_BIAS if scale is None else scale)
        if self.rounding.may_pass_float32 or not conversion.saturates:
            limit = floats.ldexp(emit.constant(top, "f32"), scale - E8M0_BIAS)
            values = floats.clamp(values, floats.negated(limit), limit)
        return narrow.convert(conversion, element, values, scale)

    def _divide_by_power(self, values: Value, scale: Value) -> Value:
        if shift := self.rounding.format.shift:  # The factor would be too large for a float32.
            return floats.ldexp(values, E8M0_BIAS - shift - scale)
        return values * floats.like(values, power_of_two(E8M0_BIAS + floats.BIAS - scale))


def split(chip: Chip, rounding: Rounding, run: Value) -> list[LaneBlock]:
    count = rounding.format.blocks(run.length)
    return [LaneBlock(chip, rounding, emit.part(run, at, count)) for at in range(count)]


def quantize_run(
    run: Sequence[LaneBlock], global_scale: Value | None, seeds: Sequence[Value | None]
) -> tuple[Value, Value]:
    """The words of a lane's blocks, and a word that starts with the bytes of their scales."""
    rounded = [block.quantize(global_scale, seed) for block, seed in zip(run, seeds, strict=True)]
    words, scales = zip(*rounded, strict=True)
    return emit.concatenate(words), emit.constant(sum(x << 8 * i for i, x in enumerate(scales)))
