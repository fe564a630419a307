"""Carries caches out of branches and from turn to turn of a loop, while they are packed."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, cast

from jax.core import ShapedArray

from jax_mxmma._interpreter.roles import Atom
from jax_mxmma._interpreter.scope import Scope, Values
from jax_mxmma._interpreter.stored import RowForm, is_cache, opened
from jax_mxmma._interpreter.views import MustExpand, Value


class _UnpackedError(Exception):
    """A value that was packed at one exit is not at another."""


class Exits:
    """The places whose results must agree: the branches of a `cond`, or a loop's start and turn."""

    def __init__(self, scope: Scope, variables: Sequence[Atom]) -> None:
        self._scope, self._variables = scope, variables
        # The form that each value had at the first exit, or None if it is to be plain.
        self._forms: dict[int, RowForm | None] = {}

    def leave(self, values: Values, reason: str) -> list[Any]:
        """`values` with each cache stored, and any other view expanded."""
        return [self._leave(i, x, reason) for i, x in enumerate(values)]

    def run(self, trace: Callable[[], Sequence[Any]]) -> list[Value]:
        """Calls `trace` again, with that cache expanded, whenever the exits disagree about one."""
        while True:
            with contextlib.suppress(_UnpackedError):
                return opened(trace())

    def _leave(self, i: int, x: Any, reason: str) -> Any:
        variable, form = self._variables[i], self._forms.get(i)
        if is_cache(x) and (form or i not in self._forms):
            try:
                aval = cast(ShapedArray, variable.aval)
                stored = self._scope.handler.store(x, form or RowForm.of(x), aval)
            except MustExpand as why:
                reason = f"{reason}, and {why}"
            else:
                self._forms[i] = stored.form
                return stored
        self._forms[i] = None
        if form:
            raise _UnpackedError
        return self._scope.plain([x], [variable], reason)[0]
