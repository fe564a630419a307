"""The quantising kernel, and its first pass: a workgroup reads a tile once, for both directions."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from jax_mxmma._core.rounding import Peaks, Quantize
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.ir import blocks, draws, emit, floats, tile
from jax_mxmma._rocm.ir.blocks import LaneBlock
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.quantizer import workgroup
from jax_mxmma._rocm.kernels.quantizer.tiling import (
    RUN,
    VECTOR_BYTES,
    Tiling,
    make_tiling,
    oriented,
)
from jax_mxmma._rocm.kernels.quantizer.workgroup import Randomness, Window, Workgroup


@functools.lru_cache(maxsize=256)
def generate(problem: Quantize | Peaks, chip: str) -> Kernel:
    """Raises `UnsupportedError`, with the reason, if there is no such kernel."""
    tiling = make_tiling(problem, chip)
    body, lds_bytes = functools.partial(_kernel, tiling), workgroup.lds_bytes(tiling)
    mlir = emit.kernel_module(tiling.name, [*problem.buffers], tiling.threads, lds_bytes, 0, body)
    launch = tiling.chip.wave_sizes[0], (tiling.workgroups, 1, 1), tiling.threads
    buffers = tuple(problem.inputs.values()), tuple(problem.outputs.values())
    return Kernel(mlir, tiling.name, chip, *launch, *buffers)


def _kernel(tiling: Tiling, arguments: dict[str, Value]) -> None:
    # Each die has a consecutive range of tiles, so that parts of a line meet in one L2 cache.
    number, dies = emit.op("rocdl.workgroup.id.x", "i32"), tiling.chip.dies
    share, extra = divmod(tiling.workgroups, dies)
    index = number % dies * share + emit.minimum(number % dies, extra) + number // dies
    matrix = index // tiling.workers if tiling.workgroups > tiling.workers else 0
    thread = emit.op("rocdl.workitem.id.x", "i32")
    group = Workgroup(tiling, arguments, thread, matrix, index % tiling.workers)
    (_quantize if isinstance(tiling.problem, Quantize) else _find_peaks)(group)


def _quantize(group: Workgroup) -> None:
    roundings = group.tiling.problem.roundings
    parts = group.load_tile()
    seeds = {name: _load_seeds(group, name) for name, each in roundings.items() if each.is_seeded}
    peaks = {
        name: _load_peaks(group, name)
        for name in roundings
        if roundings[name].format.has_global_scale
    }
    randomness = group.load_randomness()
    group.share_tile(parts)
    for direction, peak in peaks.items():
        group.offer(direction, peak)
    tile.barrier()

    results = {}
    for direction, rounding in roundings.items():
        global_scale = _global_scale(group, direction) if direction in peaks else None
        if rounding.stream is not None:
            seeds[direction] = _hash_seeds(group, direction, rounding.stream, randomness)
        own = _blocks(group, direction, randomness)
        own_seeds: Sequence[Value | None] = seeds.get(direction) or [None] * len(own)
        if rounding.format.has_float_scale:
            results[direction] = _quantize_run(group, direction, own[0], own_seeds[0])
            continue
        rounded = [x.quantize(global_scale, seed) for x, seed in zip(own, own_seeds, strict=True)]
        words, scales = zip(*rounded, strict=True)
        results[direction] = emit.concatenate(words)
        _store_scales(group, direction, scales)
    group.store_runs(results)


def _quantize_run(group: Workgroup, direction: str, run: LaneBlock, seed: Value | None) -> Value:
    """The words of a run that shares a float32 scale with its neighbours, or the whole tile."""
    format, (lines, runs) = run.rounding.format, group.tiling.extents(direction)
    sharing = min(runs, format.block // RUN)
    if format.block_rows > 1:
        group.offer(direction, run.largest)
        tile.barrier()
        largest = group.largest(direction)
    else:
        largest = workgroup.largest_of_lanes(run.largest, sharing)
    words, scale = run.quantize_under(largest, seed)
    line, at = group.place(direction)
    extents = lines, runs // sharing * 4
    window = Window(group, f"{direction}_scale", group.index(direction), extents)
    window.store(scale, line, at // sharing * 4, only=emit.equal(at % sharing, 0))
    return words


def _find_peaks(group: Workgroup) -> None:
    tiling, randomness = group.tiling, group.load_randomness()
    directions, tiles = [*tiling.problem.roundings], math.prod(tiling.tiles)

    def visit(trip: Value, peaks: list[Value]) -> list[Value]:
        # On the last trip some have no tile left. Seeing one twice changes no maximum.
        index = emit.minimum(trip * tiling.workers + group.tile, tiles - 1)
        here = dataclasses.replace(group, tile=index)
        parts = here.load_tile()
        tile.barrier()
        here.share_tile(parts)
        tile.barrier()
        return [
            functools.reduce(floats.larger, [x.peak for x in _blocks(here, name, randomness)], peak)
            for name, peak in zip(directions, peaks, strict=True)
        ]

    peaks = emit.repeat(-(-tiles // tiling.workers), visit, [emit.constant(0)] * len(directions))
    for direction, peak in zip(directions, peaks, strict=True):
        group.offer(direction, peak)
    tile.barrier()
    for direction in directions:
        window = Window(group, f"{direction}_peaks", (0, group.tile), (1, 4))
        window.store(group.largest(direction), 0, 0, only=emit.equal(group.thread, 0))


def _blocks(group: Workgroup, direction: str, randomness: Randomness) -> list[LaneBlock]:
    rounding, values = group.tiling.problem.roundings[direction], group.read_run(direction)
    if rotation := rounding.rotation:
        if rotation.sign_stream is not None:
            state = draws.state(randomness["key"], rotation.sign_stream)
            values *= draws.signs(state, rotation.size, RUN)
        values = blocks.rotate(values, rotation.size)
    count = rounding.format.blocks(RUN)
    return [
        LaneBlock(group.tiling.chip, rounding, emit.part(values, at, count)) for at in range(count)
    ]


def _position(group: Workgroup, direction: str) -> tuple[Int, Int]:
    """This thread's line of the whole result, and where its run starts in that."""
    (lines, runs), (line, run) = group.tiling.extents(direction), group.place(direction)
    down, across = group.index(direction)
    return down * lines + line, (across * runs + run) * RUN


