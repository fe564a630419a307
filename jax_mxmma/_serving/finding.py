"""Tells caches from weights. What is written to a cache is rounded, and to a weight it is not."""

from collections.abc import Mapping, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jax_mxmma._interpreter.moves import MOVES
from jax_mxmma._interpreter.names import Leaf
from jax_mxmma._serving.writes import WRITES

# The arguments whose rows a value holds, each with whether it has been written to on the way.
_Origins = frozenset[tuple[int, bool]]
_NONE: _Origins = frozenset()


def find_caches(jaxpr: Jaxpr, leaves: Mapping[int, Leaf]) -> set[int]:
    """The positions of the caches, among those of `leaves` in the arguments of `jaxpr`.

    Where a name does not say, a cache is what is written to and then kept: returned by the
    function, or by a turn of a loop.
    """
    said = {i: leaf.is_cache(jaxpr.in_avals[i].ndim) for i, leaf in leaves.items()}
    found = {i for i, answer in said.items() if answer}
    if unsaid := {i for i, answer in said.items() if answer is None}:
        inputs = [
            frozenset({(i, False)} if i in unsaid else ()) for i in range(len(jaxpr.in_avals))
        ]
        found |= _written(_follow(jaxpr, inputs, found))
    return found


def _follow(jaxpr: Jaxpr, inputs: Sequence[_Origins], carried: set[int]) -> list[_Origins]:
    """The origins of the results. `carried` gets the arguments that a loop writes to and keeps."""
    origins = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
    for eqn in jaxpr.eqns:
        if any(operands := [origins.get(id(x), _NONE) for x in eqn.invars]):
            origins.update(zip(map(id, eqn.outvars), _results(eqn, operands, carried), strict=True))
    return [origins.get(id(x), _NONE) for x in jaxpr.outvars]


def _results(eqn: JaxprEqn, operands: list[_Origins], carried: set[int]) -> list[_Origins]:
    name, results = eqn.primitive.name, [_NONE] * len(eqn.outvars)
    if name in WRITES:
        return [frozenset((i, True) for origins in operands for i, _ in origins)]
    if name in MOVES:
        # What is looked up in a table is not that table.
        return [frozenset(x for x in operands[0] if not (x[1] and name == "gather"))] * len(results)
    for inner in jaxprs_in_params(eqn.params):
        # The operands that a branch or a loop's body lacks come first.
        if len(inner.outvars) == len(results) and len(inner.invars) <= len(operands):
            given = operands[len(operands) - len(inner.invars) :]
            own = _follow(inner, given, carried)
            if name in ("scan", "while"):
                carried |= _written(own) - _written(given)
            results = [x | y for x, y in zip(results, own, strict=True)]
    return results


def _written(values: Sequence[_Origins]) -> set[int]:
    return {i for origins in values for i, is_written in origins if is_written}
