"""Scalars made of a model's result, whose gradients show what that result feels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


class ResultError(ValueError):
    """The function returns nothing that could guide the rounding."""


def random_sum(result: Any, key: jax.Array) -> jax.Array:
    """Its weights differ, since a plain sum of probabilities would depend on nothing."""
    total = jnp.float32(0)
    for i, x in enumerate(_floats(result)):
        total += jnp.sum(x * jax.random.normal(jax.random.fold_in(key, i), x.shape, jnp.float32))
    return total


def likelihood(result: Any, key: jax.Array) -> jax.Array:
    """A loss as it is. For logits, a sum whose gradient has the KL divergence's curvature.

    That gradient's covariance is `diag(p) - p p.T`, as for the cross-entropy of a label drawn from
    `p`. Random signs on every class give the same with less noise than one label does.
    """
    arrays = _floats(result)
    if len(arrays) != 1 or arrays[0].shape[-1:] == (1,):
        raise ResultError(
            f"fn returns float arrays of shapes {[x.shape for x in arrays]}; expected just one for "
            "method='guided': a scalar loss, or logits of two or more classes along the last axis"
        )
    x = arrays[0].astype(jnp.float32)
    if not x.ndim:
        return x
    is_possible = ~jnp.isneginf(x)
    shares = jax.nn.softmax(lax.stop_gradient(x), where=is_possible)
    roots = jnp.sqrt(shares) * jax.random.rademacher(key, x.shape, jnp.float32)
    return jnp.sum(jnp.where(is_possible, x, 0) * (roots - shares * roots.sum(-1, keepdims=True)))


def _floats(result: Any) -> list[jax.Array]:
    arrays = (x for x in jax.tree.leaves(result) if isinstance(x, jax.Array))
    return [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
