"""Finishes a wave's sums: row scales, column scales, bias, rounding and the stores."""

import dataclasses
import math

from jax_mxmma._core.formats import F32, Element
from jax_mxmma._rocm.ir import emit, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.placement import Place, matrix_of
from jax_mxmma._rocm.kernels.plan import Plan

Accumulators = dict[tuple[int, int], Value]


def store(
    plan: Plan, arguments: dict[str, Value], sums: Accumulators, corner: Place, lane: Value
) -> None:
    """`corner` is where the wave's part of the result starts. It applies what `arguments` has."""
    problem, instruction, size = plan.problem, plan.feeding.instruction, plan.out.bits // 8
    layout, pool = instruction.result, plan.fragments_per_store
    matrix = emit.widen(corner.split * math.prod(problem.batch) + corner.batch)
    columns = problem.n - emit.minimum(corner.column, problem.n)
    vectors = _Vectors(plan, arguments, corner, lane)
    for m in range(plan.fragments[0]):
        # A buffer for each band of rows keeps offsets in 32 bits, however large the result.
        row = corner.row + m * layout.rows
        start = (matrix * problem.m + emit.widen(row)) * problem.n + emit.widen(corner.column)
        rows: Int = layout.rows
        if plan.has_short_tiles:
            rows = emit.minimum(corner.row_end - emit.minimum(row, corner.row_end), rows)
        pointer = emit.offset(arguments[plan.output.name], start * size)
        buffer = tile.Descriptor.at(pointer, rows * (problem.n * size), plan.chip.buffer_flags)
        for n in range(0, plan.fragments[1], pool):
            values = [vectors.apply(sums[m, n + index], m, n + index) for index in range(pool)]
            fragments = [tile.Fragment(each, instruction.accumulator, layout) for each in values]
            limit = columns if problem.n % plan.tile_n else None
            tile.write(buffer, fragments, plan.out, lane, problem.n, n * layout.columns, limit)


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
        if self._by_row or self._by_column:
            sums = _widened(sums)
        if self._by_row:
            sums *= emit.broadcast(self._by_row[m], sums.length)
        if "b_global_scale" in self._by_column:
            sums *= self._by_column["b_global_scale"][n]
        if "bias" in self._by_column:
            sums += _widened(self._by_column["bias"][n])
        return sums

    def _load_row(self, m: int) -> Value:
        layout, problem = self.plan.feeding.instruction.result, self.plan.problem
        vector = self._window("a_global_scale", problem.m, self.corner.row, self.plan.tile_m)
        row = layout.row(self.lane) + m * layout.rows
        return emit.bitcast(vector.load(4, row * 4, 0), "f32")

    def _load_columns(self, name: str, element: Element, n: int) -> Value:
        """One value for each of the lane's sums in fragment `n`."""
        layout, pool = self.plan.feeding.instruction.result, self.plan.fragments_per_store
        length, size = self.plan.problem.n, element.bits // 8
        vector = self._window(name, length, self.corner.column, self.plan.tile_n)
        pooled = layout.widened(pool)
        first = pooled.first_column(self.lane) + n // pool * pooled.columns + n % pool * layout.run
        # No load may straddle the end of the vector.
        width = math.gcd(layout.run, 16 // size, length)
        starts = [start + at for start in pooled.run_starts for at in range(0, layout.run, width)]
        pieces = [vector.load(width * size, (first + start) * size, 0) for start in starts]
        type = emit.vector(layout.count, tile.MLIR_TYPES[element])
        return emit.bitcast(emit.concatenate(pieces), type)

    def _window(self, name: str, length: int, start: Int, most: int) -> tile.Descriptor:
        """From `start` on in this matrix's vector. What lies beyond its end reads as zeros."""
        buffer = self.plan.problem.inputs[name]
        first = emit.widen(matrix_of(buffer, self.plan, self.corner)) * length + emit.widen(start)
        count = emit.minimum(length - emit.minimum(start, length), most)
        pointer = emit.offset(self.arguments[name], first * buffer.dtype.itemsize)
        return tile.Descriptor.at(
            pointer, count * buffer.dtype.itemsize, self.plan.chip.buffer_flags
        )


def _widened(values: Value) -> Value:
    return values if values.scalar == "i32" else emit.convert("extf", values, "f32")
