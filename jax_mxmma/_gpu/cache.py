"""A disk cache of byte strings. It can only ever save time: any trouble is a miss."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from jax_mxmma._core.files import replacing

_DIGEST_BYTES = hashlib.sha256().digest_size


def _digest_sources(package: Path) -> bytes:
    files = sorted(package.rglob("*.py"))
    named = [(str(file.relative_to(package)), file.read_bytes()) for file in files]
    return hashlib.sha256(repr(named).encode()).digest()


# As they were when the package was imported: it is that code which fills the cache.
_SOURCES = _digest_sources(Path(__file__).parents[1])


def make_key(*parts: object) -> str:
    """A key for what follows from `parts`. An edit to any module of the package changes it."""
    return hashlib.sha256(_SOURCES + repr(parts).encode()).hexdigest()


def directory() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("JAX_MXMMA_CACHE_DIR") or Path(base, "jax_mxmma"))


def _digest(key: str, value: bytes) -> bytes:
    # With the key in it, a sound entry under the wrong name is a miss too.
    return hashlib.sha256(key.encode() + value).digest()


def read(key: str) -> bytes | None:
    try:
        entry = (directory() / key).read_bytes()
    except OSError:
        return None
    digest, value = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return value if digest == _digest(key, value) else None


def write(key: str, value: bytes) -> None:
    folder = directory()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(folder / key) as draft:
            draft.write_bytes(_digest(key, value) + value)


def read_or_make(key: str, make: Callable[[], bytes]) -> bytes:
    if not (value := read(key)):
        write(key, value := make())
    return value


def read_or_compile(key: str, compile: Callable[[], tuple[bytes, str]]) -> tuple[bytes, str]:
    """A code object, and the compiler's text about it."""

    def joined() -> bytes:
        code_object, text = compile()
        return text.encode() + b"\0" + code_object

    text, _, code_object = read_or_make(key, joined).partition(b"\0")
    return code_object, text.decode()
