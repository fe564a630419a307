"""A cache as plain rows, which is how it is written to, and how it leaves a loop or a branch."""

import dataclasses
from collections.abc import Iterable

import jax
import numpy as np

from jax_mxmma._core.formats import Format
from jax_mxmma._core.problem import Shape
from jax_mxmma._interpreter.views import MustExpand, Value, View, run_of
from jax_mxmma._ops.mxarray import MXArray, changed, format_of


@dataclasses.dataclass(frozen=True)
class RowForm:
    """How a view is laid out as rows.

    Attributes:
      rows: the axes that pick a row, counted from the end so that `scan` can stack the rows.
      blocked: the others, which are joined to make a row.
      sizes: those of `blocked`.
      dtype: that of the view's source.
    """

    name: str
    format: Format
    dtype: np.dtype
    casts: tuple[np.dtype, ...]
    rows: tuple[int, ...]
    blocked: tuple[int, ...]
    sizes: Shape

    @staticmethod
    def of(w: View, in_order: bool = False) -> "RowForm":
        """Unless the rows must be `in_order`, they stay as they lie, which undoes a transpose."""

        def place(axis: int) -> tuple[int, int]:
            return w.axes[axis][0].axis, -w.axes[axis][0].stride

        q, axes = w.source, range(-w.ndim, 0)
        run = run_of(digit for digit in w.digits() if digit.axis == q.axis)
        blocked = sorted((axis for axis in axes if set(w.axes[axis]) & set(run)), key=place)
        if not blocked or w.digits(blocked) != run:
            raise MustExpand("its blocks are cut, or reshaped into one axis with its rows")
        rows = [axis for axis in axes if axis not in blocked]
        if not in_order and all(digit.axis < q.ndim for digit in w.digits()):
            moved = iter(sorted((axis for axis in rows if w.axes[axis]), key=place))
            rows = [next(moved) if w.axes[axis] else axis for axis in rows]
        sizes = tuple(w.shape[axis] for axis in blocked)
        return RowForm(w.name, format_of(q), q.dtype, w.casts, tuple(rows), tuple(blocked), sizes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stored:
    """`rows` is blocked along its last axis."""

    rows: MXArray
    form: RowForm = dataclasses.field(metadata={"static": True})

    def view(self) -> View:
        form, w = self.form, View.of(self.form.name, self.rows)
        w = w.reshape((*w.shape[:-1], *form.sizes)) if form.sizes[1:] else w
        own = [axis for axis in form.rows + form.blocked if axis >= -w.ndim]
        w = w.transpose(np.argsort([*range(-w.ndim, -len(own)), *own]).tolist())
        return dataclasses.replace(w, casts=form.casts, is_cache=True)

    def array(self) -> MXArray:
        """The cache as its caller has it. Its rows must be in order."""
        form = self.form
        if form.blocked != tuple(range(form.blocked[0], form.blocked[0] + len(form.blocked))):
            raise MustExpand("the axes that its blocks run along are parted")
        dtype = form.dtype if form.casts[-1] == form.casts[0] else form.casts[-1]
        return changed(self.rows, axis=form.blocked[-1], inner=form.sizes[1:], dtype=dtype)


def is_cache(x: object) -> bool:
    return isinstance(x, View) and x.is_cache


def opened(values: Iterable[Value | Stored]) -> list[Value]:
    return [x.view() if isinstance(x, Stored) else x for x in values]
