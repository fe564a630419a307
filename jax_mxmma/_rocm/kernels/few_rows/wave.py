"""One wave of the few-rows kernel: loads straight to its registers, and its loop along K."""

import functools
import itertools
import operator
from collections.abc import Iterator

from jax_mxmma._rocm.ir import bands, decode, emit, floats, integers, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.few_rows.plan import FewRowsPlan
from jax_mxmma._rocm.kernels.multiplying import Fetched, add_elements, add_product, joined_scales
from jax_mxmma._rocm.kernels.placement import Place, rows_of

# A lane's registers for one turn, by buffer and fragment.
Operands = dict[tuple[str, int], Value]


class LaneLoader:
    """Loads one input to a lane's registers. Rows that do not exist read as zeros."""

    def __init__(
        self, plan: FewRowsPlan, name: str, pointer: Value, place: Place, lane: Value, wave: Value
    ) -> None:
        self.name, self.source, self._chip = name, (source := plan.sources[name]), plan.chip
        self.fragments = plan.fragments[source.operand]
        rows = rows_of(plan, name, place)
        self._window = functools.partial(tile.window, pointer, rows.start)
        self._size, self._turn_bytes = rows.size, source.size(plan.tile_k)
        self._byte = source.size(source.lane_k(lane) + wave * plan.wave_k)
        self._offsets = [
            (row + fragment * plan.fragment_rows[source.operand]) * rows.pitch + self._byte
            for fragment in range(self.fragments)
            for row in source.lane_rows(lane)
        ]
        if source.sections > 1:
            is_own = emit.equal(*source.sections_of(lane))
            self._offsets = [emit.select(is_own, x, tile.MASKED) for x in self._offsets]
        self._policy = 0
        if name == "b" and plan.reads_weights_once:
            self._policy = plan.chip.read_once_policies[source.takes_whole_lines]

    def load(self, turn: Int, exists: Value | None, may_end: bool) -> Iterator[Value]:
        """Starts a turn's loads: zeros unless it `exists`, and past rows that `may_end`."""
        source, start = self.source, turn * self._turn_bytes
        size = self._size if exists is None else emit.select(exists, self._size, 0)
        buffer = self._window(size, self._chip.buffer_flags)
        for offset, byte in itertools.product(self._offsets, source.pieces):
            offset += byte
            if may_end:
                # A load that LLVM saw to be masked in every lane could not be `fenced`.
                is_inside = emit.less(emit.opaque(self._byte) + byte, source.row_bytes - start)
                offset = emit.select(is_inside, offset, tile.MASKED)
            piece = buffer.load(source.width, offset, start, self._policy)
            # Or LLVM sinks loads to their uses, or orders them in the loop unlike those before it.
            tile.keep_order()
            yield emit.convert("extui", piece, "i32")

    def join(self, loaded: Iterator[Value]) -> Value:
        """Takes one fragment's loads, and gives its words, or its one word."""
        words, width = [*itertools.islice(loaded, self.source.loads)], self.source.width
        if width < 4:
            shifted = [piece << 8 * (index * width % 4) for index, piece in enumerate(words)]
            starts = range(0, len(words), 4 // width)
            words = [functools.reduce(operator.or_, shifted[at:][: 4 // width]) for at in starts]
        return emit.concatenate(words) if words[1:] else words[0]


class FewRowsWave:
    """One wave's loop. Its sums are ordered by the fragment of `a`, and then by that of `b`."""

    def __init__(self, plan: FewRowsPlan, loaders: list[LaneLoader]) -> None:
        self._plan, self._loaders = plan, loaders
        self._is_ragged = plan.problem.k % plan.tile_k != 0

    def sums(self) -> list[Value]:
        """The sums of this wave's turns. It waits for no other, and decides on more passes."""
        plan = self._plan

        def anywhere(condition: Value) -> Value:
            return emit.less(0, emit.count_lanes(condition, plan.wave_size))

        def one_pass(chosen: dict[str, Value]) -> tuple[list[Value], Value]:
            largest_scale, *sums = self._plain_loop(chosen) if chosen else self._pipelined_loop()
            return sums, largest_scale

        banded = [name for name, feed in plan.feeds.items() if feed.is_banded]
        sums = bands.exact_sums(banded, one_pass, anywhere)
        return [each * 4.0 for each in sums] if plan.feeding.is_halved else sums

    def _start(self) -> list[Value]:
        """The largest E8M0 byte that has been folded into elements, and then the sums."""
        count = self._plan.fragments["a"] * self._plan.fragments["b"]
        return [emit.constant(0), *[tile.zeros(self._plan.feeding.instruction).value] * count]

    def _pipelined_loop(self) -> list[Value]:
        """A stage is loaded again as soon as it is used up. A ragged turn goes first."""
        plan, turns, skipped = self._plan, self._plan.tiles[2], int(self._is_ragged)
        stages = [
            self._load((turn - skipped) % turns, may_end=turn < skipped)
            for turn in range(plan.stages)
        ]
        count = len(stages[0])

        def trip(index: Value | None, carried: list[Value]) -> list[Value]:
            state, loaded = carried[plan.stages * count :], []
            for stage in range(plan.stages):
                state = self._multiply(carried[stage * count :][:count], state, {})
                tile.keep_order()
                if index is not None:
                    turn = index * plan.stages + (plan.stages + stage - skipped)
                    loaded += self._load(turn, emit.less(turn, turns - skipped))
            return loaded + state

        first = [*itertools.chain(*stages)]
        if plan.trips == 1:
            return trip(None, first + self._start())
        # Or LLVM carries narrow loads round the loop as they are, and widens them inside it.
        # It would also carry a load from LDS as bytes, each in a register.
        carried = [emit.fenced(x) if x.type == "i32" or plan.a_source else x for x in first]
        return emit.repeat(plan.trips, trip, carried + self._start())[plan.stages * count :]

    def _plain_loop(self, chosen: dict[str, Value]) -> list[Value]:
        """The passes for extreme scales are rare, so their code is short instead of fast."""

        def turn(index: Value, state: list[Value]) -> list[Value]:
            return self._multiply(self._load(index, may_end=self._is_ragged), state, chosen)

        return emit.repeat(self._plan.tiles[2], turn, self._start())

    def _load(self, turn: Int, exists: Value | None = None, may_end: bool = False) -> list[Value]:
        return [x for loader in self._loaders for x in loader.load(turn, exists, may_end)]

    def _multiply(
        self, loaded: list[Value], state: list[Value], chosen: dict[str, Value]
    ) -> list[Value]:
        plan, (largest_scale, *sums), pieces = self._plan, state, iter(loaded)
        operands = {
            (loader.name, fragment): loader.join(pieces)
            for loader in self._loaders
            for fragment in range(loader.fragments)
        }
        operands |= self._factors(operands)
        pairs = [*itertools.product(range(plan.fragments["a"]), range(plan.fragments["b"]))]
        totals, sums = sums, self._start()[1:] if plan.feeding.float_block else sums
        for step in range(plan.steps):
            fetches = [functools.partial(self._fetch, operands, *pair, step) for pair in pairs]
            sums = [add_product(plan, *each, chosen) for each in zip(sums, fetches, strict=True)]
            if chosen:  # Such a pass holds more sums, and would spill if it also decoded ahead.
                tile.keep_order()
        if plan.feeding.float_block:
            sums = [
                floats.fma(each, self._float_scales(each, operands, *pair), total)
                for each, total, pair in zip(sums, totals, pairs, strict=True)
            ]
        if plan.feeding.b.stored.has_offset:
            sums = self._add_offsets(sums, operands)
        for name, feed in plan.feeds.items():
            for fragment in range(plan.fragments[name] * feed.is_banded):
                largest_scale = floats.larger(largest_scale, operands[f"{name}_scale", fragment])
        return [largest_scale, *sums]

    def _factors(self, stored: Operands) -> Operands:
        """The bits of each float32 that the integers of `b` need."""
        feed, found = self._plan.feeding.b, {}
        for (name, parts), n in itertools.product(
            feed.factors.items(), range(self._plan.fragments["b"] * feed.stored.element.is_integer)
        ):
            words = {part.name: stored[f"b_{part.name}", n] for part in parts}
            found[f"b_{name}", n] = floats.to_bits(integers.factor(feed.stored, name, words))
        return found

    def _add_offsets(self, sums: list[Value], operands: Operands) -> list[Value]:
        plan, each, results = self._plan, iter(sums), []
        for m in range(plan.fragments["a"]):
            total = tile.zeros(plan.feeding.instruction).value
            for step in range(plan.steps):
                fetch = functools.partial(self._fetch, operands, m, 0, step)
                total = add_elements(plan, total, fetch)
            for n in range(plan.fragments["b"]):
                offset = _spread(operands, "b_offset", n, total.length)
                results.append(floats.fma(total, offset, next(each)))
        return results

    def _fetch(self, operands: Operands, m: int, n: int, step: int, name: str) -> Fetched:
        plan = self._plan
        words = operands[name, m if name.startswith("a") else n]
        is_halved = plan.feeding.is_halved and name in plan.feeds
        return decode.to_fnuz(words) if is_halved else words, step, plan.steps

    def _float_scales(self, sums: Value, operands: Operands, m: int, n: int) -> Value:
        if self._plan.is_transposed:
            return _spread(operands, "b_scale", n, sums.length)
        factors = []
        for name, fragment in (("a", m), ("b", n)):
            scales = operands.get((f"{name}_scale", fragment))
            if scales and not self._plan.feeds[name].format.scale:
                values = emit.elements(floats.from_bits(scales))
                repeats = sums.length // len(values)
                factors += [emit.from_elements([x for x in values for _ in range(repeats)])]
        # Or LLVM lifts a scale as soon as it is loaded, and waits for that.
        lift = emit.pinned(floats.bits_of(2.0**self._plan.feeding.scale_lift))
        return joined_scales(sums, factors, floats.from_bits(lift))


def _spread(operands: Operands, name: str, n: int, count: int) -> Value:
    """Copies of a group's scale or offset. The two fill a pair, as `decode.paired` explains."""
    scale = operands["b_scale", n]
    pair = emit.opaque(emit.from_elements([scale, operands.get(("b_offset", n), scale)]))
    return floats.from_bits(emit.shuffle(pair, pair, [int(name == "b_offset")] * count))
