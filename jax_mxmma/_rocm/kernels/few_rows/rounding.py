"""Rounds a workgroup's rows of `a` into LDS, from where its loop reads them in place of buffers."""

import functools
from collections.abc import Callable

from jax_mxmma._core.formats import WHOLE, Part
from jax_mxmma._rocm.hardware.chips import SWIZZLE_LANES
from jax_mxmma._rocm.ir import blocks, emit, floats, tile
from jax_mxmma._rocm.ir.blocks import LaneBlock
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.feeding import READ_BYTES
from jax_mxmma._rocm.kernels.few_rows.plan import FewRowsPlan
from jax_mxmma._rocm.kernels.placement import Place, row_start, rows_of
from jax_mxmma._rocm.kernels.quantizer.tiling import RUN


class RowRounder:
    """Threads take the runs of all rows in turn. Every workgroup of a product does this anew."""

    def __init__(self, plan: FewRowsPlan, pointer: Value, place: Place, thread: Value) -> None:
        assert plan.a_source
        self._plan, self._source, self._thread = plan, plan.a_source, thread
        self._rows = rows_of(plan, "a", place).count
        values = plan.inputs[0]
        first, self._pitch = row_start(plan, values, place, place.row), values.row_bytes
        self._values = tile.window(pointer, first, self._rows * self._pitch, plan.chip.buffer_flags)
        self._loaded: dict[Value, Value] = {}

    def parts(self) -> dict[str, Value]:
        """Where in LDS each buffer of the rounded rows is, once all waves have filled them."""
        held = {name: emit.shared(start) for name, start in self._plan.held.items()}

        def clear() -> None:
            for pointer in held.values():
                tile.clear_before(pointer)

        emit.branch(emit.equal(self._thread, 0), clear)
        if self._source.rounding.spans_lines:
            self._each_run(self._offer_peak)
            tile.barrier()
        self._each_run(self._round)
        tile.barrier()
        return held

    def _each_run(self, work: Callable[[Value, list[LaneBlock]], None]) -> None:
        """`work` gets a run's number and its blocks. Past the last run, lanes have zeros."""
        plan, count = self._plan, self._rows * self._plan.row_runs

        def turn(number: Int, state: list[Value]) -> list[Value]:
            index = self._thread + number * plan.threads
            if index not in self._loaded:  # With one turn, both passes share their loads.
                self._loaded[index] = self._load(index)
            has_work = emit.less(emit.uniform(index), count)
            emit.branch(has_work, lambda: work(index, self._blocks(self._loaded[index])))
            return state

        if plan.held_rows * plan.row_runs <= plan.threads:
            turn(0, [])
        else:
            emit.repeat((count + (plan.threads - 1)) // plan.threads, turn, [])

    def _position(self, index: Value) -> tuple[Value, Value, Value]:
        """The row, the run within it, and whether there is such a one."""
        row, run = index // self._plan.row_runs, index % self._plan.row_runs
        return row, run, emit.less(row, self._rows) & emit.less(run, self._plan.problem.k // RUN)

    def _load(self, index: Value) -> Value:
        (row, run, exists), size = self._position(index), RUN * self._source.input.bits // 8
        start = emit.select(exists, row * self._pitch + run * size, tile.MASKED)
        steps = range(0, size, READ_BYTES)
        return emit.concatenate([self._values.load(READ_BYTES, start + at, 0) for at in steps])

    def _blocks(self, words: Value) -> list[LaneBlock]:
        codes = emit.bitcast(words, emit.vector(RUN, f"i{self._source.input.bits}"))
        values = floats.widen(codes, self._source.input)
        return blocks.split(self._plan.chip, self._source.rounding, values)

    def _offer_peak(self, index: Value, own: list[LaneBlock]) -> None:
        peak = functools.reduce(floats.larger, [block.peak for block in own])
        address = index // SWIZZLE_LANES * 4 + self._plan.peaks_start
        tile.store_shared(blocks.largest_of_lanes(peak, SWIZZLE_LANES), emit.shared(address))

    def _peak(self, row: Value) -> Value:
        """The largest of those that were offered for the row, or for all if they share a scale."""
        plan, size = self._plan, 4 * self._plan.row_runs // SWIZZLE_LANES
        if self._source.format.shares_scales:
            return blocks.largest_in_lds(plan.peaks_start, plan.held_rows * size)
        row = emit.constant(emit.minimum(row, self._rows - 1))
        return blocks.largest_in_lds(row * size + plan.peaks_start, size)

    def _round(self, index: Value, own: list[LaneBlock]) -> None:
        format, (row, run, exists) = self._source.format, self._position(index)
        peak = self._peak(row) if self._source.rounding.spans_lines else None
        if format.has_float_scale:
            peak = peak or blocks.largest_of_lanes(own[0].largest, format.block // RUN)
            results = own[0].quantize_under([peak], None)
        else:
            scale = peak and blocks.global_scale(format, peak)
            results = [*blocks.quantize_run(own, scale, [None] * len(own))]
            results += [floats.to_bits(scale)] if scale else []
        for name, part, value in zip(self._plan.held, format.parts, results, strict=True):
            store = functools.partial(self._store, name, part, value, row, run)
            sharing = max(1, part.extent // RUN) if part.extent != WHOLE else self._plan.row_runs
            emit.branch(exists & emit.equal(run % sharing, 0), store)

    def _store(self, name: str, part: Part, value: Value, row: Value, run: Value) -> None:
        size, plan = part.columns(RUN) * part.dtype.itemsize, self._plan
        address = row * (plan.problem.inputs[name].row_bytes + plan.gap(name)) + plan.held[name]
        if part.extent != WHOLE:
            address += run // max(1, part.extent // RUN) * size
        if size < 4:
            value = emit.convert("trunci", value, emit.bytes_type(size))
        step = min(size & -size, READ_BYTES)
        for index in range(size // step):
            pointer = emit.offset(emit.shared(address), index * step)
            tile.store_shared(emit.part(value, index, size // step), pointer)
