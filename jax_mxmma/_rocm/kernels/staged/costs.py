"""What a staged kernel will need of each resource, worked out without building it."""

import dataclasses
import math

from jax_mxmma._core.grouped import RaggedMatmul
from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.hardware.chips import LINE_BYTES, SIMDS_PER_UNIT, Chip
from jax_mxmma._rocm.kernels import estimate
from jax_mxmma._rocm.kernels.estimate import bytes_read, feed_decoding, typical
from jax_mxmma._rocm.kernels.feeding import Feeding
from jax_mxmma._rocm.kernels.staged.channels import Channel
from jax_mxmma._rocm.kernels.staged.plan import Plan

_SCALAR_INSTRUCTIONS = 12  # For a tile.
_LOADING = {"direct": 1.5, "registers": 3, "tensor": 4}  # The instructions for each load.
_SPANNING = 5  # And those that find a channel's place in its ring.
_OTHER_REGISTERS = 24
_OF_SUMS = ("scale", "offset")  # The factors that multiply sums.


def microseconds(plan: Plan, split_k: int) -> float:
    """The estimated time with that split of K, and with the launch that adds up its parts."""
    first = launch(plan, split_k)
    if split_k == 1:
        return first.microseconds
    moved = first.stored_bytes + plan.problem.outputs["out"].nbytes
    return first.microseconds + estimate.pass_microseconds(plan.chip, moved)


def least_microseconds(
    problem: Matmul, chip: Chip, feeding: Feeding, tile_m: int, tile_n: int
) -> float:
    """A bound on the estimate of any plan with this tile."""
    whole = _ideal_launch(problem, chip, feeding, tile_m, tile_n)
    return _split_or_whole(problem, whole, 2, chip.units)


