"""Compiles a call, a loop or a branch that is met outside any transformation, and only once."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.core import Tracer
from jax.extend.core import jaxpr_as_fun

from jax_mxmma._interpreter.handler import Handler
from jax_mxmma._interpreter.scope import Scope, Values
from jax_mxmma._interpreter.views import View

# A handler has state, so the cache of compiled functions holds this one in its place.
_NO_HANDLER = Handler()


def compiled_once(rule: Callable[..., Values], scope: Scope, inputs: Values) -> Values:
    """`rule(scope, *inputs)`, which must follow from the scope's equation and the inputs alone."""
    site, handler = scope.site, scope.handler
    leaves, structure = jax.tree.flatten((site.key, [*inputs]))
    if handler.settings is None or any(isinstance(x, Tracer) for x in leaves):
        return rule(scope, *inputs)
    blank = dataclasses.replace(scope.at(eqn=None, key=None, permutation=None), handler=_NO_HANDLER)
    equation = site.eqn.primitive, *site.eqn.params.items()
    cached = _programs(equation, blank, handler.settings, structure, *map(jax.typeof, leaves))
    if not cached or not handler.repeats(cached[0]):
        # The views that come out as they went in bypass the program, so that none is copied.
        origins: dict[int, int] = {}

        def run(key: jax.Array | None, inputs: Values) -> list[Any]:
            results = rule(scope.at(key=key), *inputs)
            views = {id(x): i for i, x in enumerate(inputs) if isinstance(x, View)}
            origins.update((i, views[id(x)]) for i, x in enumerate(results) if id(x) in views)
            return [None if i in origins else x for i, x in enumerate(results)]

        first = len(handler.decisions)
        traced, shapes = jax.make_jaxpr(run, return_shape=True)(site.key, [*inputs])
        program = jax.jit(jaxpr_as_fun(traced))
        cached[:] = handler.decisions[first:], program, jax.tree.structure(shapes), origins
    _, program, out_structure, origins = cached
    results = out_structure.unflatten(program(*leaves))
    return [inputs[origins[i]] if i in origins else x for i, x in enumerate(results)]


@functools.lru_cache(64)
def _programs(*key: Hashable) -> list[Any]:
    """A place for a handler's decisions, the program that came of them, and its result's form."""
    return []
