"""The steps of `load`: read the headers, pick the entries, check them all, then read them."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import jax
import tqdm

from jax_mxmma._checkpoints import configs, gpt_oss, mlx, placing, saved, stacking, torchao
from jax_mxmma._checkpoints.arguments import as_path, require
from jax_mxmma._checkpoints.configured import detecting
from jax_mxmma._checkpoints.folder import open_folder
from jax_mxmma._checkpoints.safetensors_file import Shard, open_shard
from jax_mxmma._checkpoints.tensors import Entry, Pending, Tensor, plain
from jax_mxmma._core.formats import WIDE_FLOATS
from jax_mxmma._core.names import select
from jax_mxmma._ops.mxarray import MXArray

QUIET_SECONDS = 2.0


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
    require("load", "safetensors", "gguf")
    path = as_path("path", path)
    for name, flag in (("decode", decode), ("stack_experts", stack_experts)):
        if flag not in (True, False):
            raise TypeError(f"{name} is {flag!r}; expected True or False")
    if swizzled not in (True, False, None):
        raise TypeError(f"swizzled is {swizzled!r}; expected True, False or None")
    if sharding is not None and not callable(sharding):
        raise TypeError(f"sharding is {sharding!r}; expected a function of a name and a shape")

    entries = _by_name(_entries(path, decode, swizzled))
    if stack_experts:
        entries = _by_name(stacking.stacked(entries.values()))
    chosen = entries if names is None else select(entries, names, "names", f"tensor of {path}")
    items = {n: entries[n].check() for n in sorted(chosen) if entries[n].owner not in chosen}
    usual = functools.cache(lambda: _usual_dtype(path, entries.values()))
    items |= {n: x._replace(dtype=usual()) for n, x in items.items() if x.format and not x.dtype}
    reads = {name: placing.reader(name, item, sharding) for name, item in items.items()}
    _warn(items)

    sizes = {name: sum(part.nbytes for part in entries[name].parts.values()) for name in reads}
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


def _usual_dtype(path: Path, entries: Iterable[Entry]) -> str:
    """The type that a quantised weight loads as, where its file does not record one.

    That is the one which the plain float arrays share, or else the config's, or else float32.
    """
    names = [element.dtype.name for element in WIDE_FLOATS]
    arrays = (x for e in entries if len(e.parts) == 1 and not e.owner for x in e.parts.values())
    found = {x.dtype.name for x in arrays if x.shape and x.dtype.name in names}
    if len(found) == 1:
        return found.pop()
    declared = configs.model_dtype(path if path.is_dir() else path.parent)
    return declared if declared in names else "float32"


def _by_name(found: Iterable[Entry]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for entry in found:
        if (other := entries.setdefault(entry.name, entry)) is not entry:
            raise _clash(entry.name, *(next(iter(e.parts.values())) for e in (other, entry)))
    return entries


def _warn(items: Mapping[str, Pending]) -> None:
    """Warns once for each cause, since a model has thousands of weights."""
    causes: dict[str, list[str]] = {}
    for name, item in items.items():
        if item.warning:
            causes.setdefault(item.warning, []).append(name)
    for warning, (name, *others) in causes.items():
        more = f", like {len(others)} more," if others else ""
        file = items[name].leaves[0].file
        warnings.warn(f"{file}: tensor {name!r}{more} {warning}", stacklevel=3)


def _entries(path: Path, decode: bool, swizzled: bool | None) -> Iterable[Entry]:
    from jax_mxmma._checkpoints import gguf_file  # Needs the extra.

    if not path.exists():
        raise FileNotFoundError(
            f"path is {path}, which does not exist; expected a local file or folder. Download a "
            "model of the Hugging Face Hub first, with huggingface_hub.snapshot_download"
        )
    if path.is_dir():
        return _safetensors_entries(path, open_folder(path), decode, swizzled)
    with path.open("rb") as stream:
        is_gguf = stream.read(len(gguf_file.MAGIC)) == gguf_file.MAGIC
    if is_gguf:
        return gguf_file.entries(path, decode)
    return _safetensors_entries(path.parent, [open_shard(path)], decode, swizzled)


def _safetensors_entries(
    folder: Path, shards: list[Shard], decode: bool, swizzled: bool | None
) -> Iterator[Entry]:
    rest: dict[str, Tensor] = {}
    for shard in shards:
        if saved.KEY in shard.metadata:
            yield from saved.entries(shard)
            continue
        for name, tensor in shard.tensors.items():
            if (other := rest.setdefault(name, tensor)) is not tensor:
                raise _clash(name, other, tensor)

    # Each reader sees what those before it left, the most explicit evidence first.
    yield from _take(rest, torchao.entries(shards, rest))
    yield from _take(rest, mlx.entries(folder, rest, decode))
    yield from _take(rest, gpt_oss.entries(rest))
    if rest:
        yield from _take(rest, detecting.entries(folder, shards, rest, decode, swizzled))
    yield from map(plain, rest.values())


def _take(tensors: dict[str, Tensor], entries: Iterable[Entry]) -> list[Entry]:
    found = list(entries)
    for name in {name for entry in found for name in entry.parts}:
        del tensors[name]
    return found


def _clash(name: str, one: Tensor, other: Tensor) -> ValueError:
    return one.error(f"and {other}, in {other.file.name}, would both be loaded as {name!r}")
