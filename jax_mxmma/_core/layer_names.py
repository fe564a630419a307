"""What the names and shapes of a model's weights say about its layers."""

import re
from collections.abc import Mapping, Sequence

# Gemma 4 wraps each projection in a module that holds it as `linear`.
_LEAF = re.compile(r"((?<=_proj)\.linear)?\.(weight|kernel)$")
_EXPERT = re.compile(r"((.*?\.)??)experts\.(\d+)?")
_INDEX = re.compile(r"(^|\.)\d")
_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)(\.(decoder|out_proj))?")
_TABLE = re.compile(r"(?!.*proj)(.*_)?(emb|embed(s|der|dings?)?|bias)(_.*)?|wte|wpe|shared")
_ROUTER = re.compile(r"(^|[._])router(\.|$)")
_GATE = re.compile(r"(.*?\.|)(\w*_)?gate(\.\w+)?")


def layer_of(name: str) -> str:
    """Such as `mlp.up_proj`, for `mlp.up_proj.weight`."""
    return _LEAF.sub("", name)


def module_of(name: str) -> str:
    """Such as `mlp`, for `mlp.up_proj.weight`. Servers join matrices only within a module."""
    return layer_of(name).rpartition(".")[0]


def experts_of(name: str) -> str | None:
    """The name of the set of experts that holds a layer or a tensor, if one does."""
    match = _EXPERT.match(name) if "experts." in name else None
    return match and f"{match[1]}experts"


def is_repeated(name: str) -> bool:
    """Whether a layer is in a numbered block."""
    return bool(_INDEX.search(name))


def find_roles(shapes: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """The weights under Hugging Face names that are an `embedding`, a `router` or a `head`."""
    counts: dict[str, int] = {}
    others = {}
    for name, shape in shapes.items():
        if experts_of(name) and (match := _EXPERT.match(name)):
            count = int(match[3]) + 1 if match[3] else shape[0] * (len(shape) == 3)
            counts[match[1]] = max(counts.get(match[1], 0), count)
        elif name.endswith(".weight"):
            others[name] = tuple(shape)

    roles = {name: role for name, x in others.items() if (role := _role(name, x, counts))}
    # Under any name, a head has the shape of its embedding.
    tables = {others[name] for name, role in roles.items() if role == "embedding"}
    for name, shape in others.items():
        if shape in tables and shape[0] > shape[-1] and not is_repeated(name):
            roles.setdefault(name, "head")
    return roles


def find_plain(shapes: Mapping[str, Sequence[int]]) -> set[str]:
    """The weights that servers may keep plain: by role, as convolutions, or outside the blocks."""
    roles = find_roles(shapes) | {x: "bias" for x in shapes if experts_of(x) and x.endswith("bias")}
    if "embedding" not in roles.values() or not any(map(is_repeated, shapes)):
        return {*roles}
    # In a language model these are few, such as the projector of images.
    outside = (x for x in shapes if not is_repeated(x) and not experts_of(x))
    return {*roles, *outside, *(x for x in shapes if "conv" in x and len(shapes[x]) > 2)}


def _role(name: str, shape: Sequence[int], counts: Mapping[str, int]) -> str | None:
    """`counts` has the number of experts under each module's name and its dot."""
    layer = name.removesuffix(".weight")
    last = layer.rstrip(".0123456789").rpartition(".")[2]
    if _HEAD.fullmatch(layer):
        return "head"
    if _TABLE.fullmatch(last):
        return "embedding"
    if len(shape) != 2:
        return None
    # A router is called one, or has a row for each of the experts beside it, or is their gate.
    parent, gate = layer[: layer.rfind(".") + 1], _GATE.fullmatch(layer)
    is_gate = gate and (gate[1] in counts or gate[1].endswith("moe."))
    return (
        "router" if _ROUTER.search(layer) or is_gate or counts.get(parent) == min(shape) else None
    )
