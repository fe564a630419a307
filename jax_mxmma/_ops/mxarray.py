"""A quantised array."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_tuple

from jax_mxmma._backends.xla import packing
from jax_mxmma._core.formats import BF16, F16, GLOBAL_SCALE, Format, scaled_format
from jax_mxmma._core.problem import Shape
from jax_mxmma._ops import array_sharding, checks, indices, leaves
from jax_mxmma._ops.blocking import Blocking

_ADVICE = (
    "call jax_mxmma.dequantize for its values, join it with jax_mxmma.concatenate, or pass it to a "
    "model through jax_mxmma.quantized"
)


class _Advising(type):
    """`jax.numpy` cannot be overridden, but its errors show the type that it refused."""

    def __repr__(cls) -> str:
        return f"<class 'jax_mxmma.MXArray' ({_ADVICE})>"


@jax.tree_util.register_pytree_with_keys_class
class MXArray(metaclass=_Advising):
    """A block-scaled array: a pytree whose format, dtype and blocked axis are static.

    Its leaves are `data_bits`, `scale_bits` and `global_scale_bits`. They are unsigned integers, so
    JAX moves them unchanged and never differentiates them. Each argument may also be such bits.
    An unsigned integer format has `zero_point_bits` or `offset_bits` in the place of the last.
    Scales of 16 bits must be given in their own type, which their leaf's key also names.

    Args:
      data: the elements, with the blocked axis last and padded with zeros to whole blocks. The
        formats with wide scales have no padding.
      scale: one scale for each block, laid out like `data`. One that rows share is held repeated.
        The integer formats keep it in its own type: float32, bfloat16 or float16.
      global_scale: for `nvfp4`, None or a float32 multiplier. It is held once for each row, as
        `[..., 1]`, so that it is sliced, scanned and sharded with the other two.
      zero_point: for an unsigned format, a uint8 for each scale: `(data - zero_point) * scale`.
      offset: or else a float of the scale's type for each: `data * scale + offset`.
      shape: that of the unquantised array.
      axis: the blocked axis, or several in a row.
      dtype: the float type that the array stands for.
    """

    # Arrays, or whatever stands for them in a tree of shapes, shardings or labels.
    _leaves: tuple[Any, ...]
    _blocking: Blocking

    # Leaves `x @ q` to us when `x` is a NumPy array. `operands.py` defines the operator.
    __array_ufunc__ = None
    __matmul__: ClassVar[Callable[["MXArray", "ArrayLike | MXArray"], jax.Array]]
    __rmatmul__: ClassVar[Callable[["MXArray", ArrayLike], jax.Array]]
    # `updates.py` defines `q.at[index].set(values)`.
    at: ClassVar[Any]

    def __init__(
        self,
        data: Any,
        scale: Any,
        global_scale: Any = None,
        *,
        format: str,
        shape: Sequence[int],
        axis: int | tuple[int, ...] = -1,
        dtype: DTypeLike = jnp.float32,
        zero_point: Any = None,
        offset: Any = None,
    ) -> None:
        found = scaled_format(format).with_scales(getattr(scale, "dtype", None), offset is not None)
        own_dtype = checks.result_element(dtype, name="dtype").dtype
        shape, axis, inner = _join_axes(tuple(map(operator.index, shape)), axis)
        described = f"{found} of shape {shape} blocked along axis {axis}"
        given = {"data": data, "scale": scale, "global_scale": global_scale}
        given |= {"zero_point": zero_point, "offset": offset}
        for name in given.keys() - {part.name for part in found.parts}:
            if given[name] is not None:
                raise ValueError(f"{name} was given; expected None for {found}")
        if found.zero and zero_point is None and offset is None:
            raise ValueError(f"zero_point and offset are None; expected one of them for {found}")
        stored = (*shape[:axis], *shape[axis + 1 :], k := shape[axis])
        bits = {
            part.name: leaves.read(part, given[part.name], found, stored, described)
            for part in found.parts
            if not (given[part.name] is None and part.is_optional)
        }
        length = k if k % (found.block or found.padding_unit) else None
        self._leaves = tuple(map(bits.get, _slots(found)))
        self._blocking = Blocking(found.name, length, axis - len(shape), inner, own_dtype)

    data_bits = property(lambda self: self._leaves[0])
    scale_bits = f16_scale_bits = bf16_scale_bits = property(lambda self: self._leaves[1])
    global_scale_bits = property(lambda self: parts_of(self).get("global_scale"))
    zero_point_bits = zero_point = property(lambda self: parts_of(self).get("zero_point"))
    offset_bits = property(lambda self: parts_of(self).get("offset"))

    @property
    def data(self) -> Any:
        """The elements in their own type, or packed into bytes if they are narrower than that."""
        return leaves.typed(format_of(self).parts[0], self.data_bits)

    @property
    def scale(self) -> Any:
        return leaves.typed(format_of(self).parts[1], self.scale_bits)

    @property
    def global_scale(self) -> Any:
        return leaves.typed(GLOBAL_SCALE, self.global_scale_bits)

    @property
    def offset(self) -> Any:
        return leaves.typed(format_of(self).parts[1], self.offset_bits)

    @property
    def format(self) -> str:
        return format_of(self).family

    @property
    def dtype(self) -> np.dtype[Any]:
        """The float type that the array was made from, and that it seems to have in `quantized`."""
        return self._blocking.dtype

    @property
    def ndim(self) -> int:
        return len(self.data_bits.shape) + len(self._blocking.inner)

    @property
    def axis(self) -> int:
        """The blocked axis of `shape`; the last of `blocked_axes`."""
        if (axis := self._find_axis()) is None:
            raise ValueError(
                f"this {self.format} array may have been mapped over its blocked axis or a later "
                "one, as by vmap or tree.map, which would misname its axes; expected the mapped "
                "axis to come before the blocked one, and to differ in size from the axis after "
                "that. Any mapping is safe once MXArray.transpose has put the blocked axis last"
            )
        return axis

    @property
    def blocked_axes(self) -> tuple[int, ...]:
        """The axes that blocks run along, as if reshaped into one. Usually that is just `axis`."""
        return tuple(range(self.axis - len(self._blocking.inner), self.axis + 1))

    @property
    def shape(self) -> tuple[int, ...]:
        (*rows, columns), inner = self.data_bits.shape, self._blocking.inner
        length = self._blocking.length or format_of(self).length(columns)
        first = self.blocked_axes[0]
        return (*rows[:first], length // math.prod(inner), *inner, *rows[first:])

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._leaves))

    @property
    def T(self) -> "MXArray":
        return self.transpose(range(self.ndim)[::-1])

    @property
    def mT(self) -> "MXArray":
        return self.transpose((*range(self.ndim - 2), -1, -2))

    def astype(self, dtype: DTypeLike) -> "MXArray":
        """The same codes and scales, standing for another float type. Nothing is rounded again."""
        return changed(self, dtype=checks.result_element(dtype, name="dtype").dtype)

    def transpose(self, axes: Sequence[int]) -> "MXArray":
        """Permutes the axes. Blocks stay as they are, so nothing is rounded again."""
        axes = normalize_axis_tuple(tuple(axes), self.ndim, "axes")
        if len(axes) != self.ndim:
            raise ValueError(f"axes is {axes}; expected a permutation of {self.ndim} axes")
        blocked = self.blocked_axes
        place = axes.index(blocked[0])
        if axes[place : place + len(blocked)] != blocked:
            raise ValueError(f"axes is {axes}; expected the blocked axes {blocked} in a row")
        order = [x - len(blocked) * (x > self.axis) for x in axes if x not in blocked]
        moved = self
        if order != sorted(order):
            moved = move_rows(lambda leaf: leaf.transpose(*order, len(order)), self)
        return changed(moved, axis=place + len(blocked) - 1 - self.ndim)

    def reshape(self, *shape: Any) -> "MXArray":
        """Regroups the axes before the blocked one. One of their sizes may be -1."""
        shape = tuple(map(operator.index, np.ravel(shape)))
        first = self.blocked_axes[0]
        kept, count = self.shape[first:], math.prod(self.shape[:first])
        rows = shape[: max(len(shape) - len(kept), 0)]
        if rows.count(-1) == 1 and (known := -math.prod(rows)) > 0:
            rows = tuple(count // known if size == -1 else size for size in rows)
        if shape[len(rows) :] != kept or math.prod(rows) != count or min(rows, default=0) < 0:
            raise ValueError(
                f"shape is {shape}; expected sizes whose product is {count}, and then {kept}, "
                f"since only the axes before the blocked one can be reshaped in {self}"
            )
        return move_rows(lambda leaf: leaf.reshape(*rows, *leaf.shape[first:]), self)

    def shardings(self, sharding: NamedSharding) -> "MXArray":
        """The shardings of the leaves, for `jax.device_put`, from that of the unquantised array.

        The blocked axis is replicated where splitting it would cut a block.
        """
        q, inner = join_blocked(self), self.blocked_axes[1:]
        spec = PartitionSpec(*(x for axis, x in enumerate(sharding.spec) if axis not in inner))
        found = array_sharding.of_parts(format_of(q), q.shape, q.axis, sharding.update(spec=spec))
        return changed(self, {name: found[name] for name in parts_of(q)})

    def __getitem__(self, index: Any) -> "MXArray":
        """Indexes the axes before the blocked one: an expert, a layer, or rows of an embedding."""
        items = indices.of_rows(index, self.shape, self.blocked_axes[0])
        for item, size in indices.with_sizes(items, self.shape):
            if isinstance(item, int | np.integer) and not -size <= item < size:
                raise IndexError(f"index is {item}; expected one from {-size} to {size - 1}")
        return move_rows(lambda leaf: array_sharding.index(leaf, items), self)

    def __iter__(self) -> Iterator[jax.Array]:
        if self._leaves[2] is not None:
            lost = _slots(format_of(self))[2].replace("_", " ")
            raise TypeError(
                f"unpacking this {self.format} array would drop its {lost}; pass it whole, "
                "as in scaled_matmul(x, None, q, None) or x @ q.T"
            )
        data, length, part = self.data_bits, self._blocking.length, format_of(self).parts[0]
        if length and isinstance(data, jax.Array | np.ndarray):
            # The pair does not say where its padding starts, so that must count for nothing.
            data = packing.zero_from(jnp.asarray(data), length, part.element)
        return iter((leaves.typed(part, data), self.scale))

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError(f"{self!r} is not a plain array; {_ADVICE}")

    __add__ = __radd__ = __mul__ = __rmul__ = __array__

    def __repr__(self) -> str:
        data, scale, _ = self._leaves
        if getattr(data, "dtype", None) != np.uint8 or not data.shape or self._find_axis() is None:
            return f"MXArray({self.format}, data_bits={data!r}, scale_bits={scale!r})"
        axis = self.blocked_axes if self._blocking.inner else self.axis
        return (
            f"MXArray({self._blocking.format}, shape={self.shape}, axis={axis}, dtype={self.dtype})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return dict(
            zip(_leaf_names(self), self._leaves, strict=True), _static=self._blocking.encoded()
        )

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._blocking = Blocking.decoded(state["_static"])
        if "data" in state:  # Before 0.2, leaves could be stored in their own types.
            self._leaves = tuple(leaves.as_bits(state[name]) for name in _slots(format_of(self)))
        else:
            self._leaves = tuple(state[name] for name in _leaf_names(self))

    def tree_flatten(self) -> tuple[tuple[Any, ...], Blocking]:
        return self._leaves, self._blocking.flattened(self._leaves[0])

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Blocking]:
        own, blocking = self.tree_flatten()
        return [*zip(map(jax.tree_util.GetAttrKey, _leaf_names(self)), own, strict=True)], blocking

    @classmethod
    def tree_unflatten(cls, blocking: Blocking, children: Sequence[Any]) -> "MXArray":
        q = object.__new__(cls)
        q._leaves, q._blocking = tuple(children), blocking.rejoined(children[0])
        if all(map(leaves.is_bits, children)):
            return q
        leaves.refuse_arithmetic(format_of(q), children)
        # A derivative's rule runs in another trace than its caller, and needs float0 as it is.
        if getattr(children[0], "dtype", None) == jax.dtypes.float0 and blocking.is_at_home:
            return changed(q, dict.fromkeys(parts_of(q), leaves.NO_GRADIENT))
        return q

    def _find_axis(self) -> int | None:
        from_end = self._blocking.axis
        is_lost = from_end is None or len(self.data_bits.shape) + from_end < 0
        return None if is_lost else self.ndim + (from_end or 0)


AnyArray = jax.Array | MXArray


def format_of(q: MXArray) -> Format:
    return scaled_format(q._blocking.format)


def parts_of(q: MXArray) -> dict[str, Any]:
    """The leaves that `q` has, under the names of its format's parts."""
    named = zip(_slots(format_of(q)), q._leaves, strict=True)
    return {name: x for name, x in named if x is not None}


