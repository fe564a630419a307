"""The bits and group size of an affine MLX layer that the config's table omits.

Shapes give only their product: 4 bits in groups of 64 look like 8 bits in groups of 32. mlx-lm
divides by the layer's width, which it has from the model's code. We have two claims, the table's
default and the layer's name. Unless they agree, the layer's own numbers must bear one of them out.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_mxmma._checkpoints.bit_strings import unpacked
from jax_mxmma._checkpoints.tensors import Tensor
from jax_mxmma._core.formats import U8

# Bits, and group size.
Scheme = tuple[int, int]

_SCHEMES = [(bits, group) for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)]
# The language model's sizes say nothing of these.
_OTHER_TOWERS = re.compile("vis(ion|ual)|audio|encoder|projector|merger|mtp|draft|midlayer")
_FROM_HIDDEN = re.compile(
    r"(q|k|v|qkv|q_a|gate|up|gate_up)_proj|gate|router|shared_expert_gate|embed_tokens|lm_head"
)
_HIDDEN_KEYS = re.compile(r"hidden_size$|latent|embed\w*_(dim|size)$|^(d_model|n_embd|dim)$")
_SAMPLED_GROUPS = 512


def fitting(words: Tensor, scales: Tensor, default: Scheme) -> list[Scheme]:
    """The schemes that have these shapes, narrowest first."""
    length, groups = 32 * words.shape[-1], scales.shape[-1]
    return sorted({(b, g) for b, g in (*_SCHEMES, default) if b * g * groups == length})


def settled(
    layer: str,
    schemes: list[Scheme],
    default: Scheme,
    tensors: Mapping[str, Tensor],
    model: dict[str, Any],
) -> Scheme:
    """The one of `schemes` that the layer is in."""
    if len(schemes) == 1:
        return schemes[0]
    words, scales, biases = (tensors[f"{layer}.{x}"] for x in ("weight", "scales", "biases"))
    width = _width(layer, tensors, model)
    claimed = [x for x in schemes if x == default or x[1] * scales.shape[-1] == width]
    if claimed == [default] and default[1] * scales.shape[-1] == width:
        return default
    if claimed:
        groups, zeros = _sample(words, scales, biases)
        # A layer that has only the code 0 has the same values in any scheme.
        if not len(groups):
            return default if default in claimed else claimed[0]
        if (shown := _shown(schemes, groups, zeros)) in claimed:
            return shown
    raise words.error(
        f"fits each of the bits and group sizes {schemes}; expected an entry for {layer!r}, "
        'with "bits" and "group_size", in the "quantization" of config.json'
    )


def _sample(words: Tensor, scales: Tensor, biases: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of the first groups that hold any code but 0, and the codes that stand for zero."""
    count = int(np.prod(scales.shape))
    size = 4 * words.shape[-1] // scales.shape[-1]
    parts = [words.viewed(U8.dtype, (count, size))]
    parts += [x.viewed(x.dtype, (count,)) for x in (scales, biases)]
    groups, zeros = np.empty((0, size), np.uint8), np.empty(0, np.float32)
    for start in range(0, count, _SAMPLED_GROUPS):
        stop = min(start + _SAMPLED_GROUPS, count)
        codes, scale, bias = (x.sliced(start, stop).read() for x in parts)
        used = codes.any(1) & (scale != 0)
        groups = np.concatenate([groups, codes[used]])
        with np.errstate(all="ignore"):
            zeros = np.append(zeros, -np.float32(bias[used]) / np.float32(scale[used]))
        if len(groups) >= _SAMPLED_GROUPS:
            break
    return groups, zeros


def _shown(schemes: list[Scheme], groups: np.ndarray, zeros: np.ndarray) -> Scheme | None:
    """The widest scheme that shows two of three signs, since any one can be an accident."""
    signs = {}
    for bits, group in reversed(schemes):
        codes = unpacked(groups, bits, group)
        # MLX gives the code 0 to each group's largest magnitude.
        has_edges = bool((codes == 0).any(1).all())
        signs[bits, group] = _holds_zero(zeros, bits) + has_edges + _halves_differ(codes, bits)
        if signs[bits, group] >= 2:
            return bits, group
    # Accidents come from pairing narrower codes, so one sign is enough where there are none.
    is_alone = signs.pop(schemes[0]) and not any(signs.values())
    return schemes[0] if is_alone or _holds_zero(zeros, schemes[0][0]) else None


def _holds_zero(zeros: np.ndarray, bits: int) -> bool:
    """Whether zero lies from a third of the way up to the top, as weights of both signs put it."""
    shares = zeros / (2**bits - 1)
    return bool(np.mean((shares > 0.3) & (shares < 1.25)) > 0.75)


def _halves_differ(codes: np.ndarray, bits: int) -> bool:
    """Whether the codes' upper and lower bits are spread unalike. Pairs of codes would not be."""
    if bits < 4:
        return False
    upper, lower = (
        np.bincount(codes.ravel() >> end - 2 & 3, minlength=4) for end in (bits, bits // 2)
    )
    # This is over five standard deviations.
    return bool(np.abs(upper - lower).max() > 4 * codes.size**0.5)


def _width(layer: str, tensors: Mapping[str, Tensor], model: dict[str, Any]) -> int | None:
    """How many inputs a layer of this name usually has."""
    if _OTHER_TOWERS.search(layer):
        return None
    sizes = {key: value for key, value in model.items() if type(value) is int}
    module, dot, leaf = layer.rpartition(".")

    def outputs(sibling: str) -> int | None:
        weight = tensors.get(f"{module}{dot}{sibling}.weight")
        return weight.shape[-2] if weight and len(weight.shape) > 1 else None

    if _FROM_HIDDEN.fullmatch(leaf):
        # Experts in a latent space, for one, have a hidden size of their own.
        hidden = {size for key, size in sizes.items() if _HIDDEN_KEYS.search(key)}
        return sizes.get("hidden_size") if len(hidden) == 1 else None
    if leaf == "down_proj" and outputs("up_proj") == outputs("gate_proj"):
        return outputs("up_proj")
    heads = sizes.get("num_attention_heads", 0) * sizes.get("head_dim", 0)
    if leaf == "o_proj" and heads == outputs("q_proj") and outputs("k_proj") == outputs("v_proj"):
        return heads if "v_head_dim" not in sizes else None
    return None
