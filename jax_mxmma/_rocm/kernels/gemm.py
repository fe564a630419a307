"""The one kernel: each workgroup finds its tile of the result, sums along K and stores."""

import dataclasses
import functools
import math

from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.ir import bands, emit, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernel import Kernel
from jax_mxmma._rocm.kernels import pipeline
from jax_mxmma._rocm.kernels.choosing import make_plan
from jax_mxmma._rocm.kernels.plan import Plan
from jax_mxmma._rocm.kernels.staging import Loader
from jax_mxmma._rocm.kernels.wave import Wave
from jax_mxmma._rocm.toolchain import cache
from jax_mxmma._rocm.toolchain.compiler import toolchain_version

# Workgroups that run together on one die cover this many tiles along M, and so a near square.
_GROUP_M = 4

Accumulators = dict[tuple[int, int], Value]


@dataclasses.dataclass(frozen=True)
class _Place:
    """The part of the problem that one workgroup has."""

    batch: Int
    split: Int
    row: Int
    column: Int


@functools.lru_cache(maxsize=256)
def generate(problem: Matmul, chip: str, config: KernelConfig | None = None) -> Kernel:
    """Raises `UnsupportedError`, with the reason, if there is no such kernel."""
    plan = make_plan(problem, chip, config)
    # Large kernels take longer to build than to read back, so their text is kept on disk too.
    key = cache.make_key(toolchain_version(), plan)
    if mlir := cache.read(key):
        return _launch(plan, mlir.decode())
    kernel = build(plan)
    cache.write(key, kernel.mlir.encode())
    return kernel


def build(plan: Plan) -> Kernel:
    body = functools.partial(_kernel, plan)
    sizes = plan.threads, plan.lds_bytes, plan.reserved_registers
    names = [*plan.problem.inputs, plan.output.name]
    return _launch(plan, emit.kernel_module(plan.name, names, *sizes, body))


def _launch(plan: Plan, mlir: str) -> Kernel:
    sizes = plan.wave_size, (plan.workgroups, 1, 1), plan.threads
    buffers = (*plan.problem.inputs.values(),), (plan.output,)
    return Kernel(mlir, plan.name, plan.chip.name, *sizes, *buffers)


