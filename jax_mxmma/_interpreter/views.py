"""A weight as a model has transposed, reshaped, sliced and indexed it, with nothing moved yet.

An index into an axis of a view is a number with several digits. Each `Digit` counts up to its
`size`, and each count takes `stride` steps along one `axis` of the source. Reshaping splits or
regroups digits, and transposing reorders them. Here 64 columns become 2 heads of 32, heads first:

>>> heads = View.of("w", jnp.zeros((8, 64))).reshape((8, 2, 32)).transpose((1, 0, 2))
>>> heads.reshape((16, 32)).axes
((Digit(axis=1, stride=32, size=2), Digit(axis=0, stride=1, size=8)),
 (Digit(axis=1, stride=1, size=32),))

So `[i, j]` of that last view is `[i % 8, i // 8 * 32 + j]` of the source. A slice moves `starts`.
Indices that are known only at run time form a `Table`, which counts as one more axis of the source:

>>> heads.slice(0, 1, 1).starts
(0, 32)
>>> heads.pick(0, jnp.int32(1)).tables
(Table(offsets=(Array(1, dtype=int32),), valid=None, targets=((1, 32),), fill=0.0),)
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_mxmma._core.problem import Shape


class MustExpand(Exception):
    """Says why an operation needs a weight's values written out to memory."""


class Digit(NamedTuple):
    axis: int
    stride: int
    size: int


