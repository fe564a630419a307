"""Lists the plans that a product could have with the staged kernel, by their estimated times."""

import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_mxmma._core.formats import F32
from jax_mxmma._core.grouped import RaggedContraction, RaggedMatmul
from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._core.products import Matmul
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import MAX_THREADS, SIMDS_PER_UNIT, Chip, find_chip
from jax_mxmma._rocm.kernels import estimate
from jax_mxmma._rocm.kernels.feeding import Feeding, rank_feedings
from jax_mxmma._rocm.kernels.staged import costs
from jax_mxmma._rocm.kernels.staged.plan import BANK_REGISTERS, Plan

_THREADS = 256
_ONE_TILE = 64  # Up to so many rows share a tile if they can, so that each weight is read once.
_TILES = (
    (256, 256), (128, 256), (256, 128), (128, 128), (64, 128), (128, 64), (64, 64),
    (32, 64), (64, 32), (32, 32),
)  # fmt: skip
_WIDE_TILES = ((64, 256), (32, 256), (32, 128))
_MAX_TILE_K, _MOST_PARTS = 1024, 64
# What a plan may take, well short of spilling, unless it is the usual one of a safe tile.
_MOST_REGISTERS, _LONGEST_LOOP = 200, 1200
_MOST_WITH_FNUZ = 270  # These loops take about 40 fewer than `costs.registers` says.


class Tile(NamedTuple):
    m: int
    n: int
    is_safe: bool  # Whether its usual plan is known not to spill, whatever the types.


class StagedChoice(Plan):
    route = "staged"

    @property
    def config(self) -> KernelConfig:
        return KernelConfig(
            instruction=self.feeding.instruction.mnemonic, wave_size=self.wave_size,
            tile_m=self.tile_m, tile_n=self.tile_n, tile_k=self.tile_k, stages=self.stages,
            waves_m=self.waves_m, waves_n=self.waves_n, waves_k=self.waves_k, split_k=self.split_k,
            clamp=self.clamp, reuse=self.reuse, expand="neither", few_rows=False,
        )  # fmt: skip

    @property
    def launch(self) -> estimate.Launch:
        return costs.launch(self, self.split_k)

    @property
    def microseconds(self) -> float:
        return costs.microseconds(self, self.split_k)

    def kernel(self) -> Kernel:
        from jax_mxmma._rocm.kernels.staged.kernel import generate  # It needs the `rocm` extra.

        return generate(self)


def make_plan(
    problem: Matmul, chip: str | Chip, config: KernelConfig | None = None
) -> StagedChoice:
    return _best(problem, find_chip(chip), config or KernelConfig())


@functools.lru_cache(maxsize=256)
def _best(problem: Matmul, chip: Chip, config: KernelConfig) -> StagedChoice:
    return next(list_plans(problem, chip, config))


def list_plans(
    problem: Matmul, chip: str | Chip, config: KernelConfig | None = None
) -> Iterator[StagedChoice]:
    """The plans that `config` allows, the one with the least estimated time first."""
    chip, config = find_chip(chip), config or KernelConfig()
    best, *others = rank_feedings(problem, chip, config)
    # FP8 that is decoded instead gets half the `tile_k`, so it may still fit in LDS.
    feedings = [best, *[x for x in others if x.decodings and best.is_halved][:1]]
    rows = estimate.typical(problem)[0]
    for feeding, least_m in itertools.product(feedings, [rows, 0] if rows <= _ONE_TILE else [0]):
        tiles = _tiles(problem, chip, feeding, config)
        plans = _best_first(problem, chip, feeding, config, [x for x in tiles if x.m >= least_m])
        if first := next(plans, None):
            return itertools.chain([first], plans)
    given = f" with {config}" if str(config) else ""
    reason = _obstacle(_fill(problem, chip, feeding, config, tiles[-1].m, tiles[-1].n))
    raise UnsupportedError(f"no kernel for {chip.name}{given}: {reason}")


