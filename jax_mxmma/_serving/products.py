"""A product with a view of an `MXArray`, as one of our calls."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_mxmma._core.rounding import Rounding
from jax_mxmma._interpreter.views import (
    Digits,
    MustExpand,
    Value,
    View,
    count,
    in_stored_order,
    sizes_of,
)
from jax_mxmma._ops import operands
from jax_mxmma._ops.contraction import Axes, count_inner
from jax_mxmma._ops.experts import gather_matmul, grouped_matmul
from jax_mxmma._ops.mxarray import AnyArray, MXArray
from jax_mxmma._rules import sharding
from jax_mxmma._rules.remat import as_dot
from jax_mxmma._serving import packed

_SUM_BYTES = 4


@dataclasses.dataclass(frozen=True)
class PackedProduct:
    """`x` times `w`, as `[*batch, *free axes of x, *free axes of w]`.

    Attributes:
      group_sizes: if given, the rows of `x` are sorted by the batch axis of `w`.
    """

    x_axes: Axes
    w_axes: Axes
    group_sizes: jax.Array | None
    dtype: DTypeLike
    a_format: Rounding | None
    implementation: str | None

    def __call__(self, x: Value, w: View) -> jax.Array:
        w = packed.narrowed(w)
        contracted = w.digits(self.w_axes.contracted)
        run = packed.blocked_run(w, contracted)
        if not run and w.source.shape[w.source.axis] > 1:
            raise MustExpand(
                f"it is blocked along axis {w.source.axis}, which is a batch axis of the product"
            )
        if self.group_sizes is None:
            return self._dense(x, w, run)
        if run != contracted or w.fills(w.digits()):
            raise MustExpand("the ragged product does not follow its blocks")
        return self._ragged(x, w, run)

    def across_blocks(self, x: jax.Array, w: View) -> jax.Array:
        """Where the blocked axis is free, this is the transpose of a product along it."""
        x = x.transpose(sum(self.x_axes, ()))
        batch, kept = len(self.x_axes.batch), x.ndim - len(self.x_axes.contracted)
        shape = (*x.shape[:kept], *(w.shape[axis] for axis in self.w_axes.free))
        axes = tuple(range(len(shape)))
        forward = dataclasses.replace(
            self,
            x_axes=Axes(axes[:batch], axes[batch:kept], axes[kept:]),
            w_axes=Axes(self.w_axes.batch, self.w_axes.contracted, self.w_axes.free),
            dtype=x.dtype,
            a_format=None,
        )
        zeros, _ = sharding.vary_together((jnp.zeros(shape, self.dtype), x))
        (out,) = jax.linear_transpose(lambda y: forward(y, w), zeros)(x)
        return as_dot(out, x, w.source.data_bits, batch > 0)

    def _dense(self, x: Value, w: View, run: Digits) -> jax.Array:
        batch, free, contracted = map(w.digits, self.w_axes)
        # Contracted axes that the blocks do not follow.
        summed = tuple(digit for digit in contracted if digit not in run)
        x_free = tuple(x.shape[axis] for axis in self.x_axes.free)
        m, held = math.prod(x_free), (*batch, None, *contracted)
        x = x.transpose(sum(self.x_axes, ())).reshape((*sizes_of(batch), m, *sizes_of(contracted)))
        x = x.transpose([*map(held.index, (*batch, None, *summed, *run))])
        x = x.reshape((count(batch), m, count(summed), count(run)))
        shape = [[w.shape[axis] for axis in axes] for axes in self.w_axes]
        w = dataclasses.replace(w, axes=(batch, free, summed, run))
        # A batch of partial sums is best, until they outweigh the packed weight.
        if not summed or _SUM_BYTES * m <= count(run) // 2:
            out = self._batched(x, w)
        elif isinstance(x, View):
            raise MustExpand(
                "both operands are packed, and their blocks cover only part of the sum"
            )
        elif packed.can_join(w, run):
            out = self._batched(x, w, joins=True)
        else:
            out = self._in_turn(x, w)
        return out.reshape((*shape[0], *x_free, *shape[1]))

    def _in_turn(self, x: jax.Array, w: View) -> jax.Array:
        exact = dataclasses.replace(self, dtype=jnp.float32)

        def term(i: jax.Array) -> jax.Array:
            part = w.pick(2, i).reshape((*w.shape[:2], 1, w.shape[3]))
            return exact._batched(lax.dynamic_slice_in_dim(x, i, 1, 2), part)

        total = lax.fori_loop(1, w.shape[2], lambda i, total: total + term(i), term(jnp.int32(0)))
        return total.astype(self.dtype)

    def _batched(self, x: Value, w: View, joins: bool = False) -> jax.Array:
        """`[B, M, S, K]` times `[B, N, S, K]`, whose last axis is blocked.

        With `joins`, a packed copy has S inside its rows. Otherwise S is a batch, and then summed.
        """
        batch, free, summed, run = w.axes
        joined, summed = (summed, ()) if joins else ((), summed)
        is_whole = not joins and count(run) == w.source.shape[w.source.axis]
        stack = packed.in_place(w, batch + summed + free, free) if is_whole else None
        rows = stack[1] if stack else in_stored_order(x for x in free if not w.is_repeat(x))
        outer = in_stored_order(x for x in batch + summed + free if x not in rows)

        m, k, held = x.shape[1], count(joined + run), (*batch, None, *summed)
        x = x.reshape((*sizes_of(batch), m, *sizes_of(summed), k))
        x = x.transpose([*(held.index(each) for each in (*outer, None) if each in held), len(held)])
        x = x.reshape((*(digit.size if digit in held else 1 for digit in outer), m, k))

        dtype = jnp.float32 if summed else self.dtype
        if stack:
            index = packed.matrix_index(w, outer, rows)
            out = self._call(gather_matmul, x, stack[0], dtype, index)
        else:
            inner = count_inner(*([(y.axis, -y.stride) for y in each] for each in (outer, rows)))
            b = packed.matrices(w, outer, rows, joined, run)
            out = self._call(_scaled_matmul, x, b, dtype, 0 if joins else inner)
        out = jnp.broadcast_to(out, (*sizes_of(outer), m, count(rows)))
        out = out.reshape(*sizes_of(outer), m, *sizes_of(rows))
        if fills := w.fills((*outer, *rows)):
            out = _filled(out, x, fills)
        out = out.transpose([*map((*outer, None, *rows).index, (*summed, *batch, None, *free))])
        return out.sum(range(len(summed))).astype(self.dtype) if summed else out

    def _ragged(self, x: Value, w: View, run: Digits) -> jax.Array:
        groups, free, _ = map(w.digits, self.w_axes)
        sizes, x = self.group_sizes, x.transpose(sum(self.x_axes, ()))
        assert sizes is not None
        # Rows stay sorted by matrix only if the groups come in the order of the stack.
        is_sorted = groups == in_stored_order(x for x in groups if x.axis < w.source.ndim)
        is_whole = count(run) == w.source.shape[w.source.axis]
        stack = packed.in_place(w, groups + free, free) if is_sorted and is_whole else None
        if stack and stack[1] == free:
            b, index = stack[0], packed.matrix_index(w, groups, free).ravel()
            sizes = jnp.zeros(b.shape[0], sizes.dtype).at[index].set(sizes)
        else:
            b = packed.as_array(w, (groups, free), run)
        return self._call(grouped_matmul, x, b, self.dtype, sizes)

    def _call(
        self,
        product: Callable[..., Any],
        x: Value,
        b: MXArray,
        dtype: DTypeLike,
        *rest: Any,
    ) -> Any:
        a, a_format = (_as_rows(x), None) if isinstance(x, View) else (x, self.a_format)
        options = {"preferred_element_type": dtype, "implementation": self.implementation}
        return product(a, None, b, None, *rest, a_format=a_format, **options)


def _scaled_matmul(
    a: AnyArray,
    _: None,
    b: MXArray,
    __: None,
    inner_axes: int,
    a_format: Rounding | None,
    **options: Any,
) -> jax.Array:
    """`scaled_matmul`, which is told how the matrices of `b` lay in its source."""
    left, right = (
        operands.read("a", a, None, a_format),
        operands.read("b", b, inner_axes=inner_axes),
    )
    return operands.multiply_arguments(
        left, right, options["preferred_element_type"], options["implementation"]
    )


def _filled(out: jax.Array, x: Value, fills: list[tuple[jax.Array, float]]) -> jax.Array:
    """`[*outer, M, *rows]`, with the products of `x` and the rows that were out of bounds."""
    is_valid, filling = jnp.bool_(True), jnp.zeros((), out.dtype)
    for valid, fill in fills:
        if not (fill == 0 or math.isnan(fill)):
            raise MustExpand(f"indices out of bounds give {fill}")
        valid = jnp.expand_dims(valid, x.ndim - 2)
        is_valid, filling = is_valid & valid, jnp.where(valid, filling, float(fill))
    if not isinstance(x, View):
        # So that a NaN in `x` reaches the result, and a NaN filling reaches the gradient.
        zeros = (x * 0).sum(-1).astype(out.dtype)
        filling *= jnp.expand_dims(zeros, range(zeros.ndim, out.ndim))
    return jnp.where(is_valid, out, filling)


def _as_rows(x: View) -> MXArray:
    """A view whose last axis is contracted."""
    outer, run = x.digits(range(x.ndim - 1)), x.axes[-1]
    if packed.blocked_run(x, run) != run or x.fills(outer + run):
        raise MustExpand("the two operands' blocks do not run together")
    return packed.as_array(x, x.axes[:-1], run)
