"""Compiles a kernel's MLIR to a linked code object, through a cache."""

import atexit
import contextlib
import functools
import importlib.metadata
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

from jax_mxmma._gpu import cache
from jax_mxmma._gpu.kernel import CompileError, Kernel
from jax_mxmma._rocm.toolchain import linker

# Left on, LLVM moves accumulators out of the registers that a kernel reserves for them.
_LLVM_OPTIONS = {"amdgpu-mfma-vgpr-form": False}
_CHILD_SCRIPT = Path(__file__).parents[1] / "ir/mlir.py"
_ASSEMBLY = re.compile(r"^[ \t]*\.amdgcn_target.*\.end_amdgpu_metadata\n", re.DOTALL | re.MULTILINE)


class Compiled(NamedTuple):
    code_object: bytes
    assembly: str


def compile_kernel(kernel: Kernel) -> Compiled:
    pipeline = _pipeline(kernel)
    key = cache.make_key(toolchain_version(), pipeline, _LLVM_OPTIONS, kernel.source)
    entry = cache.read_or_compile(key, lambda: _child(os.getpid()).compile(kernel, pipeline))
    return Compiled(*entry)


@functools.cache
def toolchain_version() -> str:
    """Raises `UnsupportedError` if the toolchain is not installed."""
    importlib.import_module("jax_mxmma._rocm.ir.mlir")
    return importlib.metadata.version("flydsl")


def _pipeline(kernel: Kernel) -> str:
    wave = "wave64=true features=+wavefrontsize64" if kernel.wave_size == 64 else "wave64=false"
    chipset = kernel.chip.partition("-")[0]  # MLIR knows no steppings, though LLVM does.
    return f"""builtin.module(
        gpu.module(
            convert-scf-to-cf,
            convert-gpu-to-rocdl{{chipset={chipset} use-bare-ptr-memref-call-conv=true}},
            reconcile-unrealized-casts),
        rocdl-attach-target{{chip={kernel.chip} O=3 {wave}}},
        gpu-module-to-binary{{format=bin}})"""


class _Child:
    """LLVM ends its process on an assertion or an instruction it cannot select, so it gets its own.

    Starting one costs more than compiling a small kernel, so it is kept until it fails or we exit.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._close, os.getpid())

    def compile(self, kernel: Kernel, pipeline: str) -> Compiled:
        with self._lock, tempfile.TemporaryDirectory(prefix="jax_mxmma-") as toolkit:
            linker.make_toolkit(Path(toolkit), linker.find_linker())
            self._log.seek(0)  # The child shares this position.
            self._log.truncate()
            reply = self._ask(kernel.source, pipeline, _LLVM_OPTIONS, toolkit)
            self._log.seek(0)
            log = self._log.read().decode(errors="replace")
        assembly = _ASSEMBLY.search(log)
        # After some errors LLVM goes on without the instruction, and MLIR returns the result.
        if isinstance(reply, bytes) and re.search(r"^error: |; illegal copy", log, re.MULTILINE):
            reply = "LLVM reported an error"
        if isinstance(reply, bytes) and assembly:
            return Compiled(reply, assembly[0])
        reason = reply if isinstance(reply, str) else "the compiler logged no assembly"
        details = _ASSEMBLY.sub("", log).strip()[:4000]
        raise CompileError(f"cannot compile {kernel.name} for {kernel.chip}: {reason}\n{details}")

    def _ask(self, *request: object) -> bytes | str:
        """Returns a code object, or the reason that there is none."""
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", _CHILD_SCRIPT],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        process = self._process
        assert process.stdin and process.stdout
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            process.communicate()
            code = process.returncode
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return f"the compiler's process ended ({cause})"
        except BaseException:
            self._stop()  # Or the next request would get this one's answer.
            raise

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _close(self, owner: int) -> None:
        if os.getpid() == owner:  # A fork inherits this hook, but not the process.
            self._stop()
            self._log.close()


@functools.cache
def _child(parent: int) -> _Child:
    """One for each process, so that a fork does not share its parent's pipes."""
    return _Child()
