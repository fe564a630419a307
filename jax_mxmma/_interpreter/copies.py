"""A traced function runs on copies of its arguments. Its changes are repeated on the originals."""

import collections
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer

from jax_mxmma._interpreter.views import View
from jax_mxmma._ops.mxarray import MXArray

_SCALARS = (bool, int, float, complex, str, bytes, types.NoneType)
# Nothing inside these is the state of an argument.
_CLOSED = (*_SCALARS, type, types.ModuleType, types.FunctionType, np.ndarray, np.generic)
_CLOSED += (jax.Array, Tracer, MXArray, View)  # type: ignore[assignment]
_MISSING = object()

# Gives the caller's counterpart of a value, once the traced function's outputs are known.
_Later = Callable[[], Any]


def is_whole(x: object) -> bool:
    """Whether `x` counts as one leaf, though it is a pytree."""
    return isinstance(x, MXArray | View)


def is_variable(x: object) -> bool:
    """Whether `x` is a Flax NNX variable."""
    return hasattr(type(x), "set_raw_value")


def rebuild(tree: Any, leaves: Iterable[Any], made: dict[int, Any] | None = None) -> Any:
    """Copies `tree` with new leaves. A node that is shared stays so, and takes its first leaves.

    `made` gets each node and its copy.
    """
    rest, copies = iter(leaves), {} if made is None else made

    def copy(node: Any) -> Any:
        if is_whole(node) or not (opened := _opened(node)):
            return next(rest)
        children, join = opened
        return copies.setdefault(id(node), (node, join([*map(copy, children)])))[1]

    return copy(tree)


