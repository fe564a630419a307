"""Lists the plans that a product could have with the staged kernel."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_mxmma._core.formats import F32
from jax_mxmma._core.grouped import RaggedContraction, RaggedMatmul
from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import SIMDS_PER_UNIT, Chip
from jax_mxmma._rocm.hardware.instructions import INSTRUCTIONS
from jax_mxmma._rocm.kernels.feeding import Feeding, find_feeding
from jax_mxmma._rocm.kernels.staged import costs
from jax_mxmma._rocm.kernels.staged.obstacles import obstacle
from jax_mxmma._rocm.kernels.staged.plan import BANK_REGISTERS, Plan

_THREADS = 256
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


def rank_feedings(problem: Matmul, chip: Chip, config: KernelConfig) -> list[Feeding]:
    """Those that `config` allows, best first."""
    wave_size = config.wave_size or chip.wave_sizes[0]
    if wave_size not in chip.wave_sizes:
        raise UnsupportedError(f"wave_size is {wave_size}, which {chip.name} does not have")
    rows = [row for row in INSTRUCTIONS[chip.family] if row.wave_size == wave_size]
    feedings = [feeding for row in rows if (feeding := find_feeding(row, problem))]
    product = f"{problem.a.name} by {'sparse ' * problem.sparse}{problem.b.name} on {chip.name}"
    if config.instruction:
        chosen = [
            feeding for feeding in feedings if feeding.instruction.mnemonic == config.instruction
        ]
    else:
        chosen = [feeding for feeding in feedings if feeding.instruction.accumulator.bits == 32]
    if not chosen:
        known = ", ".join(feeding.instruction.mnemonic for feeding in feedings) or "none"
        culprit = config.instruction or "the instruction table"
        raise UnsupportedError(f"{culprit} cannot multiply {product}; those that can: {known}")
    return sorted(chosen, key=_merit)


def _merit(feeding: Feeding) -> tuple[int, float, int]:
    """Less is better. Unscaled instructions win a tie, as they read no scales."""
    return feeding.expansions, feeding.cycles_per_product, feeding.instruction.block


def tiles(problem: Matmul, chip: Chip, feeding: Feeding, config: KernelConfig) -> list[Tile]:
    """The smallest safe one comes last."""
    largest = chip.largest_tile
    if feeding.expansions:  # Expanded elements need registers too, and float32 the most.
        is_wide = F32 in (problem.a.element, problem.b.element)
        largest = min(largest // 2, 64 * 128 if is_wide else 128 * 128)
    if feeding.float_block:  # Each sum is held twice, and not in accumulation registers.
        largest = min(largest, 64 * 128 if feeding.expansions == 2 else 128 * 128)
    (n, m, _), (rows, _) = feeding.instruction.shape, costs.typical(problem)

    def fit(tile_m: int, tile_n: int) -> tuple[int, int]:
        return (
            config.tile_m or max(m * (config.waves_m or 1), min(tile_m, _ceil2(rows))),
            config.tile_n or max(n * (config.waves_n or 1), min(tile_n, _ceil2(problem.n))),
        )

    safe = dict.fromkeys(fit(*size) for size in _TILES if math.prod(size) <= largest)
    others = dict.fromkeys(fit(*size) for size in _TILES + _WIDE_TILES if fit(*size) not in safe)
    return [Tile(*size, size in safe) for size in others | safe]


def fill(
    problem: Matmul, chip: Chip, feeding: Feeding, config: KernelConfig, tile_m: int, tile_n: int
) -> Plan:
    """Completes a plan around one tile."""
    n, m, _ = feeding.instruction.shape
    waves_k = config.waves_k or 1
    waves = max(1, _THREADS // feeding.instruction.wave_size // waves_k)
    # Waves take about square parts, but leave no two to expand the same weights.
    is_split = (
        tile_m >= max(2 * m, tile_n // 2) and not feeding.a.is_expanded < feeding.b.is_expanded
    )
    waves_m = config.waves_m or max(1, min(tile_m // m, max(1 + is_split, waves * n // tile_n)))
    waves_n = config.waves_n or max(1, min(waves // waves_m, tile_n // n))
    # A row of the wider operand is a 128-byte cache line; of the weights, if they dominate. But no
    # swizzle keeps longer rows of FP6 clear of bank conflicts.
    bits = max(feeding.a.element.bits, feeding.b.element.bits)
    if tile_m == 16 and not feeding.a.is_expanded and feeding.a.element.bits != 6:
        bits = problem.b.element.bits
    _, depth = costs.typical(problem)
    line = min(1024 // _ceil2(bits), _ceil2(depth))
    tile_k = config.tile_k or max(line, feeding.smallest_tile_k * waves_k)
    split_k = min(config.split_k or 1, -(-problem.k // tile_k))
    plan = Plan(
        problem, chip, feeding, tile_m, tile_n, tile_k, waves_m, waves_n, config.stages or 2,
        split_k, problem.clamp or bool(config.clamp), bool(config.reuse), waves_k,
    )  # fmt: skip
    may_have_one_stage = not config.stages and not chip.loads_to_lds
    return dataclasses.replace(plan, stages=1) if may_have_one_stage and obstacle(plan) else plan


def plans(
    problem: Matmul, chip: Chip, feeding: Feeding, config: KernelConfig, tile: Tile
) -> list[Plan]:
    """Those with this tile: the usual one, and others with other waves or more of K in flight."""
    usual = fill(problem, chip, feeding, config, tile.m, tile.n)
    if obstacle(usual):
        return []
    layouts = [usual, *_with_other_waves(usual, config)]
    found = [x for x in layouts if (x is usual and tile.is_safe) or _has_room(x)]
    return found + [x for each in found for x in _deeper(each, config) if _is_modest(x, each)]


def _with_other_waves(plan: Plan, config: KernelConfig) -> Iterator[Plan]:
    feeding, chip = plan.feeding, plan.chip
    if config.waves_m or config.waves_n or config.waves_k:
        return
    if feeding.expansions or feeding.is_halved:
        if plan.waves == SIMDS_PER_UNIT:  # One wave's vector work runs beside another's products.
            yield dataclasses.replace(plan, waves_n=2 * plan.waves_n)
    # A wave with a larger part of the result reads less of LDS for each product.
    elif plan.tile_m < 64 or not plan.loads_to_lds:
        return
    elif chip.loads_tensors and not feeding.float_block:
        feedings = rank_feedings(plan.problem, chip, config)
        peers = [x for x in feedings if _merit(x) == _merit(feeding)]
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


def _deeper(plan: Plan, config: KernelConfig) -> Iterator[Plan]:
    """With more of K in flight: tiles twice as long, or more of them."""
    depth = costs.typical(plan.problem)[1] // plan.split_k
    if config.stages:
        counts: tuple[int, ...] = (config.stages,)
    else:
        counts = (2, 3, 4) if plan.loads_to_lds else (2, 1)
    for tile_k in [plan.tile_k, 2 * plan.tile_k] if _may_lengthen(plan, config) else [plan.tile_k]:
        for stages in counts:
            if (tile_k, stages) != (plan.tile_k, plan.stages) and depth > 2 * stages * tile_k:
                yield dataclasses.replace(plan, tile_k=tile_k, stages=stages)


def _has_room(plan: Plan) -> bool:
    """Whether it can be built, with registers to spare."""
    most = min(_MOST_REGISTERS, plan.lane_registers * 3 // 4)
    if plan.chip.loads_tensors and not (plan.problem.sparse and plan.feeding.expansions):
        most = plan.lane_registers * 7 // 8
    elif plan.feeding.is_halved and plan.waves > SIMDS_PER_UNIT and not plan.problem.sparse:
        most = _MOST_WITH_FNUZ
    bits = plan.tile_m * plan.problem.a.element.bits + plan.tile_n * plan.problem.b.element.bits
    least_lds = plan.stages * plan.tile_k * bits // 8 // (1 + plan.problem.sparse)
    if plan.accumulator_registers > most or least_lds > plan.chip.lds_bytes:
        return False  # Without working out its streams, which takes far longer.
    return not obstacle(plan) and costs.registers(plan) <= most


def _is_modest(deeper: Plan, plan: Plan) -> bool:
    """Whether that variant of `plan` has room, and a loop that compiles quickly."""
    if not _has_room(deeper) or deeper.stages * costs.step(deeper).instructions > _LONGEST_LOOP:
        return False
    # Past gfx1250's first bank of registers, LLVM spills from long loops of tensor loads.
    has_bank = deeper.vacates_first_bank or not deeper.changes_banks
    is_short = deeper.tile_k == plan.tile_k and deeper.stages <= 3 and has_bank
    return is_short or not deeper.loads_to_lds or costs.registers(deeper) <= _MOST_REGISTERS


def splits(plan: Plan, config: KernelConfig) -> list[int]:
    """Those that give every unit one workgroup, or a few, if it would otherwise have none."""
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


def _ceil2(size: int) -> int:
    return 1 << (size - 1).bit_length()
