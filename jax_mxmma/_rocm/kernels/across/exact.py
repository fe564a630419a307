"""Works out a cell again in float64, where its float32 sums were not finite. That is rare."""

from jax_mxmma._core.formats import Format
from jax_mxmma._rocm.ir import decode, emit, floats, integers, tile
from jax_mxmma._rocm.ir.emit import Value
from jax_mxmma._rocm.kernels.across.loads import Row, WeightLoader
from jax_mxmma._rocm.kernels.across.plan import CELL, AcrossPlan
from jax_mxmma._rocm.kernels.placement import Place, row_start


def cell(
    plan: AcrossPlan, arguments: dict[str, Value], place: Place, row: Value, column: Value
) -> Value:
    """The float32 results from a row and a column of the tile on, which exist."""
    problem, stored = plan.across, plan.across.inputs["a"]
    weights = WeightLoader(plan, arguments, place, 0, 1, column + place.column, CELL)
    pointer = emit.offset(arguments["a"], row_start(plan, stored, place, place.row))
    size = emit.minimum(place.row_end - place.row, plan.tile_m) * stored.row_bytes
    a, item = tile.Descriptor.at(pointer, size, plan.chip.buffer_flags), stored.dtype.itemsize

    def add_row(index: Value, totals: list[Value]) -> list[Value]:
        word = emit.convert("extui", a.load(item, row * stored.row_bytes, index * item), "i32")
        values = _values(problem.b, *weights.rows(weights.load(index, 1)))
        return [totals[0] + values * _doubles(integers.widened(problem.a.element, word))]

    (total,) = emit.repeat(problem.n, add_row, [emit.constant(0, emit.vector(CELL, "f64"))])
    return emit.convert("truncf", total, "f32")


def _values(format: Format, row: Row) -> Value:
    values = _doubles(decode.values(format.element, row["data"], CELL) * 2.0**format.shift)
    if "zero_point" in row:
        values -= _doubles(integers.factor(format, "zero_point", row))
    if format.has_float_scale:
        values *= _doubles(integers.factor(format, "scale", row))
    elif format.scale:
        values *= _doubles(emit.element(decode.values(format.scale, row["scale"], 1), 0))
    if format.zero and format.has_offset:
        values += _doubles(integers.widened(format.zero, row["offset"]))
    if "global_scale" in row:
        values *= _doubles(floats.from_bits(row["global_scale"]))
    return values


def _doubles(values: Value) -> Value:
    """One float64 for each column of a cell."""
    wide = emit.convert("extf", values, "f64")
    return wide if wide.length == CELL else emit.broadcast(wide, CELL)
