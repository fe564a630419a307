"""Traces a function of any arguments, and runs it through the interpreter."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jax_mxmma._core.names import parts_of_path
from jax_mxmma._interpreter.copies import Changes, is_whole
from jax_mxmma._interpreter.handler import Handler, Site
from jax_mxmma._interpreter.interpreter import evaluate
from jax_mxmma._interpreter.names import Leaf, holders
from jax_mxmma._interpreter.roles import of_arguments
from jax_mxmma._interpreter.scope import Scope
from jax_mxmma._interpreter.stored import RowForm
from jax_mxmma._interpreter.views import MustExpand, Value, View


def call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    handler: Handler,
    follow: Callable[[str, Any], Any] = lambda name, leaf: leaf,
    key: jax.Array | None = None,
) -> Any:
    """`fn(*args, **kwargs)`, with `handler` called at each use of a view.

    Leaves that are not arrays pass in and out as they are. What `fn` changes in its arguments is
    changed in the caller's.

    Args:
      follow: given a name and a leaf, returns a view or a value. A leaf may already be a view.
    """
    arguments = (_as_tree(fn), tuple(args), dict(kwargs))
    paths, _ = jax.tree.flatten_with_path(arguments, is_whole)
    positional = _argument_names(fn, len(args))
    names = [_name_of(path, positional) for path, _ in paths]
    leaves = [follow(name, leaf) for name, (_, leaf) in zip(names, paths, strict=True)]
    traced = {i: leaf for i, leaf in enumerate(leaves) if _is_traced(paths[i][0], leaf)}
    changes = []

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(traced, arrays, strict=True))
        own = Changes(arguments, [given.get(i, leaf) for i, leaf in enumerate(leaves)])
        changes.append(own)
        fn, args, kwargs = own.copy
        return own.collect(fn(*args, **kwargs))

    inputs = [x if isinstance(x, View) else jnp.asarray(x) for x in traced.values()]
    jaxpr = jax.make_jaxpr(flat)(
        *(handler.type_of(x) if isinstance(x, View) else x for x in inputs)
    )
    held = holders(arguments)
    described = [Leaf(names[i], held.get(paths[i][0])) for i in traced]
    roles, inputs = of_arguments(jaxpr, described), handler.arguments(jaxpr, inputs, described)
    site = Site(None, "", key=key)
    results = Scope(evaluate, handler, site, handler.sees_plain_products).run(jaxpr, inputs, roles)
    outputs = [_result(handler, site, *pair) for pair in zip(results, jaxpr.out_avals, strict=True)]
    handler.finish()
    return changes[0].repeat(outputs)


def _result(handler: Handler, site: Site, x: Value, aval: Any) -> Any:
    if not isinstance(x, View):
        return jnp.asarray(x)
    if not x.is_cache:
        return handler.result(site, x)
    try:
        return handler.store(x, RowForm.of(x, in_order=True), aval).array()
    except MustExpand as reason:
        return handler.expand(site, x, f"the function returns it, and {reason}")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Bound:
    """A method or a partial function, with what it is bound to as leaves."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(*self.args, *args, **self.keywords | kwargs)


def _as_tree(fn: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(fn, types.MethodType):
        return _Bound(fn.__func__, (fn.__self__,), {})
    if type(fn) is functools.partial:
        return _Bound(_as_tree(fn.func), fn.args, fn.keywords)
    return fn


def _argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()  # type: ignore[assignment]
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return names + [f"args.{i}" for i in range(len(names), count)]


def _name_of(path: KeyPath, names: Sequence[str]) -> str:
    """Such as `params.layers.0.kernel`, from a path into `(fn, args, kwargs)`."""
    parts = parts_of_path(path[1:])
    if path[0].idx == 0:
        parts = ["fn", *parts]
    elif path[0].idx == 1:
        parts[0] = names[path[1].idx]
    return ".".join(parts)


def _is_traced(path: KeyPath, leaf: object) -> bool:
    """NumPy masks and indices that the function is bound to stay concrete, as under `jit`."""
    if path[0].idx == 0 and isinstance(leaf, np.ndarray):
        return jnp.issubdtype(leaf.dtype, jnp.floating)
    return isinstance(leaf, View) or is_array(leaf)


def is_array(x: object) -> bool:
    if isinstance(x, np.ndarray):
        return x.dtype.kind not in "OSUMm"
    return isinstance(x, jax.Array) and not isinstance(x, jax.Ref)
