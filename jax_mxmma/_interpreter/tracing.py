"""Traces a function of any arguments, and runs it through the interpreter."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, KeyPath, SequenceKey

from jax_mxmma._core.names import parts_of_path
from jax_mxmma._interpreter.handler import Handler, Site
from jax_mxmma._interpreter.interpreter import evaluate
from jax_mxmma._interpreter.roles import Role
from jax_mxmma._interpreter.scope import Scope
from jax_mxmma._interpreter.views import View
from jax_mxmma._ops.mxarray import MXArray


def call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    handler: Handler,
    follow: Callable[[str, Any], Any] = lambda name, leaf: leaf,
    key: jax.Array | None = None,
) -> Any:
    """`fn(*args, **kwargs)`, with `handler` called at each use of a view.

    Leaves that are not arrays pass in and out as they are.

    Args:
      follow: given a name and a leaf, returns a view or a value. A leaf may already be a view.
    """
    arguments = (_as_tree(fn), tuple(args), dict(kwargs))
    paths, _ = jax.tree.flatten_with_path(arguments, _is_whole)
    names = argument_names(fn, len(args))
    leaves = [follow(name_of(path, names), leaf) for path, leaf in paths]
    traced = {i: leaf for i, leaf in enumerate(leaves) if _is_traced(paths[i][0], leaf)}
    # What the trace finds besides arrays.
    static: list[Any] = []

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(traced, arrays, strict=True))
        own = rebuild(arguments, [given.get(i, leaf) for i, leaf in enumerate(leaves)])
        result, assigned = _call_and_watch(own)
        outputs, shape = jax.tree.flatten((result, [*assigned.values()]))
        fixed = {i: x for i, x in enumerate(outputs) if not isinstance(x, jax.Array)}
        static.extend([shape, [*assigned], fixed])
        return [x for x in outputs if isinstance(x, jax.Array)]

    inputs = [x if isinstance(x, View) else jnp.asarray(x) for x in traced.values()]
    jaxpr = jax.make_jaxpr(flat)(
        *(handler.type_of(x) if isinstance(x, View) else x for x in inputs)
    )
    roles = [Role.of_argument(name_of(paths[i][0], names), len(paths[i][0]) > 2) for i in traced]
    scope = Scope(evaluate, handler, Site(None, "", key=key), handler.sees_plain_products)
    arrays = (
        handler.result(scope.site, x) if isinstance(x, View) else jnp.asarray(x)
        for x in scope.run(jaxpr, inputs, roles)
    )
    shape, assigned, fixed = static
    result, values = shape.unflatten(
        [fixed[i] if i in fixed else next(arrays) for i in range(shape.num_leaves)]
    )
    for path, value in zip(assigned, values, strict=True):
        _assign(arguments, path, value, name_of(path, names))
    return result


def rebuild(tree: Any, leaves: Iterable[Any]) -> Any:
    """Copies `tree` with new leaves. An NNX variable that modules share takes its first leaves."""
    nodes, structure = jax.tree.flatten(tree, lambda x: _is_whole(x) or _is_variable(x))
    rest, variables = iter(leaves), dict[int, Any]()

    def copy(node: Any) -> Any:
        if not _is_variable(node):
            return next(rest)
        own = jax.tree.map(lambda _: next(rest), node, is_leaf=_is_whole)
        return variables.setdefault(id(node), own)

    return jax.tree.unflatten(structure, map(copy, nodes))


def _call_and_watch(arguments: Any) -> tuple[Any, dict[KeyPath, Any]]:
    """Calls the function, and finds the arrays that it set on its arguments, as NNX modules do."""
    before, again = _nodes(arguments), _nodes(arguments)
    # Some nodes make their children afresh whenever they are flattened.
    unsteady = {path for path in before if before[path] is not again[path]}

    def is_new(path: KeyPath, node: object) -> bool:
        return path not in unsteady and before.get(path) is not node

    fn, args, kwargs = arguments
    result = fn(*args, **kwargs)
    after, _ = jax.tree.flatten_with_path(arguments, is_new, is_leaf_takes_path=True)
    return result, {
        path: x for path, x in after if is_new(path, x) and any(map(is_array, jax.tree.leaves(x)))
    }


def _nodes(tree: Any) -> dict[KeyPath, Any]:
    """Every node of `tree`, leaf or not, by its path."""
    nodes = {}

    def visit(path: KeyPath, node: object) -> bool:
        nodes[path] = node
        return False

    jax.tree.flatten_with_path(tree, visit, is_leaf_takes_path=True)
    return nodes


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


def argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()  # type: ignore[assignment]
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return names + [f"args.{i}" for i in range(len(names), count)]


def name_of(path: KeyPath, names: Sequence[str]) -> str:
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


def _is_whole(x: object) -> bool:
    return isinstance(x, MXArray | View)


def _is_variable(x: object) -> bool:
    """Whether `x` is a Flax NNX variable."""
    return hasattr(type(x), "set_raw_value")


def is_array(x: object) -> bool:
    if isinstance(x, np.ndarray):
        return x.dtype.kind not in "OSUMm"
    return isinstance(x, jax.Array) and not isinstance(x, jax.Ref)


def _assign(tree: Any, path: KeyPath, value: Any, name: str) -> None:
    """Repeats on the caller's objects an assignment that the function made to its copies."""
    try:
        for key in path[:-1]:
            tree = getattr(tree, key.name) if isinstance(key, GetAttrKey) else tree[_item(key)]
        if _is_variable(tree):  # Its hooks have already run.
            tree.set_raw_value(value)
        elif isinstance(path[-1], GetAttrKey):
            setattr(tree, path[-1].name, value)
        elif isinstance(tree, list) and _item(path[-1]) == len(tree):
            tree.append(value)
        else:
            tree[_item(path[-1])] = value
    except (AttributeError, LookupError, TypeError) as error:
        raise TypeError(
            f"fn sets {name}, which cannot be set on the caller's object; expected fn to return "
            "what it adds to its arguments"
        ) from error


def _item(key: Any) -> Any:
    return key.idx if isinstance(key, SequenceKey) else key.key if isinstance(key, DictKey) else key
