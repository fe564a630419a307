"""Lists the plans for a product across blocks, and estimates the time of each."""

import functools
import itertools
import math

from jax_mxmma._core.formats import BF16, PLAIN_FORMATS, buffer_name
from jax_mxmma._core.grouped import RaggedMatmul, RaggedTransposedMatmul
from jax_mxmma._core.problem import K_MULTIPLE, LeftToXlaError, UnsupportedError, round_up
from jax_mxmma._core.products import Matmul, TransposedMatmul
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import LINE_BYTES, MAX_THREADS, SIMDS_PER_UNIT, Chip, find_chip
from jax_mxmma._rocm.hardware.instructions import MX_BLOCK
from jax_mxmma._rocm.kernels import estimate
from jax_mxmma._rocm.kernels.across.plan import CELL, AcrossPlan
from jax_mxmma._rocm.kernels.feeding import READ_BYTES, rank_feedings
from jax_mxmma._rocm.kernels.few_rows.plan import EDGE

_FOLDS, _RUNS, _FRAGMENTS, _STAGES = (1, 2, 4), (CELL, 2 * CELL), (1, 2, 4), (1, 2)
# The waves of a team, and how many teams there are.
_WAVES = ((1, 1), (1, 2), (1, 4), (1, 8), (1, 16), (2, 1), (2, 2), (2, 4), (4, 1), (4, 2), (8, 1))
_LEAST_ROWS = 8  # Of a lane in a step, unless one instruction takes fewer and room is short.
_MOST_REGISTERS, _OTHER_REGISTERS = 448, 24
_COUNTED_LOADS = 63  # The most that a wave can have in flight.


class AcrossChoice(AcrossPlan):
    route = "across"

    @functools.cached_property
    def launch(self) -> estimate.Launch:
        sizes = self.waves, self.wave_size, _registers(self), self.lds_bytes
        # NVFP4 nearly always has one global scale for a whole matrix.
        usual = (self.across.b.has_global_scale and self.uniform) or self
        resident = min(estimate.residents(self.chip, *sizes).values())
        return estimate.Launch(
            self.chip, _step(usual), self.trips * self.stages, _busy(self), self.waves, resident,
            _bytes_read(self), self.output.nbytes, self.wave_size,
        )  # fmt: skip

    @property
    def microseconds(self) -> float:
        return self.launch.microseconds

    def kernel(self) -> Kernel:
        from jax_mxmma._rocm.kernels.across.kernel import generate  # It needs the `rocm` extra.

        return generate(self)


@functools.lru_cache(maxsize=256)
def make_plan(problem: TransposedMatmul, chip: str | Chip) -> AcrossChoice:
    return min(list_plans(problem, chip), key=lambda x: x.microseconds)


def list_plans(problem: TransposedMatmul, chip: str | Chip) -> list[AcrossChoice]:
    """Raises `UnsupportedError`, with the reason, if there is none."""
    chip, b = find_chip(chip), problem.b
    if b.element.bits > 8 or b.is_plain_integer:
        raise LeftToXlaError(f"there is no kernel that contracts plain {b} along its rows")
    if problem.has_global_scale and (b.has_wide_range or b.has_float_scale):
        raise UnsupportedError(f"b is {b}, which has no global scale")
    dense = _as_dense(problem)
    feedings = rank_feedings(dense, chip, KernelConfig())
    feeding = next(x for x in feedings if x.instruction.shape[:2] == (EDGE, EDGE))
    layout, rows = feeding.b.layout, estimate.typical(dense)[0]
    plans = []
    for fold, run, fragments, (team, teams), lane_rows, stages in itertools.product(
        _FOLDS, _RUNS, _FRAGMENTS, _WAVES, {layout.count, max(_LEAST_ROWS, layout.count)}, _STAGES
    ):
        runs, step = EDGE // fold, lane_rows * fold * len(layout.turns)
        plan = AcrossChoice(
            across=problem, problem=dense, chip=chip, feeding=feeding, fold=fold, stages=stages,
            tile_m=runs * fragments * team, tile_n=runs * run, tile_k=step * team * teams,
            waves_m=team, waves_k=teams,
        )  # fmt: skip
        has_rows = plan.tile_m < 2 * rows or plan.tile_m == runs
        has_turns = stages <= plan.tiles[2] and (teams == 1 or plan.tile_k < 2 * problem.n)
        if has_rows and has_turns and (fold == 1 or team == 1):
            plans.append(plan)
    possible = [plan for plan in plans if not _obstacle(plan)]
    if not possible:
        raise UnsupportedError(f"no kernel across blocks for {chip.name}: {_obstacle(plans[0])}")
    return [plan for plan in possible if _has_room(plan)] or [min(possible, key=_registers)]


