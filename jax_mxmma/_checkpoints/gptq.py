"""GPTQ and AWQ: `x.qweight`, `x.qzeros` and `x.scales`, with the outputs along their last axis."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_mxmma._checkpoints import bit_strings, integers
from jax_mxmma._checkpoints.configs import Config, Configs
from jax_mxmma._checkpoints.errors import interpreting
from jax_mxmma._checkpoints.tensors import Entry, Pending, Tensor, among, needed
from jax_mxmma._core.formats import I32, U8, WHOLE

_PARTS = {"gptq": ("qweight", "qzeros", "scales", "g_idx"), "awq": ("qweight", "qzeros", "scales")}
# Writers disagree on how 5, 6 and 7 bits lie, and on the order of AWQ's other widths.
_BITS = {"gptq": (2, 3, 4, 8), "awq": (4,)}
_LAYOUTS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}
# A config that sets one of these is for layers that lie otherwise, or do more than multiply.
_OTHER_SCHEMES = ("is_marlin_format", "rotation", "adapter")
# A table is looked up by its rows, which the file would make its inputs.
_TABLES = ("embed_tokens", "embed_in", "tok_embeddings", "word_embeddings", "wte", "wpe")
# Where AWQ cannot fold a factor into the layer before, it has one of these modules divide by it.
_ACTIVATIONS = ("act", "act_fn", "activation", "activation_fn", "gelu_impl")
# The outputs of an AWQ word, from its lowest four bits up.
_AWQ_ORDER = np.array([0, 2, 4, 6, 1, 3, 5, 7])


def entries(configs: Configs, tensors: Mapping[str, Tensor]) -> Iterator[Entry]:
    split = (name.rpartition(".") for name in tensors)
    prefixes = {layer + dot: None for layer, dot, leaf in split if leaf in ("qweight", "qzeros")}
    if prefixes and (config := configs.find()) and str(config.producer) in _PARTS:
        for prefix in prefixes:
            parts = among(tensors, *(prefix + part for part in _PARTS[config.producer]))
            check = functools.partial(_check, config, tensors, prefix)
            yield Entry(f"{prefix}weight", parts, check)


def _check(config: Config, tensors: Mapping[str, Tensor], prefix: str) -> Pending:
    parts = among(tensors, *(prefix + part for part in _PARTS[config.producer]))
    words, zeros, scales = needed(parts, *(prefix + part for part in _PARTS["awq"]))
    order, is_awq = parts.get(f"{prefix}g_idx"), config.producer == "awq"
    for part in (words, zeros):
        if part.dtype != I32.dtype or len(part.shape) != 2 or not part.nbytes:
            raise part.error(
                f"is in an unsupported scheme of {config.producer}; expected a matrix of int32"
            )
    with interpreting(config.file, f"the config of tensor {words}"):
        rule = _rule(config, prefix[:-1], words)
        bits, group = rule["bits"], WHOLE if rule["group_size"] == -1 else rule["group_size"]
        integers.check_scheme(bits, group)
        if rule["group_size"] == 0:
            raise ValueError("group_size is 0")
    if rule.get("desc_act") and group != WHOLE and not (is_awq or rule.get("static_groups")):
        needed(parts, f"{prefix}g_idx")

    if is_awq:
        k, n = words.shape[0], words.shape[1] * 8
        _refuse_scaled_inputs(words, tensors, prefix)
        rows = words.converted((n, -(-k // 8)), _awq_rows)
    else:
        k, n = words.shape[0] * 32 // bits, words.shape[1]
        if order and order.shape and -(-order.shape[0] * bits // 32) == words.shape[0]:
            k = order.shape[0]
        rows = words.converted(words.shape[::-1], bit_strings.transposed)
    scheme = f"{config.producer}'s {integers.described(bits, group)}"
    groups = integers.group_count(k, group)
    integers.check_shape(scales, (groups, n), words, scheme)
    integers.check_shape(zeros, (groups, -(-n * bits // 32)), words, scheme)
    scale = scales.converted((n, groups), bit_strings.transposed)
    zero = _zero_points(zeros, n, rule)
    return integers.Integers(
        integers.as_bytes(rows), k, bits, group, scale, zero, order=order
    ).checked()


def _rule(config: Config, layer: str, words: Tensor) -> dict[str, Any]:
    """The config's settings for one layer, with its `layout`."""

    def refuse(scheme: str) -> None:
        raise words.error(
            f"is in an unsupported scheme: {config.file.name} gives it {config.producer} {scheme}"
        )

    rule = {"group_size": 128, **config.fields}
    for pattern, overrides in (rule.get("dynamic") or {}).items():
        try:
            matches = re.match(re.sub("^[+-]:", "", pattern), layer)
        except re.error as error:
            raise ValueError(f"{pattern!r} is no regular expression") from error
        if matches:
            if pattern.startswith("-:"):
                refuse(f"with {pattern!r}, which leaves it plain")
            rule |= overrides
            break
    layouts, widths = _LAYOUTS[config.producer], _BITS[config.producer]
    keys = ["version"] * (config.producer == "awq") + ["checkpoint_format", "format"]
    rule["layout"] = str(next(filter(None, map(rule.get, keys)), layouts[0])).lower()
    if rule["layout"] not in layouts:
        refuse(f"in the layout {rule['layout']!r}; expected {list(layouts)}")
    if rule.get("bits") not in widths:
        refuse(f"with {rule.get('bits')!r} bits; expected {list(widths)}")
    if rule.get("backend") == "llm-awq" or rule.get("pack_method", "reorder") != "reorder":
        refuse("with another order of codes, by its backend or pack_method")
    if others := [x for x in _OTHER_SCHEMES if rule.get(x) or (rule.get("meta") or {}).get(x)]:
        refuse(f"with {others}")
    if layer.rpartition(".")[2] in _TABLES:
        refuse("as an embedding; expected a linear layer")
    return rule


