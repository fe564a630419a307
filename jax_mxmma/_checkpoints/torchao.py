"""torchao: metadata describes each weight, and `x.weight` has parts like `x._weight_qdata`."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from jax_mxmma._checkpoints.errors import interpreting
from jax_mxmma._checkpoints.fp8 import fp8
from jax_mxmma._checkpoints.layouts import pack_six_bits, quantized, unswizzled
from jax_mxmma._checkpoints.nesting import parse_json
from jax_mxmma._checkpoints.safetensors_file import Shard
from jax_mxmma._checkpoints.tensors import (
    Entry,
    Pending,
    Tensor,
    among,
    needed,
    refused,
)
from jax_mxmma._core.formats import SCALED_FORMATS, U8, WHOLE, Format

KEY = "tensor_names"

_PARTS = ("qdata", "scale", "per_tensor_scale")
# This is no part of the weight, and stays a tensor of its own.
_INPUT_SCALE = "act_per_tensor_scale"
_ELEMENTS = {
    "float4_e2m1fn_x2": "mxfp4",
    "fp6_e2m3": "mxfp6_e2m3",
    "fp6_e3m2": "mxfp6_e3m2",
    "float8_e4m3fn": "mxfp8_e4m3",
    "float8_e5m2": "mxfp8_e5m2",
}


def entries(shards: list[Shard], tensors: Mapping[str, Tensor]) -> Iterator[Entry]:
    """Every shard describes the whole model, and a weight's parts may lie in different ones."""
    described: set[str] = set()
    taken: set[str] = set()
    for shard in shards:
        with interpreting(shard.file, "torchao's metadata"):
            for name in set(parse_json(shard.metadata.get(KEY, "[]"))) - described:
                described.add(name)
                description = parse_json(shard.metadata[name])
                module, _, attribute = name.rpartition(".")
                prefix = f"{module}._{attribute}_"
                suffixes = description.get("_tensor_data_names", [])
                names = [prefix + suffix for suffix in suffixes if suffix != _INPUT_SCALE]
                if parts := among(tensors, *names):
                    check = functools.partial(_check, prefix, names, parts, description)
                    taken.update(parts)
                    yield Entry(name, parts, check)
    for name, tensor in tensors.items():
        if name.endswith("._weight_qdata") and name not in taken:
            yield refused(tensor, "is torchao's, but the metadata that names its format is missing")


def _check(
    prefix: str, names: list[str], parts: Mapping[str, Tensor], description: dict[str, Any]
) -> Pending:
    if unknown := [name for name in names if name.removeprefix(prefix) not in _PARTS]:
        raise next(iter(parts.values())).error(
            f"is in an unsupported scheme, torchao's {description.get('_type')} with {unknown}; "
            f"expected only {list(_PARTS)}"
        )
    first, *_ = needed(parts, *names)
    with interpreting(first.file, f"the metadata of tensor {first}"):
        if description["_type"] == "Float8Tensor" and len(names) == 2:
            data, scale = needed(parts, f"{prefix}qdata", f"{prefix}scale")
            rows, columns = description["_data"]["block_size"][-2:]
            is_whole = columns == data.shape[-1] and rows in (1, data.shape[-2])
            return fp8(data, scale, (WHOLE, WHOLE) if is_whole else (rows, columns))
        format = _format(first, description)
        is_swizzled = description["_data"].get("is_swizzled_scales", False)
    data, scale = needed(parts, f"{prefix}qdata", f"{prefix}scale")
    if format.element.bits == 6:
        if data.dtype != U8.dtype or not data.shape or data.shape[-1] % format.block:
            raise data.error(f"is not whole blocks of {format.name}, one uint8 for each element")
        data = data.regrouped(4, 3, pack_six_bits)
    if is_swizzled and data.shape:
        columns = format.blocks(data.shape[-1] * 8 // format.element.bits)
        scale = unswizzled(scale, data, columns)
    return quantized(format, data, scale, parts.get(f"{prefix}per_tensor_scale"))


def _format(tensor: Tensor, description: dict[str, Any]) -> Format:
    scheme, fields = description["_type"], description["_data"]
    name = "nvfp4" if scheme == "NVFP4Tensor" else None
    if scheme == "MXTensor":
        element = fields["elem_dtype"]
        element = element["_data"] if isinstance(element, dict) else element
        scheme, name = f"{scheme} of {element}", _ELEMENTS.get(element)
    if name is None:
        raise tensor.error(
            f"is in the unsupported torchao scheme {scheme}; expected MXTensor, NVFP4Tensor or "
            "Float8Tensor"
        )
    format = SCALED_FORMATS[name]
    if fields["block_size"] != format.block:
        raise tensor.error(
            f"has the unsupported block size {fields['block_size']}; {name} has {format.block}"
        )
    return format