def _as_dense(problem: TransposedMatmul) -> Matmul:
    """What the instructions see: bfloat16, with `b` transposed."""
    wide = PLAIN_FORMATS[BF16.dtype.name]
    sizes = problem.m, problem.k, round_up(problem.n, K_MULTIPLE)
    fields = wide, wide, problem.out, *sizes, problem.a_batch, problem.b_batch, problem.inner_axes
    if isinstance(problem, RaggedTransposedMatmul):
        return RaggedMatmul(*fields, segments=problem.segments)
    return Matmul(*fields)


def _obstacle(plan: AcrossPlan) -> str | None:
    """Why no kernel can be built from `plan`."""
    if plan.threads > MAX_THREADS or plan.lds_bytes > plan.chip.lds_bytes:
        return "a workgroup has too many threads, or takes too much LDS"
    inputs = plan.across.inputs
    spans = [plan.tile_m * x.row_bytes for x in (inputs["a"], plan.output)]
    spans.append(plan.step_rows * plan.across.interleaved * inputs["b"].row_bytes)
    spans += [plan.across.interleaved * 4 * plan.across.n] * bool(plan.uniform)
    ends = plan.tiles[0] * plan.tile_m, (plan.trips + 1) * plan.stages * plan.tile_k
    return plan.out_of_reach(*spans, *ends)


