"""The names of the tensors in a tree or a file, and the patterns with which users pick them."""

import difflib
import fnmatch
from collections.abc import Collection, Iterable

from jax.tree_util import GetAttrKey, KeyPath, keystr


def parts_of_path(path: KeyPath) -> list[str]:
    """Such as `layers`, `0` and `kernel`. A Flax NNX variable's `value` is left out."""
    path = path[:-1] if path[-1:] == (GetAttrKey("value"),) else path
    return [keystr((key,), simple=True) for key in path]


def select(
    names: Collection[str], patterns: str | Iterable[str], argument: str, kind: str
) -> set[str]:
    """The names of a `kind` that equal or match the `patterns` that a user gave in `argument`."""
    if not isinstance(patterns, Iterable):
        raise TypeError(f"{argument} is {patterns!r}; expected names or patterns")
    chosen = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} holds {pattern!r}; expected names or patterns")
        if pattern in names:
            chosen.add(pattern)
        elif matches := [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
            chosen.update(matches)
        else:
            nearest = difflib.get_close_matches(pattern, names, cutoff=0)
            raise ValueError(
                f"{argument} holds {pattern!r}, which matches no {kind}; the nearest are {nearest}"
            )
    return chosen
