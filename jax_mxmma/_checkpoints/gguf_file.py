"""GGUF, llama.cpp's container. An MXFP4 block is its scale byte and then 16 bytes of elements."""

import functools
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from jax_mxmma._checkpoints.folder import numbered_set
from jax_mxmma._checkpoints.tensors import (
    CheckpointError,
    Entry,
    Tensor,
    plain,
    quantized,
    refused,
)
from jax_mxmma._core.formats import BF16, F32, SCALED_FORMATS, U8

MAGIC = b"GGUF"

# The types that llama.cpp gives to the other tensors of an MXFP4 model.
_EXPANDED = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")


class _Reader(gguf.GGUFReader):
    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, Any, Any, Any]:
        """Steps over lists, of which the library would make an object for each vocabulary item."""
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        raw = self.data.data
        item, count = struct.unpack_from("<IQ", raw, orig_offs)
        end = orig_offs + struct.calcsize("<IQ")
        if item in self.gguf_scalar_to_np:
            end += count * np.dtype(self.gguf_scalar_to_np[item]).itemsize
        elif item == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", raw, end)[0]
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        return end - orig_offs, [], [], []

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """Names the tensor at fault, which the library's own errors do not."""
        tensors = []
        for field in fields:
            try:
                super()._build_tensors(start_offs, [field])
            except ValueError as error:
                raise ValueError(f"at tensor {field.name!r}: {error}") from error
            tensors += self.tensors
        self.tensors = tensors


def entries(file: Path) -> list[Entry]:
    count, stored = _open(file)
    if count > 1:
        files = numbered_set(file)
        if len(files) != count:
            raise CheckpointError(
                f"{file}: this is one of {count} shards, and its name does not lead to the "
                f"others; expected one that ends like -00001-of-{count:05}.gguf"
            )
        stored = [tensor for shard in files for tensor in _open(shard)[1]]
    has_mxfp4 = any(kind == Type.MXFP4 for kind, _ in stored)
    return [_entry(kind, tensor, has_mxfp4) for kind, tensor in stored]


def _open(file: Path) -> tuple[int, list[tuple[Type, Tensor]]]:
    """How many shards the model has, and this one's tensors. Those of ggml's types are bytes."""
    with file.open("rb") as stream:
        if stream.read(6) == MAGIC + b"\0\0":  # The high bytes of the version come first.
            raise CheckpointError(f"{file}: big-endian GGUF is unsupported")
    try:
        reader = _Reader(file)
        split = reader.get_field(gguf.Keys.Split.LLM_KV_SPLIT_COUNT)
        count = int(split.contents()) if split else 1
    except (LookupError, OverflowError, TypeError, ValueError, struct.error) as error:
        raise CheckpointError(f"{file}: truncated or damaged GGUF file ({error})") from error
    return count, [
        (t.tensor_type, Tensor(file, t.data_offset, t.name, t.data.dtype, t.data.shape))
        for t in reader.tensors
    ]


def _entry(kind: Type, tensor: Tensor, has_mxfp4: bool) -> Entry:
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if tensor.dtype != U8.dtype:
        return plain(tensor)
    if kind == Type.BF16:
        return plain(tensor.regrouped(2, 1, lambda pairs: pairs.view(BF16.dtype), BF16.dtype))
    if kind == Type.MXFP4:
        data = tensor.regrouped(block_bytes, block_bytes - 1, _pair_neighbours)
        scale = tensor.regrouped(block_bytes, 1, lambda blocks: blocks[:, :1])
        check = functools.partial(quantized, SCALED_FORMATS["mxfp4"], data, scale)
        return Entry(tensor.name, {tensor.name: tensor}, check)
    # Expanding a model that has no MXFP4 in it would only multiply its size.
    if kind.name in _EXPANDED and has_mxfp4:
        expand = functools.partial(gguf.dequantize, qtype=kind)
        return plain(tensor.regrouped(block_bytes, block, expand, F32.dtype))
    return refused(tensor, f"is in the unsupported scheme {kind.name}; expected MXFP4")


def _pair_neighbours(blocks: np.ndarray) -> np.ndarray:
    """ggml's byte j holds elements j and j + 16; ours holds 2j and 2j + 1."""
    even, odd = blocks[:, 1::2], blocks[:, 2::2]
    return np.hstack([(even & 0x0F) | (odd << 4), (even >> 4) | (odd & 0xF0)])
