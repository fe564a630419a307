"""Runs the user's function on a batch, under a handler that follows some of its parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jax_mxmma._calibration import masks
from jax_mxmma._interpreter import tracing
from jax_mxmma._interpreter.copies import rebuild
from jax_mxmma._interpreter.handler import Handler
from jax_mxmma._ops.mxarray import MXArray


class ModelRunner:
    """`followed` names the leaves at some positions.

    It returns nothing, so XLA drops all that the handler's callbacks do not need. A `probe` makes a
    scalar of the function's result and a random key, whose gradient goes back to each of them.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        params: Any,
        leaves: list[Any],
        followed: Mapping[int, str],
        handler: Handler,
        probe: Callable[[Any, jax.Array], jax.Array] | None = None,
    ) -> None:
        self._arrays, fixed = split_leaves(leaves)

        def run(
            arrays: Any, batch_arrays: Any, batch_fixed: Any, batch_structure: Any, seed: Any
        ) -> None:
            own = merge_leaves(arrays, fixed)
            batch = batch_structure.unflatten(merge_leaves(batch_arrays, batch_fixed))

            def call(weights: dict[int, Any]) -> Any:
                views = {i: handler.view(followed[i], x) for i, x in weights.items()}
                tree = rebuild(params, [views.get(i, x) for i, x in enumerate(own)])
                return tracing.call(fn, (tree, batch), {}, handler)

            step = jax.grad(lambda x: probe(call(x), jax.random.key(seed))) if probe else call
            step({i: own[i] for i in followed})

        self._jitted = jax.jit(run, static_argnums=(2, 3))

    def trace(self, batch: Any) -> bool:
        """Also says whether the function may mask out some of `batch`."""
        jaxpr = self._jitted.trace(*self._arguments(batch), 0).jaxpr
        return masks.may_mask(jaxpr, len(jax.tree.leaves(self._arrays)))

    def run(self, batch: Any, seed: int = 0) -> None:
        self._jitted(*self._arguments(batch), seed)

    def _arguments(self, batch: Any) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(batch)
        return self._arrays, *split_leaves(leaves), structure


def split_leaves(leaves: list[Any]) -> tuple[list[Any], tuple[Any, ...]]:
    """The arrays, and the other leaves, each with None in the places of the rest."""
    pairs = [
        (x, None) if tracing.is_array(x) or isinstance(x, MXArray) else (None, x) for x in leaves
    ]
    return [x for x, _ in pairs], tuple(x for _, x in pairs)


def merge_leaves(arrays: list[Any], fixed: tuple[Any, ...]) -> list[Any]:
    return [other if x is None else x for x, other in zip(arrays, fixed, strict=True)]