def _opened(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The children of a pytree's node, and how to make another. None for a leaf."""
    if not jax.tree_util.is_tree_node(type(node)):
        return None
    visits = itertools.count()
    structure: Any
    children, structure = jax.tree.flatten(node, lambda _: next(visits) > 0)
    if type(node) not in (dict, collections.defaultdict):
        return children, structure.unflatten
    keys = [*node]

    def join(children: list[Any]) -> Any:
        new = structure.unflatten(children)
        new.update({key: new.pop(key) for key in keys})  # JAX has sorted them.
        return new

    return children, join


class _State(NamedTuple):
    """What an object holds. A sequence's items are under their positions."""

    items: dict[Any, Any]
    attributes: dict[str, Any]

    @staticmethod
    def of(x: Any) -> "_State":
        items: dict[Any, Any] = {}
        if isinstance(x, dict):
            items = dict(x.items())
        elif isinstance(x, list | tuple | collections.deque | set):
            items = dict(enumerate(tuple(x)))
        state: Any = object.__getstate__(x)
        own, slots = state if isinstance(state, tuple) else (state, {})
        return _State(items, {**(own or {}), **slots})


class _Watched(NamedTuple):
    own: Any
    before: _State
    original: Any


class Changes:
    """Finds what a function has done to `copy`, and repeats that on the original `tree`.

    It compares attributes and items, and so sees what no pytree shows: counters, removed entries,
    and arrays that were set on objects which are not pytrees.
    """

    def __init__(self, tree: Any, leaves: Sequence[Any]) -> None:
        made: dict[int, Any] = {}
        self.copy = rebuild(tree, leaves, made)
        self._watched: dict[int, _Watched] = {}
        for leaf in leaves:
            self._watch(leaf, leaf)
        self._watch(self.copy, tree)
        for original, own in made.values():  # Some nodes keep their children out of sight.
            self._watch(own, original)
        self._edits: list[Callable[[], None]] = []
        self._outputs: Sequence[Any] = ()

    def collect(self, result: Any) -> list[jax.Array]:
        """The traced values in the function's `result`, and in what it has changed."""
        self._tracers: list[Any] = []
        self._known: dict[int, tuple[Any, _Later | None]] = {}
        self._result = self._later(result) or _always(result)
        for watched in self._watched.values():
            self._compare(*watched)
        tracers = self._tracers
        del self.copy, self._watched, self._known, self._tracers  # No tracer outlives its trace.
        return tracers

    def repeat(self, outputs: Sequence[Any]) -> Any:
        """Makes the changes and gives the result, with `outputs` for the traced values."""
        self._outputs = outputs
        for edit in self._edits:
            edit()
        return self._result()

    def _watch(self, own: Any, original: Any) -> None:
        waiting = [(own, original)]
        while waiting:
            own, original = waiting.pop()
            if isinstance(own, _CLOSED) or id(own) in self._watched:
                continue
            before = _State.of(own)
            theirs = before if own is original else _State.of(original)
            if type(own) is not type(original) or before.items.keys() != theirs.items.keys():
                original, theirs = _MISSING, _State({}, {})
            self._watched[id(own)] = _Watched(own, before, original)
            for held, others in zip(before, theirs, strict=True):
                waiting += [
                    (x, others.get(key, _MISSING))
                    for key, x in held.items()
                    if not isinstance(x, _CLOSED)
                ]

    def _later(self, x: Any) -> _Later | None:
        """None if the caller can have `x` itself."""
        if id(x) in self._watched:
            original = self._watched[id(x)].original
            if original is not _MISSING:
                return None if original is x else _always(original)
        if id(x) not in self._known:
            self._known[id(x)] = x, None
            self._known[id(x)] = x, self._of_new(x)
        return self._known[id(x)][1]

    def _of_new(self, x: Any) -> _Later | None:
        if isinstance(x, Tracer):
            position = len(self._tracers)
            self._tracers.append(x)
            return lambda: self._outputs[position]
        if opened := _opened(x):
            children, join = opened
            found = [*map(self._later, children)]
            # A variable belongs to the trace that made it.
            if not any(found) and not is_variable(x):
                return None
            parts = [f or _always(child) for f, child in zip(found, children, strict=True)]
            return functools.cache(lambda: join([part() for part in parts]))
        if not isinstance(x, _CLOSED):
            self._compare(x, _State({}, {}), x)
        return None

    def _compare(self, own: Any, before: _State, original: Any) -> None:
        after = _State.of(own)
        for write, old, new in zip((_set_items, _set_attributes), before, after, strict=True):
            if [*old] == [*new] and all(new[key] is x for key, x in old.items()):
                continue
            changed = [key for key, x in new.items() if old.get(key, _MISSING) is not x]
            found = {key: self._later(new[key]) for key in changed}
            if own is original and not any(found.values()):
                continue
            if original is _MISSING or (own is not original and _is_reset(before, after, original)):
                raise TypeError(
                    f"fn changes {[*changed] or 'the contents'} of a {type(own).__name__}, which "
                    "flattening it as a pytree does not preserve; expected state to be among a "
                    "pytree's children or static data"
                )
            values = {key: found[key] or _always(new[key]) for key in changed}
            self._edits.append(functools.partial(write, original, [*old], [*new], values))


def _always(x: Any) -> _Later:
    return lambda: x


def _is_reset(before: _State, after: _State, original: Any) -> bool:
    """Whether a number or text was changed that the copy did not get from the original."""
    return any(
        isinstance(x, _SCALARS) and new.get(key) is not x and repr(theirs.get(key, x)) != repr(x)
        for old, new, theirs in zip(before, after, _State.of(original), strict=True)
        for key, x in old.items()
    )


def _set_items(target: Any, old: list[Any], new: list[Any], values: dict[Any, _Later]) -> None:
    kept = _State.of(target).items
    items = {key: values[key]() if key in values else kept[key] for key in new}
    target.clear()
    if isinstance(target, dict):
        for key, x in items.items():
            target[key] = x
    else:
        (target.update if isinstance(target, set) else target.extend)(items.values())


def _set_attributes(target: Any, old: list[str], new: list[str], values: dict[str, _Later]) -> None:
    if is_variable(target):
        target.set_raw_value(target.get_raw_value())  # It raises if another trace owns it.
    # Any hooks have already run, on the copy.
    for name in {*old} - {*new}:
        object.__delattr__(target, name)
    for name, value in values.items():
        object.__setattr__(target, name, value())
