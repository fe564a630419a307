"""What a plan's kernel will need of each resource, worked out without building it."""

import math

from jax_mxmma._core.formats import E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, F16, F32, I8, Format
from jax_mxmma._core.grouped import IndexedMatmul, RaggedContraction, RaggedMatmul
from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.hardware.chips import L1_LINES, LINE_BYTES, SIMDS_PER_UNIT, Chip
from jax_mxmma._rocm.kernels import estimate
from jax_mxmma._rocm.kernels.feeding import Feeding
from jax_mxmma._rocm.kernels.staged.channels import Stream
from jax_mxmma._rocm.kernels.staged.plan import Plan

# Vector instructions that expand one element, and that apply its scale, as counted in compiled
# loops: without conversions, with those of `Chip.converts_mx`, and with those of `Chip.widens_mx`.
_EXPANDING = {
    E2M1: (2.5, 0.5, 0.3), E2M3: (5.0, 0.2, 0.25), E3M2: (5.0, 0.2, 0.25), E4M3: (5.2, 0.5, 0.35),
    E5M2: (3.0, 0.5, 0.35), I8: (2.5, 2.1, 2.1), F16: (6.5, 5.5, 6.5), F32: (7.0, 6.5, 7.0),
}  # fmt: skip
_SCALING = {None: (0.0, 0.0, 0.0), E8M0: (0.15, 0.07, 0.6), E4M3: (0.9, 1.5, 1.0)}
_WIDENING = 0.8  # Of a plain integer.
TO_FNUZ = 8  # For a word.
_SCALAR_INSTRUCTIONS = 12  # For a tile.
_LOADING = {"direct": 1.5, "registers": 3, "tensor": 4}  # The instructions for each load.
_SPANNING = 5  # And those that find a stream's place in its ring.
_OTHER_REGISTERS = 24


def microseconds(plan: Plan, split_k: int | None = None) -> float:
    """An estimate, which includes the launch that adds up the parts of a split K."""
    parts = split_k or plan.split_k
    return launch(plan, parts).microseconds + _adding_microseconds(plan.problem, plan.chip, parts)


def least_microseconds(
    problem: Matmul, chip: Chip, feeding: Feeding, tile_m: int, tile_n: int
) -> float:
    """No plan with this tile has a lower estimate. It takes all of K as one ideal step."""
    (rows, depth), busy = typical(problem), _busy(problem, tile_m, tile_n)
    lanes, loaded, vector = feeding.instruction.wave_size, 0.0, 0.0
    for feed, tile, existing in ((feeding.a, tile_m, rows), (feeding.b, tile_n, problem.n)):
        stored = depth * feed.layout.columns / feeding.instruction.shape[2]
        loaded += min(tile, existing) * stored * feed.format.element.bits / 8
        vector += tile * stored / lanes * expanding(chip, feed.format) if feed.is_expanded else 0
    matrix = tile_m * tile_n * depth * feeding.cycles_per_product / SIMDS_PER_UNIT
    step = estimate.Step(matrix, vector / SIMDS_PER_UNIT, 0, 0, 0, loaded / LINE_BYTES, 0, 1)
    sizes = SIMDS_PER_UNIT, busy, bytes_read(problem), problem.outputs["out"].nbytes, lanes
    whole = estimate.Launch(chip, step, 1, busy, *sizes).microseconds
    spread = estimate.Launch(chip, step, busy / chip.units, chip.units, *sizes).microseconds
    return min(whole, spread + estimate.LAUNCH_MICROSECONDS)


def _adding_microseconds(problem: Matmul, chip: Chip, split_k: int) -> float:
    if split_k == 1:
        return 0.0
    partial_sums = 4 * split_k * math.prod(problem.out_shape)
    return estimate.pass_microseconds(chip, partial_sums + problem.outputs["out"].nbytes)


def launch(plan: Plan, split_k: int | None = None) -> estimate.Launch:
    problem, waves, split_k = plan.problem, plan.waves, split_k or plan.split_k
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
    products = math.prod(plan.fragments) * feeding.a.terms * feeding.b.terms
    streams, vector = plan.streams.values(), _vector_instructions(plan)
    reads = [(_lane_bytes(plan, x) / x.access.width, x.access.width) for x in streams]
    reading = waves * sum(n * estimate.lds_cycles(chip, plan.wave_size, size) for n, size in reads)
    writing = 0.0
    for x in streams:
        writes = x.rows * x.row_bytes / x.granule / plan.threads if x.route == "tensor" else x.loads
        writing += waves * writes * estimate.lds_cycles(chip, plan.wave_size, x.granule)
    moves = sum(n for n, _ in reads) + sum(x.loads * _LOADING[x.route] for x in streams)
    moves += sum(_SPANNING + x.loads for x in streams if x.span > 1)
    loaded = sum(_rows(plan, x) * x.row_bytes for x in streams)
    return estimate.Step(
        matrix_cycles=plan.tile_m * plan.tile_n * plan.tile_k * feeding.cycles_per_product / waves,
        vector_instructions=vector,
        instructions=products + vector + moves + _SCALAR_INSTRUCTIONS,
        barriers=2 if plan.loads_to_lds or plan.stages == 1 else 1,
        lds_cycles=reading + writing,
        lines=_lines(plan, neighbours),
        loaded_bytes=loaded,
        bytes_in_flight=loaded * (plan.stages - 1 if plan.loads_to_lds else 1),
        exposed_cycles=writing if plan.stages == 1 else 0,
    )


