"""The steps of `export`: name the layers, fit their scales to the layout, then write the folder."""

import os
from collections.abc import Iterable, Mapping

import jax
import numpy as np

from jax_mxmma._checkpoints.arguments import as_path, check_mapping, require
from jax_mxmma._checkpoints.exporting import checking, model_folder
from jax_mxmma._checkpoints.exporting.model import ExportedModel
from jax_mxmma._checkpoints.exporting.source import config_of, files_of
from jax_mxmma._core.names import select
from jax_mxmma._ops.mxarray import MXArray


def export(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, MXArray | jax.Array | np.ndarray],
    *,
    config: Mapping[str, object] | None = None,
    source: str | os.PathLike[str] | None = None,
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
      config: The model's config.json, as a dictionary. Its `quantization_config` is replaced. By
        default, that of `source`.
      source: The folder of the original model. Its tokenizer, generation settings, code and
        licence are copied.
      overwrite: Whether to replace the config and weights of a folder that is not empty, and with
        `source` its tokenizer. Its other files stay.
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
    if config is None and source is None:
        raise TypeError("config and source are None; expected a config, or a model folder")
    copies = []
    if source is not None:
        copies = files_of(source := as_path("source", source))
        config = config_of(source) if config is None else config
    model_folder.check(folder, overwrite, copies)
    checking.check_arrays(tensors)
    model = ExportedModel(
        {name: x.shape for name, x in tensors.items()},
        [name for name, x in tensors.items() if isinstance(x, MXArray)],
        config,
        select(tensors, linear, "linear", "tensor"),
        round_inputs,
    )
    model_folder.write(folder, model.store(tensors), model.config, overwrite, copies)
