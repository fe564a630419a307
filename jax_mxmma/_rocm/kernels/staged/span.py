"""Which tile of K each turn of a workgroup's loop takes."""

import dataclasses

from jax_mxmma._rocm.ir import emit
from jax_mxmma._rocm.ir.emit import Int
from jax_mxmma._rocm.kernels.staged.loaders import Loader, Source
from jax_mxmma._rocm.kernels.staged.plan import Plan


@dataclasses.dataclass(frozen=True)
class Span:
    """The tiles along K that one workgroup sums, from `first` up to `end`.

    If K is ragged the last tile goes first, so that the loop sees only whole ones. Turns beyond
    the end get tiles of zeros, which cost no memory traffic.

    Attributes:
      is_known: false if only run time tells its length, which is not zero.
    """

    plan: Plan
    first: Int
    end: Int
    is_known: bool = True

    def lasts(self, turns: int) -> bool:
        """Whether the span may take that many turns."""
        return not self.is_known or turns <= self._turns

    def trips(self, fewest_turns: int) -> tuple[Int, int]:
        """How often to go round the loop, and the turns that are left."""
        each = self.plan.trip_turns
        if not self.is_known:
            # In this form LLVM sees that there is a trip. A way round the loop would spill.
            return (self.end - self.first - 1) // each + 1, 0
        return divmod(self._turns, each) if self.lasts(fewest_turns) else (0, self._turns)

    @property
    def _turns(self) -> int:
        return -(-self.plan.tiles[2] // self.plan.split_k)

    @property
    def is_ragged(self) -> bool:
        return not self.is_known or self.plan.problem.k % self.plan.tile_k != 0

    def order(self, turn: Int) -> Int:
        return turn - int(self.is_ragged)

    def at(self, turn: Int) -> Source:
        """The whole tile for `turn`."""
        order = self.order(turn)
        if not self.is_known:
            # Spare turns come early, so that all of a trip's tiles share one test.
            trips, each = self.trips(0)[0], self.plan.trip_turns
            spare = trips * each - (self.end - self.first)
            exists = emit.less(turn // each, trips)
            if isinstance(turn, int) or not self.plan.loads_to_lds:
                exists &= emit.less(spare, turn)
            return Source(self.first + order - spare, order, exists)
        is_certain = isinstance(turn, int) and turn < self.plan.tiles[2] // self.plan.split_k
        in_doubt = None if is_certain else emit.less(turn, self.end - self.first)
        return Source(self.first + order, order, in_doubt)

    def head_start(self, loader: Loader) -> list[Source]:
        """The tiles whose loads bring the other rows of the first whole tile's span."""
        return [Source(self.first + order, order) for order in range(1 - loader.channel.span, 0)]
