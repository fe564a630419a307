"""Compiles a kernel's source to a cubin with NVRTC, through the cache. It needs no GPU.

NVIDIA's `cuda-bindings` has a release for each major version of CUDA, and JAX brings neither. So
its `cuda-pathfinder` finds whichever NVRTC is there, and the few calls go through ctypes.
"""

import ctypes
import functools
import re
from collections.abc import Collection
from typing import NamedTuple

from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._cuda import source
from jax_mxmma._gpu import cache
from jax_mxmma._gpu.kernel import CompileError, Kernel

_OLDEST, _HAS_OWN_CACHE = (12, 1), (12, 9)
# A kernel need not use every constant that it is given (177). Fast math would change results.
_OPTIONS = ("--std=c++17", "--diag-suppress=177", "--ptxas-options=--verbose")


class Cubin(NamedTuple):
    """A compiled kernel. `log` has what ptxas says of registers, spills and lost speed."""

    code_object: bytes
    log: str

    @property
    def registers(self) -> int:
        return max(map(int, re.findall(r"Used (\d+) registers", self.log)))

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))


def compile_kernel(kernel: Kernel) -> Cubin:
    check_chip(kernel.chip)
    # Only the target with an "a" has wgmma.
    target = kernel.chip + "a" * bool(kernel.tensor_maps)
    options = [f"--gpu-architecture={target}", *_OPTIONS]
    if _version(_library()) >= _HAS_OWN_CACHE:
        options.append("--no-cache")  # From that cache, ptxas would say nothing.
    key = cache.make_key(version(), options, source.headers(), kernel.source)
    return Cubin(*cache.read_or_compile(key, lambda: _compile(kernel, options)))


def version() -> str:
    """Raises `UnsupportedError` if there is no NVRTC."""
    return ".".join(map(str, _version(_library())))


def check_chip(chip: str) -> None:
    library, count = _library(), ctypes.c_int()
    library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    library.nvrtcGetSupportedArchs(known := (ctypes.c_int * count.value)())
    if chip not in (f"sm_{number}" for number in known):
        raise UnsupportedError(f"NVRTC {version()} cannot compile for {chip}; install a later one")


@functools.cache
def _library() -> ctypes.CDLL:
    import cuda.pathfinder

    try:
        library = ctypes.CDLL(cuda.pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except RuntimeError as error:
        raise UnsupportedError(
            "NVRTC was not found; jax[cuda12] and jax[cuda13] bring it, as does the package "
            "nvidia-cuda-nvrtc"
        ) from error
    if (found := _version(library)) < _OLDEST:
        raise UnsupportedError("NVRTC is {}.{}; expected {}.{} or later".format(*found, *_OLDEST))
    return library


def _version(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _compile(kernel: Kernel, options: list[str]) -> Cubin:
    library, program, headers = _library(), ctypes.c_void_p(), source.headers()

    def strings(values: Collection[str]) -> ctypes.Array[ctypes.c_char_p]:
        return (ctypes.c_char_p * len(values))(*(x.encode() for x in values))

    def fetch(what: str) -> bytes:
        library[f"nvrtcGet{what}Size"](program, ctypes.byref(size := ctypes.c_size_t()))
        library[f"nvrtcGet{what}"](program, result := ctypes.create_string_buffer(size.value))
        return result.raw

    files = len(headers), strings(headers.values()), strings(headers)
    library.nvrtcCreateProgram(ctypes.byref(program), kernel.source.encode(), b"kernel.cu", *files)
    try:
        status = library.nvrtcCompileProgram(program, len(options), strings(options))
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"cannot compile {kernel.name} for {kernel.chip}:\n{log[:4000]}")
        return Cubin(fetch("CUBIN"), log)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