def _has_room(plan: AcrossPlan) -> bool:
    """Whether the plan is unlikely to spill."""
    lanes_per_simd = -(-plan.waves // SIMDS_PER_UNIT) * plan.wave_size
    reach = plan.chip.registers // (1 + plan.chip.has_accumulation_registers)
    room = min(reach, _MOST_REGISTERS, plan.chip.simd_register_bytes // 4 // lanes_per_simd)
    return _registers(plan) <= room


def _a_loads(plan: AcrossPlan) -> int:
    return plan.waves_m * plan.fragments * plan.a_bytes // plan.a_width


def _loads(plan: AcrossPlan) -> int:
    """How many a wave starts in a turn."""
    return plan.lane_rows * len(plan.parts) + _a_loads(plan)


def _sums(plan: AcrossPlan) -> int:
    return plan.fragments * plan.run * plan.feeding.instruction.result.count


def _registers(plan: AcrossPlan) -> int:
    """About how many registers a lane needs."""
    row = -(-plan.across.b.row_bytes(plan.run) // 4) + len(plan.parts) - 1
    stage = plan.lane_rows * row + _a_loads(plan) * -(-plan.a_width // 4)
    addresses = plan.lane_rows * len(plan.parts) + plan.fragments
    terms = plan.lane_rows * (plan.fragments * plan.terms["a"] + 4) // 2 * (plan.terms["a"] > 1)
    # That conversion of FP6 gives a whole block.
    columns = MX_BLOCK if plan.across.b.element.bits == 6 and plan.chip.converts_mx else plan.run
    decoded = plan.lane_rows * (columns // 2 + bool(plan.factor) + 5 * plan.scales_in_float32)
    return _sums(plan) + plan.stages * stage + addresses + decoded + terms + _OTHER_REGISTERS


def _step(plan: AcrossPlan) -> estimate.Step:
    """One turn, with its share of what follows the loop."""
    chip, instruction, turns = plan.chip, plan.feeding.instruction, plan.trips * plan.stages
    count = plan.waves_m * plan.fragments * plan.run * plan.lane_rows // plan.layout.count
    products, decoding = count * len(plan.term_pairs), _decoding(plan)
    vector = (
        decoding + plan.waves_m * _splitting(plan) + (4 * _sums(plan) + 8 * plan.shares) / turns
    )
    has_team = plan.waves_m > 1
    moves = has_team * (1 + plan.waves_m) * 4 * plan.step_words / READ_BYTES
    lds = moves + (plan.shares > 1) * (1 + 1 / plan.fold) * _sums(plan) / 4 / turns
    rows = min(plan.tile_m, estimate.typical(plan.problem)[0])
    a_bytes = plan.across.a.row_bytes(plan.waves_m * plan.step_rows)
    lines, loaded = (
        rows * plan.waves_k * max(1, a_bytes / LINE_BYTES),
        rows * plan.waves_k * a_bytes,
    )
    for part in plan.parts:
        pitch = plan.across.inputs[buffer_name("b", part.name)].row_bytes * plan.across.interleaved
        size = part.columns(plan.tile_n) * part.dtype.itemsize
        spanned = 1 + max(0, size - math.gcd(pitch, size, LINE_BYTES)) / LINE_BYTES
        lines += plan.tile_k * min(spanned, pitch / LINE_BYTES)
        loaded += plan.tile_k * size
    # In a loop, what is being multiplied has arrived.
    in_flight = plan.stages - (plan.trips > 1) * plan.steps_in_line / plan.waves_m / 2
    return estimate.Step(
        matrix_cycles=products * instruction.cycles,
        vector_instructions=vector,
        instructions=products + vector + lds + 2 * _loads(plan),
        barriers=2 * has_team + 1 / turns,
        lds_cycles=plan.waves * lds * estimate.lds_cycles(chip, plan.wave_size, READ_BYTES),
        lines=lines,
        loaded_bytes=loaded,
        bytes_in_flight=loaded * min(in_flight, _COUNTED_LOADS / _loads(plan)),
        exposed_cycles=has_team * decoding * plan.wave_size / chip.simd_lanes,
    )


def _decoding(plan: AcrossPlan) -> float:
    """The vector instructions that turn a lane's rows of `b` into fragments."""
    b = plan.across.b
    each = estimate.decoding(plan.chip, b) + 0.5
    if plan.scales_in_float32:
        each += 1 + _per_element(plan.chip, plan.terms["b"])
    # The forward kernels spread the work for a scale over more elements.
    has_table = b.scale and b.element.bits == 4 and not b.has_float_scale
    per_row = 16 if has_table and not (plan.chip.converts_mx or plan.chip.widens_mx) else 2
    return plan.lane_rows * (plan.run * each + per_row)


def _splitting(plan: AcrossPlan) -> float:
    """The vector instructions of a step for the terms of `a`, and to add the sums of terms."""
    splitting = (
        plan.fragments
        * plan.lane_rows
        * (_per_element(plan.chip, plan.terms["a"]) + bool(plan.factor))
    )
    masks = bool(plan.across.n % plan.step_rows) * _a_loads(plan) / plan.waves_m
    is_packed = plan.wave_size == 64 or plan.chip.loads_tensors
    return splitting + masks + plan.sums_apart * _sums(plan) / (1 + is_packed)


def _per_element(chip: Chip, terms: int) -> float:
    """The vector instructions that split a float32 into so many terms."""
    return (0, 3 if chip.converts_mx or chip.widens_mx else 5.5, 7)[terms - 1]


def _busy(plan: AcrossPlan) -> int:
    """About how many workgroups have work."""
    if not isinstance(problem := plan.problem, RaggedMatmul):
        return plan.workgroups
    groups = min(problem.m, problem.groups)
    return max(groups, problem.m // plan.tile_m + groups // 2) * plan.tiles[1]


def _bytes_read(plan: AcrossPlan) -> float:
    problem = plan.problem
    used = min(1, problem.m / problem.groups) if isinstance(problem, RaggedMatmul) else 1
    return sum(x.nbytes * (used if x.operand == "b" else 1) for x in plan.inputs)
