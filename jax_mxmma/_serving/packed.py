"""Reads a view of an `MXArray`: which of its packed rows, and their values."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._core.formats import SCALED_FORMATS, WHOLE
from jax_mxmma._core.problem import Shape
from jax_mxmma._interpreter.views import (
    Digit,
    Digits,
    MustExpand,
    View,
    count,
    in_stored_order,
    run_of,
    sizes_of,
)
from jax_mxmma._ops.mxarray import MXArray, changed, format_of, move_rows, parts_of
from jax_mxmma._ops.quantize import dequantize

# Matrices of fewer rows are copied together, since a kernel's tiles would be mostly empty.
_FEWEST_ROWS_IN_PLACE = 32
_SHORTEST_BLOCK = min(x.block for x in SCALED_FORMATS.values() if x.block)


def blocked_run(w: View, digits: Digits) -> Digits:
    """The digits among `digits` that step through neighbouring elements of the blocked axis."""
    return run_of(digit for digit in digits if digit.axis == w.source.axis)


def pack(w: View, outer: Digits, run: Digits) -> MXArray:
    """The part of the source that `w` shows, with an axis for each of `outer` and one for `run`.

    An axis along which `w` is broadcast has size 1. Only rows that are out of order are copied.
    """
    q, k = w.source, count(run)
    if k == q.shape[q.axis]:
        return _rows(w, outer)
    format = format_of(q)
    unit, stored = format.block or format.padding_unit, format.stored_length(q.shape[q.axis])
    if k < _SHORTEST_BLOCK or math.gcd(k, stored, *w.steps(q.axis, outer)) % unit:
        raise MustExpand(f"its blocks, along axis {q.axis}, are cut")
    blocks = _rescaled(w, q.axis, lambda steps: steps // unit)
    coarse = tuple(x._replace(stride=x.stride // unit) if x.axis == q.axis else x for x in outer)
    coarse = (*coarse, Digit(q.axis, 1, k // unit))

    def cut(leaf: jax.Array) -> jax.Array:
        leaf = leaf.reshape(*leaf.shape[:-1], stored // unit, -1)
        leaf = blocks.arrange(leaf, (*_row_axes(q), q.axis), coarse)
        return leaf.reshape(*leaf.shape[:-2], -1)

    data = cut(q.data_bits)

    def of_rows(leaf: jax.Array) -> jax.Array:
        return jnp.broadcast_to(w.arrange(leaf, _row_axes(q), outer), (*data.shape[:-1], 1))

    moves = {part.name: of_rows if part.extent == WHOLE else cut for part in format.parts}
    scales = {name: moves[name](leaf) for name, leaf in parts_of(q).items() if name != "data"}
    return changed(q, {"data": data} | scales, length=None, axis=-1)


def as_array(w: View, axes: Sequence[Digits], run: Digits) -> MXArray:
    """The view as an array that has an axis for each of `axes`, and then the blocked one."""
    outer = sum(axes, ())
    return _reshaped(pack(w, outer, run), sizes_of(outer), (*map(count, axes), -1))


def matrices(w: View, outer: Digits, rows: Digits, joined: Digits, run: Digits) -> MXArray:
    """The view as `[*outer, N, K]`, where K holds a `run` for each of `joined`. See `can_join`."""
    q = pack(w, outer + rows + joined, run)
    batch = q.shape[: len(outer)]
    return _reshaped(q, (*batch, *sizes_of(rows + joined)), (*batch, count(rows), -1))


def can_join(w: View, run: Digits) -> bool:
    """Whether runs laid end to end are one row, with no short block and no scale of their own."""
    block = format_of(w.source).block
    is_whole = bool(block) and count(run) % block == 0
    return is_whole and w.source.global_scale_bits is None and not w.fills(w.digits())


def narrowed(w: View) -> View:
    """Copies out a layer of experts that devices share, since their stack is read as one axis."""
    q, axes = w.source, _row_axes(w.source)
    if not _is_split(q) or len(axes) < 3 or axes[0] in w.source_axes():
        return w
    return _narrowed_along(w, axes[0])


def _narrowed_along(w: View, axis: int) -> View:
    """Cuts the source down to the one position that `w` has along `axis`, if it has only one."""
    q, index = w.source, jnp.asarray(w.positions(axis, w.digits()))
    if index.size > 1:
        return w
    stored = _row_axes(q).index(axis)
    q = move_rows(lambda leaf: lax.dynamic_slice_in_dim(leaf, index.reshape(()), 1, stored), q)
    return _rescaled(dataclasses.replace(w, source=q), axis, lambda steps: 0)


def in_place(w: View, digits: Digits, free: Digits) -> tuple[MXArray, Digits] | None:
    """The whole source as a stack of matrices, if that saves a copy of the rows in `digits`.

    Also gives the `free` digits that run down each matrix. `matrix_index` gives the rest.
    """
    q, strides = w.source, _row_strides(w.source)
    total = math.prod(q.shape[axis] for axis in strides)
    own = [digit for digit in digits if digit.axis < q.ndim]
    if count(own) == total:
        return None
    flat = {Digit(0, x.stride * strides[x.axis], x.size): x for x in free if x in own}
    rows = tuple(flat[digit] for digit in run_of(flat))
    while rows:
        others = tuple(digit for digit in digits if digit not in rows)
        steps = [step * strides[axis] for axis in strides for step in w.steps(axis, others)]
        if math.gcd(total, *steps) % count(rows) == 0:
            break
        rows = rows[1:]
    if not rows or (len(rows) < len(flat) and count(rows) < _FEWEST_ROWS_IN_PLACE):
        return None
    # Joining axes that are split among devices would gather the whole stack.
    is_one_pick = all(offsets.size == 1 for table in w.tables for offsets in table.offsets)
    if _is_split(q) and is_one_pick and count(rows) != next(iter(strides.values())):
        return None
    stack = move_rows(lambda leaf: leaf.reshape(-1, count(rows), leaf.shape[-1]), q)
    return changed(stack, axis=-1), rows


def matrix_index(w: View, outer: Digits, rows: Digits) -> jax.Array:
    """Which matrix of `in_place`'s stack holds `rows`, with an axis for each of `outer`."""
    strides = _row_strides(w.source)
    first_row = sum(w.positions(axis, outer) * stride for axis, stride in strides.items())
    return jnp.asarray(first_row // count(rows))


def values(w: View) -> jax.Array:
    """Expands only the rows that `w` has."""
    digits = w.digits()
    run = blocked_run(w, digits)
    outer = tuple(digit for digit in digits if digit not in run)
    try:
        rows = dequantize(pack(w, outer, run), w.casts[0])
    except MustExpand:
        return _scattered(w)
    rows = rows.reshape((*rows.shape[:-1], *sizes_of(run)))
    return w.finish(rows.transpose([*map((outer + run).index, digits)]))


def _scattered(w: View) -> jax.Array:
    """Elements that are no whole blocks. No row is expanded more often than the source has rows."""
    digits, axes = w.digits(), _row_axes(w.source)
    for axis in axes:
        w = _narrowed_along(w, axis)
    q, rows = w.source, np.broadcast_shapes(*(w.positions(axis, digits).shape for axis in axes))
    if math.prod(rows) >= math.prod(q.shape[axis] for axis in axes):
        return dataclasses.replace(w, source=dequantize(q, w.casts[0])).values()
    places = jnp.asarray(w.positions(q.axis, digits))[..., None]
    chosen = dequantize(_rows(w, digits), w.casts[0])
    return w.finish(jnp.take_along_axis(chosen, places, -1, mode="promise_in_bounds")[..., 0])


def _rows(w: View, digits: Digits) -> MXArray:
    q = w.source
    axes = _row_axes(q)
    q = changed(q, axis=-1)
    is_all = count(digits) == math.prod(q.shape[:-1]) and all(x.axis in axes for x in digits)
    if is_all and in_stored_order(digits) == digits:
        return move_rows(lambda leaf: leaf.reshape(*sizes_of(digits), leaf.shape[-1]), q)
    return move_rows(lambda leaf: w.arrange(leaf, axes, digits), q)


def _reshaped(q: MXArray, spread: Shape, shape: Shape) -> MXArray:
    """Broadcasts the rows of `q` to `spread`, and then reshapes its leaves to `shape`."""
    if q.shape[:-1] != spread:
        q = move_rows(lambda leaf: jnp.broadcast_to(leaf, (*spread, leaf.shape[-1])), q)
    return move_rows(lambda leaf: leaf.reshape(shape), q)


def _rescaled(w: View, axis: int, change: Callable[[int], int]) -> View:
    """Changes the start along `axis`, and the steps that tables take along it."""

    def changed(along: int, steps: int) -> int:
        return change(steps) if along == axis else steps

    tables = tuple(
        dataclasses.replace(table, targets=tuple((x, changed(x, n)) for x, n in table.targets))
        for table in w.tables
    )
    starts = tuple(changed(*pair) for pair in enumerate(w.starts))
    return dataclasses.replace(w, tables=tables, starts=starts)


def _row_axes(q: MXArray) -> list[int]:
    return [axis for axis in range(q.ndim) if axis != q.axis]


def _row_strides(q: MXArray) -> dict[int, int]:
    axes = _row_axes(q)
    return {axis: math.prod(q.shape[x] for x in axes[i + 1 :]) for i, axis in enumerate(axes)}


def _is_split(q: MXArray) -> bool:
    mesh = jax.typeof(q.data_bits).sharding.mesh
    return any(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes)
