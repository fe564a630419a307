"""Lowers a problem to a custom call that carries its own AMD code object."""

import functools
import os
from collections.abc import Callable

import jax
import numpy as np

from jax_mxmma._backends import extension
from jax_mxmma._core.problems import Problem, UnsupportedError
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.kernel import Kernel
from jax_mxmma._rocm.kernels.choosing import make_plan
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

Run = Callable[[Kernel, jax.ShapeDtypeStruct], jax.Array]


def devices() -> list[jax.Device]:
    """This process's AMD GPUs."""
    try:
        return jax.local_devices(backend="rocm")
    except RuntimeError:
        return []


def target_chip() -> str:
    """The chip of this process's GPUs. `JAX_MXMMA_CHIP` decides if they have none, or several."""
    chips = sorted({device.compute_capability for device in devices()})
    if len(chips) == 1:
        return chips[0]
    if chip := os.environ.get("JAX_MXMMA_CHIP"):
        return chip
    seen = f"several kinds of AMD GPU ({', '.join(chips)})" if chips else "no AMD GPU"
    raise UnsupportedError(
        f"JAX sees {seen}; set JAX_MXMMA_CHIP to the chip to compile for, such as gfx950"
    )


def matmul(
    problem: Problem,
    a: jax.Array,
    a_side: jax.Array,
    b: jax.Array,
    b_side: jax.Array,
    config: KernelConfig | None,
) -> jax.Array:
    def run(kernel: Kernel, result: jax.ShapeDtypeStruct) -> jax.Array:
        call = jax.ffi.ffi_call(extension.ROCM_TARGET, result)
        return call(a, a_side, b, b_side, **attributes(kernel))

    return launch(problem, target_chip(), config, run)


def launch(problem: Problem, chip: str, config: KernelConfig | None, run: Run) -> jax.Array:
    """Generates the kernel, has `run` fill its last buffer, and adds up any partial sums."""
    from jax_mxmma._rocm.kernels.gemm import generate  # Needs the optional toolchain.

    plan, kernel = make_plan(problem, chip, config), generate(problem, chip, config)
    if plan.split_k == 1:
        return run(kernel, jax.ShapeDtypeStruct(problem.out_shape, problem.out.dtype))
    sums = run(kernel, jax.ShapeDtypeStruct((plan.split_k, *problem.out_shape), plan.out.dtype))
    # One by one, because XLA may reorder a reduction from one compilation to the next.
    return functools.reduce(jax.lax.add, jax.numpy.unstack(sums)).astype(problem.out.dtype)


def attributes(kernel: Kernel) -> dict[str, object]:
    """What csrc/rocm/handler.h expects."""
    return {
        "code_object": compile_kernel(kernel).code_object,
        "name": kernel.name,
        "chip": kernel.chip,
        "grid": np.array(kernel.grid, np.int64),
        "threads": np.int64(kernel.threads),
        "buffer_bytes": np.array(kernel.buffer_bytes, np.int64),
    }
