"""Whether a model may mask out some of its inputs, as it does padding."""

from collections.abc import Sequence

from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

# What a value depends on, as bits.
PARAMS, BATCH = 1, 2


def may_mask(jaxpr: Jaxpr, sources: Sequence[int]) -> bool:
    """Whether something made of the batch alone meets an activation."""
    return _follow(jaxpr, sources) is None


def _follow(jaxpr: Jaxpr, sources: Sequence[int]) -> list[int] | None:
    """What each result depends on, or None as soon as a mask is met."""
    # A `cond` or a `while` has operands of its own ahead of those of its jaxprs.
    known = dict(zip(jaxpr.invars[::-1], sources[::-1], strict=False))

    def read(variables: Sequence[object]) -> list[int]:
        return [0 if isinstance(x, Literal) else known.get(x, 0) for x in variables]  # type: ignore

    for eqn in jaxpr.eqns:
        inputs = read(eqn.invars)
        inner = [_follow(x, inputs) for x in jaxprs_in_params(eqn.params)]
        if None in inner or (not inner and BATCH in inputs and PARAMS | BATCH in inputs):
            return None
        every = sum(bit for bit in (PARAMS, BATCH) if any(x & bit for x in inputs))
        results = inner[0] if eqn.primitive.name == "jit" else None
        known.update(zip(eqn.outvars, results or [every] * len(eqn.outvars), strict=True))
    return read(jaxpr.outvars)
