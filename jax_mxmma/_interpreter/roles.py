"""Tells weights from activations among plain values, by where each comes from."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

Atom = Var | Literal
PRODUCTS = ("dot_general", "ragged_dot_general")
_WEIGHT_WORDS = re.compile(
    r"(^|[._])(w.?|weights?|kernels?|embed\w*|params?|model)(\d|[._]|$)", re.I
)
_INPUT_WORDS = re.compile(r"(xs?|inputs?|batch|data|images?)(\d|[._]|$)", re.I)


class Role(NamedTuple):
    """Where a value comes from. Of two values, the one of lower `rank` is more likely a weight.

    Attributes:
      depth: how many products and look-ups lie behind the value.
      doubt: 0 if the argument that it comes from is named like a weight, 3 if like an input, and
        otherwise 1 if that argument is part of a tree, or else 2.
      name: the name of that argument.
      is_flipped: whether the value lies in memory with its last two axes the other way round.
    """

    depth: int
    doubt: int
    name: str
    is_flipped: bool = False

    @staticmethod
    def of_argument(name: str, is_nested: bool) -> "Role":
        if _INPUT_WORDS.match(name):
            return Role(0, 3, name)
        return Role(0, 0 if _WEIGHT_WORDS.search(name) else 1 if is_nested else 2, name)

    @property
    def rank(self) -> tuple[int, int]:
        return self.depth, self.doubt

    @property
    def rank_as_operand(self) -> tuple[int, int]:
        return (0, 2) if self.rank == NO_ROLE.rank else self.rank


# Constants, integers and scalars say nothing of what is computed from them.
NO_ROLE = Role(0, -1, "")


class Roles(dict[Atom, Role]):
    """The role of each variable of a jaxpr."""

    def __init__(self, jaxpr: Jaxpr, inputs: Sequence[Role]) -> None:
        super().__init__(dict.fromkeys(jaxpr.constvars, Role(0, 2, "")))
        self.update(zip(jaxpr.invars, inputs, strict=True))
        for eqn in jaxpr.eqns:
            self.update(zip(eqn.outvars, self._results(eqn), strict=False))

    def of(self, variables: Sequence[Atom]) -> list[Role]:
        return [self[x] if _has_role(x) else NO_ROLE for x in variables]

    def _results(self, eqn: JaxprEqn) -> list[Role]:
        name, inputs = eqn.primitive.name, self.of(eqn.invars)
        if name in ("jit", "remat2", "shard_map"):
            inner = eqn.params["jaxpr"]
            return Roles(inner, inputs).of(inner.outvars)
        role = max(inputs, key=lambda role: role.rank, default=NO_ROLE)
        is_lookup = name == "gather" and sum(n > 1 for n in eqn.params["slice_sizes"]) < 2
        if is_lookup or name == "conv_general_dilated" or any(products_in(eqn)):
            role = later(role)
        if name == "transpose":
            order = eqn.params["permutation"]
            is_flip = (*order[:-2], *order[:-3:-1]) == tuple(range(len(order)))
            role = role._replace(is_flipped=is_flip and not role.is_flipped)
        elif name != "convert_element_type":
            role = role._replace(is_flipped=False)
        return [role] * len(eqn.outvars)


def later(role: Role) -> Role:
    return Role(role.depth + 1, 2, "")


def products_in(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    # Under `jax_remat3` and its like, a call keeps what it does out of sight.
    if eqn.primitive.name in (*PRODUCTS, "call_hi_primitive"):
        yield eqn
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from products_in(inner)


def _has_role(variable: Atom) -> bool:
    aval = variable.aval
    is_array = not isinstance(variable, Literal) and getattr(aval, "ndim", 0) > 0
    return is_array and hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.floating)
