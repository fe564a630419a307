"""Finishes a wave's sums: row scales, column scales, bias, rounding and the stores.

A global scale may bring back a sum that has left float32's range. That is rare, so a wave that
has one works its band of rows out again, without matrix instructions.
"""

import dataclasses
import math
from collections.abc import Sequence

from jax_mxmma._core.formats import BF16, F32, I32, WHOLE, WIDE_FLOATS, Element, Part
from jax_mxmma._rocm.ir import decode, emit, floats, integers, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.placement import Place, matrix_of, rows_of
from jax_mxmma._rocm.kernels.staged.plan import Plan
from jax_mxmma._rocm.kernels.tiled import TiledPlan

Accumulators = dict[tuple[int, int], Value]
_STEP = 16  # No block is shorter.


def store(
    plan: Plan, arguments: dict[str, Value], sums: Accumulators, corner: Place, lane: Value
) -> Int:
    """`corner` is where the wave's part of the result starts. It applies what `arguments` has.

    It gives a bit for each band of rows that it has left to `recompute`.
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
        if doubt := _in_doubt(plan, arguments, [sums[m, n] for n in range(plan.fragments[1])]):
            rows, left = emit.select(doubt, 0, rows), left | emit.select(doubt, 1 << m, 0)
        buffer, pitch = _result(plan, arguments, corner, row, rows)
        for n in range(0, plan.fragments[1], pool):
            values = [vectors.apply(sums[m, n + index], m, n + index) for index in range(pool)]
            fragments = [tile.Fragment(each, instruction.accumulator, layout) for each in values]
            limit = columns if problem.n % plan.tile_n else None
            tile.write(buffer, fragments, plan.out, lane, pitch, n * layout.columns, limit)
    return left


def _typed(plan: TiledPlan, sums: Value) -> Value:
    """Integer sums become floats, unless the result is an integer."""
    is_converted = sums.scalar == "i32" and plan.out != I32
    return emit.convert("sitofp", sums, "f32") if is_converted else sums


def _vector_names(plan: TiledPlan, arguments: dict[str, Value]) -> dict[str, str]:
    """The inputs among `arguments` that hold the scales of "a" and of "b", and the "bias"."""
    names = plan.row_scales | {"bias": "bias"}
    return {role: name for role, name in names.items() if name in arguments}


def _element(plan: TiledPlan, name: str) -> Element:
    return next(x for x in (*WIDE_FLOATS, I32) if x.dtype == plan.problem.inputs[name].dtype)


def _in_doubt(plan: TiledPlan, arguments: dict[str, Value], sums: Sequence[Value]) -> Value | None:
    """Whether any lane's sums may have left the range. That takes one scale and a wide operand."""
    has_rows, has_columns = (x in _vector_names(plan, arguments) for x in "ab")
    other = plan.problem.b if has_rows else plan.problem.a
    if has_rows == has_columns or not (other.has_wide_range or other.element in (F32, BF16)):
        return None
    every = _widened(emit.concatenate(sums))
    total = floats.absolute(floats.fold("arith.addf", every))
    is_suspect = emit.less(floats.INFINITY - 1, floats.to_bits(total))
    if other.element == F32 or other.has_float_scale:  # Others are exact even as subnormals.
        least = floats.fold("arith.minui", (floats.to_bits(every) << 1) - 1)
        is_suspect |= emit.less(least, 2 * floats.bits_of(2.0**-88))
    return emit.less(0, emit.count_lanes(is_suspect, plan.wave_size))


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
        emit.branch(emit.less(0, left >> band & 1), lambda: target.recompute(place))
        return state

    turns = height * width // plan.wave_size
    emit.repeat(emit.select(emit.equal(left, 0), 0, plan.fragments[0] * turns), some, [])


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
        sums = _typed(self.plan, sums)
        return _finished(sums, row_scale, by_column.get("b"), by_column.get("bias"))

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
        self._plan, self._arguments, self._place = plan, arguments, place
        problem = plan.problem
        self._out = problem.out if plan.split_k == 1 else F32

        def load(role: str, start: Int, at: Value) -> Value | None:
            if not (name := _vector_names(plan, arguments).get(role)):
                return None
            element = _element(plan, name)
            vector, width = _window(plan, arguments, name, place, start), element.bits // 8
            type = emit.vector(1, tile.MLIR_TYPES[element])
            return emit.bitcast(vector.load(width, at * width, 0), type)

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

        doubt = _in_doubt(self._plan, self._arguments, [total])
        emit.branch(doubt, lambda: self.recompute(self._place), write) if doubt else write()

    def recompute(self, whole: Place) -> None:
        """From the rows of the `whole` tile. Those with the global scale take a share of it."""
        rows, columns, bias = self._terms
        own, other = "ab" if rows else "ba"
        stored = rows or columns
        assert stored
        scale = _widened(stored)
        share = floats.clamp(floats.absolute(scale), 2.0**-40, 2.0**40)

        def step(index: Value, totals: list[Value]) -> list[Value]:
            k = index * _STEP + whole.k_start
            (x, x_scale), (y, y_scale) = self._read(own, whole, k), self._read(other, whole, k)
            x *= floats.like(x, x_scale * emit.element(share, 0))
            return [floats.fma(floats.fold("arith.addf", x * y), y_scale, totals[0])]

        total = emit.repeat(whole.k_length // _STEP, step, [emit.constant(0, "f32")])
        rest = emit.pure("arith.divf", scale.type, scale, share)
        self._write(_finished(emit.from_elements(total), None, rest, bias))

    def _read(self, name: str, whole: Place, k: Value) -> tuple[Value, Value]:
        """An operand's next values, and their block's scale."""
        plan, format = self._plan, getattr(self._plan.problem, name)
        # To keep the row and the column would take registers from the main loop.
        cell = emit.opaque(self._offset) // (self._out.bits // 8)
        line = (
            cell // self._pitch + (self._place.row - whole.row)
            if name == "a"
            else cell % self._pitch
        )

        def load(buffer: str, size: int, start: Value) -> Value:
            pitch, width = plan.problem.inputs[buffer].row_bytes, math.gcd(size, 16)
            top, rows = rows_of(plan, buffer, whole)
            first = emit.offset(self._arguments[buffer], top * pitch)
            window = tile.Descriptor.at(first, rows * pitch, plan.chip.buffer_flags)
            row = emit.select(emit.equal(self._offset, tile.MASKED), tile.MASKED, line * pitch)
            pieces = [window.load(width, row, start + at) for at in range(0, size, width)]
            return emit.convert("extui", emit.concatenate(pieces), "i32")

        size = format.row_bytes(_STEP)
        values = decode.values(format.element, load(name, size, k // _STEP * size), _STEP)
        if not format.scale:
            return values, emit.constant(1, "f32")

        def of_block(part: Part) -> Value:
            size = part.element.bits // 8
            start = k // part.extent * size if part.extent != WHOLE else emit.constant(0)
            return load(f"{name}_{part.name}", size, start)

        if not format.has_float_scale:
            scale = decode.values(format.scale, of_block(format.parts[1]), 1)
            return values * 2.0**format.shift, emit.element(scale, 0)
        factors = {
            factor: integers.factor(
                format, factor, {x.name: emit.element(of_block(x), 0) for x in parts}
            )
            for factor, parts in plan.feeds[name].factors.items()
        }
        if format.zero:
            values -= floats.like(values, factors["zero_point"])
        if format.has_offset:
            values = floats.fma(values, factors.pop("scale"), factors["offset"])
        return values, factors.get("scale", emit.constant(1, "f32"))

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
