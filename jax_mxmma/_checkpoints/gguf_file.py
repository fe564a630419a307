"""GGUF, llama.cpp's container. Tensors keep its names, and with them its order of rows."""

import functools
import math
from collections.abc import Iterator, Mapping

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from jax_mxmma._checkpoints import gguf_fp4, gguf_integers
from jax_mxmma._checkpoints.companions import guarded
from jax_mxmma._checkpoints.errors import CheckpointError
from jax_mxmma._checkpoints.folder import find_shard, numbered_set
from jax_mxmma._checkpoints.gguf_header import Described, Header, read_header
from jax_mxmma._checkpoints.layouts import for_each_row
from jax_mxmma._checkpoints.safetensors_file import DTYPES
from jax_mxmma._checkpoints.snapshot import File, Snapshot
from jax_mxmma._checkpoints.tensors import Entry, Pending, Tensor, aligned, as_array, plain, refused
from jax_mxmma._core.formats import F32, U8

# Ollama first wrote MXFP4 under a number that ggml had retired, with the elements in our order.
_OLLAMA_MXFP4 = 4
_TYPES = {kind.value: kind for kind in Type} | {_OLLAMA_MXFP4: Type.MXFP4}
# PrismML's fork rotates the inputs of a file's layers if its metadata has keys like this.
_ROTATION = "prism.hadamard."


def entries(snapshot: Snapshot, file: File, decode: bool) -> Iterator[Entry]:
    headers = _headers(snapshot, file)
    stored = [(x.kind, _tensor(header, x)) for header in headers for x in header.tensors]
    tensors = {tensor.name: tensor for _, tensor in stored}
    rotation = next((x for h in headers for x in h.settings if x.startswith(_ROTATION)), None)
    multipliers = {t.name: x for kind, t in stored if (x := _multiplier(kind, t, tensors))}
    owners = {scale.name: name for name, scale in multipliers.items()}
    layers, others = [], {}
    for kind, tensor in stored:
        name, size = tensor.name, tensor.file.version.size
        if tensor.nbytes and (end := tensor.offset + tensor.nbytes) > size:
            yield refused(
                tensor,
                f"is truncated: as type {kind} it ends at byte {end}, and the file has {size}",
            )
        elif not decode:
            yield plain(tensor)
        elif rotation and len(tensor.shape) > 1:
            yield refused(tensor, f"is in an unsupported scheme: {rotation} rotates layers' inputs")
        elif name in owners and not tensor.packed_as:
            yield plain(tensor, owners[name])
        else:
            check = functools.partial(_check, kind, tensor, multipliers.get(name))
            entry = Entry(name, {name: tensor}, check)
            if tensor.dtype == U8.dtype and name.endswith("weight"):
                layers.append(entry)
            else:
                others[name] = tensor
                yield entry
    yield from guarded(layers, others)


def _headers(snapshot: Snapshot, file: File) -> list[Header]:
    header = read_header(file)
    if (count := header.settings.get(gguf.Keys.Split.LLM_KV_SPLIT_COUNT) or 1) == 1:
        return [header]
    if len(paths := numbered_set(file.path)) != count:
        raise CheckpointError(
            f"{file}: this is one of {count} shards, and its name does not lead to the "
            f"others; expected one that ends like -00001-of-{count:05}.gguf"
        )
    files = [find_shard(snapshot, path, f"{file.path.name} needs it") for path in paths]
    snapshot.settle()
    return [read_header(shard) for shard in files]


def _tensor(header: Header, described: Described) -> Tensor:
    """A tensor as it is stored: an array, rows of blocks, or the bytes of a type unknown to us."""
    name, shape, number, offset, room = described
    make = functools.partial(Tensor, header.file, offset, name)
    if (kind := _TYPES.get(number)) is None:
        label = f"the GGUF type {number}, which is unknown"
        return make(U8.dtype, (room or min(math.prod(shape), 1),), packed_as=label)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if not shape or shape[-1] % block == 0:
        if kind.name in DTYPES:
            tensor = make(DTYPES[kind.name], shape)
        else:
            tensor = make(U8.dtype, (*shape[:-1], math.prod(shape[-1:]) // block * block_bytes))
        # Forks give the same numbers to types of their own, and only the size tells them apart.
        fits = 0 <= room - tensor.nbytes < (header.alignment if block > 1 else math.inf)
        is_cut = offset + min(tensor.nbytes, room + 1) > header.file.version.size
        if (shape or block == 1) and (fits or is_cut or not tensor.nbytes):
            return tensor
    label = f"the GGUF type {number}, but {room} bytes for {list(shape)} are not ggml's {kind.name}"
    return make(U8.dtype, (room,), packed_as=label)


def _multiplier(kind: int, weight: Tensor, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """llama.cpp multiplies a product with `x.weight` by `x.scale`: one value, or one an expert."""
    layer, _, leaf = weight.name.rpartition(".")
    scale = tensors.get(f"{layer}.scale") if leaf == "weight" and len(weight.shape) > 1 else None
    # Beside other types, a `scale` of another shape is a parameter of the model.
    if scale and kind != Type.NVFP4 and scale.shape not in ((1,), weight.shape[:-2], ()):
        return None
    return scale


def _check(number: int, tensor: Tensor, multiplier: Tensor | None) -> Pending:
    if tensor.packed_as:
        raise tensor.error(f"is in an unsupported scheme: it has {tensor.packed_as}")
    kind, is_paired = _TYPES[number], number == _OLLAMA_MXFP4
    if kind == Type.NVFP4:
        return gguf_fp4.nvfp4(tensor, multiplier)
    if kind in gguf_integers.TYPES and multiplier is None:
        return gguf_integers.packed(kind, tensor)
    if kind != Type.MXFP4:
        values = _expanded(kind, tensor)
    elif multiplier is None:
        return gguf_fp4.mxfp4(tensor, is_paired)
    elif packed := gguf_fp4.multiplied_mxfp4(tensor, is_paired, multiplier):
        return packed
    else:
        values = gguf_fp4.expanded_mxfp4(tensor, is_paired)
    return as_array(values if multiplier is None else _multiplied(values, multiplier))


def _multiplied(values: Tensor, multiplier: Tensor) -> Tensor:
    factors = for_each_row(multiplier, values)

    def multiply(array: np.ndarray) -> np.ndarray:
        out = array if array.dtype == F32.dtype else aligned(array.shape, F32.dtype)
        return np.multiply(array, factors.read(), out, dtype=np.float32)

    return values.converted(values.shape, multiply, F32.dtype)


def _expanded(kind: Type, tensor: Tensor) -> Tensor:
    if tensor.dtype != U8.dtype:
        return tensor
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    expand = functools.partial(gguf_integers.dequantized, kind=kind)
    try:
        expand(np.zeros((1, block_bytes), np.uint8))
    except NotImplementedError:
        raise tensor.error(
            f"is in the unsupported scheme {kind.name}; expected MXFP4, NVFP4 or a type that the "
            "gguf library expands"
        ) from None
    return tensor.regrouped(block_bytes, block, expand, F32.dtype)
