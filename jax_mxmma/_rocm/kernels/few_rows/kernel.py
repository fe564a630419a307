"""The few-rows kernel: a workgroup's waves share K, and add up their sums in a fixed order."""

import functools
import itertools
import operator

from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.ir import emit, tile
from jax_mxmma._rocm.ir.emit import Value
from jax_mxmma._rocm.kernels import epilogue
from jax_mxmma._rocm.kernels.few_rows.plan import EDGE, FewRowsPlan
from jax_mxmma._rocm.kernels.few_rows.rounding import RowRounder
from jax_mxmma._rocm.kernels.few_rows.wave import FewRowsWave, LaneLoader
from jax_mxmma._rocm.kernels.placement import Place, find_place


@functools.lru_cache(maxsize=256)
def generate(plan: FewRowsPlan) -> Kernel:
    names = [buffer.name for buffer in (*plan.inputs, plan.output)]
    body = functools.partial(_kernel, plan)
    sizes = plan.threads, plan.lds_bytes, 0
    return plan.with_source(emit.kernel_module(plan.name, names, *sizes, body))


def _kernel(plan: FewRowsPlan, arguments: dict[str, Value]) -> None:
    thread = emit.op("rocdl.workitem.id.x", "i32")
    lane, wave = thread % plan.wave_size, emit.uniform(thread) // plan.wave_size
    place = find_place(plan, arguments, emit.op("rocdl.workgroup.id.x", "i32"), lane)
    results = [thread + first for first in range(0, plan.tile_m * plan.tile_n, plan.threads)]

    def multiply() -> None:
        inputs = arguments
        if plan.a_source:
            inputs = arguments | RowRounder(plan, arguments["a"], place, thread).parts()
        # Their scales and biases arrive during the loop.
        targets = [_target(plan, inputs, place, result) for result in results]
        loaders = [LaneLoader(plan, name, inputs[name], place, lane, wave) for name in plan.sources]
        _share(plan, FewRowsWave(plan, loaders).sums(), lane, wave)
        tile.barrier()
        for target, result in zip(targets, results, strict=True):
            exists = emit.less(result, plan.tile_m * plan.tile_n)
            emit.branch(exists, functools.partial(_finish, plan, target, result))

    def clear() -> None:
        zero = emit.constant(0, tile.MLIR_TYPES[plan.feeding.instruction.accumulator])
        for result in results:
            _target(plan, {"out": arguments["out"]}, place, result).store(zero)

    if place.is_live is None:
        multiply()
    else:
        has_rows = emit.less(place.row, place.row_end)
        emit.branch(place.is_live, multiply, lambda: emit.branch(has_rows, clear))


def _share(plan: FewRowsPlan, sums: list[Value], lane: Value, wave: Value) -> None:
    """Writes each lane's sums with its own slice to LDS, in the order wave, sum, lane."""
    own = []
    for fragment in sums:
        values = emit.elements(fragment)
        for first in range(0, len(values), plan.fold):
            value = values[first]
            for slice in range(1, plan.fold):
                value = emit.select(
                    emit.equal(lane % plan.fold, slice), values[first + slice], value
                )
            own.append(emit.bitcast(value, "i32"))
    start = emit.shared((wave * (len(own) * plan.wave_size) + lane) * 4)
    for index, value in enumerate(own):
        tile.store_shared(value, emit.offset(start, 4 * index * plan.wave_size))


def _finish(plan: FewRowsPlan, target: epilogue.Cell, result: Value) -> None:
    """Adds up the waves and sections, and then the slices, which lie side by side."""
    size, scalar = 4 * plan.fold, tile.MLIR_TYPES[plan.feeding.instruction.accumulator]
    starts = [result * size]
    if (sections := plan.sections) > 1:
        # Neighbouring sums begin with different sections, which lie in different banks.
        (index, lane), lanes = _origin(plan, result), plan.wave_size // sections
        first = index * plan.wave_size + lane
        turn = index // max(1, plan.chip.lds_banks // plan.wave_size)
        starts = [(first + (turn + x) % sections * lanes) * 4 for x in range(sections)]
    offsets = range(0, plan.sum_bytes, plan.sum_bytes // plan.waves_k)
    parts = [
        tile.load_shared(emit.offset(emit.shared(start), offset), size)
        for offset, start in itertools.product(offsets, starts)
    ]
    slices = [emit.bitcast(part, emit.vector(plan.fold, scalar)) for part in parts]
    target.store(
        functools.reduce(operator.add, emit.elements(functools.reduce(operator.add, slices)))
    )


def _origin(plan: FewRowsPlan, result: Value) -> tuple[Value, Value]:
    """Which of a lane's sums goes into `result`, and the first lane that has a part of that."""
    lanes = plan.wave_size // plan.sections
    return result * plan.fold // lanes, result * plan.fold % lanes


def _target(
    plan: FewRowsPlan, arguments: dict[str, Value], place: Place, result: Value
) -> epilogue.Cell:
    """`result` counts in the order that `_share` writes. A spare one gets a row beyond the tile."""
    layout, rows = plan.feeding.instruction.result, plan.fragment_rows
    index, lane = _origin(plan, result)
    kept = layout.run // plan.fold
    m, n = index // kept // plan.fragments["b"], index // kept % plan.fragments["b"]
    if plan.is_transposed:
        row = m * rows["a"] + layout.first_column(lane) // plan.fold + index % kept
        column = n * rows["b"] + lane % EDGE // plan.fold
    else:
        row = m * rows["a"] + lane % EDGE // plan.fold
        column = n * rows["b"] + layout.first_column(lane) // plan.fold + index % kept
    return epilogue.Cell(plan, arguments, place, row, column)
