"""Finishes a wave's sums: row scales, column scales, bias, rounding and the stores."""

import dataclasses
import functools
import math
import operator

from jax_mxmma._core.formats import F32, I32, WIDE_FLOATS, Element
from jax_mxmma._core.problem import Buffer
from jax_mxmma._rocm.ir import decode, emit, floats, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels import mending
from jax_mxmma._rocm.kernels.placement import Place, row_pitch, row_start
from jax_mxmma._rocm.kernels.staged.plan import Plan
from jax_mxmma._rocm.kernels.tiled import TiledPlan

Accumulators = dict[tuple[int, int], Value]


def store(
    plan: Plan, arguments: dict[str, Value], sums: Accumulators, corner: Place, lane: Value
) -> Int:
    """`corner` is where the wave's part of the result starts. It applies what `arguments` has.

    It gives a bit for each fragment along M in which it has left the lane's row to `recompute`.
    """
    problem, instruction = plan.problem, plan.feeding.instruction
    layout, pool = instruction.result, plan.fragments_per_store
    columns = problem.n - emit.minimum(corner.column, problem.n)
    vectors = _Vectors(plan, arguments, corner, lane)
    left: Int = 0
    for m in range(plan.fragments[0]):
        # A buffer for each band of rows keeps offsets in 32 bits, however large the result.
        row = corner.row + m * layout.rows
        rows: Int = layout.rows
        if plan.has_short_tiles:
            rows = emit.minimum(corner.row_end - emit.minimum(row, corner.row_end), rows)
        band, doubt = [_typed(plan, sums[m, n]) for n in range(plan.fragments[1])], None
        if _can_doubt(plan, arguments):
            own = mending.in_doubt(plan, emit.concatenate(band), vectors.scales(m))
            doubt = _in_row(plan, own, layout.row(lane))
            left |= emit.select(doubt, 1 << m, 0)
        buffer, pitch = _result(plan, arguments, corner, row, rows)
        for n in range(0, plan.fragments[1], pool):
            values = [vectors.apply(band[n + index], m, n + index) for index in range(pool)]
            fragments = [tile.Fragment(each, instruction.accumulator, layout) for each in values]
            limit = columns if problem.n % plan.tile_n else None
            tile.write(buffer, fragments, plan.out, lane, pitch, n * layout.columns, limit, doubt)
    return left


def _typed(plan: TiledPlan, sums: Value) -> Value:
    """The true sums in float32, unless the result is an integer."""
    if sums.scalar == "i32":
        return sums if plan.out == I32 else emit.convert("sitofp", sums, "f32")
    return _widened(sums) * 2.0**-plan.feeding.lift


def _vector_names(plan: TiledPlan, arguments: dict[str, Value]) -> dict[str, str]:
    """The inputs among `arguments` that hold the scales of "a" and of "b", and the "bias"."""
    names = plan.row_scales | {"bias": "bias"}
    return {role: name for role, name in names.items() if name in arguments}


def _element(plan: TiledPlan, name: str) -> Element:
    return next(x for x in (*WIDE_FLOATS, I32) if x.dtype == plan.problem.inputs[name].dtype)


def _can_doubt(plan: TiledPlan, arguments: dict[str, Value]) -> bool:
    """A workgroup that only clears its results is given no operands."""
    return "a" in arguments and plan.out != I32 and mending.can_doubt(plan)


def _in_row(plan: TiledPlan, condition: Value, row: Value) -> Value:
    """Whether `condition` holds in any of the lanes that have that row of a fragment."""
    votes = emit.op("rocdl.ballot", f"i{plan.wave_size}", condition)
    starts = range(0, plan.wave_size, plan.feeding.instruction.result.lanes)
    rows = emit.convert(
        "trunci", functools.reduce(operator.or_, (votes >> x for x in starts)), "i32"
    )
    return emit.less(0, rows >> row & 1)


