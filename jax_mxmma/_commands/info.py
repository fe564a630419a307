"""Says what would run on this machine, and why."""

import argparse
from collections.abc import Callable

import jax

from jax_mxmma._backends import cpu, cuda, extension, rocm, rocm_plugin
from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._cuda import nvrtc, simulator
from jax_mxmma._cuda.chips import CHIPS as NVIDIA_CHIPS
from jax_mxmma._gpu import cache
from jax_mxmma._rocm.hardware.chips import CHIPS, find_chip
from jax_mxmma._rocm.toolchain import compiler, linker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """`info` takes no arguments."""


def run(arguments: argparse.Namespace) -> int:
    plugin_failure = rocm_plugin.failure()
    rows: dict[str, Callable[[], object]] = {
        "jax_mxmma": lambda: f"{extension.VERSION}, on JAX {jax.__version__}",
        "default device": _default_device,
        "cpu": _cpu_kernels,
        "rocm": lambda: f"unavailable: {plugin_failure}" if plugin_failure else _rocm_kernels(),
        "cuda": _cuda_kernels,
        "other platforms": lambda: 'plain JAX operations (implementation="xla")',
        "MLIR toolchain": lambda: f"flydsl {compiler.toolchain_version()}",
        "linker": lambda: " ".join(linker.find_linker()),
        "NVRTC": nvrtc.version,
        "kernel cache": cache.directory,
        "AMD simulator": lambda: compiler.toolchain_version() and ", ".join(CHIPS),
        "NVIDIA simulator": lambda: simulator.compiler() and ", ".join(NVIDIA_CHIPS),
    }
    for name, describe in rows.items():
        try:
            text = describe()
        except UnsupportedError as error:
            text = f"unavailable: {error}"
        print(f"{name:<17} {text}")
    return 0


def _default_device() -> str:
    try:
        device = jax.devices()[0]
    except RuntimeError as error:
        raise UnsupportedError(str(error)) from error
    return f"{device} ({device.device_kind})"


def _cpu_kernels() -> str:
    chosen, available = cpu.instruction_set(), cpu.instruction_sets()
    why = "the best" if chosen == available[0] else "chosen by JAX_MXMMA_CPU_ISA out"
    return f"native {chosen} kernels, {why} of what this processor runs: {', '.join(available)}"


def _rocm_kernels() -> str:
    chip = rocm.target_chip()
    find_chip(chip)
    compiler.toolchain_version()
    linker.find_linker()
    return f"generated kernels for {chip}; JAX sees {len(rocm.devices())} AMD GPUs"


def _cuda_kernels() -> str:
    chip = cuda.checked_target()
    many_rows = "wgmma" if chip.is_hopper else "an expansion and cuBLAS"
    return (
        f"kernels for {chip.name} with {chip.units} units, and {many_rows} for many rows; "
        f"JAX sees {len(cuda.devices())} NVIDIA GPUs"
    )
