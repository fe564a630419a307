"""Splitting `experts.up_proj.weight` into `experts.0.up_proj.weight` and the rest."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_mxmma._ops.mxarray import MXArray

# Also matches transformers' `experts.down_proj`, which has no second group.
_STACK = re.compile(r"((?:.*\.)?experts)(\.[^\W\d]\w*)?\.(\w+)")
_PROJECTIONS = (".gate_proj", ".up_proj", ".down_proj", ".w1", ".w2", ".w3")


def count_experts(name: str, tensors: Mapping[str, Any]) -> int | None:
    """How many experts the tensor is to be split into, if it is to be split."""
    if not (match := _STACK.fullmatch(name)):
        return None
    weight = tensors[name]
    if not isinstance(weight, MXArray):
        layer = name.removesuffix(f".{match[3]}")
        weight = tensors.get(f"{layer}.weight", tensors.get(layer))
    # Other plain stacks are the model's own parameters, in an order that only it knows.
    if not isinstance(weight, MXArray) and (weight is None or match[2] not in _PROJECTIONS):
        return None
    if weight.ndim != 3 or tensors[name].shape[:1] != weight.shape[:1]:
        raise ValueError(
            f"tensors[{name!r}] has shape {tensors[name].shape}; expected a first axis for the "
            "experts, as in a weight of [experts, out, in]"
        )
    if isinstance(tensors[name], MXArray):
        _check_axes(name, tensors)
    return weight.shape[0]


def _check_axes(name: str, tensors: Mapping[str, Any]) -> None:
    """Some models store `[experts, in, out]`. The two stacks' sizes show which axes are inputs."""
    joined, down = tensors[name], tensors.get(name.replace(".gate_up_proj", ".down_proj"))
    if down is joined or not isinstance(down, MXArray) or down.ndim != 3:
        return
    (both, width), (outputs, inner) = (
        q.shape[1:] if q.axis == 2 else q.shape[:0:-1] for q in (joined, down)
    )
    would_fit = sorted((both, width)) in (
        sorted((2 * inner, outputs)),
        sorted((2 * outputs, inner)),
    )
    if would_fit and (both, width) != (2 * inner, outputs):
        raise ValueError(
            f"tensors[{name!r}] is {joined}, and its down_proj is {down}; expected each to be "
            "blocked along its inputs. Stacks of [experts, in, out] need axis=-2"
        )


def unstack(
    name: str, tensor: MXArray | np.ndarray, count: int
) -> Iterator[tuple[str, MXArray | np.ndarray]]:
    match = _STACK.fullmatch(name)
    assert match is not None
    parent = match[1]
    rest = name.removeprefix(parent)
    parts = {rest: tensor}
    leaf = rest.removeprefix(".gate_up_proj") or ".weight"
    is_joined = f"{rest}.".startswith(".gate_up_proj.")
    if is_joined and math.prod(tensor.shape[1:]) == 1 and isinstance(tensor, np.ndarray):
        parts = {f".gate_proj{leaf}": tensor, f".up_proj{leaf}": tensor}  # Their input's scale.
    elif is_joined:
        half, odd = divmod(tensor.shape[1], 2)
        if odd:
            raise ValueError(
                f"tensors[{name!r}] has {tensor.shape[1]} outputs; expected two equal halves"
            )
        parts = {f".gate_proj{leaf}": tensor[:, :half], f".up_proj{leaf}": tensor[:, half:]}
    elif isinstance(tensor, MXArray):
        parts = {rest.removesuffix(".weight") + ".weight": tensor}
    for index in range(count):
        for rest, part in parts.items():
            own = part[index] if isinstance(part, MXArray) else part[index, ...]
            yield f"{parent}.{index}{rest}", own