def changed(q: MXArray, parts: Mapping[str, Any] | None = None, **blocking: Any) -> MXArray:
    """A copy of `q` with other leaves, or with other fields in its `Blocking`."""
    new = object.__new__(MXArray)
    new._leaves = q._leaves if parts is None else tuple(map(parts.get, _slots(format_of(q))))
    new._blocking = q._blocking._replace(**blocking)
    return new


def move_rows(move: Callable[[Any], Any], q: MXArray) -> MXArray:
    """Rearranges the rows of every leaf alike. The axes behind the blocked one must stay there."""
    return changed(q, {name: move(leaf) for name, leaf in parts_of(q).items()})


def split_blocked(q: MXArray, sizes: Sequence[int]) -> MXArray:
    """Reshapes the blocked axis into several, for a product that contracts them all."""
    q = join_blocked(q)
    if math.prod(sizes) != q.shape[q.axis] or 0 in sizes[1:]:
        raise ValueError(f"sizes is {sizes}; expected factors of the blocked axis of {q}")
    return changed(q, inner=tuple(sizes[1:]))


def join_blocked(q: MXArray) -> MXArray:
    """Reshapes the blocked axes of `q` into one."""
    return changed(q, inner=()) if q._blocking.inner else q


def check_leaves(name: str, q: MXArray) -> None:
    """Raises if a `tree.map` or a `vmap` has left `q` with leaves that do not fit its format."""
    q, format = join_blocked(q), format_of(q)
    shape = q.shape
    described = f"{name}, {format} of shape {shape}, whose leaves have been changed"
    stored = (*q.data_bits.shape[:-1], shape[q.axis])
    for part, leaf in zip(format.parts, q._leaves, strict=False):
        if not (leaf is None and part.is_optional):
            leaves.check(part, leaf, format, stored, described, [part.bits_dtype])


