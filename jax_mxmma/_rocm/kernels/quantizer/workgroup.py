"""How data moves within a quantising workgroup: from a tile to its threads, and out again."""

import dataclasses
import functools
import math
import operator

from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._rocm.hardware.chips import SPAN_LIMIT, SWIZZLE_LANES
from jax_mxmma._rocm.ir import emit, floats, tile
from jax_mxmma._rocm.ir.blocks import largest_in_lds, largest_of_lanes
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.quantizer.tiling import RUN, VECTOR_BYTES, Tiling, oriented

# The words of `key` and `origin`, where the problem has them.
Randomness = dict[str, list[Value]]


def lds_bytes(tiling: Tiling) -> int:
    formats = [each.format for each in tiling.problem.roundings.values()]
    return _votes_start(tiling, len(formats) * (1 + any(x.is_lopsided for x in formats)))


def _votes_start(tiling: Tiling, slot: int) -> int:
    return tiling.tile_bytes + slot * max(VECTOR_BYTES, 4 * tiling.threads // SWIZZLE_LANES)


class Window:
    """One tile of a buffer. Past the edges, loads give zeros and stores do nothing.

    Its descriptor starts at its corner, so offsets fit 32 bits in any buffer.
    """

    def __init__(
        self, group: "Workgroup", name: str, index: tuple[Int, Int], extents: tuple[int, int]
    ) -> None:
        """Each matrix is cut into tiles of `extents`, in rows and bytes, and this is at `index`.

        If the problem has `cuts`, those say instead which rows of `x` a tile has.
        """
        buffer, pointer = group.tiling.buffers[name], group.arguments[name]
        self._source = group.source if group.cuts and buffer.labels[0] == "m" else None
        sizes = rows, self._row_bytes = buffer.shape[-2], buffer.row_bytes
        span = (min(rows, extents[0]) - 1) * self._row_bytes + min(self._row_bytes, extents[1])
        if span >= SPAN_LIMIT:
            raise UnsupportedError(
                f"{buffer.name} has rows of {self._row_bytes} bytes; a quantising kernel needs "
                f"{min(rows, extents[0])} of them to span less than 2 GiB"
            )
        top = emit.widen(group.cuts[0]) if self._source else emit.widen(index[0]) * extents[0]
        row = emit.widen(group.matrix) * rows + top
        corner = emit.offset(pointer, row * self._row_bytes + emit.widen(index[1]) * extents[1])
        self._descriptor = tile.Descriptor.at(corner, span, group.tiling.chip.buffer_flags)
        self._limits = [_limit(*axis) for axis in zip(index, extents, sizes, strict=True)]
        self.extents = extents
        # No access is wider, so that none straddles the end of a row.
        self.granule = math.gcd(VECTOR_BYTES, self._row_bytes, extents[1])

    def load(self, row: Int, byte: Int, size: int) -> Value:
        step = math.gcd(size, self.granule)
        offsets = [self._offset(row, byte + at) for at in range(0, size, step)]
        pieces = [self._descriptor.load(step, offset, 0) for offset in offsets]
        return emit.bitcast(emit.concatenate(pieces), emit.bytes_type(size))

    def store(self, value: Value, row: Int, byte: Int, only: Value | None = None) -> None:
        """Takes one integer, or a vector of words."""
        parts = value.length // math.gcd(value.length, self.granule // 4)
        for index in range(parts):
            piece = emit.part(value, index, parts)
            self._descriptor.store(piece, self._offset(row, byte + index * 4 * piece.length, only))

    def _offset(self, row: Int, byte: Int, only: Value | None = None) -> Value:
        row, end = self._source(row) if self._source else (row, self._limits[0])
        offset = emit.constant(row * (self._row_bytes % 2**32) + byte)
        limits = (row, end), (byte, self._limits[1])
        tests = [emit.less(at, limit) for at, limit in limits if limit is not None]
        if tests := tests + ([only] if only else []):
            return emit.select(functools.reduce(operator.and_, tests), offset, tile.MASKED)
        return offset


@dataclasses.dataclass(frozen=True)
class Workgroup:
    """Threads take the runs of a result in order, so that neighbours write neighbouring bytes."""

    tiling: Tiling
    arguments: dict[str, Value]
    thread: Value
    matrix: Int
    tile: Int  # Counted along the rows of the matrix.
    cuts: tuple[Value, ...] = ()  # Those round the tile's runs of rows, if the problem has any.

    def with_cuts(self) -> "Workgroup":
        if "cuts" not in self.arguments:
            return self
        last, runs = self.tiling.problem.places // RUN, self.tiling.height // RUN
        window, first = (
            Window(self, "cuts", (0, 0), (1, 4 * last + 4)),
            self.index("rows")[0] * runs,
        )
        words = [window.load(0, emit.minimum(first + at, last) * 4, 4) for at in range(runs + 1)]
        return dataclasses.replace(self, cuts=tuple(map(emit.uniform, words)))

    def source(self, row: Int) -> tuple[Value, Value]:
        """The row of `x` in a row of the tile, and where its run ends. Both count from the cut."""
        cuts = [cut - self.cuts[0] for cut in self.cuts]
        start, end = cuts[:2]
        for run in range(1, len(cuts) - 1):
            is_before = emit.less(row, run * RUN)
            start = emit.select(is_before, start, cuts[run])
            end = emit.select(is_before, end, cuts[run + 1])
        return start + row % RUN, end

    def index(self, direction: str) -> tuple[Int, Int]:
        """The row and column of this workgroup's tile, among the result's tiles."""
        down, across = self.tiling.tiles
        row = self.tile // across if down > 1 else 0
        column = self.tile % across if across > 1 else 0
        return oriented(direction, row, column)

    def place(self, direction: str) -> tuple[Value, Value]:
        """This thread's line of the tile's result, and its run in that."""
        _, runs = self.tiling.extents(direction)
        return self.thread // runs, self.thread % runs

    def result_window(self, name: str, direction: str, run_bytes: int) -> Window:
        lines, runs = self.tiling.extents(direction)
        return Window(self, name, self.index(direction), (lines, runs * run_bytes))

    def load_randomness(self) -> Randomness:
        """The two words that this matrix has in each buffer, in scalar registers."""
        found: Randomness = {}
        for name in (x for x in ("key", "origin") if x in self.arguments):
            words = Window(self, name, (0, 0), (1, 8)).load(0, 0, 8)
            found[name] = [emit.uniform(word) for word in emit.elements(words)]
        return found

    def load_tile(self) -> list[Value]:
        """Starts the loads of this thread's part of `x`."""
        extents = self.tiling.height, self.tiling.width * self.tiling.element_bytes
        window = Window(self, "x", self.index("rows"), extents)
        row, byte, steps = self._parts()
        return [window.load(row + down, byte + across, VECTOR_BYTES) for down, across in steps]

    def share_tile(self, parts: list[Value]) -> None:
        row, byte, steps = self._parts()
        for part, step in zip(parts, steps, strict=True):
            tile.store_shared(part, self._pointer(row, byte, *step))

    def read_run(self, direction: str) -> Value:
        """This thread's values, as float32, once a barrier has followed `share_tile`."""
        size, (line, run) = self.tiling.element_bytes, self.place(direction)
        if direction == "rows":
            steps = range(0, RUN * size, VECTOR_BYTES)
            pointers = [self._pointer(line, run * (RUN * size), 0, step) for step in steps]
            words = emit.concatenate([tile.load_shared(at, VECTOR_BYTES) for at in pointers])
            codes = emit.bitcast(words, emit.vector(RUN, f"i{8 * size}"))
        else:
            pointers = [self._pointer(run * RUN, line * size, step, 0) for step in range(RUN)]
            codes = emit.from_elements([tile.load_shared(at, size) for at in pointers])
        return floats.widen(codes, self.tiling.problem.input)

    def store_runs(self, results: dict[str, Value]) -> None:
        """Stores each direction's words. Runs longer than one store are dealt out again first."""
        dealt = []
        for direction, words in results.items():
            size, (line, run) = 4 * words.length, self.place(direction)
            window = self.result_window(direction, direction, size)
            if size > VECTOR_BYTES == window.granule:
                dealt.append((window, words))
            else:
                window.store(words, line, run * size)
        if dealt:
            tile.barrier()  # They take the tile's place in LDS.
            for slot, (_, words) in enumerate(dealt):
                self._put_run(words, slot)
            tile.barrier()
            for slot, (window, words) in enumerate(dealt):
                self._copy_out(window, 4 * words.length, slot)

    def pooled(self, direction: str, words: list[Value], threads: int) -> list[Value]:
        """The maximum of each word, over every so many neighbours."""
        if threads <= SWIZZLE_LANES:
            return [largest_of_lanes(word, threads) for word in words]
        for side, word in enumerate(words):
            self.offer(direction, word, side)
        tile.barrier()
        return [self.largest(direction, threads, side) for side in range(len(words))]

    def offer(self, direction: str, word: Value, side: int = 0) -> None:
        """The first half of a maximum over several waves. A barrier comes before `largest`."""
        word = largest_of_lanes(word, SWIZZLE_LANES)
        address = self.thread // SWIZZLE_LANES * 4 + self._votes(direction, side)
        tile.store_shared(word, emit.shared(address))

    def largest(self, direction: str, threads: int, side: int = 0) -> Value:
        size = 4 * threads // SWIZZLE_LANES
        own = self.thread // threads * size if threads < self.tiling.threads else 0
        return largest_in_lds(own + self._votes(direction, side), size)

    def _votes(self, direction: str, side: int) -> int:
        directions = [*self.tiling.problem.roundings]
        return _votes_start(self.tiling, side * len(directions) + directions.index(direction))

    def _parts(self) -> tuple[Value, Value, list[tuple[int, int]]]:
        """The row and byte of this thread's first part of the tile, and the way to each part."""
        length, step = (
            self.tiling.width * self.tiling.element_bytes,
            self.tiling.threads * VECTOR_BYTES,
        )
        steps = [divmod(at, length) for at in range(0, self.tiling.height * length, step)]
        across = length // VECTOR_BYTES
        return self.thread // across, self.thread % across * VECTOR_BYTES, steps

    def _pointer(self, row: Value, byte: Value, more_rows: int, more_bytes: int) -> Value:
        """The constant part goes into the instruction."""
        first = emit.shared(self.tiling.address(row, byte))
        return emit.offset(first, self.tiling.address(more_rows, more_bytes))

    def _put_run(self, words: Value, slot: int) -> None:
        size = 4 * words.length
        step = min(size & -size, VECTOR_BYTES)
        for index in range(size // step):
            pointer = self._result_pointer(self.thread * size + index * step, size, slot)
            tile.store_shared(emit.part(words, index, size // step), pointer)

    def _copy_out(self, window: Window, run_bytes: int, slot: int) -> None:
        total, step = self.tiling.threads * run_bytes, self.tiling.threads * VECTOR_BYTES
        for start in range(0, total, step):
            position = self.thread * VECTOR_BYTES + start
            exists = emit.less(position, total) if start + step > total else None
            pointer = self._result_pointer(position % total, run_bytes, slot)
            line, byte = position // window.extents[1], position % window.extents[1]
            window.store(tile.load_shared(pointer, VECTOR_BYTES), line, byte, exists)

    def _result_pointer(self, position: Value, run_bytes: int, slot: int) -> Value:
        if run_bytes == 2 * VECTOR_BYTES:  # Lanes that are 128 or 256 bytes apart swap halves.
            position ^= (position >> 3 ^ position >> 4) & VECTOR_BYTES
        return emit.offset(emit.shared(position), slot * self.tiling.threads * RUN)


def _limit(index: Int, extent: int, size: int) -> Int | None:
    """How much of tile `index` exists along one axis, unless every tile is whole."""
    whole, rest = divmod(size, extent)
    if not rest:
        return None
    return emit.select(emit.less(index, whole), extent, rest) if whole else rest
