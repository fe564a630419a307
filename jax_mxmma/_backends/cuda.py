"""Lowers a problem to custom calls that carry their own NVIDIA cubins."""

import os
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_mxmma._backends import extension
from jax_mxmma._backends.backend import Arrays, Lower, Lowering, devices_of, heeding
from jax_mxmma._backends.cuda_across import CudaAcross
from jax_mxmma._backends.cuda_products import CudaProducts
from jax_mxmma._core.grouped import (
    IndexedMatmul,
    RaggedContraction,
    RaggedMatmul,
    RaggedTransposedMatmul,
)
from jax_mxmma._core.problem import Problem, UnsupportedError
from jax_mxmma._core.products import Matmul, TransposedMatmul
from jax_mxmma._core.rounding import Peaks, Quantize
from jax_mxmma._cuda import nvrtc, quantize
from jax_mxmma._cuda.chips import NvidiaChip, find_chip, nvidia_name
from jax_mxmma._gpu.kernel import Kernel


def devices() -> list[jax.Device]:
    """This process's NVIDIA GPUs."""
    return devices_of("cuda")


def chip_of(device: jax.Device) -> NvidiaChip:
    capability = int(device.compute_capability.replace(".", ""))
    return NvidiaChip(capability, device.core_count, device.shared_memory_per_block_optin)


def target() -> NvidiaChip:
    """The smallest of this process's GPUs. `JAX_MXMMA_CHIP` decides among no kinds, or several."""
    chips = sorted(map(chip_of, devices()), key=lambda chip: chip.units)
    names = sorted({chip.name for chip in chips})
    if len(names) == 1:
        return chips[0]
    if (name := nvidia_name(os.environ.get("JAX_MXMMA_CHIP", ""))) and "gfx" not in name:
        return next((chip for chip in chips if chip.name == name), None) or find_chip(name)
    seen = f"several kinds of NVIDIA GPU ({', '.join(names)})" if names else "no NVIDIA GPU"
    raise UnsupportedError(
        f"JAX sees {seen}; set JAX_MXMMA_CHIP to the chip to compile for, such as sm_90"
    )


def checked_target() -> NvidiaChip:
    """The same, if NVRTC is there and knows it."""
    nvrtc.check_chip((chip := target()).name)
    return chip


def lowerings(
    chip: Callable[[], NvidiaChip], launch: Callable[[Kernel, Arrays], Arrays]
) -> dict[type[Problem], Lowering]:
    """Those of the kernels, on a GPU or in the simulator."""

    def peaks(problem: Peaks, buffers: Arrays, config: object) -> Arrays:
        of_tiles = launch(quantize.generate(problem, chip()), buffers)
        return {
            name: jnp.broadcast_to(of_tiles[name].max(1).reshape(*x.shape[:-1], 1), x.shape)
            for name, x in problem.outputs.items()
        }

    def rounding(problem: Quantize, buffers: Arrays, config: object) -> Arrays:
        kernel = quantize.generate(problem, chip())
        for x in kernel.inputs:
            if x.name not in buffers:
                buffers = buffers | {x.name: buffers[f"{x.name}s"].max(-1).reshape(x.shape)}
        return launch(kernel, buffers)

    products, across = CudaProducts(chip, launch), CudaAcross(chip, launch)
    functions: dict[type[Problem], Lower] = {
        Matmul: products.dense,
        RaggedMatmul: products.ragged,
        IndexedMatmul: products.indexed,
        RaggedContraction: products.contraction,
        TransposedMatmul: across,
        RaggedTransposedMatmul: across,
    }
    return heeding(functions | {Quantize: rounding, Peaks: peaks}, "runs")


def launch(kernel: Kernel, buffers: Arrays) -> Arrays:
    code_object = nvrtc.compile_kernel(kernel).code_object
    return extension.launch(extension.CUDA_TARGET, kernel, code_object, buffers)


LOWERINGS = lowerings(checked_target, launch)
