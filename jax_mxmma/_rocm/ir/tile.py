"""The tile layer: fragments in registers, and the instructions that load, multiply and write them.

A fragment takes its layout from the instruction that consumes or produces it. Memory has only a
shape, so a tile may be written one way and read another.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax_mxmma._core.formats import (
    BF16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    E8M0,
    F16,
    F32,
    I4,
    I8,
    I32,
    U4,
    U8,
    Element,
)  # fmt: skip
from jax_mxmma._rocm.hardware.chips import SPAN_LIMIT
from jax_mxmma._rocm.hardware.instructions import FNUZ, Instruction
from jax_mxmma._rocm.hardware.layout import Layout
from jax_mxmma._rocm.ir import emit
from jax_mxmma._rocm.ir.emit import Int, Value
from jax_mxmma._rocm.ir.lds import ZERO_BYTES, Access, Padding, SharedTile

MLIR_TYPES = {
    E2M1: "f4E2M1FN", E2M3: "f6E2M3FN", E3M2: "f6E3M2FN", E4M3: "f8E4M3FN", E5M2: "f8E5M2",
    FNUZ: "f8E4M3FNUZ", E8M0: "f8E8M0FNU", BF16: "bf16", F16: "f16", F32: "f32",
    I4: "i4", U4: "i4", I8: "i8", U8: "i8", I32: "i32",
}  # fmt: skip
MASKED = -SPAN_LIMIT  # An offset beyond every buffer: a load gives zeros, a store does nothing.


@dataclasses.dataclass(frozen=True)
class Fragment:
    """A wave's piece of a matrix. Inputs are `i32` words; accumulators have their own type."""

    value: Value
    element: Element | None  # `None` for the positions of sparse values.
    layout: Layout


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """A range-checked window on global memory."""

    value: Value

    @classmethod
    def at(cls, pointer: Value, size: Int, flags: Int) -> "Descriptor":
        stride, records = emit.constant(0, "i16"), emit.constant(emit.widen(size), "i64")
        operands = pointer, stride, records, emit.constant(flags)
        return cls(emit.pure("rocdl.make.buffer.rsrc", emit.BUFFER, *operands))

    def load(self, size: int, lane_offset: Value, wave_offset: Int, policy: int = 0) -> Value:
        operands = self.value, lane_offset, emit.constant(wave_offset)
        hints = {"aux": policy} if policy else {}
        return emit.op("rocdl.raw.ptr.buffer.load", emit.bytes_type(size), *operands, **hints)

    def load_to_lds(
        self, size: int, lane_offset: Int, wave_offset: Int, target: Value, both: int = 0
    ) -> None:
        """Lane `l` writes at `target + l * size`. Only `wait_for_loads` waits for it.

        `both` is added to the lane's offset and to the target.
        """
        numbers = map(emit.constant, (size, lane_offset, wave_offset, both))
        emit.op("rocdl.raw.ptr.buffer.load.async.lds", None, self.value, target, *numbers)

    def store(self, value: Value, lane_offset: Value) -> None:
        operands = value, self.value, lane_offset, emit.constant(0)
        emit.op("rocdl.raw.ptr.buffer.store", None, *operands)


@dataclasses.dataclass(frozen=True)
class SharedWindow:
    """A window on LDS, whose loads mean what a `Descriptor`'s do. It needs `clear_before`."""

    pointer: Value
    size: Int

    def load(self, size: int, lane_offset: Value, wave_offset: Int, policy: int = 0) -> Value:
        is_inside = emit.less(lane_offset, self.size)
        offset = emit.select(is_inside, lane_offset + wave_offset, -ZERO_BYTES)
        return load_shared(emit.offset(self.pointer, offset), size)


def clear_before(pointer: Value) -> None:
    """Writes the zeros that loads from outside a window at `pointer` will read."""
    store_shared(emit.constant(0, emit.bytes_type(ZERO_BYTES)), emit.offset(pointer, -ZERO_BYTES))


def window(pointer: Value, start: Int, size: Int, flags: Int) -> Descriptor | SharedWindow:
    """So many bytes of a buffer, from `start` on. If it is in LDS, those are all that is there."""
    if pointer.type == emit.SHARED:
        return SharedWindow(pointer, size)
    return Descriptor.at(emit.offset(pointer, start), size, flags)


def wait_for_loads(in_flight: int) -> None:
    """Waits for all but the wave's newest `in_flight` loads, or as many as the counter holds."""
    emit.op("amdgpu.memory_counter_wait", None, load=min(in_flight, 62))


