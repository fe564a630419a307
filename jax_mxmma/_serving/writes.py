"""The primitives that write whole rows to a cache, or choose among them, done on each leaf."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._core.problem import Shape
from jax_mxmma._interpreter.handler import Site
from jax_mxmma._interpreter.stored import RowForm
from jax_mxmma._interpreter.views import MustExpand, Value
from jax_mxmma._ops import updates

_CUT = "only part of its blocked axis is written to"


class Write(NamedTuple):
    """`function` makes a leaf of the result from that of each source, laid out in its form."""

    function: Callable[..., jax.Array]
    sources: list[tuple[Value, RowForm]]


def _dynamic_update_slice(site: Site, form: RowForm, old: Value, new: Value, *starts: Any) -> Write:
    if tuple(new.shape[axis] for axis in form.blocked) != form.sizes:
        raise MustExpand(_CUT)
    corner = [*(starts[axis] for axis in form.rows), np.zeros((), jnp.result_type(starts[0]))]

    def update(old: jax.Array, new: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice(old, new, corner, allow_negative_indices=False)

    return Write(update, [(old, form), (new, form)])


def _scatter(site: Site, form: RowForm, old: Value, indices: jax.Array, new: Value) -> Write:
    params = site.eqn.params
    numbers, mode = params["dimension_numbers"], params["mode"]
    if params["update_jaxpr"] is not None:
        raise MustExpand("a function is applied to its elements")
    if new.shape == old.shape and not indices.shape[-1]:  # As in `x.at[...].set(new)`.
        return Write(lambda old, new: new, [(old, form), (new, form)])

    # Each axis of the cache that a window spans, and the axis of `new` along which it does.
    absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    spanned = [axis - old.ndim for axis in range(old.ndim) if axis not in absent]
    windows = dict(zip(spanned, (x - new.ndim for x in numbers.update_window_dims), strict=True))
    if tuple(x in windows and new.shape[windows[x]] for x in form.blocked) != form.sizes:
        raise MustExpand(_CUT)
    # A start along a blocked axis can only be clipped to 0, unless it may drop the write.
    indexed = [axis - old.ndim for axis in numbers.scatter_dims_to_operand_dims]
    columns = [i for i, axis in enumerate(indexed) if axis in form.rows]
    if len(columns) < len(indexed):
        if mode == lax.GatherScatterMode.FILL_OR_DROP:
            raise MustExpand(_CUT)
        indices = indices[..., np.array(columns, int)]

    def stored(axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(form.rows.index(axis % old.ndim - old.ndim) for axis in axes)

    # The leaves of `new` have the axes of the indices, and then those of a window.
    batch = [axis for axis in range(-new.ndim, 0) if axis not in windows.values()]
    rows = (*batch, *(windows[axis] for axis in form.rows if axis in windows))
    new_form = dataclasses.replace(
        form, rows=rows, blocked=(*map(windows.__getitem__, form.blocked),)
    )
    numbers = lax.ScatterDimensionNumbers(
        tuple(range(len(batch), len(rows) + 1)),
        tuple(sorted(stored(numbers.inserted_window_dims))),
        stored([indexed[i] for i in columns]),
        *_sorted_pairs(
            stored(numbers.operand_batching_dims), numbers.scatter_indices_batching_dims
        ),
    )
    is_unique = params["unique_indices"]

    def scatter(old: jax.Array, new: jax.Array) -> jax.Array:
        if not is_unique:
            new = updates.agreeing(new, _targets(old.shape, indices, new.shape, numbers, mode))
        is_sorted = params["indices_are_sorted"] and form.rows == tuple(sorted(form.rows))
        options = {"indices_are_sorted": is_sorted, "unique_indices": is_unique, "mode": mode}
        return lax.scatter(old, indices, new, numbers, **options)

    return Write(scatter, [(old, form), (new, new_form)])


def _sorted_pairs(first: Sequence[int], second: Sequence[int]) -> tuple[Shape, Shape]:
    order = np.argsort(first).tolist()
    return tuple(first[i] for i in order), tuple(second[i] for i in order)


def _targets(
    old: Shape, indices: jax.Array, new: Shape, numbers: lax.ScatterDimensionNumbers, mode: Any
) -> jax.Array:
    """A number for the place that each new row goes to, or -1 if it is dropped."""
    named = (*numbers.scatter_dims_to_operand_dims, *numbers.operand_batching_dims)
    absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    if not np.prod(indices.shape[:-1]) > 1:
        return jnp.zeros((), jnp.int32)
    window = iter(new[indices.ndim - 1 :])
    sizes = [1 if axis in absent else next(window) for axis in range(len(old))]
    places = updates.numbered([size if axis in named else 1 for axis, size in enumerate(old)])
    sizes = [*map(min, sizes, places.shape)]
    reading = lax.GatherDimensionNumbers._make(numbers)
    return lax.gather(places, indices, reading, sizes, mode=mode, fill_value=-1)


def _concatenate(site: Site, form: RowForm, *pieces: Value) -> Write:
    axis = site.eqn.params["dimension"] - pieces[0].ndim
    if axis in form.blocked:
        raise MustExpand("it is concatenated along its blocked axis")
    sources = [(x, form) for x in pieces]
    return Write(lambda *leaves: lax.concatenate(leaves, form.rows.index(axis)), sources)


def _stack(site: Site, form: RowForm, *pieces: Value) -> Write:
    """The new axis is the first of the leaves. `result_form` says where the result has it."""
    return Write(lambda *leaves: jnp.stack(leaves), [(x, form) for x in pieces])


def _pad(site: Site, form: RowForm, old: Value, fill: jax.Array) -> Write:
    config = site.eqn.params["padding_config"]
    if any(any(config[axis]) for axis in form.blocked):
        raise MustExpand("it is padded along its blocked axis")
    config = [*(config[axis] for axis in form.rows), (0, 0, 0)]
    shape = [old.shape[axis] if axis in form.blocked else 1 for axis in range(-old.ndim, 0)]

    def pad(old: jax.Array, row: jax.Array) -> jax.Array:
        is_old = lax.pad(jnp.ones((*old.shape[:-1], 1), bool), False, config)
        return jnp.where(is_old, lax.pad(old, np.zeros((), old.dtype), config), row)

    return Write(pad, [(old, form), (jnp.broadcast_to(fill, shape), form)])


def _select(site: Site, form: RowForm, which: jax.Array, *cases: Value) -> Write:
    if jnp.ndim(which):
        if any(axis + which.ndim not in site.steady_axes for axis in form.blocked):
            raise MustExpand("select_n may choose among the elements of a block")
        which = which.transpose(form.rows + form.blocked)[..., *[0] * len(form.blocked), None]

    def select(*leaves: jax.Array) -> jax.Array:
        return lax.select_n(jnp.broadcast_to(which, leaves[0].shape), *leaves)

    return Write(select, [(x, form) for x in cases])


def result_form(site: Site, form: RowForm) -> RowForm:
    """That of the result, for a cache in `form`."""
    if site.eqn.primitive.name != "stack":
        return form
    new = site.eqn.params["axis"] - site.eqn.outvars[0].aval.ndim
    rows, blocked = (tuple(x - (x <= new) for x in axes) for axes in (form.rows, form.blocked))
    return dataclasses.replace(form, rows=(new, *rows), blocked=blocked)


# These write into their first operand. The others treat all their arrays alike.
IN_PLACE = ("dynamic_update_slice", "scatter")
WRITES: dict[str, Callable[..., Write]] = {
    "concatenate": _concatenate,
    "dynamic_update_slice": _dynamic_update_slice,
    "pad": _pad,
    "scatter": _scatter,
    "select_n": _select,
    "stack": _stack,
}
