"""Moves a workgroup's rows of one input buffer into LDS, a tile at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from jax_mxmma._core.problem import K_MULTIPLE
from jax_mxmma._rocm.hardware.layout import interleave
from jax_mxmma._rocm.ir import decode, emit, floats, integers, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.placement import TileRows
from jax_mxmma._rocm.kernels.staged.plan import Plan

_REACH = 4096  # Of the offset in a load's instruction.


class Source(NamedTuple):
    """A whole tile along K."""

    number: Int
    order: Int  # How many whole tiles the workgroup sums before it.
    exists: Value | None = None  # None if that is certain. Otherwise it may be a tile of zeros.


@dataclasses.dataclass(frozen=True)
class Rows:
    """The part of an input buffer that one workgroup reads."""

    buffer: Value
    tile: TileRows
    k_start: Int
    k_length: Int


class Loader:
    def __init__(self, plan: Plan, name: str, thread: Value, rows: Rows) -> None:
        self.channel = channel = plan.channels[name]
        self._plan, self._name, self._shared = plan, name, plan.shared_tiles[name]
        self._pitch, row_bytes = rows.tile.pitch, plan.problem.inputs[channel.input].row_bytes
        step = plan.feeds[channel.operand].group if channel.has_factors else K_MULTIPLE
        step_bytes = channel.row_bytes * step // plan.tile_k
        skipped, is_part = rows.k_start // step * step_bytes, isinstance(rows.k_length, Value)
        self._length = rows.k_length // step * step_bytes if is_part else row_bytes
        self._start = rows.tile.start + emit.widen(skipped)
        self._pointer = emit.offset(rows.buffer, self._start)
        self._size = rows.tile.size - skipped
        self._locate(thread, rows)

    def _locate(self, thread: Value, rows: Rows) -> None:
        """Works out, ahead of the loop, what this thread loads and where that goes."""
        raise NotImplementedError

    def load_to_lds(self, load: int, source: Source, stage: int, first_thread: Value) -> None:
        """Starts one of the tile's loads."""
        raise NotImplementedError


class TensorLoader(Loader):
    """Each wave has gfx1250's data mover copy a share of the rows, with zeros past their ends."""

    def _locate(self, thread: Value, rows: Rows) -> None:
        self._share = self.channel.rows // self._plan.waves
        first = emit.uniform(thread) // self._plan.wave_size * self._share
        self._rows = emit.minimum(
            rows.tile.count - emit.minimum(rows.tile.count, first), self._share
        )
        self._corner = emit.offset(self._pointer, emit.widen(first) * self._pitch)
        self._target = self._shared.address(first, 0)

    def load_to_lds(self, load: int, source: Source, stage: int, first_thread: Value) -> None:
        size = self.channel.row_bytes
        length = size if source.exists is None else emit.select(source.exists, size, 0)
        self._copy(source.number, length, stage)

    def load_ragged_to_lds(self, number: Int) -> None:
        """Starts a tile in which the rows may end, into the first stage."""
        size = self.channel.row_bytes
        self._copy(number, emit.minimum(self._length - number * size, size), 0)

    def _copy(self, number: Int, length: Int, stage: int) -> None:
        size = self.channel.row_bytes
        tile.load_tensor(
            emit.offset(self._corner, emit.widen(number * size)), self._pitch,
            emit.shared(self._target + stage * self.channel.stage_bytes), self._shared.padding,
            shape=(self._share, size), existing=(self._rows, length),
        )  # fmt: skip