def _best_first(
    problem: Matmul, chip: Chip, feeding: Feeding, config: KernelConfig, tiles: list[Tile]
) -> Iterator[StagedChoice]:
    """A tile's plans are made only once those in hand are slower than its best could be."""
    bounds = {x: costs.least_microseconds(problem, chip, feeding, x.m, x.n) for x in tiles}
    ready: list[tuple[float, int, StagedChoice, int]] = []
    order = itertools.count()

    def add(plan: StagedChoice, split_k: int) -> None:
        heapq.heappush(ready, (costs.microseconds(plan, split_k), next(order), plan, split_k))

    def within(limit: float) -> Iterator[StagedChoice]:
        while ready and ready[0][0] <= limit:
            *_, plan, split_k = heapq.heappop(ready)
            if split_k == plan.split_k:
                yield plan
            elif not _obstacle(split := dataclasses.replace(plan, split_k=split_k)):
                add(split, split_k)  # Its estimate was that of the whole plan's loop.

    for tile in sorted(tiles, key=bounds.__getitem__):
        yield from within(bounds[tile])
        for plan in _plans(problem, chip, feeding, config, tile):
            for split_k in _splits(plan, config):
                add(plan, split_k)
    yield from within(math.inf)


def _tiles(problem: Matmul, chip: Chip, feeding: Feeding, config: KernelConfig) -> list[Tile]:
    """The tiles that are worth a try. The smallest safe one comes last."""
    largest = chip.largest_tile
    if feeding.decodings:  # Decoded elements need registers too, and float32 the most.
        is_wide = F32 in (problem.a.element, problem.b.element)
        largest = min(largest // 2, 64 * 128 if is_wide else 128 * 128)
    if feeding.float_block:  # Each sum is held twice, and not in accumulation registers.
        is_tight = feeding.decodings == 2 or problem.b.has_offset
        largest = min(largest, 64 * 128 if is_tight else 128 * 128)
    (n, m, _), (rows, _) = feeding.instruction.shape, estimate.typical(problem)

    def fit(tile_m: int, tile_n: int) -> tuple[int, int]:
        return (
            config.tile_m or max(m * (config.waves_m or 1), min(tile_m, _ceil2(rows))),
            config.tile_n or max(n * (config.waves_n or 1), min(tile_n, _ceil2(problem.n))),
        )

    safe = dict.fromkeys(fit(*size) for size in _TILES if math.prod(size) <= largest)
    others = dict.fromkeys(fit(*size) for size in _TILES + _WIDE_TILES if fit(*size) not in safe)
    return [Tile(*size, size in safe) for size in others | safe]


def _fill(
    problem: Matmul, chip: Chip, feeding: Feeding, config: KernelConfig, tile_m: int, tile_n: int
) -> StagedChoice:
    """Completes a plan around one tile."""
    n, m, _ = feeding.instruction.shape
    waves_k = config.waves_k or 1
    waves = max(1, _THREADS // feeding.instruction.wave_size // waves_k)
    # Waves take about square parts, but leave no two to decode the same weights.
    is_split = tile_m >= max(2 * m, tile_n // 2) and not feeding.a.is_decoded < feeding.b.is_decoded
    waves_m = config.waves_m or max(1, min(tile_m // m, max(1 + is_split, waves * n // tile_n)))
    waves_n = config.waves_n or max(1, min(waves // waves_m, tile_n // n))
    # A row of the wider operand is a 128-byte cache line; of the weights, if they dominate. But no
    # swizzle keeps longer rows of FP6 clear of bank conflicts.
    bits = max(feeding.a.element.bits, feeding.b.element.bits)
    if tile_m == 16 and not feeding.a.is_decoded and feeding.a.element.bits != 6:
        bits = problem.b.element.bits
    _, depth = estimate.typical(problem)
    line = min(1024 // _ceil2(bits), _ceil2(depth))
    tile_k = config.tile_k or max(line, feeding.smallest_tile_k * waves_k)
    split_k = min(config.split_k or 1, -(-problem.k // tile_k))
    plan = StagedChoice(
        problem=problem, chip=chip, feeding=feeding, tile_m=tile_m, tile_n=tile_n, tile_k=tile_k,
        waves_m=waves_m, waves_n=waves_n, waves_k=waves_k, stages=config.stages or 2,
        split_k=split_k, clamp=problem.clamp or bool(config.clamp), reuse=bool(config.reuse),
    )  # fmt: skip
    may_have_one_stage = not config.stages and not chip.loads_to_lds
    return dataclasses.replace(plan, stages=1) if may_have_one_stage and _obstacle(plan) else plan


def _plans(
    problem: Matmul, chip: Chip, feeding: Feeding, config: KernelConfig, tile: Tile
) -> list[StagedChoice]:
    """The usual plan with this tile, and variants with other waves or more of K in flight."""
    usual = _fill(problem, chip, feeding, config, tile.m, tile.n)
    if _obstacle(usual):
        return []
    layouts = [usual, *_with_other_waves(usual, config)]
    found = [x for x in layouts if (x is usual and tile.is_safe) or _has_room(x)]
    return found + [x for each in found for x in _deeper(each, config) if _is_modest(x, each)]


def _with_other_waves(plan: StagedChoice, config: KernelConfig) -> Iterator[StagedChoice]:
    feeding, chip = plan.feeding, plan.chip
    if config.waves_m or config.waves_n or config.waves_k:
        return
    if feeding.decodings or feeding.is_halved:
        if plan.waves == SIMDS_PER_UNIT:  # One wave's vector work runs beside another's products.
            yield dataclasses.replace(plan, waves_n=2 * plan.waves_n)
    # A wave with a larger part of the result reads less of LDS for each product.
    elif plan.tile_m < 64 or not plan.loads_to_lds:
        return
    elif chip.loads_tensors and not feeding.float_block:
        feedings = rank_feedings(plan.problem, chip, config)
        peers = [x for x in feedings if x.merit == feeding.merit]
        widest = max(peers, key=lambda x: x.instruction.shape[0])
        four = dataclasses.replace(plan, feeding=widest, waves_m=2, waves_n=2)
        # LLVM may fill the first bank with exactly so many sums, and spill what scales need there.
        fills_bank = four.accumulator_registers == BANK_REGISTERS and not four.vacates_first_bank
        if not (fills_bank and widest.instruction.scale):
            yield four
    elif plan.waves_m > 1 and _may_lengthen(plan, config) and plan.problem.k > 8 * plan.tile_k:
        yield dataclasses.replace(
            plan, waves_m=plan.waves_m // 2, waves_k=2, tile_k=2 * plan.tile_k
        )


def _may_lengthen(plan: Plan, config: KernelConfig) -> bool:
    # No swizzle keeps longer rows of FP6 clear of bank conflicts. Saturation shows K's order.
    has_fp6 = any(feed.format.element.bits == 6 for feed in plan.feeds.values())
    is_fixed = config.tile_k or has_fp6 or plan.clamp or plan.waves_k > 1
    return not is_fixed and 2 * plan.tile_k <= _MAX_TILE_K and plan.split_k <= plan.tiles[2] // 2


def _deeper(plan: StagedChoice, config: KernelConfig) -> Iterator[StagedChoice]:
    """Variants of `plan` with more of K in flight: tiles twice as long, or more of them."""
    depth = estimate.typical(plan.problem)[1] // plan.split_k
    if config.stages:
        counts: tuple[int, ...] = (config.stages,)
    else:
        counts = (2, 3, 4) if plan.loads_to_lds else (2, 1)
    for tile_k in [plan.tile_k, 2 * plan.tile_k] if _may_lengthen(plan, config) else [plan.tile_k]:
        for stages in counts:
            if (tile_k, stages) != (plan.tile_k, plan.stages) and depth > 2 * stages * tile_k:
                yield dataclasses.replace(plan, tile_k=tile_k, stages=stages)


def _has_room(plan: Plan) -> bool:
    """Whether the plan can be built, with registers to spare."""
    most = min(_MOST_REGISTERS, plan.lane_registers * 3 // 4)
    if plan.chip.loads_tensors and not (plan.problem.sparse and plan.feeding.decodings):
        most = plan.lane_registers * (5 if plan.feeding.b.has_integer_groups else 7) // 8
    elif plan.feeding.is_halved and plan.waves > SIMDS_PER_UNIT and not plan.problem.sparse:
        most = _MOST_WITH_FNUZ
    bits = plan.tile_m * plan.problem.a.element.bits + plan.tile_n * plan.problem.b.element.bits
    least_lds = plan.stages * plan.tile_k * bits // 8 // (1 + plan.problem.sparse)
    if plan.accumulator_registers > most or least_lds > plan.chip.lds_bytes:
        return False  # Without working out its channels, which takes far longer.
    return not _obstacle(plan) and costs.registers(plan) <= most


def _is_modest(deeper: Plan, plan: Plan) -> bool:
    """Whether `deeper`, a variant of `plan`, has room and a loop that compiles quickly."""
    if not _has_room(deeper) or deeper.stages * costs.step(deeper).instructions > _LONGEST_LOOP:
        return False
    # Past gfx1250's first bank of registers, LLVM spills from long loops of tensor loads.
    has_bank = deeper.vacates_first_bank or not deeper.changes_banks
    is_short = deeper.tile_k == plan.tile_k and deeper.stages <= 3 and has_bank
    return is_short or not deeper.loads_to_lds or costs.registers(deeper) <= _MOST_REGISTERS


def _splits(plan: Plan, config: KernelConfig) -> list[int]:
    """The splits of K that give every unit a workgroup or a few, if it would have none."""
    # Ragged products have enough tiles, and their partial sums would take several launches.
    is_ragged = isinstance(plan.problem, RaggedMatmul | RaggedContraction)
    units, steps = plan.chip.units, plan.tiles[2]
    if config.split_k or plan.clamp or is_ragged or plan.workgroups >= units:
        return [plan.split_k]
    # A part of fewer than 512 elements would spend longer on its partial sums.
    most = min(plan.problem.k // 512, steps, _MOST_PARTS)
    counts = {max(1, min(most, int(each * units / plan.workgroups))) for each in (0, 0.5, 1, 2, 4)}
    # Fewer parts may be no longer.
    return sorted({-(-steps // -(-steps // count)) for count in counts})


def _obstacle(plan: Plan) -> str | None:
    """Why no kernel can be built from `plan`."""
    problem, chip, instruction = plan.problem, plan.chip, plan.feeding.instruction
    name = instruction.mnemonic
    if plan.clamp and not instruction.can_clamp:
        return f"{name} cannot clamp"
    if plan.clamp and plan.split_k > 1:
        return "clamp needs split_k=1"
    if plan.waves_k.bit_count() > 1:
        return f"waves_k is {plan.waves_k}, and the staged kernel needs a power of two"
    if plan.waves_k > 1 and (plan.clamp or instruction.accumulator.bits < 32):
        return "clamp and 16-bit accumulators need waves_k=1"
    if isinstance(problem, RaggedContraction) and plan.split_k > 1:
        return "a ragged contraction needs split_k=1"
    if plan.reuse and (plan.feeding.decodings or not instruction.can_reuse):
        return f"{name} takes no reuse hints for these types"
    if plan.tile_k < (least := plan.feeding.smallest_tile_k * plan.waves_k):
        shared = f" with waves_k={plan.waves_k}" * (plan.waves_k > 1)
        return f"tile_k is {plan.tile_k}, and {name} needs {least} or more{shared}"
    if 0 in plan.fragments:
        part = f"{plan.tile_m // plan.waves_m}x{plan.tile_n // plan.waves_n}"
        return f"a wave's part of the tile is {part}, less than one {name}"
    if plan.threads > MAX_THREADS:
        return f"a workgroup has {plan.threads} threads, over the limit of {MAX_THREADS}"
    if plan.accumulator_registers > plan.lane_registers // 2:
        count = plan.accumulator_registers
        return f"accumulators take {count} registers, over half of a lane's {plan.lane_registers}"
    if chip.loads_to_lds and plan.stages < 2:
        return "loads straight to LDS need two stages or more"
    if plan.lds_bytes > chip.lds_bytes:
        return f"tiles take {plan.lds_bytes} bytes of LDS, over the limit of {chip.lds_bytes}"
    rows = {"a": min(plan.tile_m, problem.m), "b": min(plan.tile_n, problem.n)}
    spans = [rows[x.operand] * problem.inputs[x.input].row_bytes for x in plan.channels.values()]
    spans.append(min(instruction.shape[1], problem.m) * problem.n * plan.out.bits // 8)
    return plan.out_of_reach(*spans, (plan.tiles[0] - 1) * plan.tile_m + 1, problem.m)


def _ceil2(size: int) -> int:
    return 1 << (size - 1).bit_length()