def _load_seeds(group: Workgroup, direction: str) -> list[Value]:
    size = 4 * RUN // group.tiling.problem.roundings[direction].run
    line, run = group.place(direction)
    window = group.result_window(f"{direction}_seeds", direction, size)
    return emit.elements(window.load(line, run * size, size))


def _hash_seeds(
    group: Workgroup, direction: str, stream: int, randomness: Randomness
) -> list[Value]:
    state, (top, left) = draws.state(randomness["key"], stream), randomness["origin"]
    line, start = _position(group, direction)
    steps = range(0, RUN, group.tiling.problem.roundings[direction].run)
    corners = [oriented(direction, line, start + step) for step in steps]
    return [draws.block_seed(state, top + row, left + column) for row, column in corners]


def _load_peaks(group: Workgroup, direction: str) -> Value:
    """The largest of this thread's share of the first pass's results."""
    name, step = f"{direction}_peaks", group.tiling.threads * VECTOR_BYTES
    starts = range(0, group.tiling.problem.inputs[name].row_bytes, step)
    window = Window(group, name, (0, 0), (1, len(starts) * step))
    peaks = [window.load(0, group.thread * VECTOR_BYTES + at, VECTOR_BYTES) for at in starts]
    return floats.fold("arith.maxui", emit.concatenate(peaks))


def _global_scale(group: Workgroup, direction: str) -> Value:
    """The thread that starts a line also stores it there."""
    format = group.tiling.problem.roundings[direction].format
    scale = blocks.global_scale(format, group.largest(direction))
    index, extents = (group.index(direction)[0], 0), (group.tiling.extents(direction)[0], 4)
    is_first = emit.equal(_position(group, direction)[1], 0)
    window = Window(group, f"{direction}_global_scale", index, extents)
    window.store(floats.to_bits(scale), group.place(direction)[0], 0, only=is_first)
    return scale


def _store_scales(group: Workgroup, direction: str, scales: tuple[Value, ...]) -> None:
    size, (line, run) = len(scales), group.place(direction)
    word = emit.constant(sum(scale << 8 * index for index, scale in enumerate(scales)))
    window = group.result_window(f"{direction}_scale", direction, size)
    window.store(emit.convert("trunci", word, emit.bytes_type(size)), line, run * size)
