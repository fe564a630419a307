"""The kernel that multiplies across blocks: a workgroup's place, its loop, and its stores."""

import dataclasses
import functools
import itertools

from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.ir import bands, emit, floats, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.across import exact, loads, terms
from jax_mxmma._rocm.kernels.across.plan import CELL, AcrossPlan
from jax_mxmma._rocm.kernels.across.wave import AcrossWave, Seat
from jax_mxmma._rocm.kernels.feeding import READ_BYTES
from jax_mxmma._rocm.kernels.few_rows.plan import EDGE
from jax_mxmma._rocm.kernels.placement import Place, find_place, row_start

_QUADS = 4 * CELL // READ_BYTES  # The reads of LDS that make a cell.


@functools.lru_cache(maxsize=256)
def generate(plan: AcrossPlan) -> Kernel:
    names = [buffer.name for buffer in (*plan.inputs, plan.output)]
    body = functools.partial(_kernel, plan)
    sizes = plan.threads, plan.lds_bytes, 0
    return plan.with_source(emit.kernel_module(plan.name, names, *sizes, body))


def _kernel(plan: AcrossPlan, arguments: dict[str, Value]) -> None:
    thread = emit.op("rocdl.workitem.id.x", "i32")
    lane, wave = thread % plan.wave_size, emit.uniform(thread) // plan.wave_size
    team = wave // plan.waves_m if plan.waves_k > 1 else 0
    seat = Seat(lane, team, wave % plan.waves_m if plan.waves_m > 1 else 0)
    place = find_place(plan, arguments, emit.op("rocdl.workgroup.id.x", "i32"), lane)
    cells = _Cells(plan, arguments, place, thread, seat)

    def compute(loop: AcrossPlan, scale: Value | None = None) -> None:
        cells.finish(AcrossWave(loop, arguments, place, seat).sums(), scale, terms.lift(loop))

    def multiply() -> None:
        if not (uniform := plan.uniform):
            return compute(plan)
        scale, is_uniform = loads.common_scale(plan, arguments, place, lane)
        emit.branch(is_uniform, lambda: compute(uniform, scale), lambda: compute(plan))

    if place.is_live is None:
        multiply()
    else:
        has_rows = emit.less(place.row, place.row_end)
        emit.branch(place.is_live, multiply, lambda: emit.branch(has_rows, cells.clear))


