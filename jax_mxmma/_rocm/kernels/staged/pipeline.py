"""The loop along K, which overlaps loads from global memory with reads of LDS and products."""

import collections
import itertools
from collections.abc import Sequence
from typing import TypeVar

from jax_mxmma._rocm.ir import emit, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.staged.carrier import Carrier, Held
from jax_mxmma._rocm.kernels.staged.loaders import Loader, TensorLoader, ThreadLoader
from jax_mxmma._rocm.kernels.staged.plan import BANK_REGISTERS
from jax_mxmma._rocm.kernels.staged.span import Span
from jax_mxmma._rocm.kernels.staged.wave import Read, Registers, Wave

Item = TypeVar("Item")

_MOST_KEPT_LOADS = 40
_KEEPING = 4  # Nearly every fragment lives for so many products.


def accumulate(wave: Wave, loaders: Sequence[Loader], span: Span) -> Registers:
    carried = [x for x in loaders if isinstance(x, ThreadLoader) and x.channel.path == "registers"]
    direct, carrier = [x for x in loaders if x not in carried], Carrier(carried, span)
    if wave.plan.reads_ahead:
        return _ReadingAhead(wave, direct, carrier).run()
    return _in_phases(wave, carrier)


class _ReadingAhead:
    """Each turn's products run without a pause, and the rest is spread between them.

    products   |------ first third ------|----- second third -----|----- last third -----|
    LDS reads  | the rest of this tile   |                        | the next tile's start |
    loads                                | a tile ahead, over this one                    |
    barriers                             ^ this tile is read      ^ the next has arrived

    If the plan has one barrier, it stands in the place of the first and does for both.

    If some loads go straight to LDS, what `carrier` takes is written before the last barrier and
    loaded after it: the wait there does not count such loads, and would include the newest.
    If none do, each of its loads starts again as soon as it is written, in the second third.
    """

    def __init__(self, wave: Wave, loaders: list[Loader], carrier: Carrier) -> None:
        self._wave, self._loaders, self._carrier = wave, loaders, carrier
        plan, count = wave.plan, len(wave.products)
        self._plan, self._span, self._third = plan, carrier.span, (third := count // 3)
        self._arrival = third if plan.barriers == 1 else count - third
        self._early = _early_reads(wave, third)
        late = [read for read in wave.first_uses if read not in self._early]
        burst = 8 if plan.changes_banks else 1  # Products between one group of reads and the next.
        # Reads end early in their third, so that nothing waits for the last of them.
        self._late_at = _spread(late, 0, third * 3 // 4, burst)
        self._early_at = _spread(self._early, count - third, third * 3 // 4, burst)
        self._loads = [(loader, load) for loader in loaders for load in range(loader.channel.loads)]
        self._has_tensors = any(isinstance(loader, TensorLoader) for loader in loaders)
        length = count - third if plan.barriers == 2 else count - 2 * third
        self._loads_at = _spread(self._loads, third, 1 if self._has_tensors else length)
        halfway = min(self._arrival, -(-count // 2))
        start, length = (halfway, 1) if loaders else (third, third * 3 // 4)
        self._stores_at = _spread(range(len(carrier.loads)), start, length)

    def run(self) -> Registers:
        turns = self._plan.trip_turns
        ahead = sum(map(self._span.lasts, range(1, turns + 1)))
        registers, held = self._begin(ahead)

        def flatten(registers: Registers, held: list[Held]) -> list[Value]:
            return [*itertools.chain(*itertools.chain(*held)), *registers.flatten()]

        def unflatten(state: list[Value]) -> tuple[Registers, list[Held]]:
            values = iter(state)
            tiles = [self._carrier.take(values) for _ in range(1, ahead)]
            return registers.unflatten(list(values)), tiles

        def body(index: Value, state: list[Value]) -> list[Value]:
            # LLVM keeps the target of every load in a scalar register, and with many would spill.
            first_thread, carried = self._wave.first_thread, unflatten(state)
            if turns * len(self._loads) > _MOST_KEPT_LOADS:
                first_thread = emit.pinned(first_thread)
            for stage in range(turns):
                self._turn(*carried, index * turns + stage, stage, first_thread, turns - 2)
            return flatten(*carried)

        trips, left = self._span.trips(turns + 1)
        registers, held = unflatten(emit.repeat(trips, body, flatten(registers, held)))
        for stage in range(left):
            behind = ahead - stage - 2 if stage + 1 < left else None
            self._turn(registers, held, trips * turns + stage, stage, None, behind)
        self._wait(0)
        if self._plan.vacates_first_bank:
            tile.vacate(range(BANK_REGISTERS))
        return registers

    def _begin(self, ahead: int) -> tuple[Registers, list[Held]]:
        """Starts so many tiles, and reads the start of the first."""
        wave, span = self._wave, self._span
        first_thread = emit.pinned(wave.first_thread)
        stores, ragged = self._carrier.begin(), []
        for loader in self._loaders if span.is_ragged else ():
            if isinstance(loader, ThreadLoader):
                ragged.append((loader, loader.load_ragged(span.end - 1)))
            elif isinstance(loader, TensorLoader):
                loader.load_ragged_to_lds(span.end - 1)
        for loader, load in self._loads:
            for source in span.head_start(loader):
                loader.load_to_lds(load, source, 0, first_thread)
        for stage in range(int(span.is_ragged), ahead):
            for loader, load in self._loads:
                loader.load_to_lds(load, span.at(stage), stage, first_thread)
        for loader, parts in ragged:
            loader.store_ragged(parts)
        for store in stores:
            store()
        self._wait((ahead - 1) * len(self._loads))
        held = [self._carrier.load(stage) for stage in range(1, ahead)]
        tile.barrier()
        registers = wave.start()
        registers.fragments = {read: wave.read(read, span.order(0), 0) for read in self._early}
        return registers, held

    def _turn(
        self,
        registers: Registers,
        held: list[Held],
        number: Int,
        stage: int,
        first_thread: Value | None,
        behind: int | None,
    ) -> None:
        """A turn with `first_thread` fetches. `behind` counts tiles in flight after the next."""
        plan, wave, span, carrier = self._plan, self._wave, self._span, self._carrier
        next_stage, fetched = (stage + 1) % plan.trip_turns, number + plan.trip_turns
        following, started, loaded, has_next = {}, 0, [], behind is not None
        refills = first_thread if self._loaders else has_next
        tile.wait_for_reads()  # One wait here spares LLVM one for each fragment.
        for position in range(len(wave.products) + 1):
            for read in self._late_at[position]:
                registers.fragments[read] = wave.read(read, span.order(number), stage)
            if refills and position == self._third and plan.barriers == 2:
                tile.barrier()
            for index in self._stores_at[position] * has_next:
                carrier.store_one(index, held[0][index], number + 1, next_stage)
                if first_thread and not self._loaders:
                    loaded.append(carrier.load_one(index, fetched))
            if behind is not None and position == self._arrival:
                self._wait(behind * len(self._loads) + started)
                tile.barrier()
                if first_thread and self._loaders:
                    loaded = carrier.load(fetched)
            if first_thread:
                for loader, load in self._loads_at[position]:
                    loader.load_to_lds(load, span.at(fetched), stage, first_thread)
                    started += 1
            for read in self._early_at[position] * has_next:
                following[read] = wave.read(read, span.order(number + 1), next_stage)
            if position < len(wave.products):
                if not self._third:  # Or a turn's one product could come before its loads.
                    tile.keep_order()
                wave.multiply(position, registers)
            tile.keep_order()
            if plan.kept_for_scales and position % _KEEPING == 0:
                tile.vacate(plan.kept_for_scales)
        registers.fragments, held[:] = following, [*held[1:], loaded]

    def _wait(self, in_flight: int) -> None:
        """For all but the newest of the loads that go straight to LDS."""
        if self._loaders:
            (tile.wait_for_tensors if self._has_tensors else tile.wait_for_loads)(in_flight)


def _early_reads(wave: Wave, position: int) -> list[Read]:
    """The reads needed by `position`. A slice in a ring is read whole, to locate it once."""
    needed = [read for read, use in wave.first_uses.items() if use <= position]
    if wave.plan.changes_banks:  # The first bank has no room for more scales.
        return needed
    rings = {(x.buffer, x.slice) for x in needed if wave.plan.channels[x.buffer].span > 1}
    return [x for x in wave.first_uses if x in needed or (x.buffer, x.slice) in rings]


def _in_phases(wave: Wave, carrier: Carrier) -> Registers:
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

    def turn(registers: Registers, held: Held, number: Int, stage: int, *, fetches: bool) -> Held:
        if stages == 1:
            multiply(registers, number, stage)
            tile.barrier()
        carrier.store(held, number + 1, (stage + 1) % stages)
        held = carrier.load(number + 2) if fetches else []
        tile.keep_order()  # Or LLVM sinks the loads to the end of the turn, to save registers.
        if stages > 1:
            multiply(registers, number, stage)
        tile.barrier()
        return held

    def body(index: Value, state: list[Value]) -> list[Value]:
        held, carried = carrier.take(values := iter(state)), registers.unflatten([*values])
        for stage in range(stages):
            held = turn(carried, held, index * stages + stage, stage, fetches=True)
        return [*itertools.chain(*held), *carried.flatten()]

    for store in carrier.begin():
        store()
    held = carrier.load(1) if span.lasts(2) else []
    tile.barrier()
    registers = wave.start()
    trips, left = span.trips(max(2, stages) + 1)
    if trips:
        values = iter(emit.repeat(trips, body, [*itertools.chain(*held), *registers.flatten()]))
        held, registers = carrier.take(values), registers.unflatten([*values])
    for index in range(left):
        number, stage = trips * stages + index, index % stages
        if index + 1 < left:
            held = turn(registers, held, number, stage, fetches=index + 2 < left)
        else:
            multiply(registers, number, stage)
    return registers


def _spread(items: Sequence[Item], start: int, length: int, unit: int = 1) -> dict[int, list[Item]]:
    """What falls at each position, if `items` are spaced evenly over every `unit`th of `length`."""
    at = collections.defaultdict(list)
    for index, item in enumerate(items):
        at[start + index * length // len(items) // unit * unit].append(item)
    return at
