"""Turns `dot_general`'s dimension numbers into a batch of matrix products."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec

from jax_mxmma._ops.mxarray import AnyArray, MXArray, join_blocked, move_rows
from jax_mxmma._rules import sharding


class Axes(NamedTuple):
    """The axes of one operand, by role."""

    batch: tuple[int, ...]
    free: tuple[int, ...]
    contracted: tuple[int, ...]

    @property
    def is_transposed(self) -> bool:
        return bool(self.free and self.contracted) and max(self.contracted) < min(self.free)

    def across(self, q: MXArray) -> "Axes":
        """The roles for a product across the blocks of `q`, whose other free axes are a batch."""
        others = tuple(axis for axis in self.free if axis not in q.blocked_axes)
        return Axes(self.batch + others, self.contracted, q.blocked_axes)


def count_inner(batch: Sequence[Any], rows: Sequence[Any]) -> int:
    """`Product.inner_axes`, from each axis's place in memory. It is 0 if `b` is copied anyway."""
    inner = sum(axis > max(rows) for axis in batch) if rows else 0
    order = [*batch[: len(batch) - inner], *rows, *batch[len(batch) - inner :]]
    return inner if order == sorted(order) else 0


@dataclasses.dataclass(frozen=True)
class Contraction:
    lhs: Axes
    rhs: Axes
    out_shape: tuple[int, ...]

    @staticmethod
    def read(lhs: AnyArray, rhs: AnyArray, dimension_numbers: Any) -> "Contraction":
        try:
            (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = (
                [tuple(map(operator.index, axes)) for axes in pair] for pair in dimension_numbers
            )
        except (TypeError, ValueError):
            raise TypeError(
                f"dimension_numbers is {dimension_numbers!r}; expected ((lhs_contracting, "
                "rhs_contracting), (lhs_batch, rhs_batch)), four sequences of axes"
            ) from None
        left = _read_axes("lhs", lhs, lhs_batch, lhs_contracted)
        right = _read_axes("rhs", rhs, rhs_batch, rhs_contracted)
        for role in ("batch", "contracted"):
            sizes = sizes_of(lhs, getattr(left, role)), sizes_of(rhs, getattr(right, role))
            if sizes[0] != sizes[1]:
                raise ValueError(
                    f"the {role} axes have sizes {sizes[0]} in lhs and {sizes[1]} in rhs; expected "
                    "the same"
                )
        return Contraction(
            left, right, sizes_of(lhs, left.batch + left.free) + sizes_of(rhs, right.free)
        )

    @property
    def transposed(self) -> tuple[bool, bool]:
        """Whether each operand, as it is stored, has its contracted axes before its free ones."""
        return self.lhs.is_transposed, self.rhs.is_transposed

    def as_matrices(
        self, lhs: AnyArray, rhs: AnyArray, transposed: tuple[bool, bool]
    ) -> tuple[Any, Any]:
        """The operands as `[*batch, M, K]` and `[*batch, N, K]`; K first if `transposed`."""
        return as_matrix(lhs, self.lhs, transposed[0]), as_matrix(rhs, self.rhs, transposed[1])

    def swapped(self) -> "Contraction":
        """The same product with its operands in reverse order. `unswap` restores the result."""
        batch, end = len(self.lhs.batch), len(self.lhs.batch + self.lhs.free)
        shape = self.out_shape
        return Contraction(self.rhs, self.lhs, shape[:batch] + shape[end:] + shape[batch:end])

    def unswap(self, out: jax.Array) -> jax.Array:
        batch, rest = len(self.lhs.batch), out.ndim - len(self.lhs.free)
        return out.transpose([*range(batch), *range(rest, out.ndim), *range(batch, rest)])

    def out_spec(self, mesh: AbstractMesh, lhs: AnyArray, rhs: AnyArray) -> PartitionSpec:
        """Each axis of the result is sharded like the operand's axis that it comes from."""
        out_labels: dict[str, None] = {}
        arrays = []
        for name, x, axes in (("lhs", lhs, self.lhs), ("rhs", rhs, self.rhs)):
            labels = {axis: f"batch{i}" for i, axis in enumerate(axes.batch)}
            labels |= {axis: f"{name}{axis}" for axis in axes.free}
            out_labels |= dict.fromkeys(labels.values())
            blocked = getattr(x, "blocked_axes", ())
            stored = [*(axis for axis in range(x.ndim) if axis not in blocked), *blocked[:1]]
            spec = sharding.explicit_spec(jax.tree.leaves(x)[0])
            arrays.append((tuple(map(labels.get, stored)), spec))
        sizes = dict(zip(out_labels, self.out_shape, strict=True))
        return sharding.spec_of(tuple(out_labels), sharding.assign_axes(mesh, arrays, sizes))


def _read_axes(name: str, x: AnyArray, batch: tuple[int, ...], contracted: tuple[int, ...]) -> Axes:
    named = batch + contracted
    if len(set(named)) < len(named) or not set(named) <= set(range(x.ndim)):
        raise ValueError(
            f"dimension_numbers names axes {named} of {name}, whose shape is {x.shape}; expected "
            f"distinct axes from 0 to {x.ndim - 1}"
        )
    if isinstance(x, MXArray) and contracted != x.blocked_axes and {*named} & {*x.blocked_axes}:
        raise ValueError(
            f"{name} is {x}, contracted along axes {contracted} with batch axes {batch}; expected "
            "its blocked axis to be contracted alone, or to be neither"
        )
    return Axes(batch, tuple(axis for axis in range(x.ndim) if axis not in named), contracted)


def sizes_of(x: AnyArray, axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(x.shape[axis] for axis in axes)


def as_matrix(x: AnyArray, axes: Axes, is_transposed: bool) -> Any:
    first, last = (axes.contracted, axes.free) if is_transposed else (axes.free, axes.contracted)
    rows = (*sizes_of(x, axes.batch), math.prod(sizes_of(x, first)))
    moved = x.transpose(axes.batch + first + last)
    if isinstance(moved, MXArray):
        return move_rows(lambda leaf: leaf.reshape(*rows, leaf.shape[-1]), join_blocked(moved))
    return jnp.reshape(moved, (*rows, math.prod(sizes_of(x, last))))
