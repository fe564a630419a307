"""The header of one safetensors file, and writing such a file.

The library opens files only by path, and cannot return 8-bit floats without PyTorch, so it is
used for writing alone.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jax_mxmma._checkpoints.errors import CheckpointError, interpreting
from jax_mxmma._checkpoints.nesting import parse_json
from jax_mxmma._checkpoints.snapshot import File
from jax_mxmma._checkpoints.tensors import Tensor

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
# PyTorch's float4_e2m1fn_x2: our pairs, in a header that counts elements.
PAIRS = "F4"
_PACKED_BITS = {PAIRS: 4, "F6_E2M3": 6, "F6_E3M2": 6}
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # The format's own limit.


class Shard(NamedTuple):
    file: File
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def open_shard(file: File) -> Shard:
    start, size = file.read(64), file.version.size
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > _LONGEST_HEADER or (base := _LENGTH_BYTES + length) > size:
        raise CheckpointError(f"{file}: {_diagnose(start)}")
    tensors, end = {}, base
    with interpreting(file, "the safetensors header"):
        header = parse_json(file.read(base)[_LENGTH_BYTES:].decode())
        metadata = header.pop("__metadata__", None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise TypeError("the metadata holds more than strings")
        for name, fields in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            tensors[name] = tensor = _tensor(file, base, name, fields)
            if tensor.offset != end:
                raise tensor.error(f"starts at byte {tensor.offset}; expected byte {end}")
            if (end := base + fields["data_offsets"][1]) > size:
                raise tensor.error(f"is truncated: it ends at byte {end}, and the file has {size}")
    if end != size:
        raise CheckpointError(f"{file}: its tensors end at byte {end}, and the file has {size}")
    return Shard(file, tensors, metadata)


def write_shard(
    file: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str], destination: Path
) -> None:
    """`file` is a draft, so an error names the `destination` that the caller asked for."""
    import safetensors.numpy

    # The library writes an array's memory as it lies, whatever the strides.
    ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    try:
        safetensors.numpy.save_file(ordered, file, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"{destination} could not be written: {error}") from error


def _tensor(file: File, base: int, name: str, fields: dict[str, Any]) -> Tensor:
    code, shape, (start, stop) = fields["dtype"], tuple(fields["shape"]), fields["data_offsets"]
    if not all(type(n) is int and 0 <= n < 2**63 for n in (*shape, start, stop, stop - start)):
        raise ValueError(f"tensor {name!r} has the shape {shape} and the bytes {start} to {stop}")
    bits = DTYPES[code].itemsize * 8 if code in DTYPES else _PACKED_BITS.get(code)
    if bits and math.prod(shape) * bits != (stop - start) * 8:
        raise ValueError(f"tensor {name!r} is {code}{list(shape)}, but has {stop - start} bytes")
    if code in DTYPES:
        return Tensor(file, base + start, name, DTYPES[code], shape)
    has_rows = bits and shape and shape[-1] * bits % 8 == 0
    shape = (*shape[:-1], shape[-1] * bits // 8) if has_rows else (stop - start,)
    return Tensor(file, base + start, name, DTYPES["U8"], shape, packed_as=str(code) or "?")


def _diagnose(start: bytes) -> str:
    """Says what a file is, if it does not start with the length of a header that it holds."""
    if start[_LENGTH_BYTES:].startswith(b"{") or len(start) <= _LENGTH_BYTES:
        return "truncated or damaged: it does not hold the header that it announces"
    if start.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the weights; fetch them with `git lfs pull`"
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return "this is a pickle or zip archive, which is never read; convert it to safetensors"
    return "neither a safetensors nor a GGUF file"
