"""Turning a caller's tensors into the layers that a server builds, under the names it looks for."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jax_mxmma._checkpoints.arguments import check_item
from jax_mxmma._checkpoints.exporting import layout, unstacking
from jax_mxmma._ops.mxarray import MXArray, changed, format_of, parts_of
from jax_mxmma._ops.quantize import dequantize

_EMBEDDING = re.compile(r"(.*\.)?(?!embed_out|\w*proj)(\w*emb\w*|wte|wpe|shared)\.weight")
_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)\.weight")
_ROUTER = re.compile(r"(.*\.|)(gate|router|router\.layer|shared_expert_gate)\.weight")
_ANY_EXPERT = re.compile(r"(.*\.|)experts\..*")
_STORED_PART = re.compile(r"(.*[._])?(weight_(packed|(global_)?scale\w*|zero_point)|qweight)")
_CONV1D_MODELS = ("gpt2", "openai-gpt")


def read(
    tensors: Mapping[Any, Any], config: Mapping[str, Any]
) -> tuple[dict[str, MXArray], dict[str, np.ndarray]]:
    """The quantised matrices under their layers' names, and every other tensor under its own."""
    for name, tensor in tensors.items():
        check_item(name, tensor)
        if not isinstance(tensor, MXArray):
            _check_array(name, tensor)
    sections = [config, *(x for x in config.values() if isinstance(x, dict))]
    is_tied = any(section.get("tie_word_embeddings") for section in sections)
    routed = {match[1] for match in map(_ANY_EXPERT.fullmatch, tensors) if match}

    found: dict[str, MXArray | np.ndarray] = {}
    for name, tensor in tensors.items():
        router, count = _ROUTER.fullmatch(name), unstacking.count_experts(name, tensors)
        if not isinstance(tensor, MXArray):
            tensor = np.asarray(tensor)
        elif _EMBEDDING.fullmatch(name):
            tensor = _expanded(tensor)
        elif (router and router[1] in routed) or (is_tied and _HEAD.fullmatch(name)):
            tensor = np.moveaxis(_expanded(tensor), tensor.axis, -1)
        else:
            _check_weight(name, tensor, count is not None)
            _check_model(name, tensors, config.get("model_type"), count is not None)
            tensor = _on_host(tensor)
            layout.check_scales(name, tensor)
        parts = [(name, tensor)] if count is None else unstacking.unstack(name, tensor, count)
        for part, value in parts:
            if found.setdefault(part, value) is not value:
                raise ValueError(f"tensors holds {part!r} twice: alone, or in stacks of experts")

    plain = {name: x for name, x in found.items() if isinstance(x, np.ndarray)}
    for name in filter(layout.INPUT_SCALE.fullmatch, plain):
        plain[name] = plain[name].ravel()  # A scalar is stored as `[1]`.
    if is_tied:
        _check_tie(plain)
    matrices = {n.removesuffix(".weight"): x for n, x in found.items() if isinstance(x, MXArray)}
    return matrices, plain


def _check_array(name: str, tensor: jax.Array | np.ndarray) -> None:
    is_float = tensor.dtype.name in ("bfloat16", "float16", "float32", "float64")
    is_code = not is_float and tensor.ndim >= 2 and name.endswith(("weight", "blocks"))
    if is_code or _STORED_PART.fullmatch(name):
        raise ValueError(
            f"tensors[{name!r}] is {tensor.dtype}{list(tensor.shape)}, a stored part of a "
            "quantised weight; expected that weight as one MXArray, which load gives with "
            "decode=True"
        )
    if not is_float and tensor.dtype.kind not in "biu":
        raise TypeError(
            f"tensors[{name!r}] has type {tensor.dtype}; expected booleans, integers of 8 bits or "
            "more, or floats of 16 bits or more"
        )


def _check_weight(name: str, q: MXArray, is_stack: bool) -> None:
    described = f"tensors[{name!r}] is {q}"
    layout.check_format(described, q)
    if not is_stack and not name.endswith(".weight"):
        raise ValueError(f"{described}; expected a Hugging Face name, which ends in '.weight'")
    if q.ndim != 2 + is_stack or q.axis < q.ndim - 2 or q.blocked_axes[1:] or 0 in q.shape:
        raise ValueError(
            f"{described}; expected a matrix, or under a name like 'mlp.experts.up_proj.weight' a "
            "stack of them along axis 0, and not an empty one"
        )


def _check_model(name: str, tensors: Mapping[str, Any], model_type: object, is_stack: bool) -> None:
    """Refuses layers that are no `Linear` there, and that readers would take for one."""
    if model_type in _CONV1D_MODELS and not _HEAD.fullmatch(name):
        kind = f"the Conv1D layers of model_type {model_type!r}"
    elif is_stack and (model_type == "gpt_oss" or f"{name}_bias" in tensors):
        kind = "gpt-oss's interleaved experts"
    else:
        return
    raise ValueError(
        f"tensors[{name!r}] is {tensors[name]}; expected a plain array, since compressed-tensors "
        f"cannot hold {kind}"
    )


def _on_host(q: MXArray) -> MXArray:
    """`q` as `[..., out, in]` with NumPy leaves, which slicing does not copy."""
    parts = {name: np.asarray(leaf) for name, leaf in parts_of(q).items()}
    if format_of(q).has_global_scale:
        one = np.float32(1).view(np.uint32)
        parts.setdefault("global_scale", np.broadcast_to(one, (*q.data_bits.shape[:-1], 1)))
    return changed(q, parts, axis=-1)


def _expanded(q: MXArray) -> np.ndarray:
    """The values of a layer that servers only build plain, in the narrowest type that is exact."""
    values = np.asarray(dequantize(q))
    halved = values.astype(ml_dtypes.bfloat16)
    return halved if np.array_equal(halved, values) else values


def _check_tie(plain: Mapping[str, np.ndarray]) -> None:
    """A server would take the embedding for a tied head, whatever the head holds."""
    tables = [x for name, x in plain.items() if _EMBEDDING.fullmatch(name)]
    for name in filter(_HEAD.fullmatch, plain):
        if tables and not any(np.array_equal(plain[name], table) for table in tables):
            raise ValueError(
                f"tensors[{name!r}] differs from the embedding, but config has "
                "tie_word_embeddings; expected that to be False, or the head to be left out"
            )
