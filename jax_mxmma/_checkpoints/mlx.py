"""MLX: `x.weight` holds codes in uint32 words, which are our string of bits, beside `x.scales`."""

import functools
from collections.abc import Iterator, Mapping

from jax_mxmma._checkpoints import integers, mlx_widths
from jax_mxmma._checkpoints.configs import Documents
from jax_mxmma._checkpoints.errors import interpreting
from jax_mxmma._checkpoints.layouts import quantized
from jax_mxmma._checkpoints.tensors import (
    Entry,
    Pending,
    Tensor,
    among,
    first_fit,
    needed,
)
from jax_mxmma._core.formats import E2M1, E4M3, F32, SCALED_FORMATS, U8, U32

_MODES = {"mxfp4": "mxfp4", "mxfp8": "mxfp8_e4m3", "nvfp4": "nvfp4"}
_PARTS = ("weight", "scales", "biases", "global_scale")
# Its `global_scale` is the largest magnitude, which maps to the largest element and scale.
_NVFP4_RANGE = E2M1.largest * E4M3.largest


def entries(documents: Documents, tensors: Mapping[str, Tensor]) -> Iterator[Entry]:
    for name, words in tensors.items():
        if name.rpartition(".")[2] == "weight" and words.dtype == U32.dtype and words.shape[1:]:
            prefix = name.removesuffix("weight")
            parts = among(tensors, *(prefix + part for part in _PARTS))
            yield Entry(name, parts, functools.partial(_check, documents, tensors, prefix))


def _check(documents: Documents, tensors: Mapping[str, Tensor], prefix: str) -> Pending:
    parts = among(tensors, *(prefix + part for part in _PARTS))
    words, scales = needed(parts, f"{prefix}weight", f"{prefix}scales")
    data = integers.as_bytes(words)
    with interpreting(documents.folder / "config.json", f"the config of tensor {words}"):
        model = documents.model
        table = model.get("quantization") or model.get("quantization_config") or {}
        own = table.get(prefix[:-1])
        rule = own if (is_listed := isinstance(own, dict)) else table
        if (mode := rule.get("mode", "affine")) not in (*_MODES, "affine"):
            raise words.error(
                f"is in an unsupported scheme: config.json gives it MLX's mode {mode!r}; expected "
                f"{[*_MODES, 'affine']}"
            )
        # Only affine has float scales, and each other mode has its own number of words for one.
        modes = [mode] if is_listed else [*_MODES] if scales.dtype == U8.dtype else ["affine"]
        if is_listed and rule.get("global_scale") and len(words.shape) > 2:  # Only experts have it.
            needed(parts, f"{prefix}global_scale")
        if modes != ["affine"]:
            return first_fit(functools.partial(_packed, x, data, prefix, parts) for x in modes)
        _only(parts, prefix, "affine", "biases")
        (biases,) = needed(parts, f"{prefix}biases")
        if "bits" not in rule and not is_listed:
            raise words.error("is MLX's, but no config.json beside it gives its bits")
        scheme = rule.get("bits", 4), rule.get("group_size", 64)
        if scheme[0] not in range(1, 9) or scheme[1] <= 0 or scheme[1] % 8:
            raise ValueError(f"bits and group_size are {scheme}")
        is_open = not is_listed and prefix and scales.shape
        if is_open and (schemes := mlx_widths.fitting(words, scales, scheme)):
            _affine(data, scales, biases, *schemes[0])  # Shapes and types are checked first.
            scheme = mlx_widths.settled(prefix[:-1], schemes, scheme, tensors, model)
        return _affine(data, scales, biases, *scheme)


def _affine(data: Tensor, scales: Tensor, biases: Tensor, bits: int, group: int) -> Pending:
    groups, spare = divmod(data.shape[-1] * 8, bits * group)
    if spare or not groups:
        raise data.error(
            f"disagrees with the shape of {scales}: expected whole groups of {group} codes of "
            f"{bits} bits"
        )
    return integers.Integers(data, groups * group, bits, group, scales, offset=biases).checked()


def _only(parts: Mapping[str, Tensor], prefix: str, mode: str, third: str) -> None:
    for name, part in parts.items():
        if name.removeprefix(prefix) not in ("weight", "scales", third):
            raise part.error(f"belongs to an unsupported scheme; MLX's {mode} has no such part")


def _packed(mode: str, data: Tensor, prefix: str, parts: Mapping[str, Tensor]) -> Pending:
    _only(parts, prefix, mode, "global_scale")
    factor = parts.get(f"{prefix}global_scale")
    if factor:
        factor = factor.converted(factor.shape, lambda x: x.astype("f4") / _NVFP4_RANGE, F32.dtype)
    return quantized(SCALED_FORMATS[_MODES[mode]], data, parts[f"{prefix}scales"], factor)
