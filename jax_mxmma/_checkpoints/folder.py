"""Finding the shards of a Hugging Face model folder."""

import re
from pathlib import Path, PureWindowsPath

from jax_mxmma._checkpoints.errors import CheckpointError, interpreting
from jax_mxmma._checkpoints.nesting import parse_json
from jax_mxmma._checkpoints.safetensors_file import Shard, open_shard
from jax_mxmma._checkpoints.snapshot import File, Snapshot

_NUMBERED = re.compile(r"(.*-)\d{5}-of-(\d{5})(\.\w+)")


def open_folder(snapshot: Snapshot, folder: Path) -> list[Shard]:
    """The folder's shards, with the precedence that transformers gives them."""
    if whole := snapshot.find(folder / "model.safetensors"):
        files = [whole]
    elif index := snapshot.find(folder / "model.safetensors.index.json"):
        return _open_indexed(snapshot, index)
    else:
        # macOS leaves a `._name` beside each file that it copies to another file system.
        paths = snapshot.glob(folder, "[!.]*.safetensors")
        promised: dict[Path, Path] = {}
        for path in paths:
            if path not in promised:
                promised |= dict.fromkeys([path, *numbered_set(path)], path)
        files = [find_shard(snapshot, x, f"{by.name} needs it") for x, by in promised.items()]
    if not files:
        raise FileNotFoundError(
            f"{folder}: no .safetensors file here. Pickles (.bin, .pt) are never read, and a "
            "GGUF file is loaded by its own path"
        )
    snapshot.settle()
    return [open_shard(file) for file in files]


def numbered_set(path: Path) -> list[Path]:
    """All the files that a name such as `model-00001-of-00003.gguf` promises."""
    if not (match := _NUMBERED.fullmatch(path.name)):
        return [path]
    stem, count, suffix = match.groups()
    return [path.with_name(f"{stem}{n + 1:05}-of-{count}{suffix}") for n in range(int(count))]


def find_shard(snapshot: Snapshot, path: Path, reason: str) -> File:
    if not (file := snapshot.find(path)):
        raise FileNotFoundError(f"{path}: this shard is missing; {reason}")
    return file


def _open_indexed(snapshot: Snapshot, index: File) -> list[Shard]:
    contents: dict[str, list[str]] = {}
    with interpreting(index, "the index of shards"):
        listed = parse_json(index.read())["weight_map"]
        for name, shard_name in listed.items():
            contents.setdefault(shard_name, []).append(name)
        for shard_name, (name, *_) in contents.items():
            # Only the name is judged: the Hugging Face cache links every file to a blob outside
            # the folder. Windows paths have both kinds of separator and of root.
            spelled = PureWindowsPath(shard_name)
            if spelled.anchor or ".." in spelled.parts:
                raise CheckpointError(
                    f"{index}: tensor {name!r} is put in {shard_name!r}, outside the folder"
                )
    if not contents:
        raise CheckpointError(f"{index}: the index lists no tensors")

    folder, title = index.path.parent, index.path.name
    files = {
        key: find_shard(snapshot, folder / key, f"{title} puts tensor {names[0]!r} in it")
        for key, names in sorted(contents.items())
    }
    snapshot.settle()
    shards = []
    for key, file in files.items():
        shard = open_shard(file)
        for name in contents[key]:
            if name not in shard.tensors:
                raise CheckpointError(
                    f"{file}: tensor {name!r} is missing, though {title} puts it here"
                )
        current = {n: tensor for n, tensor in shard.tensors.items() if listed.get(n, key) == key}
        shards.append(shard._replace(tensors=current))
    return shards
