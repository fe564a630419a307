"""Evaluates a jaxpr, following weights through it, and calls a handler at each use of one."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.extend.source_info_util import current_name_stack, user_context

from jax_mxmma._interpreter import convolutions
from jax_mxmma._interpreter.adapters import adapter_products
from jax_mxmma._interpreter.control import CONTROL
from jax_mxmma._interpreter.derivatives import DERIVATIVES
from jax_mxmma._interpreter.moves import MOVES, UNCHANGING
from jax_mxmma._interpreter.roles import PRODUCTS, Atom, Role, Roles, products_in
from jax_mxmma._interpreter.scope import Scope, Values, typed
from jax_mxmma._interpreter.views import MustExpand, Value, View

_NESTED = CONTROL | DERIVATIVES


def evaluate(scope: Scope, jaxpr: Jaxpr, inputs: Values, roles: Sequence[Role]) -> list[Value]:
    """Runs `jaxpr` one equation at a time. Inputs and results may be views."""
    all_roles, consts = Roles(jaxpr, roles), getattr(jaxpr, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))
    # Outside `jit`, each value is freed after its last use.
    uses = collections.Counter(id(x) for eqn in jaxpr.eqns for x in eqn.invars)
    uses.update(map(id, jaxpr.outvars))
    keys, adapters = _keys(scope, jaxpr.eqns), adapter_products(jaxpr, all_roles)
    broadcasts = {id(x.outvars[0]): x for x in jaxpr.eqns if x.primitive.name == "broadcast_in_dim"}

    def read(variable: Atom) -> Value:
        if isinstance(variable, Literal):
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
            is_adapter=number in adapters,
            permutation=_permutation_after(eqn, jaxpr.eqns[number + 1 : number + 2]),
            steady_axes=_steady_axes(broadcasts.get(id(eqn.invars[0])) if eqn.invars else None),
        )
        stack = current_name_stack() + own_stack
        with user_context(eqn.source_info.traceback, name_stack=stack), eqn.ctx.manager:
            results = _step(here, operands, number in keys)
        values.update(pair for pair in zip(eqn.outvars, results, strict=True) if uses[id(pair[0])])
    return [*map(read, jaxpr.outvars)]


def _keys(scope: Scope, eqns: Sequence[JaxprEqn]) -> dict[int, jax.Array | None]:
    """A key for each equation whose plain products the handler is to see, by its position."""
    if not scope.sees_plain_products:
        return {}
    numbers, key = [i for i, eqn in enumerate(eqns) if any(products_in(eqn))], scope.site.key
    if key is None or len(numbers) < 2:
        return dict.fromkeys(numbers, key)
    return dict(zip(numbers, jax.random.split(key, len(numbers)), strict=True))


def _step(scope: Scope, operands: Values, has_products: bool) -> Values:
    eqn = scope.site.eqn
    name = eqn.primitive.name
    has_views = any(isinstance(x, View) for x in operands)
    reason = ""
    try:
        if name in PRODUCTS and (has_views or has_products):
            return [_product(scope, operands)]
        if convolutions.is_patchwise(eqn) and (has_views or has_products):
            return [_convolution(scope, *operands)]
        if name in _NESTED and (has_views or has_products):
            if name in DERIVATIVES or name == "shard_map":  # These take a view for a constant.
                gained: list[Any] = [
                    x if isinstance(x, View) and x.gains else None for x in operands
                ]
                plain = scope.plain(gained, eqn.invars, f"it is given to {name} with a gain")
                operands = [x if y is None else y for x, y in zip(operands, plain, strict=True)]
            return _NESTED[name](scope, *operands, **eqn.params)
        if name in MOVES and has_views:
            return _move(scope, operands)
        if name in ("mul", "div") and has_views and (w := _with_gain(scope, operands)):
            return [w]
        # `vmap` turns a `cond` into a choice between each operand and its `stop_gradient`.
        if name == "select_n" and has_views and all(x is operands[1] for x in operands[2:]):
            return [operands[1]]
        if has_views:
            return [scope.handler.write(scope.site, operands)]
    except MustExpand as error:
        reason = str(error)
    if has_products and not has_views:
        scope.handler.pass_over(scope.site)
    results = scope.site.bind(*scope.plain(operands, eqn.invars, reason))
    return results if eqn.primitive.multiple_results else [results]


def _move(scope: Scope, operands: Values) -> Values:
    eqn = scope.site.eqn
    if 0 in operands[0].shape and eqn.primitive.name not in UNCHANGING:
        raise MustExpand("it is empty")
    moved = MOVES[eqn.primitive.name](*operands, **eqn.params)
    if isinstance(moved, list):
        return moved
    if eqn.primitive.name in ("gather", "dynamic_slice") and len(moved.source_axes()) < 2:
        return [typed(lambda w: scope.handler.lookup(scope.site, w), [moved], eqn.outvars[0].aval)]
    return [moved]


def _with_gain(scope: Scope, operands: Values) -> View | None:
    """A weight that is multiplied or divided by something smaller, which is broadcast."""
    eqn = scope.site.eqn
    out, sizes = eqn.outvars[0].aval, [x.aval.size for x in eqn.invars]
    side = int(sizes[1] > sizes[0] and eqn.primitive.name == "mul")
    w = operands[side]
    if not isinstance(w, View) or len(w.source_axes()) < 2 or sizes[1 - side] >= sizes[side]:
        return None
    (gain,) = scope.plain([operands[1 - side]], [eqn.invars[1 - side]], f"it scales {w.name}")
    gain = jnp.asarray(gain, jnp.promote_types(w.dtype, jnp.float32))
    gain = gain if gain.ndim else gain.reshape((1,) * w.ndim)
    w = w if w.shape == out.shape else w.broadcast(out.shape, range(w.ndim))
    return w.cast(out.dtype).times(gain if eqn.primitive.name == "mul" else 1 / gain)


def _product(scope: Scope, operands: Values) -> jax.Array:
    eqn = scope.site.eqn
    if numbers := eqn.params.get("ragged_dot_dimension_numbers"):
        is_by_rows = len(numbers.rhs_group_dimensions) == 1 and eqn.params["group_offset"] is None
        if not is_by_rows or [x.aval.ndim for x in eqn.invars] != [2, 3, 1]:
            raise MustExpand("the ragged product is not one of groups of rows")

    operands = [x if isinstance(x, View) else jnp.asarray(x) for x in operands]

    def run(key: jax.Array | None, lhs: Value, rhs: Value, sizes: Value | None = None) -> jax.Array:
        return scope.handler.product(scope.at(key=key, group_sizes=sizes).site, lhs, rhs)

    if not any(isinstance(x, View) for x in operands):
        return run(scope.site.key, *operands)
    return typed(run, [scope.site.key, *operands], eqn.outvars[0].aval)


def _convolution(scope: Scope, x: Value, kernel: Value) -> jax.Array:
    eqn = scope.site.eqn
    (x,) = scope.plain([x], eqn.invars[:1], "it is the input of a convolution")

    def run(key: jax.Array | None, x: jax.Array, kernel: Value) -> jax.Array:
        x = convolutions.patches(eqn, jnp.asarray(x))
        here = scope.at(eqn=convolutions.as_product(eqn, x), key=key, permutation=None)
        return convolutions.arranged(eqn, _product(here, [x, kernel]))

    return typed(run, [scope.site.key, x, kernel], eqn.outvars[0].aval)


def _permutation_after(eqn: JaxprEqn, following: Sequence[JaxprEqn]) -> tuple[int, ...] | None:
    for other in following:
        if other.primitive.name == "transpose" and other.invars[0] in eqn.outvars[:1]:
            return other.params["permutation"]
    return None


def _steady_axes(broadcast: Any) -> tuple[int, ...]:
    """Those along which the result of a `broadcast_in_dim`, if there is one, only repeats."""
    if broadcast is None:
        return ()
    sizes, params = broadcast.invars[0].aval.shape, broadcast.params
    own = dict(zip(params["broadcast_dimensions"], sizes, strict=True))
    return tuple(axis for axis in range(len(params["shape"])) if own.get(axis, 1) == 1)
