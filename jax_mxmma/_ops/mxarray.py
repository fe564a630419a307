"""A quantised array."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from numpy.lib.array_utils import normalize_axis_tuple

from jax_mxmma._backends.xla import packing
from jax_mxmma._core.formats import SCALED_FORMATS, Format, scaled_format
from jax_mxmma._core.problem import Shape, pieces_of
from jax_mxmma._ops import checks, float_scales, operands
from jax_mxmma._ops.mapped_axes import Flattened
from jax_mxmma._rules import sharding as sharding_rules
from jax_mxmma._rules.operand import Operand

_Static = tuple[Any, ...]


@jax.tree_util.register_pytree_with_keys_class
class MXArray:
    """A block-scaled array: a pytree whose format, shape and blocked axis are static.

    Attributes:
      data: the elements, with the blocked axis last and padded with zeros to whole blocks. The
        formats with float32 scales have no padding.
      scale: one scale for each block, laid out like `data`. One that rows share is repeated.
      global_scale: for `nvfp4`, None or a float32 multiplier. It is held once for each row, as
        `[..., 1]`, so that it is sliced, scanned and sharded with the other two.
    """

    data: Any
    scale: Any
    global_scale: Any
    # The format, the blocked axis's length if it is padded, and that axis counted from the end,
    # unless a transformation has lost track of it. Other sizes are read from the leaves, which
    # `scan`, `vmap` and `shard_map` may slice. If `split_blocked` has made several axes of the
    # blocked one, the sizes of all but the first follow.
    _static: _Static
    # The attributes that hold the leaves.
    _LEAVES = ("data", "scale", "global_scale")
    _read_leaves = operator.attrgetter(*_LEAVES)
    _GLOBAL_SCALE_DTYPE: type = np.float32

    # Leaves `x @ q` to us when `x` is a NumPy array.
    __array_ufunc__ = None

    def __init__(
        self,
        data: Any,
        scale: Any,
        global_scale: Any = None,
        *,
        format: str,
        shape: Sequence[int],
        axis: int | tuple[int, ...] = -1,
    ) -> None:
        found = scaled_format(format)
        assert found.scale is not None
        shape = tuple(map(operator.index, shape))
        shape, axis, inner = _join_axes(shape, axis)
        data, scale = (x if isinstance(x, np.ndarray) else jnp.asarray(x) for x in (data, scale))
        described = f"{found.name} of shape {shape} blocked along axis {axis}"
        if found.has_float_scale:
            stored = (*shape[:axis], *shape[axis + 1 :], shape[axis])
            scale = float_scales.for_each_row("scale", scale, found, stored)
        _check_blocks(data, scale, found, shape, axis, described)
        self.data = jnp.asarray(data.view(found.storage_dtype))
        self.scale = jnp.asarray(scale.view(found.scale.dtype))
        self.global_scale = None
        if global_scale is not None:
            if not found.has_global_scale:
                raise ValueError(f"global_scale was given; expected None for {found.name}")
            per_row = (*data.shape[:-1], 1)
            self.global_scale = _per_row(jnp.asarray(global_scale, jnp.float32), per_row)
        length = shape[axis] if found.block and shape[axis] % found.block else None
        self._static = (found.name, length, axis - len(shape), *inner)

    @property
    def format(self) -> str:
        return self._static[0]

    @property
    def ndim(self) -> int:
        return len(self._leaves[0].shape) + len(self._static[3:])

    @property
    def axis(self) -> int:
        """The blocked axis of `shape`; the last of `blocked_axes`."""
        if (axis := self._find_axis()) is None:
            raise ValueError(
                f"this {self.format} array was mapped over its blocked axis or a later one, as by "
                "vmap or scan; expected the mapped axis to come before the blocked one, where "
                "MXArray.transpose can put it"
            )
        return axis

    @property
    def blocked_axes(self) -> tuple[int, ...]:
        """The axes that blocks run along, as if reshaped into one. Usually that is just `axis`."""
        return tuple(range(self.axis - len(self._static[3:]), self.axis + 1))

    @property
    def shape(self) -> tuple[int, ...]:
        data, scale, _ = self._leaves
        rows, block = data.shape[:-1], SCALED_FORMATS[self.format].block
        length = self._static[1] or (scale.shape[-1] * block if block else data.shape[-1])
        first, inner = self.blocked_axes[0], self._static[3:]
        return (*rows[:first], length // math.prod(inner), *inner, *rows[first:])

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def T(self) -> "MXArray":
        return self.transpose(range(self.ndim)[::-1])

    @property
    def mT(self) -> "MXArray":
        return self.transpose((*range(self.ndim - 2), -1, -2))

    def transpose(self, axes: Sequence[int]) -> "MXArray":
        """Permutes the axes. Blocks stay as they are, so nothing is rounded again."""
        axes = normalize_axis_tuple(tuple(axes), self.ndim, "axes")
        if len(axes) != self.ndim:
            raise ValueError(f"axes is {axes}; expected a permutation of {self.ndim} axes")
        if len(blocked := self.blocked_axes) > 1:
            place = axes.index(blocked[0])
            if axes[place : place + len(blocked)] != blocked:
                raise ValueError(f"axes is {axes}; expected the blocked axes {blocked} in a row")
            kept = [axis for axis in axes if axis not in blocked[1:]]
            joined = join_blocked(self).transpose([sorted(kept).index(axis) for axis in kept])
            return split_like(joined, self)
        order = [axis - (axis > self.axis) for axis in axes if axis != self.axis]
        moved = self
        if order != sorted(order):
            moved = move_leaves(lambda leaf: leaf.transpose(*order, self.ndim - 1), self)
        static = (*self._static[:2], axes.index(self.axis) - self.ndim)
        return self.tree_unflatten(static, moved._leaves)

    def shardings(self, sharding: NamedSharding) -> "MXArray":
        """The shardings of the leaves, for `jax.device_put`, from that of the unquantised array.

        The blocked axis is replicated where splitting it would cut a block.
        """
        if len(blocked := self.blocked_axes) > 1:
            spec = PartitionSpec(*(x for i, x in enumerate(sharding.spec) if i not in blocked[1:]))
            return split_like(join_blocked(self).shardings(sharding.update(spec=spec)), self)
        labels = sharding_rules.label_blocked(self.shape, self.axis)
        sizes = dict(zip(labels, self.shape, strict=True))
        format = SCALED_FORMATS[self.format]
        unit = format.block or 1
        sizes["k"] = pieces_of(format.stored_length(sizes["k"]), unit)
        assigned = sharding_rules.assign_axes(sharding.mesh, [(labels, sharding.spec)], sizes)
        stored = (*labels[: self.axis], *labels[self.axis + 1 :])
        data, rows = (
            sharding.update(spec=sharding_rules.spec_of((*stored, last), assigned))
            for last in ("k", None)
        )
        leaves = (data, data if format.block else rows, None if self._leaves[2] is None else rows)
        return self.tree_unflatten(self._static, leaves)

    def __getitem__(self, index: Any) -> "MXArray":
        """Indexes the axes before the blocked one: an expert, a layer, or rows of an embedding."""
        if index is ...:
            return self
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(part for part in parts if part is not None)
        leading = self.blocked_axes[0]
        if len(parts) > leading or not all(map(_takes_one_axis, parts)):
            raise IndexError(
                f"index is {index!r}; expected integers or slices for the {leading} axes before "
                f"the blocked one, in shape {self.shape}"
            )
        for part, size in zip(parts, self.shape, strict=False):
            if isinstance(part, int | np.integer) and not -size <= part < size:
                raise IndexError(f"index is {part}; expected one from {-size} to {size - 1}")
        return move_leaves(lambda leaf: _index(leaf, index, parts), self)

    def __iter__(self) -> Iterator[jax.Array]:
        if self._leaves[2] is not None:
            raise TypeError(
                f"unpacking this {self.format} array would drop its global scale; pass it whole, "
                "as in scaled_matmul(x, None, q, None) or x @ q.T"
            )
        data, length = self.data, self._static[1]
        if length and isinstance(data, jax.Array | np.ndarray):
            # The pair does not say where its padding starts, so that must count for nothing.
            data = packing.zero_from(jnp.asarray(data), length, SCALED_FORMATS[self.format].element)
        return iter((data, self.scale))

    def __matmul__(self, other: Any) -> jax.Array:
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        return _matmul(other, self)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError(f"{self!r} is not a plain array; call jax_mxmma.dequantize for its values")

    def __repr__(self) -> str:
        data, scale, _ = self._leaves
        if not hasattr(data, "shape") or self._find_axis() is None:
            return f"MXArray({self.format}, data={data!r}, scale={scale!r})"
        axis = self.blocked_axes if self._static[3:] else self.axis
        return f"MXArray({self.format}, shape={self.shape}, axis={axis})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        # `jit` does this to each of a model's arrays in every call, so it does nothing more.
        leaves, static = self._read_leaves(self), self._static
        return leaves, static if static[2] in (-1, None) else Flattened(static).recall(leaves[0])

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        leaves, static = self.tree_flatten()
        return [*zip(map(jax.tree_util.GetAttrKey, self._LEAVES), leaves, strict=True)], static

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Sequence[Any]) -> "MXArray":
        array = object.__new__(cls)
        vars(array).update(zip(cls._LEAVES, leaves, strict=True))
        format, length, axis, *inner = static
        is_lost = isinstance(static, Flattened) and static.disturbs(leaves[0], -1 - axis)
        array._static = (format, length, None if is_lost else axis, *inner)
        return array

    @property
    def _leaves(self) -> tuple[Any, ...]:
        return self._read_leaves(self)

    def _find_axis(self) -> int | None:
        from_end = self._static[2]
        is_lost = from_end is None or len(self._leaves[0].shape) + from_end < 0
        return None if is_lost else self.ndim + from_end


def split_blocked(q: MXArray, sizes: Sequence[int]) -> MXArray:
    """Reshapes the blocked axis into several, for a product that contracts them all."""
    q = join_blocked(q)
    if math.prod(sizes) != q.shape[q.axis] or 0 in sizes[1:]:
        raise ValueError(f"sizes is {sizes}; expected factors of the blocked axis of {q}")
    return q.tree_unflatten((*q._static, *sizes[1:]), q._leaves)


def join_blocked(q: MXArray) -> MXArray:
    """With one blocked axis."""
    return q.tree_unflatten(q._static[:3], q._leaves) if q._static[3:] else q


def split_like(joined: MXArray, q: MXArray) -> MXArray:
    return joined.tree_unflatten((*joined._static, *q._static[3:]), joined._leaves)


def move_leaves(move: Callable[[jax.Array], jax.Array], q: MXArray) -> MXArray:
    """Rearranges the rows of every leaf alike, keeping their bits."""
    leaves = jax.tree.map(lambda leaf: packing.move_bits(move, leaf), q._leaves)
    return q.tree_unflatten(q._static, leaves)


def check_leaves(name: str, q: MXArray) -> None:
    """Raises if a `tree.map` or a `vmap` has left `q` with leaves that do not fit its format."""
    q = join_blocked(q)
    data, scale, global_scale = q._leaves
    described = f"{name}, {q.format} of shape {q.shape}, whose leaves have been changed"
    _check_blocks(data, scale, SCALED_FORMATS[q.format], q.shape, q.axis, described)
    if global_scale is not None:
        shape = (*data.shape[:-1], 1)
        _check_leaf("global_scale", global_scale, shape, [q._GLOBAL_SCALE_DTYPE], described)


def as_operand(q: MXArray) -> Operand:
    """With the leaves in whichever type they have, since XLA would copy to change that."""
    data, scale, _ = q._leaves
    return Operand(data, SCALED_FORMATS[q.format], scale, q.global_scale)


def as_argument(name: str, x: Any) -> operands.Argument:
    """An `MXArray` or a plain array, as one side of a product."""
    if not isinstance(x, MXArray):
        return operands.read(name, x)
    if x.ndim < 2 or x.blocked_axes != (x.ndim - 1,):
        raise ValueError(f"{name} is {x}; expected at least 2 dimensions, blocked along the last")
    check_leaves(name, x)
    return operands.Argument(as_operand(x), range(x.shape[-1], x.shape[-1] + 1))


def _matmul(a: Any, b: Any) -> jax.Array:
    """`a @ b` by NumPy's rules."""
    a, b = (x if isinstance(x, MXArray) else checks.array("an operand of @", x, 1) for x in (a, b))
    for side, x, axis in (("left", a, a.ndim - 1), ("right", b, max(b.ndim - 2, 0))):
        if isinstance(x, MXArray) and x.blocked_axes != (axis,):
            raise ValueError(
                f"the {side} operand of @ is {x}; expected it to be blocked along axis {axis}, "
                "which is contracted. For a weight of shape [N, K], write x @ q.T"
            )
    plain = [x.dtype for x in (a, b) if not isinstance(x, MXArray) and x.dtype.itemsize > 1]
    rows, columns = a[None] if a.ndim == 1 else a, b[None] if b.ndim == 1 else b.mT
    out = operands.product(
        as_argument("a", rows), as_argument("b", columns), next(iter(plain), None)
    )
    return jnp.squeeze(out, [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])


