"""How far quantising moved the result of the user's function."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_mxmma._calibration.runner import merge_leaves, split_leaves
from jax_mxmma._core.recipes import Recipe
from jax_mxmma._interpreter.copies import rebuild
from jax_mxmma._ops.tree import named_leaves
from jax_mxmma._serving.quantized import quantized

# The least magnitude with which models are known to mask logits.
_MASKED = 1e4


def measure(
    fn: Callable[..., Any], params: Any, packed: Any, batch: Any, a_format: Recipe | str | None
) -> tuple[float, float]:
    """The report's `result_error` and `kl_divergence`."""
    trees = params, packed, batch
    arrays, fixed = zip(*(split_leaves(named_leaves(x)[1]) for x in trees), strict=True)

    def compare(arrays: Any) -> tuple[Any, Any]:
        def result(i: int, **settings: Any) -> dict[str, jax.Array]:
            # Each run has its own copies, since `fn` may change them.
            own = (rebuild(trees[j], merge_leaves(arrays[j], fixed[j])) for j in (i, 2))
            return _floats(quantized(fn, **settings)(*own))

        exact, rounded = result(0), result(1, a_format=a_format)
        errors = [_relative_error(x, rounded[name]) for name, x in exact.items()]
        logits = _find_logits(exact)
        return (
            jnp.stack(errors).max() if errors else math.nan,
            math.nan if logits is None else _kl_divergence(exact[logits], rounded[logits]),
        )

    try:
        with warnings.catch_warnings(action="ignore"):  # Serving gives its own.
            error, divergence = jax.jit(compare)(arrays)
            return float(error), float(divergence)
    except Exception as failure:  # The weights may have taken hours, and are as good without this.
        warnings.warn(f"the report lacks the error of fn's result: {failure!r}", stacklevel=3)
        return math.nan, math.nan


def _floats(result: Any) -> dict[str, jax.Array]:
    return {
        name: x.astype(jnp.float32)
        for name, x in zip(*named_leaves(result)[:2], strict=True)
        if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating) and x.size
    }


def _find_logits(result: dict[str, jax.Array]) -> str | None:
    """The array of that name, or else the first, unless that has nothing to choose among."""
    name = min(result, key=lambda name: "logit" not in name.lower(), default=None)
    return name if name is not None and math.prod(result[name].shape[-1:]) > 1 else None


def _relative_error(exact: jax.Array, rounded: jax.Array) -> jax.Array:
    """Elements that a mask has set, such as to minus infinity, do not count."""
    is_masked = (exact == rounded) & (jnp.abs(exact) >= _MASKED)
    error, size = (jnp.sum(jnp.where(is_masked, 0, x) ** 2) for x in (rounded - exact, exact))
    return jnp.where(error == 0, 0, jnp.sqrt(error / size))


def _kl_divergence(exact: jax.Array, rounded: jax.Array) -> jax.Array:
    """The mean over rows, but for those that a mask has made constant."""
    p, q = jax.nn.log_softmax(exact), jax.nn.log_softmax(rounded)
    rows = jnp.where(jnp.exp(p) > 0, jnp.exp(p) * (p - q), 0).sum(-1)
    return jnp.mean(rows, where=exact.max(-1) != exact.min(-1))
