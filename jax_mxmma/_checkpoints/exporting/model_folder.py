"""Writing a Hugging Face model folder so that it has a config.json only while it is whole."""

import contextlib
import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_mxmma._checkpoints.safetensors_file import write_shard
from jax_mxmma._core.files import settle

SHARD_BYTES = 5 * 10**9

_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
# What `overwrite` replaces, the config first. A tokenizer, or anything else, stays.
_MODEL_FILES = (_CONFIG, "hf_quant_config.json", "*.safetensors.index.json", "*.safetensors")

_Arrays = Mapping[str, np.ndarray]


def check(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"folder is the file {folder}; expected the name of a folder")
    if not overwrite and folder.exists() and any(folder.iterdir()):
        raise FileExistsError(
            f"folder is {folder}, which is not empty; expected a new one, or overwrite=True to "
            "replace its config and weights"
        )


def write(
    folder: Path, layers: Iterable[_Arrays], config: Mapping[str, Any], overwrite: bool
) -> None:
    """The arrays of each of `layers` stay in one shard."""
    folder = folder.resolve()  # Write through a link, as `open` would.
    # An existing folder may be a mount point, which nothing can be renamed onto or into.
    is_new = not folder.exists()
    home = folder.parent if is_new else folder
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=home) as scratch:
        draft, old = Path(scratch, "draft"), Path(scratch, "old")
        draft.mkdir()
        files = _fill(draft, _shards(layers), config, folder)
        if is_new:
            draft.rename(folder)
            return
        old.mkdir()
        stale = [file for pattern in _MODEL_FILES for file in folder.glob(pattern)]
        if stale:
            check(folder, overwrite)  # Another export may have finished meanwhile.
        with contextlib.ExitStack() as undo:
            for sources, target in ((stale, old), (files, folder)):
                for file in sources:
                    undo.callback(file.rename(target / file.name).rename, file)
            undo.pop_all()


def _shards(layers: Iterable[_Arrays]) -> dict[str, _Arrays]:
    shards: list[dict[str, np.ndarray]] = []
    room = -1
    for layer in layers:
        size = sum(array.nbytes for array in layer.values())
        if size > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1] |= layer
        room -= size
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": x for n, x in enumerate(shards, 1)}


def _fill(
    draft: Path, shards: Mapping[str, _Arrays], config: Mapping[str, Any], folder: Path
) -> list[Path]:
    """Writes the files through to the disk, and returns them with the config last."""
    for name, arrays in shards.items():
        write_shard(draft / name, arrays, {"format": "pt"}, folder)
    documents = {_CONFIG: config}
    if len(shards) > 1:
        size = sum(array.nbytes for arrays in shards.values() for array in arrays.values())
        places = {key: name for name, arrays in shards.items() for key in arrays}
        documents = {_INDEX: {"metadata": {"total_size": size}, "weight_map": places}, **documents}
    for name, document in documents.items():
        (draft / name).write_text(json.dumps(document, indent=2) + "\n")

    files = [draft / name for name in (*shards, *documents)]
    for file in files:
        settle(file, draft / _CONFIG)
    return files
