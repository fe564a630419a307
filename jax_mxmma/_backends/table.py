"""The backends, in the order in which they are tried."""

import functools
import warnings

from jax_mxmma._backends import cpu, cpu_rounding, cuda, rocm, simulate
from jax_mxmma._backends.backend import Arrays, Backend, announce_plain, asked_for, heeding
from jax_mxmma._backends.xla import grouped, matrix_units, products
from jax_mxmma._core.messages import either
from jax_mxmma._core.problem import LeftToXlaError, Problem, UnsupportedError
from jax_mxmma._core.rounding import Peaks, Quantize
from jax_mxmma._cuda.chips import CHIPS as NVIDIA_CHIPS
from jax_mxmma._rocm.hardware.chips import CHIPS as AMD_CHIPS

_AMD = functools.partial(Backend, "the AMD kernels", warns=True, heeds_config=True)
_NVIDIA = functools.partial(Backend, "the NVIDIA kernels", warns=True)
_PLAIN = functools.partial(Backend, "plain JAX operations", "xla")
_CPU_ROUNDING = heeding({Quantize: cpu_rounding.run, Peaks: cpu_rounding.run}, "runs")

BACKENDS = (
    Backend("the CPU kernels", "native", "cpu", heeding(cpu.PRODUCTS, "a_source") | _CPU_ROUNDING),
    _AMD("native", "rocm", rocm.LOWERINGS),
    _NVIDIA("native", "cuda", cuda.LOWERINGS),
    *(_PLAIN(platform, grouped.lowerings(matrix_units.DENSE)) for platform in ("cuda", "tpu")),
    _PLAIN(
        None, grouped.lowerings(grouped.DenseProducts(products.matmul, products.transposed_matmul))
    ),
    *(_AMD(f"simulate:{x}", None, simulate.amd(x), is_default=False) for x in AMD_CHIPS),
    *(_NVIDIA(f"simulate:{x}", None, simulate.nvidia(x), is_default=False) for x in NVIDIA_CHIPS),
)
IMPLEMENTATIONS = (None, *dict.fromkeys(backend.implementation for backend in BACKENDS))
PLATFORMS = tuple(dict.fromkeys(backend.platform for backend in BACKENDS))


def is_simulated(implementation: str | None) -> bool:
    return (implementation or "").startswith("simulate:")


def asked(platform: str | None, implementation: str | None) -> list[Backend]:
    """The backends that a call tries, in order."""
    return [
        x
        for x in BACKENDS
        if (x.implementation == implementation if implementation else x.is_default)
        and x.platform in (None, platform)
    ]


def lower(
    problem: Problem,
    buffers: Arrays,
    platform: str | None,
    implementation: str | None,
    config: object,
) -> Arrays:
    """Lowers by the first backend that is asked for, runs on `platform` and has a kernel."""
    reason = "there are kernels for CPUs and for AMD and NVIDIA GPUs only"
    for backend in asked(platform, implementation):
        token = asked_for.set(implementation)
        try:
            return backend.lower(problem, buffers, config)
        except LeftToXlaError as error:
            announce_plain(str(error))
            return lower(problem, buffers, platform, "xla", None)
        except UnsupportedError as error:
            reason = str(error)
        finally:
            asked_for.reset(token)
        if backend.lacks(problem) and (able := [x.name for x in BACKENDS if not x.lacks(problem)]):
            reason += f", which only {either([*dict.fromkeys(able)])} can do"
        if backend.warns and type(problem) in backend.lowerings:
            if implementation or (config and backend.heeds_config):
                break
            _warn_once(reason)
    prefix = f'implementation="{implementation}" cannot run: ' if implementation else ""
    raise UnsupportedError(prefix + reason)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f'jax_mxmma falls back to implementation="xla": {reason}', stacklevel=2)
