"""Lists the few-rows kernel's plans for a product, and estimates the time of each."""

import dataclasses
import functools
import itertools
import math

from jax_mxmma._core.formats import E8M0
from jax_mxmma._core.grouped import RaggedContraction, RaggedMatmul
from jax_mxmma._core.problem import UnsupportedError, round_up
from jax_mxmma._core.products import Matmul, Unrounded
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import LINE_BYTES, MAX_THREADS, SIMDS_PER_UNIT, Chip, find_chip
from jax_mxmma._rocm.hardware.conversions import find_conversion
from jax_mxmma._rocm.kernels import estimate
from jax_mxmma._rocm.kernels.feeding import Feeding, rank_feedings
from jax_mxmma._rocm.kernels.few_rows.plan import (
    EDGE,
    FewRowsPlan,
    LaneSource,
    count_sections,
    steps_in_turn,
)
from jax_mxmma._rocm.kernels.quantizer.tiling import RUN

_FOLDS, _FRAGMENTS, _WAVES = (4, 2, 1), (8, 4, 2, 1), (1, 2, 3, 4, 6, 8, 12, 16)
_VECTOR_REGISTERS = 256  # The most that loads can reach.
_OTHER_REGISTERS = 24
_MOST_ROWS = 64  # Of `a`, in all sections together. Each further term leaves registers for half.
_COUNTED_LOADS = 63  # The most that a wave can have in flight.
_ROUNDING_REGISTERS = 64
# Vector instructions that round one element: by conversions under E8M0 scales, and otherwise.
_CONVERTING, _ROUNDING = 4, 14
_STAGED_ONLY = ("tile_m", "tile_n", "tile_k", "waves_m", "waves_n")


class FewRowsChoice(FewRowsPlan):
    route = "few rows"

    @property
    def config(self) -> KernelConfig:
        return KernelConfig(
            instruction=self.feeding.instruction.mnemonic, wave_size=self.wave_size, few_rows=True,
            fold=self.fold, columns=self.tile_n, waves_k=self.waves_k, stages=self.stages,
        )  # fmt: skip

    @property
    def launch(self) -> estimate.Launch:
        sizes = self.waves, self.wave_size, _registers(self), self.lds_bytes
        resident = min(estimate.residents(self.chip, *sizes).values())
        step = _add_rounding(self, _step(self))
        return estimate.Launch(
            self.chip, step, self.trips * self.stages, _busy(self), self.waves, resident,
            estimate.bytes_read(self.problem), self.output.nbytes, self.wave_size,
        )  # fmt: skip

    @property
    def microseconds(self) -> float:
        return self.launch.microseconds

    def kernel(self) -> Kernel:
        from jax_mxmma._rocm.kernels.few_rows.kernel import generate  # It needs the `rocm` extra.

        return generate(self)


@functools.lru_cache(maxsize=256)
def make_plan(
    problem: Matmul, chip: str | Chip, config: KernelConfig | None = None
) -> FewRowsChoice:
    return min(list_plans(problem, chip, config), key=lambda x: x.microseconds)


def with_rounding(plan: FewRowsChoice, source: Unrounded) -> FewRowsChoice:
    """The same plan, whose kernel rounds `a` too. It raises if two launches would be better."""
    both = dataclasses.replace(plan, a_source=source)
    if source.format.shares_scales and plan.problem.m > plan.tile_m:
        raise UnsupportedError(f"no workgroup has all the rows under one scale of {source.format}")
    if obstacle := _obstacle(both):
        raise UnsupportedError(obstacle)
    apart = estimate.pass_microseconds(plan.chip, both.inputs[0].nbytes)
    if both.microseconds > plan.microseconds + apart:
        raise UnsupportedError("it is quicker to round these rows once than in every workgroup")
    return both


