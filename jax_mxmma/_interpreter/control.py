"""Control flow and calls, traced again with views among their operands."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_mxmma._core import compat
from jax_mxmma._interpreter.handler import Site
from jax_mxmma._interpreter.roles import Role, later, products_in
from jax_mxmma._interpreter.scope import Scope, forwarded
from jax_mxmma._interpreter.views import MustExpand, View


def _jit(scope: Scope, *inputs: Any, jaxpr: Any, **params: Any) -> list[Any]:
    def constrain(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
        return [
            _constrain(x, wanted) if isinstance(wanted, jax.NamedSharding) else x
            for x, wanted in zip(values, shardings, strict=True)
        ]

    site, handler = scope.site, scope.handler
    operands = constrain(inputs, params["in_shardings"])
    is_traced = any(isinstance(x, compat.Tracer) for x in jax.tree.leaves((inputs, site.key)))
    if is_traced or handler.settings is None or not any(products_in(site.eqn)):
        return constrain(scope.run(jaxpr, operands), params["out_shardings"])
    # Called outside any transformation, it is still compiled, and only once.
    place = site.name_stack, site.roles, site.is_backward, scope.sees_plain_products
    kind: Any = type(handler)
    compiled = _compiled(jaxpr, scope.evaluate, kind, handler.settings, *place)
    results = _Kept(jaxpr, inputs).restore(compiled(site.key, operands))
    return constrain(results, params["out_shardings"])


@functools.lru_cache(64)
def _compiled(
    jaxpr: Any,
    evaluate: Any,
    kind: Any,
    settings: tuple[Any, ...],
    name_stack: str,
    roles: tuple[Role, ...],
    is_backward: bool,
    sees_plain_products: bool,
) -> Callable[..., list[Any]]:
    def run(key: Any, inputs: Sequence[Any]) -> list[Any]:
        site = Site(None, name_stack, roles, key, is_backward)
        scope = Scope(evaluate, kind(*settings), site, sees_plain_products)
        return _Kept(jaxpr, inputs).drop(scope.run(jaxpr, inputs))

    return jax.jit(run)


def _constrain(x: Any, sharding: jax.NamedSharding) -> Any:
    if isinstance(x, View):
        return x
    is_explicit = sharding.mesh.explicit_axes
    return (jax.sharding.reshard if is_explicit else lax.with_sharding_constraint)(x, sharding)


def _checkpoint(scope: Scope, *inputs: Any, jaxpr: Any, **params: Any) -> list[Any]:
    kept = _Kept(jaxpr, inputs)
    results = jax.checkpoint(
        lambda inputs: kept.drop(scope.run(jaxpr, inputs)),
        policy=params["policy"],
        prevent_cse=params["prevent_cse"] is not False,
    )(inputs)
    return kept.restore(results)


def _cond(scope: Scope, index: Any, *inputs: Any, branches: Any, **params: Any) -> list[Any]:
    kept, outvars = _Kept(branches[0], inputs), scope.site.eqn.outvars
    for jaxpr in branches[1:]:
        kept.agree_with(jaxpr)

    def branch(jaxpr: Any) -> Callable[[], list[Any]]:
        def run() -> list[Any]:
            results = kept.drop(scope.run(jaxpr, inputs, scope.site.roles[1:]))
            return scope.plain(results, outvars, "cond chooses it")

        return run

    if platforms := params.get("branches_platforms"):
        pairs = zip(platforms, map(branch, branches), strict=True)
        by_name = {name: run for names, run in pairs for name in names or ["default"]}
        return kept.restore(lax.platform_dependent(**by_name))
    return kept.restore(lax.switch(index, [*map(branch, branches)]))


def _scan(scope: Scope, *inputs: Any, jaxpr: Any, length: int, **params: Any) -> list[Any]:
    first, carried = compat.scan_counts(params, inputs)
    if length == 0:
        raise MustExpand("the scan has no turns")
    last, outvars = first + carried, scope.site.eqn.outvars
    kept = _Kept(jaxpr, inputs)
    kept.keep_if(lambda i, origin: origin == first + i if i < carried else origin >= last)
    consts, init, xs = inputs[:first], inputs[first:last], inputs[last:]
    roles = _in_loop(scope.site.roles, jaxpr, first, carried)

    def turn(carry: list[Any], step: Any) -> tuple[list[Any], list[Any]]:
        number, slices = step
        # A stack stays whole, so that a product can read its layer in place.
        slices = [w.pick(0, number) if x is None else x for w, x in zip(xs, slices, strict=True)]
        results = scope.numbered(number).run(jaxpr, [*consts, *kept.restore(carry), *slices], roles)
        variables = compat.open_jaxpr(jaxpr).outvars
        results = scope.plain(kept.drop(results), variables, "a turn of scan returns it")
        return results[:carried], results[carried:]

    carry, ys = lax.scan(
        turn,
        scope.plain(kept.drop(init), outvars[:carried], "scan changes it from turn to turn"),
        (jnp.arange(length, dtype=jnp.int32), [None if isinstance(x, View) else x for x in xs]),
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return kept.restore([*carry, *ys])


def _while(
    scope: Scope,
    *inputs: Any,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    body_nconsts: int,
) -> list[Any]:
    first, outvars = cond_nconsts + body_nconsts, scope.site.eqn.outvars
    if compat.open_jaxpr(cond_jaxpr).outvars[0].aval.shape:
        return _while_any(scope, inputs, cond_jaxpr, body_jaxpr, cond_nconsts, first)
    kept = _Kept(body_jaxpr, inputs[cond_nconsts:])
    kept.keep_if(lambda i, origin: origin == body_nconsts + i)
    roles = _in_loop(scope.site.roles[cond_nconsts:], body_jaxpr, body_nconsts, len(outvars))

    def goes_on(state: Any) -> jax.Array:
        number, carry = state
        own_roles = [*scope.site.roles[:cond_nconsts], *roles[body_nconsts:]]
        operands = [*inputs[:cond_nconsts], *kept.restore(carry)]
        return scope.numbered(2 * number).run(cond_jaxpr, operands, own_roles)[0]

    def turn(state: Any) -> Any:
        number, carry = state
        operands = [*inputs[cond_nconsts:first], *kept.restore(carry)]
        results = scope.numbered(2 * number + 1).run(body_jaxpr, operands, roles)
        return number + 1, scope.plain(kept.drop(results), outvars, "a turn of while returns it")

    init = scope.plain(kept.drop(inputs[first:]), outvars, "while changes it from turn to turn")
    return kept.restore(lax.while_loop(goes_on, turn, (jnp.uint32(0), init))[1])


def _while_any(
    scope: Scope, inputs: Any, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, first: int
) -> list[Any]:
    """The loop that `vmap` makes, whose examples each stop in their own time."""

    def loop(*inputs: Any) -> Any:
        def going(carry: Any) -> jax.Array:
            return compat.jaxpr_as_fun(cond_jaxpr)(*inputs[:cond_nconsts], *carry)[0]

        def turn(carry: Any) -> list[jax.Array]:
            mask = going(carry)
            results = compat.jaxpr_as_fun(body_jaxpr)(*inputs[cond_nconsts:first], *carry)
            return [
                lax.select(lax.broadcast_in_dim(mask, old.shape, range(mask.ndim)), new, old)
                for new, old in zip(results, carry, strict=True)
            ]

        return lax.while_loop(lambda carry: going(carry).any(), turn, [*inputs[first:]])

    return scope.run(jax.make_jaxpr(loop)(*(x.aval for x in scope.site.eqn.invars)), inputs)


def _shard_map(scope: Scope, *inputs: Any, jaxpr: Any, mesh: Any, **params: Any) -> Any:
    operands, specs = [*inputs], [*params["in_specs"]]
    openers: list[Callable[[Any], Any]] = [lambda x: x] * len(inputs)
    for i, (x, variable) in enumerate(zip(inputs, scope.site.eqn.invars, strict=True)):
        if isinstance(x, View):
            try:
                operands[i], specs[i], openers[i] = scope.handler.shard(x, specs[i], mesh)
            except MustExpand as reason:
                (operands[i],) = scope.plain([x], [variable], str(reason))

    def on_a_device(key: Any, *operands: Any) -> tuple[Any, ...]:
        own = scope.at(key=key)
        results = own.run(jaxpr, [f(x) for f, x in zip(openers, operands, strict=True)])
        return tuple(own.plain(results, jaxpr.outvars, "shard_map returns it"))

    return jax.shard_map(
        on_a_device,
        mesh=mesh,
        in_specs=(jax.P(), *specs),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(scope.site.key, *operands)


def _barrier(scope: Scope, *inputs: Any) -> list[Any]:
    passed = lax.optimization_barrier([None if isinstance(x, View) else x for x in inputs])
    return [w if x is None else x for w, x in zip(inputs, passed, strict=True)]


def _in_loop(roles: Sequence[Role], body: Any, first: int, carried: int) -> list[Role]:
    """What a loop changes from turn to turn is an activation."""
    changed = {first + i for i, x in enumerate(forwarded(body)[:carried]) if x != first + i}
    return [later(role) if i in changed else role for i, role in enumerate(roles)]


class _Kept:
    """The views that a jaxpr returns as they came, and that can therefore go round it."""

    def __init__(self, jaxpr: Any, inputs: Sequence[Any]) -> None:
        self._inputs = inputs
        self._origins = {
            i: origin
            for i, origin in enumerate(forwarded(jaxpr))
            if origin is not None and isinstance(inputs[origin], View)
        }

    def keep_if(self, holds: Callable[..., bool]) -> None:
        self._origins = {i: origin for i, origin in self._origins.items() if holds(i, origin)}

    def agree_with(self, jaxpr: Any) -> None:
        origins = forwarded(jaxpr)
        self.keep_if(lambda i, origin: origins[i] == origin)

    def drop(self, results: Sequence[Any]) -> list[Any]:
        return [None if i in self._origins else x for i, x in enumerate(results)]

    def restore(self, results: Sequence[Any]) -> list[Any]:
        origins = self._origins
        return [self._inputs[origins[i]] if i in origins else x for i, x in enumerate(results)]


CONTROL: dict[str, Callable[..., list[Any]]] = {
    "closed_call": lambda scope, *inputs, call_jaxpr: scope.run(call_jaxpr, inputs),
    "cond": _cond,
    "eval_jaxpr": lambda scope, *inputs, call_jaxpr: scope.run(call_jaxpr, inputs),
    "jit": _jit,
    "optimization_barrier": _barrier,
    "remat2": _checkpoint,
    "scan": _scan,
    "shard_map": _shard_map,
    "while": _while,
}
