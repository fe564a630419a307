"""The launches and plain operations that make up a product across blocks on an NVIDIA GPU."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jax_mxmma._backends.backend import Arrays, announce_plain, interleave
from jax_mxmma._backends.xla import grouped, matrix_units, packing
from jax_mxmma._core.grouped import Ragged
from jax_mxmma._core.problem import LeftToXlaError
from jax_mxmma._core.products import TransposedMatmul
from jax_mxmma._cuda import across, selecting
from jax_mxmma._cuda.across import Streaming
from jax_mxmma._cuda.chips import NvidiaChip
from jax_mxmma._gpu.kernel import Kernel


@dataclasses.dataclass(frozen=True)
class CudaAcross:
    """The lowering, dense or grouped. Its `config` counts only if it is the name of a choice."""

    chip: Callable[[], NvidiaChip]
    launch: Callable[[Kernel, Arrays], Arrays]

    def __call__(self, problem: TransposedMatmul, buffers: Arrays, config: object = None) -> Arrays:
        if not selecting.is_narrow(problem, "b"):
            raise LeftToXlaError("there is no kernel for wide operands")
        chip = self.chip()
        choice = selecting.select(problem, chip, config if isinstance(config, str) else None)
        if isinstance(problem, Ragged) and not isinstance(choice, Streaming):
            in_a_loop = dataclasses.replace(matrix_units.DENSE, transposed=self)
            return grouped.ragged(in_a_loop, problem, buffers)
        as_they_lie = interleave(problem, buffers)
        if isinstance(choice, Streaming):
            multiply, finish = across.generate(problem, choice, chip)
            sums = self.launch(multiply, as_they_lie)
            return (
                self.launch(finish, as_they_lie | {"partial_sums": sums["out"]}) if finish else sums
            )
        announce_plain("at this size, XLA multiplies what the kernels have expanded")
        out = matrix_units.multiply_across(
            problem, functools.partial(self._expand, problem), buffers
        )
        return self.launch(across.mend(problem, chip), as_they_lie | {"result": out})

    def _expand(
        self, problem: TransposedMatmul, panel: Arrays
    ) -> tuple[list[jax.Array], jax.Array | None]:
        problem = problem.resized({name: x.shape for name, x in panel.items()})
        # Unless it waits for `a`, XLA may expand the weights during the forward pass and keep them.
        as_they_lie = lax.optimization_barrier(interleave(problem, panel))
        terms = [*self.launch(across.expand(problem, self.chip()), as_they_lie).values()]
        if len(terms) == across.weight_terms(problem):
            return terms, None
        # The term has each global scale's power of two. What is left is the first's significand.
        first = panel["b_global_scale"][..., :1, :].view(jnp.int32)
        mantissa = first & ((1 << packing.MANTISSA_BITS) - 1)
        return terms, packing.from_bits(mantissa | packing.EXPONENT_BIAS << packing.MANTISSA_BITS)
