"""Finds an `ld.lld`, which MLIR needs to make a loadable code object."""

import importlib.util
import os
import shlex
import shutil
from pathlib import Path

from jax_mxmma._core.problem import UnsupportedError


def _in_package(package: str, path: str) -> str | None:
    spec = importlib.util.find_spec(package)
    return shutil.which(str(Path(spec.origin).parent / path)) if spec and spec.origin else None


def find_linker() -> list[str]:
    """The command that runs the linker. ROCm's own comes first."""
    rocm = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
    linker = (
        shutil.which(rocm / "llvm/bin/ld.lld")
        or _in_package("_rocm_sdk_core", "lib/llvm/bin/ld.lld")
        or shutil.which("ld.lld")
    )
    if linker:
        return [os.path.abspath(linker)]
    if zig := _in_package("ziglang", "zig"):
        return [zig, "ld.lld"]
    raise UnsupportedError(
        f"AMD kernels need the linker ld.lld, which is not in {rocm}/llvm/bin, in ROCm's pip "
        "packages or on PATH; set ROCM_PATH, or `pip install ziglang`, which has one"
    )


def make_toolkit(folder: Path, command: list[str]) -> None:
    """Makes `folder` look like a ROCm installation whose linker is `command`."""
    path = folder / "llvm/bin/ld.lld"
    path.parent.mkdir(parents=True)
    if len(command) == 1:
        path.symlink_to(command[0])  # Unlike a script, this runs from a `noexec` folder.
    else:
        path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        path.chmod(0o700)
