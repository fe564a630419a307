"""compressed-tensors' layout: the tensors of a layer in each format, and the config for them."""

import collections
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_mxmma._checkpoints.exporting import global_scales, integers, schemes, targets
from jax_mxmma._checkpoints.exporting.layers import ServedLayers
from jax_mxmma._checkpoints.exporting.schemes import PLAIN, Scheme
from jax_mxmma._core import joined
from jax_mxmma._core.formats import E8M0, INTEGER_FORMATS, SCALED_FORMATS, WHOLE
from jax_mxmma._core.layer_names import experts_of
from jax_mxmma._ops.mxarray import MXArray

_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
_TENSOR = {"strategy": "tensor"}
_TOKEN = {"strategy": "token", "dynamic": True}
_PACKED_INTEGERS = "pack-quantized"
# Each float format's name there, and what shares a scale.
_FLOATS: dict[str, tuple[str, dict[str, Any]]] = {
    "mxfp4": ("mxfp4-pack-quantized", _MX),
    "nvfp4": ("nvfp4-pack-quantized", _NV),
    "mxfp8_e4m3": ("mxfp8-quantized", _MX),
    "fp8_128x128": ("float-quantized", {"strategy": "block", "block_structure": [128, 128]}),
    "fp8_row": ("float-quantized", {"strategy": "channel"}),
    "fp8_tensor": ("float-quantized", _TENSOR),
}
_INPUTS: dict[Scheme, dict[str, Any]] = {
    Scheme("nvfp4", "calibrated"): _NV | {"dynamic": "local"},
    Scheme("fp8_row", "calibrated"): _TENSOR,
    Scheme("fp8_tensor", "calibrated"): _TENSOR,
    Scheme("mxfp8_e4m3", "dynamic"): _MX | {"dynamic": True},
    Scheme("fp8_128x128", "dynamic"): {"strategy": "group", "group_size": 128, "dynamic": True},
    Scheme("fp8_row", "dynamic"): _TOKEN,
    Scheme("int8_row", "dynamic"): _TOKEN,
}


class CompressedLayout:
    """Stores the quantised layers of one part after another, and remembers how."""

    def __init__(self, round_inputs: bool) -> None:
        self._round_inputs = round_inputs
        self._schemes: dict[str, Scheme] = {}
        self._others: list[str] = []
        self._plain: list[str] = []
        self._roles: dict[str, str] = {}
        self._sets: list[list[str]] = []

    def store(self, part: ServedLayers) -> list[dict[str, np.ndarray]]:
        """The tensors of each quantised layer."""
        widths = {layer: q.shape[-1] for layer, q in part.matrices.items()}
        for name, x in part.plain.items():
            layer = name.removesuffix(".weight")
            is_matrix = x.ndim == 2 and layer != name
            if _is_expert(name, x) or (is_matrix and not experts_of(name)):
                widths[layer] = x.shape[-1]
            elif x.ndim >= 2 and not experts_of(name):
                self._others.append(layer)
        sets = joined.find_sets(widths, part.alone | part.roles.keys())
        self._schemes |= schemes.choose(part.matrices, part.plain, sets, self._round_inputs)
        self._plain += part.plain
        self._roles |= part.roles
        self._sets += sets
        shared = global_scales.share(part.matrices, sets)
        return [_store(layer, q, self._schemes[layer]) for layer, q in shared.items()]

    def describe(self) -> dict[str, Any]:
        """The `quantization_config`."""
        every = dict.fromkeys(sorted(self._others), PLAIN) | self._schemes
        return _describe(every, self._roles, self._sets, targets.guard(self._schemes, self._plain))


def _is_expert(name: str, x: np.ndarray) -> bool:
    """Whether a plain tensor is one expert's matrix, or a stack of them."""
    if not (experts := experts_of(name)):
        return False
    is_numbered = name[len(experts) + 1 :][:1].isdigit()
    return x.ndim == 3 or (is_numbered and x.ndim == 2 and name.endswith(".weight"))