def _zero_points(stored: Tensor, n: int, rule: dict[str, Any]) -> Tensor | None:
    """The zero points of each row, unless they are all the middle code of a symmetric scheme."""
    bits, is_awq, less = rule["bits"], rule["layout"] == "gemm", int(rule["layout"] == "gptq")

    def codes(words: np.ndarray) -> np.ndarray:
        found = bit_strings.unpacked(words.view(np.uint8), bits, n)
        return found.reshape(-1, 8)[:, _AWQ_ORDER.argsort()].reshape(-1, n) if is_awq else found

    dtype = U8.dtype
    is_symmetric = not rule.get("zero_point", True) if is_awq else rule.get("sym", True)
    if is_symmetric or less:
        found = codes(stored.read())
        if is_symmetric and np.all(found == (1 << bits - 1) - less):
            return None
        if less and found.max() == (1 << bits) - 1:
            if "gptqmodel" in str(rule.get("meta")).lower():
                raise stored.error(
                    "is in an unsupported scheme: it has a zero point of 0 in GPTQ's first "
                    "version, which releases of GPTQModel store differently; expected "
                    "checkpoint_format 'gptq_v2', to which the release that wrote it can convert it"
                )
            dtype = np.dtype(np.int16) if bits == 8 else dtype
    return stored.converted(
        (n, stored.shape[0]), lambda x: bit_strings.transposed(codes(x).astype(dtype) + less), dtype
    )


def _refuse_scaled_inputs(words: Tensor, tensors: Mapping[str, Tensor], prefix: str) -> None:
    module, dot, _ = prefix[:-1].rpartition(".")
    for factor in among(tensors, *(f"{module}{dot}{x}.scales" for x in _ACTIVATIONS)).values():
        if factor.shape == words.shape[:1]:
            raise words.error(
                f"is in an unsupported scheme: AWQ divides its input by {factor} at run time"
            )


def _awq_rows(words: np.ndarray) -> np.ndarray:
    """Words of eight inputs for each output, from words of eight outputs for each input."""

    def tile(piece: np.ndarray) -> np.ndarray:
        # Eight words are a square of codes. Swapping ever smaller corners transposes it.
        squares = piece.reshape(-1, 8, piece.shape[1]).swapaxes(0, 1).copy()
        for side, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
            upper, lower = squares.reshape(4 // side, 2, -1).swapaxes(0, 1)
            change = (upper >> 4 * side ^ lower) & mask
            lower ^= change
            upper ^= change << 4 * side
        return squares[_AWQ_ORDER.argsort()].transpose(2, 0, 1).reshape(-1, squares.shape[1])

    if spare := -len(words) % 8:
        words = np.pad(words, ((0, spare), (0, 0)))
    return bit_strings.transposed(words.view(np.uint32), tile, 8).view(np.int32)
