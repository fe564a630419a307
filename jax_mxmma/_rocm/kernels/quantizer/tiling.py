"""How a quantising pass is cut into tiles, and every size that follows."""

import dataclasses
import functools
import math
from typing import Any, TypeVar

from jax_mxmma._core.formats import F32, WHOLE
from jax_mxmma._core.problem import K_MULTIPLE, Buffer, LeftToXlaError, UnsupportedError
from jax_mxmma._core.rounding import Peaks, Quantize
from jax_mxmma._rocm.hardware.chips import (
    KIB,
    MAX_THREADS,
    SPAN_LIMIT,
    THREAD_LIMIT,
    Chip,
    find_chip,
)

_Side = TypeVar("_Side")
RUN = K_MULTIPLE  # The elements that a thread has in each direction: whole rotations and seeds.
VECTOR_BYTES = 16
_LEAST_THREADS, _USUAL_THREADS = 64, 256
_NARROW_BANK_BYTES = 128  # What reads of one element have, on the chips with fewest banks.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A workgroup holds `height` rows and `width` columns of a matrix in LDS."""

    problem: Quantize | Peaks
    chip: Chip
    height: int
    width: int

    @property
    def name(self) -> str:
        results = [f"{name}_{each.format}" for name, each in self.problem.roundings.items()]
        return "_".join([type(self.problem).__name__.lower(), self.problem.input.name, *results])

    @property
    def threads(self) -> int:
        return self.height * self.width // RUN

    @property
    def tiles(self) -> tuple[int, int]:
        """How many tiles there are down and across one matrix."""
        return -(-self.problem.places // self.height), -(-self.problem.shape[-1] // self.width)

    @property
    def pools_tiles(self) -> bool:
        """Whether this is a first pass whose peaks are all for whole matrices."""
        return isinstance(self.problem, Peaks) and not self.problem.has_line_peaks

    @functools.cached_property
    def outputs(self) -> dict[str, Buffer]:
        """The problem's, except that a first pass for lines gives `[..., tiles along, lines]`."""
        if isinstance(self.problem, Quantize) or self.pools_tiles:
            return self.problem.outputs
        found = {}
        for direction in self.problem.roundings:
            name, (_, along) = f"{direction}_peaks", oriented(direction, *self.tiles)
            shape = (*self.problem.batch, along, self.problem.extents(direction)[0])
            found[name] = Buffer(name, shape, F32.dtype)
        return found

    @property
    def buffers(self) -> dict[str, Buffer]:
        return self.problem.inputs | self.outputs

    @property
    def workers(self) -> int:
        """The workgroups of one matrix: one for each tile, or for each of its peaks."""
        if not self.pools_tiles:
            return math.prod(self.tiles)
        return next(iter(self.problem.outputs.values())).shape[-1]

    @property
    def workgroups(self) -> int:
        return math.prod(self.problem.batch) * self.workers

    @property
    def element_bytes(self) -> int:
        return self.problem.input.bits // 8

    @property
    def tile_bytes(self) -> int:
        return self.address(self.height, 0)

    def extents(self, direction: str) -> tuple[int, int]:
        """The lines of a tile's result, and the runs in each."""
        lines, length = oriented(direction, self.height, self.width)
        return lines, length // RUN

    def sharing(self, direction: str) -> int:
        """How many neighbouring threads have runs under one float scale."""
        format, (_, runs) = self.problem.roundings[direction].format, self.extents(direction)
        return self.threads if format.shares_scales else min(runs, format.block // RUN or runs)

    def address(self, row: Any, byte: Any) -> Any:
        """Where a part of the tile lies in LDS. Addresses add, if the parts share no bit.

        A gap after each round of the banks parts the lanes that read along rows, and one after
        each `RUN` rows parts those that read down columns.
        """
        position = row * (self.width * self.element_bytes) + byte
        address = position + position // (4 * self.chip.lds_banks) * VECTOR_BYTES
        if self.problem.columns:
            address += row // RUN * (_NARROW_BANK_BYTES * RUN // self.height)
        return address


def oriented(direction: str, down: _Side, across: _Side) -> tuple[_Side, _Side]:
    """Swaps a pair for the transposed result."""
    return (down, across) if direction == "rows" else (across, down)


def make_tiling(problem: Quantize | Peaks, chip_name: str) -> Tiling:
    """Raises `UnsupportedError`, with the reason, if there is no such kernel."""
    chip, rows, columns = find_chip(chip_name), problem.places, problem.shape[-1]
    height, width = _extents(problem, chip)
    tiling = Tiling(problem, chip, max(height, _LEAST_THREADS * RUN // width), width)
    for direction in _without_first_pass(problem):
        format, (down, along) = (
            problem.roundings[direction].format,
            oriented(direction, *tiling.tiles),
        )
        is_inside = along == 1 and (down == 1 or not format.shares_scales)
        if format.has_global_scale or not is_inside or tiling.threads > MAX_THREADS:
            raise LeftToXlaError(
                f"a scale of {format} spans more than a quantising workgroup holds"
            )
    if tiling.tile_bytes >= chip.lds_bytes:
        raise LeftToXlaError(
            f"a tile of {height}x{width} {problem.input.dtype} does not fit in {chip.name}'s LDS"
        )
    if max(rows, columns) >= SPAN_LIMIT or tiling.workgroups * tiling.threads >= THREAD_LIMIT:
        raise UnsupportedError(
            f"x has shape {problem.shape}; a quantising kernel takes fewer than 2^31 rows and "
            "columns, and fewer than 2^32 threads"
        )
    return tiling


def _without_first_pass(problem: Quantize | Peaks) -> list[str]:
    """The directions whose scales span lines, and must still be found within one tile."""
    if isinstance(problem, Peaks):
        return []
    return [
        direction
        for direction, each in problem.roundings.items()
        if each.spans_lines and f"{direction}_peaks" not in problem.inputs
    ]


def _extents(problem: Quantize | Peaks, chip: Chip) -> tuple[int, int]:
    """Threads that share a scale have to be in one workgroup."""
    height, width = _power_above(problem.places, 1), _power_above(problem.shape[-1])
    # Several workgroups share a unit, so that some load while others round.
    elements = min(32 * KIB, chip.unit_lds_bytes // 4) * 8 // problem.input.bits
    formats = [each.format for each in problem.roundings.values()]
    block = max(format.block for format in formats)
    if block > RUN and (problem.columns or formats[0].block_rows > 1):
        return min(block, max(height, RUN)), min(block, width)
    if problem.columns:  # Near a square, so that both results have long lines.
        side = 128 if elements >= 128 * 128 else 64
        return min(elements // side, max(height, RUN)), min(side, width)
    if not _without_first_pass(problem):
        width = min(256, width)
    elif formats[0].block_rows == WHOLE:
        return height, width
    return min(max(1, min(elements, _USUAL_THREADS * RUN) // width), height), width


def _power_above(size: int, least: int = RUN) -> int:
    return max(least, 1 << (size - 1).bit_length())
