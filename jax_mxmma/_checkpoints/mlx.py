"""MLX: `x.weight` holds codes in uint32 words, which are our string of bits, beside `x.scales`."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_mxmma._checkpoints.configs import read_json
from jax_mxmma._checkpoints.layouts import quantized
from jax_mxmma._checkpoints.tensors import (
    PIECE_BYTES,
    Entry,
    Pending,
    Tensor,
    aligned,
    among,
    as_array,
    first_fit,
    interpreting,
    needed,
    plain,
    undecoded,
)
from jax_mxmma._core.formats import E2M1, E4M3, F32, SCALED_FORMATS, U8, U32, WIDE_FLOATS

_MODES = {"mxfp4": "mxfp4", "mxfp8": "mxfp8_e4m3", "nvfp4": "nvfp4"}
_PARTS = ("weight", "scales", "biases", "global_scale")
# Its `global_scale` is the largest magnitude, which maps to the largest element and scale.
_NVFP4_RANGE = E2M1.largest * E4M3.largest


def entries(folder: Path, tensors: Mapping[str, Tensor], decode: bool) -> Iterator[Entry]:
    file = folder / "config.json"
    model = functools.cache(lambda: read_json(file))
    for name, words in tensors.items():
        if name.rpartition(".")[2] != "weight" or words.dtype != U32.dtype or len(words.shape) < 2:
            continue
        prefix = name.removesuffix("weight")
        parts = among(tensors, *(prefix + part for part in _PARTS))
        if decode:
            yield Entry(name, parts, functools.partial(_check, file, model(), prefix, parts))
        else:
            yield undecoded(parts.pop(name), "MLX's packed words")
            yield from map(plain, parts.values())


def _check(file: Path, model: Any, prefix: str, parts: Mapping[str, Tensor]) -> Pending:
    words, scales = needed(parts, f"{prefix}weight", f"{prefix}scales")
    data = words.viewed(U8.dtype, (*words.shape[:-1], words.shape[-1] * 4))
    largest = parts.get(f"{prefix}global_scale")
    if largest:
        factor = largest.converted(
            largest.shape, lambda x: x.astype("f4") / _NVFP4_RANGE, F32.dtype
        )
        return quantized(SCALED_FORMATS["nvfp4"], data, scales, factor)
    with interpreting(file, f"the config of tensor {words}"):
        table = model.get("quantization") or model.get("quantization_config") or {}
        own = table.get(prefix[:-1])
        rule = own if isinstance(own, dict) else table
        if "bits" not in rule:
            if scales.dtype != U8.dtype:
                raise words.error("is MLX's, but no config.json beside it gives its bits")
            # Each mode has its own number of words for a scale.
            formats = [SCALED_FORMATS[name] for name in _MODES.values()]
            return first_fit(functools.partial(quantized, x, data, scales) for x in formats)
        mode, bits, group = rule.get("mode", "affine"), rule["bits"], rule.get("group_size", 64)
        if mode == "affine":
            (biases,) = needed(parts, f"{prefix}biases")
            return as_array(_affine(data, scales, biases, bits, group))
        if mode not in _MODES:
            raise words.error(
                f"is in an unsupported scheme: {file.name} gives it MLX's mode {mode!r}; expected "
                f"{[*_MODES, 'affine']}"
            )
    return quantized(SCALED_FORMATS[_MODES[mode]], data, scales)


def _affine(data: Tensor, scales: Tensor, biases: Tensor, bits: int, group: int) -> Tensor:
    """Expands `code * scale + bias`, in which MX models keep their other layers."""
    if bits not in range(1, 9) or group <= 0 or group % 8:
        raise ValueError(f"bits is {bits} and group_size is {group}")
    *rows, row_bytes = data.shape
    group_bytes = group * bits // 8
    for part in (scales, biases):
        if part.shape != (*rows, row_bytes / group_bytes):
            raise data.error(
                f"disagrees with the shape of {part}: expected one for every {group} codes of "
                f"{bits} bits"
            )
        if part.dtype not in [element.dtype for element in WIDE_FLOATS]:
            raise part.error("has the wrong type for MLX's affine mode; expected floats")

    def expand(raw: np.ndarray) -> np.ndarray:
        groups = raw.reshape(-1, group_bytes)
        scale, bias = (part.read().reshape(-1, 1) for part in (scales, biases))
        result, step = aligned((len(groups), group), F32.dtype), max(PIECE_BYTES // group, 1)
        shifts = np.arange(8, dtype=np.uint64) * bits
        for start in range(0, len(groups), step):
            piece = slice(start, start + step)
            # Eight codes fill `bits` bytes, and so fit one 64-bit word.
            words = np.pad(groups[piece].reshape(-1, bits), ((0, 0), (0, 8 - bits))).view("<u8")
            codes = np.float32(words >> shifts & (1 << bits) - 1).reshape(-1, group)
            result[piece] = codes * np.float32(scale[piece]) + np.float32(bias[piece])
        return result

    return data.converted((*rows, row_bytes * 8 // bits), expand, F32.dtype)
