"""Decides which of a model's arrays are quantised, in which format and along which axes."""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping
from types import EllipsisType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mxmma._calibration.runner import ModelRunner
from jax_mxmma._calibration.survey import Matrices, Survey
from jax_mxmma._core.formats import Format, scaled_format
from jax_mxmma._interpreter import names as naming
from jax_mxmma._interpreter.copies import is_whole, rebuild
from jax_mxmma._interpreter.handler import Site
from jax_mxmma._interpreter.views import View
from jax_mxmma._ops.mxarray import MXArray, split_blocked
from jax_mxmma._ops.quantize import quantize
from jax_mxmma._ops.tree import Match, find_weights, kept_plain, matching, named_leaves
from jax_mxmma._serving.serving import WIDE_DTYPES, Serving

Formats = str | Mapping[str, str | None]
_WAY_ROUND = " (match or format can name it in full)"


class SelectedWeight(NamedTuple):
    """An array to quantise, and every position that it has among the leaves."""

    positions: list[int]
    matrices: Matrices
    format: Format


class Selection:
    """Reads `params` at once, and `fn` when `decide` is called.

    Attributes:
      weights: under the first name of each.
      left_alone: the reason for each other array.
    """

    def __init__(self, params: Any, format: Formats, match: Match | EllipsisType) -> None:
        self._params, (self._names, self.leaves, _) = params, named_leaves(params)
        # What modules share is one weight, and goes by its first name.
        self._owners = jax.tree.leaves(rebuild(params, self._names))
        found = find_weights("params", self._names, self.leaves)
        self._positions = {x: i for x, i in found.items() if self._owners[i] == x}
        self._plain, match = (kept_plain(params), "*") if match is ... else (set(), match)
        patterns = _listed(match)
        arrays = {name: self.leaves[i] for name, i in self._positions.items()}
        self._formats, self._reasons = _choose_formats(arrays, format, patterns)
        self._named = {*(format if isinstance(format, Mapping) else ())}
        self._named |= {*(() if callable(patterns) else patterns)}
        self.weights: dict[str, SelectedWeight] = {}
        self.may_mask = False

    @property
    def left_alone(self) -> dict[str, str]:
        taken = {i for weight in self.weights.values() for i in weight.positions}
        return {
            name: self._reasons.get(name) or _why_no_weight(leaf)
            for i, (name, leaf) in enumerate(zip(self._names, self.leaves, strict=True))
            if name == self._owners[i] and i not in taken
            if isinstance(leaf, jax.Array | np.ndarray | MXArray)
        }

    @property
    def followed(self) -> dict[int, str]:
        return {i: name for name, weight in self.weights.items() for i in weight.positions}

    def decide(self, fn: Callable[..., Any], batch: Any) -> None:
        pairs = zip(self._names, self.leaves, strict=True)
        survey = self._survey({name: x for name, x in pairs if isinstance(x, MXArray)})
        every = {i: name for name, i in self._positions.items() if self.leaves[i].size}
        self.may_mask = ModelRunner(fn, self._params, self.leaves, every, survey).trace(batch)

        held = naming.holders(self._params)
        paths = [path for path, _ in jax.tree.flatten_with_path(self._params, is_whole)[0]]
        tied = collections.defaultdict(list)
        for name, i in self._positions.items():
            leaf = naming.Leaf(name, held.get(paths[i]))
            if name not in self._formats:
                continue
            if doubt := self._doubt(leaf, survey):
                self._reasons[name] = doubt
            else:
                tied[id(self.leaves[i]), self._formats[name]].append(leaf)
        for group in tied.values():
            self._consider(group, survey)
        self._rehearse(fn, batch)

    def trained(self, name: str) -> MXArray | None:
        """That weight in its `joined_shape`, if training has settled how it is rounded."""
        return None

    def _survey(self, packed: Mapping[str, MXArray]) -> Survey:
        return Survey(packed)

    def _doubt(self, leaf: naming.Leaf, survey: Survey) -> str | None:
        doubt = leaf.why_exact or survey.doubts.get(leaf.name)
        doubt = "servers keep it plain" if leaf.name in self._plain else doubt
        return doubt + _WAY_ROUND if doubt and leaf.name not in self._named else None

    def _consider(self, tied: list[naming.Leaf], survey: Survey) -> None:
        names = [x.name for x in tied]
        positions, format = [self._positions[x] for x in names], self._formats[names[0]]
        verdict = survey.verdict(names)
        if isinstance(verdict, Matrices):
            is_embedding = any(x.is_embedding and x.name in survey.read_by_data for x in tied)
            if not (verdict.is_multiplied or is_embedding) and self._named.isdisjoint(names):
                verdict = "it is only looked up, and is no embedding of tokens" + _WAY_ROUND
            else:
                verdict = _obstacle(self.leaves[positions[0]], verdict, format) or verdict
        if isinstance(verdict, str):
            self._reasons |= dict.fromkeys(names, verdict)
        else:
            self.weights[names[0]] = SelectedWeight(positions, verdict, format)

    def _rehearse(self, fn: Callable[..., Any], batch: Any) -> None:
        """Traces the model as it will be served, and gives up any weight that is expanded."""
        while self.weights:
            leaves, rehearsal = [*self.leaves], _Rehearsal()
            for positions, matrices, format in self.weights.values():
                for i in positions:
                    leaves[i] = _outline(leaves[i], matrices, format)
            ModelRunner(fn, self._params, leaves, self.followed, rehearsal).trace(batch)
            if not rehearsal.expanded:
                return
            for name, reason in rehearsal.expanded.items():
                positions = self.weights.pop(name).positions
                self._reasons |= {self._names[i]: reason for i in positions}


