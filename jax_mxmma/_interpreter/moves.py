"""The primitives that only rearrange a weight, and so give another view of it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._core.problem import Shape
from jax_mxmma._interpreter.views import MustExpand, Value, View


def _cast(w: View, *, new_dtype: np.dtype, **_: object) -> View:
    if not jnp.issubdtype(new_dtype, jnp.floating) or np.dtype(new_dtype).itemsize < 2:
        raise MustExpand(f"it is cast to {new_dtype}")
    return w.cast(new_dtype)


def _reshape(w: View, *, new_sizes: Shape, dimensions: Shape | None, **_: object) -> View:
    return (w if dimensions is None else w.transpose(dimensions)).reshape(new_sizes)


def _squeeze(w: View, *, dimensions: Sequence[int]) -> View:
    return w.reshape([size for axis, size in enumerate(w.shape) if axis not in dimensions])


def _broadcast(w: View, *, shape: Shape, broadcast_dimensions: Shape, **_: object) -> View:
    return w.broadcast(shape, broadcast_dimensions)


def _slice(w: View, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> View:
    for axis, span in enumerate(map(range, start_indices, limit_indices, strides or [1] * w.ndim)):
        w = w.slice(axis, span.start, len(span), span.step)
    return w


def _split(w: View, *, sizes: Sequence[int], axis: int) -> list[View]:
    sizes = [*map(int, sizes)]
    starts = itertools.accumulate(sizes, initial=0)
    return [w.slice(axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def _unstack(w: View, *, axis: int) -> list[View]:
    return [_squeeze(w.slice(axis, i, 1), dimensions=[axis]) for i in range(w.shape[axis])]


def _dynamic_slice(w: View, *indices: jax.Array, slice_sizes: Shape) -> View:
    starts = {
        axis: _clipped(index, w.shape[axis] - slice_sizes[axis])
        for axis, index in enumerate(indices)
        if slice_sizes[axis] != w.shape[axis]
    }
    return w.windows((), starts, slice_sizes)


def _gather(
    w: View,
    indices: jax.Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    fill_value: float | None,
    **_: object,
) -> View:
    numbers, shape = dimension_numbers, indices.shape[:-1]
    starts, valid = {}, None
    for column, axis in enumerate(numbers.start_index_map):
        index = indices[..., column]
        starts[axis] = _clipped(index, w.shape[axis] - slice_sizes[axis])
        if mode == lax.GatherScatterMode.FILL_OR_DROP:
            valid = (starts[axis] == index) & (True if valid is None else valid)
    batches = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    starts |= {axis: lax.broadcasted_iota(jnp.int32, shape, along) for axis, along in batches}
    w = w.windows(shape, starts, slice_sizes, valid, math.nan if fill_value is None else fill_value)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    w = _squeeze(w, dimensions=[len(shape) + axis for axis in dropped])
    places = [axis for axis in range(w.ndim) if axis not in numbers.offset_dims]
    return w.transpose(np.argsort([*places, *numbers.offset_dims]).tolist())


def _clipped(index: jax.Array, last: int) -> jax.Array:
    index = jnp.asarray(index)
    return jnp.clip(index, 0, min(last, jnp.iinfo(index.dtype).max))


def _tile(w: View, *, reps: Sequence[int]) -> View:
    shape = [size for pair in zip(reps, w.shape, strict=True) for size in pair]
    repeated = w.broadcast(tuple(shape), range(1, len(shape), 2))
    return repeated.reshape([count * size for count, size in zip(reps, w.shape, strict=True)])


def _device_put(w: View, *others: Value, devices: Sequence[object], **_: object) -> View:
    if others or devices[0] is not None:
        raise MustExpand("device_put moves it")
    return w


def _stop_gradient(w: View) -> View:
    return dataclasses.replace(w, gains=lax.stop_gradient(w.gains)) if w.gains else w


# Packed leaves keep their own shardings, so constraints are dropped.
UNCHANGING = ("copy", "name", "pvary", "reshard", "sharding_constraint")
MOVES: dict[str, Callable[..., View | list[View]]] = {
    "broadcast_in_dim": _broadcast,
    "convert_element_type": _cast,
    "device_put": _device_put,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stop_gradient": _stop_gradient,
    "tile": _tile,
    "transpose": lambda w, permutation: w.transpose(permutation),
    "unstack": _unstack,
    **dict.fromkeys(UNCHANGING, lambda w, **_: w),
}
