"""Runs a kernel's own source on the CPU, compiled over the stand-ins of csrc/cuda/host."""

import ctypes
import functools
import math
import mmap
import os
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jax_mxmma._core.problem import Buffer, UnsupportedError
from jax_mxmma._cuda import source
from jax_mxmma._gpu.kernel import CompileError, Kernel

MOST_BYTES = 1 << 30
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-O2", "-fno-strict-aliasing", "-ffp-contract=off")
# A GPU faults on a misaligned access, where a CPU would let it pass.
_CHECKS = ("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")
_GUARD_BYTES = 16 * mmap.PAGESIZE
_LOCK = threading.Lock()


class HostLaunch(ctypes.Structure):
    """`Launch` of machine.cc."""

    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.c_void_p),
        ("grid", ctypes.c_uint32 * 3),
        ("threads", ctypes.c_uint32),
        ("cluster", ctypes.c_uint32),
        ("shared_bytes", ctypes.c_uint32),
    )


def prepare(kernel: Kernel) -> None:
    """Compiles the kernel, or raises if it is too large to simulate."""
    if (size := sum(x.nbytes for x in (*kernel.inputs, *kernel.outputs))) > MOST_BYTES:
        raise ValueError(f"the buffers have {size} bytes; the simulator takes at most {MOST_BYTES}")
    _entry(kernel.source, kernel.name)


def simulate(kernel: Kernel, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Runs the kernel. Results start as NaN, and no readable memory follows any buffer."""
    arrays = [_guarded(x) for x in kernel.inputs]
    for array, buffer in zip(arrays, kernel.inputs, strict=True):
        array[:] = np.ascontiguousarray(inputs[buffer.name]).reshape(-1).view(np.uint8)
    results = arrays[-1:] if kernel.is_in_place else [_guarded(x) for x in kernel.outputs]
    run_on(kernel, [*arrays, *results])
    pairs = zip(kernel.outputs, results, strict=True)
    return {x.name: result.view(x.dtype).reshape(x.shape).copy() for x, result in pairs}


def run_on(kernel: Kernel, arrays: Sequence[np.ndarray], blocks: range | None = None) -> None:
    """Works in place, on the memory of every input and output."""
    maps = [*kernel.tensor_maps, *[()] * (len(arrays) - len(kernel.tensor_maps))]
    values = [np.array([x.ctypes.data, *y], np.uint64) for x, y in zip(arrays, maps, strict=True)]
    arguments = np.array([x.ctypes.data for x in values], np.uint64)
    launch(kernel, arguments.ctypes.data, blocks)


def launch(kernel: Kernel, arguments: int, blocks: range | None = None) -> None:
    """`arguments` is the address of each argument's address, as a driver takes them."""
    entry = _entry(kernel.source, kernel.name)
    sizes = kernel.grid, kernel.threads, kernel.cluster, kernel.shared_bytes
    blocks = blocks or range(math.prod(kernel.grid))
    with _LOCK:
        fault = _machine().RunBlocks(
            HostLaunch(entry, arguments, *sizes), blocks.start, blocks.stop
        )
    if fault:
        raise RuntimeError(f"{kernel.name} fails in the simulator: {fault.decode()}")


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise UnsupportedError(f"there is no {command[0]}; set CXX to a C++17 compiler")
    return command


def _guarded(buffer: Buffer) -> np.ndarray:
    """A buffer's bytes, all ones, at the last multiple of 16 before a forbidden page."""
    size = _GUARD_BYTES + buffer.nbytes + -buffer.nbytes % mmap.PAGESIZE + _GUARD_BYTES
    memory = np.frombuffer(mmap.mmap(-1, size), np.uint8)
    memory[_GUARD_BYTES:-_GUARD_BYTES] = 0xFF
    for guard in (memory, memory[-_GUARD_BYTES:]):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), _GUARD_BYTES, 0)
    start = (size - _GUARD_BYTES - buffer.nbytes) // 16 * 16
    return memory[start : start + buffer.nbytes]


@functools.cache
def _machine() -> ctypes.CDLL:
    """The library in which the kernels find their primitives."""
    library = _build('#include "machine.cc"', ["-O3"], ctypes.RTLD_GLOBAL)
    library.RunBlocks.argtypes = ctypes.POINTER(HostLaunch), ctypes.c_uint64, ctypes.c_uint64
    library.RunBlocks.restype = ctypes.c_char_p
    return library


@functools.cache
def _entry(text: str, name: str) -> int:
    with _LOCK:
        _machine()
    caller = f'extern "C" void Entry(void** arguments) {{ host::Call({name}, arguments); }}\n'
    address = ctypes.cast(_build(text + caller, _CHECKS).Entry, ctypes.c_void_p).value
    assert address is not None
    return address


def _build(text: str, flags: Sequence[str], mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    folders = ["-I", source.folder() / "host", "-I", source.folder()]
    with tempfile.TemporaryDirectory(prefix="jax_mxmma-") as scratch:
        file, library = Path(scratch, "kernel.cc"), Path(scratch, "kernel.so")
        file.write_text(text)
        command = [*compiler(), *_FLAGS, *flags, *map(str, [*folders, file, "-o", library])]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise CompileError(f"cannot compile for the simulator:\n{done.stderr[:4000]}")
        return ctypes.CDLL(str(library), mode)
