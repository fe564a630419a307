"""Every size of the few-rows kernel, and where each lane finds its operands in global memory.

A few rows of `a` would leave most of an instruction idle, and 16 rows of `b` give a load only part
of each cache line. So rows are folded: `fold` neighbouring rows of a fragment are slices of one row
of the operand, which take turns along K. Only the sums of a slice with the same slice count.

    rows of a fragment   0     1     2     3     4
    with fold=2         row 0 row 0 row 1 row 1 row 2 ...
                        even  odd   even  odd   even     runs along K

An instruction adds up the runs of several lanes, and short groups of integers give those different
scales. So the lanes form sections, one for each group. Every section has its own rows in the
fragment of `a`, which are zeros in all other lanes. The operands then trade places in the
instruction, so that a lane's sums have the scale of the very weights that it has decoded.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np

from jax_mxmma._core.formats import F32, WHOLE
from jax_mxmma._core.grouped import Stacked
from jax_mxmma._core.problem import Buffer, round_up
from jax_mxmma._core.products import Unrounded
from jax_mxmma._rocm.hardware.chips import LINE_BYTES, SWIZZLE_LANES
from jax_mxmma._rocm.hardware.layout import Layout
from jax_mxmma._rocm.ir.lds import ZERO_BYTES
from jax_mxmma._rocm.kernels.feeding import READ_BYTES, Feed, Feeding
from jax_mxmma._rocm.kernels.quantizer.tiling import RUN
from jax_mxmma._rocm.kernels.tiled import TiledPlan

EDGE = 16  # The rows of a fragment, and so the most that a workgroup takes of `a`.
_GROUP_RUN = 32  # The integers of a group that a lane takes at a time. None is shorter.


@dataclasses.dataclass(frozen=True)
class LaneSource:
    """One input buffer, as a wave loads a fragment of it.

    Attributes:
      layout: its columns count elements of K.
      span: how many of those share one stored item, which has `bits` bits. It may be `WHOLE`.
      unit: the slices of a row take turns, so much of K at a time.
      rows: if a lane needs other rows of the fragment than its own, the layout that has them as
        its columns.
      sections: the rows of a fragment are shared out among so many sections of the lanes.
    """

    operand: str
    layout: Layout
    bits: int
    span: int
    row_bytes: int
    fold: int
    unit: int
    rows: Layout | None = None
    sections: int = 1

    def size(self, k: Any) -> Any:
        return k * 0 if self.span == WHOLE else k // self.span * self.bits // 8

    @functools.cached_property
    def width(self) -> int:
        """The bytes of one load, which is aligned in every row and never straddles an end."""
        run_bytes = max(1, self.size(self.layout.run), self.bits // 8)
        return math.gcd(run_bytes, self.row_bytes, READ_BYTES)

    @functools.cached_property
    def pieces(self) -> list[int]:
        """What each of a lane's loads from a row adds to the byte of `lane_k`."""
        starts = [self.size(self._folded(start, 0)) for start in self.layout.run_starts]
        offsets = range(0, max(1, self.size(self.layout.run)), self.width)
        return [start + offset for start in starts for offset in offsets]

    @functools.cached_property
    def loads(self) -> int:
        return len(self.pieces) * len(self.lane_rows(0))

    def lane_k(self, lane: Any) -> Any:
        return self._folded(self.layout.first_column(lane), lane % self.fold)

    def lane_rows(self, lane: Any) -> list[Any]:
        if self.sections > 1:
            return [lane % (EDGE // self.sections) // self.fold]
        if self.rows is None:
            return [self.layout.row(lane) // self.fold]
        first = self.rows.first_column(lane) // self.fold
        return [first + index for index in range(self.rows.run // self.fold)]

    def sections_of(self, lane: Any) -> tuple[Any, Any]:
        """A lane's own section, and that of its row. It holds zeros unless they are the same."""
        own = self.layout.first_column(lane) // self.unit
        return own, self.layout.row(lane) // (EDGE // self.sections)

    @functools.cached_property
    def takes_whole_lines(self) -> bool:
        """Whether one load takes whole cache lines, if the rows start a line."""
        lanes = np.arange(EDGE * len(self.layout.turns))
        starts = np.unique(self.size(self.lane_k(lanes)))
        return starts.size * self.width == np.unique(starts // LINE_BYTES).size * LINE_BYTES

    def _folded(self, column: Any, slice: Any) -> Any:
        return (column // self.unit * self.fold + slice) * self.unit + column % self.unit


@dataclasses.dataclass(frozen=True, kw_only=True)
class FewRowsPlan(TiledPlan):
    """A workgroup's waves all have the same tile of the result, and take turns along K.

    Attributes:
      stages: the turns that a wave has in flight, in its registers.
      a_source: the kernel is given these values, and first rounds them to the problem's `a` in LDS.
    """

    fold: int
    a_source: Unrounded | None = None

    @property
    def name(self) -> str:
        rounding = f"_from_{self.a_source.input.name}" if self.a_source else ""
        return f"few_rows_{super().name}{rounding}"

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (*dataclasses.replace(self.problem, a_source=self.a_source).inputs.values(),)

    @property
    def is_transposed(self) -> bool:
        return self.feeding.b.has_integer_groups

    @functools.cached_property
    def sections(self) -> int:
        return count_sections(self.feeding)

    @property
    def fragment_rows(self) -> dict[str, int]:
        return {"a": EDGE // self.fold // self.sections, "b": EDGE // self.fold}

    @property
    def fragments(self) -> dict[str, int]:
        """How many fragments a tile has of each operand."""
        rows = self.fragment_rows
        return {"a": self.tile_m // rows["a"], "b": self.tile_n // rows["b"]}

    @functools.cached_property
    def steps(self) -> int:
        return steps_in_turn(self.feeding)

    @property
    def wave_k(self) -> int:
        """How much of K a wave takes in one turn."""
        return self.tile_k // self.waves_k

    @property
    def tiles(self) -> tuple[int, int, int]:
        """A ragged product needs no more tiles along M than it has rows."""
        along_m, along_n, along_k = super().tiles
        return min(along_m, self.problem.m), along_n, along_k

    @property
    def trips(self) -> int:
        return -(-self.tiles[2] // self.stages)

    @property
    def loads(self) -> int:
        """How many loads a wave starts in one turn."""
        return sum(self.fragments[x.operand] * x.loads for x in self.sources.values())

    @property
    def sum_bytes(self) -> int:
        """Each wave leaves a sum for every slice and section of every result."""
        return 4 * self.waves_k * self.fold * self.sections * self.tile_m * self.tile_n

    @property
    def held_rows(self) -> int:
        return min(self.tile_m, self.problem.m)

    @property
    def row_runs(self) -> int:
        """The runs that threads take of a row, with spare ones to fill the last group of lanes."""
        assert self.a_source
        rounding = self.a_source.rounding
        lanes = SWIZZLE_LANES if rounding.spans_lines else max(1, rounding.format.block // RUN)
        return round_up(self.problem.k // RUN, lanes)

    @functools.cached_property
    def _starts(self) -> list[int]:
        """Of the rounded buffers in LDS, and then of the peaks of their rows."""
        sizes = [self.held_rows * (x.row_bytes + self.gap(x.name)) for x in self._rounded]
        padded = [round_up(size, READ_BYTES) + ZERO_BYTES for size in (self.sum_bytes, *sizes)]
        return [*itertools.accumulate(padded)]

    @property
    def _rounded(self) -> list[Buffer]:
        return [x for x in self.problem.inputs.values() if x.operand == "a" and self.a_source]

    @property
    def held(self) -> dict[str, int]:
        """Where in LDS each buffer that the kernel has rounded starts."""
        return {x.name: start for x, start in zip(self._rounded, self._starts, strict=False)}

    @property
    def peaks_start(self) -> int:
        return self._starts[-1]

    @property
    def lds_bytes(self) -> int:
        if not self.a_source:
            return self.sum_bytes
        runs = round_up(self.held_rows * self.row_runs, self.wave_size)
        return self.peaks_start + 4 * runs // SWIZZLE_LANES

    def gap(self, name: str) -> int:
        """It puts the rows of a fragment in different banks."""
        is_held = any(x.name == name for x in self._rounded)
        return READ_BYTES * (is_held and name not in self.row_scales.values())

    @property
    def reads_weights_once(self) -> bool:
        """Whether each weight is read once; or most are, where indices choose them."""
        problem = self.problem
        if isinstance(problem, Stacked):
            return math.prod(problem.batch) * problem.m <= problem.groups * self.tile_m
        return problem.m <= self.tile_m and problem.b_batch == problem.batch

    @functools.cached_property
    def sources(self) -> dict[str, LaneSource]:
        """The source of each input by its name, in the order of the loads."""
        row_bytes = tuple((name, x.row_bytes) for name, x in self.problem.inputs.items())
        return _sources(self.feeding, self.steps, self.fold, row_bytes)


def steps_in_turn(feeding: Feeding) -> int:
    """The instructions along K in a turn: as many as use up 16 bytes of the narrower operand."""

    def needed(feed: Feed) -> int:
        if feed.is_banded and feed.format.element.bits == 8:  # Two lanes share a block.
            return READ_BYTES // feed.layout.count
        return feed.steps_per_read

    if feeding.b.has_integer_groups:
        return _GROUP_RUN // feeding.b.layout.count
    return min(feeding.merged_steps, max(needed(feeding.a), needed(feeding.b)))


def count_sections(feeding: Feeding) -> int:
    """How many groups of integers an instruction spans in a turn."""
    turns, block = feeding.b.layout.turns, feeding.b.stored.block
    if not feeding.b.has_integer_groups or block == WHOLE or block >= _GROUP_RUN * len(turns):
        return 1
    # The lanes of a section have to be neighbours.
    return _GROUP_RUN * len(turns) // block if turns == tuple(sorted(turns)) else len(turns)


@functools.lru_cache(maxsize=256)
def _sources(
    feeding: Feeding, steps: int, fold: int, row_bytes: tuple[tuple[str, int], ...]
) -> dict[str, LaneSource]:
    instruction, lengths = feeding.instruction, dict(row_bytes)
    depth = instruction.shape[2] * steps
    found: dict[str, tuple[str, Layout, int, int]] = {}
    for name, feed in (("b", feeding.b), ("a", feeding.a)):
        span = instruction.shape[2] // feed.layout.columns  # 2 if it is sparse.
        layout = feed.layout.widened(steps * span)
        if format_scale := feed.format.scale:
            taken = feed.input.scales and feed.input.scales.widened(feed.format.block)
            found[f"{name}_scale"] = name, taken or layout, format_scale.bits, feed.format.block
        elif feed.stored.element.is_integer:
            for part in itertools.chain(*feed.factors.values()):
                found[f"{name}_{part.name}"] = name, layout, part.element.bits, part.extent
        elif feed.factors:
            whole = Layout(EDGE, (0,) * len(layout.turns), depth, depth)
            found[f"{name}_scale"] = name, whole, F32.bits, feeding.float_block
        if feed.input.index:
            found[f"{name}_index"] = name, feed.input.index.widened(steps * span), 2, span
        found[name] = name, layout, feed.format.element.bits, span
    unit = max(layout.run for _, layout, _, _ in found.values())
    sections = count_sections(feeding)
    if feeding.b.has_integer_groups:
        unit = depth // sections
    sources = {name: LaneSource(*x, lengths[name], fold, unit) for name, x in found.items()}
    sources["a"] = dataclasses.replace(sources["a"], sections=sections)
    if "scale" in feeding.b.factors and not feeding.b.has_integer_groups:
        # They go with a lane's sums.
        sources["b_scale"] = dataclasses.replace(sources["b_scale"], rows=instruction.result)
    return sources
