"""Runs GPU kernels in their simulators, through a host callback."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_mxmma._backends import cuda, rocm
from jax_mxmma._backends.backend import Arrays, Lowering
from jax_mxmma._core import compat
from jax_mxmma._core.problem import Problem
from jax_mxmma._cuda import simulator as nvidia_simulator
from jax_mxmma._cuda.chips import CHIPS as NVIDIA_CHIPS
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.hardware.chips import CHIPS as AMD_CHIPS

Simulate = Callable[[Kernel, Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]


def amd(chip: str) -> dict[type[Problem], Lowering]:
    def launch(kernel: Kernel, buffers: Arrays) -> Arrays:
        from jax_mxmma._rocm import simulator  # Needs the `rocm` extra.

        simulator.check_size(kernel)
        return _on_host(lambda *x: simulator.simulate(*x).outputs, kernel, buffers)

    return rocm.lowerings(lambda: AMD_CHIPS[chip], launch)


def nvidia(chip: str) -> dict[type[Problem], Lowering]:
    def launch(kernel: Kernel, buffers: Arrays) -> Arrays:
        nvidia_simulator.prepare(kernel)
        return _on_host(nvidia_simulator.simulate, kernel, buffers)

    return cuda.lowerings(lambda: NVIDIA_CHIPS[chip], launch)


def _on_host(simulate: Simulate, kernel: Kernel, buffers: Arrays) -> Arrays:
    inputs, outputs = [x.name for x in kernel.inputs], [x.name for x in kernel.outputs]

    def run(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        results = simulate(kernel, dict(zip(inputs, arrays, strict=True)))
        return tuple(results[name] for name in outputs)

    types = tuple(ShapedArray(x.shape, x.dtype) for x in kernel.outputs)
    results = _on_host_p.bind(*(buffers[name] for name in inputs), run=run, types=types)
    return dict(zip(outputs, results, strict=True))


def _lower_on_host(ctx: mlir.LoweringRuleContext, *values: object, run: object, **_: object) -> Any:
    sharding_of = compat.private("callback:_callback_op_sharding", "the simulator")
    emit = compat.private("callback:emit_python_callback", "the simulator")
    sharding = sharding_of(ctx.module_context.axis_context, None, ctx.avals_out)
    options = {"has_side_effect": False, "returns_token": False, "sharding": sharding}
    return emit(ctx, run, None, [*values], ctx.avals_in, ctx.avals_out, **options)[0]


# `jax.pure_callback` copies large arguments on XLA's threads, and hangs if other CPU devices are
# holding all of those while they wait for its result.
_on_host_p = Primitive("mxmma_on_host")
_on_host_p.multiple_results = True
_on_host_p.def_abstract_eval(lambda *_, run, types: types)
mlir.register_lowering(_on_host_p, _lower_on_host, cacheable=False)
