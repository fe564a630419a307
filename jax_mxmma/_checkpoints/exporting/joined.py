"""Matrices that vLLM and SGLang join into one product, and what they must then have in common."""

import collections
import re
from collections.abc import Iterable, Mapping

import numpy as np

from jax_mxmma._core.formats import E2M1, E4M3
from jax_mxmma._ops.mxarray import MXArray, changed, parts_of

_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv_a_with_mqa", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FIRST = {name: names[0] for names in _JOINED for name in names}
# One expert's layer, or a stack that stays whole.
_EXPERT = re.compile(r"((?:.*\.)?experts)\.(?:\d+\.\w+|[^\W\d]\w*)")
# The sum of the squares of the two elements in each byte.
_SQUARES = np.add.outer(E2M1.values() ** 2, E2M1.values() ** 2).ravel().astype(np.float32)


def experts_of(layer: str) -> str | None:
    """The name of the set of experts that `layer` is in, if any."""
    match = _EXPERT.fullmatch(layer)
    return match[1] if match else None


def by_product(layers: Iterable[str]) -> list[list[str]]:
    """The layers, grouped by the matrix that they become."""
    found = collections.defaultdict(list)
    for layer in layers:
        parent, _, name = layer.rpartition(".")
        found[parent, _FIRST.get(name, name)].append(layer)
    return list(found.values())


def by_kernel(layers: Iterable[str]) -> list[list[str]]:
    """The layers, grouped as in `by_product`, but with all of a set of experts together."""
    found: dict[str, list[str]] = collections.defaultdict(list)
    for names in by_product(layers):
        found[experts_of(names[0]) or names[0]] += names
    return list(found.values())


def find_mixtures(schemes: Mapping[str, str], plain: Mapping[str, np.ndarray]) -> str | None:
    """A warning, if layers that share a kernel differ in their `schemes`."""
    rest = (name.removesuffix(".weight") for name in plain if name.endswith(".weight"))
    stacks = (name.removesuffix(".weight") for name, x in plain.items() if x.ndim == 3)
    every = {**schemes, **dict.fromkeys([*rest, *filter(experts_of, stacks)], "plain")}
    mixed = [names for names in by_kernel(every) if len({every[name] for name in names}) > 1]
    if not mixed:
        return None
    examples = {every[name]: name for name in reversed(mixed[0])}
    return (
        "vLLM and SGLang will not serve this export, though its values are right: they join "
        f"{' with '.join(f'{name!r} ({scheme})' for scheme, name in reversed(examples.items()))}, "
        f"and need one format for each such set. Sets with several: {len(mixed)}"
    )


def share_global_scales(
    matrices: Mapping[str, MXArray],
) -> tuple[dict[str, MXArray], str | None]:
    """Gives each joined NVFP4 matrix one global scale. Also returns a warning, if values changed.

    The layout has one for each layer, and vLLM applies one of those to all that it joins.
    """
    result, errors = dict(matrices), {}
    for names in by_product(name for name, x in matrices.items() if x.global_scale is not None):
        multipliers = np.concatenate([matrices[name].global_scale for name in names])
        if np.all(multipliers == multipliers[0]):
            continue
        # That of the row with the largest block, so that no block scale overflows.
        peaks = np.concatenate([np.abs(_scales(matrices[name])).max(axis=1) for name in names])
        shared = multipliers[peaks.argmax()]
        for name in names:
            old = matrices[name]
            scale = (_scales(old) / shared).astype(E4M3.dtype).view(np.uint8)
            multiplier = np.broadcast_to(shared.view(np.uint32), old.global_scale.shape)
            parts = parts_of(old) | {"scale": scale, "global_scale": multiplier}
            result[name] = new = changed(old, parts)
            if error := _relative_error(old, new):
                errors[name] = error
    if not errors:
        return result, None
    worst = max(errors, key=errors.__getitem__)
    return result, (
        "nvfp4 matrices that a server joins need one global scale, so the block scales of "
        f"{len(errors)} were rounded again. {worst!r} changed most, by {errors[worst]:.1%} of its "
        "norm. To export exact values, quantise such matrices joined, and slice the rows apart"
    )


def _scales(matrix: MXArray) -> np.ndarray:
    return matrix.scale.astype(np.float64) * matrix.global_scale


def _relative_error(old: MXArray, new: MXArray) -> float:
    energy = _SQUARES[old.data].reshape(*old.scale.shape, -1).sum(axis=-1)
    before = _scales(old)
    change = np.sum(energy * (_scales(new) - before) ** 2)
    return float(np.sqrt(change / np.sum(energy * before**2))) if change else 0.0