def _declared(scheme: Scheme) -> tuple[str, dict[str, Any]]:
    """The name of a scheme's layout, and what shares a scale."""
    if scheme.format not in INTEGER_FORMATS:
        return _FLOATS[scheme.format]
    format = INTEGER_FORMATS[scheme.format]
    name = _PACKED_INTEGERS if scheme.inputs == "plain" else "int-quantized"
    if format.block == WHOLE:
        return name, {"strategy": "channel"}
    return name, {"strategy": "group", "group_size": format.block}


def _store(layer: str, q: MXArray, scheme: Scheme) -> dict[str, np.ndarray]:
    format = SCALED_FORMATS[scheme.format]
    scale = q.scale[0] if format.block_rows == WHOLE else q.scale[:: format.block_rows]
    parts = {"weight_scale": scale.view(np.uint8) if format.scale == E8M0 else scale}
    if _declared(scheme)[0] == _PACKED_INTEGERS:
        parts |= integers.pack(layer, q)
    else:
        parts["weight_packed" if format.is_packed else "weight"] = q.data
    if format.has_global_scale:
        parts["weight_global_scale"] = 1 / q.global_scale[0]
    return {f"{layer}.{name}": part for name, part in parts.items()}


def _describe(
    chosen: Mapping[str, Scheme], roles: Mapping[str, str], sets: list[list[str]], guard: str
) -> dict[str, Any]:
    """Layers are listed by name, which servers can translate, and then by pattern."""
    layers = {experts_of(layer) or layer: scheme for layer, scheme in chosen.items()}
    experts = layers.keys() - chosen.keys()
    found: dict[Scheme, list[str]] = collections.defaultdict(list)
    if not any("lm_head" in layer for layer in layers):
        # A head that is tied to the embedding has no tensor, but is a linear layer all the same.
        layers["lm_head"] = PLAIN
    if "router" in roles.values() and not any(layer.endswith("router") for layer in layers):
        found[PLAIN].append(r"re:.*\.router$")  # A server may call a gate that.

    # transformers takes the first group whose patterns mention experts for that of the experts.
    for layer in sorted(layers, key=lambda layer: layer not in experts):
        if layer in experts:
            # Servers ask for these three names, even where the checkpoint's are w1, w2 and w3.
            found[layers[layer]] += [f"{layer}.0.{name}_proj" for name in ("gate", "up", "down")]
            own = "" if layers[layer] == PLAIN else guard
            found[layers[layer]].append(rf"re:{own}{re.escape(layer)}\.")
        else:
            found[layers[layer]].append(layer)
    linear = [each for each in sets if each[0] in layers and each[0] not in roles]
    singular = {layer for layer in roles if layers[layer] == PLAIN}
    for scheme, pattern in targets.find_patterns(layers, singular, linear):
        found[scheme].append(f"re:{pattern}" if scheme == PLAIN else f"re:{guard}{pattern}")
    if usual := _usual_scheme({layers[each[0]] for each in linear}, "head" in roles.values()):
        found[usual].append("Linear")

    ignored = found.pop(PLAIN, [])
    formats = {_declared(scheme)[0] for scheme in found}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": _group(*item) for i, item in enumerate(found.items())},
        "ignore": ignored,
    }


def _usual_scheme(used: set[Scheme], has_head: bool) -> Scheme | None:
    """The scheme to give any linear layer that no name or pattern finds, if one is safe."""
    blocks = Scheme("fp8_128x128", "dynamic")
    if used - {PLAIN} == {blocks}:
        return blocks  # SGLang looks nowhere else for the size of blocks.
    # Without a head among the tensors, the model may have a tied one under any name.
    return next(iter(used)) if has_head and len(used) == 1 and PLAIN not in used else None


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    name, weights = _declared(scheme)
    format = SCALED_FORMATS[scheme.format]
    element = {
        "type": "int" if scheme.format in INTEGER_FORMATS else "float",
        "num_bits": format.element.bits,
        "symmetric": format.zero is None,
        "dynamic": False,
    }
    return {
        "format": name,
        "targets": targets,
        "weights": element | weights,
        "input_activations": element | _INPUTS[scheme] if scheme in _INPUTS else None,
    }
