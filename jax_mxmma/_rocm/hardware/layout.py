"""Which lane holds which element. The arithmetic suits ints, arrays and generated values alike."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Layout:
    """A matrix spread over a wave, as runs of consecutive columns dealt to groups of lanes.

    Lane `l` holds row `l % lanes` and belongs to group `l // lanes`. With `turns=(0, 1)`,
    `run=2` and `count=4`, the eight columns of a row go to groups 0 0 1 1 0 0 1 1. Groups that
    share a turn hold the same columns.
    """

    lanes: int
    turns: tuple[int, ...]
    run: int
    count: int  # Elements of one row in one lane.
    stack: int = 1  # A lane holds this many rows, `lanes` apart, one after the other.

    def __post_init__(self) -> None:
        if self.count % self.run:
            raise ValueError(f"{self} does not hold whole runs")

    @property
    def rows(self) -> int:
        return self.lanes * self.stack

    @property
    def columns(self) -> int:
        return self.count * (max(self.turns) + 1)

    @property
    def run_starts(self) -> range:
        """The first column of each run that the first turn gets."""
        return range(0, self.columns, self.run * (max(self.turns) + 1))

    def row(self, lane: Any) -> Any:
        return lane % self.lanes

    def first_column(self, lane: Any) -> Any:
        group = lane // self.lanes
        if self.turns == tuple(range(len(self.turns))):
            return group * self.run
        table = sum(turn << 4 * index for index, turn in enumerate(self.turns))
        return (table >> group * 4 & 15) * self.run

    def widened(self, factor: int) -> "Layout":
        """The layout in which each run is `factor` times as long."""
        return dataclasses.replace(self, run=self.run * factor, count=self.count * factor)


def interleave(position: Any, length: int, unit: int, ways: int) -> Any:
    """Where `position` goes when each `ways` stretches of `length` merge, `unit` at a time.

    With `length=4`, `unit=2` and `ways=2`, "aabbAABB" becomes "aaAAbbBB". All sizes are powers of
    two, so this only permutes bits.
    """
    if ways == 1:
        return position
    merged = position // (length * ways) * (length * ways)
    way = position // length % ways
    return merged + (position % length // unit * ways + way) * unit + position % unit
