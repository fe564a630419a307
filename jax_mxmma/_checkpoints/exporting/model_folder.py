"""Writing a Hugging Face model folder so that it always holds the old model or the new one."""

import contextlib
import functools
import json
import operator
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax_mxmma._checkpoints.exporting import swapping
from jax_mxmma._checkpoints.exporting.source import PROCESSING, matching
from jax_mxmma._checkpoints.safetensors_file import write_shard
from jax_mxmma._core.files import check_replaceable, settle

SHARD_BYTES = 2 * 10**9

_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_DRAFT = ".exporting-"
# What `overwrite` replaces, with the shards that the index lists. Anything else stays.
_MODEL_FILE = re.compile(
    r"(hf_quant_)?config\.json|model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
)

_Arrays = Mapping[str, np.ndarray]


def check(folder: Path, overwrite: bool, copies: Sequence[Path]) -> None:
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
    for file in _replaced(folder, copies):
        check_replaceable("folder", file)


def write(
    folder: Path,
    layers: Iterable[_Arrays],
    config: Callable[[], Mapping[str, Any]],
    overwrite: bool,
    copies: Sequence[Path],
) -> None:
    """The arrays of each of `layers` stay in one shard. `config` is called after the last."""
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
        index = _write_shards(draft, layers, folder)
        for file in copies:
            shutil.copyfile(file, draft / file.name)
        needs_index = has_strangers or len({*index["weight_map"].values()}) > 1
        files = _finish(draft, {_INDEX: index} if needs_index else {}, config())
        if is_new:
            draft.rename(folder)
            return
        with swapping.exclusively(folder):
            check(folder, overwrite, copies)  # Another export may have finished meanwhile.
            if old := _replaced(folder, copies):
                mode = functools.reduce(
                    operator.and_, (x.stat().st_mode for x in old if x.exists()), 0o666
                )
                for file in files:  # A private model stays so.
                    file.chmod(mode)
                swapping.swap(folder, old, draft)
            else:
                _move_in(files, folder)


def _replaced(folder: Path, copies: Sequence[Path]) -> list[Path]:
    """No part of an old tokenizer may stay beside a new one."""
    same = [folder / file.name for file in copies if os.path.lexists(folder / file.name)]
    is_new = any(file.name.startswith("tokenizer") for file in copies)
    return [*{*_model_files(folder), *same, *(matching(folder, PROCESSING) if is_new else ())}]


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


def _write_shards(draft: Path, layers: Iterable[_Arrays], folder: Path) -> dict[str, Any]:
    """Lets go of each shard once it is written, and returns their index."""
    shard: dict[str, np.ndarray] = {}
    contents: list[list[str]] = []

    def flush() -> None:
        contents.append([*shard])
        write_shard(draft / f"{len(contents):05}-of-some", shard, {"format": "pt"}, folder)
        shard.clear()

    total, room = 0, SHARD_BYTES
    for layer in layers:
        size = sum(array.nbytes for array in layer.values())
        if shard and size > room:
            flush()
            room = SHARD_BYTES
        shard.update(layer)
        total, room = total + size, room - size
    flush()

    places: dict[str, str] = {}
    for n, keys in enumerate(contents, 1):
        name = "model" + f"-{n:05}-of-{len(contents):05}" * (len(contents) > 1) + ".safetensors"
        (draft / f"{n:05}-of-some").rename(draft / name)
        places |= dict.fromkeys(keys, name)
    return {"metadata": {"total_size": total}, "weight_map": places}


def _finish(draft: Path, documents: dict[str, Any], config: Mapping[str, Any]) -> list[Path]:
    """Writes the files through to the disk, and returns them with the config last."""
    for name, document in (documents | {_CONFIG: config}).items():
        (draft / name).write_text(json.dumps(document, indent=2) + "\n")
    files = sorted(draft.iterdir(), key=lambda file: file.name == _CONFIG)
    for file in files:
        settle(file, draft / _CONFIG)
    return files
