"""Which tensors of a checkpoint to quantise, and which to hold together, from names and shapes."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax_mxmma._checkpoints.companions import ACTIVATION_SCALES
from jax_mxmma._checkpoints.exporting.checking import has_short_blocks
from jax_mxmma._checkpoints.exporting.layers import is_conv1d
from jax_mxmma._checkpoints.tensors import Pending
from jax_mxmma._core.formats import WIDE_FLOATS, Format
from jax_mxmma._core.layer_names import experts_of, find_roles, is_repeated, module_of
from jax_mxmma._core.names import select

_ACTIVATION_SCALE = re.compile(rf"(.*)\.({ACTIVATION_SCALES})")
_NORM = re.compile(r"(norm\w*|(^|[._])ln(_\w+|\d*))\.weight$", re.IGNORECASE)
_FUSED_STACK = re.compile(r"(.*experts)\.(gate_up|down)_proj")
UNMATCHED = "--match leaves it out"
_ROLES = {"embedding": "an embedding", "router": "a router", "head": "the head"}


class ConversionPlan(NamedTuple):
    axes: dict[str, int]
    """The axis of the inputs of each weight that is to be quantised."""
    left_alone: dict[str, str]
    """For each other tensor of two or more dimensions, the reason."""
    roles: dict[str, str]


def without_activation_scales(items: Mapping[str, Pending]) -> dict[str, Pending]:
    """Those of a quantised source belong to the config that is being replaced."""
    packed = [name for name, x in items.items() if x.format]
    homes = {home for name in packed for home in (name.removesuffix(".weight"), module_of(name))}
    return {
        name: x
        for name, x in items.items()
        if not ((found := _ACTIVATION_SCALE.fullmatch(name)) and found[1] in homes)
    }


def plan(
    items: Mapping[str, Pending],
    format: Format,
    config: Mapping[str, Any],
    match: Sequence[str],
    linear: set[str],
) -> ConversionPlan:
    """A pattern of `match` narrows the usual choice, and a name in full may add to it."""
    shapes = {name: x.shape for name, x in items.items() if len(x.shape) >= 2}
    roles = {name: role for name, role in find_roles(shapes).items() if name not in linear}
    matched = select(shapes, match, "--match", "weight") if match else shapes
    model_type = config.get("model_type")

    def objection(name: str, axis: int | None) -> str | None:
        if name in roles and not (roles[name] == "head" and name in match):
            return f"it is {_ROLES[roles[name]]}"
        if axis is None or _NORM.search(name) or is_conv1d(name, model_type):
            return "it is no weight of a linear layer"
        if name not in matched:
            return UNMATCHED
        if not (is_repeated(name) or experts_of(name) or name in match or name in linear):
            return "it lies outside the blocks"
        if model_type == "gpt_oss" and not experts_of(name):
            return "gpt-oss's layout holds only quantised experts"
        if has_short_blocks(format, shapes[name][axis]):
            return f"its inputs are no multiple of {format.block}"
        return None

    axes = {name: _input_axis(name, items) for name in shapes}
    left = {name: why for name, axis in axes.items() if (why := objection(name, axis))}
    # One kernel takes all of a layer's experts.
    spoilt = {experts_of(name): why for name, why in left.items() if axes[name] and name in matched}
    for name in shapes:
        if (experts := experts_of(name)) in spoilt and experts:
            left.setdefault(name, f"of another of its experts' matrices, {spoilt[experts]}")
    return ConversionPlan(
        {name: x for name, x in axes.items() if x and name not in left}, left, roles
    )


def parts(names: Sequence[str], roles: Mapping[str, str]) -> list[list[list[str]]]:
    """The names by module, and the modules in the parts that an export must see together."""
    found: dict[str, dict[str, list[str]]] = collections.defaultdict(dict)
    for name in names:
        module = module_of(name.rpartition(".")[0] + ".weight")
        # A head may be tied to an embedding, and is then compared with it.
        is_table = roles.get(name) in ("embedding", "head")
        part = "" if is_table else experts_of(name) or module
        found[part].setdefault(module, []).append(name)
    return [[*modules.values()] for modules in found.values()]


def _input_axis(name: str, items: Mapping[str, Pending]) -> int | None:
    """Counted from the end. None if the tensor is no matrix of a layer, nor a stack of experts'."""
    item = items[name]
    if 0 in item.shape or not (
        item.format or item.leaves[0].dtype in [x.dtype for x in WIDE_FLOATS]
    ):
        return None
    if name.endswith(".weight"):
        return -1 if len(item.shape) == 2 or (len(item.shape) == 3 and experts_of(name)) else None
    if not (found := _FUSED_STACK.fullmatch(name)):
        return None
    # Models store these either way round, and only one way fits both stacks' sizes.
    stacks = [items.get(f"{found[1]}.{x}_proj") for x in ("gate_up", "down")]
    if len(sizes := [n for x in stacks if x and len(x.shape) == 3 for n in x.shape[1:]]) != 4:
        return None
    a, b, c, d = sizes
    return -1 if (a, b) == (2 * d, c) else -2 if (a, b) == (d, 2 * c) else None
