"""The leaves of an `MXArray`: reading them from users' arrays, retyping them and checking them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._core.formats import E8M0, GLOBAL_SCALE, WHOLE, WIDE_FLOATS, Format, Part
from jax_mxmma._core.messages import either
from jax_mxmma._core.problem import Shape
from jax_mxmma._ops import checks
from jax_mxmma._rules.operand import refuse_gradient

FLOAT_SCALE_DTYPES = [element.dtype for element in (*WIDE_FLOATS, E8M0)]
_ADVICE = (
    "Keep quantised weights out of the optimiser, or give them optax.set_to_zero() in an "
    "optax.multi_transform that has every transformation with state inside it"
)


@jax.tree_util.register_static
class NoGradient:
    """Takes the place of a leaf's float0 gradient, with which JAX cannot compute.

    It is a pytree with no leaves, so clipping and averaging pass it by. As an update it is zero.
    """

    # JAX's error names the class where an optimiser has state for it.
    __qualname__ = f"NoGradient. {_ADVICE}"
    __array_ufunc__ = None
    __add__ = __radd__ = __rsub__ = lambda self, other: other
    __mul__ = __rmul__ = __truediv__ = lambda self, other: self


NO_GRADIENT = NoGradient()


def read(part: Part, x: Any, format: Format, shape: Shape, described: str) -> jax.Array:
    """The bits of one part, from any form that users give it in.

    `shape` is that of the elements, with the blocked axis last.
    """
    x = x if isinstance(x, np.ndarray) else jnp.asarray(x)
    if isinstance(x, jax.core.Tracer) and not is_bits(x):
        x = refuse_gradient(x)  # Bits would drop a derivative without a word.
    if part == GLOBAL_SCALE:
        are_bits = x.dtype == part.bits_dtype and x.ndim == len(shape)
        x = _global_scale(x if are_bits else x.astype(part.dtype), (*shape[:-1], 1))
    elif part.element in WIDE_FLOATS:
        x = float_scale(part.name, x, format, shape)
    check(part, x, format, shape, described, [part.dtype, part.bits_dtype])
    return jnp.asarray(x.view(part.bits_dtype))


def check(
    part: Part, x: Any, format: Format, shape: Shape, described: str, dtypes: Sequence[Any]
) -> None:
    checks.dtype_in(part.name, x, dtypes, f" for {described}")
    expected = (*shape[:-1], part.columns(format.stored_length(shape[-1])))
    if x.shape != expected:
        raise ValueError(f"{part.name} has shape {x.shape}; expected {expected} for {described}")


def refuse_arithmetic(format: Format, leaves: Sequence[Any]) -> None:
    """Raises if a `tree.map` has made floats of the codes. Statistics of them have other shapes."""
    arrays = [x for x in leaves if isinstance(x, jax.Array | np.ndarray)]
    floats = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]
    data, scale = (getattr(x, "shape", ()) for x in leaves[:2])
    if floats and data and scale == (*data[:-1], format.blocks(format.length(data[-1]))):
        raise TypeError(
            f"the leaves of this {format} MXArray became {floats[0].dtype}, as under weight decay, "
            "momentum or a cast; expected unsigned bits, since they hold codes and not numbers. "
            f"{_ADVICE}. To cast a tree, pass is_leaf=lambda x: isinstance(x, jax_mxmma.MXArray)"
        )


def is_bits(leaf: Any) -> bool:
    """Whether `leaf` is what nearly every one is: unsigned, or absent."""
    return leaf is None or getattr(getattr(leaf, "dtype", None), "kind", None) == "u"


def typed(part: Part, leaf: Any) -> Any:
    """The same bits in the part's own type. Anything that only stands for a leaf stays as it is."""
    if getattr(leaf, "dtype", None) != part.bits_dtype or part.dtype == part.bits_dtype:
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update(dtype=part.dtype)
    is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    if is_concrete and isinstance(leaf.device, jax.Device) and leaf.device.platform == "cpu":
        # XLA copies an array to retype it, and NumPy does not.
        device = leaf.device if leaf.committed else None
        with jax.ensure_compile_time_eval():
            return jax.device_put(np.from_dlpack(leaf).view(part.dtype), device, may_alias=True)
    return leaf.view(part.dtype)


