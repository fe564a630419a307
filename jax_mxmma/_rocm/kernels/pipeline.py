"""The loop along K, which overlaps loads from global memory with reads of LDS and products."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

from jax_mxmma._rocm.ir import emit, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.plan import Plan
from jax_mxmma._rocm.kernels.staging import Loader
from jax_mxmma._rocm.kernels.wave import Registers, Wave

Item = TypeVar("Item")
Fetch = Callable[[Loader, int], None]  # Starts one of a loader's loads.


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
        """Whether it may take that many."""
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

    def at(self, turn: Int) -> tuple[Int, Value | None]:
        """The whole tile for `turn`, and whether it exists, if that is in doubt."""
        if not self.is_known:
            # Spare turns come early, so that all of a trip's tiles share one test.
            trips, stages = self.trips(0)[0], self.plan.stages
            spare = trips * stages - (self.end - self.first)
            exists = emit.less(turn // stages, trips)
            if isinstance(turn, int) or not self.plan.chip.loads_to_lds:
                exists &= emit.less(spare, turn)
            return self.first + turn - 1 - spare, exists
        is_certain = isinstance(turn, int) and turn < self.plan.tiles[2] // self.plan.split_k
        number = self.first + turn - int(self.is_ragged)
        return number, None if is_certain else emit.less(turn, self.end - self.first)

    def load(self, loader: Loader, turn: Int) -> list[Value]:
        if turn == 0 and self.is_ragged:
            return loader.load_ragged(self.end - 1)
        return loader.load(*self.at(turn))


def accumulate(wave: Wave, loaders: Sequence[Loader], span: Span) -> Registers:
    loop = _straight_to_lds if wave.plan.chip.loads_to_lds else _through_registers
    return loop(wave, loaders, span)


def _straight_to_lds(wave: Wave, loaders: Sequence[Loader], span: Span) -> Registers:
    """Each turn's products run without a pause, and the rest is spread between them.

    products   |------ first third ------|----- second third -----|----- last third -----|
    LDS reads  | the rest of this tile   |                        | the next tile's start |
    loads                                | the tile `stages` ahead, over this one         |
    barriers                             ^ this tile is read      ^ the next has arrived
    """
    stages, count = wave.plan.stages, len(wave.products)
    third, two_thirds = count // 3, count - count // 3
    early = [read for read, use in wave.first_uses.items() if use <= third]
    late = [read for read in wave.first_uses if read not in early]
    loads = [(loader, load) for loader in loaders for load in range(loader.stream.loads)]
    # Reads end early in their third, so that nothing waits for the last of them.
    late_at = _spread(late, 0, third * 3 // 4)
    early_at = _spread(early, two_thirds, third * 3 // 4)
    loads_at = _spread(loads, third, count - third)

    def start_load(first_thread: Value, turn: Int, stage: int, loader: Loader, load: int) -> None:
        loader.load_to_lds(load, *span.at(turn), stage, first_thread)

    def turn(registers: Registers, stage: int, fetch: Fetch | None, behind: int | None) -> None:
        """`behind` counts the whole tiles in flight after the next one, if there is a next."""
        following, started = {}, 0
        tile.wait_for_reads()  # One wait here spares LLVM one for each fragment.
        for position in range(count + 1):
            for read in late_at[position]:
                registers.fragments[read] = wave.read(read, stage)
            if fetch is not None:
                if position == third:
                    tile.barrier()
                for loader, load in loads_at[position]:
                    fetch(loader, load)
                    started += 1
            if behind is not None:
                if position == two_thirds:
                    tile.wait_for_loads(behind * len(loads) + started)
                    tile.barrier()
                for read in early_at[position]:
                    following[read] = wave.read(read, (stage + 1) % stages)
            if position < count:
                wave.multiply(position, registers)
            tile.keep_order()
        registers.fragments = following

    def body(index: Value, state: list[Value]) -> list[Value]:
        # Or LLVM keeps the target of every load in a scalar register of its own, and spills.
        first_thread = emit.pinned(wave.first_thread)
        carried = registers.unflatten(state)
        for stage in range(stages):
            later = index * stages + (stage + stages)
            fetch = functools.partial(start_load, first_thread, later, stage)
            turn(carried, stage, fetch, stages - 2)
        return carried.flatten()

    ahead = sum(map(span.lasts, range(1, stages + 1)))
    first_thread = emit.pinned(wave.first_thread)
    ragged = [span.load(loader, 0) for loader in loaders] if span.is_ragged else []
    for stage in range(int(span.is_ragged), ahead):
        for loader, load in loads:
            start_load(first_thread, stage, stage, loader, load)
    for loader, parts in zip(loaders, ragged, strict=False):
        loader.store(parts, 0)
    tile.wait_for_loads((ahead - 1) * len(loads))
    tile.barrier()
    registers = wave.start()
    for read in early:
        value = wave.read(read, 0)
        # Or LLVM carries narrow scales round the loop as they are, and widens them inside it.
        is_narrow = wave.plan.streams[read.buffer].access.width < 4
        registers.fragments[read] = emit.opaque(value) if is_narrow else value
    trips, left = span.trips(stages + 1)
    registers = registers.unflatten(emit.repeat(trips, body, registers.flatten()))
    for stage in range(left):
        turn(registers, stage, None, ahead - stage - 2 if stage + 1 < left else None)
    tile.wait_for_loads(0)
    return registers


def _through_registers(wave: Wave, loaders: Sequence[Loader], span: Span) -> Registers:
    """A tile is loaded during one turn, written to LDS in the next and multiplied in the third."""
    stages = wave.plan.stages
    per_step = len(wave.products) // wave.plan.fragments[2]
    reads_before = collections.defaultdict(list)
    for read, use in wave.first_uses.items():
        reads_before[max(0, use - per_step)].append(read)

    def load(turn: Int) -> list[Value]:
        return [part for loader in loaders for part in span.load(loader, turn)]

    def store(parts: list[Value], stage: int) -> None:
        for loader in loaders:
            loader.store(parts[: loader.stream.loads], stage)
            parts = parts[loader.stream.loads :]

    def multiply(registers: Registers, stage: int) -> None:
        for position in range(len(wave.products)):
            for read in reads_before[position]:
                registers.fragments[read] = wave.read(read, stage)
            wave.multiply(position, registers)
            # Reuse hints hold for this order only. And LLVM would start every read at once.
            if wave.plan.reuse or (position + 1) % per_step == 0:
                tile.keep_order()
        registers.fragments = {}

    def turn(
        registers: Registers, stage: int, parts: list[Value], fetch: Int | None
    ) -> list[Value]:
        if stages == 1:
            multiply(registers, stage)
            tile.barrier()
        store(parts, (stage + 1) % stages)
        parts = [] if fetch is None else load(fetch)
        tile.keep_order()  # Or LLVM sinks the loads to the end of the turn, to save registers.
        if stages > 1:
            multiply(registers, stage)
        tile.barrier()
        return parts

    def body(index: Value, state: list[Value]) -> list[Value]:
        loaded, carried = state[: len(parts)], registers.unflatten(state[len(parts) :])
        for stage in range(stages):
            loaded = turn(carried, stage, loaded, index * stages + (stage + 2))
        return loaded + carried.flatten()

    store(load(0), 0)
    parts = load(1) if span.lasts(2) else []
    tile.barrier()
    registers = wave.start()
    trips, left = span.trips(max(2, stages) + 1)
    state = emit.repeat(trips, body, parts + registers.flatten())
    parts, registers = state[: len(parts)], registers.unflatten(state[len(parts) :])
    for index in range(left):
        if index + 1 < left:
            fetch = trips * stages + index + 2 if index + 2 < left else None
            parts = turn(registers, index % stages, parts, fetch)
        else:
            multiply(registers, index % stages)
    return registers


def _spread(items: Sequence[Item], start: int, length: int) -> dict[int, list[Item]]:
    """What falls at each position, if `items` are spaced evenly over `length` of them."""
    at = collections.defaultdict(list)
    for index, item in enumerate(items):
        at[start + index * length // len(items)].append(item)
    return at
