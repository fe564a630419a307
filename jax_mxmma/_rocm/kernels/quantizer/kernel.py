"""The quantising kernel, and its first pass: a workgroup reads a tile once, for both directions."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from jax_mxmma._core.formats import WHOLE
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
    mlir = emit.kernel_module(tiling.name, [*tiling.buffers], tiling.threads, lds_bytes, 0, body)
    launch = tiling.chip.wave_sizes[0], (tiling.workgroups, 1, 1), tiling.threads
    buffers = tuple(problem.inputs.values()), tuple(tiling.outputs.values())
    return Kernel(mlir, tiling.name, chip, *launch, *buffers)


def _kernel(tiling: Tiling, arguments: dict[str, Value]) -> None:
    # Each die has a consecutive range of tiles, so that parts of a line meet in one L2 cache.
    number, dies = emit.op("rocdl.workgroup.id.x", "i32"), tiling.chip.dies
    share, extra = divmod(tiling.workgroups, dies)
    index = number % dies * share + emit.minimum(number % dies, extra) + number // dies
    matrix = index // tiling.workers if tiling.workgroups > tiling.workers else 0
    thread = emit.op("rocdl.workitem.id.x", "i32")
    group = Workgroup(tiling, arguments, thread, matrix, index % tiling.workers)
    if isinstance(tiling.problem, Quantize):
        _quantize(group.with_cuts())
    else:
        (_find_peaks if tiling.pools_tiles else _find_line_peaks)(group)


def _quantize(group: Workgroup) -> None:
    roundings = group.tiling.problem.roundings
    parts = group.load_tile()
    seeds = {name: _load_seeds(group, name) for name, each in roundings.items() if each.is_seeded}
    peaks = {x: _load_peaks(group, x) for x in roundings if f"{x}_peaks" in group.arguments}
    shared = [name for name in peaks if roundings[name].format.shares_scales]
    randomness = group.load_randomness()
    group.share_tile(parts)
    for direction in shared:
        group.offer(direction, peaks[direction])
    tile.barrier()

    results = {}
    for direction, rounding in roundings.items():
        if direction in shared:
            peaks[direction] = group.largest(direction, group.tiling.threads)
        has_global_scale = rounding.format.has_global_scale
        global_scale = (
            _global_scale(group, direction, peaks[direction]) if has_global_scale else None
        )
        if rounding.stream is not None:
            seeds[direction] = _hash_seeds(group, direction, rounding.stream, randomness)
        own = _blocks(group, direction, randomness)
        own_seeds: Sequence[Value | None] = seeds.get(direction) or [None] * len(own)
        if rounding.format.has_float_scale:
            peak = peaks.get(direction)
            results[direction] = _quantize_run(group, direction, own[0], peak, own_seeds[0])
            continue
        results[direction], scales = blocks.quantize_run(own, global_scale, own_seeds)
        _store_scales(group, direction, scales, len(own))
    group.store_runs(results)


def _quantize_run(
    group: Workgroup, direction: str, run: LaneBlock, peak: Value | None, seed: Value | None
) -> Value:
    """The words of a run under a float scale. Without a `peak`, the tile has all that share it."""
    format, sharing = run.rounding.format, group.tiling.sharing(direction)
    extremes = [peak] if peak else group.pooled(direction, run.extremes, sharing)
    words, *parts = run.quantize_under(extremes, seed)
    (lines, runs), (line, at) = group.tiling.extents(direction), group.place(direction)
    for part, bits in zip(format.parts[1:], parts, strict=True):
        name, size = f"{direction}_{part.name}", part.element.bits // 8
        value = emit.convert("trunci", bits, emit.bytes_type(size))
        if format.block == WHOLE:
            _store_for_line(group, direction, name, value)
            continue
        along = min(runs, sharing)
        window = Window(group, name, group.index(direction), (lines, runs // along * size))
        window.store(value, line, at // along * size, only=emit.equal(at % along, 0))
    return words


def _find_line_peaks(group: Workgroup) -> None:
    """Those of the part of each line that is in this tile."""
    parts, randomness = group.load_tile(), group.load_randomness()
    group.share_tile(parts)
    tile.barrier()
    for direction in group.tiling.problem.roundings:
        (lines, runs), (line, run) = group.tiling.extents(direction), group.place(direction)
        own = functools.reduce(
            floats.larger, [x.peak for x in _blocks(group, direction, randomness)]
        )
        (peak,) = group.pooled(direction, [own], runs)
        window = Window(group, f"{direction}_peaks", group.index(direction)[::-1], (1, 4 * lines))
        window.store(peak, 0, line * 4, only=emit.equal(run, 0))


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
        window.store(
            group.largest(direction, tiling.threads), 0, 0, only=emit.equal(group.thread, 0)
        )


def _blocks(group: Workgroup, direction: str, randomness: Randomness) -> list[LaneBlock]:
    rounding, values = group.tiling.problem.roundings[direction], group.read_run(direction)
    if rotation := rounding.rotation:
        if rotation.sign_stream is not None:
            state = draws.state(randomness["key"], rotation.sign_stream)
            values *= draws.signs(state, rotation.size, RUN)
        values = blocks.rotate(values, rotation.size)
    return blocks.split(group.tiling.chip, rounding, values)


def _position(group: Workgroup, direction: str) -> tuple[Int, Int]:
    """This thread's line of the whole result, and where its run starts in that."""
    (lines, runs), (line, run) = group.tiling.extents(direction), group.place(direction)
    down, across = group.index(direction)
    start = (across * runs + run) * RUN
    if group.cuts and direction == "rows":
        return group.cuts[0] + group.source(line)[0], start
    return down * lines + line, start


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
    """The peak of this thread's line, or the largest of its share of the matrix's peaks."""
    name, step = f"{direction}_peaks", group.tiling.threads * VECTOR_BYTES
    if not group.tiling.problem.roundings[direction].format.shares_scales:
        return _line_window(group, direction, name).load(group.place(direction)[0], 0, 4)
    starts = range(0, group.tiling.problem.inputs[name].row_bytes, step)
    window = Window(group, name, (0, 0), (1, len(starts) * step))
    peaks = [window.load(0, group.thread * VECTOR_BYTES + at, VECTOR_BYTES) for at in starts]
    return floats.fold("arith.maxui", emit.concatenate(peaks))


def _global_scale(group: Workgroup, direction: str, peak: Value) -> Value:
    scale = blocks.global_scale(group.tiling.problem.roundings[direction].format, peak)
    _store_for_line(group, direction, f"{direction}_global_scale", floats.to_bits(scale))
    return scale


def _line_window(group: Workgroup, direction: str, name: str) -> Window:
    """On a buffer that has one number for each line."""
    extents = group.tiling.extents(direction)[0], group.tiling.buffers[name].row_bytes
    return Window(group, name, (group.index(direction)[0], 0), extents)


def _store_for_line(group: Workgroup, direction: str, name: str, value: Value) -> None:
    """The thread that starts a line stores it."""
    is_first = emit.equal(_position(group, direction)[1], 0)
    _line_window(group, direction, name).store(value, group.place(direction)[0], 0, only=is_first)


def _store_scales(group: Workgroup, direction: str, word: Value, size: int) -> None:
    line, run = group.place(direction)
    window = group.result_window(f"{direction}_scale", direction, size)
    window.store(emit.convert("trunci", word, emit.bytes_type(size)), line, run * size)
