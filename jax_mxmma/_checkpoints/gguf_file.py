"""GGUF, llama.cpp's container. An FP4 block is its scale bytes and then its elements."""

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from jax_mxmma._checkpoints.folder import numbered_set
from jax_mxmma._checkpoints.layouts import for_each_row, quantized
from jax_mxmma._checkpoints.tensors import (
    CheckpointError,
    Entry,
    Pending,
    Tensor,
    as_array,
    plain,
)
from jax_mxmma._core.formats import BF16, F32, SCALED_FORMATS, U8, Format

MAGIC = b"GGUF"

_FORMATS = {Type.MXFP4: SCALED_FORMATS["mxfp4"], Type.NVFP4: SCALED_FORMATS["nvfp4"]}
_UNSCALED = (
    "is returned without the multiplier that its `.scale` tensor holds; decode=True applies it"
)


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


def entries(file: Path, decode: bool) -> Iterator[Entry]:
    count, stored = _open(file)
    if count > 1:
        files = numbered_set(file)
        if len(files) != count:
            raise CheckpointError(
                f"{file}: this is one of {count} shards, and its name does not lead to the "
                f"others; expected one that ends like -00001-of-{count:05}.gguf"
            )
        stored = [tensor for shard in files for tensor in _open(shard)[1]]
    tensors = {tensor.name: tensor for _, tensor in stored}
    multipliers = {t.name: x for kind, t in stored if (x := _multiplier(kind, t, tensors))}
    owners = {
        multipliers[tensor.name].name: tensor.name
        for kind, tensor in stored
        if tensor.name in multipliers and (decode or kind == Type.NVFP4)
    }
    for kind, tensor in stored:
        if tensor.name in owners:
            yield plain(tensor, owners[tensor.name])
        else:
            check = functools.partial(_check, kind, tensor, multipliers.get(tensor.name), decode)
            yield Entry(tensor.name, {tensor.name: tensor}, check)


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


def _multiplier(kind: Type, weight: Tensor, tensors: dict[str, Tensor]) -> Tensor | None:
    """llama.cpp multiplies a product with `x.weight` by `x.scale`: one value, or one an expert."""
    layer, _, leaf = weight.name.rpartition(".")
    scale = tensors.get(f"{layer}.scale") if leaf == "weight" and len(weight.shape) > 1 else None
    # Beside other types, a `scale` of another shape is a parameter of the model.
    if scale and kind != Type.NVFP4 and scale.shape not in ((1,), weight.shape[:-2]):
        return None
    return scale


def _check(kind: Type, tensor: Tensor, multiplier: Tensor | None, decode: bool) -> Pending:
    if kind == Type.NVFP4:
        return _fp4(kind, tensor, multiplier)
    item = _fp4(kind, tensor) if kind in _FORMATS else as_array(_expanded(kind, tensor))
    if multiplier is None:
        return item
    if not decode:
        return item._replace(warning=_UNSCALED)
    if item.format:
        raise multiplier.error(f"belongs to an unsupported scheme: {kind.name} with a multiplier")
    (values,) = item.leaves
    factors = for_each_row(multiplier, values)

    def multiply(array: np.ndarray) -> np.ndarray:
        return np.multiply(array, factors.read(), dtype=np.float32)

    return as_array(values.converted(values.shape, multiply, F32.dtype))


def _expanded(kind: Type, tensor: Tensor) -> Tensor:
    if tensor.dtype != U8.dtype:
        return tensor
    if kind == Type.BF16:
        return tensor.viewed(BF16.dtype, (*tensor.shape[:-1], tensor.shape[-1] // 2))
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    expand = functools.partial(gguf.dequantize, qtype=kind)
    try:
        expand(np.zeros((1, block_bytes), np.uint8))
    except NotImplementedError:
        raise tensor.error(
            f"is in the unsupported scheme {kind.name}; expected MXFP4, NVFP4 or a type that the "
            "gguf library expands"
        ) from None
    return tensor.regrouped(block_bytes, block, expand, F32.dtype)


def _fp4(kind: Type, tensor: Tensor, multiplier: Tensor | None = None) -> Pending:
    format, (block, block_bytes) = _FORMATS[kind], gguf.GGML_QUANT_SIZES[kind]
    count = format.blocks(block)

    def elements(blocks: np.ndarray) -> np.ndarray:
        return _pair_neighbours(blocks[:, count:], format)

    def scales(blocks: np.ndarray) -> np.ndarray:
        codes = blocks[:, :count]
        # ggml's E4M3 scales have no sign, and the code for NaN means zero.
        return np.where(codes == 0x7F, 0, codes & 0x7F) if kind == Type.NVFP4 else codes

    data = tensor.regrouped(block_bytes, block_bytes - count, elements)
    return quantized(format, data, tensor.regrouped(block_bytes, count, scales), multiplier)


def _pair_neighbours(rows: np.ndarray, format: Format) -> np.ndarray:
    """Byte j of a ggml block holds element j of each half; ours holds elements 2j and 2j + 1."""
    blocks = rows.reshape(-1, format.row_bytes(format.block))
    even, odd = blocks[:, ::2], blocks[:, 1::2]
    return np.hstack([(even & 0x0F) | (odd << 4), (even >> 4) | (odd & 0xF0)]).reshape(rows.shape)
