"""One wave's work on one tile in LDS: which fragments it reads, and how it multiplies them."""

import dataclasses
import functools
from typing import NamedTuple

from jax_mxmma._rocm.ir import emit, floats, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.multiplying import Fetched, add_elements, add_product, joined_scales
from jax_mxmma._rocm.kernels.staged.channels import Channel
from jax_mxmma._rocm.kernels.staged.plan import Plan

# A block's sums are scaled this many products after their last, so that nothing waits for them.
_SCALING_LAG = 2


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
    # Sums that still lack their float32 scales, by block, m and n, and those of `a` alone by block
    # and m. None outlives its tile.
    unscaled: dict[tuple[int, ...], Value] = dataclasses.field(default_factory=dict)

    def flatten(self) -> list[Value]:
        return [*self.accumulators.values(), *self.fragments.values()]

    def unflatten(self, values: list[Value]) -> "Registers":
        count = len(self.accumulators)
        accumulators = dict(zip(self.accumulators, values[:count], strict=True))
        fragments = dict(zip(self.fragments, values[count:], strict=True))
        return Registers(accumulators, fragments)


class Wave:
    def __init__(
        self, plan: Plan, lane: Value, first_thread: Value, first_rows: dict[str, Int], share: Int
    ) -> None:
        """`first_rows` has the wave's first row in the tiles of `a` and of `b`.

        `share` numbers its part of a tile's K.
        """
        self._lane, self._first_rows, self._share = lane, first_rows, share
        self.plan = plan
        self.first_thread = first_thread
        rows, columns, steps = plan.fragments
        # Back and forth along M, so that each instruction shares an operand with the last.
        self.products = [
            Multiplication(step, rows - 1 - m if n % 2 else m, n)
            for step in range(steps)
            for n in range(columns)
            for m in range(rows)
        ]
        self._addresses = {
            (buffer, index): self._locate(buffer, index)
            for buffer, channel in plan.channels.items()
            for index in range(steps // channel.steps_per_read)
        }

    def start(self) -> Registers:
        zeros = tile.zeros(self.plan.feeding.instruction).value
        return Registers({(m, n): zeros for _, m, n in self.products}, {})

    @functools.cached_property
    def first_uses(self) -> dict[Read, int]:
        """Every read, in the order of the first product that needs it."""
        uses: dict[Read, int] = {}
        for position, product in enumerate(self.products):
            for buffer, channel in self.plan.channels.items():
                scales_sums = channel.has_factors and buffer != "b_zero_point"
                if not scales_sums or self._ends_block(product):
                    uses.setdefault(self._source(buffer, product), position)
        return uses

    def read(self, read: Read, order: Int, stage: int) -> Value:
        """Reads a fragment from the tile in `stage`, which follows `order` whole tiles."""
        channel, shared = self.plan.channels[read.buffer], self.plan.shared_tiles[read.buffer]
        layout = channel.access.layout
        row = read.fragment * layout.rows
        offset = self._factor_offset(channel, row) if channel.has_factors else shared.distance(row)
        if channel.span == 1:
            pointers = self._addresses[read.buffer, read.slice]
            offset += stage % channel.slots * channel.stage_bytes
        else:
            across, down = order & channel.span - 1, order & channel.slots - channel.span
            width = channel.row_bytes
            if channel.has_factors:
                width = width // channel.pitch * channel.block_bytes
            flip = emit.whole(across * width | down * channel.stage_bytes)
            pointers = self._locate(read.buffer, read.slice, flip)
        rows = range(0, layout.rows, layout.lanes)
        places = [emit.offset(at, offset + shared.distance(x)) for x in rows for at in pointers]
        # Scales have to be in the first bank of registers, where LLVM may find no room for a pair.
        is_alone = self.plan.changes_banks and read.buffer.endswith("_scale")
        pieces = [tile.load_shared(at, channel.access.width, is_alone=is_alone) for at in places]
        if pieces[1:]:
            return emit.concatenate(pieces)
        if channel.access.width >= 4:
            return pieces[0]
        # Or LLVM carries a narrow scale to the next turn as it is, and waits for it to widen it.
        return emit.fenced(emit.convert("extui", pieces[0], "i32"))

    def multiply(self, position: int, registers: Registers) -> None:
        product = self.products[position]
        if not self.plan.feeding.float_block:
            sums, key = registers.accumulators, (product.m, product.n)
            sums[key] = self._add_product(sums[key], position, registers)
            return
        block, zeros = self._block(product), tile.zeros(self.plan.feeding.instruction).value
        so_far = registers.unscaled.get(block, zeros)
        registers.unscaled[block] = self._add_product(so_far, position, registers)
        if self.plan.feeding.b.stored.has_offset and product.n == 0:
            so_far = registers.unscaled.get(block[:2], zeros)
            fetch = functools.partial(self._fetch, product, registers)
            registers.unscaled[block[:2]] = add_elements(self.plan, so_far, fetch)
        first = position - _SCALING_LAG
        end = None if product == self.products[-1] else max(0, first + 1)
        for earlier in filter(self._ends_block, self.products[max(0, first) : end]):
            self._add_block(earlier, registers)

    def _factor_offset(self, channel: Channel, row: int) -> Int:
        """From the wave's first row of factors to a later one. Places add if rows share no bit."""
        first = self._first_rows[channel.operand]
        if self.plan.fragments[channel.operand == "b"].bit_count() == 1:
            return channel.row_place(row)
        return channel.row_place(first + row) - channel.row_place(first)

    def _add_product(self, sums: Value, position: int, registers: Registers) -> Value:
        fetch = functools.partial(self._fetch, self.products[position], registers)
        return add_product(self.plan, sums, fetch, None, self._reuse(position))

    def _fetch(self, product: Multiplication, registers: Registers, buffer: str) -> Fetched:
        steps = self.plan.channels[buffer].steps_per_read
        return registers.fragments[self._source(buffer, product)], product.step % steps, steps

    def _add_block(self, product: Multiplication, registers: Registers) -> None:
        sums, key = registers.unscaled.pop(self._block(product)), (product.m, product.n)

        def factor(buffer: str) -> Value:
            return self._for_each(sums, registers.fragments[self._source(buffer, product)])

        names = [name for name, feed in self.plan.feeds.items() if "scale" in feed.factors]
        scales = [factor(f"{name}_scale") for name in names]
        scale = joined_scales(sums, scales, 2.0**self.plan.feeding.scale_lift)
        total = floats.fma(sums, scale, registers.accumulators[key])
        if self.plan.feeding.b.stored.has_offset:
            is_last = product.n == self.plan.fragments[1] - 1
            find = registers.unscaled.pop if is_last else registers.unscaled.__getitem__
            total = floats.fma(find(self._block(product)[:2]), factor("b_offset"), total)
        registers.accumulators[key] = total

    def _for_each(self, sums: Value, words: Value) -> Value:
        """The float32 scale of each of `sums`."""
        is_carried = any(x.path == "registers" for x in self.plan.channels.values())
        if words.length == 1 and is_carried and self.plan.loads_to_lds:
            # Packed instructions name a pair of registers, and would wait for a load to the other.
            words = emit.concatenate([words, emit.fenced(words)] * (sums.length // 2))
        return floats.from_bits(words)

    def _block(self, product: Multiplication) -> tuple[int, ...]:
        return product.step // self.plan.feeding.block_steps, product.m, product.n

    def _ends_block(self, product: Multiplication) -> bool:
        return (product.step + 1) % self.plan.feeding.block_steps == 0

    def _locate(self, buffer: str, index: Int, flip: Int = 0) -> list[Value]:
        """Where the lane finds its part of slice `index` of the wave's first fragment."""
        channel, shared = self.plan.channels[buffer], self.plan.shared_tiles[buffer]
        lane, first_row = self._lane, self._first_rows[channel.operand]
        index += self._share * (self.plan.fragments[2] // channel.steps_per_read)
        if not channel.has_factors:
            return tile.addresses(shared, channel.access, lane, first_row, index, flip)
        offset = channel.row_place(first_row) + index * channel.block_bytes + flip
        starts = tile.addresses(shared, channel.access, lane, 0, 0)
        return [emit.offset(start, offset) for start in starts]

    def _source(self, buffer: str, product: Multiplication) -> Read:
        channel = self.plan.channels[buffer]
        fragment = product.m if channel.operand == "a" else product.n
        return Read(buffer, fragment, product.step // channel.steps_per_read)

    def _reuse(self, position: int) -> tuple[bool, bool]:
        """The ISA guide ties a hint to the next instruction and to the last, so we ask for both."""
        if not self.plan.reuse or not 0 < position < len(self.products) - 1:
            return False, False
        around = self.products[position - 1 : position + 2]
        return (
            len({(each.step, each.n) for each in around}) == 1,
            len({(each.step, each.m) for each in around}) == 1,
        )
