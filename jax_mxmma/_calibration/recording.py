"""The handler that sends the host whatever is multiplied by a weight."""

import dataclasses
import functools
import math
import threading
from collections.abc import Mapping
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mxmma._calibration.moments import InputMoments
from jax_mxmma._calibration.survey import Matrices, blocked_axes, weight_side
from jax_mxmma._interpreter import gains
from jax_mxmma._interpreter.handler import Handler, Site
from jax_mxmma._interpreter.views import Digits, View, count, sizes_of

# The products of longer inputs would take over 4 GiB, and several times that to factor.
_LONGEST_FOR_PRODUCTS = 1 << 15


class Recorder(Handler):
    """Gathers `moments` for each matrix of each weight. Their products go in `file`, if any.

    Attributes:
      wanted: the weights whose inputs are counted when they arrive.
      met: those for which some input was not all zeros.
    """

    def __init__(self, weights: Mapping[str, Matrices], file: IO[bytes] | None) -> None:
        self._weights, self._lock = weights, threading.Lock()
        self._failure: tuple[str, Exception] | None = None
        self.moments: dict[str, list[InputMoments]] = {}
        self.wanted, self.met = {*weights}, set[str]()
        for name, x in weights.items():
            own = file if x.length <= _LONGEST_FOR_PRODUCTS else None
            self.moments[name] = [InputMoments(x.length, own) for _ in range(x.count)]

    def product(self, site: Site, lhs: Any, rhs: Any) -> jax.Array:
        if found := self.operands(site, lhs, rhs):
            self.send(site, *found)
        return super().product(site, lhs, rhs)

    def operands(self, site: Site, lhs: Any, rhs: Any) -> tuple[int, View, jax.Array] | None:
        """The weight's side, the weight and its input, if it is one whose inputs are gathered."""
        side = weight_side(lhs, rhs)
        w, x = (lhs, rhs)[side], (rhs, lhs)[side]
        if w.name not in self._weights:
            return None
        x, w, _ = gains.split(site, side, self.values(x) if isinstance(x, View) else x, w)
        return side, w, x

    def wait(self) -> None:
        """Until all that was sent has been counted. Raises what went wrong with any of it."""
        jax.effects_barrier()
        if self._failure is None:
            return
        name, error = self._failure
        if isinstance(error, FloatingPointError):
            raise ValueError(
                f"the input of {name} holds NaN or infinity; expected fn to be finite on batches"
            )
        if isinstance(error, OSError):
            error.add_note("gptq keeps its statistics in a temporary file, which TMPDIR moves")
        raise error

    def send(self, site: Site, side: int, w: View, x: jax.Array) -> None:
        matrices, w_axes, x_axes = self._weights[w.name], site.axes[side], site.axes[1 - side]
        if blocked_axes(w, w_axes.contracted) != matrices.blocked:
            raise ValueError(
                f"fn contracts other axes of {w.name}, at {site.line}, than for the first batch; "
                f"expected {matrices.blocked}"
            )
        if 0 in x.shape:
            return
        batch, free, contracted = map(w.digits, w_axes)
        inner = tuple(digit for digit in contracted if digit.axis in matrices.blocked)
        summed = tuple(digit for digit in contracted if digit not in inner)
        # The same input meets each of several experts that were picked for it.
        picks = tuple(x for x in free if x.axis in matrices.stack or x.axis >= w.source.ndim)
        outer = batch + summed + picks

        which = _flat_position(w, matrices, matrices.stack, outer)
        for valid, _ in w.fills(outer):
            which = jnp.where(valid, which, -1)
        which = jnp.broadcast_to(which, sizes_of(outer)).reshape(count(batch + summed), -1)
        columns = _flat_position(w, matrices, matrices.blocked, batch + summed + inner)
        if columns.size > count(inner):
            columns = jnp.broadcast_to(columns, sizes_of(batch + summed + inner))

        held = batch if site.group_sizes is None else ()
        x = x.transpose(sum(x_axes, ())).reshape(*sizes_of(held), -1, *sizes_of(contracted))
        order = [*map((*held, None, *contracted).index, (*held, *summed, None, *inner))]
        x = x.transpose(order).reshape(count(held + summed), -1, count(inner))
        receive = functools.partial(self._receive, w.name)
        jax.debug.callback(receive, x, which, columns.reshape(-1, count(inner)), site.group_sizes)

    def _receive(self, name: str, *arrays: Any) -> None:
        with self._lock:
            try:
                if self._failure is None and name in self.wanted:
                    self._add(name, *jax.tree.map(np.asarray, arrays))
            except Exception as error:  # XLA would bury it in one of its own.
                self._failure = name, error

    def _add(
        self, name: str, x: np.ndarray, which: np.ndarray, columns: np.ndarray, sizes: Any
    ) -> None:
        """`x[i]` holds rows that meet these `columns[i]` of each matrix in `which[i]`.

        With `sizes`, it is instead group `i` of the rows of `x[0]`.
        """
        x, length = x.astype(np.float32, copy=False), self._weights[name].length
        if x.any():
            self.met.add(name)
        if columns.shape != (1, length) or (columns != np.arange(length)).any():
            if sizes is not None and len(columns) > 1:
                x = np.broadcast_to(x, (len(columns), *x.shape[1:]))
            part, x = x, np.zeros((*x.shape[:2], length), np.float32)
            np.put_along_axis(x, columns[:, None], part, -1)
        if sizes is not None:
            groups = np.split(np.arange(x.shape[1]), np.cumsum(np.maximum(sizes, 0)))
            for i, (matrix, rows) in enumerate(zip(which[:, 0], groups, strict=False)):
                if matrix >= 0:
                    self.moments[name][matrix].add(x[i % len(x), rows])
            return
        for matrix in np.unique(which[which >= 0]):
            own = x if which.size == 1 else x[np.nonzero(which == matrix)[0]]
            self.moments[name][matrix].add(own.reshape(-1, length))