def _slots(format: Format) -> tuple[str, str, str]:
    """The part that each leaf holds. The last leaf is None where an array has only two."""
    return "data", "scale", format.parts[2].name if format.zero else GLOBAL_SCALE.name


def _leaf_names(q: MXArray) -> list[str]:
    """Orbax reads bits as its target's type. With the type in the key, a mismatch raises."""
    data, scale, last = _slots(format := format_of(q))
    scale = f"{format.scale}_{scale}" if format.scale in (F16, BF16) else scale
    return [f"{name}_bits" for name in (data, scale, last)]


def _join_axes(shape: Shape, axis: int | tuple[int, ...]) -> tuple[Shape, int, Shape]:
    """The shape with one blocked axis, that axis, and the sizes of the others that it holds."""
    axes = normalize_axis_tuple(axis, len(shape), "axis")
    if not axes or axes != tuple(range(axes[0], axes[0] + len(axes))):
        raise ValueError(f"axis is {axis}; expected one axis, or several in a row")
    first, end = axes[0], axes[-1] + 1
    if 0 in shape[first + 1 : end]:
        raise ValueError(f"axis is {axis}; expected axes of shape {shape} that are not empty")
    joined = (*shape[:first], math.prod(shape[first:end]), *shape[end:])
    return joined, first, shape[first + 1 : end]
