"""Which vectors meet which matrices of a weight, however a model has viewed it."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mxmma._calibration.survey import Matrices
from jax_mxmma._interpreter.views import Digits, View, count, sizes_of
from jax_mxmma._ops.contraction import Axes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vectors:
    """Each row of `values[i]` holds the elements at `places[i]` of a vector of this `length`.

    Both arrays repeat along their first axis as often as needed.
    """

    values: Any
    places: Any
    length: int = jax.tree.static()

    def norms(self) -> "Vectors":
        norms = jnp.linalg.norm(self.values.astype(jnp.float32), axis=-1, keepdims=True)
        return Vectors(norms, np.zeros((1, 1), np.int32), 1)

    def take(self, indices: np.ndarray, rows: slice) -> np.ndarray:
        """Those `rows` for each of `indices`, as one float32 matrix on the host."""
        x = self.values[indices % len(self.values), rows].astype(np.float32, copy=False)
        if not np.array_equal(self.places, np.arange(self.length)[None]):
            part, x = x, np.zeros((*x.shape[:2], self.length), np.float32)
            np.put_along_axis(x, self.places[indices % len(self.places), None], part, -1)
        return x.reshape(-1, self.length)


class Meetings(NamedTuple):
    """`inputs` `i` meet each matrix `which[i, j]` that is not -1, with `gradients` `(i, j)`.

    With `sizes`, only group `i` of the rows does.
    """

    which: Any
    inputs: Vectors
    sizes: Any = None
    gradients: Vectors | None = None

    def by_matrix(self) -> Iterator[tuple[Any, ...]]:
        """On the host: a matrix, the inputs that it met, and their gradients if there are any."""
        for matrix, chosen, rows in self._choices():
            x = self.inputs.take(chosen // self.which.shape[1], rows)
            yield (matrix, x, self.gradients.take(chosen, rows)) if self.gradients else (matrix, x)

    def _choices(self) -> Iterator[tuple[int, np.ndarray, slice]]:
        if self.sizes is None:
            for matrix in np.unique(self.which[self.which >= 0]):
                yield matrix, np.flatnonzero(self.which == matrix), slice(None)
            return
        ends = [0, *np.cumsum(np.maximum(self.sizes, 0))]
        for i, matrix in enumerate(self.which.ravel()):
            group = i * len(self.sizes) // self.which.size
            if matrix >= 0:
                yield matrix, np.array([i]), slice(ends[group], ends[group + 1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Use:
    """A product of `x` and the weight `w` on this `side`, as `gains.split` leaves them."""

    x: jax.Array
    w: View
    gain: jax.Array | None
    sizes: jax.Array | None
    side: int = dataclasses.field(metadata={"static": True})
    x_axes: Axes = dataclasses.field(metadata={"static": True})
    w_axes: Axes = dataclasses.field(metadata={"static": True})

    def where_felt(self, cotangent: jax.Array) -> "Use":
        """With zeros for each vector of the input that has no cotangent."""
        cotangent, order = self._input_first(cotangent), sum(self.x_axes, ())
        first = cotangent.ndim - len(self.w_axes.free)
        is_felt = jnp.any(jnp.abs(cotangent) > 0, range(first, cotangent.ndim))
        is_felt = jnp.expand_dims(is_felt, range(first, len(order)))
        is_felt = is_felt.transpose([*map(order.index, range(len(order)))])
        return dataclasses.replace(self, x=jnp.where(is_felt, self.x, 0))

    def meetings(self, matrices: Matrices) -> Meetings:
        batch, summed, picks, inner, _ = self._digits(matrices)
        x = self.x.transpose(sum(self.x_axes, ()))
        values = self._arranged(x, self.w.digits(self.w_axes.contracted), summed, inner)
        places = _places(self.w, matrices, matrices.blocked, batch + summed, inner)
        which = _which(self.w, matrices, batch + summed + picks).reshape(-1, count(picks))
        return Meetings(which, Vectors(values, places, matrices.length), self.sizes)

    def gradients(self, matrices: Matrices, cotangent: jax.Array) -> Vectors:
        """Those of the bare weight's outputs, given the product's `cotangent`."""
        batch, summed, picks, _, rows = self._digits(matrices)
        g = self._input_first(cotangent).astype(jnp.float32)
        g = g if self.gain is None else g * self.gain.astype(jnp.float32)
        values = self._arranged(g, self.w.digits(self.w_axes.free), picks, rows)
        values = values.reshape(-1, count(picks), *values.shape[1:])
        values = jnp.repeat(values, count(summed), 0).reshape(-1, *values.shape[2:])
        places = _places(self.w, matrices, matrices.rows, batch + summed + picks, rows)
        return Vectors(values, places, matrices.height)

    def _digits(self, matrices: Matrices) -> tuple[Digits, ...]:
        """The weight's batch, the matrices that are summed and picked, their columns and rows."""
        batch, free, contracted = map(self.w.digits, self.w_axes)
        inner = tuple(x for x in contracted if x.axis in matrices.blocked)
        summed = tuple(x for x in contracted if x not in inner)
        # The same input meets each of several experts that were picked for it.
        picks = tuple(x for x in free if x.axis in matrices.stack or x.axis >= self.w.source.ndim)
        return batch, summed, picks, inner, tuple(x for x in free if x not in picks)

    def _arranged(self, x: jax.Array, last: Digits, outer: Digits, inner: Digits) -> jax.Array:
        """Turns `[*batch, *vectors, *last]` into `[batch and outer, vectors, inner]`."""
        held = self.w.digits(self.w_axes.batch) if self.sizes is None else ()
        x = x.reshape(*sizes_of(held), -1, *sizes_of(last))
        order = [*map((*held, None, *last).index, (*held, *outer, None, *inner))]
        return x.transpose(order).reshape(count(held + outer), -1, count(inner))

    def _input_first(self, out: jax.Array) -> jax.Array:
        """The product's result with the batch axes, then the input's, and then the weight's."""
        if self.side:
            return out
        batch, rest = len(self.x_axes.batch), out.ndim - len(self.x_axes.free)
        return out.transpose([*range(batch), *range(rest, out.ndim), *range(batch, rest)])


