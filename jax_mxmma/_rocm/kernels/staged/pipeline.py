"""The loop along K, which overlaps loads from global memory with reads of LDS and products."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from jax_mxmma._rocm.ir import emit, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.staged.loaders import Loader, Source, TensorLoader, ThreadLoader
from jax_mxmma._rocm.kernels.staged.plan import BANK_REGISTERS, Plan
from jax_mxmma._rocm.kernels.staged.wave import Read, Registers, Wave

Item = TypeVar("Item")

_MOST_KEPT_LOADS = 40


@dataclasses.dataclass(frozen=True)
class Span:
    """The tiles along K that one workgroup sums, from `first` up to `end`.

    If K is ragged the last tile goes first, so that the loop sees only whole ones. Turns beyond
    the end get tiles of zeros, which cost no memory traffic.

    Attributes:
      is_known: false if only run time tells its length, which is not zero.
    """

    plan: Plan
    first: Int
    end: Int
    is_known: bool = True

    def lasts(self, turns: int) -> bool:
        """Whether the span may take that many turns."""
        return not self.is_known or turns <= self._turns

    def trips(self, fewest_turns: int) -> tuple[Int, int]:
        """How often to go round a loop of a turn for each stage, and the turns that are left."""
        stages = self.plan.stages
        if not self.is_known:
            # In this form LLVM sees that there is a trip. A way round the loop would spill.
            return (self.end - self.first - 1) // stages + 1, 0
        return divmod(self._turns, stages) if self.lasts(fewest_turns) else (0, self._turns)

    @property
    def _turns(self) -> int:
        return -(-self.plan.tiles[2] // self.plan.split_k)

    @property
    def is_ragged(self) -> bool:
        return not self.is_known or self.plan.problem.k % self.plan.tile_k != 0

    def order(self, turn: Int) -> Int:
        return turn - int(self.is_ragged)

    def at(self, turn: Int) -> Source:
        """The whole tile for `turn`."""
        order = self.order(turn)
        if not self.is_known:
            # Spare turns come early, so that all of a trip's tiles share one test.
            trips, stages = self.trips(0)[0], self.plan.stages
            spare = trips * stages - (self.end - self.first)
            exists = emit.less(turn // stages, trips)
            if isinstance(turn, int) or not self.plan.loads_to_lds:
                exists &= emit.less(spare, turn)
            return Source(self.first + order - spare, order, exists)
        is_certain = isinstance(turn, int) and turn < self.plan.tiles[2] // self.plan.split_k
        in_doubt = None if is_certain else emit.less(turn, self.end - self.first)
        return Source(self.first + order, order, in_doubt)

    def head_start(self, loader: Loader) -> list[Source]:
        """The tiles whose loads bring the other rows of the first whole tile's span."""
        return [Source(self.first + order, order) for order in range(1 - loader.channel.span, 0)]


@dataclasses.dataclass(frozen=True)
class _Carrier:
    """Takes the tiles of several loaders through registers."""

    loaders: list[ThreadLoader]
    span: Span

    def begin(self) -> list[list[Value]]:
        """Starts the loads that the first turn needs, for `finish_beginning`."""
        span, loads = self.span, []
        for loader in self.loaders:
            loads += [loader.load(source) for source in span.head_start(loader)]
            loads += [
                loader.load_ragged(span.end - 1) if span.is_ragged else loader.load(span.at(0))
            ]
        return loads

    def finish_beginning(self, loads: list[list[Value]]) -> None:
        each = iter(loads)
        for loader in self.loaders:
            for source in self.span.head_start(loader):
                loader.store(next(each), source.order, 0)
            if self.span.is_ragged:
                loader.store_ragged(next(each))
            else:
                loader.store(next(each), 0, 0)

    def load(self, turn: Int) -> list[Value]:
        return [piece for loader in self.loaders for piece in loader.load(self.span.at(turn))]

    def store(self, pieces: list[Value], turn: Int, stage: int) -> None:
        for loader in self.loaders:
            loader.store(pieces[: loader.pieces], self.span.order(turn), stage)
            pieces = pieces[loader.pieces :]


def accumulate(wave: Wave, loaders: Sequence[Loader], span: Span) -> Registers:
    carried = [x for x in loaders if isinstance(x, ThreadLoader) and x.channel.path == "registers"]
    direct, carrier = [x for x in loaders if x not in carried], _Carrier(carried, span)
    return _straight_to_lds(wave, direct, carrier) if direct else _through_registers(wave, carrier)


