"""Turns what a lane has loaded into terms of bfloat16, with the forward kernels' decoders.

Scales change from one term of a sum to the next, so each goes into an operand. They are lifted
first, and then nothing that matters can underflow. What overflows leaves a sum that is not finite.
"""

import functools

from jax_mxmma._core.formats import BF16, E8M0, F32, Format
from jax_mxmma._rocm.hardware.chips import Chip
from jax_mxmma._rocm.hardware.instructions import MX_BLOCK, TERMS
from jax_mxmma._rocm.ir import bands, decode, emit, floats, integers, tile
from jax_mxmma._rocm.ir.emit import Value
from jax_mxmma._rocm.kernels.across.loads import Row
from jax_mxmma._rocm.kernels.across.plan import CELL, AcrossPlan

_LIFT = 2.0**bands.LIFT
_TOP_HALF = 0xFFFF0000


def lift(plan: AcrossPlan) -> float:
    """What the finished sums are too large by."""
    lifts_a = bool(plan.factor) or plan.across.a.element == F32
    return _LIFT ** (lifts_a + (plan.across.b.scale == E8M0 or plan.scales_in_float32))


def of_weights(plan: AcrossPlan, rows: list[Row]) -> list[Value]:
    """The terms of each column in turn, down the lane's rows. Any factors for `a` follow."""
    format = plan.across.b
    decoded = [emit.elements(_decoded(plan.chip, format, row, plan.run)) for row in rows]
    columns = [[words[at // 2] for words in decoded] for at in range(plan.run)]
    if plan.scales_in_float32:
        return [x for at, words in enumerate(columns) for x in _scaled(plan, rows, words, at % 2)]
    found = [_paired(words, at % 2) for at, words in enumerate(columns)]
    if format.scale == E8M0:  # A scale that is too large to lift spoils a sum of each cell.
        largest = functools.reduce(floats.larger, [row["scale"] for row in rows])
        for pairs in found[::CELL]:
            pairs[0] = emit.select(emit.less(bands.LARGEST_LIFTED, largest), -1, pairs[0])
    factors = [floats.to_bits(_lifted(plan, rows, plan.factor.name))] if plan.factor else []
    return [*map(emit.from_elements, found), *factors]


def _paired(words: list[Value], half: int) -> list[Value]:
    """The low or the high half of each word, two to a word."""
    order = 0x07060302 if half else 0x05040100
    return [decode.permute(x, y, order) for x, y in zip(words[::2], words[1::2], strict=True)]


def _scaled(plan: AcrossPlan, rows: list[Row], words: list[Value], half: int) -> list[Value]:
    """The terms of that half of each word, times its row's scale and plus its offset."""
    bits, scales = emit.from_elements(words), _lifted(plan, rows, "scale")
    values = floats.from_bits(bits & _TOP_HALF if half else bits << 16)
    if plan.across.b.has_offset:
        values = floats.fma(values, scales, _lifted(plan, rows, "offset"))
    else:
        values *= scales
    return _split(plan.chip, values, plan.terms["b"])


def of_rows(plan: AcrossPlan, words: Value, factors: Value | None) -> list[Value]:
    """The terms of a fragment of `a`."""
    element = plan.across.a.element
    if element != F32 and not factors:
        return [words] if element == BF16 else decode.plain(plan.chip, element, words, 0, 1)
    values = floats.widen(
        emit.bitcast(words, emit.vector(plan.lane_rows, f"i{element.bits}")), element
    )
    values = values * (floats.from_bits(factors) if factors else _LIFT)
    return _split(plan.chip, values, plan.terms["a"])


def _decoded(chip: Chip, format: Format, row: Row, run: int) -> Value:
    """A run in bfloat16, less its zero point, and times its scale unless that is a wide float."""
    words, element = row["data"], format.element
    if format.is_scaled_integer:
        zero = emit.constant(0, "f32") if format.has_offset else None
        if "zero_point" in row:
            zero = integers.factor(format, "zero_point", row)
        return integers.to_bfloat16(chip, element, words, zero, 0, 1)
    if format.has_float_scale or not format.scale:
        return decode.plain(chip, element, words, 0, 1)[0]
    steps = 1
    if element.bits == 6:  # Its decoders take whole blocks.
        spare = format.row_bytes(MX_BLOCK) // 4 - words.length
        words, steps = emit.concatenate([words, *[emit.constant(0)] * spare]), MX_BLOCK // run
    scale = row["scale"] + bands.LIFT * (format.scale == E8M0)
    return decode.scaled(chip, format, words, scale, 0, steps, may_be_nan=False)


def _lifted(plan: AcrossPlan, rows: list[Row], name: str) -> Value:
    (part,) = (x for x in plan.parts if x.name == name)
    return emit.from_elements([integers.widened(part.element, row[name]) for row in rows]) * _LIFT


def _split(chip: Chip, values: Value, count: int) -> list[Value]:
    """Three terms are exact. Two are each rounded to nearest, and miss by at most 2**-17."""
    if count == TERMS[F32]:
        return decode.plain(chip, F32, floats.to_bits(values), 0, 1)
    if chip.converts_mx or chip.widens_mx:  # These also round two float32 in one instruction.
        high = tile.rounded(values, BF16)
        low = tile.rounded(values - emit.convert("extf", high, "f32"), BF16)
        return [emit.bitcast(x, emit.vector(values.length // 2, "i32")) for x in (high, low)]
    high = floats.to_bits(values) + (1 << 15) & _TOP_HALF
    low = values - floats.from_bits(high)
    # An integer's carry could turn NaN into zero, so half of the last place is added as a float.
    power = floats.from_bits(floats.to_bits(low) & -floats.SMALLEST_NORMAL)
    low = floats.to_bits(floats.fma(power, 2.0 ** -(BF16.mantissa_bits + 1), low))
    return [decode.top_halves(emit.elements(x)) for x in (high, low)]
