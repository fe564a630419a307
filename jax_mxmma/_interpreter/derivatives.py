"""Functions with custom derivatives. Their rules are traced when needed, and interpreted too."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_mxmma._core.compat import ad
from jax_mxmma._interpreter.roles import NO_ROLE
from jax_mxmma._interpreter.scope import Scope
from jax_mxmma._interpreter.views import View

_RETURNED = "a function with a custom derivative returns it"


class _Call:
    """The equation. Rules may run after its trace has ended, so it holds no key."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.eqn = scope.at(key=None), scope.site.eqn
        self.avals = [x.aval for x in self.eqn.invars]

    def primal(self, key: Any, inputs: Sequence[Any]) -> list[Any]:
        results = self.scope.at(key=key).run(self.eqn.params["call_jaxpr"], inputs)
        return self.plain(results)

    def plain(self, results: Sequence[Any]) -> list[Any]:
        return self.scope.plain(results, self.eqn.outvars, _RETURNED)

    def of_moving(self, inputs: Sequence[Any], moving: Sequence[int]) -> Callable[..., Any]:
        """The equation as it was written, as a function of some operands."""

        def call(*moved: Any) -> list[Any]:
            changed = dict(zip(moving, moved, strict=True))
            return [*self.scope.site.bind(*(changed.get(i, x) for i, x in enumerate(inputs)))]

        return call

    def run_rule(self, jaxpr: Any, inputs: Sequence[Any], is_backward: bool) -> list[Any]:
        """Its plain products stay as they are: no recipe says how to round those of a rule."""
        scope = self.scope.at(is_backward=is_backward or self.scope.site.is_backward)
        scope = dataclasses.replace(scope, sees_plain_products=False)
        return scope.run(jaxpr, inputs, [NO_ROLE] * len(inputs))


def _custom_jvp(scope: Scope, *inputs: Any, **_: Any) -> list[Any]:
    call = _Call(scope)
    function = jax.custom_jvp(lambda key, inputs: call.primal(key, inputs))

    def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        key, inputs = primals
        moving = [i for i, x in enumerate(tangents[1]) if not isinstance(x, View | SymbolicZero)]
        moved = [tangents[1][i] for i in moving]

        def original(inputs: Any, moved: Any) -> Any:
            return jax.jvp(call.of_moving(inputs, moving), [inputs[i] for i in moving], moved)

        jaxpr = jax.make_jaxpr(original)(call.avals, [*map(jax.typeof, moved)])
        results = call.run_rule(jaxpr, [*inputs, *moved], False)
        count = len(call.eqn.outvars)
        out = function(key, inputs) if call.scope.sees_plain_products else results[:count]
        return call.plain(out), call.plain(results[count:])

    function.defjvp(rule, symbolic_zeros=True)
    return function(scope.site.key, inputs)


def _custom_vjp(scope: Scope, *inputs: Any, **_: Any) -> list[Any]:
    call = _Call(scope)
    function = jax.custom_vjp(lambda key, inputs: call.primal(key, inputs))

    def forward(key: Any, inputs: Any) -> tuple[list[Any], Any]:
        moving = [i for i, x in enumerate(inputs) if not isinstance(x, View) and x.perturbed]
        key, inputs = custom_vjp_primal_tree_values((key, inputs))

        def original(inputs: Any) -> Any:
            return jax.vjp(call.of_moving(inputs, moving), *(inputs[i] for i in moving))

        jaxpr, (_, pullback) = jax.make_jaxpr(original, return_shape=True)(call.avals)
        results, count = call.run_rule(jaxpr, inputs, False), len(call.eqn.outvars)
        out = function(key, inputs) if call.scope.sees_plain_products else results[:count]
        structure, avals = jax.tree.structure(pullback), tuple(jaxpr.out_avals[count:])
        return call.plain(out), _Saved(results[count:], structure, avals, tuple(moving))

    def backward(saved: _Saved, cotangents: Any) -> tuple[None, tuple[Any, ...]]:
        given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}

        def original(residuals: Any, given: dict[int, Any]) -> Any:
            whole = [
                given[i] if i in given else ad.zeros_like_aval(x.aval)
                for i, x in enumerate(cotangents)
            ]
            return saved.structure.unflatten(residuals)(whole)

        jaxpr = jax.make_jaxpr(original)(saved.avals, jax.tree.map(jax.typeof, given))
        results = call.run_rule(jaxpr, [*saved.residuals, *given.values()], True)
        results = call.scope.plain(results, [call.eqn.invars[i] for i in saved.moving], _RETURNED)
        gradients = dict(zip(saved.moving, results, strict=True))
        return None, tuple(map(gradients.get, range(len(call.avals))))

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(scope.site.key, inputs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    """The leaves of a pullback, and which operands it gives gradients for."""

    residuals: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    avals: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    moving: tuple[int, ...] = dataclasses.field(metadata={"static": True})


DERIVATIVES: dict[str, Callable[..., list[Any]]] = {
    "custom_jvp_call": _custom_jvp,
    "custom_vjp_call": _custom_vjp,
}