def _straight_to_lds(wave: Wave, loaders: list[Loader], carrier: _Carrier) -> Registers:
    """Each turn's products run without a pause, and the rest is spread between them.

    products   |------ first third ------|----- second third -----|----- last third -----|
    LDS reads  | the rest of this tile   |                        | the next tile's start |
    loads                                | the tile `stages` ahead, over this one         |
    barriers                             ^ this tile is read      ^ the next has arrived

    What `carrier` takes is written halfway, and loaded after the second barrier: its wait does not
    count such loads, and would otherwise include the newest.
    """
    span, stages, count = carrier.span, wave.plan.stages, len(wave.products)
    third, two_thirds = count // 3, count - count // 3
    early = _early_reads(wave, third)
    late = [read for read in wave.first_uses if read not in early]
    loads = [(loader, load) for loader in loaders for load in range(loader.channel.loads)]
    burst = 8 if wave.plan.changes_banks else 1  # Products between one group of reads and the next.
    # Reads end early in their third, so that nothing waits for the last of them.
    late_at = _spread(late, 0, third * 3 // 4, burst)
    early_at = _spread(early, two_thirds, third * 3 // 4, burst)
    has_tensors = isinstance(loaders[0], TensorLoader)
    loads_at = _spread(loads, third, 1 if has_tensors else count - third)
    wait = tile.wait_for_tensors if has_tensors else tile.wait_for_loads

    def turn(
        registers: Registers,
        held: dict[int, list[Value]],
        number: Int,
        stage: int,
        first_thread: Value | None,
        behind: int | None,
    ) -> None:
        """A turn with `first_thread` fetches. `behind` counts tiles in flight after the next."""
        following, started, next_stage = {}, 0, (stage + 1) % stages
        tile.wait_for_reads()  # One wait here spares LLVM one for each fragment.
        for position in range(count + 1):
            for read in late_at[position]:
                registers.fragments[read] = wave.read(read, span.order(number), stage)
            if first_thread:
                if position == third:
                    tile.barrier()
                for loader, load in loads_at[position]:
                    loader.load_to_lds(load, span.at(number + stages), stage, first_thread)
                    started += 1
            if behind is not None:
                if position == count // 2:
                    carrier.store(held.pop(next_stage), number + 1, next_stage)
                if position == two_thirds:
                    wait(behind * len(loads) + started)
                    tile.barrier()
                    if first_thread:
                        held[stage] = carrier.load(number + stages)
                for read in early_at[position]:
                    following[read] = wave.read(read, span.order(number + 1), next_stage)
            if position < count:
                wave.multiply(position, registers)
            tile.keep_order()
        registers.fragments = following

    def flatten(registers: Registers, held: dict[int, list[Value]]) -> list[Value]:
        return [piece for stage in sorted(held) for piece in held[stage]] + registers.flatten()

    def unflatten(state: list[Value]) -> tuple[Registers, dict[int, list[Value]]]:
        values = iter(state)
        pieces = {stage: [next(values) for _ in held[stage]] for stage in sorted(held)}
        return registers.unflatten(list(values)), pieces

    def body(index: Value, state: list[Value]) -> list[Value]:
        # LLVM keeps the target of every load in a scalar register, and with many it would spill.
        has_many = stages * len(loads) > _MOST_KEPT_LOADS
        first_thread = emit.pinned(wave.first_thread) if has_many else wave.first_thread
        carried = unflatten(state)
        for stage in range(stages):
            turn(*carried, index * stages + stage, stage, first_thread, stages - 2)
        return flatten(*carried)

    ahead = sum(map(span.lasts, range(1, stages + 1)))
    first_thread = emit.pinned(wave.first_thread)
    beginning, ragged = carrier.begin(), []
    for loader in loaders if span.is_ragged else ():
        if isinstance(loader, ThreadLoader):
            ragged.append((loader, loader.load_ragged(span.end - 1)))
        elif isinstance(loader, TensorLoader):
            loader.load_ragged_to_lds(span.end - 1)
    for loader, load in loads:
        for source in span.head_start(loader):
            loader.load_to_lds(load, source, 0, first_thread)
    for stage in range(int(span.is_ragged), ahead):
        for loader, load in loads:
            loader.load_to_lds(load, span.at(stage), stage, first_thread)
    for loader, parts in ragged:
        loader.store_ragged(parts)
    carrier.finish_beginning(beginning)
    wait((ahead - 1) * len(loads))
    held = {stage: carrier.load(stage) for stage in range(1, ahead)}
    tile.barrier()
    registers = wave.start()
    for read in early:
        value = wave.read(read, span.order(0), 0)
        # Or LLVM carries narrow scales round the loop as they are, and widens them inside it.
        is_narrow = wave.plan.channels[read.buffer].access.width < 4
        registers.fragments[read] = emit.opaque(value) if is_narrow else value
    trips, left = span.trips(stages + 1)
    registers, held = unflatten(emit.repeat(trips, body, flatten(registers, held)))
    for stage in range(left):
        behind = ahead - stage - 2 if stage + 1 < left else None
        turn(registers, held, trips * stages + stage, stage, None, behind)
    wait(0)
    if wave.plan.vacates_first_bank:
        tile.vacate(BANK_REGISTERS)
    return registers


def _early_reads(wave: Wave, position: int) -> list[Read]:
    """The reads needed by `position`. A slice in a ring is read whole, to locate it once."""
    needed = [read for read, use in wave.first_uses.items() if use <= position]
    if wave.plan.changes_banks:  # The first bank has no room for more scales.
        return needed
    rings = {(x.buffer, x.slice) for x in needed if wave.plan.channels[x.buffer].span > 1}
    return [x for x in wave.first_uses if x in needed or (x.buffer, x.slice) in rings]


def _through_registers(wave: Wave, carrier: _Carrier) -> Registers:
    """A tile is loaded during one turn, written to LDS in the next and multiplied in the third."""
    span, stages = carrier.span, wave.plan.stages
    per_step = len(wave.products) // wave.plan.fragments[2]
    reads_before = collections.defaultdict(list)
    for read, use in wave.first_uses.items():
        reads_before[max(0, use - per_step)].append(read)

    def multiply(registers: Registers, number: Int, stage: int) -> None:
        for position in range(len(wave.products)):
            for read in reads_before[position]:
                registers.fragments[read] = wave.read(read, span.order(number), stage)
            wave.multiply(position, registers)
            # Reuse hints hold for this order only. And LLVM would start every read at once.
            if wave.plan.reuse or (position + 1) % per_step == 0:
                tile.keep_order()
        registers.fragments = {}

    def turn(
        registers: Registers, parts: list[Value], number: Int, stage: int, *, fetches: bool
    ) -> list[Value]:
        if stages == 1:
            multiply(registers, number, stage)
            tile.barrier()
        carrier.store(parts, number + 1, (stage + 1) % stages)
        parts = carrier.load(number + 2) if fetches else []
        tile.keep_order()  # Or LLVM sinks the loads to the end of the turn, to save registers.
        if stages > 1:
            multiply(registers, number, stage)
        tile.barrier()
        return parts

    def body(index: Value, state: list[Value]) -> list[Value]:
        loaded, carried = state[: len(parts)], registers.unflatten(state[len(parts) :])
        for stage in range(stages):
            loaded = turn(carried, loaded, index * stages + stage, stage, fetches=True)
        return loaded + carried.flatten()

    carrier.finish_beginning(carrier.begin())
    parts = carrier.load(1) if span.lasts(2) else []
    tile.barrier()
    registers = wave.start()
    trips, left = span.trips(max(2, stages) + 1)
    state = emit.repeat(trips, body, parts + registers.flatten())
    parts, registers = state[: len(parts)], registers.unflatten(state[len(parts) :])
    for index in range(left):
        number, stage = trips * stages + index, index % stages
        if index + 1 < left:
            parts = turn(registers, parts, number, stage, fetches=index + 2 < left)
        else:
            multiply(registers, number, stage)
    return registers


def _spread(items: Sequence[Item], start: int, length: int, unit: int = 1) -> dict[int, list[Item]]:
    """What falls at each position, if `items` are spaced evenly over every `unit`th of `length`."""
    at = collections.defaultdict(list)
    for index, item in enumerate(items):
        at[start + index * length // len(items) // unit * unit].append(item)
    return at
