"""Choosing and rounding weights as a recipe's forward product did in training."""

import collections
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import Any

import jax
import numpy as np

from jax_mxmma._calibration.selection import Selection
from jax_mxmma._calibration.survey import Matrices, Survey, blocked_axes
from jax_mxmma._core.formats import WHOLE, Format
from jax_mxmma._core.recipes import Recipe, served_rounding
from jax_mxmma._interpreter.handler import Site
from jax_mxmma._interpreter.names import Leaf
from jax_mxmma._interpreter.views import View, count, in_stored_order, run_of
from jax_mxmma._ops.contraction import Axes
from jax_mxmma._ops.mxarray import MXArray, format_of, parts_of
from jax_mxmma._ops.quantize import quantize
from jax_mxmma._ops.tree import Match
from jax_mxmma._serving.rounding import Quantizing, Where


class RecipeSelection(Selection):
    """Takes just the weights that `quantized(fn, recipe, where=where)` rounds."""

    def __init__(
        self, params: Any, recipe: Recipe, match: Match | EllipsisType, where: Where
    ) -> None:
        if not (rounding := served_rounding("format", recipe, "b")):
            raise ValueError("format is a recipe that leaves weights plain; expected a b_format")
        super().__init__(params, rounding.format.name, "*" if match is ... else match)
        self._rounding, self._training = rounding, Quantizing(recipe, where, None, None)

    def decide(self, fn: Callable[..., Any], batch: Any) -> None:
        super().decide(fn, batch)
        taken = {self._names[i] for i in self.followed}
        missed = (self._found.casts.keys() & self._formats.keys()) - taken | self._found.computed
        if missed:
            warnings.warn(
                f"the recipe rounds {sorted(missed)}, which no MXArray can stand for, so they stay "
                "plain. To serve what was trained, give quantized the recipe as well as a_format",
                stacklevel=3,
            )

    def trained(self, name: str) -> MXArray:
        positions, matrices, _ = self.weights[name]
        leaf, others = self.leaves[positions[0]], matrices.stack + matrices.rows
        stack = np.asarray(leaf).transpose(others + matrices.blocked)
        for dtype in self._found.casts[name]:
            stack = stack.astype(dtype, copy=False)
        stack = stack.reshape(matrices.count, -1, matrices.length)
        q = quantize(stack, self._rounding.format.name, scale_rule=self._rounding.scale_rule)
        return matrices.unstacked(parts_of(q), format_of(q), leaf.dtype)

    def _survey(self, packed: Mapping[str, MXArray]) -> Survey:
        self._found = _RecipeSurvey(packed, self._training, self._rounding.format)
        return self._found

    def _doubt(self, leaf: Leaf, survey: Survey) -> str | None:

        return None if leaf.name in self._found.casts else "the recipe does not round it"


class _RecipeSurvey(Survey):
    """Refuses a weight unless one array can give each of its uses what it had in training.

    Attributes:
      casts: for each weight that the recipe rounds, the types that it goes through first.
      computed: what the recipe rounds that is no view of a weight.
    """

    sees_plain_products = True

    def __init__(self, packed: Mapping[str, MXArray], training: Quantizing, format: Format) -> None:
        super().__init__(packed)
        self._training, self._format = training, format
        self._forms: dict[str, set[object]] = collections.defaultdict(set)
        self.casts: dict[str, tuple[np.dtype, ...]] = {}
        self.computed: set[str] = set()

    def product(self, site: Site, lhs: Any, rhs: Any) -> jax.Array:
        chosen = self._training.recipe_side(site)
        for side, w in enumerate((lhs, rhs)):
            if isinstance(w, View) and side == chosen:
                self._check(site, w, site.axes[side])
            elif isinstance(w, View):
                self._refuse(site, w, "the recipe leaves a product with it exact")
            elif side == chosen:
                self.computed.add(site.roles[side].name or f"a weight at {site.line}")
        if isinstance(lhs, View) or isinstance(rhs, View):
            return super().product(site, lhs, rhs)
        return site.bind(lhs, rhs)

    def lookup(self, site: Site, w: View) -> jax.Array:
        self._refuse(site, w, "the recipe leaves a look-up in it exact")
        return super().lookup(site, w)

    def verdict(self, names: Sequence[str]) -> Matrices | str:
        forms = {form for name in names for form in self._forms[name]}
        return "the recipe rounds it in two ways" if len(forms) > 1 else super().verdict(names)

    def _check(self, site: Site, w: View, axes: Axes) -> None:
        self.casts.setdefault(w.name, w.casts)
        rows = frozenset(w.source_axes(axes.free) if self._format.shares_scales else ())
        self._forms[w.name].add((w.casts, rows))
        if w.gains:
            self._refuse(site, w, "the recipe rounds it with a gain")
        elif not _keeps_blocks(w, axes, self._format):
            self._refuse(site, w, "the recipe rounds it in other blocks than it lies in")


def _keeps_blocks(w: View, axes: Axes, format: Format) -> bool:
    """Whether the elements that share a scale in this product also would in the source."""
    free, contracted, shape = w.digits(axes.free), w.digits(sorted(axes.contracted)), w.source.shape
    blocked = blocked_axes(w, axes.contracted)
    if contracted != in_stored_order(contracted) or any(x.axis not in blocked for x in contracted):
        return False
    is_whole = count(contracted) == math.prod(shape[axis] for axis in blocked)
    if format.shares_scales:
        rows = math.prod(shape[axis] for axis in w.source_axes(axes.free))
        is_in_order = format.block_rows == WHOLE or free == in_stored_order(free)
        return is_whole and is_in_order and count(free) == rows
    if is_whole or format.block == WHOLE or blocked[1:]:
        return is_whole
    steps = count(contracted), *w.steps(blocked[0], free + w.digits(axes.batch))
    return run_of(contracted) == contracted and not any(x % format.block for x in steps)
