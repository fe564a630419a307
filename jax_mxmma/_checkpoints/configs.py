"""Finding the JSON that says how a checkpoint is quantised."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_mxmma._checkpoints.tensors import CheckpointError, interpreting

METADATA_KEY = "quantization_config"
MIXED = "MIXED_PRECISION"


@dataclasses.dataclass(frozen=True, eq=False)
class Config:
    file: Path
    producer: str
    fields: dict[str, Any]
    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The language model's own settings, such as its sizes."""

    @functools.cached_property
    def modelopt(self) -> dict[str, Any]:
        """ModelOpt's fields. Its table of layers may be in its own file alone."""
        fields = self.fields.get("quantization", self.fields)
        if fields.get("quantized_layers") or fields.get("quant_algo", MIXED) != MIXED:
            return fields
        own = _modelopt_file(self.file.parent, self.model)
        return own.modelopt if own and own.file != self.file else fields


def read_json(file: Path) -> Any:
    with interpreting(file, "the config"):
        return json.loads(file.read_bytes()) if file.exists() else {}


def model_dtype(folder: Path) -> object:
    """What config.json calls the model's type. It only settles a doubt, so it need not be there."""
    with contextlib.suppress(AttributeError, CheckpointError, TypeError):
        whole = read_json(folder / "config.json")
        model = whole | (whole.get("text_config") or {})
        return model.get("dtype") or model.get("torch_dtype")
    return None


def declared(folder: Path) -> Config | None:
    """The config that transformers or ModelOpt would read, under which all codes are weights."""
    with interpreting(file := folder / "config.json", "the config"):
        whole = read_json(file)
        model = {**whole, **(whole.get("text_config") or {})}
        for section in (whole, whole.get("text_config") or {}):
            fields = section.get("quantization_config") or section.get("compression_config")
            if fields and fields.get("quant_method"):
                return Config(file, fields["quant_method"], fields, model)
    return _modelopt_file(folder, model)


def elsewhere(folder: Path, metadata: Mapping[Path, Mapping[str, str]]) -> Config | None:
    """A config in one of the other places where producers leave it. params.json is Mistral's."""
    for file in (folder / "config.json", folder / "params.json"):
        with interpreting(file, "the config"):
            whole = read_json(file)
            for model in (whole, *(x for x in whole.values() if isinstance(x, dict))):
                for key in ("quantization_config", "quantization"):
                    if config := _recognised(file, model.get(key), model):
                        return config
    for file, entries in metadata.items():
        with interpreting(file, f"the {METADATA_KEY} in the metadata"):
            if config := _recognised(file, json.loads(entries.get(METADATA_KEY, "null")), {}):
                return config
    return None


def _modelopt_file(folder: Path, model: dict[str, Any]) -> Config | None:
    if not (file := folder / "hf_quant_config.json").exists():
        return None
    with interpreting(file, "the config"):
        fields = read_json(file)
        is_flat = "quant_algo" in fields
        return Config(file, "modelopt", {**(fields if is_flat else fields["quantization"])}, model)


def _recognised(file: Path, fields: Any, model: dict[str, Any]) -> Config | None:
    if not isinstance(fields, dict):
        return None
    if producer := fields.get("quant_method"):
        return Config(file, producer, fields, model)
    if "quant_algo" in fields.get("quantization", fields):
        return Config(file, "modelopt", fields, model)
    if fields.get("qformat_weight") == "fp8_e4m3":
        is_blocked = fields.get("qscheme_weight") == "BLOCK"
        block = [fields["block_size_out"], fields["block_size_in"]] if is_blocked else None
        return Config(file, "fp8", {"weight_block_size": block}, model)
    return None
