"""torchao: metadata describes each weight, and `x.weight` has parts like `x._weight_qdata`."""

import functools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_mxmma._checkpoints.safetensors_file import Shard
from jax_mxmma._checkpoints.tensors import (
    Entry,
    Read,
    Tensor,
    among,
    interpreting,
    needed,
    quantized,
    refused,
)
from jax_mxmma._core.formats import SCALED_FORMATS, U8, Format

KEY = "tensor_names"

_ELEMENTS = {
    "float4_e2m1fn_x2": "mxfp4",
    "fp6_e2m3": "mxfp6_e2m3",
    "fp6_e3m2": "mxfp6_e3m2",
    "float8_e4m3fn": "mxfp8_e4m3",
    "float8_e5m2": "mxfp8_e5m2",
}
# cuBLAS's swizzle: scales are padded to tiles of 128 rows by 4, and in a tile row 32i + j is
# stored as row 4j + i.
_TILE_ROWS, _TILE_COLUMNS, _INTERLEAVE = 128, 4, 4


def entries(shards: list[Shard], tensors: Mapping[str, Tensor]) -> Iterator[Entry]:
    """Every shard describes the whole model, and a weight's parts may lie in different ones."""
    described: set[str] = set()
    taken: set[str] = set()
    for shard in shards:
        with interpreting(shard.file, "torchao's metadata"):
            for name in set(json.loads(shard.metadata.get(KEY, "[]"))) - described:
                described.add(name)
                description = json.loads(shard.metadata[name])
                module, _, attribute = name.rpartition(".")
                prefix = f"{module}._{attribute}_"
                suffixes = description.get("_tensor_data_names", [])
                # The activations' scale is no part of the weight, and stays a tensor of its own.
                names = [prefix + suffix for suffix in suffixes if not suffix.startswith("act_")]
                if parts := among(tensors, *names):
                    check = functools.partial(_check, prefix, names, parts, description)
                    taken.update(parts)
                    yield Entry(name, parts, check)
    for name, tensor in tensors.items():
        if name.endswith("._weight_qdata") and name not in taken:
            yield refused(tensor, "is torchao's, but the metadata that names its format is missing")


def _check(
    prefix: str, names: list[str], parts: Mapping[str, Tensor], description: dict[str, Any]
) -> Read:
    first, *_ = needed(parts, *names)
    with interpreting(first.file, f"the metadata of tensor {first}"):
        format = _format(first, description)
        is_swizzled = description["_data"].get("is_swizzled_scales", False)
    data, scale = needed(parts, f"{prefix}qdata", f"{prefix}scale")
    if format.element.bits == 6:
        if data.dtype != U8.dtype or not data.shape or data.shape[-1] % format.block:
            raise data.error(f"is not whole blocks of {format.name}, one uint8 for each element")
        data = data.regrouped(4, 3, _pack_six_bits)
    if is_swizzled and data.shape:
        columns = format.blocks(data.shape[-1] * 8 // format.element.bits)
        scale = _unswizzled(scale, data, columns)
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
            f"is in the unsupported torchao scheme {scheme}; expected MXTensor or NVFP4Tensor"
        )
    format = SCALED_FORMATS[name]
    if fields["block_size"] != format.block:
        raise tensor.error(
            f"has the unsupported block size {fields['block_size']}; {name} has {format.block}"
        )
    return format


def _pack_six_bits(codes: np.ndarray) -> np.ndarray:
    a, b, c, d = (codes & 0x3F).T
    return np.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], axis=1)


def _unswizzled(scale: Tensor, data: Tensor, columns: int) -> Tensor:
    rows = math.prod(data.shape[:-1])  # torchao swizzles stacked experts as one tall matrix.
    down, across = -(-rows // _TILE_ROWS), -(-columns // _TILE_COLUMNS)
    padded = (down * _TILE_ROWS, across * _TILE_COLUMNS)
    if math.prod(scale.shape) != math.prod(padded):
        raise data.error(
            f"disagrees with the shape of {scale}: expected {math.prod(padded)} swizzled scales"
        )

    def unswizzle(array: np.ndarray) -> np.ndarray:
        tiles = array.reshape(down, across, _TILE_ROWS // _INTERLEAVE, _INTERLEAVE, _TILE_COLUMNS)
        return tiles.transpose(0, 3, 2, 1, 4).reshape(padded)[:rows, :columns]

    return scale.converted((*data.shape[:-1], columns), unswizzle)
