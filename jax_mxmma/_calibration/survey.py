"""Learns from a trace how a model uses each of its arrays."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_mxmma._core.formats import Format
from jax_mxmma._core.problem import Shape
from jax_mxmma._interpreter.handler import Handler, Site
from jax_mxmma._interpreter.views import View
from jax_mxmma._ops.mxarray import MXArray

# Heads are joined into one contraction, but not experts whose outputs a product sums.
_LONGEST_JOINED = 1 << 14


@dataclasses.dataclass(frozen=True)
class Matrices:
    """An array seen as a stack of matrices `[*stack, *rows, *blocked]`.

    Attributes:
      blocked: the adjacent axes that products contract, and blocks run along.
      stack: the axes along which it meets different inputs, such as layers and experts.
      is_multiplied: False for a table that is only looked up.
    """

    shape: Shape
    blocked: tuple[int, ...]
    stack: tuple[int, ...] = ()
    is_multiplied: bool = True
    is_looked_up: bool = False

    @property
    def rows(self) -> tuple[int, ...]:
        return tuple(i for i in range(len(self.shape)) if i not in self.blocked + self.stack)

    @property
    def length(self) -> int:
        return math.prod(self.sizes(self.blocked))

    @property
    def height(self) -> int:
        return math.prod(self.sizes(self.rows))

    @property
    def count(self) -> int:
        return math.prod(self.sizes(self.stack))

    @property
    def joined_shape(self) -> Shape:
        """With one axis in the place of the blocked ones."""
        return (*self.shape[: self.blocked[0]], self.length, *self.shape[self.blocked[-1] + 1 :])

    def joined(self, x: Any) -> Any:
        """`x` in that shape. NumPy reshapes it with no copy, and whatever its sharding."""
        return x if len(self.blocked) == 1 else np.asarray(x).reshape(self.joined_shape)

    def unstacked(self, parts: Mapping[str, Any], format: Format, dtype: np.dtype) -> MXArray:
        """The array in `joined_shape`, from the parts of its matrices, one after another."""
        others = self.stack + self.rows
        leaves = {
            name: np.reshape(x, (*self.sizes(others), -1)).transpose(*np.argsort(others), -1)
            for name, x in parts.items()
        }
        shape, axis = self.joined_shape, self.blocked[0]
        return MXArray(**leaves, format=format.name, shape=shape, axis=axis, dtype=dtype)

    def sizes(self, axes: tuple[int, ...]) -> Shape:
        return tuple(self.shape[axis] for axis in axes)


def weight_side(lhs: Any, rhs: Any) -> int:
    """Of two followed arrays, the smaller counts as the input."""
    sizes = [math.prod(x.shape) if isinstance(x, View) else -1 for x in (lhs, rhs)]
    return int(sizes[1] >= sizes[0])


def blocked_axes(w: View, contracted: tuple[int, ...]) -> tuple[int, ...]:
    """The last axis of the source that a product contracts, and those that adjoin it."""
    axes, shape = w.source_axes(contracted), w.source.shape
    if not axes:
        return ()
    first = last = max(axes)
    while first - 1 in axes and math.prod(shape[first - 1 : last + 1]) <= _LONGEST_JOINED:
        first -= 1
    return tuple(range(first, last + 1))


def _possible_stacks(q: MXArray) -> list[Shape]:
    """Leading axes that leave it blocks and rows."""
    most = min(q.blocked_axes[0], q.ndim - len(q.blocked_axes) - 1)
    return [q.shape[: i + 1] for i in range(most)]


def _doubt(site: Site, side: int) -> str | None:
    """What shows that the operand on `side` of a product is no layer's weight."""
    if site.is_adapter:
        return "it is an adapter"
    return "it is multiplied by a constant" if site.roles[1 - side].is_constant else None


class Survey(Handler):
    """The arrays in `packed` are already quantised, and are not followed.

    Attributes:
      doubts: why some arrays that could be quantised are better left exact.
      read_by_data: the tables whose rows are chosen by an argument, and not by position alone.
    """

    def __init__(self, packed: Mapping[str, MXArray]) -> None:
        self._uses: dict[str, list[Matrices]] = collections.defaultdict(list)
        self._obstacles: dict[str, str] = {}
        self._stacks = {shape: name for name, q in packed.items() for shape in _possible_stacks(q)}
        self.doubts: dict[str, str] = {}
        self.read_by_data: set[str] = set()

    def product(self, site: Site, lhs: Any, rhs: Any) -> jax.Array:
        side = weight_side(lhs, rhs)
        w, x, axes = (lhs, rhs)[side], (rhs, lhs)[side], site.axes[side]
        if isinstance(x, View):
            self._refuse(site, x, f"it is the input of a product with {w.name}")
        if doubt := _doubt(site, side):
            self.doubts.setdefault(w.name, doubt)
        blocked, shape = blocked_axes(w, axes.contracted), w.source.shape
        rows = w.source_axes(axes.free)
        stack = tuple(i for i, size in enumerate(shape) if i not in blocked + rows and size > 1)
        if not blocked:
            self._refuse(site, w, "a product contracts none of its axes")
        elif len(blocked + stack) == len(shape):
            self._refuse(site, w, "a product takes only vectors from it")
        elif site.group_sizes is not None and side == 0:
            self._refuse(site, w, "it is the rows of a ragged product")
        else:
            self._uses[w.name].append(use := Matrices(shape, blocked, stack))
            self._stacks |= {use.sizes(stack): w.name} if stack else {}
        return super().product(site, lhs, rhs)

    def lookup(self, site: Site, w: View) -> jax.Array:
        if blocked := w.source_axes():
            use = Matrices(w.source.shape, blocked, is_multiplied=False, is_looked_up=True)
            self._uses[w.name].append(use)
            if not all(x.is_constant for x in site.roles[1:]):
                self.read_by_data.add(w.name)
        else:
            self._refuse(site, w, "single elements of it are looked up")
        return super().lookup(site, w)

    def expand(self, site: Site, w: View, reason: str) -> jax.Array:
        self._refuse(site, w, reason)
        return super().expand(site, w, reason)

    def verdict(self, names: Sequence[str]) -> Matrices | str:
        """How to quantise the one array that has all these names, or why not to."""
        uses = [use for name in names for use in self._uses[name]]
        if obstacles := [self._obstacles[name] for name in names if name in self._obstacles]:
            return obstacles[0]
        if not uses:
            return "fn does not use it"
        if len(axes := sorted({use.blocked for use in uses})) > 1:
            return f"its uses need blocks along different axes, {axes[0]} and {axes[1]}"
        stacks = [set(use.stack) for use in uses if use.is_multiplied]
        stack = tuple(sorted(set.intersection(*stacks))) if stacks else ()
        is_looked_up = any(use.is_looked_up for use in uses)
        found = Matrices(uses[0].shape, axes[0], stack, bool(stacks), is_looked_up)
        # Gains and biases that are picked by layer or expert look like embeddings.
        if not stacks and (other := self._stacks.get(found.sizes(found.rows))):
            return f"it holds a vector for each matrix of {other}"
        return found

    def _refuse(self, site: Site, w: View, reason: str) -> None:
        self._obstacles.setdefault(w.name, f"{reason}, at {site.line}")
