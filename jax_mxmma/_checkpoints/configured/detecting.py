"""Finds which tensors make up a quantised weight, and which producer's reader is to check it."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from jax_mxmma._checkpoints import configs
from jax_mxmma._checkpoints.configs import Config
from jax_mxmma._checkpoints.configured import compressed_tensors, deepseek, modelopt, quark
from jax_mxmma._checkpoints.configured.weight import ROLES, SCALE_ALIASES, Weight
from jax_mxmma._checkpoints.safetensors_file import Shard
from jax_mxmma._checkpoints.tensors import (
    Entry,
    Pending,
    Tensor,
    among,
    first_fit,
    interpreting,
    plain,
    refused,
    undecoded,
)

# By `quant_method`.
_PRODUCERS = {
    **dict.fromkeys(("compressed-tensors", "compressed_tensors"), compressed_tensors),
    **dict.fromkeys(("fp8", "mxfp8", "mxfp4", "fbgemm_fp8", "w8a8_fp8"), deepseek),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), modelopt),
    "quark": quark,
}
_KNOWN = "compressed-tensors, Quark, ModelOpt, torchao, MLX, gpt-oss or the `fp8` method"

# Schemes that we only recognise: the names of the codes, and of a tensor that comes with them.
_FOREIGN = {
    ("qweight", "scales"): "GPTQ's or AWQ's scheme",
    ("weight", "weight.absmax"): "bitsandbytes' 4-bit scheme",
    ("weight", "SCB"): "bitsandbytes' 8-bit scheme",
    ("W_q", "scale"): "HQQ's scheme",
}
# These rule their weight out, but can be read for themselves.
_STAYS_APART = ("svdquant_lora_a", "._pre_quant_scale")
_PREFIX = re.compile("(.*)weight|(.*_)scale_inv")


def entries(
    folder: Path,
    shards: list[Shard],
    tensors: Mapping[str, Tensor],
    decode: bool,
    swizzled: bool | None,
) -> Iterator[Entry]:
    config, metadata = configs.declared(folder), {shard.file: shard.metadata for shard in shards}
    find_config = functools.cache(lambda: config or configs.elsewhere(folder, metadata))

    def check(prefix: str, parts: Mapping[str, Tensor]) -> Pending:
        first = next(iter(parts.values()))
        is_post_processed = configs.METADATA_KEY in metadata[parts.get("scale", first).file]
        found = find_config() or (Config(first.file, "fp8", {}) if _has_alias(parts) else None)
        if found is None:
            raise first.error(
                "is quantised, but no config.json beside the file has a quantization_config to "
                "name its format"
            )
        return _check(Weight(prefix, parts, found, is_post_processed, swizzled))

    # Quark may keep one rotation for all its layers.
    shared = {name: x for name, x in tensors.items() if name.startswith("shared_input_rotation")}
    taken: set[str] = set()
    for name, prefix, parts in _weights(tensors):
        if not _is_quantized(parts, config is not None):
            continue
        if not (config or decode) and _is_only_implied(parts, name != f"{prefix}weight"):
            taken.add(name)
            yield undecoded(parts["data"], "a scheme whose scales are other tensors")
            continue
        parts |= {f"transform {other}": tensor for other, tensor in shared.items()}
        stored = {x.name: x for x in parts.values() if not x.name.endswith(_STAYS_APART)}
        taken.update(stored)
        yield Entry(name, stored, functools.partial(check, prefix, parts))
        if _has_alias(parts):
            yield plain(parts["scale"], owner=name)
    for name, tensor in tensors.items():
        if name not in taken and _holds_codes(tensor):
            yield from _stray(tensor, tensors, config, decode)


def _weights(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, str, dict[str, Tensor]]]:
    """The name, prefix and parts of everything that may be a quantised weight."""
    prefixes = (match[1] or match[2] for match in map(_PREFIX.match, tensors) if match)
    for prefix in dict.fromkeys(prefix or "" for prefix in prefixes):
        name, parts, aliases = f"{prefix}weight", {}, SCALE_ALIASES
        if name.rpartition(".")[2] in SCALE_ALIASES:
            continue
        # Stacked experts may be a bare `x`, beside `x_weight_scale` or `x_scale_inv`.
        if prefix.endswith("_") and prefix[:-1] in tensors and name not in tensors:
            name, aliases = prefix[:-1], ["scale_inv"]
            parts["data"] = tensors[name]
        for role, leaves in ROLES.items():
            for found, tensor in among(tensors, *(prefix + leaf for leaf in leaves)).items():
                parts[f"{role} {found}" if role in parts else role] = tensor
        if "data" in parts:
            for tensor in among(tensors, *(prefix + alias for alias in aliases)).values():
                parts.setdefault("scale", tensor)
        yield name, prefix, parts


def _is_quantized(parts: Mapping[str, Tensor], has_config: bool) -> bool:
    has_scale = any(role in parts for role in ("scale", "multiplier", "divisor"))
    if any(part.name.endswith("weight_packed") for part in parts.values()):
        return True
    if "data" in parts:
        # Float weights with scales beside them have been calibrated, but never packed.
        return _holds_codes(parts["data"]) and (has_config or has_scale)
    return has_scale and has_config


def _is_only_implied(parts: Mapping[str, Tensor], is_bare: bool) -> bool:
    """Whether nothing but a convention of naming ties these tensors together."""
    has_own_part = "multiplier" in parts or "divisor" in parts
    is_packed = any(part.name.endswith("weight_packed") for part in parts.values())
    return is_bare or (_has_alias(parts) and not has_own_part and not is_packed)


def _has_alias(parts: Mapping[str, Tensor]) -> bool:
    return "scale" in parts and not parts["scale"].name.endswith(ROLES["scale"])


def _holds_codes(tensor: Tensor) -> bool:
    is_narrow = tensor.dtype.itemsize == 1 and tensor.dtype != np.bool_
    is_packed_words = tensor.dtype.kind in "iu" and tensor.dtype.itemsize <= 4
    return len(tensor.shape) >= 2 and (is_narrow or is_packed_words)


def _check(weight: Weight) -> Pending:
    with interpreting(weight.config.file, f"the config of tensor {weight.first}"):
        producer = _PRODUCERS.get(weight.config.producer)
        if producer is None:
            raise weight.unsupported(f"weights; expected those of {_KNOWN}")
        checks: list[Callable[[], Pending]] = list(producer.candidates(weight))
        if producer is deepseek and weight.config.modelopt.get("quant_algo"):
            # ModelOpt keeps the method of an FP8 model whose experts it requantises.
            checks += modelopt.candidates(weight)
        elif producer is not deepseek and _has_alias(weight.parts):
            # A layer that was left as it was in the original model.
            checks += deepseek.candidates(weight)
        return first_fit(checks)


def _stray(
    codes: Tensor, tensors: Mapping[str, Tensor], config: Config | None, decode: bool
) -> Iterator[Entry]:
    if config:
        # To the producers that we know, other integers are tables, such as DeepSeek-V4's routes.
        is_table = codes.dtype == np.int32 and "weight" not in codes.name
        if not (is_table and str(config.producer) in _PRODUCERS):
            yield refused(
                codes,
                f"is in an unsupported scheme: {config.file.name} names {config.producer!r}, and "
                f"this is no weight of {_KNOWN}",
            )
        return
    leaf = codes.name.rpartition(".")[2]
    for (name, companion), scheme in _FOREIGN.items():
        if leaf == name and codes.name.removesuffix(leaf) + companion in tensors:
            complaint = f"is in an unsupported scheme, {scheme}; expected a weight of {_KNOWN}"
            yield refused(codes, complaint) if decode else undecoded(codes, scheme, "refuses it")
            return
    names = (f"{codes.name}_scale", f"{codes.name}_scales", re.sub("weight$", "scales", codes.name))
    if codes.dtype.itemsize == 1 and among(tensors, *names).keys() - {codes.name}:
        scheme = "a scheme that no config names"
        complaint = f"has scales beside it, in {scheme}; expected a weight of {_KNOWN}"
        yield refused(codes, complaint) if decode else undecoded(codes, scheme, "refuses it")
