"""Control flow and calls, traced again with views among their operands."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, jaxpr_as_fun

from jax_mxmma._core import compat
from jax_mxmma._interpreter.carrying import Exits
from jax_mxmma._interpreter.eager import compiled_once
from jax_mxmma._interpreter.roles import Role, later, products_in
from jax_mxmma._interpreter.scope import Scope, Values, forwarded
from jax_mxmma._interpreter.stored import RowForm, is_cache, opened
from jax_mxmma._interpreter.views import MustExpand, Value, View
from jax_mxmma._rules.sharding import AnyMesh


def _jit(scope: Scope, *inputs: Value, jaxpr: Jaxpr, **params: Any) -> Values:
    def run(scope: Scope, *inputs: Value) -> Values:
        return scope.run(jaxpr, inputs)

    operands = _constrained(inputs, params["in_shardings"])
    has_products = any(products_in(scope.site.eqn))
    results = compiled_once(run, scope, operands) if has_products else run(scope, *operands)
    return _constrained(results, params["out_shardings"])


def _compiled(rule: Callable[..., Values]) -> Callable[..., Values]:
    """JAX would compile the loop or the branches at every call, since each makes new functions."""
    return lambda scope, *inputs, **params: compiled_once(
        functools.partial(rule, **params), scope, inputs
    )


def _constrained(values: Values, shardings: Sequence[object]) -> Values:
    def constrain(x: Value, wanted: object) -> Value:
        if isinstance(x, View) or not isinstance(wanted, jax.NamedSharding):
            return x
        is_explicit = wanted.mesh.explicit_axes
        return (jax.sharding.reshard if is_explicit else lax.with_sharding_constraint)(x, wanted)

    return [constrain(*pair) for pair in zip(values, shardings, strict=True)]


def _checkpoint(scope: Scope, *inputs: Value, jaxpr: Jaxpr, **params: Any) -> Values:
    kept = _Kept(jaxpr, inputs)
    results = jax.checkpoint(
        lambda inputs: kept.drop(scope.run(jaxpr, inputs)),
        policy=params["policy"],
        prevent_cse=params["prevent_cse"] is not False,
    )(inputs)
    return kept.restore(results)


def _cond(
    scope: Scope, index: jax.Array, *inputs: Value, branches: Sequence[Jaxpr], **params: Any
) -> Values:
    kept, outvars = _Kept(branches[0], inputs), scope.site.eqn.outvars
    others = [*map(forwarded, branches[1:])]
    kept.keep_if(lambda i, origin: all(origins[i] == origin for origins in others))

    exits = Exits(scope, outvars)

    def run(jaxpr: Jaxpr) -> Values:
        results = kept.drop(scope.run(jaxpr, inputs, scope.site.roles[1:]))
        return exits.leave(results, "cond chooses it")

    def choose() -> Values:
        functions = [functools.partial(run, jaxpr) for jaxpr in branches]
        if platforms := params.get("branches_platforms"):
            pairs = zip(platforms, functions, strict=True)
            by_name = {name: function for names, function in pairs for name in names or ["default"]}
            return lax.platform_dependent(**by_name)
        return lax.switch(index, functions)

    return kept.restore(exits.run(choose))


def _scan(scope: Scope, *inputs: Value, jaxpr: Jaxpr, length: int, **params: Any) -> Values:
    first, carried = compat.scan_counts(params, inputs)
    if length == 0:
        raise MustExpand("the scan has no turns")
    last, outvars = first + carried, scope.site.eqn.outvars
    kept = _Kept(jaxpr, inputs)
    kept.keep_if(lambda i, origin: origin == first + i if i < carried else origin >= last)
    consts, init, xs = inputs[:first], inputs[first:last], inputs[last:]
    roles = _in_loop(scope.site.roles, jaxpr, first, carried)
    # A stack stays whole, so that a product can read its layer in place. An empty one has no view.
    stacks = {i: w for i, w in enumerate(xs) if isinstance(w, View) and 0 not in w.shape}
    sliced: list[Any] = [None if i in stacks else x for i, x in enumerate(xs)]
    sliced = Exits(scope, scope.site.eqn.invars[last:]).leave(sliced, "it is empty")
    exits = Exits(scope, [*outvars[:carried], *jaxpr.outvars[carried:]])

    def turn(carry: list[Any], step: Any) -> tuple[list[Any], list[Any]]:
        number, parts = step
        slices = [stacks[i].pick(0, number) if i in stacks else x for i, x in enumerate(parts)]
        operands = [*consts, *kept.restore(opened(carry)), *opened(slices)]
        results = scope.numbered(number).run(jaxpr, operands, roles)
        arrays = exits.leave(kept.drop(results), "a turn of scan returns it")
        return arrays[:carried], arrays[carried:]

    def loop() -> Values:
        carry, ys = lax.scan(
            turn,
            exits.leave(kept.drop(init), "scan changes it from turn to turn"),
            (jnp.arange(length, dtype=jnp.int32), sliced),
            reverse=params["reverse"],
            unroll=params["unroll"],
        )
        return [*carry, *ys]

    return kept.restore(exits.run(loop))


def _while(
    scope: Scope,
    *inputs: Value,
    cond_jaxpr: Jaxpr,
    body_jaxpr: Jaxpr,
    cond_nconsts: int,
    body_nconsts: int,
) -> Values:
    first, outvars = cond_nconsts + body_nconsts, scope.site.eqn.outvars
    if cond_jaxpr.out_avals[0].shape:
        loop = functools.partial(_while_any, cond_jaxpr, body_jaxpr, cond_nconsts, first)
        return scope.run(jax.make_jaxpr(loop)(*(x.aval for x in scope.site.eqn.invars)), inputs)
    kept = _Kept(body_jaxpr, inputs[cond_nconsts:])
    kept.keep_if(lambda i, origin: origin == body_nconsts + i)
    roles = _in_loop(scope.site.roles[cond_nconsts:], body_jaxpr, body_nconsts, len(outvars))
    exits = Exits(scope, outvars)

    def goes_on(state: tuple[jax.Array, Values]) -> Value:
        number, carry = state
        own_roles = [*scope.site.roles[:cond_nconsts], *roles[body_nconsts:]]
        operands = [*inputs[:cond_nconsts], *kept.restore(opened(carry))]
        return scope.numbered(2 * number).run(cond_jaxpr, operands, own_roles)[0]

    def turn(state: tuple[jax.Array, Values]) -> tuple[jax.Array, list[jax.Array]]:
        number, carry = state
        operands = [*inputs[cond_nconsts:first], *kept.restore(opened(carry))]
        results = scope.numbered(2 * number + 1).run(body_jaxpr, operands, roles)
        return number + 1, exits.leave(kept.drop(results), "a turn of while returns it")

    def repeat() -> Values:
        init = exits.leave(kept.drop(inputs[first:]), "while changes it from turn to turn")
        return lax.while_loop(goes_on, turn, (jnp.uint32(0), init))[1]

    return kept.restore(exits.run(repeat))


def _while_any(cond: Jaxpr, body: Jaxpr, middle: int, first: int, *inputs: jax.Array) -> Values:
    """A loop under `vmap`, written with one condition: that any of its examples goes on."""

    def going(carry: list[jax.Array]) -> jax.Array:
        return jaxpr_as_fun(cond)(*inputs[:middle], *carry)[0]

    def turn(carry: list[jax.Array]) -> list[jax.Array]:
        mask, results = going(carry), jaxpr_as_fun(body)(*inputs[middle:first], *carry)
        return [
            lax.select(lax.broadcast_in_dim(mask, old.shape, range(mask.ndim)), new, old)
            for new, old in zip(results, carry, strict=True)
        ]

    return lax.while_loop(lambda carry: going(carry).any(), turn, [*inputs[first:]])


def _shard_map(scope: Scope, *inputs: Value, jaxpr: Jaxpr, mesh: AnyMesh, **params: Any) -> Values:
    operands, specs = [*inputs], [*params["in_specs"]]
    openers: list[Callable[[Any], Value]] = [lambda x: x] * len(inputs)
    for i, (x, variable) in enumerate(zip(inputs, scope.site.eqn.invars, strict=True)):
        if isinstance(x, View):
            try:
                operands[i], specs[i], openers[i] = scope.handler.shard(x, specs[i], mesh)
            except MustExpand as reason:
                (operands[i],) = scope.plain([x], [variable], str(reason))

    def leave(x: Any, variable: Any, spec: jax.P) -> Any:
        # One spec serves all the leaves of a cache whose last axis is blocked, and is not split.
        with contextlib.suppress(MustExpand):
            if is_cache(x) and not any(spec[x.ndim - 1 :]):
                form = RowForm.of(x, in_order=True)
                if form.blocked == (-1,):
                    return scope.handler.store(x, form, variable.aval)
        return scope.plain([x], [variable], "shard_map returns it")[0]

    def on_a_device(key: jax.Array | None, *operands: object) -> tuple[Any, ...]:
        own = scope.at(key=key)
        results = own.run(jaxpr, [f(x) for f, x in zip(openers, operands, strict=True)])
        return tuple(map(leave, results, jaxpr.outvars, params["out_specs"]))

    results = jax.shard_map(
        on_a_device,
        mesh=mesh,
        in_specs=(jax.P(), *specs),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(scope.site.key, *operands)
    return opened(results)


def _barrier(scope: Scope, *inputs: Value) -> Values:
    passed = lax.optimization_barrier([None if isinstance(x, View) else x for x in inputs])
    return [w if x is None else x for w, x in zip(inputs, passed, strict=True)]


def _in_loop(roles: Sequence[Role], body: Jaxpr, first: int, carried: int) -> list[Role]:
    """The roles of a loop's operands. Whatever changes from turn to turn is an activation."""
    changed = {first + i for i, x in enumerate(forwarded(body)[:carried]) if x != first + i}
    return [later(role) if i in changed else role for i, role in enumerate(roles)]


