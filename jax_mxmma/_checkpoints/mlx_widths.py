"""The bits and group size of an affine MLX layer that the config's table omits.

Shapes give only their product: 4 bits in groups of 64 look like 8 bits in groups of 32. mlx-lm
divides by the layer's width, which it has from the model's code. We have names and the config.
"""

import re
from collections.abc import Mapping
from typing import Any

from jax_mxmma._checkpoints.tensors import Tensor

# Bits, and group size.
Scheme = tuple[int, int]

_SCHEMES = [(bits, group) for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)]
# The language model's sizes say nothing of these.
_OTHER_TOWERS = re.compile("vis(ion|ual)|audio|encoder|projector|merger|mtp|draft|midlayer")
# Layers by what they take: the hidden state, an MLP's inner one, or that of another part.
_FROM_HIDDEN = re.compile(
    r"(q|k|v|qkv|q_a|gate|up|gate_up)_proj|gate|router|shared_expert_gate|embed_tokens|lm_head"
)
_FROM_MLP = re.compile(r"down_proj|w2|\w*fc2|dense_4h_to_h|output_linear")
_FROM_INSIDE = re.compile(r"(o|out|c|x|dt|\w+_b)_proj|wo|dense|embed_q|unembed_out|per_layer_\w+")
_HIDDEN_KEYS = r"hidden_size$|latent|embed\w*_(dim|size)$|^(d_model|n_embd|dim)$"


def schemes(
    layer: str, default: Scheme, tensors: Mapping[str, Tensor], model: dict[str, Any]
) -> list[Scheme]:
    """The schemes that a layer may be in. Just one means that the files say enough."""
    words, groups = (tensors[f"{layer}.{part}"].shape[-1] for part in ("weight", "scales"))
    fits = {g * groups: (b, g) for b, g in (*_SCHEMES, default) if b * g * groups == 32 * words}
    model = {} if _OTHER_TOWERS.search(layer) else model
    sizes = {key: value for key, value in model.items() if type(value) is int}
    if (width := _width(layer, tensors, sizes)) in fits:
        return [fits[width]]
    if default not in fits.values():
        return list(fits.values())
    # The default stands, unless the config has a size for another scheme and none for it.
    likely = [fits[width] for width in sorted(_likely_widths(layer, sizes) & fits.keys())]
    return [default] if default in likely else [default, *likely]


def _width(layer: str, tensors: Mapping[str, Tensor], sizes: Mapping[str, int]) -> int | None:
    """How many inputs a layer has, if its name leaves no doubt."""
    leaf = layer.rpartition(".")[2]
    if _FROM_HIDDEN.fullmatch(leaf):
        # Experts in a latent space, for one, have a hidden size of their own.
        hidden = _named(sizes, _HIDDEN_KEYS)
        return sizes.get("hidden_size") if len(hidden) == 1 else None
    if leaf == "down_proj":
        up, gate = (
            tensors.get(f"{layer.removesuffix(leaf)}{x}_proj.weight") for x in ("up", "gate")
        )
        return up.shape[-2] if up and gate and len(up.shape) > 1 else None
    # Further keys for heads mean that some layers have other ones.
    heads = {key for key in sizes if "head" in key} - {"num_key_value_heads"}
    if layer.endswith("self_attn.o_proj") and heads == {"num_attention_heads", "head_dim"}:
        return sizes["num_attention_heads"] * sizes["head_dim"]
    return None


def _likely_widths(layer: str, sizes: Mapping[str, int]) -> set[int]:
    leaf = layer.rpartition(".")[2]
    if _FROM_MLP.fullmatch(leaf):
        counts, units = _named(sizes, "n_shared|num_shared"), _named(sizes, "intermediate|ffn")
    elif _FROM_INSIDE.fullmatch(leaf):
        counts, units = _named(sizes, "heads|expand"), _named(sizes, "size|dim|rank|width|^d_")
    else:
        return _named(sizes, _HIDDEN_KEYS)
    return {count * unit for count in (1, *counts) for unit in units}


def _named(sizes: Mapping[str, int], pattern: str) -> set[int]:
    return {size for key, size in sizes.items() if re.search(pattern, key)}
