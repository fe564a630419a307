"""Argument checks that several operations share."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_mxmma._backends.table import IMPLEMENTATIONS
from jax_mxmma._core.formats import I32, WIDE_FLOATS, Element
from jax_mxmma._core.messages import either, one_of
from jax_mxmma._core.recipes import Recipe
from jax_mxmma._rocm.config import KernelConfig


def array(name: str, x: object, min_ndim: int = 0) -> jax.Array:
    if not isinstance(x, jax.Array | np.ndarray | np.generic | float | int):
        raise TypeError(f"{name} is a {type(x).__name__}; expected an array")
    if np.ndim(x) < min_ndim:
        raise ValueError(f"{name} has shape {np.shape(x)}; expected at least {min_ndim} dimensions")
    return jnp.asarray(x)


def dtype_in(name: str, x: jax.Array, dtypes: Collection[Any], context: str = "") -> None:
    if x.dtype not in dtypes:
        expected = either([np.dtype(dtype).name for dtype in dtypes])
        raise TypeError(f"{name} has dtype {x.dtype}; expected {expected}{context}")


def wide_float(name: str, x: jax.Array, context: str = "") -> None:
    dtype_in(name, x, [element.dtype for element in WIDE_FLOATS], context)


def integers(name: str, x: object) -> jax.Array:
    if isinstance(x, int) and not isinstance(x, bool):
        x = np.int32(min(max(x, -(2**31)), 2**31 - 1))
    elif isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu" and x.itemsize > 4:
        x = np.clip(x, -(2**31) * (x.dtype.kind == "i"), 2**31 - 1)  # Or JAX would wrap it.
    x = array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {x.dtype}; expected integers")
    return x


def backend(implementation: object, config: object = None) -> None:
    one_of("implementation", implementation, IMPLEMENTATIONS)
    if not isinstance(config, KernelConfig | None):
        raise TypeError(f"config is {config!r}; expected a jax_mxmma.KernelConfig or None")


def reduction_order(order: object) -> None:
    """JAX's own products run in no other order either, outside Pallas."""
    if getattr(order, "name", order) not in (None, "unordered"):
        raise ValueError(
            f"reduction_order is {order!r}; expected None or 'unordered', since each kernel adds "
            "in an order of its own"
        )


def result_element(
    dtype: DTypeLike | None, integer: bool = False, name: str = "preferred_element_type"
) -> Element:
    choices = (I32, *WIDE_FLOATS) if integer else WIDE_FLOATS
    if dtype is None:
        return choices[0]
    try:
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    except TypeError:
        dtype = repr(dtype)
    for element in choices:
        if element.dtype.name == str(dtype):
            return element
    raise TypeError(f"{name} is {dtype}; expected {either([x.dtype.name for x in choices])}")


def random_key(key: object) -> jax.Array | None:
    if key is None:
        return None
    if isinstance(key, jax.Array | np.ndarray):
        if key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(jnp.asarray(key))
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
            return key  # type: ignore[return-value]
    raise TypeError(f"key is {key!r}; expected one key, such as jax.random.key(0)")


def key_for(recipe: Recipe, given: Recipe | str | None, key: object) -> None:
    """`given` is the recipe as the caller named it."""
    if key is None and recipe.needs_key:
        raise ValueError(
            f"key is None, but recipe {given!r} rounds or rotates at random; expected a fresh key "
            "for each step, such as jax.random.fold_in(key, step). jax_mxmma.nnx draws its own"
        )


def batches_broadcast(a: jax.Array, b: jax.Array) -> None:
    try:
        np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(
            f"a has leading dimensions {a.shape[:-2]} and b has {b.shape[:-2]}; expected them to "
            "broadcast"
        ) from None
