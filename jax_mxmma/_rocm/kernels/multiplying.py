"""One step along K of one fragment of the result, from the words that a lane has read."""

from collections.abc import Callable

from jax_mxmma._rocm.ir import bands, decode, emit, tile
from jax_mxmma._rocm.ir.emit import Value
from jax_mxmma._rocm.ir.tile import Fragment
from jax_mxmma._rocm.kernels.tiled import TiledPlan

# Gives a lane's words of the named input, which of their steps is wanted, and how many they hold.
Fetch = Callable[[str], tuple[Value, int, int]]


def add_product(
    plan: TiledPlan,
    sums: Value,
    fetch: Fetch,
    scale: Callable[[str], tuple[Fragment, int]],
    chosen: dict[str, Value],
    reuse: tuple[bool, bool] = (False, False),
) -> Value:
    """`scale` gives an operand's scales for the instruction, and the byte at which they start.

    `chosen` has each operand's band of scales, and is empty in the first pass.
    """
    instruction = plan.feeding.instruction
    c = Fragment(sums, instruction.accumulator, instruction.result)
    for b in _terms(plan, "b", fetch, chosen.get("b")):
        for a in _terms(plan, "a", fetch, chosen.get("a")):
            if instruction.scale:
                (b_scale, b_byte), (a_scale, a_byte) = scale("b"), scale("a")
                selector = max(b_byte, a_byte)
                c = tile.scaled_mma(instruction, b, b_scale, a, a_scale, c, selector=selector)
            elif instruction.is_sparse:
                index = _index(plan, fetch)
                c = tile.sparse_mma(instruction, b, index, a, c, clamp=plan.clamp, reuse=reuse)
            else:
                c = tile.mma(instruction, b, a, c, clamp=plan.clamp)
    return c.value


def _terms(plan: TiledPlan, name: str, fetch: Fetch, band: Value | None) -> list[Fragment]:
    """The instruction's operand, as a sum of fragments."""
    feed, (words, step, steps) = plan.feeds[name], fetch(name)
    if not feed.is_decoded:
        terms = [emit.part(words, step, steps)]
    elif not feed.format.scale:
        terms = decode.plain(plan.chip, feed.format.element, words, step, steps)
    else:
        scales = fetch(f"{name}_scale")[0]
        if feed.is_banded:
            terms = [bands.decoded(plan.chip, feed.format, band, words, scales, step, steps)]
        else:
            terms = [decode.scaled(plan.chip, feed.format, words, scales, step, steps)]
    return [Fragment(term, feed.element, feed.layout) for term in terms]


def _index(plan: TiledPlan, fetch: Fetch) -> Fragment:
    layout, (words, step, _) = plan.feeding.b.input.index, fetch("b_index")
    assert layout
    if layout.count <= 16:
        word, bit = divmod(2 * step * layout.count, 32)
        words = emit.elements(words)[word] >> bit
    return Fragment(words, None, layout)