def recompute(
    plan: Plan, arguments: dict[str, Value], place: Place, corner: Place, lane: Value, left: Value
) -> None:
    """What `store` has left, one result for each lane at a time."""
    height, width = plan.feeding.instruction.result.rows, plan.tile_n // plan.waves_n

    def some(index: Value, state: list[Value]) -> list[Value]:
        band, cell = index // turns, index % turns * plan.wave_size + lane
        row = emit.minimum(corner.row + band * height, place.row_end)
        end = emit.minimum(row + height, place.row_end)
        part = dataclasses.replace(place, row=row, row_end=end)
        column = cell % width + (corner.column - place.column)
        target = Cell(plan, arguments, part, cell // width, column)
        is_left = _in_row(plan, emit.less(0, left >> band & 1), cell // width)
        emit.branch(is_left, lambda: target.recompute(place))
        return state

    turns = height * width // plan.wave_size
    lanes = emit.count_lanes(emit.less(0, left), plan.wave_size)
    emit.repeat(emit.select(emit.equal(lanes, 0), 0, plan.fragments[0] * turns), some, [])


@dataclasses.dataclass
class _Vectors:
    """What the epilogue has for a lane's rows and columns. All of it is loaded before any store."""

    plan: Plan
    arguments: dict[str, Value]
    corner: Place
    lane: Value

    def __post_init__(self) -> None:
        rows, columns, _ = self.plan.fragments
        names = _vector_names(self.plan, self.arguments)
        self._by_column = {
            role: [self._load_columns(names[role], n) for n in range(columns)]
            for role in ("b", "bias")
            if role in names
        }
        self._by_row = [self._load_row(names["a"], m) for m in range(rows)] if "a" in names else []

    def apply(self, sums: Value, m: int, n: int) -> Value:
        row_scale = self._by_row[m] if self._by_row else None
        by_column = {name: values[n] for name, values in self._by_column.items()}
        return _finished(sums, row_scale, by_column.get("b"), by_column.get("bias"))

    def scales(self, m: int) -> list[Value]:
        """All that multiply the lane's sums in fragment `m` along M."""
        return [_widened(x) for x in self._by_row[m : m + 1] + self._by_column.get("b", [])]

    def _load_row(self, name: str, m: int) -> Value:
        layout, element = self.plan.feeding.instruction.result, _element(self.plan, name)
        vector = _window(self.plan, self.arguments, name, self.corner, self.corner.row)
        row, size = layout.row(self.lane) + m * layout.rows, element.bits // 8
        return emit.bitcast(vector.load(size, row * size, 0), tile.MLIR_TYPES[element])

    def _load_columns(self, name: str, n: int) -> Value:
        """One value for each of the lane's sums in fragment `n`."""
        element = _element(self.plan, name)
        layout, pool = self.plan.feeding.instruction.result, self.plan.fragments_per_store
        length, size = self.plan.problem.n, element.bits // 8
        vector = _window(self.plan, self.arguments, name, self.corner, self.corner.column)
        pooled = layout.widened(pool)
        first = pooled.first_column(self.lane) + n // pool * pooled.columns + n % pool * layout.run
        # No load may straddle the end of the vector.
        pitch = _pitch(self.plan, name)
        width = math.gcd(layout.run, 16 // size, length) if pitch == size else 1
        starts = [start + at for start in pooled.run_starts for at in range(0, layout.run, width)]
        pieces = [vector.load(width * size, (first + start) * pitch, 0) for start in starts]
        type = emit.vector(layout.count, tile.MLIR_TYPES[element])
        return emit.bitcast(emit.concatenate(pieces), type)


class Cell:
    """One result for each lane, at a row and a column of the tile at `place`, if that exists."""

    def __init__(
        self, plan: TiledPlan, arguments: dict[str, Value], place: Place, row: Value, column: Value
    ) -> None:
        self._plan, self._arguments, self._place = plan, arguments, place
        problem = plan.problem
        self._out = problem.out if plan.split_k == 1 else F32

        def load(role: str, start: Int, at: Value) -> Value | None:
            if not (name := _vector_names(plan, arguments).get(role)):
                return None
            element = _element(plan, name)
            vector, width = _window(plan, arguments, name, place, start), element.bits // 8
            type = emit.vector(1, tile.MLIR_TYPES[element])
            return emit.bitcast(vector.load(width, at * _pitch(plan, name), 0), type)

        self._terms = (
            load("a", place.row, row),
            load("b", place.column, column),
            load("bias", place.column, column),
        )
        rows = emit.minimum(place.row_end - place.row, plan.tile_m)
        self._buffer, self._pitch = _result(plan, arguments, place, place.row, rows)
        exists = emit.less(row, rows) & emit.less(column, problem.n - place.column)
        offset = (row * self._pitch + column) * (self._out.bits // 8)
        self._offset = emit.select(exists, offset, tile.MASKED)

    def store(self, total: Value) -> None:
        total = _typed(self._plan, total)

        def write() -> None:
            self._write(_finished(emit.from_elements([total]), *self._terms))

        if not _can_doubt(self._plan, self._arguments):
            return write()
        doubt = mending.in_doubt(self._plan, emit.from_elements([total]), self._scales())
        emit.branch(doubt, lambda: self.recompute(self._place), write)

    def recompute(self, whole: Place) -> None:
        """From the rows of the `whole` tile."""

        def work() -> None:
            # To keep the row and the column would take registers from the main loop.
            cell = emit.opaque(self._offset) // (self._out.bits // 8)
            rows = {"a": cell // self._pitch + (self._place.row - whole.row)}
            rows["b"] = cell % self._pitch
            total = mending.careful_sum(self._plan, self._arguments, whole, rows, self._scales())
            self._write(_finished(emit.from_elements([total]), None, None, self._terms[2]))

        emit.branch(emit.less(self._offset, tile.MASKED), work)

    def _scales(self) -> list[Value]:
        return [emit.element(_widened(x), 0) for x in self._terms[:2] if x]

    def _write(self, result: Value) -> None:
        value = tile.rounded(result, self._out)
        self._buffer.store(emit.bitcast(value, emit.bytes_type(self._out.bits // 8)), self._offset)


def _finished(
    sums: Value, row_scale: Value | None, column_scales: Value | None, bias: Value | None
) -> Value:
    factors = [row_scale, column_scales]
    if row_scale and column_scales:
        # These sums lie from 2^-20 to 2^52. Part of an extreme row scale waits until the end.
        (row_scale,) = emit.elements(_widened(row_scale))
        bits = floats.to_bits(floats.absolute(row_scale))
        shift = emit.select(emit.less(bits, floats.bits_of(2.0**-72)), -40, 0)
        shift = emit.select(emit.less(floats.bits_of(2.0**72), bits), 40, shift)
        early, late = (decode.power_of_two(x) for x in (floats.BIAS - shift, shift + floats.BIAS))
        factors = [row_scale * early, column_scales, late]
    for factor in filter(None, factors):
        sums = _widened(sums) * floats.like(sums, _widened(factor))
    return _widened(sums) + _widened(bias) if bias else sums


def _result(
    plan: TiledPlan, arguments: dict[str, Value], place: Place, row: Int, rows: Int
) -> tuple[tile.Descriptor, int]:
    """So many rows of the output from the place's column on, and the elements in each."""
    problem, size = plan.problem, plan.output.dtype.itemsize
    matrix = emit.widen(place.split * math.prod(problem.batch) + place.batch)
    height, pitch = place.whole or (problem.m, problem.n)
    start = (matrix * height + emit.widen(row)) * pitch + emit.widen(place.column)
    pointer = emit.offset(arguments[plan.output.name], start * size)
    return tile.Descriptor.at(pointer, rows * (pitch * size), plan.chip.buffer_flags), pitch


def _window(
    plan: TiledPlan, arguments: dict[str, Value], name: str, place: Place, start: Int
) -> tile.Descriptor | tile.SharedWindow:
    """A tile's worth of this matrix's vector, from `start` on. Beyond its end it reads as zeros."""
    problem, buffer = plan.problem, plan.problem.inputs[name]
    is_for_rows = buffer.operand == "a"
    length, most = (place.row_end, plan.tile_m) if is_for_rows else (problem.n, plan.tile_n)
    count = emit.minimum(length - emit.minimum(start, length), most)
    first = row_start(plan, _as_column(plan, name), place, start)
    return tile.window(arguments[name], first, count * _pitch(plan, name), plan.chip.buffer_flags)


def _as_column(plan: TiledPlan, name: str) -> Buffer:
    """A vector with a row for each value, which a bias does not have."""
    buffer = plan.problem.inputs[name]
    return dataclasses.replace(buffer, shape=(*buffer.shape[:-2], math.prod(buffer.shape[-2:]), 1))


def _pitch(plan: TiledPlan, name: str) -> int:
    return row_pitch(plan, _as_column(plan, name))


def _widened(values: Value) -> Value:
    return values if values.scalar == "i32" else emit.convert("extf", values, "f32")
