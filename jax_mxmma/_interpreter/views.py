"""A weight as a model has transposed, reshaped, sliced and indexed it, with nothing moved yet.

An index into an axis of the view is a number whose digits each step along an axis of the source.
Indices that are known only at run time form tables, which count as further axes of the source.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._core.problem import Shape


class MustExpand(Exception):
    """Says why an operation needs the values of a weight."""


class Digit(NamedTuple):
    axis: int
    stride: int
    size: int


Digits = tuple[Digit, ...]


def _static(**kwargs: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **kwargs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """Entry `i` moves `offsets[j].flat[i]` steps along `targets[j]`, an `(axis, step)` pair.

    An entry that is not `valid` holds `fill`. A table with no targets is a broadcast.
    """

    offsets: tuple[jax.Array, ...]
    valid: jax.Array | None
    targets: tuple[tuple[int, int], ...] = _static()
    fill: float = _static(default=0.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """Part of `source`, an array or an `MXArray`.

    Attributes:
      axes: the digits of each axis, most significant first. None has size 1.
      starts: the first position along each axis of the source, and then in each table.
      casts: the type that the weight came in, and those that it has been cast to since.
    """

    source: Any
    tables: tuple[Table, ...]
    name: str = _static()
    axes: tuple[Digits, ...] = _static()
    starts: tuple[int, ...] = _static()
    casts: tuple[np.dtype[Any], ...] = _static()

    @staticmethod
    def of(name: str, source: Any, dtype: Any = None) -> "View":
        axes = tuple(_digit(axis, 1, size) for axis, size in enumerate(source.shape))
        return View(source, (), name, axes, (0,) * len(axes), (np.dtype(dtype or source.dtype),))

    @property
    def shape(self) -> Shape:
        return tuple(map(count, self.axes))

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.casts[-1]

    def digits(self, axes: Iterable[int] | None = None) -> Digits:
        axes = range(self.ndim) if axes is None else axes
        return tuple(digit for axis in axes for digit in self.axes[axis])

    def source_axes(self, axes: Iterable[int] | None = None) -> tuple[int, ...]:
        """The axes of the source that these run along, in their order."""
        return tuple(dict.fromkeys(x.axis for x in self.digits(axes) if x.axis < self.source.ndim))

    @property
    def picked_axes(self) -> tuple[int, ...]:
        """The axes of the source along which an index chose, be it static or not."""
        chosen = {axis for table in self.tables for axis, _ in table.targets}
        kept = set(self.source_axes()) - chosen
        return tuple(i for i, size in enumerate(self.source.shape) if i not in kept and size > 1)

    def cast(self, dtype: Any) -> "View":
        casts = (*self.casts, np.dtype(dtype))
        return self if dtype == self.dtype else dataclasses.replace(self, casts=casts)

    def transpose(self, axes: Sequence[int]) -> "View":
        return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in axes))

    def reshape(self, shape: Sequence[int]) -> "View":
        left, axes = [*_joined(self.digits())], []
        for size in shape:
            digits = []
            while size > 1:
                axis, stride, whole = left.pop(0)
                part = min(size, whole)
                if size % part or whole % part:
                    raise MustExpand(f"reshaping {self.shape} to {tuple(shape)} mixes its axes")
                digits.append(Digit(axis, stride * (whole // part), part))
                left[:0] = _digit(axis, stride, whole // part)
                size //= part
            axes.append(tuple(digits))
        return dataclasses.replace(self, axes=tuple(axes))

    def slice(self, axis: int, start: int, size: int, step: int = 1) -> "View":
        if size == 0:
            raise MustExpand("the slice is empty")
        digits, starts = _joined(self.axes[axis]), [*self.starts]
        while size != count(digits):
            first, inner = digits[0], count(digits[1:])
            starts[first.axis] += start // inner * first.stride
            start %= inner
            if start + (size - 1) * step < inner:
                digits = digits[1:]
            elif inner == 1 or (start == 0 and step == 1 and size % inner == 0):
                digits = (*_digit(first.axis, first.stride * step, size // inner), *digits[1:])
            else:
                raise MustExpand("the slice cuts across axes that were reshaped into one")
        axes = (*self.axes[:axis], digits, *self.axes[axis + 1 :])
        return dataclasses.replace(self, axes=axes, starts=tuple(starts))

    def windows(
        self,
        shape: Shape,
        starts: Mapping[int, jax.Array],
        sizes: Sequence[int],
        valid: jax.Array | None = None,
        fill: float = 0.0,
    ) -> "View":
        """A window of `sizes` at each of `starts`, which are in bounds: `[*shape, *sizes]`."""
        if 0 in (*shape, *sizes):
            raise MustExpand("the result is empty")
        view, offsets, targets = self, [], []
        for axis, size in enumerate(sizes):
            digits = _joined(self.axes[axis])
            if axis in starts and size != count(digits):
                if size > 1 and len(digits) > 1:
                    raise MustExpand("the slice cuts across axes that were reshaped into one")
                for i, digit in enumerate(digits):
                    offset = starts[axis].astype(jnp.int32)
                    offset = offset // count(digits[i + 1 :]) if digits[i + 1 :] else offset
                    offsets.append(jnp.broadcast_to(offset % digit.size if i else offset, shape))
                    targets.append((digit.axis, digit.stride))
            view = view.slice(axis, 0, size)
        own = [_digit(len(self.starts), math.prod(shape[i + 1 :]), n) for i, n in enumerate(shape)]
        return dataclasses.replace(
            view,
            tables=(*self.tables, Table(tuple(offsets), valid, tuple(targets), fill)),
            axes=(*own, *view.axes),
            starts=(*self.starts, 0),
        )

    def pick(self, axis: int, index: jax.Array) -> "View":
        """One position along `axis`, which is dropped."""
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        return self.windows((), {axis: index}, (*before, 1, *after)).reshape((*before, *after))

    def values(self) -> jax.Array:
        """The elements of a view whose source is a plain array."""
        return self.finish(self.arrange(self.source, range(self.source.ndim), self.digits()))

    def finish(self, values: jax.Array) -> jax.Array:
        """Makes the elements of the view from those of the source, with an axis for each digit."""
        for dtype in self.casts:
            values = values.astype(dtype)
        for valid, fill in self.fills(self.digits()):
            values = jnp.where(valid, values, jnp.asarray(fill, self.dtype))
        return jnp.broadcast_to(values, sizes_of(self.digits())).reshape(self.shape)

    def fills(self, digits: Digits) -> list[tuple[jax.Array, float]]:
        """Where each table is valid, with an axis for each digit, and what is found elsewhere."""
        return [
            (self.arrange(table.valid.ravel(), [axis], digits), table.fill)
            for axis, table in enumerate(self.tables, self.source.ndim)
            if table.valid is not None
        ]

    def coordinates(self, axis: int) -> jax.Array:
        """Where each element lies along an axis of the source. It broadcasts to `shape`."""
        positions = jnp.asarray(self.positions(axis, self.digits()))
        sizes = iter(positions.shape)
        varies = [math.prod(itertools.islice(sizes, len(digits))) > 1 for digits in self.axes]
        spread = [[x.size if v else 1 for x in xs] for xs, v in zip(self.axes, varies, strict=True)]
        positions = jnp.broadcast_to(positions, [*itertools.chain(*spread)])
        return positions.reshape([*map(math.prod, spread)])

    def positions(self, axis: int, digits: Digits) -> Any:
        """The same with an axis for each of `digits`. Those left out count as zero."""
        total = self._origin(axis, digits)
        for i, digit in enumerate(digits):
            if digit.axis == axis:
                shape = [digit.size if j == i else 1 for j in range(len(digits))]
                total = total + lax.broadcasted_iota(jnp.int32, shape, i) * digit.stride
        return total

    def steps(self, axis: int, digits: Digits) -> list[int]:
        """Each of those positions is a sum of multiples of these."""
        moves = [step for table in self.tables for to, step in table.targets if to == axis]
        return [self.starts[axis], *moves, *(x.stride for x in digits if x.axis == axis)]

    def arrange(self, x: jax.Array, axes: Iterable[int], digits: Digits) -> jax.Array:
        """Turns the leading dimensions of `x`, which are these axes, into one for each digit.

        It has size 1 if `x` does not vary along it.
        """
        axes = tuple(axes)
        rest = x.shape[len(axes) :]
        held: list[Digits] = []
        scattered = {}
        for i, axis in enumerate(axes):
            own = in_stored_order(digit for digit in digits if digit.axis == axis)
            origin = self._origin(axis, digits)
            held.append(own)
            if origin.size > 1 or run_of(own) != own:
                scattered[i] = self.positions(axis, digits)
            elif isinstance(origin, jax.Array):
                start = origin.reshape(())
                x = lax.dynamic_slice_in_dim(x, start, count(own), i, allow_negative_indices=False)
            elif count(own) != x.shape[i]:
                x = lax.slice_in_dim(x, origin.item(), origin.item() + count(own), axis=i)
        if scattered:
            shape = np.broadcast_shapes(*(index.shape for index in scattered.values()))
            fixed = [i for i, size in enumerate(shape) if size == 1]
            columns = [
                jnp.broadcast_to(index, shape).squeeze(fixed) for index in scattered.values()
            ]
            x = _take(x, tuple(scattered), jnp.stack(columns, -1))
            varying = tuple(digit for i, digit in enumerate(digits) if i not in fixed)
            held = [varying, *(own for i, own in enumerate(held) if i not in scattered)]
        found = [*itertools.chain(*held)]
        order = [found.index(digit) for digit in digits if digit in found]
        x = x.reshape(*sizes_of(found), *rest) if found or rest else x.reshape(())
        x = x.transpose([*order, *range(len(found), x.ndim)])
        return x.reshape((*(digit.size if digit in found else 1 for digit in digits), *rest))

    def _origin(self, axis: int, digits: Digits) -> Any:
        """A NumPy array unless a table moves it."""
        total: Any = np.full((1,) * len(digits), self.starts[axis], np.int32)
        for own, table in enumerate(self.tables, self.source.ndim):
            for (target, step), offsets in zip(table.targets, table.offsets, strict=True):
                if target == axis:
                    total = self.arrange(offsets.ravel(), [own], digits) * step + total
        return total


def count(digits: Iterable[Digit]) -> int:
    return math.prod(sizes_of(digits))


def sizes_of(digits: Iterable[Digit]) -> Shape:
    return tuple(digit.size for digit in digits)


def in_stored_order(digits: Iterable[Digit]) -> Digits:
    return tuple(sorted(digits, key=lambda digit: (digit.axis, -digit.stride, -digit.size)))


def run_of(digits: Iterable[Digit]) -> Digits:
    """Those digits of one axis that together count up in ones."""
    run: Digits = ()
    for digit in reversed(in_stored_order(digits)):
        if digit.stride == count(run):
            run = (digit, *run)
    return run


def _take(x: jax.Array, axes: tuple[int, ...], indices: jax.Array) -> jax.Array:
    """Indexes these axes, and puts the indices' own dimensions first."""
    first, sizes = indices.ndim - 1, [1 if i in axes else n for i, n in enumerate(x.shape)]
    numbers = lax.GatherDimensionNumbers(
        tuple(range(first, first + x.ndim - len(axes))), axes, axes
    )
    return lax.gather(x, indices, numbers, sizes, mode="promise_in_bounds")


def _digit(axis: int, stride: int, size: int) -> Digits:
    return () if size == 1 else (Digit(axis, stride, size),)


def _joined(digits: Digits) -> Digits:
    joined: list[Digit] = []
    for digit in digits:
        if joined and joined[-1][:2] == (digit.axis, digit.stride * digit.size):
            digit = digit._replace(size=digit.size * joined.pop().size)
        joined.append(digit)
    return tuple(joined)
