"""Reads an index into the axes before the blocked one, which the leaves have too."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mxmma._core.problem import Shape


def of_rows(index: Any, shape: Shape, leading: int) -> tuple[Any, ...]:
    """The items for the `leading` axes of `shape`. Later axes must be taken whole."""
    items = [*map(_read, index if isinstance(index, tuple) else (index,))]
    spare = len(shape) - sum(map(_axes_taken, items))
    dots = [i for i, item in enumerate(items) if item is ...]
    # Between two arrays, dots that stand for no axis would still move the result's axes.
    if dots and (spare > 0 or not dots[0] or all(type(x) is slice for x in items[dots[0] + 1 :])):
        items[dots[0] : dots[0] + 1] = [slice(None)] * spare
    found, axis = [], 0
    for item in items:
        end = axis + _axes_taken(item)
        is_whole = isinstance(item, slice) and item == slice(None) and end <= len(shape)
        is_flag = _is_mask(item) and not item.ndim
        if item is ... or is_flag or (end > leading and not is_whole):
            raise IndexError(
                f"index is {index!r}; expected integers, slices or arrays for the {leading} axes "
                f"before the blocked one, in shape {shape}"
            )
        found += [item] * (end <= leading)
        axis = end
    return tuple(found)


def with_sizes(items: tuple[Any, ...], shape: Shape) -> Iterator[tuple[Any, int]]:
    """Each item once for each axis that it takes, with that axis's size."""
    return zip((x for x in items for _ in range(_axes_taken(x))), shape, strict=False)


def _read(item: Any) -> Any:
    """JAX needs a mask to be concrete, and raises if it is not."""
    is_known = isinstance(item, jax.Array) and not isinstance(item, jax.core.Tracer)
    if isinstance(item, bool | np.bool_) or (is_known and _is_mask(item)):
        return np.asarray(item)
    if isinstance(item, list):
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(item))
        return jnp.asarray(item) if is_traced else np.asarray(item, None if item else int)
    return item


def _is_mask(item: Any) -> bool:
    return getattr(item, "dtype", None) == np.bool_


def _axes_taken(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1
