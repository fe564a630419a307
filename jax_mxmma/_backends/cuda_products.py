"""The launches and plain operations that make up a product on an NVIDIA GPU."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_mxmma._backends.backend import Arrays, announce_plain, interleave
from jax_mxmma._backends.xla import grouped, matrix_units, products, scaling, segments
from jax_mxmma._backends.xla.matrix_units import Terms
from jax_mxmma._core.formats import Format, parts_among
from jax_mxmma._core.grouped import IndexedMatmul, RaggedContraction, RaggedMatmul
from jax_mxmma._core.problem import LeftToXlaError
from jax_mxmma._core.products import Epilogue, Matmul
from jax_mxmma._cuda import expansion, selecting
from jax_mxmma._cuda.chips import NvidiaChip
from jax_mxmma._cuda.product import Choice
from jax_mxmma._cuda.selecting import ByLibrary, Sorted, Swapped
from jax_mxmma._gpu.kernel import Kernel


@dataclasses.dataclass(frozen=True)
class CudaProducts:
    """Each public method is a lowering. Its `config` counts only if it is the name of a choice."""

    chip: Callable[[], NvidiaChip]
    launch: Callable[[Kernel, Arrays], Arrays]

    def dense(self, problem: Matmul, buffers: Arrays, config: object = None) -> Arrays:
        if isinstance(choice := self._select(problem, config), Swapped):
            sums = self.dense(*_swapped(problem.sums, buffers))["out"].mT
            return {"out": products.finish(sums, problem, buffers)}
        return {"out": self._multiply(problem, choice, buffers)}

    def ragged(self, problem: RaggedMatmul, buffers: Arrays, config: object = None) -> Arrays:
        if isinstance(choice := self._select(problem, config), ByLibrary):
            return grouped.ragged(self._in_a_loop, problem, buffers)
        return {"out": self._multiply(problem, choice, buffers)}

    def indexed(self, problem: IndexedMatmul, buffers: Arrays, config: object = None) -> Arrays:
        if isinstance(choice := self._select(problem, config), ByLibrary):
            return grouped.indexed(self._in_a_loop, problem, buffers)
        if isinstance(choice, Sorted):
            return segments.by_sorting(problem, buffers, self.ragged)
        return {"out": self._multiply(problem, choice, buffers)}

    def contraction(self, problem: RaggedContraction, buffers: Arrays, config: object) -> Arrays:
        _require_work(problem)
        return grouped.contraction(self._in_a_loop, problem, buffers)

    @property
    def _in_a_loop(self) -> grouped.DenseProducts:
        return dataclasses.replace(matrix_units.DENSE, matmul=self.dense)

    def _select(self, problem: Matmul, config: object) -> Choice:
        _require_work(problem)
        return selecting.select(problem, self.chip(), config if isinstance(config, str) else None)

    def _multiply(self, problem: Matmul, choice: Choice, buffers: Arrays) -> jax.Array:
        if not selecting.reads_interleaved(problem, choice):
            problem = dataclasses.replace(problem, inner_axes=0)
        as_they_lie = interleave(problem, buffers)
        if isinstance(choice, ByLibrary):
            announce_plain("at this size, XLA multiplies what the kernels have expanded")
            given, parts = _scales_to_epilogue(problem, buffers)
            out = matrix_units.multiply(given, functools.partial(self._expand, problem), parts)
        else:
            out = self._by_kernel(problem, choice, as_they_lie)
        mender = selecting.mender(problem, choice, self.chip())
        return self.launch(mender, as_they_lie | {"result": out})["out"] if mender else out

    def _by_kernel(self, problem: Matmul, choice: Choice, buffers: Arrays) -> jax.Array:
        kernel = selecting.generate(problem, choice, self.chip())
        given = selecting.for_kernel(problem, type(choice))
        if given == problem:
            return self.launch(kernel, buffers)["out"]
        # Each row's terms become neighbouring rows. The kernel applies any global scale.
        unscaled = {name: x for name, x in buffers.items() if name != "a_global_scale"}
        terms = self._expand(problem, unscaled, "a", problem.a)
        parts = _scales_to_epilogue(problem, buffers)[1]
        parts["a"] = jnp.stack(terms, -2).reshape(given.inputs["a"].shape)
        if len(terms) == 1:
            return self.launch(kernel, parts)["out"]
        if "ends" in parts:
            parts["ends"] *= len(terms)
        sums = self.launch(kernel, parts)["out"].reshape(*problem.out_shape[:-1], -1, problem.n)
        return products.finish(
            matrix_units.add_terms([*jnp.unstack(sums, axis=-2)]), problem, buffers
        )

    def _expand(self, problem: Matmul, buffers: Arrays, name: str, format: Format) -> Terms:
        if format.has_row_scale:
            # The epilogue has the scale. Without it, the first term is all that there is.
            ones = {f"{name}_scale": jnp.ones_like(buffers[f"{name}_scale"], format.parts[1].dtype)}
            return matrix_units.expand(buffers | ones, name, format)[:1]
        if not expansion.can_expand(format):
            return matrix_units.expand(buffers, name, format)
        buffers, turns = (
            (interleave(problem, buffers), problem.interleaved) if name == "b" else (buffers, 1)
        )
        kinds = [x for x in ("", "_scale", "_global_scale") if name + x in buffers]
        parts = {f"x{kind}": buffers[name + kind] for kind in kinds}
        kernel = expansion.expand(
            format, parts["x"].shape, self.chip(), "_global_scale" in kinds, turns
        )
        return [self.launch(kernel, parts)["values"]]


def _require_work(problem: Matmul) -> None:
    """Wide, plain integer and sparse operands have nothing for the kernels to decode."""
    if not (selecting.is_narrow(problem, "a") or selecting.is_narrow(problem, "b")):
        raise LeftToXlaError("there is no kernel for wide, integer or sparse operands")


def _scales_to_epilogue(problem: Matmul, buffers: Arrays) -> tuple[Matmul, Arrays]:
    """Where integers have a scale for each row, it also comes as their global scale."""
    buffers = dict(buffers)
    for name, format in (("a", problem.a), ("b", problem.b)):
        if format.has_row_scale:
            scales = scaling.of(format, parts_among(buffers, name, format))
            buffers[f"{name}_global_scale"] = scales.floats
    has_a, has_b = (f"{name}_global_scale" in buffers for name in "ab")
    epilogue = dataclasses.replace(problem.epilogue, row_scales=has_a, column_scales=has_b)
    return dataclasses.replace(problem, epilogue=epilogue), buffers


def _swapped(problem: Matmul, buffers: Arrays) -> tuple[Matmul, Arrays]:
    swapped = {{"a": "b", "b": "a"}[x[0]] + x[1:]: buffers[x] for x in problem.inputs}
    shapes = {name: x.shape for name, x in swapped.items()}
    epilogue = Epilogue(problem.epilogue.column_scales, problem.epilogue.row_scales)
    return Matmul(problem.b, problem.a, problem.out, epilogue=epilogue).resized(shapes), swapped
