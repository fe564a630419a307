"""What the names and holders of a function's arrays say of them: weights, inputs, or neither."""

import collections
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import KeyPath

from jax_mxmma._interpreter.copies import is_variable, is_whole


def _words(pattern: str, end: str = r"(\d|[._]|$)") -> re.Pattern[str]:
    return re.compile(rf"(^|[._])({pattern}){end}", re.IGNORECASE)


_WEIGHT = _words(r"w.?|weights?|kernels?|embed\w*|params?|model|self|fn")
_OWN_WEIGHT = _words(r"w.?|weights?|kernels?|embed\w*", end=r"\d*$")
_INPUT = _words("xs?|inputs?|batch|data|images?")
_ADAPTER = _words(r"lora[ab]?|adapters?")
_STATE = _words("cache|buffers?|constants|batch_stats", end=r"(\.|$)")
_BUFFER = _words("masks?|cos|sin|cosines|sines|freqs?|cached", end=r"\d*$")
_EMBEDDING = _words(r"\w*emb\w*|wte|tok\w*|vocab\w*|tables?|shared", end="")
_POSITIONAL = _words(r"pos|position\w*|wpe|pe|rope|rotary|cos|sin|sinusoid\w*|freqs?")
_CACHE = re.compile(r"cache|(^|[._])past([._]|$)", re.IGNORECASE)
_KEYS_OR_VALUES = re.compile(r"(k|v|kv|key|value)s?", re.IGNORECASE)
_PARAMETER = _words(r"w.?|weights?|kernels?|embed\w*|params?|tables?")

# How doubtful it is that an array is a weight. `OUTDONE` is for one that nothing marks as a weight,
# where another argument looks more like the weights.
NEVER, NAMED, IN_TREE, BARE, OUTDONE, INPUT = range(-1, 5)


class Leaf(NamedTuple):
    """An array among the arguments.

    Attributes:
      name: such as `params.up.kernel`.
      holder: the class of the NNX variable that holds it, if any.
    """

    name: str
    holder: type | None

    @property
    def argument(self) -> str:
        return self.name.partition(".")[0]

    @property
    def why_exact(self) -> str | None:
        """Why it is not rounded by default, whatever is done with it."""
        classes = self._classes or ["Param"]
        if "LoRAParam" in classes or _ADAPTER.search(self.name):
            return "it is an adapter"
        if "Param" not in classes and not _OWN_WEIGHT.search(self.name):
            return f"it is a {classes[0]}, and no Param"
        if _STATE.search(self.name) or _BUFFER.search(self.name):
            return "it is named like a mask, a cache or a fixed table"
        return None

    @property
    def is_embedding(self) -> bool:
        """Whether a table that is only looked up is named like one of learnt tokens."""
        is_named = not self.name or _EMBEDDING.search(self.name) or _OWN_WEIGHT.search(self.name)
        return bool(self.holder or is_named) and not _POSITIONAL.search(self.name)

    def is_cache(self, rank: int) -> bool | None:
        """None if neither its name nor its holder says."""
        if "Param" in self._classes or _OWN_WEIGHT.search(self.name):
            return False
        if "Cache" in self._classes or _CACHE.search(self.name):
            return True
        if _PARAMETER.search(self.name):
            return False
        return True if rank > 2 and _KEYS_OR_VALUES.fullmatch(self.argument) else None

    @property
    def _classes(self) -> list[str]:
        return [x.__name__ for x in self.holder.__mro__] if self.holder else []


def holders(tree: Any) -> dict[KeyPath, type]:
    """The class of each NNX variable in `tree`, under the path of its value."""
    paths, _ = jax.tree.flatten_with_path(tree, lambda x: is_whole(x) or is_variable(x))
    value = jax.tree_util.GetAttrKey("value")
    return {(*path, value): type(x) for path, x in paths if is_variable(x)}


def doubts(leaves: Sequence[Leaf], ranks: Sequence[int]) -> list[int]:
    """The doubt of each array, from its own name and from those of the other arguments."""
    has_input = any(_INPUT.match(x.name) for x in leaves)
    own = [_doubt(x, rank, has_input) for x, rank in zip(leaves, ranks, strict=True)]
    best: dict[str, int] = collections.defaultdict(lambda: INPUT)
    for leaf, doubt in zip(leaves, own, strict=True):
        if doubt != NEVER:
            best[leaf.argument] = min(best[leaf.argument], doubt)
    has_named_tree = any(best[x.argument] == NAMED and "." in x.name for x in leaves)
    limit = NAMED if has_named_tree else max(min(best.values(), default=BARE), IN_TREE)
    return [
        doubt if doubt == NEVER or best[leaf.argument] <= limit else max(doubt, OUTDONE)
        for leaf, doubt in zip(leaves, own, strict=True)
    ]


def _doubt(leaf: Leaf, rank: int, has_input: bool) -> int:
    """Unless some argument is named like an input, a tree may hold it, as in `state.x`."""
    name, is_named = leaf.name, _WEIGHT.search(leaf.name)
    if leaf.why_exact:
        return NEVER
    is_held = not (has_input or is_named) and _INPUT.fullmatch(name.rpartition(".")[2])
    if _INPUT.match(name) or is_held:
        return INPUT
    return NEVER if rank < 2 else NAMED if is_named else IN_TREE if "." in name else BARE
