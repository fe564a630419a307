"""Finishes a wave's sums: row scales, column scales, bias, rounding and the stores."""

import dataclasses
import math

from jax_mxmma._core.formats import F32, Element
from jax_mxmma._rocm.ir import emit, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.placement import Place, matrix_of
from jax_mxmma._rocm.kernels.staged.plan import Plan
from jax_mxmma._rocm.kernels.tiled import TiledPlan

Accumulators = dict[tuple[int, int], Value]


def store(
    plan: Plan, arguments: dict[str, Value], sums: Accumulators, corner: Place, lane: Value
) -> None:
    """`corner` is where the wave's part of the result starts. It applies what `arguments` has."""
    problem, instruction, size = plan.problem, plan.feeding.instruction, plan.out.bits // 8
    layout, pool = instruction.result, plan.fragments_per_store
    matrix = emit.widen(corner.split * math.prod(problem.batch) + corner.batch)
    columns = problem.n - emit.minimum(corner.column, problem.n)
    height, pitch = corner.whole or (problem.m, problem.n)
    vectors = _Vectors(plan, arguments, corner, lane)
    for m in range(plan.fragments[0]):
        # A buffer for each band of rows keeps offsets in 32 bits, however large the result.
        row = corner.row + m * layout.rows
        start = (matrix * height + emit.widen(row)) * pitch + emit.widen(corner.column)
        rows: Int = layout.rows
        if plan.has_short_tiles:
            rows = emit.minimum(corner.row_end - emit.minimum(row, corner.row_end), rows)
        pointer = emit.offset(arguments[plan.output.name], start * size)
        buffer = tile.Descriptor.at(pointer, rows * (pitch * size), plan.chip.buffer_flags)
        for n in range(0, plan.fragments[1], pool):
            values = [vectors.apply(sums[m, n + index], m, n + index) for index in range(pool)]
            fragments = [tile.Fragment(each, instruction.accumulator, layout) for each in values]
            limit = columns if problem.n % plan.tile_n else None
            tile.write(buffer, fragments, plan.out, lane, pitch, n * layout.columns, limit)


@dataclasses.dataclass
class _Vectors:
    """What the epilogue has for a lane's rows and columns. All of it is loaded before any store."""

    plan: Plan
    arguments: dict[str, Value]
    corner: Place
    lane: Value

    def __post_init__(self) -> None:
        rows, columns, _ = self.plan.fragments
        elements = {"b_global_scale": F32, "bias": self.plan.problem.epilogue.bias}
        self._by_column = {
            name: [self._load_columns(name, element, n) for n in range(columns)]
            for name, element in elements.items()
            if element and name in self.arguments
        }
        has_rows = "a_global_scale" in self.arguments
        self._by_row = [self._load_row(m) for m in range(rows)] if has_rows else []

    def apply(self, sums: Value, m: int, n: int) -> Value:
        row_scales = emit.broadcast(self._by_row[m], sums.length) if self._by_row else None
        by_column = {name: values[n] for name, values in self._by_column.items()}
        return _finished(sums, row_scales, by_column.get("b_global_scale"), by_column.get("bias"))

    def _load_row(self, m: int) -> Value:
        layout = self.plan.feeding.instruction.result
        vector = _window(self.plan, self.arguments, "a_global_scale", self.corner, self.corner.row)
        row = layout.row(self.lane) + m * layout.rows
        return emit.bitcast(vector.load(4, row * 4, 0), "f32")

    def _load_columns(self, name: str, element: Element, n: int) -> Value:
        """One value for each of the lane's sums in fragment `n`."""
        layout, pool = self.plan.feeding.instruction.result, self.plan.fragments_per_store
        length, size = self.plan.problem.n, element.bits // 8
        vector = _window(self.plan, self.arguments, name, self.corner, self.corner.column)
        pooled = layout.widened(pool)
        first = pooled.first_column(self.lane) + n // pool * pooled.columns + n % pool * layout.run
        # No load may straddle the end of the vector.
        width = math.gcd(layout.run, 16 // size, length)
        starts = [start + at for start in pooled.run_starts for at in range(0, layout.run, width)]
        pieces = [vector.load(width * size, (first + start) * size, 0) for start in starts]
        type = emit.vector(layout.count, tile.MLIR_TYPES[element])
        return emit.bitcast(emit.concatenate(pieces), type)


class Cell:
    """One result for each lane, at a row and a column of the tile at `place`, if that exists."""

    def __init__(
        self, plan: TiledPlan, arguments: dict[str, Value], place: Place, row: Value, column: Value
    ) -> None:
        problem, size = plan.problem, plan.problem.out.bits // 8
        self._out = problem.out

        def load(name: str, element: Element | None, start: Int, at: Value) -> Value | None:
            if not element or name not in arguments:
                return None
            vector, width = _window(plan, arguments, name, place, start), element.bits // 8
            type = emit.vector(1, tile.MLIR_TYPES[element])
            return emit.bitcast(vector.load(width, at * width, 0), type)

        self._terms = (
            load("a_global_scale", F32, place.row, row),
            load("b_global_scale", F32, place.column, column),
            load("bias", problem.epilogue.bias, place.column, column),
        )
        first_row = emit.widen(place.batch) * problem.m + emit.widen(place.row)
        start = first_row * problem.n + emit.widen(place.column)
        rows = emit.minimum(place.row_end - place.row, plan.tile_m)
        pointer = emit.offset(arguments["out"], start * size)
        self._buffer = tile.Descriptor.at(
            pointer, rows * (problem.n * size), plan.chip.buffer_flags
        )
        exists = emit.less(row, rows) & emit.less(column, problem.n - place.column)
        self._offset = emit.select(exists, (row * problem.n + column) * size, tile.MASKED)

    def store(self, total: Value) -> None:
        value = tile.rounded(_finished(emit.from_elements([total]), *self._terms), self._out)
        self._buffer.store(emit.bitcast(value, emit.bytes_type(self._out.bits // 8)), self._offset)


def _finished(
    sums: Value, row_scales: Value | None, column_scales: Value | None, bias: Value | None
) -> Value:
    for scales in filter(None, (row_scales, column_scales)):
        sums = _widened(sums) * scales
    return _widened(sums) + _widened(bias) if bias else sums


def _window(
    plan: TiledPlan, arguments: dict[str, Value], name: str, place: Place, start: Int
) -> tile.Descriptor:
    """A tile's worth of this matrix's vector, from `start` on. Beyond its end it reads as zeros."""
    problem, buffer = plan.problem, plan.problem.inputs[name]
    length, most = (problem.m, plan.tile_m) if buffer.operand == "a" else (problem.n, plan.tile_n)
    first = emit.widen(matrix_of(buffer, plan, place)) * length + emit.widen(start)
    count = emit.minimum(length - emit.minimum(start, length), most)
    pointer = emit.offset(arguments[name], first * buffer.dtype.itemsize)
    return tile.Descriptor.at(pointer, count * buffer.dtype.itemsize, plan.chip.buffer_flags)


def _widened(values: Value) -> Value:
    return values if values.scalar == "i32" else emit.convert("extf", values, "f32")
