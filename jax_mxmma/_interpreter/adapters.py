"""Finds low-rank adapters by their form, `x @ w + x @ a @ b`, whatever they are called."""

import collections
import math

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_mxmma._interpreter.roles import Atom, Roles

# Casts, gains and dropout may stand between an adapter's parts.
_LINEAR = """broadcast_in_dim convert_element_type div mul name pvary reshape select_n
    sharding_constraint squeeze transpose _where""".split()  # noqa: SIM905


def adapter_products(jaxpr: Jaxpr, roles: Roles) -> set[int]:
    """The positions of both products of each adapter."""
    sources: dict[Atom, Atom] = {}
    # Each product of an input with a parameter, under its result: its position, and that input.
    layers: dict[Atom, tuple[int, Atom]] = {}
    widths = collections.defaultdict(set)
    for number, eqn in enumerate(jaxpr.eqns):
        kind = eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name
        if kind != "dot_general" and kind not in _LINEAR:
            continue
        inputs = _most_derived(eqn, roles)
        if len(inputs) != 1 or not isinstance(inputs[0], Var):
            continue
        source, out = sources.get(inputs[0], inputs[0]), eqn.outvars[0]
        if kind == "dot_general":
            layers[out] = number, source
            widths[source].add(_size(out))
        else:
            sources[out] = source

    found = set()
    for result, (second, middle) in layers.items():
        if middle in layers:
            first, x = layers[middle]
            if _size(result) in widths[x] and _size(middle) < min(_size(x), _size(result)):
                found |= {first, second}
    return found


def _most_derived(eqn: JaxprEqn, roles: Roles) -> list[Atom]:
    """The operand that is furthest from being a parameter, or several if activations meet."""
    pairs = [*zip(eqn.invars, roles.of(eqn.invars), strict=True)]
    most = max(role.rank for _, role in pairs)
    return [x for x, role in pairs if role.depth or role.rank == most]


def _size(variable: Atom) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))
