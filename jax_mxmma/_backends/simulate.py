"""Runs generated GPU kernels in the simulator, through a host callback."""

import jax
import numpy as np

from jax_mxmma._backends import extension, rocm
from jax_mxmma._backends.backend import Arrays, Lowering
from jax_mxmma._core.problem import Problem
from jax_mxmma._rocm.kernel import Kernel


def lowerings(chip: str) -> dict[type[Problem], Lowering]:
    return rocm.lowerings(lambda: chip, _simulate)


def _simulate(kernel: Kernel, buffers: Arrays) -> Arrays:
    from jax_mxmma._rocm import simulator  # Needs the `rocm` extra.

    def on_host(buffers: Arrays) -> dict[str, np.ndarray]:
        return simulator.simulate(kernel, jax.tree.map(np.asarray, buffers)).outputs

    simulator.check_size(kernel)
    inputs = {x.name: buffers[x.name] for x in kernel.inputs}
    return jax.pure_callback(on_host, extension.result_types(kernel.outputs), inputs)
