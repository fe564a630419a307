"""The handler that rounds plain operands, and decides which products those are."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mxmma._core.recipes import Recipe
from jax_mxmma._core.rounding import Rounding
from jax_mxmma._interpreter.handler import Site
from jax_mxmma._interpreter.names import NEVER
from jax_mxmma._interpreter.roles import Role
from jax_mxmma._interpreter.scope import typed
from jax_mxmma._interpreter.views import MustExpand, View
from jax_mxmma._ops import checks
from jax_mxmma._ops.contraction import Axes
from jax_mxmma._ops.dot_general import dot_general
from jax_mxmma._ops.experts import ragged_dot
from jax_mxmma._rules.quantize import Key
from jax_mxmma._serving.caching import Caching
from jax_mxmma._serving.serving import WIDE_DTYPES

Where = Callable[["TracedProduct"], bool | str] | None
_SIDES = ("lhs", "rhs")


@dataclasses.dataclass(frozen=True)
class TracedProduct:
    """What `quantized`'s `where` is told of a product.

    Attributes:
      name_stack: the `jax.named_scope`s round it, joined by slashes. Linen adds its modules' names.
      dimension_numbers: as in `jax.lax.dot_general`.
      is_ragged: whether it is a `ragged_dot`.
      weight: which operand was taken for the weight, `"lhs"` or `"rhs"`.
      weight_name: the argument which that comes from, such as `"params.up.kernel"`, or `""`.
      by_default: whether it would be quantised with no `where`.
    """

    name_stack: str
    lhs_shape: tuple[int, ...]
    rhs_shape: tuple[int, ...]
    dimension_numbers: lax.DotDimensionNumbers
    is_ragged: bool
    weight: str
    weight_name: str
    by_default: bool


class _Decision(NamedTuple):
    setting: str  # "recipe" or "a_format".
    product: TracedProduct
    weight: int | None
    is_weighted_sum: bool


class Quantizing(Caching):
    """The handler that also rounds plain operands, by a recipe or an `a_format`."""

    def __init__(
        self,
        recipe: Recipe | None,
        where: Where,
        a_format: Rounding | None,
        implementation: str | None,
    ) -> None:
        super().__init__(implementation)
        self._recipe, self._where, self._a_format = recipe, where, a_format
        self.sees_plain_products = recipe is not None
        self.settings = recipe, a_format, implementation, where is None
        self.decisions: list[_Decision] = []

    def repeats(self, decisions: Sequence[_Decision]) -> bool:
        if any(self._answer(x.product) != x.weight for x in decisions):
            return False
        self.decisions += decisions
        return True

    def finish(self) -> None:
        # A `where` may decline every product, as when it only lists them.
        met = {x.setting for x in self.decisions if self._where or x.weight is not None}
        if self.decisions and all(x.is_weighted_sum for x in self.decisions):
            met.add("recipe")  # A loss may be all there is, and nobody would want that rounded.
        if self._recipe is not None and "recipe" not in met:
            raise ValueError(
                "recipe meets no product of a plain weight and an input in fn; expected one. Pass "
                "the weights as arguments, or choose products with where; where=print lists them. "
                "For weights that are MXArrays, give a_format instead, which may be a Recipe"
            )
        if self._a_format is not None and "a_format" not in met:
            raise ValueError(
                "a_format meets no product that reads an MXArray packed, other than a cache; "
                "expected one among the arguments of fn. For plain weights, give a recipe instead. "
                "To round what a cache is multiplied by, choose that product with where"
            )

    def a_format(self, site: Site, weight: int, w: View) -> Rounding | None:
        if self._a_format is None:
            return None
        by_default = not (w.is_cache or site.roles[1 - weight].is_constant)
        is_wanted = self._choose("a_format", site, weight, w.name, by_default) is not None
        return self._a_format if is_wanted else None

    def product(self, site: Site, lhs: Any, rhs: Any) -> jax.Array:
        checks.reduction_order(site.eqn.params.get("reduction_order"))
        if isinstance(lhs, View) or isinstance(rhs, View):
            first = len(self.decisions)
            try:
                return super().product(site, lhs, rhs)
            except MustExpand:
                del self.decisions[first:]  # Nothing was rounded.
                raise
        if (weight := self.recipe_side(site)) is None:
            return site.bind(lhs, rhs)
        if site.is_backward:
            raise ValueError(
                f"fn takes a gradient through the product at {site.line}, which could not follow "
                "the recipe; expected jax.grad outside, as in jax.grad(quantized(loss, recipe)), "
                "or a where that declines each product with 'transpose(' in its name_stack"
            )
        operands, aval = (lhs, rhs, site.group_sizes, site.key), site.eqn.outvars[0].aval
        return typed(functools.partial(self._follow_recipe, site, weight), operands, aval)

    def recipe_side(self, site: Site) -> int | None:
        """The side of the weight, if the recipe applies to this product of plain arrays."""
        avals = [x.aval for x in (*site.eqn.invars[:2], *site.eqn.outvars)]
        if any(aval.dtype not in WIDE_DTYPES for aval in avals) or site.is_ours:
            return None
        guess = _find_weight(site)
        return self._choose("recipe", site, guess, site.roles[guess].name, _is_layer(site, guess))

    def pass_over(self, site: Site) -> None:
        if not site.is_ours:
            site.warn(f"the recipe does not reach the products in this {site.eqn.primitive}")

    def _choose(
        self, setting: str, site: Site, weight: int, name: str, by_default: bool
    ) -> int | None:
        """The side of the weight, if the product is to be quantised."""
        lhs, rhs = (x.aval.shape for x in site.eqn.invars[:2])
        numbers, is_ragged = site.dimension_numbers, site.group_sizes is not None
        product = TracedProduct(
            site.name_stack, lhs, rhs, numbers, is_ragged, _SIDES[weight], name, by_default
        )
        pairs = zip(site.axes, site.roles, strict=False)
        is_sum = setting == "recipe" and any(
            not x.free and role.doubt == NEVER for x, role in pairs
        )
        self.decisions.append(_Decision(setting, product, self._answer(product), is_sum))
        return self.decisions[-1].weight

    def _answer(self, product: TracedProduct) -> int | None:
        answer = product.by_default if self._where is None else self._where(product)
        if isinstance(answer, str) and answer in _SIDES:
            return _SIDES.index(answer)
        if isinstance(answer, str) and answer:
            raise ValueError(f"where returned {answer!r}; expected True, False, 'lhs' or 'rhs'")
        return _SIDES.index(product.weight) if answer else None

    def _follow_recipe(
        self, site: Site, weight: int, lhs: Any, rhs: Any, sizes: Any, key: Key
    ) -> jax.Array:
        out = site.eqn.outvars[0].aval
        if key is not None:
            # Devices with different operands round apart, and the others must stay alike.
            for name in sorted(out.manual_axis_type.varying):
                key = jax.random.fold_in(key, lax.axis_index(name))
        settings: dict[str, Any] = {
            "precision": site.eqn.params["precision"],
            "preferred_element_type": out.dtype,
            "recipe": self._recipe,
            "key": key,
            "implementation": self.implementation,
        }
        if sizes is not None:
            x_axes, w_axes = site.axes
            rows = jnp.transpose(lhs, x_axes.free + x_axes.contracted)
            stack = jnp.transpose(rhs, w_axes.batch + w_axes.contracted + w_axes.free)
            return ragged_dot(rows, stack, sizes, **settings)
        # Blocks follow the order of the weight's axes, and not that of `einsum`'s letters.
        order = np.argsort(site.axes[weight].contracted)
        axes = [x._replace(contracted=tuple(x.contracted[i] for i in order)) for x in site.axes]
        sides = [*map(_as_stored, (lhs, rhs), axes, site.roles)]
        (x, x_axes), (w, w_axes) = sides[1 - weight], sides[weight]
        numbers = (x_axes.contracted, w_axes.contracted), (x_axes.batch, w_axes.batch)
        result = dot_general(x, w, numbers, **settings)
        return result if weight == 1 else site.swapped(result)


def _as_stored(x: jax.Array, axes: Axes, role: Role) -> tuple[jax.Array, Axes]:
    """Undoes the transpose in `x @ w.T`, which would copy the weight and its gradient."""
    swap = {x.ndim - 1: x.ndim - 2, x.ndim - 2: x.ndim - 1}
    if not role.is_flipped or x.ndim < 2 or set(swap) <= set(axes.free):
        return x, axes
    return x.mT, Axes(*(tuple(swap.get(axis, axis) for axis in own) for own in axes))


def _is_layer(site: Site, weight: int) -> bool:
    """Whether a recipe applies to the product by default."""
    axes, shape = site.axes[weight], site.eqn.invars[weight].aval.shape
    # An outer product, such as positions by frequencies, has no blocks to speak of.
    if math.prod(shape[axis] for axis in axes.contracted) < 2 or site.axes[0].batch:
        return False
    if site.is_backward:
        return True
    meets_features = site.eqn.invars[1 - weight].aval.ndim - 1 in site.axes[1 - weight].contracted
    is_weight = site.roles[weight].is_weight_for(site.roles[1 - weight], meets_features)
    return is_weight and bool(axes.free) and not site.is_adapter


def _find_weight(site: Site) -> int:
    """The weight's side, by where the operands come from, or else by how models lay them out."""
    if site.group_sizes is not None:
        return 1
    lhs = site.axes[0]
    leads = int((site.permutation or [0])[0] >= len(lhs.batch + lhs.free))

    def doubt(side: int) -> tuple[Any, ...]:
        axes, role = site.axes[side], site.roles[side]
        is_contracted_last = max(axes.free, default=-1) < min(axes.contracted, default=0)
        return (
            *role.rank_as_operand,
            not axes.free,
            is_contracted_last,
            len(axes.free),
            side == leads,
        )

    return min((1, 0), key=doubt)