def _kernel(plan: Plan, arguments: dict[str, Value]) -> None:
    place = _find_place(plan, emit.op("rocdl.workgroup.id.x", "i32"))
    thread = emit.op("rocdl.workitem.id.x", "i32")
    first_thread = emit.uniform(thread)
    lane, wave_index = thread % plan.wave_size, first_thread // plan.wave_size
    wave_row = wave_index // plan.waves_n * (plan.tile_m // plan.waves_m)
    wave_column = wave_index % plan.waves_n * (plan.tile_n // plan.waves_n)

    loaders = [_loader(plan, name, arguments[name], place, thread) for name in plan.streams]
    wave = Wave(plan, lane, first_thread, {"a": wave_row, "b": wave_column})
    share, extra = divmod(plan.tiles[2], plan.split_k)
    first, end = (at * share + emit.minimum(at, extra) for at in (place.split, place.split + 1))
    span = pipeline.Span(plan, first, end)
    if plan.feeding.a.is_banded or plan.feeding.b.is_banded:
        sums = _sum_bands(wave, loaders, span, wave_index)
    else:
        sums = pipeline.accumulate(wave, loaders, span).accumulators

    corner = dataclasses.replace(place, row=place.row + wave_row, column=place.column + wave_column)
    _store(plan, arguments[plan.output.name], sums, corner, lane)


def _find_place(plan: Plan, workgroup: Value) -> _Place:
    """Gives each die a consecutive range of tiles, in an order that keeps a range compact."""
    tiles_m, tiles_n, _ = plan.tiles
    dies, batches = plan.chip.dies, math.prod(plan.problem.batch)
    share, extra = divmod(plan.workgroups, dies)
    die = workgroup % dies
    index = die * share + emit.minimum(die, extra) + workgroup // dies
    product, index = index // (tiles_m * tiles_n), index % (tiles_m * tiles_n)
    first_m, index = index // (_GROUP_M * tiles_n) * _GROUP_M, index % (_GROUP_M * tiles_n)
    if tiles_m % _GROUP_M == 0 or tiles_m < _GROUP_M:
        across, down = index // min(tiles_m, _GROUP_M), index % min(tiles_m, _GROUP_M)
    else:
        # LLVM may divide in vector registers, and a descriptor there costs a loop for each load.
        height = emit.minimum(tiles_m - first_m, _GROUP_M)
        across, down = emit.uniform(index // height), emit.uniform(index % height)
    return _Place(
        batch=product % batches if batches > 1 else 0,
        split=product // batches if plan.split_k > 1 else 0,
        row=(first_m + down) * plan.tile_m if tiles_m > 1 else 0,
        column=across * plan.tile_n if tiles_n > 1 else 0,
    )


def _loader(plan: Plan, name: str, pointer: Value, place: _Place, thread: Value) -> Loader:
    buffer, stream = plan.problem.inputs[name], plan.streams[name]
    size, start = buffer.shape[-2], place.row if buffer.operand == "a" else place.column
    matrix: Int = 0
    for axis, length in enumerate(buffer.batch):
        if length > 1:  # Otherwise it is broadcast.
            later = math.prod(plan.problem.batch[axis + 1 :])
            matrix = matrix * length + place.batch // later % length
    row = emit.widen(matrix) * size + emit.widen(start)
    existing = emit.minimum(size - start, stream.rows) if size % stream.rows else stream.rows
    return Loader(plan, name, thread, emit.offset(pointer, row * buffer.row_bytes), existing)


def _sum_bands(
    wave: Wave, loaders: list[Loader], span: pipeline.Span, wave_index: Value
) -> Accumulators:
    """Sums the blocks with moderate scales and then, if there are others, every other band."""
    plan = wave.plan
    banded = [name for name, feed in plan.feeds.items() if feed.is_banded]
    keys = list(wave.start().accumulators)

    def one_pass(state: list[Value]) -> tuple[Value, list[Value]]:
        index, *totals = state
        for digit, name in enumerate(banded):
            wave.bands[name] = index // bands.COUNT**digit % bands.COUNT
        # Or LLVM computes every address and mask before the first pass, and spills.
        same_span = pipeline.Span(plan, emit.pinned(span.first), emit.pinned(span.end))
        registers = pipeline.accumulate(wave, loaders, same_span)
        sums = [bands.unshift(wave.bands.values(), registers.accumulators[key]) for key in keys]
        go_on = _in_any_lane(plan, registers.dropped | index, wave_index)
        again = go_on & emit.less(index + 1, bands.COUNT ** len(banded))
        return again, [index + 1, *(old + new for old, new in zip(totals, sums, strict=True))]

    zeros = emit.constant(0, emit.vector(plan.feeding.instruction.result.count, "f32"))
    _, *totals = emit.repeat_while(one_pass, [emit.constant(0), *[zeros] * len(keys)])
    return dict(zip(keys, totals, strict=True))


def _in_any_lane(plan: Plan, word: Value, wave_index: Value) -> Value:
    """Whether `word` is not zero somewhere in the workgroup. Overwrites the start of LDS."""
    lanes = emit.op("rocdl.ballot", f"i{plan.wave_size}", emit.less(0, word))
    tile.barrier()
    tile.store_shared(emit.select(emit.less(0, lanes), 1, 0), emit.shared(wave_index * 4))
    tile.barrier()
    waves = range(plan.waves_m * plan.waves_n)
    votes = sum(tile.load_shared(emit.shared(4 * index), 4) for index in waves)
    tile.barrier()
    return emit.less(0, emit.uniform(emit.constant(votes)))


def _store(plan: Plan, pointer: Value, sums: Accumulators, corner: _Place, lane: Value) -> None:
    problem, instruction, size = plan.problem, plan.feeding.instruction, plan.out.bits // 8
    layout, pool = instruction.result, plan.fragments_per_store
    matrix = emit.widen(corner.split * math.prod(problem.batch) + corner.batch)
    columns = problem.n - emit.minimum(corner.column, problem.n)
    for m in range(plan.fragments[0]):
        # A buffer for each band of rows keeps offsets in 32 bits, however large the result.
        row = corner.row + m * layout.rows
        start = (matrix * problem.m + emit.widen(row)) * problem.n + emit.widen(corner.column)
        rows: Int = layout.rows
        if problem.m % plan.tile_m:
            rows = emit.minimum(problem.m - emit.minimum(row, problem.m), rows)
        flags = plan.chip.buffer_flags
        buffer = tile.Descriptor.at(
            emit.offset(pointer, start * size), rows * (problem.n * size), flags
        )
        for n in range(0, plan.fragments[1], pool):
            values = [sums[m, n + index] for index in range(pool)]
            fragments = [tile.Fragment(each, instruction.accumulator, layout) for each in values]
            limit = columns if problem.n % plan.tile_n else None
            tile.write(buffer, fragments, plan.out, lane, problem.n, n * layout.columns, limit)