def looked_up(w: View, matrices: Matrices, cotangent: jax.Array) -> Meetings:
    """A row that is looked up feels its gradient as a row in a product feels its input."""
    g, digits = cotangent.astype(jnp.float32), w.digits()
    for gain in w.gains:
        g *= gain.factors.values().astype(jnp.float32)
    inner = tuple(x for x in digits if x.axis in matrices.blocked)
    outer = tuple(x for x in digits if x not in inner)
    g = g.reshape(sizes_of(digits)).transpose([*map(digits.index, outer + inner)])
    places = _places(w, matrices, matrices.blocked, outer, inner)
    inputs = Vectors(g.reshape(-1, 1, count(inner)), places, matrices.length)
    ones = Vectors(np.ones((1, 1, 1), np.float32), np.zeros((1, 1), np.int32), 1)
    return Meetings(_which(w, matrices, outer).reshape(-1, 1), inputs, None, ones)


def _which(w: View, matrices: Matrices, digits: Digits) -> jax.Array:
    """The matrix at each value of `digits`, or -1 where an index was out of bounds."""
    which = _flat_position(w, matrices, matrices.stack, digits)
    for valid, _ in w.fills(digits):
        which = jnp.where(valid, which, -1)
    return jnp.broadcast_to(which, sizes_of(digits))


def _places(
    w: View, matrices: Matrices, axes: tuple[int, ...], outer: Digits, inner: Digits
) -> jax.Array:
    """Positions along `axes` as `[outer, inner]`, or as one row if `outer` does not move them."""
    places = _flat_position(w, matrices, axes, outer + inner)
    first = sizes_of(outer) if math.prod(places.shape[: len(outer)]) > 1 else (1,) * len(outer)
    return jnp.broadcast_to(places, (*first, *sizes_of(inner))).reshape(-1, count(inner))


def _flat_position(w: View, matrices: Matrices, axes: tuple[int, ...], digits: Digits) -> jax.Array:
    """Along `axes` of the source taken as one, with an axis for each of `digits`."""
    total = jnp.zeros((1,) * len(digits), jnp.int32)
    for i, axis in enumerate(axes):
        total += w.positions(axis, digits) * math.prod(matrices.sizes(axes[i + 1 :]))
    return total
