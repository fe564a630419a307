"""Turning a caller's tensors into the layers that a server builds, under the names it looks for."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_mxmma._checkpoints.exporting import checking, schemes, unstacking
from jax_mxmma._core.layer_names import find_roles, is_repeated
from jax_mxmma._core.problem import Shape
from jax_mxmma._ops.mxarray import MXArray

# Other models give the same names to linear layers, so only the type tells these apart.
_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D = re.compile(r"(.*\.)?(c_\w+|q_attn)\.weight")


class ServedLayers(NamedTuple):
    matrices: dict[str, MXArray]
    """The quantised weights under their layers' names, as `[out, in]`."""
    plain: dict[str, np.ndarray]
    """Every other tensor, under its own name."""
    roles: dict[str, str]
    """The layers that are embeddings, routers or heads."""
    alone: set[str]
    """The layers that the caller says no server joins to others."""


class Outline(NamedTuple):
    """What a whole model's names and shapes say, which a part of it does not show."""

    config: dict[str, Any]
    roles: dict[str, str]
    """The tensors that are embeddings, routers or heads."""
    unseen: list[int]
    """The sizes of vocabularies whose table no name shows."""
    linear: set[str]


def outline(shapes: Mapping[str, Shape], config: dict[str, Any], linear: set[str]) -> Outline:
    roles = find_roles({name: x for name, x in shapes.items() if len(x) >= 2})
    roles = {name: role for name, role in roles.items() if name not in linear}
    seen = [n for name, role in roles.items() if role == "embedding" for n in shapes[name]]
    sizes = [size for x in _sections(config) if (size := x.get("vocab_size"))]
    return Outline(config, roles, [size for size in sizes if size not in seen], linear)


def read(tensors: Mapping[str, Any], whole: Outline) -> ServedLayers:
    """Where a head is quantised, the config comes to say that it is not tied."""
    config, linear = whole.config, whole.linear
    roles = {name: whole.roles[name] for name in tensors if name in whole.roles}
    _check_roles(tensors, roles, whole)

    found: dict[str, MXArray | np.ndarray] = {}
    alone = set()
    for name, tensor in tensors.items():
        count = unstacking.count_experts(name, tensors)
        if isinstance(tensor, MXArray):
            _check_name(name, tensor, count is not None, config.get("model_type"))
            tensor = checking.on_host(name, tensor, schemes.FORMATS, count is not None)
            checking.check_bias(name, tensor, tensors.get(name.removesuffix("weight") + "bias"))
        else:
            tensor = np.asarray(tensor)
        parts = [(name, tensor)] if count is None else unstacking.unstack(name, tensor, count)
        for part, value in parts:
            if found.setdefault(part, value) is not value:
                raise ValueError(f"tensors holds {part!r} twice: alone, or in stacks of experts")
            if name in linear:
                alone.add(part.removesuffix(".weight"))

    plain = {name: x for name, x in found.items() if isinstance(x, np.ndarray)}
    for name in filter(schemes.INPUT_SCALE.fullmatch, plain):
        plain[name] = plain[name].ravel()  # A scalar is stored as `[1]`.
    matrices = {n.removesuffix(".weight"): x for n, x in found.items() if isinstance(x, MXArray)}
    roles = {name.removesuffix(".weight"): role for name, role in roles.items()}
    if any(role == "head" and layer in matrices for layer, role in roles.items()):
        # Some models are tied unless their config says otherwise.
        for section in (config, config.get("text_config") or {}):
            section["tie_word_embeddings"] = False
    return ServedLayers(matrices, plain, roles, alone)


def is_conv1d(name: str, model_type: object) -> bool:
    return model_type in _CONV1D_MODELS and bool(_CONV1D.fullmatch(name))


def _sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [config, *(x for x in config.values() if isinstance(x, dict))]


def _check_name(name: str, q: MXArray, is_stack: bool, model_type: object) -> None:
    if not is_stack and not name.endswith(".weight"):
        expected = (
            "a Hugging Face name, which ends in '.weight', or a plain array, as `match` can leave"
        )
    elif is_conv1d(name, model_type):
        expected = f"a plain array, since model_type {model_type!r} has Conv1D layers"
    else:
        return
    raise ValueError(f"tensors[{name!r}] is {q}; expected {expected}")


def _check_roles(tensors: Mapping[str, Any], roles: Mapping[str, str], whole: Outline) -> None:
    """Refuses a quantised layer that servers build plain, and a head that they would not read."""
    tables = [tensors[name] for name, role in roles.items() if role == "embedding"]
    is_tied = any(section.get("tie_word_embeddings") for section in _sections(whole.config))
    # If no name shows the table of tokens, any matrix with a row for each token may be it.
    unseen = whole.unseen
    for name, tensor in tensors.items():
        if not isinstance(tensor, MXArray) or name in whole.linear:
            continue
        role = roles.get(name)
        if not role and unseen and not is_repeated(name) and any(x in tensor.shape for x in unseen):
            role = "embedding"
        if role in ("embedding", "router"):
            raise ValueError(
                f"tensors[{name!r}] is {tensor}, and seems to be "
                f"{'a router' if role == 'router' else 'an embedding'}, which servers keep plain; "
                "expected the array from before it was quantised, or failing that dequantize's. "
                f"If it is an ordinary linear layer, pass linear={name!r}"
            )

    for name in (name for name, role in roles.items() if is_tied and role == "head"):
        head = tensors[name]
        is_same = not isinstance(head, MXArray) and (
            not tables or any(np.array_equal(head, table) for table in tables)
        )
        if not is_same:
            raise ValueError(
                f"tensors[{name!r}] differs from the embedding, but config has "
                "tie_word_embeddings; expected that to be False, or the head to be left out. If "
                f"it is no head, pass linear={name!r}"
            )
