"""Notices when a transformation adds or removes an axis behind an `MXArray`'s blocked one.

That axis is counted from the end, so that `scan` and `vmap` can strip or stack leading ones. Any
other change would leave the leaves valid, but with their axes misnamed.
"""

from typing import Any

from jax_mxmma._core.compat import BatchTracer


class Flattened(tuple[Any, ...]):
    """A pytree's static data, which also recalls the first leaf. That does not affect equality."""

    def recall(self, leaf: Any) -> "Flattened":
        self._identity, self._shape = id(leaf), tuple(getattr(leaf, "shape", ()))
        return self

    def disturbs(self, leaf: Any, behind: int) -> bool:
        """Whether `leaf` has gained or lost one of the `behind` axes that precede its last."""
        old, new = self._shape, tuple(getattr(leaf, "shape", ()))
        ahead = len(old) - 1 - behind
        if abs(len(old) - len(new)) != 1 or ahead < 0:
            return False
        if isinstance(leaf, BatchTracer) and id(leaf.val) == self._identity:
            return (leaf.batch_dim or 0) >= ahead  # Where sizes are equal, only this can tell.
        shorter, longer = sorted((old, new), key=len)
        places = [i for i in range(len(shorter)) if longer[:i] + longer[i + 1 :] == shorter]
        return bool(places) and places[0] >= ahead + (len(new) > len(old))