class ThreadLoader(Loader):
    """Threads fill LDS in order, as loads straight to LDS must, so the swizzle is in the source.

    A channel with a `span` has a ring of parts in LDS. With each tile comes one part: the next
    `span` tiles' bytes, for a share of the rows.
    """

    def _locate(self, thread: Value, rows: Rows) -> None:
        plan, channel, shared = self._plan, self.channel, self._shared
        self._flags: Int = plan.chip.buffer_flags
        if plan.chip.loads_to_lds:  # Or descriptors share a register, and the loop copies it.
            self._flags = emit.pinned(self._flags)
        self._load_bytes = plan.wave_size * channel.granule
        lane = thread % plan.wave_size
        first = ((thread - lane) * channel.loads + lane) * channel.granule
        self._thread_target = emit.shared(first + shared.start)
        self._pointers, self._sources = [self._pointer], []
        self._is_swapped: dict[int, Value] = {}
        length, result = channel.span * channel.row_bytes, plan.feeding.instruction.result
        for load in range(channel.loads):
            position = first + load * self._load_bytes
            if channel.has_factors:
                blocks = length // channel.pitch
                position = interleave(position, channel.block_bytes, channel.pitch, blocks)
            row = position // length
            byte = position % length ^ shared.swizzle(row) & -channel.granule
            if any(flip % channel.granule for flip in shared.flips):
                self._is_swapped[load] = emit.less(0, shared.swizzle(row) % channel.granule)
            if channel.operand == "b":  # Gives neighbouring accumulators neighbouring columns.
                row = interleave(row, result.columns, result.run, plan.fragments_per_store)
            # The row after the last fails the range check.
            start = emit.constant(emit.minimum(row, rows.tile.count)) * self._pitch
            self._sources.append((start + channel.stored(byte), channel.stored(byte)))
        if channel.is_shifted:
            self._locate_words(rows)

    def _locate_words(self, rows: Rows) -> None:
        """The whole words that cover the rows, as far as the buffer has them."""
        self._lead = emit.convert("trunci", emit.constant(self._start, "i64"), "i32") % 4
        start, size = self._start - emit.widen(self._lead), self._lead + self._size + 3 & -4
        if (total := self._plan.problem.inputs[self._name].nbytes) % 4:
            size -= emit.select(emit.less(total, start + emit.widen(size)), 4, 0)
        self._words = self._descriptor(emit.offset(rows.buffer, start), size)

    @property
    def pieces(self) -> int:
        """How many values `load` gives."""
        channel = self.channel
        return 1 if channel.is_shifted else channel.granule // channel.piece_bytes

    def load_to_lds(self, load: int, source: Source, stage: int, first_thread: Value) -> None:
        # Loads share a target register, and differ in the instruction's offset. That moves the
        # source too, so the descriptor starts earlier.
        far, near = divmod(load * self._load_bytes, _REACH)
        place = self._shared.start + far * _REACH + self._place(source.order, stage)
        target = emit.shared(first_thread * (self.channel.granule * self.channel.loads) + place)
        pointer = emit.offset(self._pointer, -_REACH)
        offset = self._sources[load][0] + (_REACH - near)
        buffer, offset, start = self._address(source, pointer, self._size + _REACH, offset)
        buffer.load_to_lds(self.channel.granule, offset, start, target, near)

    def load(self, load: int, source: Source) -> list[Value]:
        """Starts one of this thread's loads of a tile. Nothing waits for it until `store`."""
        channel, offset, pieces = self.channel, self._sources[load][0], []
        if channel.is_shifted:
            return [self._words.load(8, (offset + self._lead & -4) + self._skip(source), 0)]
        buffer, offset, start = self._address(source, self._pointer, self._size, offset)
        for at in range(0, channel.granule, channel.piece_bytes):
            piece = buffer.load(channel.piece_bytes, offset + at, start)
            is_narrow = channel.piece_bytes < 4
            pieces += [emit.fenced(emit.convert("extui", piece, "i32")) if is_narrow else piece]
        return pieces

    def store(self, load: int, pieces: list[Value], order: Int, stage: int) -> None:
        part, *others = pieces
        if self.channel.is_shifted:  # The word that starts at `byte` of the two.
            byte, (low, high) = (self._sources[load][0] + self._lead) % 4, emit.elements(part)
            part = decode.permute(low, high, byte * 0x01010101 + 0x03020100)
        for index, piece in enumerate(others, 1):
            part |= piece << 8 * self.channel.piece_bytes * index
        self._write(part, load, self._place(order, stage))

    def load_ragged(self, number: Int) -> list[Value]:
        """Starts the loads of a tile in which rows may end. Zeros follow, not the next row.

        It comes before the first whole tile, so it is the last in a span of its own.
        """
        channel, parts = self.channel, []
        buffers = [self._descriptor(pointer, self._size) for pointer in self._pointers]
        tile_bytes = channel.stored(channel.row_bytes)
        start, before = number * tile_bytes, (channel.span - 1) * tile_bytes
        length = emit.minimum(self._length - start, tile_bytes) if tile_bytes else self._length

        def masked(offset: Value, byte: Value, skip: int, at: int) -> Value:
            exists = emit.less(byte + (at - before), length)
            return emit.select(exists, offset + (skip + at), tile.MASKED)

        for part in range(channel.span):
            skip = part * channel.part_rows * self._pitch - before
            for source in self._sources:
                offset_of = functools.partial(masked, *source, skip)
                parts += [self._load_masked(buffers, offset_of, start)]
        return parts

    def _load_masked(
        self, buffers: list[tile.Descriptor], offset_of: Callable[[int], Value], start: Int
    ) -> Value:
        """One granule, from the lane's offset for each of its bytes."""
        granule, (buffer,) = self.channel.granule, buffers
        size = math.gcd(granule, self.channel.alignment)
        pieces = [buffer.load(size, offset_of(at), start) for at in range(0, granule, size)]
        return emit.bitcast(emit.concatenate(pieces), emit.bytes_type(granule))

    def store_ragged(self, parts: list[Value]) -> None:
        channel = self.channel
        for index, part in enumerate(parts):
            order = index // channel.loads + 1 - 2 * channel.span
            self._write(part, index % channel.loads, self._place(order, 0))

    def _write(self, part: Value, load: int, place: Int) -> None:
        if self._plan.feeding.is_halved and self._name in self._plan.feeds:
            part = decode.to_fnuz(part)
        if load in self._is_swapped:
            swapped = emit.shuffle(part, part, (2, 3, 0, 1))
            part = emit.select(self._is_swapped[load], swapped, part)
        target = emit.offset(self._thread_target, place)
        tile.store_shared(part, emit.offset(target, load * self._load_bytes))

    def _place(self, order: Int, stage: int) -> Int:
        channel = self.channel
        if channel.span == 1:
            return stage % channel.slots * channel.stage_bytes
        return (order + (channel.span - 1) & channel.slots - 1) * channel.stage_bytes

    def _address(
        self, source: Source, pointer: Value, size: Int, offset: Value
    ) -> tuple[tile.Descriptor, Value, Int]:
        """A descriptor, the lane's offset and the wave's."""
        if self.channel.span > 1:
            return self._descriptor(pointer, size), offset + self._skip(source), 0
        size = size if source.exists is None else emit.select(source.exists, size, 0)
        tile_bytes = self.channel.stored(self.channel.row_bytes)
        return self._descriptor(pointer, size), offset, source.number * tile_bytes

    def _skip(self, source: Source) -> Int:
        """What a tile adds to a lane's offset, the only one that is range-checked."""
        channel, size = self.channel, self.channel.stored(self.channel.row_bytes)
        if channel.span > 1:  # A tile that does not exist needs no zeros here: its elements are.
            ahead = channel.span - 1
            down = channel.part_rows * self._pitch - size
            part = source.order + ahead & ahead
            return emit.whole((source.number + ahead) * size + part * down)
        skip = source.number * size
        return skip if source.exists is None else emit.select(source.exists, skip, tile.MASKED)

    def _descriptor(self, pointer: Value, size: Int) -> tile.Descriptor:
        return tile.Descriptor.at(pointer, size, self._flags)


