"""Reading a checked tensor onto its devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

from jax_mxmma._checkpoints.tensors import Pending, Tensor
from jax_mxmma._core.formats import scaled_format
from jax_mxmma._core.problem import Shape
from jax_mxmma._ops.mxarray import MXArray

Choose = Callable[[str, tuple[int, ...]], Sharding | None]


def reader(name: str, item: Pending, choose: Choose | None) -> Callable[[], MXArray | jax.Array]:
    """Checks that `item` makes an array and fits its sharding; returns the function to read it."""
    outline: Any = jax.ShapeDtypeStruct(item.shape, item.leaves[0].dtype)
    if item.format:
        leaves = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in item.leaves)
        try:
            outline = _outline(item.format.name, item.shape, item.axis, item.dtype, *leaves)
        except (TypeError, ValueError) as error:
            raise item.leaves[0].error(f"is no valid {item.format} weight: {error}") from error
    sharding = choose(name, item.shape) if choose else None
    shardings = (
        [None] * len(item.leaves) if sharding is None else _shardings(name, outline, sharding)
    )
    structure = jax.tree.structure(outline)
    return lambda: jax.tree.unflatten(structure, [*map(_place, item.leaves, shardings)])


@functools.lru_cache(256)
def _outline(format: str, shape: Shape, axis: int | Shape, dtype: str, *leaves: Any) -> MXArray:
    make = functools.partial(MXArray, format=format, shape=shape, axis=axis, dtype=dtype)
    names = (part.name for part in scaled_format(format).parts)
    return jax.eval_shape(make, **dict(zip(names, leaves, strict=False)))


def _shardings(name: str, outline: Any, sharding: object) -> list[Any]:
    given = f"sharding gave {sharding!r} for {name!r}, of shape {outline.shape}"
    if not isinstance(sharding, Sharding):
        raise TypeError(f"{given}; expected a jax.sharding.Sharding or None")
    if isinstance(sharding, NamedSharding):
        if len(sharding.spec) > outline.ndim:
            raise ValueError(f"{given}; expected a spec of at most {outline.ndim} axes")
        if isinstance(outline, MXArray):
            return jax.tree.leaves(outline.shardings(sharding))
    elif isinstance(outline, MXArray) and not sharding.is_fully_replicated:
        raise TypeError(f"{given}; expected a NamedSharding to split a quantised weight")
    try:
        sharding.shard_shape(outline.shape)
    except ValueError as error:
        raise ValueError(f"{given}: {error}") from error
    return [sharding] * len(jax.tree.leaves(outline))


def _place(tensor: Tensor, sharding: Sharding | None) -> jax.Array:
    # JAX would otherwise cut 64-bit values down to 32 bits without a word. Waiting lets go of the
    # host's copy before the next tensor is read.
    with jax.enable_x64(True):
        if sharding is None:
            return jax.device_put(tensor.read(), may_alias=True).block_until_ready()
        pieces = _pieces(tensor, sharding)
        return jax.make_array_from_callback(tensor.shape, sharding, pieces).block_until_ready()


def _pieces(tensor: Tensor, sharding: Sharding) -> Callable[[Any], Any]:
    """Reads the span of the first axis that this host's devices hold."""
    if not tensor.shape:
        return lambda _: tensor.read()
    whole = range(tensor.shape[0])
    held: Any = sharding.addressable_devices_indices_map(tensor.shape).values()
    spans = [whole[index[0]] for index in held] or [range(0)]
    start = min(span.start for span in spans)
    array = tensor.sliced(start, max(span.stop for span in spans)).read()

    def piece(index: tuple[slice, ...]) -> Any:
        span = whole[index[0]]
        return array[span.start - start : span.stop - start, *index[1:]]

    return piece
