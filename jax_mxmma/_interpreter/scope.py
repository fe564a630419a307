"""The interpreter's state at one equation, with which a rule runs the jaxprs inside it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike

from jax_mxmma._interpreter.handler import Handler, Site
from jax_mxmma._interpreter.roles import Atom, Role
from jax_mxmma._interpreter.views import Value, View
from jax_mxmma._rules import sharding

Values = Sequence[Value]


@dataclasses.dataclass(frozen=True)
class Scope:
    """What a jaxpr inherits from `site`, the equation that holds it.

    Attributes:
      evaluate: `interpreter.evaluate`, which imports the rules that call it back.
      sees_plain_products: as the handler's, but false inside the rule of a custom derivative.
    """

    evaluate: Callable[..., list[Value]]
    handler: Handler
    site: Site
    sees_plain_products: bool

    def run(self, jaxpr: Jaxpr, inputs: Values, roles: Sequence[Role] | None = None) -> list[Value]:
        return self.evaluate(self, jaxpr, inputs, self.site.roles if roles is None else roles)

    def at(self, **changes: Any) -> "Scope":
        return dataclasses.replace(self, site=dataclasses.replace(self.site, **changes))

    def numbered(self, number: ArrayLike) -> "Scope":
        """The scope of one turn of a loop, which has a random key of its own."""
        key = self.site.key
        return self if key is None else self.at(key=jax.random.fold_in(key, number))

    def plain(self, values: Values, variables: Sequence[Atom], reason: str) -> list[Any]:
        """`values`, with each view expanded to an array of its variable's type."""
        expand = functools.partial(self.handler.expand, self.site, reason=reason)
        return [
            typed(expand, [x], cast(ShapedArray, variable.aval)) if isinstance(x, View) else x
            for x, variable in zip(values, variables, strict=True)
        ]


def typed(
    function: Callable[..., Any],
    operands: Sequence[Any],
    aval: ShapedArray,
    specs: Callable[[AbstractMesh], object] | None = None,
) -> Any:
    """`function(*operands)`, sharded and varying over the mesh as `aval` is.

    A result with several leaves needs `specs` for them.
    """

    def varying(x: jax.Array) -> jax.Array:
        missing = aval.manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
        return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    mesh = jax.sharding.get_abstract_mesh()
    if mesh.auto_axes and not mesh.explicit_axes:  # Inside `auto_axes`, which no view went through.
        operands = jax.tree.map(_without_explicit_axes, operands)
    out = sharding.follow_explicit_axes(function, operands, specs or (lambda _: aval.sharding.spec))
    return jax.tree.map(varying, out)


def _without_explicit_axes(x: jax.Array) -> jax.Array:
    return jax.sharding.reshard(x, jax.P()) if jax.typeof(x).sharding.mesh.explicit_axes else x


def forwarded(jaxpr: Jaxpr) -> list[int | None]:
    """The position of the argument that each result of `jaxpr` merely passes on, or None."""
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
