"""The product of checked operands, with gradients straight through any rounding on the way in."""

import dataclasses
import functools
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jax_mxmma._core.rounding import Rounding
from jax_mxmma._rules import sharding
from jax_mxmma._rules.operand import NO_GRADIENT, Operand, refuse_gradient
from jax_mxmma._rules.product import Options, product
from jax_mxmma._rules.quantize import rounded

Roundings = tuple[Rounding | None, Rounding | None]
Keys = tuple[jax.Array | None, jax.Array | None]


@functools.partial(jax.jit, static_argnums=(3, 4, 5), inline=True)
def multiply(
    a: Operand, b: Operand, keys: Keys, k: int, roundings: Roundings, options: Options
) -> jax.Array:
    """Sums over the first `k` elements of each row."""

    def run(a: Operand, b: Operand, keys: Keys) -> jax.Array:
        a, b = ((refuse_gradient(x) if x.format.scale else x).padded(k) for x in (a, b))
        if any(roundings):
            return _straight_through(roundings, options, a, b, keys)
        return product(a, b, options)

    return sharding.follow_explicit_axes(
        run, (a, b, keys), lambda mesh: sharding.product_spec(mesh, a.data, b.data)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _straight_through(
    roundings: Roundings, options: Options, a: Operand, b: Operand, keys: Keys
) -> jax.Array:
    a, b = _rounded(roundings, options, (a, b), keys)
    return product(a, b, options)


@functools.partial(_straight_through.defjvp, symbolic_zeros=True)
def _straight_through_jvp(
    roundings: Roundings, options: Options, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    pair = _rounded(roundings, options, primals[:2], primals[2])
    terms = []
    for position, tangent in enumerate(tangents[:2]):
        if all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangent)):
            continue
        if tangent.format.scale:
            raise TypeError(NO_GRADIENT)
        a, b = (pair[0], tangent) if position else (tangent, pair[1])
        # A configuration is for one pair of formats, and a tangent is never rounded.
        config = None if roundings[position] else options.config
        terms.append(product(a, b, dataclasses.replace(options, config=config)))
    return product(pair[0], pair[1], options), sum(terms[1:], terms[0])


def _rounded(
    roundings: Roundings, options: Options, pair: tuple[Operand, Operand], keys: Keys
) -> list[Operand]:
    return [
        rounded(x.data, rounding, key, options.implementation) if rounding else x
        for rounding, x, key in zip(roundings, pair, keys, strict=True)
    ]
