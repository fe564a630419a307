"""A lane's loads of both operands, straight to its registers. What does not exist reads as zero."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator

from jax_mxmma._core.formats import WHOLE, Part, buffer_name
from jax_mxmma._rocm.ir import emit, tile
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.kernels.across.plan import AcrossPlan
from jax_mxmma._rocm.kernels.feeding import READ_BYTES
from jax_mxmma._rocm.kernels.placement import Place, row_pitch, row_start

# What a lane has of one row of `b`, by the name of each part.
Row = dict[str, Value]
_SCALE_LOADS = 16  # In flight together.


class WeightLoader:
    """Loads `run` columns from `column` on, in `rows` rows. Those count from the lane's `first`."""

    def __init__(
        self, plan: AcrossPlan, arguments: dict[str, Value], place: Place,
        first: Int, rows: int, column: Value, run: int,
    ) -> None:  # fmt: skip
        self._plan, self._arguments, self._place = plan, arguments, place
        self._first, self._rows, self._column, self._run = first, rows, column, run

    def load(self, start: Int, most: int) -> list[Value]:
        """Starts the loads from at `most` so many rows, of which the first is `start`."""
        plan, loaded = self._plan, []
        start = emit.minimum(start, plan.across.n)
        count = emit.minimum(plan.across.n - start, most)
        for part in plan.parts:
            stored = plan.across.inputs[buffer_name("b", part.name)]
            pitch, (byte, size) = row_pitch(plan, stored), self._span(part)
            at = row_start(plan, stored, self._place, start)
            pointer = emit.offset(self._arguments[stored.name], at)
            buffer = tile.Descriptor.at(pointer, count * pitch, plan.chip.buffer_flags)
            first = byte + self._first * pitch
            for row in range(self._rows):
                loaded.append(
                    emit.convert("extui", buffer.load(size, first + row * pitch, 0), "i32")
                )
                tile.keep_order()  # Or LLVM sinks loads to their uses.
        return loaded

    def rows(self, loaded: list[Value]) -> list[Row]:
        names = [part.name for part in self._plan.parts]
        rows = [dict(zip(names, loaded[x :: self._rows], strict=True)) for x in range(self._rows)]
        return [row | {"data": self._aligned(row["data"])} for row in rows]

    def _span(self, part: Part) -> tuple[Value, int]:
        """Where a lane's load starts in a row, and its size. Elements come in whole words."""
        bits = part.element.bits
        if part.extent == 1:
            return self._column // 8 * bits & -4, -(-self._run * bits // 32) * 4
        block = self._column * 0 if part.extent == WHOLE else self._column // part.extent
        return block * (bits // 8), bits // 8

    def _aligned(self, words: Value) -> Value:
        """Every other run of eight FP6 starts in the middle of a word."""
        bits = self._plan.across.b.element.bits
        if self._run * bits % 32 == 0:
            return emit.concatenate([words])
        (low, high), shift = emit.elements(words), self._column * bits % 32
        straddled = emit.select(emit.equal(shift, 0), low, low >> 16 | high << 16)
        return emit.from_elements([straddled, high >> shift])


def common_scale(
    plan: AcrossPlan, arguments: dict[str, Value], place: Place, lane: Value
) -> tuple[Value, Value]:
    """The first row's global scale, and whether every row has it. All waves find the same."""
    stored, n = plan.across.inputs["b_global_scale"], plan.across.n
    pitch, item = row_pitch(plan, stored), stored.dtype.itemsize
    pointer = emit.offset(arguments[stored.name], row_start(plan, stored, place, 0))
    buffer = tile.Descriptor.at(pointer, n * pitch, plan.chip.buffer_flags)
    first = emit.uniform(buffer.load(item, emit.constant(0), 0))
    rows = math.gcd(n, READ_BYTES // item) if pitch == item else 1
    loads = min(_SCALE_LOADS, -(-n // (rows * plan.wave_size)))

    def compare(trip: Value, state: list[Value]) -> list[Value]:
        numbers = ((trip * loads + x) * plan.wave_size + lane for x in range(loads))
        starts = (emit.constant(emit.minimum(x * rows, n - rows)) for x in numbers)
        words = emit.concatenate([buffer.load(rows * item, x * pitch, 0) for x in starts])
        return [functools.reduce(operator.or_, (x ^ first for x in emit.elements(words)), state[0])]

    (differs,) = emit.repeat(-(-n // (loads * rows * plan.wave_size)), compare, [emit.constant(0)])
    lanes = emit.count_lanes(emit.less(0, differs), plan.wave_size)
    return emit.bitcast(first, "f32"), emit.equal(lanes, 0)


class RowLoader:
    """Loads a lane's part of each fragment of `a`, for a wave whose first row is `top`."""

    def __init__(
        self, plan: AcrossPlan, pointer: Value, place: Place, top: Int, lane: Value
    ) -> None:
        self._plan, stored = plan, plan.across.inputs["a"]
        self._length, self._item = stored.row_bytes, stored.dtype.itemsize
        top = emit.minimum(place.row + top, place.row_end)
        self._pointer = emit.offset(pointer, row_start(plan, stored, place, top))
        self._size = emit.minimum(place.row_end - top, plan.fragments * plan.runs) * self._length
        self._byte = plan.first_row(lane) * self._item
        rows = (lane % plan.runs + x * plan.runs for x in range(plan.fragments))
        self._offsets = [row * self._length + self._byte for row in rows]

    def load(self, start: Int) -> list[Value]:
        """Starts the loads of the step whose first row of `b` is `start`."""
        plan, loaded = self._plan, []
        first = emit.constant(emit.minimum(start, plan.across.n)) * self._item
        size = emit.select(emit.less(first, self._length), self._size, 0)
        buffer = tile.Descriptor.at(self._pointer, size, plan.chip.buffer_flags)
        for offset, at in itertools.product(self._offsets, range(0, plan.a_bytes, plan.a_width)):
            offset += at
            if plan.across.n % plan.step_rows:
                # A load that LLVM saw to be masked in every lane could not be `fenced`.
                is_inside = emit.less(emit.opaque(self._byte) + at, self._length - first)
                offset = emit.select(is_inside, offset, tile.MASKED)
            loaded.append(emit.convert("extui", buffer.load(plan.a_width, offset, first), "i32"))
            tile.keep_order()
        return loaded

    def fragments(self, loaded: list[Value]) -> Iterator[Value]:
        """The words of each."""
        if self._plan.a_width < 4:
            loaded = [low | high << 16 for low, high in zip(loaded[::2], loaded[1::2], strict=True)]
        count = len(loaded) // self._plan.fragments
        return (emit.concatenate(loaded[at : at + count]) for at in range(0, len(loaded), count))
