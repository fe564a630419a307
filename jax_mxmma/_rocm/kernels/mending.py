"""Works a result out again where the main loop may have got it wrong.

A loop is exact only while its sums stay in float32's range, and scales that it applies later may
bring back a sum that has left. It may also multiply an infinity by a zero of its own making. Both
are rare and show in the finished sums. A lane then adds the terms of one result itself.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax_mxmma._core.formats import BF16, E5M2, F32, WHOLE, WIDE_FLOATS, Format, Part
from jax_mxmma._rocm.ir import decode, emit, floats, integers, tile
from jax_mxmma._rocm.ir.emit import Value
from jax_mxmma._rocm.kernels.placement import Place, rows_of
from jax_mxmma._rocm.kernels.tiled import TiledPlan

_STEP = 16  # No block is shorter.
# Subnormal roundings are nothing to a sum above the first, and stay subnormal below the second.
_SMALL_SUM, _LARGE_SCALE = 2.0**-110, 2.0**10


def can_doubt(plan: TiledPlan) -> bool:
    """Whether any input could make a sum wrong."""
    feeding, other = plan.feeding, _beside_the_scale(plan)
    # A later term of a value may be zero.
    meets_zeros = any(
        x.terms > 1 and y.stored.element in (*WIDE_FLOATS, E5M2)
        for x, y in ((feeding.a, feeding.b), (feeding.b, feeding.a))
    )
    has_scales = any(x.factors or x.is_banded for x in plan.feeds.values())
    is_wide = other and (other.has_wide_range or other.element in (F32, BF16))
    return bool(feeding.lift or meets_zeros or has_scales or is_wide)


def in_doubt(plan: TiledPlan, sums: Value, scales: Sequence[Value]) -> Value:
    """Whether any of a lane's sums is, before it meets the `scales` of its row or column."""
    total = floats.absolute(floats.fold("arith.addf", sums))
    is_suspect = emit.less(floats.INFINITY - 1, floats.to_bits(total))
    other = _beside_the_scale(plan)
    if other and (other.has_wide_range or other.element == F32):  # Others lose no subnormal bit.
        least = floats.fold("arith.minui", floats.to_bits(floats.absolute(sums)))
        most = floats.fold("arith.maxui", floats.to_bits(floats.absolute(emit.concatenate(scales))))
        is_small = emit.less(least, floats.bits_of(_SMALL_SUM))
        is_suspect |= is_small & emit.less(floats.bits_of(_LARGE_SCALE), most)
    return is_suspect


def _beside_the_scale(plan: TiledPlan) -> Format | None:
    """If just one operand has a scale for each row, the other."""
    others = [feed.stored for name, feed in plan.feeds.items() if name not in plan.row_scales]
    return others[0] if len(others) == 1 else None


class _Apart(NamedTuple):
    """`values * 2**exponents`, which no product takes out of range."""

    values: Value
    exponents: Value

    @classmethod
    def of(cls, values: Value) -> "_Apart":
        exponents = (floats.to_bits(floats.absolute(values)) >> F32.mantissa_bits) - floats.BIAS
        return cls(floats.ldexp(values, 0 - exponents), exponents)

    def times(self, other: "_Apart") -> "_Apart":
        values, exponents = (floats.like(*pair) for pair in zip(self, other, strict=True))
        return _Apart(self.values * values, self.exponents + exponents)


def careful_sum(
    plan: TiledPlan,
    arguments: Mapping[str, Value],
    place: Place,
    rows: Mapping[str, Value],
    scales: Sequence[Value],
) -> Value:
    """The product of each operand's row among those at `place`, times all of `scales`."""
    a, b = (_Row(plan, arguments, place, name, rows[name]) for name in "ab")

    def step(first: Value, index: Value, totals: list[Value]) -> list[Value]:
        k = (first + index) * _STEP + place.k_start
        (x, x_scales), (y, y_scales) = a.read(k), b.read(k)
        if plan.problem.sparse:
            x = b.kept_of(x, k)
        factors = [_Apart.of(each) for each in (*scales, *x_scales, *y_scales)]
        terms = _Apart.of(x).times(_Apart.of(y))
        if factors:
            terms = terms.times(functools.reduce(_Apart.times, factors))
        return [totals[0] + floats.fold("arith.addf", floats.ldexp(*terms))]

    def stretch(index: Value, totals: list[Value]) -> list[Value]:
        """Each is twice as long as the last. Once every sum is NaN, the rest is left out."""
        first, end = (emit.minimum((length << index) - 1, steps) for length in (one, one + 1))
        is_number = emit.less(floats.to_bits(floats.absolute(totals[0])), floats.INFINITY + 1)
        goes_on = emit.less(0, emit.count_lanes(is_number, plan.wave_size))
        count = emit.select(goes_on, end - first, 0)
        return emit.repeat(count, functools.partial(step, emit.constant(first)), totals)

    steps, one = place.k_length // _STEP, emit.constant(1)
    stretches = (plan.problem.k // _STEP).bit_length()
    return emit.repeat(stretches, stretch, [emit.constant(0, "f32")])[0]


class _Row(NamedTuple):
    """A lane's row of one operand, as it is stored."""

    plan: TiledPlan
    arguments: Mapping[str, Value]
    place: Place
    name: str
    row: Value

    def read(self, k: Value) -> tuple[Value, list[Value]]:
        """The next elements in float32, and their block's scale if there is one."""
        feed = self.plan.feeds[self.name]
        format, count = feed.stored, _STEP // (1 + (self.plan.problem.sparse and self.name == "b"))
        size = format.row_bytes(count)
        values = decode.values(format.element, self._load("", size, k // _STEP * size), count)
        if not format.scale:
            return values, []
        stored = {x.name: self._of_block(x, k) for x in format.parts[1:] if not x.is_optional}
        if not format.has_float_scale:
            scale = decode.values(format.scale, stored["scale"], 1)
            return values * 2.0**format.shift, emit.elements(scale)
        parts = {
            x.name: integers.widened(x.element, emit.element(stored[x.name], 0))
            for x in format.parts[1:]
        }
        if format.has_offset:
            return floats.fma(values, parts["scale"], parts["offset"]), []
        if format.zero:
            values -= floats.like(values, parts["zero_point"])
        return values, [parts["scale"]] * ("scale" in feed.factors)

    def kept_of(self, dense: Value, k: Value) -> Value:
        """The values of the other operand that this sparse one's next elements meet."""
        (positions,), kept = emit.elements(self._load("_index", _STEP // 8, k // 8)), []
        for index in range(_STEP // 2):
            value, *others = emit.elements(dense)[index // 2 * 4 :][:4]
            for position, other in enumerate(others, 1):
                value = emit.select(emit.equal(positions >> 2 * index & 3, position), other, value)
            kept.append(value)
        return emit.from_elements(kept)

    def _of_block(self, part: Part, k: Value) -> Value:
        size = part.element.bits // 8
        start = k // part.extent * size if part.extent != WHOLE else emit.constant(0)
        return self._load(f"_{part.name}", size, start)

    def _load(self, suffix: str, size: int, start: Value) -> Value:
        plan, buffer = self.plan, self.name + suffix
        rows, width = rows_of(plan, buffer, self.place), math.gcd(size, 16)
        window = tile.window(self.arguments[buffer], rows.start, rows.size, plan.chip.buffer_flags)
        row = self.row * rows.pitch
        pieces = [window.load(width, row, start + at) for at in range(0, size, width)]
        return emit.convert("extui", emit.concatenate(pieces), "i32")
