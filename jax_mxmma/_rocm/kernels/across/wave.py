"""One wave's loop down the rows of `b`."""

import itertools
import math
from typing import NamedTuple

from jax_mxmma._core.formats import BF16
from jax_mxmma._rocm.ir import emit, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.across import terms
from jax_mxmma._rocm.kernels.across.loads import RowLoader, WeightLoader
from jax_mxmma._rocm.kernels.across.plan import AcrossPlan
from jax_mxmma._rocm.kernels.feeding import READ_BYTES
from jax_mxmma._rocm.kernels.placement import Place


class Seat(NamedTuple):
    """A lane, its wave's team, and the wave's number in that."""

    lane: Value
    team: Int
    member: Int


class AcrossWave:
    """Its sums are ordered by the fragment of `a`, and then by the column within a run."""

    def __init__(
        self, plan: AcrossPlan, arguments: dict[str, Value], place: Place, seat: Seat
    ) -> None:
        self._plan, self._seat, lane = plan, seat, seat.lane
        # Lanes beyond the last column repeat it, and so have the factors of their tile.
        column = emit.minimum(lane % plan.runs * plan.run + place.column, plan.across.k - plan.run)
        rows = plan.first_row(lane), plan.lane_rows
        self._b = WeightLoader(plan, arguments, place, *rows, emit.constant(column), plan.run)
        top = seat.member * (plan.tile_m // plan.waves_m)
        self._a = RowLoader(plan, arguments["a"], place, top, lane)

    def sums(self) -> list[Value]:
        """Registers are loaded again as soon as they are used up."""
        plan, steps = self._plan, range(self._plan.waves_m)
        groups = [
            loaded
            for turn in range(plan.stages)
            for loaded in (self._load_b(turn), *(self._load_a(turn, step) for step in steps))
        ]
        sizes = [*map(len, groups)]

        def trip(index: Value | None, carried: list[Value]) -> list[Value]:
            pieces = iter(carried)
            loaded = iter([[*itertools.islice(pieces, size)] for size in sizes])
            sums, reloaded = [*pieces], []
            for stage in range(plan.stages):
                later = None if index is None else (index + 1) * plan.stages + stage
                b, *a = itertools.islice(loaded, 1 + len(steps))
                sums, new = self._turn(b, a, sums, later)
                reloaded += new
            return reloaded + sums

        first = [*itertools.chain(*groups)]
        zeros = [tile.zeros(plan.feeding.instruction).value] * (plan.fragments * plan.run)
        if plan.trips == 1:
            return trip(None, first + zeros)
        # Or LLVM carries narrow loads round the loop as they are, and widens them inside it.
        carried = [emit.fenced(x) if x.type == "i32" else x for x in first] + zeros
        return emit.repeat(plan.trips, trip, carried)[len(first) :]

    def _turn(
        self, b: list[Value], a: list[list[Value]], sums: list[Value], later: Value | None
    ) -> tuple[list[Value], list[Value]]:
        """The new sums, and the loads of the `later` turn that gets these registers."""
        plan = self._plan
        own = terms.of_weights(plan, self._b.rows(b))
        if plan.waves_m > 1:
            tile.barrier()
            for piece, pointer in zip(
                self._pieces(own), self._slots(self._seat.member), strict=True
            ):
                tile.store_shared(piece, pointer)
        else:
            sums = self._multiply(a[0], own, sums)
        tile.keep_order()
        reloaded = self._load_b(later) if later else []
        if plan.waves_m == 1:
            return sums, reloaded + (self._load_a(later, 0) if later else [])
        tile.barrier()
        for first in range(0, plan.waves_m, plan.steps_in_line):
            steps = range(first, first + plan.steps_in_line)
            for step in steps:
                sums = self._multiply(a[step], self._handed(step, own), sums)
                tile.keep_order()
            reloaded += [x for step in steps if later for x in self._load_a(later, step)]
        return sums, reloaded

    def _start(self, turn: Int, step: Int) -> Int:
        plan = self._plan
        return turn * plan.tile_k + (self._seat.team * plan.waves_m + step) * plan.step_rows

    def _load_b(self, turn: Int) -> list[Value]:
        return self._b.load(self._start(turn, self._seat.member), self._plan.step_rows)

    def _load_a(self, turn: Int, step: int) -> list[Value]:
        return self._a.load(self._start(turn, step))

    @property
    def _piece_bytes(self) -> int:
        return math.gcd(READ_BYTES, 2 * self._plan.lane_rows)

    def _pieces(self, values: list[Value]) -> list[Value]:
        counts = [4 * x.length // self._piece_bytes for x in values]
        return [emit.part(x, at, n) for x, n in zip(values, counts, strict=True) for at in range(n)]

    def _slots(self, member: Int) -> list[Value]:
        """Where a wave of this team leaves the pieces of its step. Lanes lie side by side."""
        plan, size = self._plan, self._piece_bytes
        step_bytes = 4 * plan.step_words * plan.wave_size
        team = emit.shared(self._seat.lane * size + self._seat.team * plan.waves_m * step_bytes)
        first = emit.offset(team, member * step_bytes)
        return [emit.offset(first, at) for at in range(0, step_bytes, size * plan.wave_size)]

    def _handed(self, member: int, like: list[Value]) -> list[Value]:
        size = self._piece_bytes
        pieces = (tile.load_shared(pointer, size) for pointer in self._slots(member))
        return [emit.concatenate([*itertools.islice(pieces, 4 * x.length // size)]) for x in like]

    def _multiply(self, loaded: list[Value], step: list[Value], sums: list[Value]) -> list[Value]:
        plan, count = self._plan, self._plan.terms["b"]
        factors = step[-1] if plan.factor else None
        rows = [terms.of_rows(plan, words, factors) for words in self._a.fragments(loaded)]
        sums = sums.copy()
        for column, fragment in itertools.product(range(plan.run), range(plan.fragments)):
            at = fragment * plan.run + column
            sums[at] = self._add(sums[at], rows[fragment], step[column * count :][:count])
        return sums

    def _add(self, total: Value, a: list[Value], b: list[Value]) -> Value:
        plan, instruction = self._plan, self._plan.feeding.instruction
        count = plan.lane_rows // plan.layout.count
        sums = tile.zeros(instruction).value if plan.sums_apart else total
        for (i, j), at in itertools.product(plan.term_pairs, range(count)):
            x, y = (tile.Fragment(emit.part(x, at, count), BF16, plan.layout) for x in (a[i], b[j]))
            c = tile.Fragment(sums, instruction.accumulator, instruction.result)
            sums = tile.Mma(instruction, x, y, c).dense()
        return total + sums if plan.sums_apart else sums
