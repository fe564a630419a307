"""What `kernel` says of a problem on an NVIDIA chip."""

from pathlib import Path

import jax
import jax.numpy as jnp

from jax_mxmma._backends import cuda, extension
from jax_mxmma._backends.backend import Arrays
from jax_mxmma._core.problem import LeftToXlaError, Problem
from jax_mxmma._core.products import Matmul
from jax_mxmma._cuda import nvrtc, selecting
from jax_mxmma._cuda.chips import NvidiaChip
from jax_mxmma._gpu.kernel import Kernel


def launches(problem: Problem, chip: NvidiaChip, config: str | None = None) -> list[Kernel]:
    """The kernels that its lowering calls for, in order."""
    kernels = []

    def note(kernel: Kernel, buffers: Arrays) -> Arrays:
        kernels.append(kernel)
        return {x.name: jnp.zeros(x.shape, x.dtype) for x in kernel.outputs}

    function = cuda.lowerings(lambda: chip, note)[type(problem)].function
    inputs = extension.result_types(problem.inputs.values())
    try:
        jax.eval_shape(lambda buffers: function(problem, buffers, config), inputs)
    except LeftToXlaError:
        return []
    return kernels


def describe(problem: Problem, chip: NvidiaChip, config: str, folder: Path | None) -> str:
    """It also writes each kernel's source and cubin, if there is a `folder`."""
    lines = [f"{chip.name} with {chip.units} units, by NVRTC {nvrtc.version()}"]
    if isinstance(problem, Matmul):
        lines.append(f"configuration  {selecting.select(problem, chip, config)}")
    kernels = launches(problem, chip, config)
    for number, kernel in enumerate(kernels, 1):
        cubin = nvrtc.compile_kernel(kernel)
        lines.append(
            f"{kernel.name}: {' x '.join(map(str, kernel.grid))} blocks of {kernel.threads} "
            f"threads, {kernel.shared_bytes} bytes of shared memory, {cubin.registers} registers, "
            f"{cubin.spilled_bytes} bytes spilled"
        )
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{number}-{kernel.name}.cu").write_text(kernel.source)
            (folder / f"{number}-{kernel.name}.cubin").write_bytes(cubin.code_object)
    return "\n".join(lines + ["no kernel: plain JAX operations do this"] * (not kernels))
