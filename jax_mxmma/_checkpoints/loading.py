"""The steps of `load`: read the headers, pick the entries, check them all, then read them."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

import jax
import tqdm

from jax_mxmma._checkpoints import (
    configs,
    gpt_oss,
    gptq,
    leftovers,
    mlx,
    placing,
    saved,
    stacking,
    torchao,
    trees,
)
from jax_mxmma._checkpoints.arguments import as_path, require
from jax_mxmma._checkpoints.companions import guarded
from jax_mxmma._checkpoints.configs import Documents
from jax_mxmma._checkpoints.configured import detecting
from jax_mxmma._checkpoints.errors import CheckpointError
from jax_mxmma._checkpoints.folder import open_folder
from jax_mxmma._checkpoints.gguf_header import MAGIC
from jax_mxmma._checkpoints.safetensors_file import PAIRS, Shard, open_shard
from jax_mxmma._checkpoints.snapshot import Snapshot
from jax_mxmma._checkpoints.tensors import Entry, Pending, Tensor, plain
from jax_mxmma._core.formats import WIDE_FLOATS
from jax_mxmma._core.names import select
from jax_mxmma._ops.mxarray import MXArray

QUIET_SECONDS = 2.0


class _Options(TypedDict, total=False):
    progress: bool
    decode: bool
    swizzled: bool | None
    stack_experts: bool
    sharding: placing.Choose | None


_Path = str | os.PathLike[str]
_Names = str | Iterable[str] | None


@overload
def load(
    path: _Path, names: _Names = None, *, like: None = None, **options: Unpack[_Options]
) -> dict[str, MXArray | jax.Array]: ...
@overload
def load(path: _Path, names: _Names = None, *, like: Any, **options: Unpack[_Options]) -> Any: ...
def load(  # type: ignore[misc]
    path: str | os.PathLike[str],
    names: str | Iterable[str] | None = None,
    *,
    like: Any = None,
    progress: bool = True,
    decode: bool = True,
    swizzled: bool | None = None,
    stack_experts: bool = False,
    sharding: Callable[[str, tuple[int, ...]], jax.sharding.Sharding | None] | None = None,
) -> Any:
    """Reads a safetensors file, a Hugging Face model folder or a GGUF file.

    Args:
      path: The file or folder, written by `save`, gpt-oss, AMD Quark, compressed-tensors,
        ModelOpt, torchao, MLX or llama.cpp, or in the layouts of GPTQ, AWQ, DeepSeek or Mistral.
      names: The tensors to read, as names in the result or as patterns such as
        `"model.layers.0.*"`. Each must match something. By default, all of them.
      like: A pytree of arrays or of shapes, quantised or not, with a leaf for each tensor that is
        read. The result has its structure and shardings, and the file's leaves.
      progress: Whether a load that takes more than two seconds shows a bar on standard error.
      decode: Whether to make weights of the quantised tensors. If not, every tensor comes back
        as it is stored, under its stored name.
      swizzled: Whether ModelOpt's NVFP4 scales are in cuBLAS's tile order, which its files do not
        record. It is needed only where either order is possible.
      stack_experts: Whether to join `experts.0.x`, `experts.1.x`, ... into one `experts.x`.
      sharding: A function from a name and shape in the result to its sharding, or to None for the
        default device. Each tensor is placed before the next is read.

    Returns:
      Each quantised weight under its logical name (`gate.weight`): a packed `MXArray`, or float32
      values if no format holds it. Every other tensor is an array of its stored type.

    Raises:
      ValueError: The checkpoint is damaged or changed meanwhile, or its files do not say what a
        chosen tensor means, or that is in an unsupported scheme.
      FileNotFoundError: `path`, or one of its shards, is not there.
    """
    path = as_path("path", path)
    for name, flag in (("decode", decode), ("stack_experts", stack_experts)):
        if flag not in (True, False):
            raise TypeError(f"{name} is {flag!r}; expected True or False")
    if swizzled not in (True, False, None):
        raise TypeError(f"swizzled is {swizzled!r}; expected True, False or None")
    if sharding is not None and not callable(sharding):
        raise TypeError(f"sharding is {sharding!r}; expected a function of a name and a shape")

    with Snapshot() as snapshot:
        items, sizes = find_items(snapshot, path, names, decode, swizzled, stack_experts)
        if like is not None:
            trees.check_fit(leaves := trees.flatten("like", like), items)
            sharding = sharding or (lambda name, _: trees.sharding_of(leaves[name]))
        reads = {name: placing.reader(name, item, sharding) for name, item in items.items()}
        result = _read(reads, sizes, path, progress)
        snapshot.check_unwritten()
    return result if like is None else trees.unflatten(like, result)


def find_items(
    snapshot: Snapshot,
    path: Path,
    names: str | Iterable[str] | None = None,
    decode: bool = True,
    swizzled: bool | None = None,
    stack_experts: bool = False,
) -> tuple[dict[str, Pending], dict[str, int]]:
    """What `load` would read, checked, and how many bytes the files hold of each."""
    documents = Documents(snapshot, path if path.is_dir() else path.parent)
    entries = _by_name(_entries(snapshot, documents, path, decode, swizzled))
    if stack_experts:
        entries = _by_name(stacking.stacked(entries.values()))
    chosen = entries if names is None else select(entries, names, "names", f"tensor of {path}")
    wanted = (entries[n] for n in sorted(chosen) if entries[n].owner not in chosen)
    items = {entry.name: _checked(entry, decode) for entry in wanted}
    usual = functools.cache(lambda: _usual_dtype(documents, entries.values()))
    items |= {n: x._replace(dtype=usual()) for n, x in items.items() if x.format and not x.dtype}
    return items, {name: sum(x.nbytes for x in entries[name].parts.values()) for name in items}


def _checked(entry: Entry, decode: bool) -> Pending:
    try:
        return entry.check()
    except CheckpointError as error:
        stored = ", or pass decode=False for the tensors as they are stored" * decode
        raise CheckpointError(f"{error}. Leave out {entry.name!r} with names={stored}") from error


def _read(
    reads: dict[str, Callable[[], MXArray | jax.Array]],
    sizes: dict[str, int],
    path: Path,
    progress: bool,
) -> dict[str, MXArray | jax.Array]:
    result = {}
    bar = tqdm.tqdm(
        desc=f"Loading {path.name}",
        total=sum(sizes.values()),
        unit="B",
        unit_scale=True,
        delay=QUIET_SECONDS,
        disable=not progress,
    )
    with bar, jax.ensure_compile_time_eval():
        for name, read in reads.items():
            result[name] = read()
            bar.update(sizes[name])
    return result


def _usual_dtype(documents: Documents, entries: Iterable[Entry]) -> str:
    """The type that a quantised weight loads as, where its file does not record one.

    That is the one which the plain float arrays share, or else the config's, or else float32.
    """
    names = [element.dtype.name for element in WIDE_FLOATS]
    arrays = (x for e in entries if len(e.parts) == 1 and not e.owner for x in e.parts.values())
    found = {x.dtype.name for x in arrays if x.shape and x.dtype.name in names}
    if len(found) == 1:
        return found.pop()
    declared = configs.model_dtype(documents)
    return declared if declared in names else "float32"


def _by_name(found: Iterable[Entry]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for entry in found:
        if (other := entries.setdefault(entry.name, entry)) is not entry:
            raise _clash(entry.name, *(next(iter(e.parts.values())) for e in (other, entry)))
    return entries


def _entries(
    snapshot: Snapshot, documents: Documents, path: Path, decode: bool, swizzled: bool | None
) -> Iterable[Entry]:
    if path == documents.folder:
        shards = open_folder(snapshot, path)
    elif file := snapshot.find(path):
        snapshot.settle()
        if file.read(len(MAGIC)) == MAGIC:
            require("load", "gguf")
            from jax_mxmma._checkpoints import gguf_file

            return gguf_file.entries(snapshot, file, decode)
        shards = [open_shard(file)]
    else:
        raise FileNotFoundError(
            f"path is {path}, which does not exist; expected a local file or folder. Download a "
            "model of the Hugging Face Hub first, with huggingface_hub.snapshot_download"
        )
    if not decode:
        return (plain(tensor) for shard in shards for tensor in shard.tensors.values())
    return _decoded(documents, shards, swizzled)


def _decoded(documents: Documents, shards: list[Shard], swizzled: bool | None) -> Iterator[Entry]:
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        if saved.KEY in shard.metadata:
            yield from saved.entries(shard)
            continue
        for name, tensor in shard.tensors.items():
            if (other := tensors.setdefault(name, tensor)) is not tensor:
                raise _clash(name, other, tensor)
    if not tensors:
        return

    # Each reader sees what those before it left, the most explicit evidence first.
    unreadable = {name: x for name, x in tensors.items() if x.packed_as not in ("", PAIRS)}
    rest = {name: x for name, x in tensors.items() if name not in unreadable}
    known = configs.of(documents, shards)
    is_quarks = known.declared is not None and known.declared.producer == "quark"
    layers = _take(rest, torchao.entries(shards, rest))
    layers += _take(rest, mlx.entries(documents, dict(rest)))
    layers += _take(rest, gpt_oss.entries(rest))
    layers += _take(rest, gptq.entries(known, dict(rest)))
    layers += _take(rest, detecting.entries(documents, known, shards, dict(rest), swizzled))
    rest |= unreadable
    yield from guarded(layers, rest, has_wrappers=is_quarks)
    yield from leftovers.entries(rest, known)


def _take(tensors: dict[str, Tensor], entries: Iterable[Entry]) -> list[Entry]:
    found = list(entries)
    for name in {name for entry in found for name in entry.parts}:
        del tensors[name]
    return found


def _clash(name: str, one: Tensor, other: Tensor) -> ValueError:
    return one.error(f"and {other}, in {other.file.path.name}, would both be loaded as {name!r}")
