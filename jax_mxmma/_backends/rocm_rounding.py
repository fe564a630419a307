"""Lowers a quantising pass to AMD kernels."""

from collections.abc import Callable

from jax_mxmma._backends.backend import Arrays, Lowering, heeding
from jax_mxmma._core.problem import Problem
from jax_mxmma._core.rounding import Peaks, Quantize
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.hardware.chips import Chip


def lowerings(
    chip: Callable[[], Chip], launch: Callable[[Kernel, Arrays], Arrays]
) -> dict[type[Problem], Lowering]:
    def run(problem: Quantize | Peaks, buffers: Arrays, config: object) -> Arrays:
        from jax_mxmma._rocm.kernels.quantizer.kernel import generate  # Needs the toolchain.

        return launch(generate(problem, chip().name), buffers)

    found = heeding({Quantize: run, Peaks: run})
    return {kind: found[kind] for kind in (Quantize, Peaks)}
