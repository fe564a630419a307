"""How a quantising pass is cut into tiles, and every size that follows."""

import dataclasses
import math
from typing import Any, TypeVar

from jax_mxmma._core.formats import WHOLE
from jax_mxmma._core.problem import K_MULTIPLE, LeftToXlaError, UnsupportedError
from jax_mxmma._core.rounding import Peaks, Quantize
from jax_mxmma._rocm.hardware.chips import KIB, SPAN_LIMIT, THREAD_LIMIT, Chip, find_chip

_Side = TypeVar("_Side")
RUN = K_MULTIPLE  # The elements that a thread has in each direction: whole rotations and seeds.
VECTOR_BYTES = 16
_LEAST_THREADS = 64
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
        rows, columns = self.problem.shape[-2:]
        return -(-rows // self.height), -(-columns // self.width)

    @property
    def workers(self) -> int:
        """The workgroups of one matrix: one for each tile, or for each of its peaks."""
        if isinstance(self.problem, Quantize):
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
    chip, (rows, columns) = find_chip(chip_name), problem.shape[-2:]
    # Several workgroups share a unit, so that some load while others round.
    elements = min(32 * KIB, chip.unit_lds_bytes // 4) * 8 // problem.input.bits
    formats = [each.format for each in problem.roundings.values()]
    if any(format.block == WHOLE for format in formats):
        raise LeftToXlaError("there is no quantising kernel for scales that span whole rows")
    if any(format.is_scaled_integer for format in formats):
        raise LeftToXlaError("there is no quantising kernel for integers with float scales")
    block = max(format.block for format in formats)
    if block > RUN and (problem.columns or formats[0].block_rows > 1):
        # Threads that share a scale have to be in one workgroup.
        height, width = (min(block, _power_above(size)) for size in (rows, columns))
    elif problem.columns:  # Near a square, so that both results have long lines.
        width = 128 if elements >= 128 * 128 else 64
        height = min(elements // width, _power_above(rows))
        width = min(width, _power_above(columns))
    else:
        width = min(256, _power_above(columns))
        height = min(min(elements, 256 * RUN) // width, _power_above(rows, 1))
    tiling = Tiling(problem, chip, max(height, _LEAST_THREADS * RUN // width), width)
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


def _power_above(size: int, least: int = RUN) -> int:
    return max(least, 1 << (size - 1).bit_length())