def rough_microseconds(
    problem: Matmul, chip: Chip, feeding: Feeding, tile_m: int, tile_n: int
) -> float:
    """The time of an ideal loop with this tile."""
    whole = _ideal_launch(problem, chip, feeding, tile_m, tile_n)
    parts = max(2, chip.units // whole.workgroups)
    return _split_or_whole(problem, whole, parts, parts * whole.workgroups)


def _split_or_whole(problem: Matmul, whole: estimate.Launch, parts: int, workgroups: int) -> float:
    """The time of `whole`, or of so many partial sums from so many workgroups if that is less."""
    if whole.workgroups >= whole.chip.units:
        return whole.microseconds
    stored, steps = 4 * parts * math.prod(problem.out_shape), whole.workgroups / workgroups
    split = dataclasses.replace(whole, steps=steps, workgroups=workgroups, stored_bytes=stored)
    adding = estimate.pass_microseconds(whole.chip, stored)
    return min(whole.microseconds, split.microseconds + adding)


def _ideal_launch(
    problem: Matmul, chip: Chip, feeding: Feeding, tile_m: int, tile_n: int
) -> estimate.Launch:
    """All of K as one step, in which each element is loaded and decoded once."""
    (rows, depth), busy = typical(problem), _busy(problem, tile_m, tile_n)
    lanes, loaded, vector = feeding.instruction.wave_size, 0.0, 0.0
    for feed, tile, existing in ((feeding.a, tile_m, rows), (feeding.b, tile_n, problem.n)):
        stored = depth * feed.layout.columns / feeding.instruction.shape[2]
        loaded += min(tile, existing) * stored * feed.format.element.bits / 8
        vector += tile * stored / lanes * feed_decoding(chip, feed)
    matrix = tile_m * tile_n * depth * feeding.cycles_per_product / SIMDS_PER_UNIT
    step = estimate.Step(matrix, vector / SIMDS_PER_UNIT, 0, 0, 0, loaded / LINE_BYTES, 0, 1)
    sizes = SIMDS_PER_UNIT, busy, bytes_read(problem), problem.outputs["out"].nbytes, lanes
    return estimate.Launch(chip, step, 1, busy, *sizes)


def launch(plan: Plan, split_k: int) -> estimate.Launch:
    problem, waves = plan.problem, plan.waves
    limits = estimate.residents(plan.chip, waves, plan.wave_size, registers(plan), plan.lds_bytes)
    resident, workgroups = min(limits.values()), _busy(problem, plan.tile_m, plan.tile_n) * split_k
    neighbours = max(1, min(resident, -(-workgroups // plan.chip.units)))
    tiles = -(-typical(problem)[1] // plan.tile_k)
    out = problem.outputs["out"]
    stored = out.nbytes if split_k == 1 else 4 * split_k * math.prod(out.shape)
    return estimate.Launch(
        plan.chip, step(plan, neighbours), -(-tiles // split_k), workgroups, waves, resident,
        bytes_read(problem), stored, plan.wave_size,
    )  # fmt: skip


def step(plan: Plan, neighbours: int = 1) -> estimate.Step:
    """One tile of K, on a unit that runs `neighbours` workgroups."""
    chip, feeding, waves = plan.chip, plan.feeding, plan.waves
    # Offsets take one more column of fragments.
    share = 1 + feeding.b.stored.has_offset / plan.fragments[1]
    products = share * math.prod(plan.fragments) * feeding.a.terms * feeding.b.terms
    volume = share * plan.tile_m * plan.tile_n * plan.tile_k
    channels, vector = plan.channels.values(), _vector_instructions(plan)
    reads = [(_lane_bytes(plan, x) / x.access.width, x.access.width) for x in channels]
    reading = waves * sum(n * estimate.lds_cycles(chip, plan.wave_size, size) for n, size in reads)
    writing = 0.0
    for x in channels:
        writes = x.rows * x.row_bytes / x.granule / plan.threads if x.path == "tensor" else x.loads
        writing += waves * writes * estimate.lds_cycles(chip, plan.wave_size, x.granule)
    moves = sum(n for n, _ in reads) + sum(x.loads * _LOADING[x.path] for x in channels)
    moves += sum(_SPANNING + x.loads for x in channels if x.span > 1)
    loaded = sum(_rows(plan, x) * x.stored(x.row_bytes) for x in channels)
    return estimate.Step(
        matrix_cycles=volume * feeding.cycles_per_product / waves,
        vector_instructions=vector,
        instructions=products + vector + moves + _SCALAR_INSTRUCTIONS,
        barriers=plan.barriers,
        lds_cycles=reading + writing,
        lines=_lines(plan, neighbours),
        loaded_bytes=loaded,
        bytes_in_flight=loaded * plan.lookahead,
        exposed_cycles=writing * (plan.stages == 1) + _adding_cycles(plan),
    )


def _adding_cycles(plan: Plan) -> float:
    """A tile's share of the time in which waves that divide K add up their sums through LDS."""
    moved = 2 * 4 * (plan.waves_k - 1) * plan.tile_m * plan.tile_n
    tiles = -(-typical(plan.problem)[1] // (plan.tile_k * plan.split_k))
    return moved / plan.chip.lds_bytes_per_cycle / tiles


def registers(plan: Plan) -> int:
    """About how many registers a lane needs."""
    feeding, channels = plan.feeding, plan.channels.values()
    sums = plan.accumulator_registers * (2 if feeding.float_block else 1)
    if plan.reads_ahead:
        fragments = sum(_lane_bytes(plan, x) / 4 for x in channels)
        carried = sum(x.loads * x.granule // 4 for x in channels if x.path == "registers")
        operands = fragments + sum(x.loads for x in channels) + carried * (plan.trip_turns - 1)
        if plan.chip.loads_tensors:  # LLVM leaves gaps among gfx1250's long fragments.
            operands += fragments / 3 + plan.kept_for_scales.stop / 2
    else:  # Two reads of each fragment, and the next tile on its way to LDS.
        held = [min(1, 2 * x.steps_per_read / plan.fragments[2]) for x in channels]
        operands = sum(
            share * _lane_bytes(plan, x) / 4 + x.loads * (1 + x.granule // 4)
            for x, share in zip(channels, held, strict=True)
        )
    return round(sums + operands + _OTHER_REGISTERS * (1 + feeding.decodings))


def _busy(problem: Matmul, tile_m: int, tile_n: int) -> int:
    """About how many tiles of the result have work. On average a group leaves half a tile empty."""
    along_m = -(-problem.m // tile_m)
    if isinstance(problem, RaggedMatmul):
        groups = min(problem.m, problem.groups)
        along_m = max(groups, along_m + groups // 2)
    return math.prod(problem.batch) * along_m * -(-problem.n // tile_n)


def _rows(plan: Plan, channel: Channel) -> int:
    """How many rows of a tile exist."""
    return min(
        channel.rows,
        typical(plan.problem)[0] if channel.operand == "a" else plan.problem.n,
    )


def _lane_bytes(plan: Plan, channel: Channel) -> float:
    """What a lane reads of one tile in LDS."""
    access, (along_m, along_n, steps) = channel.access, plan.fragments
    reads = (along_m if channel.operand == "a" else along_n) * steps // channel.steps_per_read
    return reads * access.layout.stack * access.layout.count * access.bits / 8


def _vector_instructions(plan: Plan) -> float:
    feeding = plan.feeding
    rows = {"a": plan.tile_m // plan.waves_m, "b": plan.tile_n // plan.waves_n}
    count = 0.0
    for name, feed in plan.feeds.items():
        if feed.is_decoded:
            stored = (
                plan.tile_k // plan.waves_k // (2 if plan.problem.sparse and name == "b" else 1)
            )
            count += rows[name] * stored / plan.wave_size * feed_decoding(plan.chip, feed)
        if feeding.is_halved:
            count += estimate.TO_FNUZ * plan.channels[name].loads * plan.channels[name].granule / 4
    if feeding.float_block:
        scalings = sum(x in feed.factors for feed in plan.feeds.values() for x in _OF_SUMS)
        # A packed or dual instruction does two, though not all find a partner.
        blocks = plan.tile_k / plan.waves_k / feeding.float_block
        count += 0.65 * max(1, scalings) * plan.accumulator_registers * blocks
    return count


def _lines(plan: Plan, neighbours: int) -> float:
    """A line that the next tile needs too is fetched again, unless a whole tile fits in L1."""
    touched = new = 0.0
    for channel in plan.channels.values():
        pitch = plan.problem.inputs[channel.input].row_bytes
        rows = _rows(plan, channel) / channel.span
        size = min(channel.stored(channel.span * channel.row_bytes), pitch)
        spanned = 1 + (size - math.gcd(pitch, size, LINE_BYTES)) / LINE_BYTES
        touched += rows * min(spanned, pitch / LINE_BYTES)
        new += rows * size / LINE_BYTES
    return new if touched <= plan.chip.l1_lines // neighbours else touched