@dataclasses.dataclass(frozen=True)
class _Cells:
    """The cells that one thread stores. A tile's are numbered by row, place in a run, and run."""

    plan: AcrossPlan
    arguments: dict[str, Value]
    place: Place
    thread: Value
    seat: Seat

    def finish(self, sums: list[Value], scale: Value | None, lift: float) -> None:
        """Stores `sums * scale / lift`, and works out again the cells that are not finite."""
        plan, cells = self.plan, self._regrouped(sums)
        if plan.shares > 1:
            self._share(cells)
            cells = [self._total(self._number(index)) for index in range(self._count)]
        left = emit.constant(0)
        for index, values in enumerate(cells):
            values = values * floats.like(values, scale) if scale else values
            failed = bands.any_not_finite([values])
            offset = emit.select(failed, tile.MASKED, self._offset(index))
            self._store(values * (1 / lift), offset)
            left |= emit.select(failed, 1 << index, 0)

        def redo(index: Value, state: list[Value]) -> list[Value]:
            offset = self._offset(index)

            def store() -> None:
                position = self._position(index)
                self._store(exact.cell(plan, self.arguments, self.place, *position), offset)

            emit.branch(emit.less(0, left >> index & 1) & emit.less(offset, tile.MASKED), store)
            return state

        lanes = emit.count_lanes(emit.less(0, left), plan.wave_size)
        emit.repeat(emit.select(emit.equal(lanes, 0), 0, self._count), redo, [])

    def clear(self) -> None:
        for index in range(self._count):
            self._store(emit.constant(0, emit.vector(CELL, "f32")), self._offset(index))

    @property
    def _in_tile(self) -> int:
        return self.plan.tile_m * self.plan.tile_n // CELL

    @property
    def _count(self) -> int:
        return -(-self._in_tile // self.plan.threads)

    def _regrouped(self, sums: list[Value]) -> list[Value]:
        """A lane's sums as cells: by fragment, row, and place in the run."""
        plan = self.plan
        rows = range(plan.feeding.instruction.result.count)
        starts = itertools.product(range(0, len(sums), plan.run), rows, range(0, plan.run, CELL))
        return [
            emit.from_elements([emit.element(x, row) for x in sums[first + at :][:CELL]])
            for first, row, at in starts
        ]

    def _summed(self, index: Int) -> tuple[Value, Value]:
        """The number of the cell at `index` of `_regrouped`, and the slice of `a` in its sums."""
        plan, layout, lane = self.plan, self.plan.feeding.instruction.result, self.seat.lane
        in_run = plan.run // CELL
        row = layout.first_column(lane) + index // in_run % layout.count
        fragment = self.seat.member * plan.fragments + index // in_run // layout.count
        tile_row = row % plan.runs + fragment * plan.runs
        return (tile_row * in_run + index % in_run) * plan.runs + lane % plan.runs, row // plan.runs

    def _number(self, index: Int) -> Value:
        if self.plan.shares == 1:
            return self._summed(index)[0]
        return self.thread + index * self.plan.threads

    def _position(self, index: Int) -> tuple[Value, Value]:
        """A cell's row and first column in the tile. A spare one lies below it."""
        plan = self.plan
        number, in_run = self._number(index), plan.run // CELL
        column = number % plan.runs * plan.run + number // plan.runs % in_run * CELL
        return number // (plan.runs * in_run), column

    def _pointer(self, share: Int, number: Value, quad: int) -> Value:
        first = emit.offset(emit.shared(number * READ_BYTES), quad * self._in_tile * READ_BYTES)
        return emit.offset(first, share * (_QUADS * self._in_tile * READ_BYTES))

    def _share(self, cells: list[Value]) -> None:
        plan, own = self.plan, self.seat.lane % EDGE // self.plan.runs
        if plan.waves_m > 1:
            tile.barrier()

        def write(values: Value, number: Value) -> None:
            for quad in range(_QUADS):
                pointer = self._pointer(own + self.seat.team * plan.fold, number, quad)
                tile.store_shared(emit.part(values, quad, _QUADS), pointer)

        for index, values in enumerate(cells):
            number, slice = self._summed(index)
            emit.branch(emit.equal(slice, own), functools.partial(write, values, number))
        tile.barrier()

    def _total(self, number: Value) -> Value:
        """Adds up a cell's shares in a fixed order."""
        number, type = number % self._in_tile, emit.vector(CELL, "f32")

        def add_team(team: Value, totals: list[Value]) -> list[Value]:
            for slice in range(self.plan.fold):
                pointers = [
                    self._pointer(team * self.plan.fold + slice, number, x) for x in range(_QUADS)
                ]
                words = emit.concatenate([tile.load_shared(x, READ_BYTES) for x in pointers])
                totals = [totals[0] + emit.bitcast(words, type)]
            return totals

        return emit.repeat(self.plan.waves_k, add_team, [emit.constant(0, type)])[0]

    def _offset(self, index: Int) -> Value:
        plan, place, (row, column) = self.plan, self.place, self._position(index)
        exists = emit.less(row, self._rows) & emit.less(column + place.column, plan.across.k)
        offset = (row * plan.across.k + column + place.column) * plan.output.dtype.itemsize
        return emit.select(exists, offset, tile.MASKED)

    @property
    def _rows(self) -> Int:
        return emit.minimum(self.place.row_end - self.place.row, self.plan.tile_m)

    def _store(self, values: Value, offset: Value) -> None:
        plan, out = self.plan, self.plan.output
        pointer = emit.offset(
            self.arguments[out.name], row_start(plan, out, self.place, self.place.row)
        )
        buffer = tile.Descriptor.at(pointer, self._rows * out.row_bytes, plan.chip.buffer_flags)
        values, count = tile.rounded(values, plan.out), CELL * out.dtype.itemsize // READ_BYTES
        for at in range(count):
            words = emit.bitcast(emit.part(values, at, count), emit.bytes_type(READ_BYTES))
            buffer.store(words, offset + at * READ_BYTES)
