"""The configurations that `tune` found fastest: a JSON file for each chip and count of units."""

import dataclasses
import fcntl
import functools
import json
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from jax_mxmma._core.files import replacing
from jax_mxmma._core.products import Matmul
from jax_mxmma._gpu import cache

Config = TypeVar("Config")


class AnyChip(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def units(self) -> int: ...


def path(chip: AnyChip) -> Path:
    return cache.directory() / "tuned" / f"{chip.name}-{chip.units}.json"


def key(problem: Matmul) -> str:
    """The result's type and the epilogue are left out, as they do not touch the loop."""
    kind = f"{type(problem).__name__}{' sparse' * problem.sparse}{' clamp' * problem.clamp}"
    stacks = f"{math.prod(problem.batch)} over {math.prod(problem.b_batch)}"
    return f"{kind} {problem.a.name} {problem.b.name} {problem.m}x{problem.n}x{problem.k}, {stacks}"


@dataclasses.dataclass(frozen=True)
class Tables(Generic[Config]):
    """One vendor's tuned choices. `parse` is the inverse of `str` for its configurations."""

    toolchain_version: Callable[[], str]
    parse: Callable[[str], Config]

    def find(self, problem: Matmul, chip: AnyChip) -> Config | None:
        return self.read(chip).get(key(problem))

    def read(self, chip: AnyChip) -> dict[str, Config]:
        """The chip's table. It is empty, after a warning, if the file is damaged or stale."""
        file = path(chip)
        try:
            return _parse(self, file, file.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            _ignore(file, f"it cannot be read ({error.strerror})")
            return {}

    def store(self, problem: Matmul, chip: AnyChip, config: Config) -> None:
        """Readers see the old file or the new one, and writers take turns."""
        file = path(chip)
        cache.directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        file.parent.mkdir(exist_ok=True)
        with file.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            table = self.read(chip) | {key(problem): config}
            configs = {name: str(table[name]) for name in sorted(table)}
            with replacing(file) as draft:
                content = {"generator": self.generator, "configs": configs}
                draft.write_text(json.dumps(content, indent=1))

    @property
    def generator(self) -> str:
        return cache.make_key(self.toolchain_version())


def ignore_entry(problem: Matmul, chip: AnyChip) -> None:
    entry = f"the entry {key(problem)!r} of {path(chip)}"
    _ignore(entry, "it is not among that product's candidates")


@functools.cache
def _ignore(what: object, reason: str) -> None:
    """Warns, once."""
    warnings.warn(
        f"jax_mxmma ignores {what}: {reason}. Run `python -m jax_mxmma tune` again, "
        "or delete the file",
        stacklevel=2,
    )


@functools.lru_cache(maxsize=8)
def _parse(tables: Tables[Config], file: Path, text: bytes) -> dict[str, Config]:
    try:
        content = json.loads(text)
        if content["generator"] != tables.generator:
            _ignore(file, "it is stale, from another version of jax_mxmma or of its toolchain")
            return {}
        return {name: tables.parse(config) for name, config in content["configs"].items()}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        _ignore(file, f"it is damaged ({type(error).__name__}: {error})")
        return {}
