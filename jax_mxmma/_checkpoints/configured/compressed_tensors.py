"""compressed-tensors: the config has groups of layers, each with its own scheme."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from jax_mxmma._checkpoints.configs import Config
from jax_mxmma._checkpoints.configured import compressed_integers
from jax_mxmma._checkpoints.configured.weight import Weight
from jax_mxmma._checkpoints.fp8 import ROW, TENSOR, Block
from jax_mxmma._checkpoints.tensors import Pending

_FORMATS = {
    "mxfp4-pack-quantized": "mxfp4",
    "mxfp6-pack-quantized": "mxfp6_e2m3",
    "mxfp8-quantized": "mxfp8_e4m3",
    "nvfp4-pack-quantized": "nvfp4",
}
_MIXED = "mixed-precision"
# These leave the format to the group's own settings: its bits and group size, for FP4.
_GENERAL = ("float-quantized", "naive-quantized", _MIXED)
_INTEGERS = (compressed_integers.PACKED, compressed_integers.BYTES)
_FP4 = {(4, 16): "nvfp4", (4, 32): "mxfp4"}
# A transform here is folded into the weights, or cancels between queries and keys.
_HARMLESS_LOCATIONS = ("weight_input", "weight_output", "q_attn", "k_cache")


def candidates(weight: Weight) -> Iterator[Callable[[], Pending]]:
    fields = weight.config.fields
    for transform in (fields.get("transform_config") or {}).get("config_groups", {}).values():
        for use in transform["apply"]:
            if use["location"] not in _HARMLESS_LOCATIONS and _may_target(use, weight.layer):
                raise weight.unsupported(
                    f"with its {use['location']} rotated at run time (transform_config)"
                )

    overall = fields.get("format") or _MIXED
    overall = _MIXED if isinstance(overall, list) else overall
    groups = {k: g for k, g in (fields.get("config_groups") or {}).items() if g.get("weights")}
    schemes = {key: group.get("format") or overall for key, group in groups.items()}
    if not groups:
        yield functools.partial(_check, weight, overall, {})
    elif overall not in (_MIXED, *schemes.values()):
        raise weight.unsupported(f"in {overall!r} overall but {schemes} in its groups")

    # Groups may pick layers by Python class, which a checkpoint does not record. Where a weight
    # has the types and shapes of two groups it has the same values in both, so names only rank.
    # But integers that have lost their zero points look symmetric, so for those a name decides.
    named = [key for key in groups if _matcher(weight.config, key)(weight.layer)]
    others = [key for key in groups if key not in named]
    if any(groups[key]["weights"].get("type") == "int" for key in named):
        others = [key for key in others if groups[key]["weights"].get("type") != "int"]
    for key in (*named, *others):
        yield functools.partial(_check, weight, schemes[key], groups[key]["weights"])


def _may_target(use: dict[str, Any], layer: str) -> bool:
    """Whether a transform may be on a layer. A class, such as `Linear`, may be any layer's."""

    def listed(key: str) -> list[str]:
        return [use[key]] if isinstance(use.get(key), str) else use.get(key) or []

    def matches(name: str) -> bool:
        try:
            return name == layer or (name.startswith("re:") and bool(re.match(name[3:], layer)))
        except re.error as error:
            raise ValueError(f"{name!r} is no regular expression") from error

    targets = listed("targets") or ["Linear"]
    is_target = any(matches(name) or name.isidentifier() for name in targets)
    return is_target and not any(map(matches, listed("ignore")))


@functools.lru_cache(16)
def _matcher(config: Config, group: str) -> Callable[[str], bool]:
    """A test of whether a group targets a layer. Cached, as a group may list every expert."""
    names, patterns = set(config.fields["config_groups"][group].get("targets") or []), []
    for name in names:
        if name.startswith("re:"):
            with contextlib.suppress(re.error):
                patterns.append(re.compile(name.removeprefix("re:")))
    return lambda layer: layer in names or any(pattern.match(layer) for pattern in patterns)


def _check(weight: Weight, scheme: str, args: dict[str, Any]) -> Pending:
    format = _FORMATS.get(scheme)
    is_integer = scheme in (*_INTEGERS, *_GENERAL[1:]) and args.get("type") == "int"
    if is_integer and (block := _block(args)):
        return compressed_integers.check(weight, scheme, args, block)
    if scheme in _GENERAL and args.get("type") == "float":
        if args["num_bits"] == 8 and (block := _block(args)):
            return weight.fp8(block)
        format = _FP4.get((args["num_bits"], args.get("group_size") or 0))
    if format is None:
        settings = {key: args.get(key) for key in ("type", "num_bits", "strategy")}
        raise weight.unsupported(
            f"{scheme!r} with {settings}; expected FP8 or {[*_FORMATS, *_INTEGERS]}"
        )
    return weight.nvfp4("divisor") if format == "nvfp4" else weight.mx(format)


def _block(args: dict[str, Any]) -> Block | None:
    size = args.get("group_size")
    strategy = args.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    if strategy == "block":
        structure = args["block_structure"]  # Older releases write "128x128".
        rows, columns = map(int, structure.split("x") if isinstance(structure, str) else structure)
        return rows, columns
    return {"tensor": TENSOR, "channel": ROW, "group": (1, size or 0)}.get(strategy)
