"""The steps of `export`: name the layers, fit their scales to the layout, then write the folder."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jax_mxmma._checkpoints.arguments import as_path, check_mapping, require
from jax_mxmma._checkpoints.exporting import checking, gpt_oss, layers, layout, model_folder
from jax_mxmma._core.names import select
from jax_mxmma._ops.mxarray import MXArray


def export(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, MXArray | jax.Array | np.ndarray],
    *,
    config: Mapping[str, object],
    overwrite: bool = False,
    linear: str | Iterable[str] = (),
    round_inputs: bool = False,
) -> None:
    """Writes a Hugging Face model folder for servers to load, and rounds nothing.

    The layout is compressed-tensors', or for gpt-oss its own. Whenever it is stopped, the folder
    holds the old model or the new one.

    Args:
      folder: A new or empty folder.
      tensors: The model's tensors under their Hugging Face names. Each `MXArray` is in `mxfp4`,
        `nvfp4`, `mxfp8_e4m3`, `fp8_tensor`, `fp8_row`, `fp8_128x128` or an integer format, and its
        blocked axis is the layer's input. Embeddings and routers are plain.
      config: The model's config.json, as a dictionary. Its `quantization_config` is replaced.
      overwrite: Whether to replace the config and weights of a folder that is not empty. Its
        other files, such as the tokenizer's, stay.
      linear: Names or patterns of weights that servers build as linear layers of their own, where
        their names leave that in doubt. An error says when this is needed.
      round_inputs: Whether servers are to round the inputs of FP8 layers to FP8 at run time, and
        those of `int8_row` layers to INT8. That changes the results. SGLang takes `mxfp8_e4m3` and
        `fp8_128x128` in no other way.

    Raises:
      ValueError: Servers would misread one of `tensors`. Nothing has been written.
      FileExistsError: `folder` is not empty, and `overwrite` is false.
    """
    folder = as_path("folder", folder)
    require("export", "safetensors")
    check_mapping(tensors)
    if not tensors:
        raise ValueError("tensors is empty; expected a model's weights")
    for argument, flag in {"overwrite": overwrite, "round_inputs": round_inputs}.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{argument} is {flag!r}; expected True or False")
    model = _without_quantization(config)
    model_folder.check(folder, overwrite)
    checking.check_arrays(tensors)
    alone = select(tensors, linear, "linear", "tensor")

    quantization: dict[str, Any] | None
    if gpt_oss.is_wanted(tensors, model):
        stored, quantization = gpt_oss.lay_out(tensors, model)
    else:
        stored, quantization = layout.lay_out(layers.read(tensors, model, alone), round_inputs)
    if quantization:
        model["quantization_config"] = quantization
    model_folder.write(folder, stored, model, overwrite)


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
