"""One input buffer on its way through LDS, a tile at a time."""

import dataclasses
import math
from typing import Any, Literal

from jax_mxmma._core.formats import F32, WHOLE, Part
from jax_mxmma._core.problem import round_up
from jax_mxmma._rocm.hardware.chips import Chip
from jax_mxmma._rocm.ir.lds import ALIGNMENT, Access, Padding, SharedTile, choose_padding


@dataclasses.dataclass(frozen=True)
class Channel:
    """The way of one input buffer into LDS. The sizes are for one tile there.

    Attributes:
      parts: if it holds a float32 factor for each block, the stored parts that give that. LDS has
        factors transposed, so that one read finds those of a lane's neighbouring sums.
      slots: how many times LDS has room for its `stage_bytes`.
      alignment: divides the address at which a row starts, and its length.
      is_shifted: a word that straddles two in memory is cut out of both. If not, it is loaded in
        pieces that the alignment allows.
      path: through registers, straight to LDS lane by lane, or as a whole by the data mover.
      span: a row's bytes for this many tiles are loaded together, to touch fewer cache lines.
    """

    operand: str
    input: str  # The first that it is loaded from.
    rows: int
    row_bytes: int
    granule: int  # The bytes that a thread loads at once.
    loads: int  # By each thread, for one tile.
    stage_bytes: int
    access: Access
    steps_per_read: int
    parts: tuple[Part, ...]
    slots: int
    alignment: int
    is_shifted: bool
    path: Literal["registers", "direct", "tensor"]
    span: int = 1
    padding: Padding | None = None

    @property
    def has_factors(self) -> bool:
        return bool(self.parts)

    @property
    def is_converted(self) -> bool:
        """Whether the factors are stored otherwise than as one float32 for each block."""
        return len(self.parts) > 1 or any(x.element != F32 or x.extent == WHOLE for x in self.parts)

    def stored(self, size: Any) -> Any:
        """How far so many bytes of a row in LDS reach in the input."""
        if not self.parts:
            return size
        first = self.parts[0]
        return size * 0 if first.extent == WHOLE else size // (F32.bits // first.element.bits)

    @property
    def pitch(self) -> int:
        """The bytes from one row to the next in LDS, without padding."""
        return self.granule if self.has_factors else self.span * self.row_bytes

    @property
    def part_rows(self) -> int:
        """How many rows one tile's loads cover."""
        return self.stage_bytes // (self.span * self.row_bytes)

    @property
    def block_bytes(self) -> int:
        """In LDS, from a row's factor to its next."""
        return min(self.rows, self.part_rows) * self.pitch

    def row_place(self, row: Any) -> Any:
        """Where a row's first factor lies."""
        if self.part_rows >= self.rows:
            return row * self.pitch
        return row // self.part_rows * self.stage_bytes + row % self.part_rows * self.pitch

    @property
    def piece_bytes(self) -> int:
        return math.gcd(self.alignment, 4) if self.alignment % 4 else self.granule

    def spanning(self, span: int) -> "Channel":
        # A span is first written `span - 1` tiles early, and last read that many tiles late.
        ahead = self.slots if self.path == "direct" else 2
        slots = 1 << (2 * (span - 1) + ahead - 1).bit_length()
        return dataclasses.replace(self, span=span, slots=slots)

    def as_tensor(self, chip: Chip, waves: int) -> "Channel | None":
        """This channel by the data mover, which cannot swizzle. None if padding is not enough."""
        # Each wave's share, and each fragment, has to start right after a gap.
        rows = math.gcd(self.rows // waves, self.access.layout.lanes)
        padding = choose_padding(chip, self.access, self.row_bytes, rows)
        if not padding:
            return None
        size = SharedTile(0, self.row_bytes, (), padding).distance(self.rows)
        return dataclasses.replace(
            self, path="tensor", padding=padding, loads=1, stage_bytes=round_up(size, ALIGNMENT)
        )
