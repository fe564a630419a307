"""Lists the plans that a product could have with the staged kernel, by their estimated times."""

import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Iterator

from jax_mxmma._core.grouped import RaggedContraction, RaggedMatmul
from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._core.products import Matmul
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import SIMDS_PER_UNIT, Chip, find_chip
from jax_mxmma._rocm.kernels import estimate
from jax_mxmma._rocm.kernels.feeding import Feeding, rank_feedings
from jax_mxmma._rocm.kernels.staged import costs
from jax_mxmma._rocm.kernels.staged.limits import has_room, is_compact, obstacle
from jax_mxmma._rocm.kernels.staged.plan import Plan, ceil2
from jax_mxmma._rocm.kernels.staged.tiles import ONE_TILE, Tile, list_tiles

_THREADS = 256
_LEAST_TURNS = 3  # With fewer, a loop would mostly wait for its first tile.
_MAX_TILE_K, _MOST_PARTS = 1024, 64
_LONGEST_LOOP, _LONGEST_FITTED = 1200, 3000  # In instructions, so that it compiles quickly.
_TIE = 1.02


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

    @property
    def simd_waves(self) -> int:
        """Two, if the estimate counts on a second workgroup. LLVM would take a few too many."""
        is_shared = self.launch.together * self.waves > SIMDS_PER_UNIT
        return max(super().simd_waves, 1 + is_shared)

    @property
    def pressure(self) -> float:
        """About what share of its registers it needs."""
        return costs.registers(self) / self.registers_for(self.simd_waves)

    def kernel(self) -> Kernel:
        from jax_mxmma._rocm.kernels.staged.kernel import generate  # It needs the `rocm` extra.

        return generate(self)


def make_plan(
    problem: Matmul, chip: str | Chip, config: KernelConfig | None = None
) -> StagedChoice:
    return _best(problem, find_chip(chip), config or KernelConfig())


@functools.lru_cache(maxsize=256)
def _best(problem: Matmul, chip: Chip, config: KernelConfig) -> StagedChoice:
    """Of plans that the estimate cannot tell apart, the one that uses most units and least LDS."""
    plans = list_plans(problem, chip, config)
    first = next(plans)
    limit = _TIE * first.microseconds
    tied = [first, *itertools.takewhile(lambda x: x.microseconds <= limit, plans)]
    return min(tied, key=lambda x: _preference(x.launch))


def _preference(launch: estimate.Launch) -> tuple[int, float]:
    idle = max(0, launch.chip.units - launch.workgroups)
    return idle, launch.workgroups * launch.steps * launch.step.lds_cycles


def list_plans(
    problem: Matmul, chip: str | Chip, config: KernelConfig | None = None
) -> Iterator[StagedChoice]:
    """The plans that `config` allows, the one with the least estimated time first."""
    chip, config = find_chip(chip), config or KernelConfig()
    best, *others = rank_feedings(problem, chip, config)
    # FP8 that is decoded instead gets half the `tile_k`, so it may still fit in LDS.
    feedings = [best, *[x for x in others if x.decodings and best.is_halved][:1]]
    rows = estimate.typical(problem)[0]
    for feeding, least_m in itertools.product(feedings, [rows, 0] if rows <= ONE_TILE else [0]):
        tiles = list_tiles(problem, chip, feeding, config)
        plans = _best_first(problem, chip, feeding, config, [x for x in tiles if x.m >= least_m])
        if first := next(plans, None):
            return itertools.chain([first], plans)
    given = f" with {config}" if str(config) else ""
    reason = obstacle(_fill(problem, chip, feeding, config, tiles[-1].m, tiles[-1].n))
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
            elif not obstacle(split := dataclasses.replace(plan, split_k=split_k)):
                add(split, split_k)  # Its estimate was that of the whole plan's loop.

    for tile in sorted(tiles, key=bounds.__getitem__):
        yield from within(bounds[tile])
        for plan in _plans(problem, chip, feeding, config, tile):
            for split_k in _splits(plan, config):
                add(plan, split_k)
    yield from within(math.inf)