def _index(leaf: jax.Array, index: Any, parts: tuple[Any, ...]) -> jax.Array:
    """`leaf[index]`. JAX cannot type that where an Explicit mesh splits an axis that it indexes."""
    spec = sharding_rules.explicit_spec(leaf)
    is_whole = [isinstance(part, slice) and part == slice(None) for part in parts]
    is_whole += [True] * (leaf.ndim - len(parts))
    kept = PartitionSpec(*(x if whole else None for x, whole in zip(spec, is_whole, strict=True)))
    # Arrays in the index are operands too, but slices are static.
    items = index if isinstance(index, tuple) else (index,)
    arrays = {i: x for i, x in enumerate(items) if isinstance(x, jax.Array)}
    split = [x for x in arrays.values() if any(sharding_rules.explicit_spec(x))]
    if kept == spec and not split:
        return leaf[index]

    def out_spec(mesh: Any) -> PartitionSpec:
        if len(arrays) == 1 and split and split[0] is items[0]:  # Rows of an embedding.
            own = sharding_rules.explicit_spec(split[0])
            return PartitionSpec(*own, *[None] * (jax.eval_shape(whole).ndim - len(own)))
        return jax.eval_shape(whole).sharding.spec

    def whole() -> jax.Array:
        return run(jax.sharding.reshard(leaf, kept), jax.sharding.reshard(arrays, PartitionSpec()))

    def run(leaf: jax.Array, arrays: dict[int, jax.Array]) -> jax.Array:
        return leaf[tuple(arrays.get(i, x) for i, x in enumerate(items))]

    return sharding_rules.follow_explicit_axes(run, (leaf, arrays), out_spec)