class _Kept:
    """The views that a jaxpr returns unchanged. They bypass it, so that none is expanded."""

    def __init__(self, jaxpr: Jaxpr, inputs: Values) -> None:
        self._inputs = inputs
        self._origins = {
            i: origin
            for i, origin in enumerate(forwarded(jaxpr))
            if origin is not None and isinstance(inputs[origin], View)
        }

    def keep_if(self, holds: Callable[[int, int], bool]) -> None:
        self._origins = {i: origin for i, origin in self._origins.items() if holds(i, origin)}

    def drop(self, results: Values) -> list[Any]:
        return [None if i in self._origins else x for i, x in enumerate(results)]

    def restore(self, results: Values) -> Values:
        origins = self._origins
        return [self._inputs[origins[i]] if i in origins else x for i, x in enumerate(results)]


CONTROL: dict[str, Callable[..., Values]] = {
    "closed_call": lambda scope, *inputs, call_jaxpr: scope.run(call_jaxpr, inputs),
    "cond": _compiled(_cond),
    "eval_jaxpr": lambda scope, *inputs, call_jaxpr: scope.run(call_jaxpr, inputs),
    "jit": _jit,
    "optimization_barrier": _barrier,
    "remat2": _checkpoint,
    "scan": _compiled(_scan),
    "shard_map": _shard_map,
    "while": _compiled(_while),
}
