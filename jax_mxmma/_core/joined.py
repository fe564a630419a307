"""Which matrices a server may join into one product.

It joins those of one module that read the same input. A checkpoint does not show inputs, so all of
one width count as joined, unless their names are known to say otherwise.
"""

import collections
import re
from collections.abc import Collection, Mapping

from jax_mxmma._core.layer_names import layer_of

# Sets that are joined to no other set here, under the names that servers give them.
_KNOWN = {
    ("qkv_proj", "qkv"): ("q_proj", "k_proj", "v_proj", "query", "key", "value", "wq", "wk", "wv"),
    ("gate_up_proj", "w13"): ("gate_proj", "up_proj", "w1", "w3"),
    ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"): ("q_a_proj", "kv_a_proj_with_mqa"),
    ("fused_wqa_wkv",): ("wq_a", "wkv_a_with_mqa", "wkv"),
    ("in_proj_qkvz",): ("in_proj_qkv", "in_proj_z"),
    ("in_proj_ba",): ("in_proj_b", "in_proj_a"),
}
_JOINED_NAMES = {part: names for names, parts in _KNOWN.items() for part in parts}
# These read what their module has computed, are no products, or were stored already joined.
_ALONE = re.compile(
    r"(o|out|down|c|q_b|kv_b)_proj|w(o|q_b|kv_b)|(linear_?|fc)2|linear_fc2|dense|proj|\w*norm|"
    + "|".join(name for names in _KNOWN for name in names)
)


def find_sets(widths: Mapping[str, int], alone: Collection[str]) -> list[list[str]]:
    """The layers, in sets that may each become one matrix. `widths` has the sizes of inputs."""
    sets: dict[object, list[str]] = collections.defaultdict(list)
    rest, unknown = [], set()
    for layer, width in widths.items():
        module, name = split(layer)
        # `w2` is the output beside a `w3`, and an input without one.
        is_output = _ALONE.fullmatch(name) or (name == "w2" and f"{layer[:-1]}3" in widths)
        # The layers at the top of a model, and those of a list, follow each other.
        is_known, is_in_line = name in _JOINED_NAMES, not module or name.isdigit()
        if is_output or layer in alone or (is_in_line and not is_known):
            sets[layer].append(layer)
            continue
        rest.append((layer, module, name))
        if not is_known:
            unknown.add((module, width))
    for layer, module, name in rest:
        key = module, widths[layer]
        sets[key if key in unknown else (module, _JOINED_NAMES[name])].append(layer)
    return [*sets.values()]


def split(layer: str) -> tuple[str, str]:
    """A layer's module, and its name there."""
    module, _, name = layer_of(f"{layer}.weight").rpartition(".")
    return module, name


def joined_names(layer: str) -> tuple[str, ...]:
    """What servers are known to call the matrix that holds `layer`."""
    return _JOINED_NAMES.get(split(layer)[1], ())


def way_round(layers: list[str]) -> str:
    """The end of an error about a set."""
    doubtful = [layer for layer in layers if not joined_names(layer)]
    if not doubtful:
        return ""
    return f". If no server joins it to the others, pass linear={f'{doubtful[0]}.weight'!r}"
