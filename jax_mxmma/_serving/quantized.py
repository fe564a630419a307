"""`quantized`: runs a function that knows nothing of us on our products."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_mxmma._core.formats import scaled_format
from jax_mxmma._core.recipes import Recipe, read_recipe
from jax_mxmma._interpreter import tracing
from jax_mxmma._interpreter.handler import Site
from jax_mxmma._interpreter.roles import Role
from jax_mxmma._interpreter.scope import typed
from jax_mxmma._interpreter.views import View
from jax_mxmma._ops import checks
from jax_mxmma._ops.contraction import Axes
from jax_mxmma._ops.dot_general import dot_general
from jax_mxmma._ops.experts import ragged_dot
from jax_mxmma._ops.mxarray import MXArray, check_leaves
from jax_mxmma._ops.quantize import dequantize
from jax_mxmma._rules.quantize import Key
from jax_mxmma._serving.serving import WIDE_DTYPES, Serving

_Result = TypeVar("_Result")
_Where = Callable[["TracedProduct"], bool | str] | None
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


def quantized(
    fn: Callable[..., _Result],
    recipe: Recipe | str | None = None,
    *,
    where: Callable[[TracedProduct], bool | str] | None = None,
    key: jax.Array | None = None,
    implementation: str | None = None,
    a_format: str | None = None,
    dtype: DTypeLike | None = None,
) -> Callable[..., _Result]:
    """Returns `fn`, able to take an `MXArray` wherever it takes a float array.

    Products and row look-ups read such an array packed. Any other use gets its values, with an
    `ExpansionWarning`. Each call traces `fn`, so put `jax.jit`, and `jax.grad`, outside.

    Args:
      fn: any function that JAX can trace. Arguments and results that are not arrays pass as they
        are.
      recipe: as in `dot_general`. It applies to `fn`'s `dot_general`s and `ragged_dot`s between
        plain arrays; by default to those that contract something and have no batch dimensions.
      where: given a `TracedProduct`, says whether `recipe` or `a_format` applies to it. `"lhs"` or
        `"rhs"` says yes, and names the weight.
      key: a fresh random key for each step, if the recipe rounds or rotates at random.
      implementation: as in `scaled_matmul`.
      a_format: quantises whatever is multiplied by an `MXArray`, as in `scaled_matmul`.
      dtype: the type that every `MXArray` seems to have, in place of its own `dtype`.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; expected a function")
    chosen = None if recipe is None else read_recipe(recipe)
    if not (where is None or callable(where)):
        raise TypeError(f"where is {where!r}; expected a function of a TracedProduct")
    if where is not None and chosen is None and a_format is None:
        raise ValueError("where was given; expected a recipe or an a_format for it to apply")
    key = checks.random_key(key)
    checks.key_for(chosen or Recipe(), recipe, key)
    key = key if chosen and chosen.needs_key else None
    checks.backend(implementation)
    if a_format is not None:
        scaled_format(a_format, "a_format")
    seen_as = None if dtype is None else checks.result_element(dtype, name="dtype").dtype

    # A module's attributes stay its own.
    @functools.wraps(fn, updated=())
    def transformed(*args: Any, **kwargs: Any) -> _Result:
        handler = _Quantizing(chosen, where, a_format, implementation)

        def follow(name: str, leaf: object) -> object:
            if not isinstance(leaf, MXArray):
                return leaf
            check_leaves(name, leaf)
            own = seen_as or leaf.dtype
            return dequantize(leaf, own) if 0 in leaf.shape else handler.view(name, leaf, own)

        try:
            return tracing.call(fn, args, kwargs, handler, follow, key)
        except (TypeError, AttributeError) as error:
            if "MXArray" in str(error):
                error.add_note(
                    "An MXArray looks like a float array only if it is in an argument of the "
                    "function that quantized returns, and not if fn closes over it."
                )
            elif seen_as is None and "float16" in str(error):
                error.add_note(
                    "Each MXArray seems to have its own dtype. To change that, call its astype, or "
                    "pass quantized a dtype, such as jnp.bfloat16."
                )
            raise

    return transformed


class _Quantizing(Serving):
    """The handler that also rounds plain operands, by a recipe or an `a_format`."""

    def __init__(
        self, recipe: Recipe | None, where: _Where, a_format: str | None, implementation: str | None
    ) -> None:
        super().__init__(implementation)
        self._recipe, self._where, self._a_format = recipe, where, a_format
        self.sees_plain_products = recipe is not None
        if isinstance(where, Hashable):
            self.settings = recipe, where, a_format, implementation

    def a_format(self, site: Site, weight: int, w: View) -> str | None:
        is_wanted = self._a_format and self._choose(site, weight, w.name, True) is not None
        return self._a_format if is_wanted else None

    def product(self, site: Site, lhs: Any, rhs: Any) -> jax.Array:
        if isinstance(lhs, View) or isinstance(rhs, View):
            return super().product(site, lhs, rhs)
        avals = [x.aval for x in (*site.eqn.invars[:2], *site.eqn.outvars)]
        if any(aval.dtype not in WIDE_DTYPES for aval in avals) or site.is_ours:
            return site.bind(lhs, rhs)
        # An outer product, such as positions by frequencies, has no blocks to speak of.
        k = math.prod(avals[0].shape[axis] for axis in site.axes[0].contracted)
        guess = _find_weight(site)
        weight = self._choose(site, guess, site.roles[guess].name, k > 1 and not site.axes[0].batch)
        if weight is None:
            return site.bind(lhs, rhs)
        if site.is_backward:
            site.warn(
                "fn takes a gradient, whose products are rounded as forward ones; to follow the "
                "recipe, put jax.grad outside, as in jax.grad(quantized(loss, recipe))"
            )
        operands = (lhs, rhs, site.group_sizes, site.key)
        return typed(functools.partial(self._follow_recipe, site, weight), operands, avals[2])

    def pass_over(self, site: Site) -> None:
        if not site.is_ours:
            site.warn(f"the recipe does not reach the products in this {site.eqn.primitive}")

    def _choose(self, site: Site, weight: int, name: str, by_default: bool) -> int | None:
        """The side of the weight, if the product is to be quantised."""
        answer: Any = by_default
        if self._where is not None:
            lhs, rhs = (x.aval.shape for x in site.eqn.invars[:2])
            numbers, is_ragged = site.dimension_numbers, site.group_sizes is not None
            answer = self._where(
                TracedProduct(
                    site.name_stack, lhs, rhs, numbers, is_ragged, _SIDES[weight], name, by_default
                )
            )
        if isinstance(answer, str) and answer in _SIDES:
            return _SIDES.index(answer)
        if isinstance(answer, str) and answer:
            raise ValueError(f"where returned {answer!r}; expected True, False, 'lhs' or 'rhs'")
        return weight if answer else None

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
        sides = [*map(_as_stored, (lhs, rhs), site.axes, site.roles)]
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