def _join_axes(shape: Shape, axis: Any) -> tuple[Shape, int, Shape]:
    """The shape with one blocked axis, that axis, and the sizes of the others that it holds."""
    axes = normalize_axis_tuple(axis, len(shape), "axis")
    if not axes or axes != tuple(range(axes[0], axes[0] + len(axes))):
        raise ValueError(f"axis is {axis}; expected one axis, or several in a row")
    first, end = axes[0], axes[-1] + 1
    if 0 in shape[first + 1 : end]:
        raise ValueError(f"axis is {axis}; expected axes of shape {shape} that are not empty")
    joined = (*shape[:first], math.prod(shape[first:end]), *shape[end:])
    return joined, first, shape[first + 1 : end]


def _check_blocks(
    data: Any, scale: Any, format: Format, shape: Sequence[int], axis: int, described: str
) -> None:
    assert format.scale is not None
    rows, blocks = (*shape[:axis], *shape[axis + 1 :]), format.blocks(shape[axis])
    row_bytes = format.row_bytes(format.stored_length(shape[axis]))
    _check_leaf("data", data, (*rows, row_bytes), [format.storage_dtype, np.uint8], described)
    dtypes = [format.scale.dtype, np.dtype(f"u{format.scale.dtype.itemsize}")]
    _check_leaf("scale", scale, (*rows, blocks), dtypes, described)


def _check_leaf(
    name: str, leaf: Any, shape: tuple[int, ...], dtypes: list[Any], described: str
) -> None:
    checks.dtype_in(name, leaf, dtypes, f" for {described}")
    if leaf.shape != shape:
        raise ValueError(f"{name} has shape {leaf.shape}; expected {shape} for {described}")


def _per_row(multiplier: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    pairs = zip(multiplier.shape, shape, strict=False)
    if multiplier.size != 1 and (
        multiplier.ndim != len(shape) or any(x not in (1, y) for x, y in pairs)
    ):
        raise ValueError(
            f"global_scale has shape {multiplier.shape}; expected a scalar, or {shape} with any "
            "of its dimensions set to 1"
        )
    return jnp.broadcast_to(multiplier.reshape(()) if multiplier.size == 1 else multiplier, shape)


def _takes_one_axis(index: Any) -> bool:
    return index is not ... and getattr(index, "dtype", type(index)) not in (bool, np.bool_)
