"""Writing a Hugging Face model folder so that it always holds the old model or the new one."""

import contextlib
import functools
import json
import operator
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_mxmma._checkpoints.exporting import swapping
from jax_mxmma._checkpoints.safetensors_file import write_shard
from jax_mxmma._core.files import check_replaceable, settle

SHARD_BYTES = 5 * 10**9

_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_DRAFT = ".exporting-"
# What `overwrite` replaces, with the shards that the index lists. Anything else stays.
_MODEL_FILE = re.compile(
    r"(hf_quant_)?config\.json|model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
)

_Arrays = Mapping[str, np.ndarray]


def check(folder: Path, overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"folder is the file {folder}; expected the name of a folder")
    if not overwrite and any(not x.name.startswith(_DRAFT) for x in folder.iterdir()):
        raise FileExistsError(
            f"folder is {folder}, which is not empty; expected a new one, or overwrite=True to "
            "replace its config and weights"
        )
    for file in folder.glob("consolidated*.safetensors"):
        raise FileExistsError(
            f"folder has {file.name}, which vLLM would serve in place of the export; expected a "
            "folder without Mistral's own files"
        )
    for file in _model_files(folder):
        check_replaceable("folder", file)


def write(
    folder: Path, layers: Iterable[_Arrays], config: Mapping[str, Any], overwrite: bool
) -> None:
    """The arrays of each of `layers` stay in one shard."""
    folder = folder.resolve()
    # An existing folder may be a mount point, which nothing can be renamed onto or into.
    is_new = not folder.exists()
    home = folder.parent if is_new else folder
    home.mkdir(parents=True, exist_ok=True)
    # With no index, servers would read every such file as part of the model.
    has_strangers = not is_new and {*folder.glob("*.safetensors")} - {*_model_files(folder)}
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=home) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        files = _fill(draft, _shards(layers), config, folder, bool(has_strangers))
        if is_new:
            draft.rename(folder)
            return
        with swapping.exclusively(folder):
            check(folder, overwrite)  # Another export may have finished meanwhile.
            if old := _model_files(folder):
                mode = functools.reduce(
                    operator.and_, (x.stat().st_mode for x in old if x.exists()), 0o666
                )
                for file in files:  # A private model stays so.
                    file.chmod(mode)
                swapping.swap(folder, old, draft)
            else:
                _move_in(files, folder)


def _model_files(folder: Path) -> list[Path]:
    listed: set[str] = set()
    with contextlib.suppress(
        AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError
    ):
        shards = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        listed = {name for name in shards if name.endswith(".safetensors")}
    return [x for x in folder.iterdir() if x.name in listed or _MODEL_FILE.fullmatch(x.name)]


def _move_in(files: list[Path], folder: Path) -> None:
    """There is no model until the last file, its config, has arrived."""
    try:
        for file in files:
            file.rename(folder / file.name)
    except BaseException:
        for file in reversed(files):
            (folder / file.name).unlink(missing_ok=True)
        raise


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
    draft: Path,
    shards: Mapping[str, _Arrays],
    config: Mapping[str, Any],
    folder: Path,
    needs_index: bool,
) -> list[Path]:
    """Writes the files through to the disk, and returns them with the config last."""
    for name, arrays in shards.items():
        write_shard(draft / name, arrays, {"format": "pt"}, folder)
    documents = {_CONFIG: config}
    if len(shards) > 1 or needs_index:
        size = sum(array.nbytes for arrays in shards.values() for array in arrays.values())
        places = {key: name for name, arrays in shards.items() for key in arrays}
        documents = {_INDEX: {"metadata": {"total_size": size}, "weight_map": places}, **documents}
    for name, document in documents.items():
        (draft / name).write_text(json.dumps(document, indent=2) + "\n")

    files = [draft / name for name in (*shards, *documents)]
    for file in files:
        settle(file, draft / _CONFIG)
    return files