def load_tensor(
    source: Value,
    pitch: int,
    target: Value,
    padding: Padding | None,
    shape: tuple[int, int],
    existing: tuple[Int, Int],
) -> None:
    """The wave copies `shape` rows and bytes to LDS, with zeros beyond the `existing` ones.

    All sizes are whole words. Only `wait_for_tensors` waits for it.
    """
    address = emit.pure("llvm.ptrtoint", "i64", source)
    low, high = (emit.convert("trunci", half, "i32") for half in (address, address >> 32))
    is_valid, is_image, in_words, is_padded = 1, -(1 << 31), 2 << 16, 1 << 20
    mode = in_words
    if padding:
        mode |= is_padded | padding.interval.bit_length() - 4 << 22 | padding.amount // 4 - 1 << 25
    (rows, length), (existing_rows, existing_length) = shape, existing
    groups: list[list[Int]] = [
        [is_valid, emit.pure("llvm.ptrtoint", "i32", target), low, high | is_image],
        [mode, existing_length << 14, existing_rows << 16, length << 14, rows, pitch // 4, 0, 0],
        [0] * 4, [0] * 4, [0] * 8,
    ]  # fmt: skip
    operands = [emit.from_elements([emit.constant(word) for word in group]) for group in groups]
    # LLVM counts the load among the vector instructions that must follow a matrix one. It is none,
    # so a real one goes with it, and nothing may come between the two.
    keep_order()
    emit.op(
        "llvm.inline_asm", None, asm_string='"v_nop"', constraints='""', has_side_effects="unit"
    )
    emit.op("rocdl.tensor.load.to.lds", None, *operands)
    keep_order()


def wait_for_tensors(in_flight: int) -> None:
    emit.op("amdgpu.memory_counter_wait", None, tensor=in_flight)


def wait_for_reads() -> None:
    emit.op("amdgpu.memory_counter_wait", None, ds=0)


def barrier() -> None:
    """Finishes the wave's reads and writes of LDS, and waits for the other waves."""
    emit.op("amdgpu.lds_barrier", None)


def keep_order() -> None:
    """Stops LLVM's scheduler from moving any instruction across this point."""
    emit.op("rocdl.sched.barrier", None, mask="#rocdl<sched_group_mask none>")


def vacate(registers: range) -> None:
    """What outlives this point gets none of these vector registers."""
    clobbers = ",".join(f"~{{v{index}}}" for index in registers)
    asm = {"asm_string": '""', "constraints": f'"{clobbers}"', "has_side_effects": "unit"}
    emit.op("llvm.inline_asm", None, **asm)
    keep_order()


def load_shared(pointer: Value, size: int, *, is_alone: bool = False) -> Value:
    """Reads LDS. Unless the read `is_alone`, LLVM may pair it with another."""
    flags = {"volatile_": "unit"} if is_alone else {}
    return emit.op("llvm.load", emit.bytes_type(size), pointer, alignment=f"{size} : i64", **flags)


def store_shared(value: Value, pointer: Value) -> None:
    size = value.length * int(value.scalar[1:]) // 8
    emit.op("llvm.store", None, value, pointer, alignment=f"{size} : i64")


def addresses(
    tile: SharedTile, access: Access, lane: Value, first_row: Int, step: Int, flip: Int = 0
) -> list[Value]:
    """Where this lane finds its pieces of the fragment at `first_row` and `step`."""
    row, byte = access.layout.row(lane) + first_row, access.lane_byte(lane)
    places = [tile.address(row, byte + at, flip) for at in access.piece_bytes(step)]
    # Or LLVM adds the tile's start to each read's offset, and needs a register when that overflows.
    return [emit.shared(emit.fenced(at) if flip == 0 else at) for at in places]


def zeros(instruction: Instruction) -> Fragment:
    element, layout = instruction.accumulator, instruction.result
    value = emit.constant(0, emit.vector(layout.count, MLIR_TYPES[element]))
    return Fragment(value, element, layout)


@dataclasses.dataclass(frozen=True)
class Mma:
    """An instruction with fragments that fit it. Each method gives the sums `c + a @ b.T`."""

    instruction: Instruction
    a: Fragment
    b: Fragment
    c: Fragment

    def __post_init__(self) -> None:
        instruction = self.instruction
        self._check("a", self.a, instruction.a.layouts)
        self._check("b", self.b, instruction.b.layouts)
        self._check("c", self.c, {instruction.accumulator: instruction.result})

    def dense(self, *, clamp: bool = False) -> Value:
        flags = {"unsignedA": self.a.element in (U4, U8), "unsignedB": self.b.element in (U4, U8)}
        flags["clamp"] = clamp
        return self._emit(**{name: "unit" for name, is_set in flags.items() if is_set})

    def scaled(self, a_scale: Fragment, b_scale: Fragment, selector: int) -> Value:
        """`selector` picks a byte of the scale registers, where an instruction takes only one."""
        instruction = self.instruction
        self._check("a's scale", a_scale, {instruction.scale: instruction.a.scales})
        self._check("b's scale", b_scale, {instruction.scale: instruction.b.scales})
        scales = _typed(a_scale), _typed(b_scale)
        if instruction.op == "scaled_mfma":
            return self._emit(*scales, scalesIdxA=selector, scalesIdxB=selector)
        return self._emit(*scales, a_first_scale_lane=0, b_first_scale_lane=0)

    def sparse(self, index: Fragment, *, clamp: bool, reuse: tuple[bool, bool]) -> Value:
        self._check("a's index", index, {None: self.instruction.a.index})
        bits = 2 * index.layout.count
        if self.instruction.op == "sparse_mfma":
            type = emit.vector(32 // bits, f"i{bits}") if bits < 32 else "i32"
            return self._emit(emit.bitcast(index.value, type))
        # amdgpu.sparse_wmma loses the signs of integers and the top half of a 64-bit index, and its
        # attributes for signs, clamp and reuse abort LLVM.
        if self.c.element == I32 or bits == 64 or any(reuse):
            return self._swmmac(index.value, clamp, reuse)
        wave = {"wave64": "unit"} if self.instruction.wave_size == 64 else {}
        return self._emit(emit.bitcast(index.value, emit.vector(4, "i8")), **wave)

    def _emit(self, *others: Value, **attributes: str | int) -> Value:
        name, (m, n, k) = f"amdgpu.{self.instruction.op}", self.instruction.shape
        operands = _typed(self.a), _typed(self.b), self.c.value, *others
        return emit.op(name, self.c.value.type, *operands, m=m, n=n, k=k, **attributes)

    def _swmmac(self, index: Value, clamp: bool, reuse: tuple[bool, bool]) -> Value:
        def operand(fragment: Fragment) -> Value:
            if fragment.element in (F16, BF16):
                return _typed(fragment)
            return emit.bitcast(fragment.value, emit.bytes_type(4 * fragment.value.length))

        def flag(is_set: bool) -> Value:
            return emit.constant(int(is_set), "i1")

        name = self.instruction.mnemonic.removeprefix("v_").replace("_", ".")
        signs = [fragment.element in (I4, I8) for fragment in (self.a, self.b)]
        a, b, c = operand(self.a), operand(self.b), self.c.value
        if index.length == 1:
            flags = {"signA": signs[0], "signB": signs[1], "clamp": clamp}
            flags |= {"reuseA": reuse[0], "reuseB": reuse[1]}
            given = {key: "true" for key, is_set in flags.items() if is_set}
            return emit.op(f"rocdl.{name}", c.type, a, b, c, emit.bitcast(index, "i32"), **given)
        # The rocdl operations take only 32 bits of index too.
        operands = [a, b, c, emit.bitcast(index, "i64"), *map(flag, reuse)]
        if self.c.element == I32:
            operands = [flag(signs[0]), a, flag(signs[1]), *operands[1:], flag(clamp)]
        return emit.intrinsic(f"llvm.amdgcn.{name}", c.type, *operands)

    def _check(self, name: str, fragment: Fragment, layouts: Mapping[Any, Layout | None]) -> None:
        """`layouts` has the layout of each element that the instruction takes there."""

        def mismatch(found: object, expected: object) -> TypeError:
            mnemonic = self.instruction.mnemonic
            return TypeError(f"{name} holds {found}, but {mnemonic} takes {expected}")

        if fragment.element not in layouts:
            expected = " or ".join(str(element or "positions") for element in layouts)
            raise mismatch(fragment.element or "positions", expected)
        if fragment.layout != layouts[fragment.element]:
            raise mismatch(fragment.layout, layouts[fragment.element])


def write(
    buffer: Descriptor,
    fragments: Sequence[Fragment],
    element: Element,
    lane: Value,
    row_length: int,
    first_column: int,
    columns: Int | None,
    is_skipped: Value | None = None,
) -> None:
    """Stores accumulators whose runs interleave along the rows of `buffer`.

    If `columns` is given, only so many exist. Rows that do not exist lie beyond the buffer. A lane
    that `is_skipped` stores nothing.
    """
    layout, size = fragments[0].layout, element.bits // 8
    pooled = layout.widened(len(fragments))
    # No store may straddle the end of a row.
    width = math.gcd(pooled.run, 16 // size, row_length)
    lane_column = pooled.first_column(lane)
    # A row beyond the buffer could wrap round to an offset inside it.
    last_row = (SPAN_LIMIT - 1) // (row_length * size)
    row = emit.minimum(layout.row(lane), last_row) if last_row < layout.rows else layout.row(lane)
    lane_offset = (row * row_length + lane_column) * size
    if is_skipped:
        lane_offset = emit.select(is_skipped, MASKED, lane_offset)
    for index, start in enumerate(pooled.run_starts):
        runs = [emit.part(each.value, index, len(layout.run_starts)) for each in fragments]
        values = rounded(emit.concatenate(runs), element)
        for piece in range(pooled.run // width):
            column = first_column + start + piece * width
            offset = lane_offset + column * size
            if columns is not None:
                offset = emit.select(emit.less(lane_column + column, columns), offset, MASKED)
            data = emit.part(values, piece, pooled.run // width)
            buffer.store(emit.bitcast(data, emit.bytes_type(width * size)), offset)


def rounded(value: Value, element: Element) -> Value:
    if value.scalar == MLIR_TYPES[element]:
        return value
    return emit.convert("truncf", emit.convert("extf", value, "f32"), MLIR_TYPES[element])


def _typed(fragment: Fragment) -> Value:
    assert fragment.element
    length = 32 * fragment.value.length // fragment.element.bits
    scalar = MLIR_TYPES[fragment.element]
    return emit.bitcast(fragment.value, emit.vector(length, scalar) if length > 1 else scalar)
