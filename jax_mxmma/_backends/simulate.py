"""Runs the generated GPU kernel in the simulator, through a host callback."""

import jax
import numpy as np

from jax_mxmma._backends import rocm
from jax_mxmma._core.problems import Problem
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.kernel import Kernel


def matmul(
    problem: Problem,
    a: jax.Array,
    a_side: jax.Array,
    b: jax.Array,
    b_side: jax.Array,
    chip: str,
    config: KernelConfig | None,
) -> jax.Array:
    from jax_mxmma._rocm import simulator  # Needs the `rocm` extra.

    def run(kernel: Kernel, result: jax.ShapeDtypeStruct) -> jax.Array:
        def on_host(*buffers: jax.Array) -> np.ndarray:
            output = simulator.simulate(kernel, [np.asarray(x) for x in buffers]).output
            return output.view(result.dtype).reshape(result.shape)

        simulator.check_size(kernel)
        return jax.pure_callback(on_host, result, a, a_side, b, b_side)

    return rocm.launch(problem, chip, config, run)
