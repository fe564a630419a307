"""Our own layout, as in docs/internals/checkpoint-layouts.md. Every version must stay readable."""

import functools
import json
import os
from collections.abc import Iterator
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jax_mxmma._checkpoints import trees
from jax_mxmma._checkpoints.arguments import as_path, check_item, require
from jax_mxmma._checkpoints.errors import CheckpointError, interpreting
from jax_mxmma._checkpoints.layouts import quantized
from jax_mxmma._checkpoints.nesting import parse_json
from jax_mxmma._checkpoints.safetensors_file import DTYPES, Shard, write_shard
from jax_mxmma._checkpoints.tensors import (
    Entry,
    Pending,
    Tensor,
    as_array,
    plain,
)
from jax_mxmma._core.files import check_replaceable, replacing
from jax_mxmma._core.formats import INTEGER_FORMATS, U8, scaled_format
from jax_mxmma._ops.mxarray import MXArray, format_of, parts_of

KEY = "jax_mxmma"
# Version 2 adds the FP8 formats with float32 scales, 3 several blocked axes, and 4 the integer
# formats. A file gets the earliest that can hold it.
VERSIONS = (1, 2, 3, 4)
# The parts that a weight has only where its description says so.
_FURTHER_PARTS = ("global_scale", "zero_point", "offset")

# Types that safetensors lacks or packs. They are stored as NumPy holds them, a byte an element.
_NARROW_DTYPES = {
    name: np.dtype(getattr(ml_dtypes, name))
    for name in ("int4", "uint4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn")
}


def save(path: str | os.PathLike[str], tensors: Any) -> None:
    """Writes any pytree as one safetensors file, which `load` reads back.

    A leaf's name is its path joined by dots. Functions are left out, and `load`'s `like` has them.
    The round trip keeps every bit. `path` is replaced atomically: after a failure or a crash it
    holds either what it held before or the whole new file. A link is replaced, not followed.
    """
    require("save", "safetensors")
    path = as_path("path", path)
    tensors = {name: trees.as_stored(x) for name, x in trees.flatten("tensors", tensors).items()}
    if path.is_dir():
        raise IsADirectoryError(f"path is the folder {path}; expected the name of a file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"path is {path}, but there is no folder {path.parent}")
    check_replaceable("path", path)
    arrays: dict[str, np.ndarray] = {}
    descriptions = {}
    for name, tensor in tensors.items():
        check_item(name, tensor)
        parts, description = _flatten(name, tensor)
        for part in parts:
            if part != name and part in tensors:
                raise ValueError(f"tensors has both {part!r} and {name!r}, which is stored there")
        arrays.update(parts)
        if description:
            descriptions[name] = description
    version = max((_version(x) for x in tensors.values() if isinstance(x, MXArray)), default=1)
    layout = json.dumps({"version": version, "tensors": descriptions}, sort_keys=True)

    with replacing(path) as draft:
        write_shard(draft, arrays, {KEY: layout}, path)


def _version(q: MXArray) -> int:
    if q.format in INTEGER_FORMATS:
        return 4
    return 3 if len(q.blocked_axes) > 1 else 2 if format_of(q).has_float_scale else 1


def _flatten(
    name: str, tensor: MXArray | jax.Array | np.ndarray
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays that store one tensor, and what the metadata must say about them."""
    if isinstance(tensor, MXArray):
        bits = {part: np.asarray(leaf) for part, leaf in parts_of(tensor).items()}
        parts = {
            # Whatever is wider than a byte is stored in its own type.
            f"{name}.{x.name}": bits[x.name].view(x.dtype if x.dtype.itemsize > 1 else np.uint8)
            for x in format_of(tensor).parts
            if x.name in bits
        }
        return parts, {
            "format": tensor.format,
            "shape": tensor.shape,
            "axis": tensor.blocked_axes if len(tensor.blocked_axes) > 1 else tensor.axis,
            "float_type": tensor.dtype.name,
            "global_scale": False,  # Earlier releases need this key.
        } | {part: True for part in _FURTHER_PARTS if part in bits}
    if tensor.dtype.name in _NARROW_DTYPES:
        return {name: np.asarray(tensor).view(np.uint8)}, {"dtype": tensor.dtype.name}
    if tensor.dtype.name not in [dtype.name for dtype in DTYPES.values()]:
        raise TypeError(f"tensors[{name!r}] has type {tensor.dtype}, which safetensors lacks")
    return {name: np.asarray(tensor)}, {}


def entries(shard: Shard) -> Iterator[Entry]:
    rest = dict(shard.tensors)
    with interpreting(shard.file, f"the {KEY} metadata"):
        layout = parse_json(shard.metadata[KEY])
        if layout["version"] not in VERSIONS:
            raise CheckpointError(
                f"{shard.file}: the format version is {layout['version']!r}, and this release of "
                f"jax_mxmma reads up to version {VERSIONS[-1]}; upgrade it"
            )
        for name, description in layout["tensors"].items():
            if "dtype" in description:
                suffixes = [""]
            else:
                further = filter(description.get, _FURTHER_PARTS)
                suffixes = [f".{part}" for part in ("data", "scale", *further)]
            for part in (name + suffix for suffix in suffixes):
                if part not in rest:
                    raise CheckpointError(f"{shard.file}: tensor {part!r} is missing")
            parts = {name + suffix: rest.pop(name + suffix) for suffix in suffixes}
            yield Entry(name, parts, functools.partial(_check, description, *parts.values()))
    yield from map(plain, rest.values())


def _check(description: dict[str, Any], first: Tensor, *scales: Tensor) -> Pending:
    with interpreting(first.file, f"the metadata of tensor {first}"):
        if scales:
            return _weight(description, first, *scales)
        dtype = _NARROW_DTYPES[description["dtype"]]
    if first.dtype != U8.dtype:
        raise first.error(f"has the wrong type for {dtype.name}; expected uint8")
    return as_array(first.viewed(dtype))


def _weight(description: dict[str, Any], data: Tensor, scale: Tensor, *further: Tensor) -> Pending:
    """The scales' type tells the rows of an integer family apart."""
    family = scaled_format(description["format"])
    format = family.with_scales(scale.dtype, bool(description.get("offset")))
    found = [f"{x.name.rpartition('.')[2]} in {x.dtype}" for x in further]
    expected = [f"{x.name} in {x.dtype}" for x in format.parts[2:] if further or not x.is_optional]
    if found != expected:
        raise data.error(f"has {found} beside its scales; expected {expected} for {format}")
    axis = tuple(axis) if isinstance(axis := description["axis"], list) else axis
    shape, dtype = tuple(description["shape"]), description.get("float_type")
    return quantized(format, data, scale, *further)._replace(shape=shape, axis=axis, dtype=dtype)
