"""Reading the checkpoints of other quantisers, and reading and writing our own.

The modules here need the `checkpoints` extra, so they are imported on first use.
"""

import importlib.util
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import jax
import numpy as np

from jax_mxmma._ops.mxarray import MXArray

__all__ = ["export", "load", "save"]


def load(
    path: str | os.PathLike[str],
    names: str | Iterable[str] | None = None,
    *,
    progress: bool = True,
    decode: bool = False,
    swizzled: bool | None = None,
    stack_experts: bool = False,
    sharding: Callable[[str, tuple[int, ...]], jax.sharding.Sharding | None] | None = None,
) -> dict[str, MXArray | jax.Array]:
    """Reads a safetensors file, a Hugging Face model folder or a GGUF file.

    Args:
      path: The file or folder, written by `save`, gpt-oss, AMD Quark, compressed-tensors,
        ModelOpt, torchao, MLX or llama.cpp, or in the FP8 layouts of DeepSeek and Mistral.
      names: The tensors to read, as names in the result or as patterns such as
        `"model.layers.0.*"`. Each must match something. By default, all of them.
      progress: Whether a load that takes more than two seconds shows a bar on standard error.
      decode: Whether to make weights of the quantised tensors that otherwise come back as stored,
        with a warning: MLX's, and those that no Hugging Face config describes.
      swizzled: Whether ModelOpt's NVFP4 scales are in cuBLAS's tile order, which its files do not
        record. By default, row order is assumed, with a warning where either is possible.
      stack_experts: Whether to join `experts.0.x`, `experts.1.x`, ... into one `experts.x`.
      sharding: A function from a name and shape in the result to its sharding, or to None for the
        default device. Each tensor is placed before the next is read.

    Returns:
      Each quantised weight as an `MXArray` under its logical name (`gate.weight`), still packed,
      and every other tensor as an array of its stored type.

    Raises:
      ValueError: The checkpoint is damaged, or a chosen tensor is in an unsupported scheme.
      FileNotFoundError: `path`, or one of its shards, is not there.
    """
    _require("load", "safetensors", "gguf")
    from jax_mxmma._checkpoints import loading

    return loading.load(_path(path), names, progress, decode, swizzled, stack_experts, sharding)


def save(
    path: str | os.PathLike[str], tensors: Mapping[str, MXArray | jax.Array | np.ndarray]
) -> None:
    """Writes a flat mapping of names to tensors as one safetensors file that `load` reads back.

    The round trip keeps every bit. `path` is replaced atomically: after a failure or a crash it
    holds either what it held before or the whole new file.
    """
    _require("save", "safetensors")
    from jax_mxmma._checkpoints import saved

    saved.save(_path(path), tensors)


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}; expected a string or a Path")
    return Path(path)


def _require(function: str, *packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise ModuleNotFoundError(
            f"jax_mxmma.{function} needs {', '.join(missing)}: install jax_mxmma with its "
            "`checkpoints` extra"
        )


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
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder is a {type(folder).__name__}; expected a string or a Path")
    _require("export", "safetensors")
    from jax_mxmma._checkpoints import exporting

    exporting.export(Path(folder), tensors, config, overwrite)
