"""The product that follows an expansion.

A workgroup with a marked row cannot use the expanded operands. It multiplies the stored ones
instead, in small tiles that need few registers and little code.
"""

import dataclasses
import functools
import operator

from jax_mxmma._core.formats import I32
from jax_mxmma._core.problem import Buffer
from jax_mxmma._gpu import cache
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.ir import emit, tile
from jax_mxmma._rocm.ir.emit import Value
from jax_mxmma._rocm.kernels.expanded.plan import ExpandedPlan
from jax_mxmma._rocm.kernels.placement import Place, find_place, row_pitch, row_start
from jax_mxmma._rocm.kernels.staged.kernel import compute
from jax_mxmma._rocm.kernels.staged.plan import Plan
from jax_mxmma._rocm.toolchain.compiler import toolchain_version

_CORNER = Buffer("corner", (2,), I32.dtype)  # The first row and column of a panel.


def generate(whole: ExpandedPlan) -> Kernel:
    plan, stored = whole.product, whole.expansion.inputs if whole.banded else ()
    kept = [x for x in plan.inputs if x.name not in whole.expansion.operands]
    inputs = (*kept, *stored, *whole.expansion.outputs)
    name, output = f"{plan.name}_expanded", plan.output
    if whole.is_in_place:
        output = whole.problem.outputs["out"]
        inputs += (_CORNER, dataclasses.replace(output, name="result"))

    def build() -> bytes:
        lds_bytes = max(each.lds_bytes for each in (plan, whole.banded) if each)
        sizes = plan.threads, lds_bytes, plan.reserved_registers
        names = [x.name for x in (*inputs, output)]
        body = functools.partial(_kernel, whole)
        return emit.kernel_module(name, names, *sizes, body, plan.simd_waves).encode()

    mlir = cache.read_or_make(cache.make_key(toolchain_version(), whole), build)
    launch = plan.wave_size, (plan.workgroups, 1, 1), plan.threads
    return Kernel(
        mlir.decode(), name, plan.chip.name, *launch, inputs, (output,), whole.is_in_place
    )


def _kernel(whole: ExpandedPlan, arguments: dict[str, Value]) -> None:
    plan, expansion = whole.product, whole.expansion
    thread = emit.op("rocdl.workitem.id.x", "i32")
    lane = thread % plan.wave_size
    place = find_place(plan, arguments, emit.op("rocdl.workgroup.id.x", "i32"), lane)
    if whole.is_in_place:
        place = dataclasses.replace(place, whole=(whole.problem.m, whole.problem.n))
        arguments = arguments | {"out": _panel_start(whole, arguments)}
    wide = arguments | {name: arguments[f"{name}_wide"] for name in expansion.operands}
    dense = functools.partial(compute, plan, wide, place, thread)
    if not whole.banded:
        return dense()
    buffers = [x for x in expansion.outputs if x.name.endswith("_marks")]
    marks = [mark for x in buffers for mark in _marks(plan, x, arguments[x.name], place, lane)]
    count = emit.count_lanes(emit.less(0, functools.reduce(operator.or_, marks)), plan.wave_size)
    banded = functools.partial(_in_small_tiles, plan, whole.banded, arguments, place, thread)
    emit.branch(emit.equal(count, 0), dense, banded)


def _panel_start(whole: ExpandedPlan, arguments: dict[str, Value]) -> Value:
    flags = whole.product.chip.buffer_flags
    corner = tile.Descriptor.at(arguments["corner"], _CORNER.nbytes, flags)
    row, column = map(emit.uniform, emit.elements(corner.load(8, emit.constant(0), 0)))
    first = emit.widen(row) * whole.problem.n + emit.widen(column)
    return emit.offset(arguments["out"], first * whole.problem.out.dtype.itemsize)


def _marks(plan: Plan, buffer: Buffer, pointer: Value, place: Place, lane: Value) -> list[Value]:
    """The marks of the workgroup's rows. Every wave reads them all, so that the waves agree."""
    if buffer.operand == "a":
        start, end, most = place.row, place.row_end, plan.tile_m
    else:
        start, end, most = place.column, plan.problem.n, plan.tile_n
    rows = emit.minimum(end - start, most)
    if place.is_live is not None:
        rows = emit.select(place.is_live, rows, 0)
    first, pitch = (
        emit.offset(pointer, row_start(plan, buffer, place, start)),
        row_pitch(plan, buffer),
    )
    window = tile.Descriptor.at(first, rows * pitch, plan.chip.buffer_flags)
    return [window.load(4, (lane + row) * pitch, 0) for row in range(0, most, plan.wave_size)]


def _in_small_tiles(
    large: Plan, small: Plan, arguments: dict[str, Value], place: Place, thread: Value
) -> None:
    across = large.tile_n // small.tile_n

    def one_tile(index: Value, state: list[Value]) -> list[Value]:
        row = index // across * small.tile_m + place.row
        column = index % across * small.tile_n + place.column
        # A workgroup that is not live has no marks.
        part = dataclasses.replace(place, row=row, column=column, is_live=None)
        exists = emit.less(row, place.row_end) & emit.less(column, large.problem.n)
        emit.branch(exists, functools.partial(compute, small, arguments, part, thread))
        tile.barrier()
        return state

    emit.repeat(large.tile_m // small.tile_m * across, one_tile, [])
