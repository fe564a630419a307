"""A quantised array."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from jax_mxmma._core.formats import F32, SCALED_FORMATS, Format, scaled_format
from jax_mxmma._ops import checks
from jax_mxmma._rules import sharding as sharding_rules

_LEAVES = ("data", "scale", "global_scale")
_Static = tuple[str, int | None, int]


@jax.tree_util.register_pytree_with_keys_class
class MXArray:
    """A block-scaled array: a pytree whose format, shape and blocked axis are static.

    Attributes:
      data: the elements, with the blocked axis last and padded with zeros to whole blocks.
      scale: one scale for each block, laid out like `data`.
      global_scale: for `nvfp4`, None or a float32 multiplier. It is held once for each row, as
        `[..., 1]`, so that it is sliced, scanned and sharded with the other two.
    """

    data: Any
    scale: Any
    global_scale: Any
    # The format, the blocked axis's length if it is padded, and that axis counted from the end.
    # Other sizes are read from the leaves, which `scan`, `vmap` and `shard_map` may slice.
    _static: _Static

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
        axis: int = -1,
    ) -> None:
        found = scaled_format(format)
        assert found.scale is not None
        shape = tuple(map(operator.index, shape))
        axis = normalize_axis_index(axis, len(shape), "axis")
        data, scale = (x if isinstance(x, np.ndarray) else jnp.asarray(x) for x in (data, scale))
        described = f"{found.name} of shape {shape} blocked along axis {axis}"
        _check_blocks(data, scale, found, shape, axis, described)
        self.data = jnp.asarray(data.view(found.storage_dtype))
        self.scale = jnp.asarray(scale.view(found.scale.dtype))
        self.global_scale = None
        if global_scale is not None:
            if not found.has_global_scale:
                raise ValueError(f"global_scale was given; expected None for {found.name}")
            per_row = (*data.shape[:-1], 1)
            self.global_scale = _per_row(jnp.asarray(global_scale, jnp.float32), per_row)
        length = shape[axis] if shape[axis] % found.block else None
        self._static = (found.name, length, axis - len(shape))

    @property
    def format(self) -> str:
        return self._static[0]

    @property
    def ndim(self) -> int:
        return len(self.data.shape)

    @property
    def axis(self) -> int:
        """The blocked axis of `shape`."""
        if self.ndim + self._static[2] < 0:
            raise ValueError(
                f"this {self.format} array was mapped over its blocked axis, as by vmap or scan; "
                "expected the mapped axis to come before the blocked one"
            )
        return self.ndim + self._static[2]

    @property
    def shape(self) -> tuple[int, ...]:
        rows = self.data.shape[:-1]
        length = self._static[1] or self.scale.shape[-1] * SCALED_FORMATS[self.format].block
        return (*rows[: self.axis], length, *rows[self.axis :])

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
        order = [axis - (axis > self.axis) for axis in axes if axis != self.axis]
        moved = self
        if order != sorted(order):
            moved = jax.tree.map(lambda leaf: leaf.transpose(*order, self.ndim - 1), self)
        static = (*self._static[:2], axes.index(self.axis) - self.ndim)
        return self.tree_unflatten(static, (moved.data, moved.scale, moved.global_scale))

    def shardings(self, sharding: NamedSharding) -> "MXArray":
        """The shardings of the leaves, for `jax.device_put`, from that of the unquantised array.

        The blocked axis is replicated where splitting it would cut a block.
        """
        labels = sharding_rules.label_blocked(self.shape, self.axis)
        sizes = dict(zip(labels, self.shape, strict=True))
        sizes["k"] = self.scale.shape[-1]
        assigned = sharding_rules.assign_axes(sharding.mesh, [(labels, sharding.spec)], sizes)
        stored = (*labels[: self.axis], *labels[self.axis + 1 :])
        data, rows = (
            sharding.update(spec=sharding_rules.spec_of((*stored, last), assigned))
            for last in ("k", None)
        )
        leaves = (data, data, None if self.global_scale is None else rows)
        return self.tree_unflatten(self._static, leaves)

    def __getitem__(self, index: Any) -> "MXArray":
        """Indexes the axes before the blocked one: an expert, a layer, or rows of an embedding."""
        if index is ...:
            return self
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(part for part in parts if part is not None)
        if len(parts) > self.axis or not all(map(_takes_one_axis, parts)):
            raise IndexError(
                f"index is {index!r}; expected integers or slices for the {self.axis} axes before "
                f"the blocked one, in shape {self.shape}"
            )
        for part, size in zip(parts, self.shape, strict=False):
            if isinstance(part, int | np.integer) and not -size <= part < size:
                raise IndexError(f"index is {part}; expected one from {-size} to {size - 1}")
        return jax.tree.map(lambda leaf: leaf[index], self)

    def __iter__(self) -> Iterator[jax.Array]:
        if self.global_scale is not None:
            raise TypeError(
                f"unpacking this {self.format} array would drop its global scale; pass it whole, "
                "as in scaled_matmul(x, None, q, None) or x @ q.T"
            )
        return iter((self.data, self.scale))

    def __matmul__(self, other: Any) -> jax.Array:
        from jax_mxmma._ops.matmul import matmul_operator  # It takes MXArrays in turn.

        return matmul_operator(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        return MXArray.__matmul__(other, self)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError(f"{self!r} is not a plain array; call jax_mxmma.dequantize for its values")

    def __repr__(self) -> str:
        if not hasattr(self.data, "shape") or self.ndim + self._static[2] < 0:
            return f"MXArray({self.format}, data={self.data!r}, scale={self.scale!r})"
        return f"MXArray({self.format}, shape={self.shape}, axis={self.axis})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Static]:
        keyed = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES]
        return keyed, self._static

    @classmethod
    def tree_unflatten(cls, static: _Static, leaves: Sequence[Any]) -> "MXArray":
        array = object.__new__(cls)
        array.data, array.scale, array.global_scale = leaves
        array._static = static
        return array


def check_leaves(name: str, q: MXArray) -> None:
    """Raises if a `tree.map` or a `vmap` has left `q` with leaves that do not fit its format."""
    format = SCALED_FORMATS[q.format]
    described = f"{name}, {q.format} of shape {q.shape}, whose leaves have been changed"
    _check_blocks(q.data, q.scale, format, q.shape, q.axis, described)
    if q.global_scale is not None:
        _check_leaf("global_scale", q.global_scale, (*q.data.shape[:-1], 1), [F32.dtype], described)


def _check_blocks(
    data: Any, scale: Any, format: Format, shape: Sequence[int], axis: int, described: str
) -> None:
    assert format.scale is not None
    rows, blocks = (*shape[:axis], *shape[axis + 1 :]), format.blocks(shape[axis])
    row_bytes = format.row_bytes(blocks * format.block)
    _check_leaf("data", data, (*rows, row_bytes), [format.storage_dtype, np.uint8], described)
    _check_leaf("scale", scale, (*rows, blocks), [format.scale.dtype, np.uint8], described)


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
