"""Tells weights from activations among plain values, by where each comes from."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jax_mxmma._interpreter import names
from jax_mxmma._interpreter.convolutions import is_patchwise
from jax_mxmma._interpreter.names import BARE, INPUT, NAMED, NEVER

Atom = Var | Literal
PRODUCTS = ("dot_general", "ragged_dot_general")


class Role(NamedTuple):
    """Where a value comes from. Of two values, the one of lower `rank` is more likely a weight.

    Attributes:
      depth: how many products and look-ups lie behind the value.
      doubt: that which `names` has of the argument that it comes from.
      name: the name of that argument.
      is_flipped: whether the value lies in memory with its last two axes the other way round.
      is_finite: false for a constant that is made from an infinity or a NaN, as a mask's is.
    """

    depth: int
    doubt: int
    name: str = ""
    is_flipped: bool = False
    is_finite: bool = True

    @property
    def rank(self) -> tuple[int, int]:
        return self.depth, self.doubt

    @property
    def rank_as_operand(self) -> tuple[int, int]:
        return (0, BARE) if self.doubt < NAMED else self.rank

    @property
    def is_parameter(self) -> bool:
        return not self.depth and NAMED <= self.doubt < INPUT

    @property
    def is_constant(self) -> bool:
        return self.doubt == CONSTANT.doubt

    def is_weight_for(self, other: "Role", meets_features: bool) -> bool:
        """Whether a product with `other` is that of a weight and an input.

        It `meets_features` if it contracts the last axis of `other`, as pooling does not.
        """
        if other.is_constant or not self.is_parameter:
            return False
        if self.doubt < BARE:
            return True
        # An argument that nothing marks as a weight may be the input to a fixed matrix.
        is_fixed = other.doubt < NAMED or (other.doubt == INPUT and not other.name)
        return not is_fixed and (self.doubt == BARE or meets_features)


# Integers and scalars say nothing of what is computed from them. A constant depends on no argument.
NO_ROLE, CONSTANT = Role(0, NEVER), Role(0, NEVER - 1)
_CLOSED_OVER = Role(0, INPUT)


def of_arguments(jaxpr: Jaxpr, leaves: Sequence[names.Leaf]) -> list[Role]:
    """The roles of the arguments, and then of what the function closes over.

    Of that, only what is being traced, as `jax.grad`'s argument is, may be a weight.
    """
    variables, consts = [*jaxpr.invars, *jaxpr.constvars], getattr(jaxpr, "consts", ())
    found = [*leaves, *(names.Leaf("", None) if isinstance(x, Tracer) else None for x in consts)]
    own = {i: x for i, x in enumerate(found) if x and _is_float(variables[i].aval)}
    ranks = [getattr(variables[i].aval, "ndim", 0) for i in own]
    doubts = dict(zip(own, names.doubts([*own.values()], ranks), strict=True))
    return [
        Role(0, doubts.get(i, NEVER), x.name) if x else _CLOSED_OVER for i, x in enumerate(found)
    ]


class Roles(dict[Atom, Role]):
    """The role of each variable of a jaxpr."""

    def __init__(self, jaxpr: Jaxpr, inputs: Sequence[Role]) -> None:
        super().__init__(dict.fromkeys(jaxpr.constvars, _CLOSED_OVER))
        self.update(zip([*jaxpr.invars, *jaxpr.constvars], inputs, strict=False))
        for eqn in jaxpr.eqns:
            self.update(zip(eqn.outvars, self._results(eqn), strict=False))

    def of(self, variables: Sequence[Atom]) -> list[Role]:
        return [*map(self._of, variables)]

    def _of(self, x: Atom) -> Role:
        if isinstance(x, Literal):
            if _is_float(x.aval):
                return _CLOSED_OVER
            is_real = jnp.issubdtype(x.aval.dtype, jnp.floating)  # type: ignore[attr-defined]
            return CONSTANT._replace(is_finite=not is_real or bool(np.isfinite(x.val)))
        return self[x] if _is_float(x.aval) or self[x].is_constant else NO_ROLE

    def _results(self, eqn: JaxprEqn) -> list[Role]:
        name, inputs = eqn.primitive.name, self.of(eqn.invars)
        if name in ("jit", "remat2", "shard_map"):
            inner = eqn.params["jaxpr"]
            return Roles(inner, inputs).of(inner.outvars)
        role = max(inputs, key=lambda role: role.rank, default=CONSTANT)
        is_lookup = name == "gather" and sum(n > 1 for n in eqn.params["slice_sizes"]) < 2
        is_layer = is_lookup or name == "conv_general_dilated" or any(products_in(eqn))
        if is_layer and not role.is_constant:
            role = later(role)
        if name == "transpose":
            order = eqn.params["permutation"]
            is_flip = (*order[:-2], *order[:-3:-1]) == tuple(range(len(order)))
            role = role._replace(is_flipped=is_flip and not role.is_flipped)
        elif name != "convert_element_type":
            role = role._replace(is_flipped=False)
        return [role] * len(eqn.outvars)


def later(role: Role) -> Role:
    return Role(role.depth + 1, BARE)


def products_in(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    # Under `jax_remat3` and its like, a call keeps what it does out of sight.
    if eqn.primitive.name in (*PRODUCTS, "call_hi_primitive") or is_patchwise(eqn):
        yield eqn
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from products_in(inner)


def _is_float(aval: Any) -> bool:
    is_array = getattr(aval, "ndim", 0) > 0 and hasattr(aval, "dtype")
    return is_array and jnp.issubdtype(aval.dtype, jnp.floating)
