"""The static data of an `MXArray`, and how it follows changes to the axes of the leaves.

The leaves have the blocked axis last, wherever the array has it. Its place in the array is counted
from the end, so that `scan` and `vmap` can strip or stack the axes ahead of it. Adding or removing
an axis behind it would misname the others, so an array that may have suffered that loses its axis,
and raises when it is used.
"""

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import find_top_trace

from jax_mxmma._core.problem import Shape

_EAGER = find_top_trace(())


class Blocking(NamedTuple):
    """Other sizes are read from the leaves, which `scan`, `vmap` and `shard_map` may slice.

    Attributes:
      length: that of the blocked axis, if the leaves are padded beyond it.
      axis: the blocked axis, counted from the end; None if it has been lost.
      inner: if several axes are blocked as one, the sizes of all but the first.
    """

    format: str
    length: int | None
    axis: int | None
    inner: Shape
    dtype: np.dtype[Any]

    def encoded(self) -> list[Any]:
        """The plain values that pickles, Flax's state dictionaries and exported programs hold."""
        return [self.format, self.length, self.axis, *map(int, self.inner), self.dtype.name]

    @staticmethod
    def decoded(values: Sequence[Any]) -> "Blocking":
        """Arrays were stored without a dtype before 0.2."""
        format, length, axis, *inner = values
        dtype = inner.pop() if inner and isinstance(inner[-1], str) else "float32"
        return Blocking(format, length, axis, tuple(inner), np.dtype(dtype))

    def flattened(self, data: Any) -> "Blocking":
        """The static data of the array whose first leaf is `data`."""
        # `jit` asks this of each of a model's arrays in every call, so the usual answer is quick.
        if (trace := find_top_trace(())) is _EAGER and self.axis == -1:
            return self
        static = Flattened(*self)
        static.shape = getattr(data, "shape", ())
        static.trace, static.is_staged = weakref.ref(trace), _is_staging(trace)
        return static

    def rejoined(self, data: Any) -> "Blocking":
        """The blocking of the array whose first leaf is now `data`."""
        return self

    @property
    def is_at_home(self) -> bool:
        """Whether the tree is being rebuilt in the trace in which it was flattened."""
        return find_top_trace(()) is (self.trace() if isinstance(self, Flattened) else _EAGER)


class Flattened(Blocking):
    """A `Blocking` that recalls where it was parted from its leaves. Equality ignores that."""

    shape: Shape
    trace: "weakref.ref[jax.core.Trace]"
    is_staged: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return Blocking, tuple(self)

    def rejoined(self, data: Any) -> Blocking:
        blocking = Blocking(*self)
        return blocking if self._keeps_axis(data) else blocking._replace(axis=None)

    def _keeps_axis(self, data: Any) -> bool:
        old, new = self.shape, getattr(data, "shape", ())
        if self.axis in (-1, None) or len(old) == len(new) or not old or not new:
            return True
        shorter, longer = sorted((old[:-1], new[:-1]), key=len)
        ahead = len(longer) + 1 + (self.axis or 0)
        if not self.is_at_home and len(longer) == len(shorter) + 1:
            # A transformation did this. `vmap` names the axis that it takes, and `scan`, whose
            # body is staged, only takes and stacks the first.
            is_entered = len(new) < len(old)
            if is_entered and isinstance(getattr(data, "batch_dim", None), int):
                return data.batch_dim < ahead
            is_scan = _is_staging(find_top_trace(())) if is_entered else self.is_staged
            if is_scan and longer[1:] == shorter:
                return ahead > 0
        return _only_leading_axes_differ(shorter, longer, ahead)


def _is_staging(trace: jax.core.Trace) -> bool:
    """If JAX renames the class, `scan` raises where sizes are equal. It cannot misname an axis."""
    return type(trace).__name__ == "DynamicJaxprTrace"


def _only_leading_axes_differ(shorter: Shape, longer: Shape, ahead: int) -> bool:
    """Whether the sizes prove that `longer` has all its extra axes among the first `ahead`."""
    behind = tuple(range(ahead, len(longer)))
    fits = [
        kept[-len(behind) :] == behind
        for kept in itertools.combinations(range(len(longer)), len(shorter))
        if tuple(longer[axis] for axis in kept) == shorter
    ]
    is_reshape = (
        math.prod(shorter) == math.prod(longer) and longer[ahead:] == shorter[-len(behind) :]
    )
    return all(fits) if fits else is_reshape