Digits = tuple[Digit, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """Entry `i` moves `offsets[j].flat[i]` steps along `targets[j]`, an `(axis, step)` pair.

    An entry that is not `valid` holds `fill`. A table with no targets is a broadcast.
    """

    offsets: tuple[jax.Array, ...]
    valid: jax.Array | None
    targets: tuple[tuple[int, int], ...] = jax.tree.static()
    fill: float = jax.tree.static(default=0.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gain:
    """What a weight has been multiplied by: a view of the same shape, which makes the same moves.

    `casts` has the type of that product, and those that it has been cast to since.
    """

    factors: "View"
    casts: tuple[np.dtype, ...] = jax.tree.static()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """Part of `source`, an array or an `MXArray`.

    Attributes:
      axes: the digits of each axis, most significant first. No digit has size 1.
      starts: the first position along each axis of the source, and then in each table.
      casts: the type that the weight came in, and those that it has been cast to before any gain.
      is_cache: whether rows that are written to it are rounded, so that it stays packed.
    """

    source: Any
    tables: tuple[Table, ...]
    name: str = jax.tree.static()
    axes: tuple[Digits, ...] = jax.tree.static()
    starts: tuple[int, ...] = jax.tree.static()
    casts: tuple[np.dtype, ...] = jax.tree.static()
    gains: tuple[Gain, ...] = ()
    is_cache: bool = jax.tree.static(default=False)

    @staticmethod
    def of(name: str, source: Any, dtype: DTypeLike | None = None) -> "View":
        axes = tuple(_digit(axis, 1, size) for axis, size in enumerate(source.shape))
        return View(source, (), name, axes, (0,) * len(axes), (np.dtype(dtype or source.dtype),))

    @property
    def shape(self) -> Shape:
        return tuple(map(count, self.axes))

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def dtype(self) -> np.dtype:
        return (self.gains[-1] if self.gains else self).casts[-1]

    def digits(self, axes: Iterable[int] | None = None) -> Digits:
        axes = range(self.ndim) if axes is None else axes
        return tuple(digit for axis in axes for digit in self.axes[axis])

    def source_axes(self, axes: Iterable[int] | None = None) -> tuple[int, ...]:
        """The axes of the source that `axes` of the view run along, in order of appearance."""
        return tuple(dict.fromkeys(x.axis for x in self.digits(axes) if x.axis < self.source.ndim))

    @property
    def picked_axes(self) -> tuple[int, ...]:
        """The axes of the source that a static or a run-time index has picked from."""
        chosen = {axis for table in self.tables for axis, _ in table.targets}
        kept = set(self.source_axes()) - chosen
        return tuple(i for i, size in enumerate(self.source.shape) if i not in kept and size > 1)

    def cast(self, dtype: DTypeLike) -> "View":
        if dtype == self.dtype:
            return self
        if not self.gains:
            return dataclasses.replace(self, casts=(*self.casts, np.dtype(dtype)))
        *others, last = self.gains
        last = Gain(last.factors, (*last.casts, np.dtype(dtype)))
        return dataclasses.replace(self, gains=(*others, last))

    def times(self, factors: jax.Array) -> "View":
        """`factors` has this rank, and size 1 where it is broadcast."""
        gain = Gain(View.of("", factors).broadcast(self.shape, range(self.ndim)), (self.dtype,))
        return dataclasses.replace(self, gains=(*self.gains, gain))

    def with_factors(self, change: Callable[["View"], "View"], **changes: Any) -> "View":
        """A copy with those `changes`, in which `change` has been applied to each gain."""
        gains = tuple(Gain(change(x.factors), x.casts) for x in self.gains)
        return dataclasses.replace(self, gains=gains, **changes)

    def broadcast(self, shape: Shape, axes: Iterable[int]) -> "View":
        """Each axis becomes that of `shape` which `axes` names."""
        kept = [axis for axis, size in zip(axes, self.shape, strict=True) if size != 1]
        added = [axis for axis in range(len(shape)) if axis not in kept]
        w = self.reshape([shape[axis] for axis in kept])
        w = w.windows(tuple(shape[axis] for axis in added), {}, w.shape)
        return w.transpose(np.argsort(added + kept).tolist())

    def transpose(self, axes: Sequence[int]) -> "View":
        moved = tuple(self.axes[axis] for axis in axes)
        return self.with_factors(lambda x: x.transpose(axes), axes=moved)

    def reshape(self, shape: Sequence[int]) -> "View":
        if tuple(shape) == self.shape and 0 in shape:
            return self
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
        return self.with_factors(lambda x: x.reshape(shape), axes=tuple(axes))

    def slice(self, axis: int, start: int, size: int, step: int = 1) -> "View":
        if size == 0:
            raise MustExpand("the slice is empty")
        digits, starts, whole = _joined(self.axes[axis]), [*self.starts], (axis, start, size, step)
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
        return self.with_factors(lambda x: x.slice(*whole), axes=axes, starts=tuple(starts))

    def windows(
        self,
        shape: Shape,
        starts: Mapping[int, jax.Array],
        sizes: Sequence[int],
        valid: jax.Array | None = None,
        fill: float = 0.0,
    ) -> "View":
        """Takes a window of `sizes` at each of the in-bounds `starts`: `[*shape, *sizes]`."""
        if 0 in (*shape, *sizes):
            raise MustExpand("the result is empty")
        view, offsets, targets = dataclasses.replace(self, gains=()), [], []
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
        return self.with_factors(
            lambda x: x.windows(shape, starts, sizes, valid, 1.0),
            tables=(*self.tables, Table(tuple(offsets), valid, tuple(targets), fill)),
            axes=(*own, *view.axes),
            starts=(*self.starts, 0),
        )

    def pick(self, axis: int, index: jax.Array) -> "View":
        """Takes one position along `axis`, and drops that axis."""
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        return self.windows((), {axis: index}, (*before, 1, *after)).reshape((*before, *after))

    def values(self) -> jax.Array:
        """The elements of a view whose source is a plain array."""
        return self.finish(self.arrange(self.source, range(self.source.ndim), self.digits()))

    def compact(self) -> jax.Array:
        """The same, with size 1 along each axis that only repeats them."""
        w = self
        for axis, digits in enumerate(self.axes):
            if all(self.is_repeat(x) for x in digits):
                w = w.slice(axis, 0, 1)
        return w.values()

    def is_repeat(self, digit: Digit) -> bool:
        table = (
            self.tables[digit.axis - self.source.ndim] if digit.axis >= self.source.ndim else None
        )
        return table is not None and not table.targets

    def finish(self, values: jax.Array) -> jax.Array:
        """Casts, fills, reshapes and multiplies source elements with an axis for each digit."""
        for dtype in self.casts:
            values = values.astype(dtype)
        for valid, fill in self.fills(self.digits()):
            values = jnp.where(valid, values, jnp.asarray(fill, values.dtype))
        values = jnp.broadcast_to(values, sizes_of(self.digits())).reshape(self.shape)
        for gain in self.gains:
            values *= gain.factors.values()
            for dtype in gain.casts:
                values = values.astype(dtype)
        return values

    def fills(self, digits: Digits) -> list[tuple[jax.Array, float]]:
        """Each table's mask of valid entries, with an axis for each digit, and its `fill`."""
        return [
            (self.arrange(table.valid.ravel(), [axis], digits), table.fill)
            for axis, table in enumerate(self.tables, self.source.ndim)
            if table.valid is not None
        ]

    def positions(self, axis: int, digits: Digits) -> jax.Array | np.ndarray:
        """Where elements lie along `axis` of the source, as `digits` vary and the rest are 0."""
        total = self._origin(axis, digits)
        for i, digit in enumerate(digits):
            if digit.axis == axis:
                shape = [digit.size if j == i else 1 for j in range(len(digits))]
                total = total + lax.broadcasted_iota(jnp.int32, shape, i) * digit.stride
        return total

    def steps(self, axis: int, digits: Digits) -> list[int]:
        """Steps along `axis`, such that every position is a sum of their multiples."""
        moves = [step for table in self.tables for to, step in table.targets if to == axis]
        return [self.starts[axis], *moves, *(x.stride for x in digits if x.axis == axis)]

    def arrange(self, x: jax.Array, axes: Iterable[int], digits: Digits) -> jax.Array:
        """Turns the leading dimensions of `x`, which are the source's `axes`, into one per digit.

        A digit's dimension has size 1 if `x` does not vary along that digit.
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

    def _origin(self, axis: int, digits: Digits) -> jax.Array | np.ndarray:
        """Where the view starts along `axis`. That is a NumPy array unless a table moves it."""
        total: jax.Array | np.ndarray = np.full((1,) * len(digits), self.starts[axis], np.int32)
        for own, table in enumerate(self.tables, self.source.ndim):
            for (target, step), offsets in zip(table.targets, table.offsets, strict=True):
                if target == axis:
                    total = self.arrange(offsets.ravel(), [own], digits) * step + total
        return total


# What a variable of a jaxpr holds while it is interpreted.
Value = jax.Array | View


def count(digits: Iterable[Digit]) -> int:
    return math.prod(sizes_of(digits))


def sizes_of(digits: Iterable[Digit]) -> Shape:
    return tuple(digit.size for digit in digits)


def in_stored_order(digits: Iterable[Digit]) -> Digits:
    return tuple(sorted(digits, key=lambda digit: (digit.axis, -digit.stride, -digit.size)))


def run_of(digits: Iterable[Digit]) -> Digits:
    """The digits that together cover adjacent positions, among `digits` of one axis."""
    run: Digits = ()
    for digit in reversed(in_stored_order(digits)):
        if digit.stride == count(run):
            run = (digit, *run)
    return run


def _take(x: jax.Array, axes: tuple[int, ...], indices: jax.Array) -> jax.Array:
    """Indexes `axes` of `x`, and puts the indices' own dimensions first."""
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
