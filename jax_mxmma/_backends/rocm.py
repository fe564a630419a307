"""Lowers a problem to a custom call that carries its own AMD code object."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import TypeVar

import jax

from jax_mxmma._backends import extension, panels, rocm_devices, rocm_rounding
from jax_mxmma._backends.backend import Arrays, Lower, Lowering, devices_of, heeding, interleave
from jax_mxmma._backends.xla import products
from jax_mxmma._core.grouped import (
    IndexedMatmul,
    RaggedContraction,
    RaggedMatmul,
    RaggedTransposedMatmul,
)
from jax_mxmma._core.problem import Problem, UnsupportedError
from jax_mxmma._core.products import Matmul, Product, TransposedMatmul
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import Chip, chip_name, find_chip
from jax_mxmma._rocm.kernels import selecting
from jax_mxmma._rocm.kernels.across import candidates as across
from jax_mxmma._rocm.kernels.expanded.candidates import ExpandedChoice
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

P = TypeVar("P", bound=Product)
_WIDEST_PITCH = 1 << 18  # Even in bfloat16, 512 such rows lie well within a 32-bit offset.


def devices() -> list[jax.Device]:
    """This process's AMD GPUs."""
    return devices_of("rocm")


def target_chip() -> str:
    """The chip of this process's GPUs. `JAX_MXMMA_CHIP` decides if they have none, or several."""
    chips = sorted(set(rocm_devices.chip_names(devices())))
    if len(chips) == 1:
        return chips[0]
    if (chip := os.environ.get("JAX_MXMMA_CHIP")) and not chip.startswith("sm_"):
        return chip_name(chip)
    seen = f"several kinds of AMD GPU ({', '.join(chips)})" if chips else "no AMD GPU"
    raise UnsupportedError(
        f"JAX sees {seen}; set JAX_MXMMA_CHIP to the chip to compile for, such as gfx950"
    )


def target() -> Chip:
    """That chip, with as many units as the smallest of this process's GPUs of its kind has."""
    chip = find_chip(target_chip())
    # HIP's count of multiprocessors, which from RDNA on are pairs of compute units, as ours are.
    counts = [x.core_count for x in rocm_devices.with_chip(devices(), chip.name)]
    return chip.with_units(min(counts)) if counts else chip


def lowerings(
    chip: Callable[[], Chip], launch: Callable[[Kernel, Arrays], Arrays]
) -> dict[type[Problem], Lowering]:
    """Those of the generated kernels, on a GPU or in the simulator."""

    def matmul(problem: Matmul, buffers: Arrays, config: KernelConfig | None) -> Arrays:
        problem = _within_reach(problem)
        choice = selecting.select(problem, chip(), config)
        kernel = choice.kernel()
        if not isinstance(choice, ExpandedChoice):
            return {"out": multiply(problem, kernel, interleave(problem, buffers))}
        from jax_mxmma._rocm.kernels.expanded import expander  # Needs the optional toolchain.

        def panel(parts: Arrays) -> jax.Array:
            # The workspace gets the same order of rows.
            parts = interleave(choice.panel, parts)
            workspace = launch(expander.generate(choice.expansion), parts)
            return multiply(choice.panel, kernel, parts | workspace)

        return {"out": panels.multiply(problem, choice.panel, buffers, panel)}

    def multiply(problem: Matmul, kernel: Kernel, buffers: Arrays) -> jax.Array:
        outputs = launch(kernel, buffers)
        if "out" in outputs:
            return outputs["out"]
        # One by one, because XLA may reorder a reduction from one compilation to the next.
        total = functools.reduce(jax.lax.add, jax.numpy.unstack(outputs["partial_sums"]))
        return products.finish(total, problem, buffers)

    def transposed(
        problem: TransposedMatmul, buffers: Arrays, config: KernelConfig | None
    ) -> Arrays:
        if config and str(config):
            raise UnsupportedError(f"config is {config}; a product across blocks takes none")
        problem = _within_reach(problem)
        return launch(across.make_plan(problem, chip()).kernel(), interleave(problem, buffers))

    kinds = Matmul, RaggedMatmul, IndexedMatmul, RaggedContraction
    functions: dict[type[Problem], Lower] = dict.fromkeys(kinds, matmul)
    functions |= dict.fromkeys((TransposedMatmul, RaggedTransposedMatmul), transposed)
    return heeding(functions, "clamp a_source") | rocm_rounding.lowerings(chip, launch)


def _within_reach(problem: P) -> P:
    """Has XLA transpose `b` after all, if its heads put the rows of a tile too far apart."""
    is_near = problem.interleaved * problem.inputs["b"].row_bytes <= _WIDEST_PITCH
    return (
        problem
        if is_near and problem.interleaved > 1
        else dataclasses.replace(problem, inner_axes=0)
    )


def launch(kernel: Kernel, buffers: Arrays) -> Arrays:
    code_object = compile_kernel(kernel).code_object
    return extension.launch(extension.ROCM_TARGET, kernel, code_object, buffers)


LOWERINGS = lowerings(target, launch)
