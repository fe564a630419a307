"""Between a pytree and the flat mapping of names that a file holds."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jax_mxmma._checkpoints.tensors import Pending
from jax_mxmma._core.problem import Shape
from jax_mxmma._interpreter.copies import rebuild
from jax_mxmma._ops.mxarray import MXArray
from jax_mxmma._ops.tree import named_leaves

_NUMBERS = bool | int | float | complex


def flatten(argument: str, tree: Any) -> dict[str, Any]:
    """The leaves under their names, but for functions, which no file holds."""
    names, leaves, _ = named_leaves(_as_pytree(tree))
    found = {}
    for name, leaf in zip(names, leaves, strict=True):
        if name in found:
            raise ValueError(f"{argument} has two leaves named {name!r}")
        if not _is_function(leaf):
            found[name] = leaf
    return found


def as_stored(leaf: Any) -> Any:
    """Numbers, text and random keys become arrays."""
    if isinstance(leaf, str):
        return np.frombuffer(leaf.encode(), np.uint8)
    if _is_key(leaf):
        return jax.random.key_data(leaf)
    return np.asarray(leaf) if isinstance(leaf, _NUMBERS) else leaf


def check_fit(like: Mapping[str, Any], items: Mapping[str, Pending]) -> None:
    for name, leaf in like.items():
        if name not in items:
            raise ValueError(f"like has {name!r}, which the file lacks; expected its structure")
        if not isinstance(leaf, str) and (shape := _stored_shape(leaf)) != items[name].shape:
            raise ValueError(
                f"like has the shape {shape} for {name!r}; expected the file's {items[name].shape}"
            )
    for name in sorted(items.keys() - like.keys()):
        raise ValueError(
            f"like lacks {name!r}, which the file has; expected its structure, or names to say "
            "which tensors to read"
        )


def sharding_of(leaf: Any) -> NamedSharding | None:
    """That of the array which `leaf` stands for, if it is spread over a mesh of devices."""
    own = getattr(leaf.data_bits if isinstance(leaf, MXArray) else leaf, "sharding", None)
    if not (isinstance(own, NamedSharding) and isinstance(own.mesh, jax.sharding.Mesh)):
        return None
    if not isinstance(leaf, MXArray):
        return own
    spec = [*own.spec, *[None] * (leaf.data_bits.ndim - len(own.spec))]
    *rows, blocked = spec
    first, *inner = leaf.blocked_axes
    return own.update(spec=jax.P(*rows[:first], blocked, *[None] * len(inner), *rows[first:]))


def unflatten(like: Any, tensors: Mapping[str, Any]) -> Any:
    """What `like` shares between its branches, the result does too."""
    names, leaves, _ = named_leaves(like := _as_pytree(like))
    pairs = zip(names, leaves, strict=True)
    return rebuild(like, [x if _is_function(x) else _restored(tensors[n], x) for n, x in pairs])


def _restored(stored: Any, like: Any) -> Any:
    if isinstance(like, str):
        return np.asarray(stored).tobytes().decode()
    if _is_key(like):
        return jax.random.wrap_key_data(stored, dtype=like.dtype)
    if isinstance(like, _NUMBERS):
        return np.asarray(stored).item()
    if not stored.shape and stored.dtype.itemsize > like.dtype.itemsize:
        return jax.numpy.asarray(np.asarray(stored).item(), like.dtype)  # A number of Python's.
    return stored


def _stored_shape(leaf: Any) -> Shape:
    if _is_key(leaf):
        return jax.eval_shape(jax.random.key_data, leaf).shape
    return tuple(getattr(leaf, "shape", ()))


def _as_pytree(tree: Any) -> Any:
    is_foreign = isinstance(tree, Mapping) and not jax.tree_util.is_tree_node(type(tree))
    return dict(tree) if is_foreign else tree


def _is_function(leaf: Any) -> bool:
    """A model that is no pytree can be called too, but has no name."""
    return isinstance(leaf, functools.partial) or (callable(leaf) and hasattr(leaf, "__name__"))


def _is_key(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
    return is_array and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
