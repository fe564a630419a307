"""The steps of `export`: name the layers, fit their scales to the layout, then write the folder."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax_mxmma._checkpoints.exporting import joined, layers, layout, model_folder


def export(folder: Path, tensors: object, config: object, overwrite: object) -> None:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a {type(tensors).__name__}; expected a mapping of names")
    if not tensors:
        raise ValueError("tensors is empty; expected a model's weights")
    if not isinstance(overwrite, bool):
        raise TypeError(f"overwrite is {overwrite!r}; expected True or False")
    model = _without_quantization(config)
    model_folder.check(folder, overwrite)

    matrices, plain = layers.read(tensors, model)
    matrices, loss = joined.share_global_scales(matrices)
    groups = layout.choose_groups(matrices, plain)
    mixture = joined.find_mixtures({layer: str(x) for layer, x in groups.items()}, plain)
    # Before anything is written, for a caller who makes warnings errors.
    for message in filter(None, (loss, mixture)):
        warnings.warn(message, stacklevel=3)

    if groups:
        model["quantization_config"] = layout.describe(groups, plain)
    stored = [layout.store(layer, matrix, groups[layer]) for layer, matrix in matrices.items()]
    model_folder.write(folder, [{name: x} for name, x in plain.items()] + stored, model, overwrite)


def _without_quantization(config: object) -> dict[str, Any]:
    """A copy of `config` that no longer describes the checkpoint that it came from."""
    if not isinstance(config, Mapping):
        raise TypeError(
            f"config is a {type(config).__name__}; expected the model's config.json as a dictionary"
        )
    try:
        model = json.loads(json.dumps(dict(config)))
    except (TypeError, ValueError) as error:
        raise TypeError(f"config holds what JSON cannot; expected plain values: {error}") from error
    sections = [model]
    for section in sections:
        section.pop("quantization_config", None)
        section.pop("compression_config", None)
        if isinstance(section.get("quantization"), dict):  # MLX's.
            del section["quantization"]
        sections += [x for x in section.values() if isinstance(x, dict)]
    return model