def _fill(
    problem: Matmul, chip: Chip, feeding: Feeding, config: KernelConfig, tile_m: int, tile_n: int
) -> StagedChoice:
    """Completes a plan around one tile."""
    n, m, _ = feeding.instruction.shape
    waves_k = config.waves_k or 1
    waves = max(1, _THREADS // feeding.instruction.wave_size // waves_k)
    # Waves take about square parts, but leave no two to decode the same weights.
    is_split = tile_m >= max(2 * m, tile_n // 2) and not feeding.a.is_decoded < feeding.b.is_decoded
    waves_m = max(1 + is_split, waves * n // ceil2(tile_n))
    waves_m = config.waves_m or math.gcd(waves_m, max(1, tile_m // m))
    waves_n = config.waves_n or math.gcd(max(1, waves // waves_m), max(1, tile_n // n))
    # A row of the wider operand is a 128-byte cache line; of the weights, if they dominate. But no
    # swizzle keeps longer rows of FP6 clear of bank conflicts.
    bits = max(feeding.a.element.bits, feeding.b.element.bits)
    if tile_m == 16 and not feeding.a.is_decoded and feeding.a.element.bits != 6:
        bits = problem.b.element.bits
    _, depth = estimate.typical(problem)
    line = min(1024 // ceil2(bits), ceil2(depth))
    tile_k = config.tile_k or max(line, feeding.smallest_tile_k * waves_k)
    split_k = min(config.split_k or 1, -(-problem.k // tile_k))
    plan = StagedChoice(
        problem=problem, chip=chip, feeding=feeding, tile_m=tile_m, tile_n=tile_n, tile_k=tile_k,
        waves_m=waves_m, waves_n=waves_n, waves_k=waves_k, stages=config.stages or 2,
        split_k=split_k, clamp=problem.clamp or bool(config.clamp), reuse=bool(config.reuse),
    )  # fmt: skip
    may_have_one_stage = not config.stages and not chip.loads_to_lds
    return dataclasses.replace(plan, stages=1) if may_have_one_stage and obstacle(plan) else plan


def _plans(
    problem: Matmul, chip: Chip, feeding: Feeding, config: KernelConfig, tile: Tile
) -> list[StagedChoice]:
    """The usual plan with this tile, and variants with other waves or more of K in flight."""
    usual = _fill(problem, chip, feeding, config, tile.m, tile.n)
    found = []
    if not obstacle(usual):
        layouts = [usual, *_with_other_waves(usual, config)]
        found = [x for x in layouts if (x is usual and tile.is_safe) or has_room(x)]
        found += [
            x for each in found for x in _deeper(each, config) if is_compact(x, _LONGEST_LOOP)
        ]
    if tile.is_fitted:
        found += [
            x for x in _dividing_k(usual) if x not in found and is_compact(x, _LONGEST_FITTED)
        ]
    return found


def _dividing_k(plan: StagedChoice) -> Iterator[StagedChoice]:
    """Variants whose waves also divide K, so that fewer read and decode the same elements."""
    chip, feeding, depth = plan.chip, plan.feeding, estimate.typical(plan.problem)[1]
    a, b = (
        x.format.element.bits / 16 + estimate.feed_decoding(chip, x) for x in (feeding.a, feeding.b)
    )
    counts = (2, 3, 4) if chip.loads_to_lds or chip.loads_tensors else (1, 2, 3, 4)
    for waves, waves_k in itertools.product((4, 8), (1, 2, 4, 8)):
        across = waves // waves_k
        grids = [(m, across // m) for m in (1, 2, 4, 8) if m <= across]
        grids = [(m, n) for m, n in grids if plan.tile_m % (16 * m) == plan.tile_n % (16 * n) == 0]
        if not grids:
            continue
        m, n = min(grids, key=lambda x: a * plan.tile_m / x[0] + b * plan.tile_n / x[1])
        least = max(plan.tile_k, feeding.smallest_tile_k * waves_k)
        for tile_k, stages in itertools.product((least, 2 * least), counts):
            if tile_k <= _MAX_TILE_K and depth >= max(_LEAST_TURNS, stages) * tile_k:
                yield dataclasses.replace(
                    plan, waves_m=m, waves_n=n, waves_k=waves_k, tile_k=tile_k, stages=stages
                )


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
        yield dataclasses.replace(plan, feeding=widest, waves_m=2, waves_n=2)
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
        counts = (2, 3, 4) if plan.loads_to_lds else (2, 1, 3)
    for tile_k in [plan.tile_k, 2 * plan.tile_k] if _may_lengthen(plan, config) else [plan.tile_k]:
        for stages in counts:
            if (tile_k, stages) != (plan.tile_k, plan.stages) and depth > 2 * stages * tile_k:
                yield dataclasses.replace(plan, tile_k=tile_k, stages=stages)


def _splits(plan: Plan, config: KernelConfig) -> list[int]:
    """The splits of K that give every unit a workgroup or a few, if it would have none."""
    # Ragged products have enough tiles, and their partial sums would take several launches.
    is_ragged = isinstance(plan.problem, RaggedMatmul | RaggedContraction)
    units, steps = plan.chip.units, plan.tiles[2]
    if config.split_k or plan.clamp or is_ragged or plan.workgroups >= units:
        return [plan.split_k]
    # A part of fewer than 512 elements would spend longer on its partial sums.
    most = min(plan.problem.k // 512, steps // plan.waves_k, _MOST_PARTS)
    counts = {max(1, min(most, int(each * units / plan.workgroups))) for each in (0, 0.5, 1, 2, 4)}
    # Fewer parts may be no longer.
    return sorted({-(-steps // -(-steps // count)) for count in counts})
