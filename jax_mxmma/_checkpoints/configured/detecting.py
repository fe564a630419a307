"""Finds which tensors make up a quantised weight, and which producer's reader is to check it."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from jax_mxmma._checkpoints import configs
from jax_mxmma._checkpoints.configs import Config, Configs, Documents
from jax_mxmma._checkpoints.configured import compressed_tensors, deepseek, modelopt, quark
from jax_mxmma._checkpoints.configured.weight import ROLES, SCALE_ALIASES, Weight
from jax_mxmma._checkpoints.errors import interpreting
from jax_mxmma._checkpoints.safetensors_file import Shard
from jax_mxmma._checkpoints.tensors import Entry, Pending, Tensor, among, first_fit, plain
from jax_mxmma._core.formats import I32

# By `quant_method`.
PRODUCERS = {
    **dict.fromkeys(("compressed-tensors", "compressed_tensors"), compressed_tensors),
    **dict.fromkeys(
        ("fp8", "mxfp8", "mxfp4", "fbgemm_fp8", "w8a8_fp8", deepseek.IMPLIED), deepseek
    ),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), modelopt),
    "quark": quark,
}
KNOWN = (
    "compressed-tensors, Quark, ModelOpt, torchao, MLX, gpt-oss or the `fp8` method, or the "
    "`qweight` of GPTQ or AWQ"
)

_PREFIX = re.compile("(.*)weight|(.*_)scale_inv")


def entries(
    documents: Documents,
    known: Configs,
    shards: list[Shard],
    tensors: Mapping[str, Tensor],
    swizzled: bool | None,
) -> Iterator[Entry]:
    post_processed = {shard.file for shard in shards if configs.METADATA_KEY in shard.metadata}

    def check(prefix: str, parts: Mapping[str, Tensor]) -> Pending:
        first, found = next(iter(parts.values())), known.find()
        if found is None and _has_alias(parts):
            found = Config(first.file.path, deepseek.IMPLIED, {}, documents.model, documents)
        if found is None:
            raise first.error(
                "is quantised, but no config.json beside the file has a quantization_config to "
                "name its format"
            )
        is_post_processed = parts.get("scale", first).file in post_processed
        return _check(Weight(prefix, parts, found, is_post_processed, swizzled, tensors))

    for name, prefix, parts in _weights(tensors):
        if _is_quantized(parts, known.declared is not None):
            stored = {x.name: x for x in parts.values()}
            yield Entry(name, stored, functools.partial(check, prefix, parts))
            if _has_alias(parts):
                yield plain(parts["scale"], owner=name)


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
        if "data" not in parts or parts["data"].dtype != I32.dtype:
            parts.pop("shape", None)  # Only codes in words need it.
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
        return holds_codes(parts["data"]) and (has_config or has_scale)
    return has_scale and has_config


def _has_alias(parts: Mapping[str, Tensor]) -> bool:
    return "scale" in parts and not parts["scale"].name.endswith(ROLES["scale"])


def holds_codes(tensor: Tensor) -> bool:
    is_narrow = tensor.dtype.itemsize == 1 and tensor.dtype != np.bool_
    is_packed_words = tensor.dtype.kind in "iu" and tensor.dtype.itemsize <= 4
    return len(tensor.shape) >= 2 and (is_narrow or is_packed_words)


def _check(weight: Weight) -> Pending:
    with interpreting(weight.config.file, f"the config of tensor {weight.first}"):
        producer = PRODUCERS.get(weight.config.producer)
        if producer is None:
            raise weight.unsupported(f"weights; expected those of {KNOWN}")
        checks: list[Callable[[], Pending]] = list(producer.candidates(weight))
        if producer is deepseek and weight.config.modelopt.get("quant_algo"):
            # ModelOpt keeps the method of an FP8 model whose experts it requantises.
            checks += modelopt.candidates(weight)
        elif producer is not deepseek and _has_alias(weight.parts):
            # A layer that was left as it was in the original model.
            checks += deepseek.candidates(weight)
        return first_fit(checks)
