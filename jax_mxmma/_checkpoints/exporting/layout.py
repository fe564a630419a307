"""compressed-tensors' layout: the tensors of a layer in each format, and the config for them."""

import collections
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_mxmma._checkpoints.exporting import joined
from jax_mxmma._core.formats import E8M0, SCALED_FORMATS, WHOLE
from jax_mxmma._core.messages import either
from jax_mxmma._ops.mxarray import MXArray, format_of

_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
_TENSOR = {"strategy": "tensor"}
_GROUP = {"strategy": "group", "group_size": 128}
# Each format's name there, and what shares a scale.
_WEIGHTS: dict[str, tuple[str, dict[str, Any]]] = {
    "mxfp4": ("mxfp4-pack-quantized", _MX),
    "nvfp4": ("nvfp4-pack-quantized", _NV),
    "mxfp8_e4m3": ("mxfp8-quantized", _MX),
    "fp8_1x128": ("float-quantized", _GROUP),
    "fp8_128x128": ("float-quantized", {"strategy": "block", "block_structure": [128, 128]}),
    "fp8_row": ("float-quantized", {"strategy": "channel"}),
    "fp8_tensor": ("float-quantized", _TENSOR),
}
# The tensor beside a weight that holds its input's calibrated scale, and what it declares.
_CALIBRATED: dict[str, tuple[str, dict[str, Any]]] = {
    "nvfp4": ("input_global_scale", _NV | {"dynamic": "local"}),
    "fp8_row": ("input_scale", _TENSOR),
    "fp8_tensor": ("input_scale", _TENSOR),
}
INPUT_SCALE = re.compile(r"(.*)[._](input_(?:global_)?scale)")
# vLLM has no weight-only kernel for FP8 experts.
_DYNAMIC: dict[str, dict[str, Any]] = {
    "fp8_row": {"strategy": "token", "dynamic": True},
    "fp8_128x128": _GROUP | {"dynamic": True},
}
# The format that holds the same values, with a scale for each row.
_UNSHARED = {"fp8_tensor": "fp8_row", "fp8_128x128": "fp8_1x128"}


class ConfigGroup(NamedTuple):
    format: str
    inputs: str
    """One of plain, dynamic and calibrated."""
    has_short_groups: bool

    def __str__(self) -> str:
        return self.format + f" with {self.inputs} inputs" * (self.inputs != "plain")


def check_format(described: str, q: MXArray) -> None:
    if q.format not in _WEIGHTS:
        raise ValueError(f"{described}; expected a plain array, {either([*_WEIGHTS])}")
    format = format_of(q)
    if not format.has_float_scale and q.shape[q.axis] % format.block:
        raise ValueError(
            f"{described}; expected its blocked axis to be a multiple of {format.block}, since "
            "compressed-tensors has no short blocks in this format. Leave this layer plain"
        )


def check_scales(name: str, matrix: MXArray) -> None:
    """compressed-tensors reads E8M0's NaN as infinity, and inverts a global scale."""
    multiplier = 1 if matrix.global_scale is None else matrix.global_scale
    limits = np.finfo(np.float32)
    is_invertible = (limits.tiny <= multiplier) & (multiplier <= 1 / limits.tiny)
    if not (np.isfinite(matrix.scale).all() and np.all(is_invertible)):
        raise ValueError(
            f"tensors[{name!r}] has a scale that is not finite, as when a weight holds NaN, or a "
            "global scale with no positive inverse; expected finite weights"
        )


def choose_groups(
    matrices: Mapping[str, MXArray], plain: Mapping[str, np.ndarray]
) -> dict[str, ConfigGroup]:
    calibrated = _calibrated(matrices, plain)
    groups = {}
    for layers in joined.by_kernel(matrices):
        # Layers of one kernel that came in one format must leave in one.
        unshared = {matrices[x].format for x in layers if not _is_shared(matrices[x])}
        are_experts = joined.experts_of(layers[0]) is not None
        if are_experts and calibrated.isdisjoint(layers):
            unshared.add("fp8_tensor")  # Or vLLM would round gate and up again, to one scale.
        for layer in layers:
            format = matrices[layer].format
            format = _UNSHARED[format] if format in unshared else format
            inputs = "dynamic" if are_experts and format in _DYNAMIC else "plain"
            inputs = "calibrated" if layer in calibrated else inputs
            is_short = format == "fp8_1x128" and matrices[layer].shape[-1] % 128 != 0
            groups[layer] = ConfigGroup(format, inputs, is_short)
    return groups


