"""The sizes of tile that are worth a try for a product."""

import dataclasses
import math
from typing import NamedTuple

from jax_mxmma._core.formats import F32
from jax_mxmma._core.grouped import RaggedContraction
from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import Chip
from jax_mxmma._rocm.kernels import estimate
from jax_mxmma._rocm.kernels.feeding import Feeding
from jax_mxmma._rocm.kernels.staged import costs
from jax_mxmma._rocm.kernels.staged.plan import ceil2

ONE_TILE = 64  # Up to so many rows share a tile if they can, so that each weight is read once.
_TILES = (
    (256, 256), (128, 256), (256, 128), (128, 128), (64, 128), (128, 64), (64, 64),
    (32, 64), (64, 32), (32, 32),
)  # fmt: skip
_WIDE_TILES = ((64, 256), (32, 256), (32, 128))
_SOME_ROWS = 1024  # Up to so many, each unit has few tiles, so their size is fitted to the shape.
_EDGES = (32, 48, 64, 80, 96, 112, 128, 160, 192, 256)
_MOST_FITTED = 16
_NEAR = 1.2  # A fitted tile's rough time is within this factor of the best.


class Tile(NamedTuple):
    m: int
    n: int
    is_safe: bool  # Whether its usual plan is known not to spill, whatever the types.
    is_fitted: bool = False  # Whether it suits the shape, so that more plans are worth a try.


def list_tiles(problem: Matmul, chip: Chip, feeding: Feeding, config: KernelConfig) -> list[Tile]:
    """The smallest safe one comes last."""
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
            config.tile_m or max(m * (config.waves_m or 1), min(tile_m, ceil2(rows))),
            config.tile_n or max(n * (config.waves_n or 1), min(tile_n, ceil2(problem.n))),
        )

    safe = dict.fromkeys(fit(*size) for size in _TILES if math.prod(size) <= largest)
    fitted = _fitted_sizes(problem, chip, feeding, config)
    sizes = [*fitted, *(fit(*size) for size in _TILES + _WIDE_TILES)]
    others = dict.fromkeys(size for size in sizes if size not in safe)
    return [Tile(m, n, (m, n) in safe, (m, n) in fitted) for m, n in others | safe]


def _fitted_sizes(
    problem: Matmul, chip: Chip, feeding: Feeding, config: KernelConfig
) -> list[tuple[int, int]]:
    """The tiles that deal a product of middling size most evenly to the chip's units."""
    rows, depth = estimate.typical(problem)
    is_free = dataclasses.replace(config, few_rows=None, expand=None) == KernelConfig()
    is_plain = not (problem.sparse or problem.clamp or isinstance(problem, RaggedContraction))
    is_light = all(
        x.terms == 1 and x.format.element.bits != 6 and not x.stored.zero
        for x in (feeding.a, feeding.b)
    )
    if not (is_free and is_plain and is_light and 16 < rows <= _SOME_ROWS and depth >= 512):
        return []
    heights = [m for m in _EDGES if m < rows + 16 and (m >= rows or rows > ONE_TILE)]
    widths = [n for n in _EDGES if n < problem.n + 16]
    sizes = [(m, n) for m in heights for n in widths if m * n <= chip.largest_tile]
    rough = {size: costs.rough_microseconds(problem, chip, feeding, *size) for size in sizes}
    limit = _NEAR * min(rough.values(), default=0)
    return [x for x in sorted(sizes, key=rough.__getitem__)[:_MOST_FITTED] if rough[x] <= limit]
