"""One wave's work on one tile in LDS: which fragments it reads, and how it multiplies them."""

import dataclasses
import functools
from typing import NamedTuple

from jax_mxmma._core.formats import E8M0_BIAS
from jax_mxmma._rocm.ir import bands, emit, expand, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.ir.tile import Fragment
from jax_mxmma._rocm.kernels.feeding import Feed
from jax_mxmma._rocm.kernels.plan import Plan


class Read(NamedTuple):
    buffer: str
    fragment: int  # Along M or N.
    slice: int  # Along K.


class Multiplication(NamedTuple):
    step: int  # Along K.
    m: int
    n: int


@dataclasses.dataclass
class Registers:
    """What a wave carries from one instruction to the next."""

    accumulators: dict[tuple[int, int], Value]
    fragments: dict[Read, Value]
    # Not zero once the lane has left out a block for being in another band of scales.
    dropped: Value

    def flatten(self) -> list[Value]:
        return [self.dropped, *self.accumulators.values(), *self.fragments.values()]

    def unflatten(self, values: list[Value]) -> "Registers":
        count = 1 + len(self.accumulators)
        accumulators = dict(zip(self.accumulators, values[1:count], strict=True))
        fragments = dict(zip(self.fragments, values[count:], strict=True))
        return Registers(accumulators, fragments, values[0])


class Wave:
    def __init__(
        self, plan: Plan, lane: Value, first_thread: Value, first_rows: dict[str, Int]
    ) -> None:
        """`first_rows` has the wave's first row in the tiles of `a` and of `b`."""
        self.plan = plan
        self.first_thread = first_thread
        self.bands: dict[str, Value] = {}  # Of the scales that count, for each operand.
        rows, columns, steps = plan.fragments
        # Back and forth along M, so that each instruction shares an operand with the last.
        self.products = [
            Multiplication(step, rows - 1 - m if n % 2 else m, n)
            for step in range(steps)
            for n in range(columns)
            for m in range(rows)
        ]
        self._addresses = {
            (buffer, index): tile.addresses(
                plan.shared_tiles[buffer], stream.access, lane, first_rows[stream.operand], index
            )
            for buffer, stream in plan.streams.items()
            for index in range(steps // stream.steps_per_read)
        }

    def start(self) -> Registers:
        zeros = tile.zeros(self.plan.feeding.instruction).value
        return Registers({(m, n): zeros for _, m, n in self.products}, {}, emit.constant(0))

    @functools.cached_property
    def first_uses(self) -> dict[Read, int]:
        """Every read, in the order of the first product that needs it."""
        uses: dict[Read, int] = {}
        for position, product in enumerate(self.products):
            for buffer in self.plan.streams:
                uses.setdefault(self._source(buffer, product), position)
        return uses

    def read(self, read: Read, stage: int) -> Value:
        stream = self.plan.streams[read.buffer]
        row = read.fragment * stream.access.layout.rows
        offset = stage * stream.stage_bytes + row * stream.row_bytes
        pointers = self._addresses[read.buffer, read.slice]
        return tile.read(self.plan.shared_tiles[read.buffer], stream.access, pointers, offset)

    def multiply(self, position: int, registers: Registers) -> None:
        plan, product = self.plan, self.products[position]
        feeding, instruction = plan.feeding, plan.feeding.instruction
        key = product.m, product.n
        c = Fragment(registers.accumulators[key], instruction.accumulator, instruction.result)
        for b in self._terms("b", feeding.b, product, registers):
            for a in self._terms("a", feeding.a, product, registers):
                if instruction.scale:
                    b_scale, selector = self._scale("b", feeding.b, product, registers)
                    a_scale, other = self._scale("a", feeding.a, product, registers)
                    selector = max(selector, other)
                    c = tile.scaled_mma(instruction, b, b_scale, a, a_scale, c, selector=selector)
                elif instruction.is_sparse:
                    index, reuse = self._index(product, registers), self._reuse(position)
                    c = tile.sparse_mma(instruction, b, index, a, c, clamp=plan.clamp, reuse=reuse)
                else:
                    c = tile.mma(instruction, b, a, c, clamp=plan.clamp)
        registers.accumulators[key] = c.value

    def _source(self, buffer: str, product: Multiplication) -> Read:
        stream = self.plan.streams[buffer]
        fragment = product.m if stream.operand == "a" else product.n
        return Read(buffer, fragment, product.step // stream.steps_per_read)

    def _terms(
        self, buffer: str, feed: Feed, product: Multiplication, registers: Registers
    ) -> list[Fragment]:
        """The instruction's operand, as a sum of fragments."""
        steps = self.plan.streams[buffer].steps_per_read
        step, words = product.step % steps, registers.fragments[self._source(buffer, product)]
        if not feed.is_expanded:
            terms = [emit.part(words, step, steps)]
        elif not feed.format.scale:
            terms = expand.plain(self.plan.chip, feed.format.element, words, step, steps)
        else:
            scales = registers.fragments[self._source(f"{buffer}_scale", product)]
            if feed.is_banded:
                band = self.bands[buffer]
                if step == 0 and (product.n if buffer == "a" else product.m) == 0:
                    registers.dropped |= bands.dropped(band, feed.format, words, scales)
                words, scales = bands.keep(band, words, scales)
            terms = [expand.scaled(self.plan.chip, feed.format, words, scales, step, steps)]
        return [Fragment(term, feed.element, feed.layout) for term in terms]

    def _scale(
        self, buffer: str, feed: Feed, product: Multiplication, registers: Registers
    ) -> tuple[Fragment, int]:
        """The register that holds the instruction's scales, and the byte at which they start."""
        assert feed.input.scales
        if feed.format.scale:
            value = registers.fragments[self._source(f"{buffer}_scale", product)]
            selector = product.step % self.plan.streams[f"{buffer}_scale"].steps_per_read
        else:
            value, selector = emit.constant(E8M0_BIAS * 0x01010101), 0
        return Fragment(value, self.plan.feeding.instruction.scale, feed.input.scales), selector

    def _index(self, product: Multiplication, registers: Registers) -> Fragment:
        layout = self.plan.feeding.b.input.index
        assert layout
        words = registers.fragments[self._source("b_index", product)]
        bit = product.step % self.plan.streams["b_index"].steps_per_read * 2 * layout.count
        if layout.count <= 16:
            words = emit.elements(words)[bit // 32] >> bit % 32
        return Fragment(words, None, layout)

    def _reuse(self, position: int) -> tuple[bool, bool]:
        """The ISA guide ties a hint to the next instruction and to the last, so we ask for both."""
        if not self.plan.reuse or not 0 < position < len(self.products) - 1:
            return False, False
        around = self.products[position - 1 : position + 2]
        return (
            len({(each.step, each.n) for each in around}) == 1,
            len({(each.step, each.m) for each in around}) == 1,
        )
