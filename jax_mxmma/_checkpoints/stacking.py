"""Joining `experts.0.x`, `experts.1.x`, ... into one `experts.x`."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np

from jax_mxmma._checkpoints.tensors import Entry, Pending, Tensor, aligned

_EXPERT = re.compile(r"((?:.*\.)?experts)\.(0|[1-9][0-9]*)(\..+)")


def stacked(entries: Iterable[Entry]) -> Iterator[Entry]:
    groups: dict[tuple[str, str], dict[int, Entry]] = defaultdict(dict)
    counts: Counter[str] = Counter()
    for entry in entries:
        if match := _EXPERT.fullmatch(entry.name):
            module, number, leaf = match[1], int(match[2]), match[3]
            groups[module, leaf][number] = entry
            counts[module] = max(counts[module], number + 1)
        else:
            yield entry
    for (module, leaf), experts in groups.items():
        parts = {name: part for entry in experts.values() for name, part in entry.parts.items()}
        owner = next(iter(experts.values())).owner
        check = functools.partial(_check, module, leaf, experts, counts[module])
        yield Entry(module + leaf, parts, check, owner and _EXPERT.sub(r"\1\3", owner))


def _check(module: str, leaf: str, experts: Mapping[int, Entry], count: int) -> Pending:
    for number in range(count):
        if number not in experts:
            present = next(iter(experts[min(experts)].parts.values()))
            raise present.error(f"cannot be stacked: '{module}.{number}{leaf}' is missing")
    first, *_ = items = [experts[number].check() for number in range(count)]
    for number, item in enumerate(items):
        if _described(item) != _described(first):
            raise item.leaves[0].error(
                f"cannot be stacked: expert {number} is {_described(item)}; expected "
                f"{_described(first)}, like expert 0"
            )
    leaves = zip(*(item.leaves for item in items), strict=True)
    return first._replace(
        leaves=tuple(_stack(tensors, tensors[0]) for tensors in leaves),
        shape=(count, *first.shape),
        axis=jax.tree.map(lambda axis: axis + (axis >= 0), first.axis),
    )


def _described(item: Pending) -> str:
    if not item.format:
        return f"{item.leaves[0].dtype.name}{list(item.shape)}"
    axis = jax.tree.map(lambda axis: axis + len(item.shape) * (axis < 0), item.axis)
    extra = " with a global scale" * (item.format.has_global_scale and len(item.leaves) > 2)
    extra += f" from {item.dtype}" if item.dtype else ""
    return f"{item.format}{list(item.shape)} along axis {axis}{extra}"


def _stack(experts: Sequence[Tensor], like: Tensor) -> Tensor:
    shape = (len(experts), *like.shape)

    def read() -> np.ndarray:
        result = aligned(shape, like.dtype)
        for number, expert in enumerate(experts):
            result[number] = expert.read()
        return result

    # A host reads only the experts that its devices hold.
    def some(start: int, stop: int) -> Tensor:
        return _stack(experts[start:stop], like)

    return Tensor(like.file, like.offset, like.name, like.dtype, shape, read, slicer=some)
