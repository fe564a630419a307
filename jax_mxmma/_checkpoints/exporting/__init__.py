"""The steps of `export`: name the layers, fit their scales to the layout, then write the folder."""

import json
import os
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_mxmma._checkpoints.arguments import as_path, check_mapping, require
from jax_mxmma._checkpoints.exporting import joined, layers, layout, model_folder
from jax_mxmma._ops.mxarray import MXArray


def export(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, MXArray | jax.Array | np.ndarray],
    *,
    config: Mapping[str, object],
    overwrite: bool = False,
) -> None:
    """Writes a Hugging Face model folder in compressed-tensors' layout, for servers to load.

    Stacked experts are written one by one, and embeddings and routers as plain arrays. Values are
    kept, except that NVFP4 matrices that vLLM joins get one global scale, with a warning if that
    rounds them. The folder has a config.json only while it is whole.

    Args:
      folder: A new or empty folder.
      tensors: The model's tensors under their Hugging Face names. Each `MXArray` is in `mxfp4`,
        `nvfp4`, `mxfp8_e4m3` or an `fp8_` format, and its blocked axis is the layer's input.
      config: The model's config.json, as a dictionary. Its `quantization_config` is replaced.
      overwrite: Whether to replace the config and weights of a folder that is not empty. Its
        other files, such as the tokenizer's, stay.

    Raises:
      ValueError: The layout cannot hold one of `tensors`. Nothing has been written.
      FileExistsError: `folder` is not empty, and `overwrite` is false.
    """
    folder = as_path("folder", folder)
    require("export", "safetensors")
    check_mapping(tensors)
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
        warnings.warn(message, stacklevel=2)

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
