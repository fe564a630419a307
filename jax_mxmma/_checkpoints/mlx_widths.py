"""The bits and group size of an affine MLX layer that the config's table omits.

Shapes give only their product: 4 bits in groups of 64 look like 8 bits in groups of 32. mlx-lm
divides by the layer's width, which it has from the model's code. We have its name, the config
and the codes themselves.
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
# Layers by what they take: the hidden state, an MLP's inner one, or that of another part.
_FROM_HIDDEN = re.compile(
    r"(q|k|v|qkv|q_a|gate|up|gate_up)_proj|gate|router|shared_expert_gate|embed_tokens|lm_head"
)
_FROM_MLP = re.compile(r"down_proj|w2|\w*fc2|dense_4h_to_h|output_linear")
_FROM_INSIDE = re.compile(r"(o|out|c|x|dt|\w+_b)_proj|wo|dense|embed_q|unembed_out|per_layer_\w+")
_HIDDEN_KEYS = r"hidden_size$|latent|embed\w*_(dim|size)$|^(d_model|n_embd|dim)$"
_FEWEST_GROUPS, _MOST_GROUPS = 32, 512


def settled(
    layer: str, default: Scheme, tensors: Mapping[str, Tensor], model: dict[str, Any]
) -> Scheme:
    if len(schemes := _schemes(layer, default, tensors, model)) > 1:
        raise tensors[f"{layer}.weight"].error(
            f"fits each of the bits and group sizes {schemes}; expected an entry for {layer!r}, "
            'with "bits" and "group_size", in the "quantization" of config.json'
        )
    return schemes[0] if schemes else default


def _schemes(
    layer: str, default: Scheme, tensors: Mapping[str, Tensor], model: dict[str, Any]
) -> list[Scheme]:
    """The schemes that a layer may be in. Just one means that the files say enough."""
    weight = tensors[f"{layer}.weight"]
    words, groups = weight.shape[-1], tensors[f"{layer}.scales"].shape[-1]
    fits = {g * groups: (b, g) for b, g in (*_SCHEMES, default) if b * g * groups == 32 * words}
    model = {} if _OTHER_TOWERS.search(layer) else model
    sizes = {key: value for key, value in model.items() if type(value) is int}
    if (width := _width(layer, tensors, sizes)) in fits:
        return [fits[width]]
    if default not in fits.values():
        return list(fits.values())
    # The default stands, unless the codes or the config's sizes speak for another scheme.
    rivals = [x for x in fits.values() if x > default and _spans(weight, *x)]
    if len(fits) > 1 and not _spans(weight, *default):
        rivals += [x for x in fits.values() if x < default and _is_bell_shaped(weight, *x)]
        likely = [fits[width] for width in sorted(_likely_widths(layer, sizes) & fits.keys())]
        rivals += [] if default in likely else likely
    return [default, *dict.fromkeys(rivals)]


def _sample(weight: Tensor, bits: int, group: int) -> np.ndarray | None:
    """The codes of the first groups, if there are enough to judge by."""
    size = bits * group // 8
    if (count := weight.nbytes // size) < _FEWEST_GROUPS:
        return None
    groups = weight.viewed(U8.dtype, (count, size)).sliced(0, min(count, _MOST_GROUPS))
    return unpacked(groups.read(), bits, group)


def _spans(weight: Tensor, bits: int, group: int) -> bool:
    """Whether each group uses its whole range, as MLX's do. Narrower codes in pairs do not."""
    x = _sample(weight, bits, group)
    return x is not None and bool(np.all((x.min(1) == 0) & (x.max(1) >= 0.75 * 2**bits)))


def _is_bell_shaped(weight: Tensor, bits: int, group: int) -> bool:
    """Whether codes crowd the middle, as weights do. The low bits of wider codes are uniform."""
    if (x := _sample(weight, bits, group)) is None:
        return False
    quarters = x[:, ::4] >> bits - 2
    return bool(np.mean((quarters == 1) | (quarters == 2)) > 0.65)


def _width(layer: str, tensors: Mapping[str, Tensor], sizes: Mapping[str, int]) -> int | None:
    """How many inputs a layer has, if its name leaves no doubt."""
    module, dot, leaf = layer.rpartition(".")

    def outputs(sibling: str) -> int | None:
        weight = tensors.get(f"{module}{dot}{sibling}.weight")
        return weight.shape[-2] if weight and len(weight.shape) > 1 else None

    if _FROM_HIDDEN.fullmatch(leaf):
        # Experts in a latent space, for one, have a hidden size of their own.
        return sizes.get("hidden_size") if len(_named(sizes, _HIDDEN_KEYS)) == 1 else None
    if leaf == "down_proj" and outputs("up_proj") == outputs("gate_proj"):
        return outputs("up_proj")
    heads = sizes.get("num_attention_heads", 0) * sizes.get("head_dim", 0)
    if leaf == "o_proj" and heads == outputs("q_proj") and outputs("k_proj") == outputs("v_proj"):
        return heads if "v_head_dim" not in sizes else None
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
