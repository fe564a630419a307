"""Plans for csrc/cuda/many_rows, which needs Hopper."""

import dataclasses
import math

from jax_mxmma._core.formats import E2M1, E4M3, E8M0, WHOLE, Format
from jax_mxmma._core.grouped import RaggedMatmul
from jax_mxmma._core.products import Matmul
from jax_mxmma._cuda import product, source
from jax_mxmma._cuda.chips import NvidiaChip
from jax_mxmma._cuda.source import ceil_div
from jax_mxmma._gpu.kernel import Kernel, TensorMap

_PRODUCERS = 128
_SHORT_GROUP = 96


@dataclasses.dataclass(frozen=True)
class ManyRows(product.Choice):
    """A plan for the many-rows kernel.

    Attributes:
      tile_n: 128 or 256, for two or four warpgroups of consumers.
      row_unit: a tile with fewer rows than `tile_m` pays for the next multiple of this.
      split: how many blocks divide K, 1 or 2.
      slices: how many times 16 of K are decoded at once, 2 or 4.
    """

    route = "many_rows"

    tile_m: int
    tile_n: int
    row_unit: int
    split: int
    slices: int


def serves(problem: Matmul, chip: NvidiaChip) -> bool:
    """The copy engine cannot swizzle FP6's rows of 96 bytes."""
    return chip.is_hopper and problem.b.element.bits in (4, 8)


def is_float8(a: Format, b: Format) -> bool:
    """Whether the kernel multiplies elements as stored. Scales for each 32 cost too much."""
    return all(x.element == E4M3 and x.scale != E8M0 for x in (a, b))


def candidates(problem: Matmul, chip: NvidiaChip) -> list[ManyRows]:
    """The plans for a product, the likeliest first."""
    b = problem.b
    is_fp4, as_float8 = b.element == E2M1, is_float8(problem.a, b)
    # The slices of integers must share a scale, and those with offsets take twice the registers.
    slices = 2 if b.is_scaled_integer and (b.block == 32 or b.has_offset) else 4
    if isinstance(problem, RaggedMatmul):
        # Four warpgroups would have too few registers for these.
        is_cramped = as_float8 or b.has_offset or (b.block == WHOLE and b.element.bits == 8)
        short = ManyRows(128, 128 if is_cramped else 256, 32, 1, 4 if is_fp4 else 2)
        long = ManyRows(256, 128, 64, 1, slices)
        return [short, long] if product.typical_rows(problem) <= _SHORT_GROUP else [long, short]

    def cost(plan: ManyRows) -> float:
        """Decoding a tile's weights takes about as long as 128 more rows would."""
        waves = ceil_div(_tiles(problem, plan) * plan.split, chip.units)
        return waves * (plan.tile_m + 128) / plan.split

    # FP8 tiles of more than 128 rows are done in halves.
    heights = [m for m in range(256, 0, -32) if not (as_float8 and m > 128 and m % 64)]
    whole = [ManyRows(m, 128, m, 1, 2 if is_fp4 else slices) for m in heights]
    halved = [dataclasses.replace(x, split=2) for x in whole]
    if problem.a.scale:
        halved = halved[1:]  # The tallest would spill registers.
    return sorted(whole + [x for x in halved if 2 * _tiles(problem, x) <= chip.units], key=cost)


def generate(problem: Matmul, plan: ManyRows, chip: NvidiaChip) -> Kernel:
    """`a` is in bfloat16, unless the problem `is_float8`."""
    element = "E2M1ByTable" if problem.b.element == E2M1 and plan.tile_n == 256 else None
    constants = {
        "kTileM": plan.tile_m,
        "kTileN": plan.tile_n,
        "kRowUnit": plan.row_unit,
        "kSplit": plan.split,
        "kSlices": plan.slices,
        "kSharedBytes": chip.shared_bytes,
    }
    consumers = "float8" if is_float8(problem.a, problem.b) else "expanding"
    others = dict(problem.inputs)
    a, b = others.pop("a"), others.pop("b")
    # exact.cuh needs their addresses, beside their tensor maps.
    has_scales = problem.epilogue.row_scales or problem.epilogue.column_scales
    again = [a, b] * (has_scales or problem.b.is_scaled_integer)
    tiles = _tiles(problem, plan)
    return source.make_kernel(
        plan.route,
        chip,
        product.declarations(problem, element) + source.constants(constants),
        [f"many_rows/{consumers}.cuh", "many_rows/kernel.cuh"],
        [a, b, *again, *others.values()],
        [*problem.outputs.values()],
        grid=(2 * tiles if plan.split == 2 else min(tiles, chip.units), 1, 1),
        threads=2 * plan.tile_n + _PRODUCERS,
        blocks_in_a_unit=1,
        shared_bytes=chip.shared_bytes,
        tensor_maps=(
            TensorMap(math.prod(a.shape[:-1]), a.row_bytes, plan.row_unit, 128),
            TensorMap(math.prod(b.shape[:-1]), b.row_bytes, plan.tile_n, problem.b.row_bytes(128)),
        ),
        cluster=plan.split,
    )


def _tiles(problem: Matmul, plan: ManyRows) -> int:
    return product.most_pieces(problem, plan.tile_m) * ceil_div(problem.n, plan.tile_n)
