"""The header of one safetensors file, and writing such a file.

The library checks the file. It cannot return 8-bit floats without PyTorch, so we read the bytes
of each tensor from where the checked header puts them.
"""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jax_mxmma._checkpoints.tensors import CheckpointError, Tensor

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
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # The format's own limit.


class Shard(NamedTuple):
    file: Path
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def open_shard(file: Path) -> Shard:
    import safetensors

    with file.open("rb") as stream:
        start = stream.read(64)
    try:
        with safetensors.safe_open(file, framework="numpy") as checked:
            metadata = checked.metadata() or {}
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{file}: {_diagnose(file, start)} ({error})") from error
    offset, header = _header(file)
    tensors = {name: _tensor(file, offset, name, fields) for name, fields in header.items()}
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


def _header(file: Path) -> tuple[int, dict[str, Any]]:
    """Where the tensors' bytes start, and their descriptions in the order of those bytes."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        header = json.loads(stream.read(min(length, _LONGEST_HEADER)))
    header.pop("__metadata__", None)
    ordered = sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    return _LENGTH_BYTES + length, dict(ordered)


def _tensor(file: Path, offset: int, name: str, fields: dict[str, Any]) -> Tensor:
    code, shape = fields["dtype"], tuple(fields["shape"])
    if code == "F4" and shape and shape[-1] % 2 == 0:
        # PyTorch's float4_e2m1fn_x2: our pairs, in a header that counts elements.
        code, shape = "U8", (*shape[:-1], shape[-1] // 2)
    if code not in DTYPES:
        raise CheckpointError(f"{file}: tensor {name!r} has the unsupported type {code}")
    return Tensor(file, offset + fields["data_offsets"][0], name, DTYPES[code], shape)


def _diagnose(file: Path, start: bytes) -> str:
    """Says why the library refused a file. Its own message names neither cause nor tensor."""
    size = file.stat().st_size
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        offset, header = _header(file)
        for name, fields in header.items():
            if (end := offset + fields["data_offsets"][1]) > size:
                return f"truncated: tensor {name!r} ends at byte {end}, and the file has {size}"
    if start[_LENGTH_BYTES:].startswith(b"{") or size <= _LENGTH_BYTES:
        return "truncated or damaged: its header does not describe its contents"
    if start.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the weights; fetch them with `git lfs pull`"
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return "this is a pickle or zip archive, which is never read; convert it to safetensors"
    return "neither a safetensors nor a GGUF file"
