"""Whether a model may mask out some of its inputs, as it does padding."""

import functools
import operator
from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jax_mxmma._interpreter.roles import Atom

# What a value depends on is a set of bits: this one, and one for each array of the batch.
_PARAMS = 1


def may_mask(jaxpr: Jaxpr, params: int) -> bool:
    """Whether something made of the batch alone meets an activation, other than as a residual.

    The first `params` arguments are the parameters, and the rest are the batch.
    """
    batch = [2 << i for i in range(len(jaxpr.invars) - params)]
    return _follow(jaxpr, [_PARAMS] * params + batch) is None


def _follow(jaxpr: Jaxpr, sources: Sequence[int]) -> list[int] | None:
    """What each result depends on, or None as soon as a mask is met."""
    # A `cond` or a `while` has operands of its own ahead of those of its jaxprs.
    known = dict(zip(jaxpr.invars[::-1], sources[::-1], strict=False))

    def read(variables: Sequence[Atom]) -> list[int]:
        return [0 if isinstance(x, Literal) else known.get(x, 0) for x in variables]

    for eqn in jaxpr.eqns:
        inputs = read(eqn.invars)
        inner = [_follow(x, inputs) for x in jaxprs_in_params(eqn.params)]
        if None in inner or (not inner and _masks(eqn, inputs)):
            return None
        every = [functools.reduce(operator.or_, inputs, 0)] * len(eqn.outvars)
        results = inner[0] if eqn.primitive.name == "jit" else None
        known.update(zip(eqn.outvars, results or every, strict=True))
    return read(jaxpr.outvars)


def _masks(eqn: JaxprEqn, inputs: Sequence[int]) -> bool:
    data = [x for x in inputs if x and not x & _PARAMS]
    activations = [x for x in inputs if x & _PARAMS and x != _PARAMS]
    if not (data and activations):
        return False
    shapes = {getattr(x.aval, "shape", ()) for x in eqn.invars}
    is_residual = eqn.primitive.name == "add" and len(shapes) == 1 and not data[0] & ~activations[0]
    return not is_residual
