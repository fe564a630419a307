"""Functions with custom derivatives. Their rules are traced when needed, and interpreted too."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import Jaxpr
from jax.interpreters import ad
from jax.tree_util import Partial, PyTreeDef

from jax_mxmma._interpreter.roles import NO_ROLE
from jax_mxmma._interpreter.scope import Scope, Values
from jax_mxmma._interpreter.views import Value, View

_RETURNED = "a function with a custom derivative returns it"


class _Call:
    """A call with a custom derivative. It holds no key, since its rules may outlive the trace."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.eqn = scope.at(key=None), scope.site.eqn
        self.avals = [x.aval for x in self.eqn.invars]

    def primal(self, key: jax.Array | None, inputs: Values) -> Values:
        return self.plain(self.scope.at(key=key).run(self.eqn.params["call_jaxpr"], inputs))

    def plain(self, results: Values) -> Values:
        return self.scope.plain(results, self.eqn.outvars, _RETURNED)

    def of_moving(self, inputs: Sequence[jax.Array], moving: list[int]) -> Callable[..., Values]:
        """The original equation, as a function of the operands at the positions `moving`."""

        def call(*moved: jax.Array) -> Values:
            changed = dict(zip(moving, moved, strict=True))
            return [*self.scope.site.bind(*(changed.get(i, x) for i, x in enumerate(inputs)))]

        return call

    def run_rule(self, jaxpr: Jaxpr, inputs: Values, is_backward: bool) -> Values:
        """Interprets a rule. No recipe says how to round its plain products, so they stay."""
        scope = self.scope.at(is_backward=is_backward or self.scope.site.is_backward)
        scope = dataclasses.replace(scope, sees_plain_products=False)
        return scope.run(jaxpr, inputs, [NO_ROLE] * len(inputs))


def _custom_jvp(scope: Scope, *inputs: Value, **_: object) -> Values:
    call = _Call(scope)
    function = jax.custom_jvp(lambda key, inputs: call.primal(key, inputs))

    def rule(primals: Any, tangents: Any) -> tuple[Values, Values]:
        key, inputs = primals
        moving = [i for i, x in enumerate(tangents[1]) if not isinstance(x, View | SymbolicZero)]
        moved = [tangents[1][i] for i in moving]

        def original(inputs: list[jax.Array], moved: list[jax.Array]) -> tuple[Values, Values]:
            return jax.jvp(call.of_moving(inputs, moving), [inputs[i] for i in moving], moved)

        jaxpr = jax.make_jaxpr(original)(call.avals, [*map(jax.typeof, moved)])
        results = call.run_rule(jaxpr, [*inputs, *moved], False)
        count = len(call.eqn.outvars)
        out = function(key, inputs) if call.scope.sees_plain_products else results[:count]
        return call.plain(out), call.plain(results[count:])

    function.defjvp(rule, symbolic_zeros=True)
    return function(scope.site.key, inputs)


def _custom_vjp(scope: Scope, *inputs: Value, **_: object) -> Values:
    call = _Call(scope)
    function = jax.custom_vjp(lambda key, inputs: call.primal(key, inputs))

    def forward(key: jax.Array | None, inputs: Any) -> tuple[Values, Partial]:
        moving = [i for i, x in enumerate(inputs) if not isinstance(x, View) and x.perturbed]
        key, inputs = custom_vjp_primal_tree_values((key, inputs))

        def original(inputs: list[jax.Array]) -> tuple[Values, object]:
            return jax.vjp(call.of_moving(inputs, moving), *(inputs[i] for i in moving))

        jaxpr, (_, pullback) = jax.make_jaxpr(original, return_shape=True)(call.avals)
        results, count = call.run_rule(jaxpr, inputs, False), len(call.eqn.outvars)
        out = function(key, inputs) if call.scope.sees_plain_products else results[:count]
        structure, avals = jax.tree.structure(pullback), jaxpr.out_avals[count:]
        rule = functools.partial(backward, structure, avals, moving)
        # The residuals are a pytree that is also the function to call with the cotangents.
        return call.plain(out), Partial(rule, results[count:])

    def backward(
        structure: PyTreeDef, avals: list[Any], moving: list[int], saved: Values, cotangents: Any
    ) -> tuple[None, tuple[jax.Array | None, ...]]:
        given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}

        def original(saved: list[jax.Array], given: dict[int, jax.Array]) -> Values:
            whole = [
                given[i] if i in given else ad.zeros_like_aval(x.aval)
                for i, x in enumerate(cotangents)
            ]
            return structure.unflatten(saved)(whole)

        jaxpr = jax.make_jaxpr(original)(avals, jax.tree.map(jax.typeof, given))
        results = call.run_rule(jaxpr, [*saved, *given.values()], True)
        arrays = call.scope.plain(results, [call.eqn.invars[i] for i in moving], _RETURNED)
        gradients = dict(zip(moving, arrays, strict=True))
        return None, tuple(map(gradients.get, range(len(call.avals))))

    function.defvjp(forward, lambda rule, cotangents: rule(cotangents), symbolic_zeros=True)
    return function(scope.site.key, inputs)


DERIVATIVES: dict[str, Callable[..., Values]] = {
    "custom_jvp_call": _custom_jvp,
    "custom_vjp_call": _custom_vjp,
}
