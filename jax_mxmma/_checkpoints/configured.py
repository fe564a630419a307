"""compressed-tensors, AMD Quark and ModelOpt: `x.weight_scale` beside the data, and a config file.

Their bytes are laid out as ours are. They differ in names, in NVFP4's global scale, and in how
the config says which format a layer has.
"""

import fnmatch
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_mxmma._checkpoints.tensors import (
    CheckpointError,
    Entry,
    Read,
    Tensor,
    among,
    interpreting,
    needed,
    quantized,
    refused,
)
from jax_mxmma._core.formats import F32, SCALED_FORMATS

_WEIGHT = re.compile(".*weight")
_SUFFIXES = ("", "_packed", "_scale", "_scale_2", "_global_scale")
# A layer that has one of these computes something other than `x @ weight.T`.
_UNSUPPORTED = ("weight_zero_point", "weight_g_idx", "input_rotation", "pre_quant_scale")


class Config(NamedTuple):
    file: Path
    fields: dict[str, Any]

    @property
    def producer(self) -> str:
        return self.fields["quant_method"]

    def unsupported(self, weight: "Weight", scheme: object) -> CheckpointError:
        return weight.first.error(
            f"is in an unsupported scheme: {self.file.name} gives it {self.producer} {scheme}"
        )


class Weight(NamedTuple):
    name: str
    parts: Mapping[str, Tensor]

    @property
    def layer(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def first(self) -> Tensor:
        return next(iter(self.parts.values()))

    def take(self, *suffixes: str) -> list[Tensor]:
        """The parts with these suffixes. Any other would change what the weight means."""
        names = [self.name + suffix for suffix in suffixes]
        found = needed(self.parts, *names)
        for name, part in self.parts.items():
            if name not in names:
                raise part.error(f"belongs to an unsupported scheme; expected only {names}")
        return found


def entries(folder: Path, tensors: Mapping[str, Tensor]) -> Iterator[Entry]:
    config = _read_config(folder)
    taken: set[str] = set()
    # Quark may keep one rotation for all its layers.
    shared = {name: x for name, x in tensors.items() if name.startswith("shared_input_rotation")}
    for name in dict.fromkeys(match[0] for match in map(_WEIGHT.match, tensors) if match):
        logical, parts = name, among(tensors, *(name + suffix for suffix in _SUFFIXES))
        # ModelOpt stores stacked experts as `x`, beside `x_weight_scale`.
        stack = name.removesuffix("_weight")
        if config and config.producer == "modelopt" and name not in parts and stack in tensors:
            logical, parts = stack, {name: tensors[stack], **parts}
        if _is_quantized(name, parts, config):
            parts |= among(tensors, *(name.removesuffix("weight") + end for end in _UNSUPPORTED))
            parts |= shared
            stored = {part.name: part for part in parts.values()}
            taken.update(stored)
            yield Entry(logical, stored, functools.partial(_check, config, Weight(name, parts)))
    if config:
        for name, tensor in tensors.items():
            if name not in taken and _holds_codes(tensor):
                yield refused(
                    tensor,
                    f"is in an unsupported scheme: {config.file.name} names "
                    f"{config.producer!r}, and this is no weight of {_KNOWN}",
                )


def _is_quantized(name: str, parts: Mapping[str, Tensor], config: Config | None) -> bool:
    if f"{name}_packed" in parts:
        return True
    if name in parts:
        # Float weights with scales beside them have been calibrated, but never packed.
        return _holds_codes(parts[name]) and (config is not None or len(parts) > 1)
    return bool(parts) and config is not None


def _holds_codes(tensor: Tensor) -> bool:
    is_narrow = tensor.dtype.itemsize == 1 and tensor.dtype != np.bool_
    is_packed_words = tensor.dtype.kind in "iu" and tensor.dtype.itemsize <= 4
    return len(tensor.shape) >= 2 and (is_narrow or is_packed_words)


def _read_config(folder: Path) -> Config | None:
    if (file := folder / "config.json").exists():
        with interpreting(file, "the config"):
            model = json.loads(file.read_bytes())
            for section in (model, model.get("text_config") or {}):
                fields = section.get("quantization_config") or section.get("compression_config")
                if fields and fields.get("quant_method"):
                    return Config(file, fields)
    # Older releases of ModelOpt name the format here alone.
    if (file := folder / "hf_quant_config.json").exists():
        with interpreting(file, "the config"):
            fields = json.loads(file.read_bytes())["quantization"]
            return Config(file, {**fields, "quant_method": "modelopt"})
    return None


def _check(config: Config | None, weight: Weight) -> Read:
    if config is None:
        raise weight.first.error(
            "is quantised, but no config.json beside the file has a quantization_config to name "
            "its format"
        )
    with interpreting(config.file, f"the config of tensor {weight.first}"):
        producer = _PRODUCERS.get(config.producer)
        if producer is None:
            raise config.unsupported(weight, f"weights; expected those of {_KNOWN}")
        return producer(config, weight)


_COMPRESSED_TENSORS_FORMATS = {
    "mxfp4-pack-quantized": "mxfp4",
    "mxfp6-pack-quantized": "mxfp6_e2m3",
    "mxfp8-quantized": "mxfp8_e4m3",
    "nvfp4-pack-quantized": "nvfp4",
}


def _compressed_tensors(config: Config, weight: Weight) -> Read:
    transforms = (config.fields.get("transform_config") or {}).get("config_groups", {}).values()
    if any(use["location"] in ("input", "output") for t in transforms for use in t["apply"]):
        raise config.unsupported(weight, "with activations rotated at run time (transform_config)")

    overall = config.fields.get("format") or "mixed-precision"
    groups = [g for g in (config.fields.get("config_groups") or {}).values() if g.get("weights")]
    schemes = sorted({group.get("format") or overall for group in groups} or {overall})
    if overall != "mixed-precision" and schemes != [overall]:
        raise config.unsupported(weight, f"in {overall!r} overall but {schemes} in its groups")

    # Groups may pick layers by Python class, which a checkpoint does not record. No weight has
    # the types and shapes of two of these formats, so at most one of those named can fit.
    complaints = []
    for scheme in schemes:
        try:
            return _compressed_tensors_weight(config, weight, scheme)
        except CheckpointError as error:
            complaints.append(str(error))
    raise CheckpointError("\n".join(complaints))


def _compressed_tensors_weight(config: Config, weight: Weight, scheme: str) -> Read:
    if scheme not in _COMPRESSED_TENSORS_FORMATS:
        raise config.unsupported(weight, f"{scheme!r}; expected {[*_COMPRESSED_TENSORS_FORMATS]}")
    format = SCALED_FORMATS[_COMPRESSED_TENSORS_FORMATS[scheme]]
    if not format.has_global_scale:
        return quantized(format, *weight.take("_packed" if format.is_packed else "", "_scale"))
    data, scale, divisor = weight.take("_packed", "_scale", "_global_scale")

    def invert(values: np.ndarray) -> np.ndarray:
        if not np.all(np.isfinite(values) & (values > 0)):
            raise divisor.error(f"holds {values}; expected a positive, finite divisor")
        return 1 / values.astype(np.float32)

    return quantized(format, data, scale, divisor.converted(divisor.shape, invert, F32.dtype))


_QUARK_FORMATS = {"fp4": "mxfp4", "fp6_e2m3": "mxfp6_e2m3", "fp6_e3m2": "mxfp6_e3m2"}
_QUARK_BLOCKS = {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}


def _quark_layer(fields: dict[str, Any], layer: str) -> dict[str, Any]:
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


def _quark(config: Config, weight: Weight) -> Read:
    spec = _quark_layer(config.fields, weight.layer)["weight"]
    if not isinstance(spec, dict):
        raise config.unsupported(weight, "with several stages" if spec else "with no quantisation")
    blocks = {key: spec.get(key) for key in _QUARK_BLOCKS}
    if spec["dtype"] not in _QUARK_FORMATS or blocks != _QUARK_BLOCKS:
        raise config.unsupported(
            weight,
            f"{spec['dtype']!r} with {blocks}; expected {[*_QUARK_FORMATS]} with {_QUARK_BLOCKS}",
        )
    return quantized(SCALED_FORMATS[_QUARK_FORMATS[spec["dtype"]]], *weight.take("", "_scale"))


_MODELOPT_FORMATS = {
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
    "MXFP4": "mxfp4",
    "W4A16_MXFP4": "mxfp4",
    "W4A8_MXFP4_FP8": "mxfp4",
    "MXFP8": "mxfp8_e4m3",
}


def _modelopt(config: Config, weight: Weight) -> Read:
    fields = config.fields.get("quantization", config.fields)
    algorithm = (fields.get("quantized_layers") or {}).get(weight.layer, fields)["quant_algo"]
    if algorithm not in _MODELOPT_FORMATS:
        raise config.unsupported(weight, f"{algorithm!r}; expected {[*_MODELOPT_FORMATS]}")
    format = SCALED_FORMATS[_MODELOPT_FORMATS[algorithm]]
    multiplier = ["_scale_2"] if format.has_global_scale else []
    data, scale, *rest = weight.take("", "_scale", *multiplier)
    if data.name != weight.name:
        if format.name != "nvfp4":
            raise config.unsupported(weight, f"{algorithm!r} in blocks along the experts' outputs")
        data, scale = _transposed(data), _transposed(scale)
    return quantized(format, data, scale, *rest)


def _transposed(stack: Tensor) -> Tensor:
    if len(stack.shape) != 3:
        raise stack.error("is no stack of experts; expected [experts, in, out]")
    experts, inputs, outputs = stack.shape
    return stack.converted((experts, outputs, inputs), lambda array: array.mT.copy())


_PRODUCERS: dict[str, Callable[[Config, Weight], Read]] = {
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
    "modelopt": _modelopt,
}
_KNOWN = "compressed-tensors, Quark, ModelOpt, torchao or gpt-oss"
