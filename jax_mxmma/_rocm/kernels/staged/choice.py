"""Ranks the staged kernel's plans for a product by their estimated times."""

import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Iterator

from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import Chip, find_chip
from jax_mxmma._rocm.kernels.feeding import Feeding
from jax_mxmma._rocm.kernels.staged import candidates as listing
from jax_mxmma._rocm.kernels.staged import costs
from jax_mxmma._rocm.kernels.staged.candidates import Tile, rank_feedings
from jax_mxmma._rocm.kernels.staged.obstacles import obstacle
from jax_mxmma._rocm.kernels.staged.plan import Plan

_ONE_TILE = 64  # Up to so many rows share a tile if they can, so that each weight is read once.


def config_of(plan: Plan) -> KernelConfig:
    names = [field.name for field in dataclasses.fields(KernelConfig)]
    fields = {name: getattr(plan, name) for name in names if hasattr(plan, name)}
    return KernelConfig(
        instruction=plan.feeding.instruction.mnemonic, expand="neither", few_rows=False, **fields
    )


def make_plan(problem: Matmul, chip: str | Chip, config: KernelConfig | None = None) -> Plan:
    return _best(problem, find_chip(chip), config or KernelConfig())


@functools.lru_cache(maxsize=256)
def _best(problem: Matmul, chip: Chip, config: KernelConfig) -> Plan:
    return next(rank(problem, chip, config))


def rank(problem: Matmul, chip: str | Chip, config: KernelConfig | None = None) -> Iterator[Plan]:
    """The plans that `config` allows, the one with the least estimated time first."""
    chip, config = find_chip(chip), config or KernelConfig()
    best, *others = rank_feedings(problem, chip, config)
    # FP8 that is expanded instead gets half the `tile_k`, so it may still fit in LDS.
    feedings = [best, *[x for x in others if x.expansions and best.is_halved][:1]]
    rows = costs.typical(problem)[0]
    for feeding, least_m in itertools.product(feedings, [rows, 0] if rows <= _ONE_TILE else [0]):
        tiles = listing.tiles(problem, chip, feeding, config)
        plans = _best_first(problem, chip, feeding, config, [x for x in tiles if x.m >= least_m])
        if first := next(plans, None):
            return itertools.chain([first], plans)
    given = f" with {config}" if str(config) else ""
    reason = obstacle(listing.fill(problem, chip, feeding, config, tiles[-1].m, tiles[-1].n))
    raise UnsupportedError(f"no kernel for {chip.name}{given}: {reason}")


def _best_first(
    problem: Matmul, chip: Chip, feeding: Feeding, config: KernelConfig, tiles: list[Tile]
) -> Iterator[Plan]:
    """A tile's plans are made only once those in hand are slower than its best could be."""
    bounds = {x: costs.least_microseconds(problem, chip, feeding, x.m, x.n) for x in tiles}
    ready: list[tuple[float, int, Plan, int]] = []
    order = itertools.count()

    def add(plan: Plan, split_k: int) -> None:
        heapq.heappush(ready, (costs.microseconds(plan, split_k), next(order), plan, split_k))

    def within(limit: float) -> Iterator[Plan]:
        while ready and ready[0][0] <= limit:
            *_, plan, split_k = heapq.heappop(ready)
            if split_k == plan.split_k:
                yield plan
            elif not obstacle(split := dataclasses.replace(plan, split_k=split_k)):
                add(split, split_k)  # Its estimate was that of the whole plan's loop.

    for tile in sorted(tiles, key=bounds.__getitem__):
        yield from within(bounds[tile])
        for plan in listing.plans(problem, chip, feeding, config, tile):
            for split_k in listing.splits(plan, config):
                add(plan, split_k)
    yield from within(math.inf)
