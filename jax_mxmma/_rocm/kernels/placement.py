"""Which part of a product each workgroup has. Only this module knows how rows are grouped."""

import dataclasses
import math

from jax_mxmma._core.grouped import IndexedMatmul, RaggedContraction, RaggedMatmul
from jax_mxmma._core.problem import Buffer
from jax_mxmma._rocm.ir import emit, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.tiled import TiledPlan

# Workgroups that run together on one die cover this many tiles along M, and so a near square.
_GROUP_M = 4


@dataclasses.dataclass(frozen=True)
class Place:
    """The part of the problem that one workgroup has.

    Attributes:
      row_end: where its group's rows end. A spare workgroup starts beyond that.
      matrix: its number in a stack.
      is_live: false if its results are zeros; None if that cannot be.
      whole: M and N of the result, if the problem is only a panel of that.
    """

    batch: Int
    split: Int
    row: Int
    column: Int
    row_end: Int
    k_start: Int
    k_length: Int
    matrix: Int = 0
    is_live: Value | None = None
    whole: tuple[int, int] | None = None


def find_place(
    plan: TiledPlan, arguments: dict[str, Value], workgroup: Value, lane: Value
) -> Place:
    problem, place = plan.problem, _tile_of(plan, _number(plan, workgroup))

    def table(name: str) -> tile.Descriptor:
        size = problem.inputs[name].nbytes
        return tile.Descriptor.at(arguments[name], size, plan.chip.buffer_flags)

    def look_up(name: str, position: Int) -> Value:
        return emit.uniform(table(name).load(4, emit.constant(position * 4), 0))

    match problem:
        case IndexedMatmul():
            matrix = look_up("index", matrix_of(problem.inputs["index"], plan, place))
            is_live = emit.less(matrix, problem.groups)
            return dataclasses.replace(place, matrix=matrix, is_live=is_live)
        case RaggedMatmul():
            slot = place.row // plan.tile_m
            segment = _segment_of(plan, problem.segments, table("ends"), slot, lane)
            start = look_up("ends", segment - emit.minimum(segment, 1))
            end, matrix = look_up("ends", segment), look_up("matrices", segment)
            start = emit.select(emit.less(0, segment), start, 0)
            if _has_slot_for_each_row(plan):
                row = emit.select(emit.equal((slot - start) % plan.tile_m, 0), slot, end)
            else:
                row = start + (slot - segment - start // plan.tile_m) * plan.tile_m
            is_live = emit.less(matrix, problem.groups) & emit.less(row, end)
            return dataclasses.replace(place, row=row, row_end=end, matrix=matrix, is_live=is_live)
        case RaggedContraction():
            start, end = (look_up("spans", 2 * place.batch + i) for i in range(2))
            is_live = emit.less(start, end)
            return dataclasses.replace(place, k_start=start, k_length=end - start, is_live=is_live)
    return place


def matrix_of(buffer: Buffer, plan: TiledPlan, place: Place) -> Int:
    """Which of the matrices in `buffer` goes with `place`."""
    if buffer.labels.startswith("g"):
        return place.matrix if buffer.shape[0] > 1 else 0
    matrix: Int = 0
    for axis, length in enumerate(buffer.batch):
        if length > 1:  # Otherwise it is broadcast.
            later = math.prod(plan.problem.batch[axis + 1 :])
            matrix = matrix * length + place.batch // later % length
    return matrix


def row_pitch(plan: TiledPlan, buffer: Buffer) -> int:
    """The bytes from one row of a matrix to its next. Those of other heads may lie between."""
    return _heads(plan, buffer) * buffer.row_bytes


def row_start(plan: TiledPlan, buffer: Buffer, place: Place, row: Int) -> Int:
    """The byte, in 64 bits, at which that row of the matrix for `place` starts."""
    heads, matrix = _heads(plan, buffer), matrix_of(buffer, plan, place)
    first = emit.widen(matrix // heads) * buffer.shape[-2] + emit.widen(row)
    return (first * heads + (emit.widen(matrix % heads) if heads > 1 else 0)) * buffer.row_bytes


def _heads(plan: TiledPlan, buffer: Buffer) -> int:
    return plan.problem.interleaved if buffer.operand == "b" else 1


@dataclasses.dataclass(frozen=True)
class TileRows:
    """The rows of a tile that exist in an operand's buffer. All but `count` are in bytes."""

    start: Int  # In 64 bits.
    count: Int
    pitch: int
    size: Int  # To the end of the last one.


def rows_of(plan: TiledPlan, name: str, place: Place) -> TileRows:
    problem, buffer = plan.problem, plan.problem.inputs[name]
    if buffer.operand == "a":
        start, end, rows = place.row, place.row_end, plan.tile_m
        may_be_short = plan.has_short_tiles
    else:
        start, end, rows = place.column, problem.n, plan.tile_n
        may_be_short = problem.n % rows != 0
    count = emit.minimum(end - start, rows) if may_be_short else rows
    pitch = row_pitch(plan, buffer) + plan.gap(name)
    size = count * pitch - (pitch - buffer.row_bytes)
    return TileRows(row_start(plan, buffer, place, start), count, pitch, size)


def _number(plan: TiledPlan, workgroup: Value) -> Value:
    """Gives each die consecutive tiles: one range, or a short one in turn if their work differs."""
    dies = plan.chip.dies
    die, turn = workgroup % dies, workgroup // dies
    share, extra = divmod(plan.workgroups, dies)
    if not isinstance(plan.problem, RaggedMatmul | RaggedContraction):
        return die * share + emit.minimum(die, extra) + turn
    run = max(1, min(plan.chip.units // dies, share // 8))
    dealt = (turn // run * dies + die) * run + turn % run
    return emit.select(emit.less(turn, share - share % run), dealt, workgroup)


def _tile_of(plan: TiledPlan, index: Value) -> Place:
    """The tile with that number, in an order that keeps a range of tiles compact."""
    tiles_m, tiles_n, _ = plan.tiles
    batches = math.prod(plan.problem.batch)
    product, index = index // (tiles_m * tiles_n), index % (tiles_m * tiles_n)
    first_m, index = index // (_GROUP_M * tiles_n) * _GROUP_M, index % (_GROUP_M * tiles_n)
    if tiles_m % _GROUP_M == 0 or tiles_m < _GROUP_M:
        across, down = index // min(tiles_m, _GROUP_M), index % min(tiles_m, _GROUP_M)
    else:
        # LLVM may divide in vector registers, and a descriptor there costs a loop for each load.
        height = emit.minimum(tiles_m - first_m, _GROUP_M)
        across, down = emit.uniform(index // height), emit.uniform(index % height)
    return Place(
        batch=product % batches if batches > 1 else 0,
        split=product // batches if plan.split_k > 1 else 0,
        row=(first_m + down) * plan.tile_m if tiles_m > 1 else 0,
        column=across * plan.tile_n if tiles_n > 1 else 0,
        row_end=plan.problem.m,
        k_start=0,
        k_length=plan.problem.k,
    )


def _has_slot_for_each_row(plan: TiledPlan) -> bool:
    """Whether each row has a slot, to save slots. Only the first row of a tile then has work."""
    return plan.tiles[0] == plan.problem.m


def _segment_of(
    plan: TiledPlan, segments: int, ends: tile.Descriptor, slot: Int, lane: Value
) -> Value:
    """Segment `s` has the slots from `start // tile_m + s` on, which is room for all its tiles.

    So no table of tiles is needed. Each lane tries one segment, in rounds that narrow the search.
    """
    segment, stride = emit.constant(0), 1
    while stride * plan.wave_size < segments:
        stride *= plan.wave_size
    while stride:
        tried = segment + (lane + 1) * stride
        start = ends.load(4, (tried - 1) * 4, 0)
        first_slot = start if _has_slot_for_each_row(plan) else start // plan.tile_m + tried
        has_begun = emit.less(tried, segments) & emit.less(first_slot, slot + 1)
        segment += emit.count_lanes(has_begun, plan.wave_size) * stride
        stride //= plan.wave_size
    return segment
