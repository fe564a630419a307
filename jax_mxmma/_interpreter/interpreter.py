"""Evaluates a jaxpr, following weights through it, and calls a handler at each use of one."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_mxmma._core import compat
from jax_mxmma._interpreter.control import CONTROL
from jax_mxmma._interpreter.derivatives import DERIVATIVES
from jax_mxmma._interpreter.moves import MOVES
from jax_mxmma._interpreter.roles import PRODUCTS, Role, Roles, products_in
from jax_mxmma._interpreter.scope import Scope, typed
from jax_mxmma._interpreter.views import MustExpand, View

_NESTED = CONTROL | DERIVATIVES


def evaluate(scope: Scope, jaxpr: Any, inputs: Sequence[Any], roles: Sequence[Role]) -> list[Any]:
    """The results of `jaxpr`. Any of them, and of `inputs`, may be a `View`."""
    all_roles = Roles(jaxpr, roles)
    consts, jaxpr = getattr(jaxpr, "consts", ()), compat.open_jaxpr(jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))
    # Outside `jit`, each value is freed after its last use.
    uses = collections.Counter(id(x) for eqn in jaxpr.eqns for x in eqn.invars)
    uses.update(map(id, jaxpr.outvars))
    keys = _keys(scope, jaxpr.eqns)

    def read(variable: Any) -> Any:
        if isinstance(variable, compat.Literal):
            return variable.val
        uses[id(variable)] -= 1
        return values[variable] if uses[id(variable)] else values.pop(variable)

    for number, eqn in enumerate(jaxpr.eqns):
        operands, own_stack = [*map(read, eqn.invars)], eqn.source_info.name_stack
        names = "/".join(filter(None, (scope.site.name_stack, str(own_stack))))
        here = scope.at(
            eqn=eqn,
            name_stack=names,
            key=keys.get(number),
            roles=tuple(all_roles.of(eqn.invars)),
            is_backward=scope.site.is_backward or "transpose(" in names,
            permutation=_permutation_after(eqn, jaxpr.eqns[number + 1 : number + 2]),
        )
        stack = compat.current_name_stack() + own_stack
        with compat.user_context(eqn.source_info.traceback, name_stack=stack), eqn.ctx.manager:
            results = _step(here, operands, number in keys)
        values.update(pair for pair in zip(eqn.outvars, results, strict=True) if uses[id(pair[0])])
    return [*map(read, jaxpr.outvars)]


def _keys(scope: Scope, eqns: Sequence[Any]) -> dict[int, Any]:
    """One for each equation with plain products that the handler is to see, by its number."""
    if not scope.sees_plain_products:
        return {}
    numbers, key = [i for i, eqn in enumerate(eqns) if any(products_in(eqn))], scope.site.key
    if key is None or len(numbers) < 2:
        return dict.fromkeys(numbers, key)
    return dict(zip(numbers, jax.random.split(key, len(numbers)), strict=True))


def _step(scope: Scope, operands: list[Any], has_products: bool) -> Sequence[Any]:
    eqn = scope.site.eqn
    name = eqn.primitive.name
    has_views = any(isinstance(x, View) for x in operands)
    try:
        if name in PRODUCTS and (has_views or has_products):
            return [_product(scope, operands)]
        if name in _NESTED and (has_views or has_products):
            return _NESTED[name](scope, *operands, **eqn.params)
        if name in MOVES and has_views:
            return _move(scope, operands)
        reason = f"it is an operand of {name}"
    except MustExpand as error:
        reason = str(error)
    if has_products and not has_views:
        scope.handler.pass_over(scope.site)
    results = scope.site.bind(*scope.plain(operands, eqn.invars, reason))
    return results if eqn.primitive.multiple_results else [results]


def _move(scope: Scope, operands: list[Any]) -> list[Any]:
    eqn = scope.site.eqn
    moved = MOVES[eqn.primitive.name](*operands, **eqn.params)
    if isinstance(moved, list):
        return moved
    if eqn.primitive.name in ("gather", "dynamic_slice") and len(moved.source_axes()) < 2:
        return [typed(lambda w: scope.handler.lookup(scope.site, w), [moved], eqn.outvars[0].aval)]
    return [moved]


def _product(scope: Scope, operands: list[Any]) -> Any:
    eqn = scope.site.eqn
    if numbers := eqn.params.get("ragged_dot_dimension_numbers"):
        is_by_rows = len(numbers.rhs_group_dimensions) == 1 and eqn.params["group_offset"] is None
        if not is_by_rows or [x.aval.ndim for x in eqn.invars] != [2, 3, 1]:
            raise MustExpand("the ragged product is not one of groups of rows")

    operands = [x if isinstance(x, View) else jnp.asarray(x) for x in operands]

    def run(key: Any, lhs: Any, rhs: Any, sizes: Any = None) -> Any:
        return scope.handler.product(scope.at(key=key, group_sizes=sizes).site, lhs, rhs)

    if not any(isinstance(x, View) for x in operands):
        return run(scope.site.key, *operands)
    return typed(run, [scope.site.key, *operands], eqn.outvars[0].aval)


def _permutation_after(eqn: Any, following: Sequence[Any]) -> tuple[int, ...] | None:
    for other in following:
        if other.primitive.name == "transpose" and other.invars[0] in eqn.outvars[:1]:
            return other.params["permutation"]
    return None