class UnmaskedRecorder(Handler):
    """Sends `recorder` its inputs in the backward pass, less those that the result ignores."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def product(self, site: Site, lhs: Any, rhs: Any) -> jax.Array:
        out = super().product(site, lhs, rhs)
        if not (found := self._recorder.operands(site, lhs, rhs)):
            return out
        side, w, x = found
        blank = dataclasses.replace(site, key=None, group_sizes=None)

        def backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, None]:
            w, x, sizes = saved
            x = jnp.where(_is_felt(blank, side, cotangent), x, 0)
            self._recorder.send(dataclasses.replace(blank, group_sizes=sizes), side, w, x)
            return cotangent, None

        tap = jax.custom_vjp(lambda out, saved: out)
        tap.defvjp(lambda out, saved: (out, saved), backward)
        return tap(out, (w, x, site.group_sizes))


def _is_felt(site: Site, side: int, cotangent: jax.Array) -> jax.Array:
    """Whether each vector of the input has any cotangent, with the axes of that input."""
    x_axes, w_axes = site.axes[1 - side], site.axes[side]
    first = len(x_axes.batch) + len(x_axes.free) * side
    is_felt = jnp.any(jnp.abs(cotangent) > 0, range(first, first + len(w_axes.free)))
    order = sum(x_axes, ())
    is_felt = jnp.expand_dims(is_felt, range(is_felt.ndim, len(order)))
    return is_felt.transpose([*map(order.index, range(len(order)))])


def _flat_position(w: View, matrices: Matrices, axes: tuple[int, ...], digits: Digits) -> jax.Array:
    """Along `axes` of the source taken as one, with an axis for each of `digits`."""
    total = jnp.zeros((1,) * len(digits), jnp.int32)
    for i, axis in enumerate(axes):
        total += w.positions(axis, digits) * math.prod(matrices.sizes(axes[i + 1 :]))
    return total
