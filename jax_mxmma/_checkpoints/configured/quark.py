"""AMD Quark: the config has a rule for the model, and others for layers by name or type."""

import fnmatch
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jax_mxmma._checkpoints.configured.weight import Weight
from jax_mxmma._checkpoints.fp8 import ROW, TENSOR
from jax_mxmma._checkpoints.layouts import pack_six_bits, quantized
from jax_mxmma._checkpoints.tensors import Pending
from jax_mxmma._core.formats import E8M0_BIAS, SCALED_FORMATS, U8, Format

_MX = {
    "fp4": "mxfp4",
    "fp6_e2m3": "mxfp6_e2m3",
    "fp6_e3m2": "mxfp6_e3m2",
    "fp8_e4m3": "mxfp8_e4m3",
    "fp8_e5m2": "mxfp8_e5m2",
}
_MX_BLOCKS = {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_NVFP4_STAGES = [
    {"dtype": "fp4", "qscheme": "per_group", "group_size": 16},
    {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_scale_quant": True},
]
# These algorithms leave all that they do in the weights, unless `_rotates` says otherwise.
_FOLDED = (
    *("awq", "smooth", "autosmoothquant", "rotation", "quarot"),
    *("gptq", "gptaq", "qronos", "autoround"),
)


def candidates(weight: Weight) -> Iterator[Callable[[], Pending]]:
    fields = weight.config.fields
    algorithms = fields.get("algo_config") or []
    for algorithm in [algorithms] if isinstance(algorithms, dict) else algorithms:
        if _rotates(algorithm, weight.layer):
            raise weight.unsupported("with its input rotated at run time (algo_config)")
        if algorithm.get("name") not in _FOLDED:
            raise weight.unsupported(
                f"with the algorithm {algorithm.get('name')!r}, which may change what the layer "
                f"computes; expected one of {list(_FOLDED)}"
            )
    rule = _rule(fields, weight.prefix.rpartition(".")[0])
    yield functools.partial(_check, weight, rule["weight"])


def _rotates(algorithm: dict[str, Any], layer: str) -> bool:
    """Whether a rotation may be left for run time. R4, before `down_proj`, always is."""
    if rotated := (algorithm.get("online_config") or {}).get("online_rotation_layers"):
        return any(f".{layer}".endswith(f".{name}") for name in rotated)
    has_r4 = algorithm.get("r4", algorithm.get("name") == "quarot")
    has_r1 = algorithm.get("r1", True) and algorithm.get("online_r1_rotation")
    return bool(has_r1 or (has_r4 and layer.endswith("down_proj")))


def _rule(fields: dict[str, Any], layer: str) -> dict[str, Any]:
    """The rule that Quark's quantiser picks. E2M3 and E3M2 look alike, so its order matters."""
    cached, by_name, by_type = (
        fields.get(f"{kind}_quant_config") or {} for kind in ("kv_cache", "layer", "layer_type")
    )

    def matching(rules: dict[str, Any]) -> list[Any]:
        return [rule for pattern, rule in rules.items() if fnmatch.fnmatchcase(layer, pattern)]

    rules = [
        *(rule for rule in reversed(matching(cached)) if rule["weight"]),
        by_name.get(layer),
        *matching(by_name),
        by_type.get("Linear"),
    ]
    return next(filter(None, rules), None) or fields["global_quant_config"]


def _check(weight: Weight, spec: Any) -> Pending:
    if not spec:
        raise weight.unsupported("with no quantisation")
    if isinstance(spec, list):
        if len(spec) == 2 and all(map(_has, spec, _NVFP4_STAGES)):
            return weight.nvfp4()
        stages = [stage["dtype"] for stage in spec]
        raise weight.unsupported(f"in the stages {stages}; expected one stage, or NVFP4's two")
    if spec["dtype"] in _MX and _has(spec, _MX_BLOCKS):
        return weight.mx(_MX[spec["dtype"]])
    if spec["dtype"] == "mx" and spec.get("ch_axis") in (1, -1) and spec["group_size"] == 32:
        name = _MX.get(spec["mx_element_dtype"])
        if name and SCALED_FORMATS[name].is_packed:
            return _mx_type(weight, SCALED_FORMATS[name])
    if spec["dtype"] in ("fp8_e4m3", "fp8_e5m2"):
        match spec["qscheme"], spec.get("ch_axis"):
            case "per_tensor", _:
                return weight.fp8(TENSOR)
            case "per_channel", 0 | -2:
                return weight.fp8(ROW)
            case "per_group", 1 | -1:
                return weight.fp8((1, spec["group_size"]))
            case "per_block", _:
                rows, columns = spec["block_size"]
                return weight.fp8((rows, columns))
    settings = {key: spec.get(key) for key in (*_MX_BLOCKS, "ch_axis")}
    raise weight.unsupported(
        f"{spec['dtype']!r} with {settings}; expected {[*_MX]} with {_MX_BLOCKS}, or FP8 by "
        "tensor, row or block"
    )


def _mx_type(weight: Weight, format: Format) -> Pending:
    """Quark's `mx` type has the usual names and shapes, but signed exponents and its own FP6."""
    data, scale = weight.take("data", "scale")
    size = format.row_bytes(format.block)
    if data.dtype != U8.dtype or scale.dtype != U8.dtype or data.shape[-1] % size:
        raise data.error(f"and {scale} are not whole blocks of {format.name} in uint8")

    def repack(fours: np.ndarray) -> np.ndarray:
        # Four codes keep their top two bits in one byte, and their low nibbles in the next two.
        high = fours[:, :1] >> np.array([6, 4, 2, 0], np.uint8) & 3
        low = fours[:, [1, 1, 2, 2]] >> np.array([4, 0, 4, 0], np.uint8) & 15
        return pack_six_bits(high << 4 | low)

    def bias(exponents: np.ndarray) -> np.ndarray:
        return np.maximum(exponents.view(np.int8), -E8M0_BIAS).astype(np.int16) + E8M0_BIAS

    data = data.regrouped(3, 3, repack) if format.element.bits == 6 else data
    return quantized(format, data, scale.regrouped(1, 1, bias))


def _has(spec: dict[str, Any], settings: dict[str, Any]) -> bool:
    return settings.items() <= spec.items()