class FactorLoader(ThreadLoader):
    """Each thread makes the float32 of a block from its stored parts, on their way to LDS."""

    def __init__(
        self, plan: Plan, name: str, thread: Value, rows: Rows, arguments: dict[str, Value]
    ) -> None:
        super().__init__(plan, name, thread, rows)
        operand, parts = self.channel.operand, self.channel.parts
        self._item_bytes = parts[0].element.bits // 8
        self._pointers = [emit.offset(arguments[f"{operand}_{x.name}"], self._start) for x in parts]

    @property
    def pieces(self) -> int:
        return len(self._pointers)

    def load(self, load: int, source: Source) -> list[Value]:
        if load == 0:  # Or LLVM starts these before the last are used, and waits to move them.
            tile.keep_order()
        offset = self._sources[load][0]
        places = [self._address(source, x, self._size, offset) for x in self._pointers]
        return [emit.fenced(self._word(*place)) for place in places]

    def store(self, load: int, pieces: list[Value], order: Int, stage: int) -> None:
        self._write(emit.from_elements(pieces), load, self._place(order, stage))

    def _load_masked(
        self, buffers: list[tile.Descriptor], offset_of: Callable[[int], Value], start: Int
    ) -> Value:
        return emit.from_elements([self._word(x, offset_of(0), start) for x in buffers])

    def _word(self, buffer: tile.Descriptor, offset: Value, start: Int) -> Value:
        return emit.convert("extui", buffer.load(self._item_bytes, offset, start), "i32")

    def _write(self, part: Value, load: int, place: Int) -> None:
        operand, names = self.channel.operand, [x.name for x in self.channel.parts]
        format, name = self._plan.feeds[operand].stored, self._name.removeprefix(f"{operand}_")
        factor = integers.factor(format, name, dict(zip(names, emit.elements(part), strict=True)))
        super()._write(floats.to_bits(factor), load, place)