def registers(plan: Plan) -> int:
    """Of a lane, roughly."""
    feeding, streams = plan.feeding, plan.streams.values()
    is_held_twice = feeding.float_block or feeding.a.is_banded or feeding.b.is_banded
    sums = plan.accumulator_registers * (2 if is_held_twice else 1)
    if plan.loads_to_lds:
        operands = sum(_lane_bytes(plan, x) / 4 + x.loads for x in streams)
    else:  # Two reads of each fragment, and the next tile on its way to LDS.
        held = [min(1, 2 * x.steps_per_read / plan.fragments[2]) for x in streams]
        operands = sum(
            share * _lane_bytes(plan, x) / 4 + x.loads * (1 + x.granule // 4)
            for x, share in zip(streams, held, strict=True)
        )
    return round(sums + operands + _OTHER_REGISTERS * (1 + feeding.expansions))


def expanding(chip: Chip, format: Format) -> float:
    """The vector instructions that turn one element into bfloat16 or int8."""
    if format.is_plain_integer:
        return _WIDENING
    column = 2 if chip.widens_mx else int(chip.converts_mx)
    return _EXPANDING[format.element][column] + _SCALING[format.scale][column]


def roofline(problem: Matmul, chip: Chip, feeding: Feeding) -> tuple[str, float]:
    """What bounds any kernel with such instructions, and the microseconds that it allows."""
    cycles = products(problem) * feeding.cycles_per_product / (chip.units * SIMDS_PER_UNIT)
    moved = bytes_read(problem) + problem.outputs["out"].nbytes
    least = {
        "matrix instructions": cycles / (chip.clock_ghz * 1e3),
        "memory": moved / (chip.memory_tb_per_s * 1e6),
    }
    return max(least.items(), key=lambda item: item[1])


def products(problem: Matmul) -> int:
    return math.prod(problem.out_shape) * typical(problem)[1]


def typical(problem: Matmul) -> tuple[int, int]:
    """The M and K of one group. Half of them are longer than the mean, so this is too."""
    if isinstance(problem, RaggedMatmul):
        return min(problem.m, -(-5 * problem.m // (4 * problem.groups))), problem.k
    if isinstance(problem, RaggedContraction):
        return problem.m, -(-problem.k // problem.groups)
    return problem.m, problem.k


def bytes_read(problem: Matmul) -> float:
    """Of a stack, only as many matrices count as there are rows or indices to name them."""
    used = 1.0
    if isinstance(problem, RaggedMatmul):
        used = min(1, problem.m / problem.groups)
    elif isinstance(problem, IndexedMatmul):
        used = min(1, math.prod(problem.index_batch) / problem.groups)
    return sum(x.nbytes * (used if x.operand == "b" else 1) for x in problem.inputs.values())


def _busy(problem: Matmul, tile_m: int, tile_n: int) -> int:
    """About how many tiles of the result have work. On average a group leaves half a tile empty."""
    along_m = -(-problem.m // tile_m)
    if isinstance(problem, RaggedMatmul):
        groups = min(problem.m, problem.groups)
        along_m = max(groups, along_m + groups // 2)
    return math.prod(problem.batch) * along_m * -(-problem.n // tile_n)


def _rows(plan: Plan, stream: Stream) -> int:
    """Those of a tile that exist."""
    return min(stream.rows, typical(plan.problem)[0] if stream.operand == "a" else plan.problem.n)


def _lane_bytes(plan: Plan, stream: Stream) -> float:
    """What a lane reads of one tile in LDS."""
    access, (along_m, along_n, steps) = stream.access, plan.fragments
    reads = (along_m if stream.operand == "a" else along_n) * steps // stream.steps_per_read
    return reads * access.layout.stack * access.layout.count * access.bits / 8


def _vector_instructions(plan: Plan) -> float:
    feeding = plan.feeding
    rows = {"a": plan.tile_m // plan.waves_m, "b": plan.tile_n // plan.waves_n}
    count = 0.0
    for name, feed in plan.feeds.items():
        if feed.is_expanded:
            stored = (
                plan.tile_k // plan.waves_k // (2 if plan.problem.sparse and name == "b" else 1)
            )
            count += rows[name] * stored / plan.wave_size * expanding(plan.chip, feed.format)
        if feeding.is_halved:
            count += TO_FNUZ * plan.streams[name].loads * plan.streams[name].granule / 4
    if feeding.float_block:
        scalings = sum(stream.scales_sums for stream in plan.streams.values())
        # A packed or dual instruction does two, though not all find a partner.
        blocks = plan.tile_k / plan.waves_k / feeding.float_block
        count += 0.65 * scalings * plan.accumulator_registers * blocks
    return count


def _lines(plan: Plan, neighbours: int) -> float:
    """A line that the next tile needs too is fetched again, unless a whole tile fits in L1."""
    touched = new = 0.0
    for name, stream in plan.streams.items():
        pitch, rows = plan.problem.inputs[name].row_bytes, _rows(plan, stream) / stream.span
        size = min(stream.span * stream.row_bytes, pitch)
        spanned = 1 + (size - math.gcd(pitch, size, LINE_BYTES)) / LINE_BYTES
        touched += rows * min(spanned, pitch / LINE_BYTES)
        new += rows * size / LINE_BYTES
    return new if touched <= L1_LINES // neighbours else touched
