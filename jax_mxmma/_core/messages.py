"""Errors that say what came and what was expected."""

from collections.abc import Collection
from typing import Any


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected {either([repr(x) for x in choices])}")


def either(names: list[str]) -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} or {last}" if others else last