def list_plans(
    problem: Matmul, chip: str | Chip, config: KernelConfig | None = None
) -> list[FewRowsChoice]:
    """Raises `UnsupportedError`, with the reason, if there is none."""
    chip, config = find_chip(chip), config or KernelConfig()
    feeding, plans = _feeding(problem, chip, config), []
    sections = count_sections(feeding)
    rows = min(problem.m, EDGE, (_MOST_ROWS >> feeding.a.terms - 1) // sections)
    if isinstance(problem, RaggedMatmul):  # A longer group reads its weights again.
        rows = min(rows, 2 * estimate.typical(problem)[0])
    depths = [config.stages] if config.stages else (2, 3, 4)
    for fold in [config.fold] if config.fold else _FOLDS:
        edge = EDGE // fold
        widths = [config.columns] if config.columns else [edge * count for count in _FRAGMENTS]
        counts = [config.waves_k] if config.waves_k else _WAVES
        for tile_n, waves in itertools.product(widths, counts):
            tile_k = feeding.instruction.shape[2] * steps_in_turn(feeding) * fold * waves
            plans += [
                FewRowsChoice(
                    problem=problem, chip=chip, feeding=feeding, fold=fold, waves_k=waves,
                    tile_m=round_up(rows, edge // sections), tile_n=tile_n, tile_k=tile_k,
                    stages=stages,
                )
                for stages in sorted({min(-(-problem.k // tile_k), x) for x in depths})
            ]  # fmt: skip
    possible = [plan for plan in plans if not _obstacle(plan)]
    if not possible:
        given = f" with {config}" if str(config) else ""
        raise UnsupportedError(f"no few-rows kernel for {chip.name}{given}: {_obstacle(plans[-1])}")
    return [plan for plan in possible if _is_sensible(plan)] or [min(possible, key=_registers)]


def _step(plan: FewRowsPlan) -> estimate.Step:
    """One turn, with its share of the sum that follows the loop."""
    feeding, turns = plan.feeding, plan.trips * plan.stages
    pairs, shape = math.prod(plan.fragments.values()), feeding.instruction.shape
    multiplied = pairs + plan.fragments["a"] * feeding.b.stored.has_offset
    products = multiplied * plan.steps * feeding.a.terms * feeding.b.terms
    sums = pairs * feeding.instruction.result.count
    vector = _vector_instructions(plan) + (2 * sums + plan.loads + plan.waves_k) / turns
    rows = {"a": min(plan.tile_m, estimate.typical(plan.problem)[0]), "b": plan.tile_n}
    lines = sum(rows[x.operand] * _lines(plan, x) for x in plan.sources.values())
    loaded = sum(rows[x.operand] * x.row_bytes for x in plan.sources.values()) / turns
    return estimate.Step(
        matrix_cycles=multiplied * plan.steps * math.prod(shape) * feeding.cycles_per_product,
        vector_instructions=vector,
        instructions=products + vector + 2 * plan.loads,
        barriers=1 / turns,
        lds_cycles=2 * plan.sum_bytes / plan.chip.lds_bytes_per_cycle / turns,
        lines=lines / turns,
        loaded_bytes=loaded,
        # In a loop, the stage that is being multiplied has arrived.
        bytes_in_flight=loaded * (plan.stages if plan.trips == 1 else plan.stages - 0.5),
    )


def _add_rounding(plan: FewRowsPlan, step: estimate.Step) -> estimate.Step:
    """Adds a turn's share of the passes over `a` that come before the loop."""
    if not (source := plan.a_source):
        return step
    rows, turns = min(plan.tile_m, estimate.typical(plan.problem)[0]), plan.trips * plan.stages
    converts = source.format.scale == E8M0 and find_conversion(plan.chip, source.format.element)
    runs, passes = rows * plan.row_runs, 1 + source.rounding.spans_lines
    vector = RUN * (_CONVERTING if converts else _ROUNDING) * runs / plan.threads / turns
    waits = passes * -(-runs // plan.threads)
    return dataclasses.replace(
        step,
        vector_instructions=step.vector_instructions + vector,
        instructions=step.instructions + vector,
        barriers=step.barriers + passes / turns,
        lines=step.lines + passes * rows * plan.inputs[0].row_bytes / LINE_BYTES / turns,
        exposed_cycles=step.exposed_cycles + waits * estimate.load_cycles(plan.chip) / turns,
    )


def _registers(plan: FewRowsPlan) -> int:
    """About how many registers a lane needs."""
    feeding, sources = plan.feeding, plan.sources.values()
    stage = sum(plan.fragments[x.operand] * x.loads * -(-x.width // 4) for x in sources)
    addresses = sum(plan.fragments[x.operand] * len(x.lane_rows(0)) for x in sources)
    sums = math.prod(plan.fragments.values()) * feeding.instruction.result.count
    terms = sum(
        plan.fragments[name] * feed.terms * feed.layout.count // 2
        for name, feed in plan.feeds.items()
        if feed.is_decoded
    )
    others = _OTHER_REGISTERS * (1 + feeding.decodings)
    # The passes for extreme scales have only one stage, but LLVM keeps up to three sets of sums.
    looping = plan.stages * stage + sums * (2 if feeding.float_block else 1)
    is_banded = any(feed.is_banded for feed in plan.feeds.values())
    most = max(looping, stage + (3 if is_banded else 2) * sums) + addresses + terms + others
    return max(most, _ROUNDING_REGISTERS * bool(plan.a_source))


def _feeding(problem: Matmul, chip: Chip, config: KernelConfig) -> Feeding:
    for name in _STAGED_ONLY:
        if getattr(config, name):
            raise UnsupportedError(f"{name} is given, which the few-rows kernel does not have")
    if problem.clamp or config.clamp or config.reuse or (config.split_k or 1) > 1:
        raise UnsupportedError("the few-rows kernel has no clamp, reuse or split_k")
    if isinstance(problem, RaggedContraction) or config.expand not in (None, "neither"):
        raise UnsupportedError("the few-rows kernel takes no ragged contraction, and no expand")
    for feeding in rank_feedings(problem, chip, config):
        instruction = feeding.instruction
        if instruction.shape[:2] == (EDGE, EDGE) and instruction.accumulator.bits == 32:
            return feeding
    raise UnsupportedError(
        f"instruction is {config.instruction}; the few-rows kernel needs one of 16x16 with a "
        "32-bit accumulator"
    )


def _obstacle(plan: FewRowsPlan) -> str | None:
    """Why no kernel can be built from `plan`."""
    problem = plan.problem
    if plan.tile_n < (least := plan.fragment_rows["b"]):
        return f"columns is {plan.tile_n}, and fold={plan.fold} needs {least} or more"
    if plan.threads > MAX_THREADS:
        return f"a workgroup has {plan.threads} threads, over the limit of {MAX_THREADS}"
    if plan.tile_k % (unit := problem.k_unit):
        return f"its waves take {plan.tile_k} of K in a turn, which is no multiple of {unit}"
    if plan.lds_bytes > plan.chip.lds_bytes:
        return f"it takes {plan.lds_bytes} bytes of LDS, over the limit of {plan.chip.lds_bytes}"
    rows = {"a": plan.tile_m, "b": plan.tile_n}
    spans = [rows[x.operand] * (x.row_bytes + x.size(plan.tile_k)) for x in plan.sources.values()]
    spans += [min(plan.tile_m, problem.m) * plan.output.row_bytes]
    return plan.out_of_reach(*spans, plan.tiles[0] * plan.tile_m)


def _is_sensible(plan: FewRowsPlan) -> bool:
    """Whether the plan is unlikely to spill, and has work for each wave and fragment."""
    lanes_per_simd = -(-plan.waves_k // SIMDS_PER_UNIT) * plan.wave_size
    room = min(_VECTOR_REGISTERS, plan.chip.simd_register_bytes // 4 // lanes_per_simd)
    problem = plan.problem
    has_work = plan.tile_k - plan.wave_k < problem.k and plan.tile_n < 2 * max(problem.n, EDGE)
    return has_work and _registers(plan) <= room and plan.stages * plan.loads <= _COUNTED_LOADS


def _busy(plan: FewRowsPlan) -> int:
    """About how many workgroups have work."""
    if not isinstance(problem := plan.problem, RaggedMatmul):
        return plan.workgroups
    return max(min(problem.m, problem.groups), -(-problem.m // plan.tile_m)) * plan.tiles[1]


def _vector_instructions(plan: FewRowsPlan) -> float:
    feeding, count = plan.feeding, 0.0
    for name, feed in plan.feeds.items():
        elements = plan.fragments[name] * plan.steps * feed.layout.count
        count += elements * estimate.feed_decoding(plan.chip, feed)
        count += elements * estimate.TO_FNUZ / 4 * feeding.is_halved
    sums = math.prod(plan.fragments.values()) * feeding.instruction.result.count
    if feeding.b.stored.has_offset:
        count += plan.fragments["b"] * estimate.SPLITTING + sums
    return count + sums * bool(feeding.float_block)


def _lines(plan: FewRowsPlan, source: LaneSource) -> float:
    """The cache lines fetched for one row. L1 cannot hold all loads, so waves share none."""
    size = min(max(source.size(plan.wave_k), source.width), source.row_bytes)
    spanned = 1 + (size - math.gcd(source.row_bytes, size, LINE_BYTES)) / LINE_BYTES
    return spanned * max(1, plan.problem.k / plan.wave_k)
