"""One equation as the interpreter meets it, for the rules of those that hold jaxprs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jax_mxmma._core import compat
from jax_mxmma._interpreter.handler import Handler, Site
from jax_mxmma._interpreter.roles import Role
from jax_mxmma._interpreter.views import View
from jax_mxmma._rules import sharding


@dataclasses.dataclass(frozen=True)
class Scope:
    """What a jaxpr inherits from the equation that holds it, whose `site` it is.

    Attributes:
      evaluate: the interpreter.
      sees_plain_products: the handler's wish, except inside the rules of derivatives.
    """

    evaluate: Callable[..., list[Any]]
    handler: Handler
    site: Site
    sees_plain_products: bool

    def run(self, jaxpr: Any, inputs: Sequence[Any], roles: Sequence[Role] | None = None) -> Any:
        return self.evaluate(self, jaxpr, inputs, self.site.roles if roles is None else roles)

    def at(self, **changes: Any) -> "Scope":
        return dataclasses.replace(self, site=dataclasses.replace(self.site, **changes))

    def numbered(self, number: Any) -> "Scope":
        """With a key of its own."""
        key = self.site.key
        return self if key is None else self.at(key=jax.random.fold_in(key, number))

    def plain(self, values: Sequence[Any], variables: Sequence[Any], reason: str) -> list[Any]:
        """With each view expanded."""
        return [
            typed(lambda w: self.handler.expand(self.site, w, reason), [x], variable.aval)
            if isinstance(x, View)
            else x
            for x, variable in zip(values, variables, strict=True)
        ]


def typed(function: Callable[..., Any], operands: Sequence[Any], aval: Any) -> jax.Array:
    """`function(*operands)`, sharded and varying as the trace has it."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.auto_axes and not mesh.explicit_axes:  # Inside `auto_axes`, which no view went through.
        operands = jax.tree.map(_without_explicit_axes, operands)
    out = sharding.follow_explicit_axes(function, operands, lambda _: aval.sharding.spec)
    missing = aval.manual_axis_type.varying - jax.typeof(out).manual_axis_type.varying
    return lax.pcast(out, tuple(sorted(missing)), to="varying") if missing else out


def _without_explicit_axes(x: jax.Array) -> jax.Array:
    return jax.sharding.reshard(x, jax.P()) if jax.typeof(x).sharding.mesh.explicit_axes else x


def forwarded(jaxpr: Any) -> list[int | None]:
    """For each result of `jaxpr`, the position of the argument that it is, if it is one."""
    jaxpr = compat.open_jaxpr(jaxpr)
    origins = {id(variable): i for i, variable in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        inner: list[int | None] = []
        if eqn.primitive.name in ("jit", "remat2"):
            inner = forwarded(eqn.params["jaxpr"])
        elif eqn.primitive.name in ("copy", "pvary", "sharding_constraint"):
            inner = [0]
        for variable, i in zip(eqn.outvars, inner, strict=False):
            if i is not None and id(eqn.invars[i]) in origins:
                origins[id(variable)] = origins[id(eqn.invars[i])]
    return [origins.get(id(variable)) for variable in jaxpr.outvars]