def as_bits(leaf: Any) -> Any:
    """The inverse of `typed`."""
    if not hasattr(leaf, "dtype"):
        return leaf
    bits = np.dtype(f"u{leaf.dtype.itemsize}")
    return leaf.update(dtype=bits) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf.view(bits)


def untyped(x: jax.Array) -> jax.Array:
    """The bits that `typed` made `x` from, where a trace shows them. That spares XLA the copy."""
    made_by = getattr(x, "parent", None)
    if getattr(made_by, "primitive", None) is not lax.bitcast_convert_type_p:
        return x
    (source,) = getattr(made_by, "in_tracers", [x])
    return source if source.dtype == f"u{x.dtype.itemsize}" and source.shape == x.shape else x


def float_scale(name: str, scale: Any, format: Format, shape: Shape) -> Any:
    """A scale for each row of elements of `shape`, from those that checkpoints store."""
    *rows, k = shape
    part, full = format.parts[1], (*rows, format.blocks(k))
    if scale.dtype == part.bits_dtype:  # Bits come only as an `MXArray` holds them.
        check(part._replace(name=name), scale, format, shape, str(format), [part.bits_dtype])
        return scale
    # Any other type would be rounded.
    dtypes = FLOAT_SCALE_DTYPES if part.dtype == np.float32 else [part.dtype]
    advice = ". Bits do not say which they are: pass q.scale" * (scale.dtype == np.uint16)
    checks.dtype_in(name, scale, dtypes, f" for {format}{advice}")
    scale = scale.astype(part.dtype)
    if scale.shape == full:
        return scale
    shapes: list[Shape] = []
    if format.block_rows == WHOLE:
        stack = tuple(rows[:-1])
        shapes = [(*stack, 1, 1)[-len(full) :], (*stack, 1), stack, (1,), ()]
    elif format.block == WHOLE:
        shapes = [tuple(rows)]
    elif format.block_rows > 1 and rows:
        shapes = [(*rows[:-1], -(-rows[-1] // format.block_rows), full[-1])]
    if scale.shape not in shapes:
        expected = either([*map(str, [full, *shapes])])
        raise ValueError(
            f"{name} has shape {scale.shape}; expected {expected} for {format} elements of shape "
            f"{shape}"
        )
    grid = scale.reshape(scale.shape + (1,) * (len(full) - scale.ndim))
    return repeated(grid, (format.block_rows, format.block), format, shape)


def repeated(grid: Any, block: tuple[int, int], format: Format, shape: Shape) -> Any:
    """Repeats a scale for each `block` of rows and columns, for each of `format`'s smaller blocks.

    It works on NumPy's arrays and on JAX's. An axis of size 1 serves any size.
    """
    full = (*shape[:-1], format.blocks(shape[-1]))
    for axis, count in ((-2, block[0]), (-1, block[1] // (format.block or 1))):
        if count > 1 and grid.shape[axis] > 1:
            grid = grid.repeat(count, axis)[..., : full[axis], *[slice(None)] * (-1 - axis)]
    return grid.__array_namespace__().broadcast_to(grid, full)


def _global_scale(x: Any, shape: Shape) -> jax.Array:
    pairs = zip(x.shape, shape, strict=False)
    if x.size != 1 and (x.ndim != len(shape) or any(own not in (1, n) for own, n in pairs)):
        raise ValueError(
            f"global_scale has shape {x.shape}; expected a scalar, or {shape} with any of its "
            "dimensions set to 1"
        )
    return jnp.broadcast_to(x.reshape(()) if x.size == 1 else x, shape)
