"""What a matrix instruction computes from the registers of one wave.

The layouts here come from AMD's ISA guides and owe nothing to the generator's tables: were they
shared, a wrong layout would cancel out. Registers are arrays of `(..., lane, byte)`, and a layout
is a matrix that holds `lane * (elements per lane) + element` for each of its entries.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jax_mxmma._rocm.simulator import scalars
from jax_mxmma._rocm.simulator.errors import SimulationError
from jax_mxmma._rocm.simulator.targets import Family


@dataclasses.dataclass(frozen=True)
class Form:
    """`D[m, n] = C[m, n] + sum over k of A[m, k] * B[k, n]`, with types named as in MLIR."""

    family: Family
    wave_size: int
    m: int
    n: int
    k: int
    a: str
    b: str
    accumulator: str
    sparse: bool = False
    scaled: bool = False
    clamp: bool = False


@dataclasses.dataclass(frozen=True)
class Scales:
    registers: np.ndarray
    scalar: str = "f8E8M0FNU"
    # The byte of each lane on CDNA, and the half of the wave on gfx1250.
    selector: int = 0


@functools.cache
def _deal(rows: int, columns: int, edge: int, groups: tuple[int, ...], run: int) -> np.ndarray:
    """Lane `r + edge * g` holds row `r`. Runs of columns go to the `groups` in turn."""
    row, column = np.ogrid[:rows, :columns]
    share = columns // len(groups)
    run = min(run, share)
    turn, within = divmod(column, run)
    lane = row % edge + edge * np.array(groups)[turn % len(groups)]
    element = share * (row // edge) + run * (turn // len(groups)) + within
    return lane * (share * rows // edge) + element


def _groups(form: Form, *, interleaved: bool) -> tuple[int, ...]:
    if form.family == "rdna4" and form.wave_size == 64 and interleaved:
        return (0, 2, 1, 3)
    return tuple(range(form.wave_size // form.n))


def _input_layout(form: Form, rows: int, columns: int, bits: int, *, doubled: bool) -> np.ndarray:
    groups = _groups(form, interleaved=bits < 16)
    if form.family == "rdna4" and columns * bits < 32 * len(groups):
        groups = (0, 1)  # Less than a register a lane: the upper half of the wave sits out.
    narrow = form.family == "rdna4" or (
        form.family == "gfx1250" and bits <= 8 and not (form.scaled or form.sparse)
    )
    run_bits = 64 if narrow else 128
    if doubled and form.family != "cdna":
        run_bits *= 2
    return _deal(rows, columns, form.n, groups, 32 if bits == 6 else run_bits // bits)


def a_layout(form: Form) -> np.ndarray:
    """Where A's elements lie, by row and k, or by row and kept value where A is sparse."""
    columns = form.k // 2 if form.sparse else form.k
    return _input_layout(form, form.m, columns, scalars.width(form.a), doubled=False)


def b_layout(form: Form) -> np.ndarray:
    """Where B's elements lie, by column and k."""
    return _input_layout(form, form.n, form.k, scalars.width(form.b), doubled=form.sparse)


def index_layout(form: Form) -> np.ndarray:
    """The two-bit position of each kept value. On gfx1250 it is not in the value's lane."""
    if form.family == "gfx1250":
        return _deal(form.m, form.k // 2, form.n, (0, 1), form.k // 4)
    return a_layout(form)


@functools.cache
def _accumulator_order(form: Form) -> np.ndarray:
    """Which sum, numbered row by row, each element of each lane holds."""
    run = 8 if form.wave_size == 32 else 4
    layout = _deal(form.n, form.m, form.n, _groups(form, interleaved=True), run).T
    return np.argsort(layout, axis=None).reshape(form.wave_size, -1)


def _elements_per_lane(layout: np.ndarray) -> int:
    # Row 1 of an input starts lane 1.
    return int(layout[1, 0])


def _gather(codes: np.ndarray, layout: np.ndarray, name: str) -> np.ndarray:
    if codes.shape[-1] < (count := _elements_per_lane(layout)):
        raise SimulationError(
            f"{name} has {codes.shape[-1]} elements a lane, but the instruction reads {count}"
        )
    return codes[..., :count].reshape(*codes.shape[:-2], -1).take(layout, axis=-1)


def _input(registers: np.ndarray, scalar: str, layout: np.ndarray, name: str) -> np.ndarray:
    codes = scalars.regroup(registers, 8, scalars.width(scalar))
    return scalars.decode(_gather(codes, layout, name), scalar)


def _scaled(form: Form, values: np.ndarray, scales: Scales) -> np.ndarray:
    rows, registers = values.shape[-2], scales.registers
    if form.family == "cdna":
        by_block = registers[..., scales.selector].reshape(*registers.shape[:-2], -1, rows)
        codes = by_block.swapaxes(-1, -2)
    else:
        first = 0 if rows == form.wave_size else 16 * scales.selector
        codes = registers[..., first : first + rows, :]
    blocks = values.reshape(*values.shape[:-1], codes.shape[-1], -1)
    product = blocks * scalars.decode(codes, scales.scalar)[..., None]
    return product.reshape(*product.shape[:-2], -1)


def _sparse_product(
    form: Form, a: np.ndarray, b: np.ndarray, index: np.ndarray, index_set: int
) -> np.ndarray:
    layout = index_layout(form)
    fields = scalars.regroup(index, 8, 2)[..., index_set * _elements_per_lane(layout) :]
    k = _gather(fields, layout, "the sparsity index") + np.arange(form.k // 2) // 2 * 4
    waves = np.broadcast_shapes(k.shape[:-2], b.shape[:-2])
    rows_of_b = np.broadcast_to(b.swapaxes(-1, -2), (*waves, form.k, form.n)).reshape(-1, form.n)
    first_row = np.arange(0, len(rows_of_b), form.k).reshape(*waves, 1, 1)
    return (a[..., None, :] @ rows_of_b.take(first_row + k, axis=0))[..., 0, :]


def execute(
    form: Form,
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray,
    index: np.ndarray | None = None,
    *,
    scales: Sequence[Scales] = (),
    index_set: int = 0,
) -> np.ndarray:
    """Returns D's registers. The sum is exact to float64, and is rounded once."""
    left = _input(a, form.a, a_layout(form), "A")
    right = _input(b, form.b, b_layout(form), "B")
    if scales:
        left, right = _scaled(form, left, scales[0]), _scaled(form, right, scales[1])
    if index is None:
        product = left @ right.swapaxes(-1, -2)
    else:
        product = _sparse_product(form, left, right, index, index_set)

    bits = scalars.width(form.accumulator)
    by_lane = product.reshape(*product.shape[:-2], -1).take(_accumulator_order(form), axis=-1)
    total = by_lane + scalars.decode(scalars.regroup(c, 8, bits), form.accumulator)
    if scalars.is_integer(form.accumulator):
        if form.clamp:
            total = total.clip(-(2**31), 2**31 - 1)
        codes = scalars.wrap(total.astype(np.int64), bits)
    else:
        codes = scalars.encode(total, form.accumulator)
    return scalars.regroup(codes, bits, 8)
