"""Which part of a product each workgroup has."""

import dataclasses
import math

from jax_mxmma._core.problem import Buffer
from jax_mxmma._rocm.ir import emit
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.plan import Plan

# Workgroups that run together on one die cover this many tiles along M, and so a near square.
_GROUP_M = 4


@dataclasses.dataclass(frozen=True)
class Place:
    """The part of the problem that one workgroup has."""

    batch: Int
    split: Int
    row: Int
    column: Int


def find_place(plan: Plan, workgroup: Value) -> Place:
    """Gives each die a consecutive range of tiles, in an order that keeps a range compact."""
    tiles_m, tiles_n, _ = plan.tiles
    dies, batches = plan.chip.dies, math.prod(plan.problem.batch)
    share, extra = divmod(plan.workgroups, dies)
    die = workgroup % dies
    index = die * share + emit.minimum(die, extra) + workgroup // dies
    product, index = index // (tiles_m * tiles_n), index % (tiles_m * tiles_n)
    first_m, index = index // (_GROUP_M * tiles_n) * _GROUP_M, index % (_GROUP_M * tiles_n)
    if tiles_m % _GROUP_M == 0 or tiles_m < _GROUP_M:
        across, down = index // min(tiles_m, _GROUP_M), index % min(tiles_m, _GROUP_M)
    else:
        # LLVM may divide in vector registers, and a descriptor there costs a loop for each load.
        height = emit.minimum(tiles_m - first_m, _GROUP_M)
        across, down = emit.uniform(index // height), emit.uniform(index % height)
    return Place(
        batch=product % batches if batches > 1 else 0,
        split=product // batches if plan.split_k > 1 else 0,
        row=(first_m + down) * plan.tile_m if tiles_m > 1 else 0,
        column=across * plan.tile_n if tiles_n > 1 else 0,
    )


def matrix_of(buffer: Buffer, plan: Plan, place: Place) -> Int:
    """Which of the matrices in `buffer` goes with `place`."""
    matrix: Int = 0
    for axis, length in enumerate(buffer.batch):
        if length > 1:  # Otherwise it is broadcast.
            later = math.prod(plan.problem.batch[axis + 1 :])
            matrix = matrix * length + place.batch // later % length
    return matrix
