"""Which backend an `implementation` means on each platform."""

import functools
import warnings

import jax

from jax_mxmma._backends import cpu, rocm, simulate, xla
from jax_mxmma._core.packing import as_bytes
from jax_mxmma._core.problems import Problem, UnsupportedError
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import CHIPS

_SIMULATORS = {f"simulate:{chip}": chip for chip in CHIPS}
IMPLEMENTATIONS = (None, "native", "xla", *_SIMULATORS)


def simulated_chip(implementation: str | None) -> str | None:
    return _SIMULATORS.get(implementation or "")


def matmul(
    platform: str | None,
    implementation: str | None,
    config: KernelConfig | None,
    problem: Problem,
    *buffers: jax.Array,
) -> jax.Array:
    a, a_side, b, b_side = map(as_bytes, buffers)
    if chip := simulated_chip(implementation):
        return simulate.matmul(problem, a, a_side, b, b_side, chip, config)
    if config and config.clamp and (platform != "rocm" or implementation == "xla"):
        raise UnsupportedError("config has clamp=True, which only the AMD kernels can do")
    if implementation != "xla":
        try:
            if platform == "cpu":
                return cpu.matmul(problem, a, a_side, b, b_side)
            if platform == "rocm":
                return rocm.matmul(problem, a, a_side, b, b_side, config)
            raise UnsupportedError("there are kernels for CPUs and AMD GPUs only")
        except UnsupportedError as error:
            if implementation == "native":
                raise UnsupportedError(f'implementation="native" cannot run: {error}') from error
            if platform == "rocm":
                if config:
                    raise
                _warn_once(str(error))
    return xla.matmul(problem, a, a_side, b, b_side)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f'jax_mxmma falls back to implementation="xla": {reason}', stacklevel=2)
