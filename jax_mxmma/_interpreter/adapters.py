"""Finds low-rank adapters by their form, whatever their names."""

import collections
import math

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_mxmma._interpreter.convolutions import is_patchwise
from jax_mxmma._interpreter.names import INPUT
from jax_mxmma._interpreter.roles import Atom, Roles

# Casts, gains and dropout may stand between an adapter's parts.
_LINEAR = """broadcast_in_dim convert_element_type div mul name pvary reshape select_n
    sharding_constraint squeeze transpose _where""".split()  # noqa: SIM905


def adapter_products(jaxpr: Jaxpr, roles: Roles) -> set[int]:
    """The positions of the products with `a` and `b`, in `x @ w + x @ a @ b` and `w + a @ b`."""
    # What each value was before such steps.
    sources: dict[Atom, Atom] = {}
    # Under their results: each layer's position and input, and each low-rank matrix's position.
    layers: dict[Atom, tuple[int, Atom]] = {}
    factored: dict[Atom, int] = {}
    found = set()
    for number, eqn in enumerate(jaxpr.eqns):
        kind = eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name
        kind = "dot_general" if is_patchwise(eqn) else kind
        if kind in ("add", "sub") and any(x.is_parameter for x in roles.of(eqn.invars)):
            terms = [sources.get(x, x) for x in eqn.invars if isinstance(x, Var)]
            if len({*map(_size, eqn.invars)}) == 1:
                found |= {factored[x] for x in terms if x in factored}
        elif kind == "dot_general" and _is_low_rank(eqn, roles):
            factored[eqn.outvars[0]] = number
        if (kind == "dot_general" or kind in _LINEAR) and (x := _input(eqn, roles)):
            if kind == "dot_general":
                layers[eqn.outvars[0]] = number, sources.get(x, x)
            else:
                sources[eqn.outvars[0]] = sources.get(x, x)

    widths = collections.defaultdict(set)
    for result, (_, source) in layers.items():
        widths[source].add(_size(result))
    for result, (second, middle) in layers.items():
        if middle in layers:
            first, source = layers[middle]
            is_narrow = _size(middle) < min(_size(source), _size(result))
            if is_narrow and _size(result) in widths[source]:
                found |= {first, second}
    return found


def _is_low_rank(eqn: JaxprEqn, roles: Roles) -> bool:
    """Whether two arguments, neither of them an input, make a matrix that is larger than each."""
    are_factors = all(x.name and x.rank < (0, INPUT) for x in roles.of(eqn.invars))
    return are_factors and _size(eqn.outvars[0]) > max(map(_size, eqn.invars))


def _input(eqn: JaxprEqn, roles: Roles) -> Var | None:
    """The operand that is furthest from being a parameter, unless several activations meet."""
    pairs = [*zip(eqn.invars, roles.of(eqn.invars), strict=True)]
    most = max(role.rank for _, role in pairs)
    first, *others = (x for x, role in pairs if role.depth or role.rank == most)
    return first if isinstance(first, Var) and not others else None


def _size(variable: Atom) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))