def _calibrated(matrices: Mapping[str, MXArray], plain: Mapping[str, np.ndarray]) -> set[str]:
    """The layers that have an input scale. Servers fail on one that the config does not declare."""
    layers = set()
    for match in filter(None, map(INPUT_SCALE.fullmatch, plain)):
        name, (layer, kind) = match[0], match.groups()
        format = matrices[layer].format if layer in matrices else "plain"
        if format not in _CALIBRATED or _CALIBRATED[format][0] != kind or plain[name].size != 1:
            raise ValueError(
                f"tensors[{name!r}] has {plain[name].size} values, beside a {format} weight; "
                "expected one value, as input_scale beside fp8_tensor or fp8_row, or as "
                "input_global_scale (a divisor) beside nvfp4. Without it, inputs stay plain"
            )
        layers.add(layer)
    return layers


def _is_shared(matrix: MXArray) -> bool:
    """Whether repeated scales are still equal. Slicing and joining rows may have ended that."""
    scale, rows = matrix.scale, format_of(matrix).block_rows or len(matrix.scale)
    return rows == 1 or np.array_equal(scale, scale[np.arange(len(scale)) // rows * rows])


def store(layer: str, matrix: MXArray, group: ConfigGroup) -> dict[str, np.ndarray]:
    format = SCALED_FORMATS[group.format]
    scale = matrix.scale[0] if format.block_rows == WHOLE else matrix.scale[:: format.block_rows]
    parts = {
        "weight_packed" if format.is_packed else "weight": matrix.data,
        "weight_scale": scale.view(np.uint8) if format.scale == E8M0 else scale,
    }
    if format.has_global_scale:
        parts["weight_global_scale"] = 1 / matrix.global_scale[0]
    return {f"{layer}.{name}": part for name, part in parts.items()}


def describe(groups: Mapping[str, ConfigGroup], plain: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The `quantization_config`."""
    targets: dict[ConfigGroup, list[str]] = collections.defaultdict(list)
    for layers in joined.by_kernel(groups):
        experts = joined.experts_of(layers[0])
        if experts and _is_uniform(experts, layers, groups, plain):
            # vLLM asks for these three names, even where the checkpoint's are w1, w2 and w3.
            asked = [f"{experts}.0.{name}_proj" for name in ("gate", "up", "down")]
            targets[groups[layers[0]]] += [rf"re:{re.escape(experts)}\.\d+\.\w+$", *asked]
            continue
        for layer in layers:
            targets[groups[layer]].append(layer)

    matrices = (name for name, x in plain.items() if x.ndim == 2 and name.endswith(".weight"))
    # A head that is tied to the embedding has no tensor, but is a linear layer all the same.
    ignored = {name.removesuffix(".weight") for name in matrices} | ({"lm_head"} - {*groups})
    formats = {_WEIGHTS[group.format][0] for group in targets}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{index}": _describe_group(*item) for index, item in enumerate(targets.items())
        },
        "ignore": sorted(ignored),
    }


def _is_uniform(
    experts: str, layers: list[str], groups: Mapping[str, ConfigGroup], plain: Mapping[str, Any]
) -> bool:
    has_plain = any(x.startswith(f"{experts}.") and x.endswith(".weight") for x in plain)
    return not has_plain and len({groups[layer] for layer in layers}) == 1


def _describe_group(group: ConfigGroup, targets: list[str]) -> dict[str, Any]:
    name, weights = _WEIGHTS[group.format]
    if group.has_short_groups:
        weights = {"strategy": "block", "block_structure": [1, 128]}  # Only blocks may be short.
    bits = SCALED_FORMATS[group.format].element.bits
    element = {"type": "float", "num_bits": bits, "symmetric": True, "dynamic": False}
    inputs = None
    if group.inputs == "dynamic":
        inputs = element | _DYNAMIC[group.format]
    elif group.inputs == "calibrated":
        inputs = element | _CALIBRATED[group.format][1]
    return {
        "format": name,
        "targets": targets,
        "weights": element | weights,
        "input_activations": inputs,
    }