class _Rehearsal(Serving):
    def __init__(self) -> None:
        super().__init__(None)
        self.expanded: dict[str, str] = {}

    def expand(self, site: Site, w: View, reason: str) -> jax.Array:
        place = f", at {site.line}" if site.eqn else ""
        self.expanded.setdefault(w.name, f"serving would expand it: {reason}{place}")
        return self.values(w)

    def _warn(self, category: type[Warning], site: Site, w: View, text: str) -> None:
        """Serving gives its own warnings."""


def _outline(leaf: Any, matrices: Matrices, format: Format) -> MXArray:
    """The shapes and shardings that `leaf` will have once it is quantised."""
    q = _shapes(matrices, format, jax.dtypes.canonicalize_dtype(leaf.dtype))
    if not isinstance(getattr(leaf, "sharding", None), jax.NamedSharding):
        return q
    return jax.tree.map(lambda x, own: x.update(sharding=own), q, q.shardings(leaf.sharding))


@functools.lru_cache(256)
def _shapes(matrices: Matrices, format: Format, dtype: np.dtype[Any]) -> MXArray:
    whole = jax.ShapeDtypeStruct(matrices.joined_shape, dtype)
    q = jax.eval_shape(lambda x: quantize(x, format.name, axis=matrices.blocked[0]), whole)
    return split_blocked(q, matrices.sizes(matrices.blocked))


def _listed(match: Any) -> Any:
    """Patterns that can be read twice. Anything else is left for `matching`."""
    if callable(match) or not isinstance(match, Iterable):
        return match
    return [match] if isinstance(match, str) else [*match]


def _choose_formats(
    weights: Mapping[str, Any], format: Formats, match: Match
) -> tuple[dict[str, Format], dict[str, str]]:
    """The format of each weight that has one, and for the others why not."""
    rules: dict[str, Format | None]
    if isinstance(format, Mapping):
        rules = {
            pattern: None if name is None else scaled_format(name, f"format[{pattern!r}]")
            for pattern, name in format.items()
        }
    else:
        rules = {"*": scaled_format(format)}
    if not weights:
        raise ValueError("params has no float array of two or more dimensions; expected weights")
    matched, chosen = matching(weights, match), dict[str, Format | None]()
    for pattern, own in rules.items():
        chosen = dict.fromkeys(matching(weights, [pattern], "format"), own) | chosen
    formats = {
        name: own.for_values(weights[name].dtype) for name in matched if (own := chosen.get(name))
    }
    reasons = {
        name: "format gives it none" if name in matched else "match leaves it out"
        for name in weights.keys() - formats.keys()
    }
    return formats, reasons


def _obstacle(leaf: Any, matrices: Matrices, format: Format) -> str | None:
    if jax.dtypes.canonicalize_dtype(leaf.dtype) not in WIDE_DTYPES:
        return f"it is {leaf.dtype}"
    k = matrices.length
    packed = sum(x.columns(format.stored_length(k)) * x.dtype.itemsize for x in format.parts)
    if packed >= k * leaf.dtype.itemsize:
        return f"rows of {k} elements are no smaller in {format}"
    return None if _is_finite(leaf) else "it holds NaN or infinity"


@jax.jit
def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


def _why_no_weight(leaf: Any) -> str:
    if isinstance(leaf, MXArray):
        return "it is already quantised"
    return "it has fewer than two dimensions" if leaf.ndim < 2 else f"it is {leaf.dtype}"
