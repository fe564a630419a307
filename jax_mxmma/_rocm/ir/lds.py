"""Tiles in LDS, and the swizzle that keeps their reads clear of bank conflicts."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from jax_mxmma._rocm.hardware.chips import Chip
from jax_mxmma._rocm.hardware.layout import Layout, interleave

ALIGNMENT = 256  # Of a tile. A swizzle flips only lower bits.
ZERO_BYTES = 16  # They lie before a window on LDS, for the loads that miss it.


@dataclasses.dataclass(frozen=True)
class Access:
    """How a wave reads fragments from a tile: fragment `step` is the next `layout.columns`."""

    layout: Layout
    bits: int
    # In memory, `ways` steps take turns, `unit` columns at a time.
    unit: int = 1
    ways: int = 1

    @property
    def run_bytes(self) -> int:
        return self.layout.run * self.bits // 8

    @property
    def width(self) -> int:
        """The bytes that a lane reads at once."""
        return min(16, self.run_bytes & -self.run_bytes)

    def lane_byte(self, lane: Any) -> Any:
        return self._column(self.layout.first_column(lane)) // self.layout.run * self.run_bytes

    def piece_bytes(self, step: Any) -> list[Any]:
        """What each of a fragment's reads adds to `lane_byte`."""
        columns = [step * self.layout.columns + start for start in self.layout.run_starts]
        starts = [self._column(column) * self.bits // 8 for column in columns]
        return [start + at for start in starts for at in range(0, self.run_bytes, self.width)]

    def _column(self, column: Any) -> Any:
        return interleave(column, self.layout.columns, self.unit, self.ways)


class Padding(NamedTuple):
    """A gap of `amount` bytes follows every `interval`."""

    interval: int
    amount: int


@dataclasses.dataclass(frozen=True)
class SharedTile:
    """Rows of bytes. Each set bit of a row's number flips some bits of the addresses in it."""

    start: int
    row_bytes: int
    flips: tuple[int, ...]
    padding: Padding | None = None

    def swizzle(self, row: Any) -> Any:
        result = 0
        for bit, flip in enumerate(self.flips):
            if flip:
                result = result ^ (row >> bit & 1) * flip
        return result

    def address(self, row: Any, byte: Any, flip: Any = 0) -> Any:
        return self._padded((row * self.row_bytes + byte) ^ self.swizzle(row) ^ flip) + self.start

    def distance(self, rows: int) -> int:
        """The bytes from one fragment to another."""
        return int(self._padded(rows * self.row_bytes))

    def _padded(self, position: Any) -> Any:
        if not self.padding:
            return position
        return position + position // self.padding.interval * self.padding.amount


@functools.cache
def choose_flips(chip: Chip, access: Access, row_bytes: int, granule: int) -> tuple[int, ...]:
    """Picks, bit by bit, the flips of whole `granule`s that leave the fewest conflicts."""

    def conflicts(flips: tuple[int, ...]) -> int:
        return _conflicts(chip, access, SharedTile(0, row_bytes, flips))

    bits = access.layout.lanes.bit_length() - 1
    choices = range(0, min(row_bytes & -row_bytes, ALIGNMENT), max(granule, access.width))
    flips = (0,) * bits
    for bit in range(bits):
        flips = min(((*flips[:bit], flip, *flips[bit + 1 :]) for flip in choices), key=conflicts)
    return flips


@functools.cache
def choose_padding(chip: Chip, access: Access, row_bytes: int, rows: int) -> Padding | None:
    """The least padding that leaves no conflict, and has a gap after so many `rows`."""
    intervals = [1 << bit for bit in range(10, 4, -1) if rows and rows * row_bytes % 2**bit == 0]
    steps = max(1, row_bytes * 8 // (access.layout.columns * access.bits))
    tiles = [SharedTile(0, row_bytes, (), Padding(x, y)) for x in intervals for y in (16, 32)]
    for tile in sorted(tiles, key=lambda tile: tile.distance(rows)):
        if not any(_conflicts(chip, access, tile, step) for step in range(steps)):
            return tile.padding
    return None


def _conflicts(chip: Chip, access: Access, tile: SharedTile, step: int = 0) -> int:
    layout = access.layout
    phases = _phases(chip, layout.lanes * len(layout.turns), access.width)
    # CDNA's narrow reads have 32 banks, however many its wide ones have.
    banks = chip.lds_banks if access.width > 4 or not chip.wide_read_basis else 32
    pieces, slot = np.array(access.piece_bytes(step))[:, None, None], max(4, access.width)
    slots = tile.address(layout.row(phases), access.lane_byte(phases) + pieces) // slot
    first, second = slots[..., :, None], slots[..., None, :]
    return int(((first != second) & ((first - second) % (4 * banks // slot) == 0)).sum())


def _phases(chip: Chip, wave_size: int, width: int) -> np.ndarray:
    """Each row is a set of lanes that the LDS serves together."""
    lanes = np.arange(wave_size)
    if width < 16 or not chip.wide_read_basis:
        return lanes.reshape(-1, min(32, 4 * chip.lds_banks // max(4, width)))
    phase = np.zeros(1, int)
    for vector in chip.wide_read_basis:
        phase = np.concatenate([phase, phase ^ vector])
    return np.unique(np.sort(lanes[:, None] ^ phase), axis=0)
