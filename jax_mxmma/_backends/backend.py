"""What a backend is: a lowering for each kind of problem that it knows."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jax_mxmma._core.problem import Problem, UnsupportedError

Arrays = dict[str, jax.Array]


def devices_of(platform: str) -> list[jax.Device]:
    """This process's own, and none if JAX has no such backend."""
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


class LeftToXlaError(Exception):
    """By design, plain JAX operations do this part of a backend's work. No warning is due."""


@dataclasses.dataclass(frozen=True)
class Lowering:
    """Turns one device's inputs into its outputs. It never sees an empty buffer.

    Attributes:
      fields: those that `function` heeds, with spaces between. A problem that sets any other is
        refused, so a new field is never silently ignored.
    """

    function: Callable[[Any, Arrays, Any], Arrays]
    fields: str


@dataclasses.dataclass(frozen=True)
class Backend:
    """A row of the table.

    Attributes:
      implementation: how a call asks for it.
      platform: the only one that it runs on, if any.
      is_default: whether a call that names no implementation tries it.
      warns: whether it gives its reason, once, when a call falls back from it.
      heeds_config: whether a call with a `config` raises instead of falling back.
    """

    name: str
    implementation: str
    platform: str | None
    lowerings: Mapping[type[Problem], Lowering]
    is_default: bool = True
    warns: bool = False
    heeds_config: bool = False

    def lacks(self, problem: Problem) -> str | None:
        """The kind of `problem` or one of its settings, if this backend does not know that."""
        if (lowering := self.lowerings.get(type(problem))) is None:
            return type(problem).__name__
        known = lowering.fields.split()
        return next((f"{x}={value}" for x, value in problem.settings() if x not in known), None)

    def lower(self, problem: Problem, buffers: Arrays, config: object) -> Arrays:
        if lacking := self.lacks(problem):
            raise UnsupportedError(f"{self.name} cannot do {lacking}")
        problem.check(buffers)
        return self.lowerings[type(problem)].function(problem, buffers, config)
