"""Every size of the kernel that multiplies across blocks.

An instruction wants each lane to hold neighbouring terms of one sum, and those lie in different
rows of `b`. So a lane loads the same `run` columns of several rows, and each of those columns goes
to an instruction of its own. Nothing moves between lanes.

    lane 0   rows 0-7   columns 0-7     instruction 0 sums columns 0, 8, 16, ...
    lane 1   rows 0-7   columns 8-15    instruction 1 sums columns 1, 9, 17, ...
    lane 16  rows 8-15  columns 0-7

Narrower tiles give more workgroups. For those, the 16 lanes form `fold` slices, which have the same
columns of different rows. The rows of a fragment of `a` are sliced alike, and only the sums of a
slice with the same slice count.
"""

import dataclasses
import functools
import math
from typing import Any, Self

from jax_mxmma._core.formats import F32, GLOBAL_SCALE, WHOLE, Part
from jax_mxmma._core.problem import Buffer
from jax_mxmma._core.products import TransposedMatmul
from jax_mxmma._rocm.hardware.chips import LINE_BYTES
from jax_mxmma._rocm.hardware.instructions import TERMS
from jax_mxmma._rocm.hardware.layout import Layout
from jax_mxmma._rocm.kernels.feeding import READ_BYTES
from jax_mxmma._rocm.kernels.few_rows.plan import EDGE
from jax_mxmma._rocm.kernels.tiled import TiledPlan

CELL = 8  # The neighbouring results that a lane checks and stores together.


@dataclasses.dataclass(frozen=True, kw_only=True)
class AcrossPlan(TiledPlan):
    """In each turn every wave decodes one step's rows of `b`.

    The `waves_m` waves with other rows of `a` hand their steps to each other through LDS. There are
    `waves_k` such teams, which add up their sums after the loop.

    Attributes:
      across: the product to do.
      problem: the same as if `b` were transposed, so `tile_n` counts the result's columns and
        `tile_k` the rows of `b` in a turn.
      stages: the turns that a wave has in flight, in its registers.
      is_uniform: this is the loop for global scales that are all equal, which wait for the sums.
    """

    across: TransposedMatmul
    fold: int
    is_uniform: bool = False

    @property
    def name(self) -> str:
        kind = type(self.problem).__name__.removesuffix("Matmul").lower()
        return "_".join(filter(None, [kind, "across", self.across.a.name, self.across.b.name]))

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (*self.across.inputs.values(),)

    @property
    def layout(self) -> Layout:
        return self.feeding.b.layout

    @property
    def runs(self) -> int:
        """The lanes of a slice, which is also how many rows of `a` a fragment has."""
        return EDGE // self.fold

    @property
    def run(self) -> int:
        return self.tile_n // self.runs

    @property
    def fragments(self) -> int:
        """How many a wave has of `a`."""
        return self.tile_m // self.waves_m // self.runs

    @property
    def step_rows(self) -> int:
        return self.tile_k // self.waves

    @property
    def lane_rows(self) -> int:
        """How many rows of `b` a lane has in a step."""
        return self.step_rows // self.fold // len(self.layout.turns)

    def first_row(self, lane: Any) -> Any:
        """The first of those, within the step."""
        group = self.layout.first_column(lane) // self.layout.run
        return (lane % EDGE // self.runs * len(self.layout.turns) + group) * self.lane_rows

    @property
    def trips(self) -> int:
        return -(-self.tiles[2] // self.stages)

    @functools.cached_property
    def uniform(self) -> Self | None:
        """That loop, if it is worth a look at every global scale first."""
        is_worthwhile = self.across.has_global_scale and self.tile_m > self.runs
        return dataclasses.replace(self, is_uniform=True) if is_worthwhile else None

    @functools.cached_property
    def parts(self) -> list[Part]:
        """Those of `b` that the loop reads."""
        parts = [x for x in self.across.b.parts if not x.is_optional]
        return parts + [GLOBAL_SCALE] * (self.across.has_global_scale and not self.is_uniform)

    @property
    def factor(self) -> Part | None:
        """The float scale, if any, that all of a row's weights in a tile share. `a` takes that."""
        if GLOBAL_SCALE in self.parts:
            return GLOBAL_SCALE
        b = self.across.b
        is_shared = b.block == WHOLE or b.block >= self.tile_n
        return self.parts[1] if b.has_float_scale and is_shared and not b.has_offset else None

    @property
    def scales_in_float32(self) -> bool:
        """Whether each weight is formed in float32, and split into terms."""
        return self.across.b.has_float_scale and not self.factor

    @property
    def terms(self) -> dict[str, int]:
        """How many bfloat16 stand for a value. Beside a 16-bit `a`, a scaled one keeps 17 bits."""
        own = TERMS.get(self.across.a.element, 1)
        scaled = max(2, own)
        return {"a": scaled if self.factor else own, "b": scaled if self.scales_in_float32 else 1}

    @property
    def term_pairs(self) -> list[tuple[int, int]]:
        """The products of terms, smallest first. The rest are below 2**-21 of the whole."""
        pairs = [(i, j) for i in range(self.terms["a"]) for j in range(self.terms["b"])]
        return sorted((x for x in pairs if sum(x) < TERMS[F32]), key=sum, reverse=True)

    @property
    def sums_apart(self) -> bool:
        """Whether a step is summed from zero, since each product would round the whole total."""
        return len(self.term_pairs) * EDGE > TERMS[F32] * self.layout.columns

    @property
    def a_bytes(self) -> int:
        """What a lane has of a row of `a` in a step."""
        return self.lane_rows * self.across.a.element.bits // 8

    @property
    def a_width(self) -> int:
        """The bytes of one load of those, which never straddles the end of a row."""
        return math.gcd(self.a_bytes, self.across.inputs["a"].row_bytes, READ_BYTES)

    @property
    def steps_in_line(self) -> int:
        """Steps that share a cache line of `a` are loaded together, before L1 loses it."""
        return min(self.waves_m, max(1, LINE_BYTES // self.across.a.row_bytes(self.step_rows)))

    @property
    def step_words(self) -> int:
        """What a lane's rows come to when they are decoded, with the factors for `a`."""
        return self.lane_rows * (self.run * self.terms["b"] // 2 + bool(self.factor))

    @property
    def shares(self) -> int:
        """How many parts each sum has when the loop ends."""
        return self.waves_k * self.fold

    @property
    def lds_bytes(self) -> int:
        steps = self.threads * self.step_words if self.waves_m > 1 else 0
        return 4 * max(steps, self.shares * self.tile_m * self.tile_n if self.shares > 1 else 0)
