"""One step along K of one fragment of the result, from the words that a lane has read."""

import dataclasses
from collections.abc import Callable, Sequence

from jax_mxmma._core.formats import BF16, E4M3, E8M0_BIAS, E8M0_NAN, F16
from jax_mxmma._rocm.hardware.instructions import FNUZ
from jax_mxmma._rocm.ir import bands, decode, emit, floats, integers, tile
from jax_mxmma._rocm.ir.emit import Value
from jax_mxmma._rocm.ir.tile import Fragment
from jax_mxmma._rocm.kernels.tiled import TiledPlan

_LARGEST_LIFTED = E8M0_BIAS + 64  # Any element times this scale, lifted, is a bfloat16.

# A lane's words of one input, which of their steps is wanted, and how many they hold.
Fetched = tuple[Value, int, int]
Fetch = Callable[[str], Fetched]  # By the input's name.


def add_product(
    plan: TiledPlan,
    sums: Value,
    fetch: Fetch,
    chosen: dict[str, Value] | None,
    reuse: tuple[bool, bool] = (False, False),
) -> Value:
    """`chosen` has each operand's band of scales, and is empty in the first pass.

    It is None if no pass follows. A block whose scale is too large then gives NaN, to be mended.
    """
    return _add(plan, sums, _terms(plan, "b", fetch, chosen), fetch, chosen, reuse)


def add_elements(plan: TiledPlan, sums: Value, fetch: Fetch) -> Value:
    """The product of `a` with ones in the place of `b`. Offsets multiply that."""
    layout = plan.feeding.b.layout
    ones = emit.constant(BF16.bits_of(1) * 0x10001, emit.vector(layout.count // 2, "i32"))
    return _add(plan, sums, [Fragment(ones, BF16, layout)], fetch, {}, (False, False))


def joined_scales(sums: Value, scales: Sequence[Value], lift: Value | float) -> Value:
    """What multiplies a block's sums. Scales meet each other first, so that extremes cancel."""
    if len(scales) < 2:
        return floats.like(sums, scales[0] if scales else 1.0)
    a, b = scales
    return floats.like(sums, a * floats.like(a, lift)) * floats.like(sums, b)


def _add(
    plan: TiledPlan,
    sums: Value,
    b_terms: list[Fragment],
    fetch: Fetch,
    chosen: dict[str, Value] | None,
    reuse: tuple[bool, bool],
) -> Value:
    instruction = plan.feeding.instruction
    for b in b_terms:
        for a in _terms(plan, "a", fetch, chosen):
            c = Fragment(sums, instruction.accumulator, instruction.result)
            product = tile.Mma(instruction, *((a, b) if plan.is_transposed else (b, a)), c)
            if instruction.scale:
                (b_scale, b_byte), (a_scale, a_byte) = (_scales(plan, x, fetch) for x in "ba")
                sums = product.scaled(b_scale, a_scale, max(b_byte, a_byte))
            elif instruction.is_sparse:
                sums = product.sparse(_index(plan, fetch), clamp=plan.clamp, reuse=reuse)
            else:
                sums = product.dense(clamp=plan.clamp)
    return sums


def _terms(
    plan: TiledPlan, name: str, fetch: Fetch, chosen: dict[str, Value] | None
) -> list[Fragment]:
    """The instruction's operand, as a sum of fragments."""
    feed, (words, step, steps) = plan.feeds[name], fetch(name)
    format = feed.format
    if feed.is_decoded and format.element == E4M3 and plan.chip.has_fnuz:
        words, format = decode.to_fnuz(words), dataclasses.replace(format, element=FNUZ)
    if not feed.is_decoded:
        terms = [emit.part(words, step, steps)]
    elif feed.format.is_plain_integer and feed.element == BF16:
        zero = emit.bitcast(fetch(f"{name}_zero_point")[0], "f32") if feed.stored.zero else None
        terms = [integers.to_bfloat16(plan.chip, feed.format.element, words, zero, step, steps)]
    elif not feed.format.scale:
        if feed.lift:
            words = floats.to_bits(floats.from_bits(words) * 2.0**feed.lift)
        terms = decode.plain(plan.chip, format.element, words, step, steps)
    elif feed.element == F16:
        scales = fetch(f"{name}_scale")[0]
        terms = [decode.to_float16(plan.chip, format, words, scales, step, steps)]
    else:
        scales, is_nan = fetch(f"{name}_scale")[0], None
        if chosen and name in chosen:
            words, scales = bands.keep(chosen[name], words, scales)
            is_nan = emit.equal(scales, E8M0_NAN)
        elif feed.is_banded:
            is_nan = emit.less(_LARGEST_LIFTED, scales) if chosen is None else None
            scales += bands.LIFT
        term = decode.scaled(
            plan.chip,
            format,
            words,
            scales,
            step,
            steps,
            may_be_nan=False,
            evens_first=feed.evens_first,
        )
        terms = [decode.spoiled(term, is_nan) if is_nan and step == 0 else term]
    return [Fragment(term, feed.element, feed.layout) for term in terms]


def _scales(plan: TiledPlan, name: str, fetch: Fetch) -> tuple[Fragment, int]:
    """An operand's scales for the instruction, and the byte at which they start."""
    feed, instruction = plan.feeds[name], plan.feeding.instruction
    assert feed.input.scales
    if feed.format.scale:
        words, selector, steps = fetch(f"{name}_scale")
        if instruction.op == "scaled_wmma":  # It takes whole registers.
            words, selector = emit.part(words, selector, steps), 0
    else:
        lift = plan.feeding.scale_lift * any(
            x.format.scale is not None for x in plan.feeds.values()
        )
        words, selector = emit.constant((E8M0_BIAS + lift) * 0x01010101), 0
    return Fragment(words, instruction.scale, feed.input.scales), selector


def _index(plan: TiledPlan, fetch: Fetch) -> Fragment:
    layout, (words, step, _) = plan.feeding.b.input.index, fetch("b_index")
    assert layout
    if layout.count <= 16:
        word, bit = divmod(2 * step * layout.count, 32)
        words = emit.elements(words)[word] >> bit
    return Fragment(words, None, layout)
