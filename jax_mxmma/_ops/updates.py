"""Makes, updates and joins quantised arrays row by row. No row that is there is rounded again."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_index

from jax_mxmma._core.formats import F32, GLOBAL_SCALE, WIDE_FLOATS, Format, scaled_format
from jax_mxmma._core.problem import Shape
from jax_mxmma._ops import checks
from jax_mxmma._ops.indices import of_rows, with_sizes
from jax_mxmma._ops.mxarray import MXArray, changed, check_leaves, format_of, parts_of
from jax_mxmma._ops.new_rows import rounded_like
from jax_mxmma._rules import sharding as rules

_ONE = np.uint32(F32.bits_of(1.0))


def zeros(
    shape: Sequence[int],
    format: str,
    *,
    axis: int = -1,
    dtype: DTypeLike = jnp.float32,
    sharding: NamedSharding | None = None,
) -> MXArray:
    """An empty cache: `quantize(jnp.zeros(shape, dtype), format, axis=axis)`, with no float array.

    Args:
      sharding: that of the unquantised array, as for `MXArray.shardings`.
    """
    shape = tuple(map(operator.index, shape if np.ndim(shape) else [shape]))  # type: ignore
    if min(shape, default=-1) < 0:
        raise ValueError(f"shape is {shape}; expected at least one size, and none negative")
    if not isinstance(sharding, NamedSharding | None):
        raise TypeError(f"sharding is {sharding!r}; expected a NamedSharding or None")
    axis = normalize_axis_index(axis, len(shape), "axis")
    dtype = checks.result_element(dtype, name="dtype").dtype
    found = scaled_format(format)
    found = found.for_values(dtype) if found.name == found.family else found
    q = _outline(shape, found, axis, dtype)
    places = parts_of(q.shardings(sharding)) if sharding else {}
    parts = {
        name: jnp.full(
            x.shape, _ONE * (name == GLOBAL_SCALE.name), x.dtype, device=places.get(name)
        )
        for name, x in parts_of(q).items()
    }
    return changed(q, parts)


@functools.lru_cache(64)
def _outline(shape: Shape, format: Format, axis: int, dtype: np.dtype[Any]) -> MXArray:
    rows, length = shape[:axis] + shape[axis + 1 :], format.stored_length(shape[axis])

    def make() -> MXArray:
        parts = {x.name: jnp.zeros((*rows, x.columns(length)), x.dtype) for x in format.parts}
        return MXArray(**parts, format=format.name, shape=shape, axis=axis, dtype=dtype)

    return jax.eval_shape(make)


def concatenate(arrays: Sequence[MXArray | ArrayLike], axis: int = 0) -> MXArray:
    """Joins arrays along an axis that is not blocked.

    Each `MXArray` keeps its bits. Plain arrays are rounded to their format, a row at a time.
    """
    if not isinstance(arrays, Sequence):
        raise TypeError(f"arrays is a {type(arrays).__name__}; expected a list or a tuple")
    q = next((x for x in arrays if isinstance(x, MXArray)), None)
    if q is None:
        raise TypeError("arrays has no MXArray; expected at least one, which gives the format")
    axis = normalize_axis_index(axis, q.ndim, "axis")
    if axis in q.blocked_axes:
        raise ValueError(f"axis is {axis}; expected one along which {q} is not blocked")
    pieces = [_read(f"arrays[{i}]", x, q) for i, x in enumerate(arrays)]
    for i, x in enumerate(pieces):
        if x.ndim != q.ndim or np.delete(np.subtract(x.shape, q.shape), axis).any():
            raise ValueError(
                f"arrays[{i}] has shape {x.shape}; expected {q.shape}, but for axis {axis}"
            )

    def join(pieces: list[Any]) -> MXArray:
        stored = axis - len(q.blocked_axes) * (axis > q.axis)
        return combine(lambda *leaves: jnp.concatenate(leaves, stored), q, pieces)

    return _sharded_as(q, join, pieces)


@dataclasses.dataclass(frozen=True)
class At:
    """`q.at`, which takes an index and then `set`."""

    q: MXArray

    def __getitem__(self, index: Any) -> "RowsAt":
        return RowsAt(self.q, of_rows(index, self.q.shape, self.q.blocked_axes[0]))


@dataclasses.dataclass(frozen=True)
class RowsAt:
    """`q.at[index]`."""

    q: MXArray
    items: tuple[Any, ...]

    def set(
        self,
        values: MXArray | ArrayLike,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: str | jax.lax.GatherScatterMode | None = None,
        wrap_negative_indices: bool = True,
    ) -> MXArray:
        """A copy with new rows, or under `jit` the same memory if that was donated.

        Args:
          values: an `MXArray` of the same format, or plain values, of which each row is rounded by
            itself. They broadcast. The other arguments are as for JAX's own arrays.
        """
        q, first = self.q, self.q.blocked_axes[0]
        check_leaves("q", q)
        values = _read("values", values, q)
        # Arrays in the index are operands too, but slices are static.
        arrays = {i: x for i, x in enumerate(self.items) if isinstance(x, jax.Array)}
        bounds: dict[str, Any] = {"mode": mode, "wrap_negative_indices": wrap_negative_indices}
        options: dict[str, Any] = bounds | {
            "indices_are_sorted": indices_are_sorted,
            "unique_indices": unique_indices,
        }

        def update(q: MXArray, values: Any, arrays: dict[int, jax.Array]) -> MXArray:
            items = tuple(arrays.get(i, x) for i, x in enumerate(self.items))
            chosen = jax.eval_shape(lambda: jnp.zeros(q.shape[:first])[items]).shape
            values = _spread(values, (*chosen, *q.shape[first:]), q)
            may_repeat = not unique_indices and any(np.size(x) > 1 for x in items)
            targets = _targets(q.shape[:first], items, **bounds) if may_repeat else None

            def write(old: jax.Array, new: jax.Array) -> jax.Array:
                new = new if targets is None else agreeing(new, targets)
                return old.at[items].set(new, **options)

            return written_once(combine(write, q, [q, values]))

        return _sharded_as(q, update, q, values, arrays)


def combine(
    function: Callable[..., jax.Array],
    like: MXArray,
    arrays: Sequence[MXArray | jax.Array],
    implementation: str | None = None,
) -> MXArray:
    """Applies `function` to the same leaf of all `arrays`, once plain ones are rounded `like`."""
    packed = [
        x if isinstance(x, MXArray) else rounded_like(like, x, implementation) for x in arrays
    ]
    if any(x.global_scale_bits is not None for x in packed):
        packed = [*map(with_global_scale, packed)]
    return changed(like, jax.tree.map(function, *map(parts_of, packed)))


def written_once(q: MXArray) -> MXArray:
    """Otherwise XLA repeats a write for each reader that reshapes its result, on a whole copy."""
    is_traced = isinstance(q.data_bits, jax.core.Tracer)
    return jax.tree.map(jax.lax.optimization_barrier, q) if is_traced else q


def with_global_scale(q: MXArray) -> MXArray:
    """An array that does without the global scale of its format gets one of 1, as new rows need."""
    if not format_of(q).has_global_scale or q.global_scale_bits is not None:
        return q
    ones = jnp.full_like(q.scale_bits.sum(-1, keepdims=True), _ONE, _ONE.dtype)
    return changed(q, parts_of(q) | {GLOBAL_SCALE.name: ones})


@functools.partial(jax.jit, inline=True)
def agreeing(leaf: jax.Array, targets: jax.Array) -> jax.Array:
    """New rows, in which all that go to one place are the last of them.

    Otherwise a GPU could pair one row's elements with another's scales. `targets` numbers the
    places, along the first axes of `leaf`, and has size 1 along any axis that repeats none.
    """
    axes = [axis for axis, size in enumerate(targets.shape) if size > 1]
    if not axes or not targets.size:
        return leaf
    flat = targets.ravel()
    order = jnp.argsort(flat, stable=True)
    last = order[jnp.searchsorted(flat[order], flat, "right", method="scan_unrolled") - 1]
    shape = [targets.shape[i] if i in axes else size for i, size in enumerate(leaf.shape)]
    moved = jnp.moveaxis(jnp.broadcast_to(leaf, shape), axes, range(len(axes)))
    taken = moved.reshape(flat.size, *moved.shape[len(axes) :])[last]
    return jnp.moveaxis(taken.reshape(moved.shape), range(len(axes)), axes)


def numbered(shape: Sequence[int]) -> jax.Array:
    return jax.lax.iota(jnp.int32, math.prod(shape)).reshape(shape)


def _targets(shape: Shape, items: tuple[Any, ...], mode: Any, **options: Any) -> jax.Array:
    """A number for each place that the arrays in an index name, or -1 if the write is dropped."""
    sizes = [1 if isinstance(x, slice) else size for x, size in with_sizes(items, shape)]
    whole = tuple(slice(None) if isinstance(x, slice) else x for x in items)
    return numbered(sizes).at[whole].get(mode=mode or "fill", fill_value=-1, **options)


def _read(name: str, x: object, like: MXArray) -> MXArray | jax.Array:
    if not isinstance(x, MXArray):
        plain = checks.array(name, x)
        if jnp.issubdtype(plain.dtype, jnp.complexfloating):
            raise TypeError(f"{name} has dtype {plain.dtype}; expected real numbers")
        is_wide = plain.dtype in [element.dtype for element in WIDE_FLOATS]
        return plain if is_wide else plain.astype(jnp.float32)
    check_leaves(name, x)
    if not _are_alike(x, like):
        raise ValueError(
            f"{name} is {x}; expected the format and the blocks of {like}, or plain values, as "
            "from jax_mxmma.dequantize"
        )
    return x


def _are_alike(a: MXArray, b: MXArray) -> bool:
    """Whether rows of `a` fit into `b` as they are."""

    def form(q: MXArray) -> object:
        return format_of(q), [(axis - q.ndim, q.shape[axis]) for axis in q.blocked_axes]

    return form(a) == form(b)


def _spread(values: Any, shape: Shape, like: MXArray) -> MXArray | jax.Array:
    """`values` with the rank of `shape`. Only whole rows are broadcast before they are rounded."""
    padded = (1,) * (len(shape) - values.ndim) + values.shape
    extra, padded = padded[: -len(shape)], padded[-len(shape) :]
    if math.prod(extra) != 1 or any(x not in (1, n) for x, n in zip(padded, shape, strict=True)):
        raise ValueError(
            f"values has shape {values.shape}; expected one that broadcasts to {shape}, which the "
            f"index takes from {like}"
        )
    values = values.reshape(padded)
    if isinstance(values, MXArray):
        return values
    blocked = [axis - like.ndim + len(shape) for axis in like.blocked_axes]
    return jnp.broadcast_to(values, [shape[i] if i in blocked else n for i, n in enumerate(padded)])


def _sharded_as(q: MXArray, function: Callable[..., MXArray], *operands: Any) -> MXArray:
    """`function(*operands)`, whose leaves are split over Explicit mesh axes as those of `q` are."""
    specs = {name: rules.explicit_spec(x) for name, x in parts_of(q).items()}
    specs.setdefault(GLOBAL_SCALE.name, jax.P(*specs["scale"][:-1]))

    def run(*operands: Any) -> dict[str, jax.Array | None]:
        return dict.fromkeys(specs) | parts_of(function(*operands))

    return changed(q, rules.follow_explicit_axes(run, operands, lambda _: specs))


MXArray.at = property(At)
