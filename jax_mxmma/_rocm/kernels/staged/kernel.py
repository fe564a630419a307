"""The staged kernel: each workgroup finds its tile of the result, sums along K and stores."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

from jax_mxmma._gpu import cache
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.ir import bands, emit, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels import epilogue
from jax_mxmma._rocm.kernels.epilogue import Accumulators
from jax_mxmma._rocm.kernels.placement import Place, find_place, rows_of
from jax_mxmma._rocm.kernels.staged import pipeline
from jax_mxmma._rocm.kernels.staged.loaders import (
    FactorLoader,
    Loader,
    Rows,
    TensorLoader,
    ThreadLoader,
)
from jax_mxmma._rocm.kernels.staged.plan import Plan
from jax_mxmma._rocm.kernels.staged.span import Span
from jax_mxmma._rocm.kernels.staged.wave import Wave
from jax_mxmma._rocm.toolchain.compiler import toolchain_version


@functools.lru_cache(maxsize=256)
def generate(plan: Plan) -> Kernel:
    # Large kernels take longer to build than to read back, so their text is kept on disk too.
    key = cache.make_key(toolchain_version(), plan)
    return plan.with_source(cache.read_or_make(key, lambda: build(plan).source.encode()).decode())


def build(plan: Plan) -> Kernel:
    body = functools.partial(_kernel, plan)
    sizes = plan.threads, plan.lds_bytes, plan.reserved_registers
    names = [buffer.name for buffer in (*plan.inputs, plan.output)]
    return plan.with_source(emit.kernel_module(plan.name, names, *sizes, body, plan.simd_waves))


def _kernel(plan: Plan, arguments: dict[str, Value]) -> None:
    thread = emit.op("rocdl.workitem.id.x", "i32")
    workgroup = emit.op("rocdl.workgroup.id.x", "i32")
    place = find_place(plan, arguments, workgroup, thread % plan.wave_size)
    compute(plan, arguments, place, thread)


def compute(plan: Plan, arguments: dict[str, Value], place: Place, thread: Value) -> None:
    """The tile of the result at `place`, from its first load to its last store."""
    first_thread = emit.uniform(thread)
    lane, wave_index = thread % plan.wave_size, first_thread // plan.wave_size
    wave_m = wave_index // plan.waves_n
    share: Int = 0
    if plan.waves_k > 1:
        share, wave_m = wave_m // plan.waves_m, wave_m % plan.waves_m
    wave_row = wave_m * (plan.tile_m // plan.waves_m)
    wave_column = wave_index % plan.waves_n * (plan.tile_n // plan.waves_n)
    corner = dataclasses.replace(place, row=place.row + wave_row, column=place.column + wave_column)

    def store(sums: Accumulators) -> None:
        if isinstance(left := epilogue.store(plan, arguments, sums, corner, lane), Value):
            span = _span(plan, place)
            first = span.first * plan.tile_k
            length = emit.minimum(span.end * plan.tile_k, place.k_length) - first
            own = dataclasses.replace(place, k_start=place.k_start + first, k_length=length)
            epilogue.recompute(plan, arguments, own, corner, lane, left)

    def multiply() -> None:
        loaders = [_loader(plan, name, arguments, place, thread) for name in plan.channels]
        wave = Wave(plan, lane, first_thread, {"a": wave_row, "b": wave_column}, share)
        sums = pipeline.accumulate(wave, loaders, _span(plan, place)).accumulators
        lift = bands.LIFT * sum(feed.is_banded for feed in plan.feeds.values())
        if power := 2 * plan.feeding.is_halved - lift:
            sums = {key: emit.convert("extf", x, "f32") * 2.0**power for key, x in sums.items()}
        if plan.waves_k > 1:
            _add_shares(plan, sums, thread, share, store)
        else:
            store(sums)

    def clear() -> None:
        fragments = itertools.product(range(plan.fragments[0]), range(plan.fragments[1]))
        zeros = dict.fromkeys(fragments, tile.zeros(plan.feeding.instruction).value)
        epilogue.store(plan, {plan.output.name: arguments[plan.output.name]}, zeros, corner, lane)

    if place.is_live is None:
        multiply()
    else:
        has_rows = emit.less(corner.row, corner.row_end)
        if plan.waves_k > 1:
            has_rows &= emit.equal(share, 0)
        emit.branch(place.is_live, multiply, lambda: emit.branch(has_rows, clear))


def _span(plan: Plan, place: Place) -> Span:
    if isinstance(place.k_length, Value):
        return Span(plan, 0, (place.k_length - 1) // plan.tile_k + 1, False)
    # The last parts are the longer ones, so that a spare turn finds scales of its own row.
    share, extra = divmod(plan.tiles[2], plan.split_k)
    first, end = (
        at * share + extra - emit.minimum(plan.split_k - at, extra)
        for at in (place.split, place.split + 1)
    )
    return Span(plan, first, end)


def _loader(
    plan: Plan, name: str, arguments: dict[str, Value], place: Place, thread: Value
) -> Loader:
    channel = plan.channels[name]
    tile_rows = rows_of(plan, channel.input, place)
    rows = Rows(arguments[channel.input], tile_rows, place.k_start, place.k_length)
    if channel.is_converted:
        return FactorLoader(plan, name, thread, rows, arguments)
    return (TensorLoader if channel.path == "tensor" else ThreadLoader)(plan, name, thread, rows)


def _add_shares(
    plan: Plan, sums: Accumulators, thread: Value, share: Int, store: Callable[[Accumulators], None]
) -> None:
    """The waves with the first share of K add the others' sums to theirs, in order, and store."""
    threads, quads = plan.threads // plan.waves_k, plan.feeding.instruction.result.count // 4

    def pointer(share: Int, index: int, quad: int) -> Value:
        first = emit.shared((thread % threads + (share - 1) * (len(sums) * quads * threads)) * 16)
        return emit.offset(first, (index * quads + quad) * threads * 16)

    def give() -> None:
        for (index, value), quad in itertools.product(enumerate(sums.values()), range(quads)):
            tile.store_shared(emit.part(value, quad, quads), pointer(share, index, quad))

    def take() -> None:
        totals = dict(sums)
        for other, (index, key) in itertools.product(range(1, plan.waves_k), enumerate(sums)):
            words = [tile.load_shared(pointer(other, index, quad), 16) for quad in range(quads)]
            totals[key] += emit.bitcast(emit.concatenate(words), sums[key].type)
        store(totals)

    tile.barrier()
    emit.branch(emit.less(0, share), give)
    tile.barrier()
    emit.branch(emit.equal(share, 0), take)
