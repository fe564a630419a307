"""Moves a workgroup's rows of one input buffer into LDS, a tile at a time."""

import math

from jax_mxmma._core.problem import K_MULTIPLE
from jax_mxmma._rocm.hardware.layout import interleave
from jax_mxmma._rocm.ir import emit, expand, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.plan import Plan


class Loader:
    """Threads fill LDS in order, as loads straight to LDS must, so the swizzle is in the source."""

    def __init__(
        self,
        plan: Plan,
        name: str,
        thread: Value,
        first_row: Value,
        rows: Int,
        k_start: Int,
        k_length: Int,
    ) -> None:
        """`first_row` points to the workgroup's first row, and `rows` of its rows exist."""
        self.stream = stream = plan.streams[name]
        self._flags = plan.chip.buffer_flags
        self._row_bytes = plan.problem.inputs[name].row_bytes
        self._is_halved = plan.feeding.is_halved and name in plan.feeds
        step = plan.feeding.float_block if stream.scales_sums else K_MULTIPLE
        step_bytes = stream.row_bytes * step // plan.tile_k
        skipped, is_part = k_start // step * step_bytes, isinstance(k_length, Value)
        self._length = k_length // step * step_bytes if is_part else self._row_bytes
        self._length_unit = step_bytes if is_part else self._row_bytes
        self._first_row = emit.offset(first_row, emit.widen(skipped))
        self._size = rows * self._row_bytes - skipped
        self._load_bytes = plan.threads * stream.granule
        shared, result = plan.shared_tiles[name], plan.feeding.instruction.result
        self._thread_target = emit.shared(thread * stream.granule + shared.start)
        self._start = shared.start
        self._sources = []
        self._is_swapped: dict[int, Value] = {}
        for load in range(stream.loads):
            position = thread * stream.granule + load * self._load_bytes
            if stream.scales_sums:
                blocks = stream.row_bytes // stream.pitch
                position = interleave(position, stream.rows * stream.pitch, stream.pitch, blocks)
            row = position // stream.row_bytes
            byte = position % stream.row_bytes ^ shared.swizzle(row) & -stream.granule
            if any(flip % stream.granule for flip in shared.flips):
                self._is_swapped[load] = emit.less(0, shared.swizzle(row) % stream.granule)
            if stream.operand == "b":  # Gives neighbouring accumulators neighbouring columns.
                row = interleave(row, result.columns, result.run, plan.fragments_per_store)
            offset = emit.select(emit.less(row, rows), row * self._row_bytes + byte, tile.MASKED)
            self._sources.append((offset, byte))

    def load_to_lds(
        self, load: int, index: Int, exists: Value | None, stage: int, first_thread: Value
    ) -> None:
        """Starts one load of the whole tile `index`, or of zeros unless it `exists`."""
        place = self._start + self._place(load, stage)
        target = emit.shared(first_thread * self.stream.granule + place)
        offsets = self._sources[load][0], index * self.stream.row_bytes
        self._buffer(exists).load_to_lds(self.stream.granule, *offsets, target)

    def load(self, index: Int, exists: Value | None) -> list[Value]:
        """This thread's part of the whole tile `index`, or zeros unless it `exists`."""
        buffer, start = self._buffer(exists), index * self.stream.row_bytes
        return [buffer.load(self.stream.granule, offset, start) for offset, _ in self._sources]

    def load_ragged(self, index: Int) -> list[Value]:
        """The same for a tile in which the rows may end. Zeros follow them, not the next row."""
        granule, start = self.stream.granule, index * self.stream.row_bytes
        size = math.gcd(granule, self._length_unit)
        buffer, parts = self._buffer(None), []
        for offset, byte in self._sources:
            pieces = []
            for at in range(0, granule, size):
                exists = emit.less(byte + at, self._length - start)
                pieces += [buffer.load(size, emit.select(exists, offset + at, tile.MASKED), start)]
            parts.append(emit.bitcast(emit.concatenate(pieces), emit.bytes_type(granule)))
        return parts

    def store(self, parts: list[Value], stage: int) -> None:
        for load, part in enumerate(parts):
            if self._is_halved:
                part = expand.to_fnuz(part)
            if load in self._is_swapped:
                swapped = emit.shuffle(part, part, (2, 3, 0, 1))
                part = emit.select(self._is_swapped[load], swapped, part)
            tile.store_shared(part, emit.offset(self._thread_target, self._place(load, stage)))

    def _place(self, load: int, stage: int) -> int:
        return stage * self.stream.stage_bytes + load * self._load_bytes

    def _buffer(self, exists: Value | None) -> tile.Descriptor:
        size = self._size if exists is None else emit.select(exists, self._size, 0)
        return tile.Descriptor.at(self._first_row, size, self._flags)
