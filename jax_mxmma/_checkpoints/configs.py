"""Finding the JSON that says how a checkpoint is quantised."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from jax_mxmma._checkpoints.errors import CheckpointError, interpreting
from jax_mxmma._checkpoints.nesting import parse_json
from jax_mxmma._checkpoints.safetensors_file import Shard
from jax_mxmma._checkpoints.snapshot import Snapshot

METADATA_KEY = "quantization_config"
MIXED = "MIXED_PRECISION"
_MODEL, _MODELOPT, _MISTRAL = "config.json", "hf_quant_config.json", "params.json"


class Documents:
    """The configs in a folder. They are found along with the weights, and parsed if needed."""

    def __init__(self, snapshot: Snapshot, folder: Path) -> None:
        self.folder = folder
        self.files = {name: snapshot.find(folder / name) for name in (_MODEL, _MODELOPT, _MISTRAL)}

    def read(self, name: str) -> Any:
        with interpreting(file := self.files[name], "the config"):
            return parse_json(file.read()) if file else {}

    @functools.cached_property
    def whole(self) -> Any:
        return self.read(_MODEL)

    @functools.cached_property
    def model(self) -> dict[str, Any]:
        """config.json, with the language model's own settings, such as its sizes, on top."""
        with interpreting(self.files[_MODEL], "the config"):
            return {**self.whole, **(self.whole.get("text_config") or {})}


@dataclasses.dataclass(frozen=True, eq=False)
class Config:
    file: Path
    producer: str
    fields: dict[str, Any]
    model: dict[str, Any]
    """The language model's own settings."""
    documents: Documents

    @functools.cached_property
    def modelopt(self) -> dict[str, Any]:
        """ModelOpt's fields. Its table of layers may be in its own file alone."""
        fields = self.fields.get("quantization", self.fields)
        if fields.get("quantized_layers") or fields.get("quant_algo", MIXED) != MIXED:
            return fields
        own = _modelopt_file(self.documents)
        return own.modelopt if own and own.file != self.file else fields


def model_dtype(documents: Documents) -> object:
    """What config.json calls the model's type. It only settles a doubt, so it need not be there."""
    with contextlib.suppress(CheckpointError):
        return documents.model.get("dtype") or documents.model.get("torch_dtype")
    return None


class Configs(NamedTuple):
    """The places in which a checkpoint may say how it is quantised."""

    declared: Config | None
    find: Callable[[], Config | None]
    """The declared config, or else one from elsewhere, which is parsed only if it is needed."""


def of(documents: Documents, shards: Iterable[Shard]) -> Configs:
    config = _declared(documents)
    return Configs(config, functools.cache(lambda: config or _elsewhere(documents, shards)))


def _declared(documents: Documents) -> Config | None:
    """The config that transformers or ModelOpt would read, under which all codes are weights."""
    with interpreting(file := documents.folder / _MODEL, "the config"):
        for section in (documents.whole, documents.model):
            fields = section.get("quantization_config") or section.get("compression_config")
            if fields and fields.get("quant_method"):
                return Config(file, fields["quant_method"], fields, documents.model, documents)
    return _modelopt_file(documents)


def _elsewhere(documents: Documents, shards: Iterable[Shard]) -> Config | None:
    """A config in one of the other places where producers leave it."""
    for name in (_MODEL, _MISTRAL):
        with interpreting(file := documents.folder / name, "the config"):
            whole = documents.read(name)
            for model in (whole, *(x for x in whole.values() if isinstance(x, dict))):
                for key in ("quantization_config", "quantization"):
                    if found := _recognised(model.get(key)):
                        return Config(file, *found, model, documents)
    for shard in shards:
        with interpreting(shard.file, f"the {METADATA_KEY} in the metadata"):
            if found := _recognised(parse_json(shard.metadata.get(METADATA_KEY, "null"))):
                return Config(shard.file.path, *found, documents.model, documents)
    return None


def _modelopt_file(documents: Documents) -> Config | None:
    if not (file := documents.files[_MODELOPT]):
        return None
    with interpreting(file, "the config"):
        fields = documents.read(_MODELOPT)
        fields = fields if "quant_algo" in fields else fields["quantization"]
        return Config(file.path, "modelopt", {**fields}, documents.model, documents)


def _recognised(fields: Any) -> tuple[str, dict[str, Any]] | None:
    """The producer, and its fields."""
    if not isinstance(fields, dict):
        return None
    if producer := fields.get("quant_method"):
        return producer, fields
    if "quant_algo" in fields.get("quantization", fields):
        return "modelopt", fields
    if fields.get("qformat_weight") == "fp8_e4m3":
        is_blocked = fields.get("qscheme_weight") == "BLOCK"
        block = [fields["block_size_out"], fields["block_size_in"]] if is_blocked else None
        return "fp8", {"weight_block_size": block}
    if "qformat_weight" in fields:
        return f"Mistral's {fields['qformat_weight']}", fields
    return None
