"""The quantiser's two passes as primitives of their own, so that matrices can share a peak."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

from jax_mxmma._backends.backend import Arrays
from jax_mxmma._core.formats import F32, PLAIN_FORMATS
from jax_mxmma._core.problem import Buffer
from jax_mxmma._core.rounding import Peaks, Quantize, Rounding
from jax_mxmma._rules.operand import Operand, refuse_gradient
from jax_mxmma._rules.primitive import LocalCall, bind, define_primitive


@dataclasses.dataclass(frozen=True)
class MatrixPeak(Peaks):
    """The largest magnitude in each matrix's finite blocks."""

    def _outputs(self) -> Iterator[Buffer]:
        yield Buffer("peak", (*self.batch, 1, 1), F32.dtype, "__", "x")


@dataclasses.dataclass(frozen=True)
class QuantizeUnder(Quantize):
    """Rounds each matrix as if the input `peak` were its largest magnitude."""

    def _inputs(self) -> Iterator[Buffer]:
        yield from super()._inputs()
        yield Buffer("peak", (*self.batch, 1, 1), F32.dtype, "__", "x")


def peak_of(x: jax.Array, direction: str, rounding: Rounding) -> jax.Array:
    problem = MatrixPeak(PLAIN_FORMATS[x.dtype.name].element, x.shape, **{direction: rounding})
    return bind(peak_p, problem, {"x": refuse_gradient(x)})["peak"]


def rounded_under(x: jax.Array, peak: jax.Array, direction: str, rounding: Rounding) -> Operand:
    """`x` is quantised in blocks along its `rows` or its `columns`."""
    roundings = {"rows": None, "columns": None, direction: rounding}
    element = PLAIN_FORMATS[x.dtype.name].element
    problem = QuantizeUnder(element, x.shape, roundings["rows"], roundings["columns"])
    outputs = bind(quantize_under_p, problem, {"x": refuse_gradient(x), "peak": peak})
    return Operand.among(outputs, direction, rounding.format)


def _local_peak(call: LocalCall, problem: MatrixPeak, buffers: Arrays) -> Arrays:
    first_pass = Peaks(problem.input, problem.shape, problem.rows, problem.columns)
    (peaks,) = call.run(first_pass, buffers).values()
    return {"peak": lax.pmax(jnp.max(peaks, -1, keepdims=True, initial=0), call.axes("mk"))}


def _local_quantize(call: LocalCall, problem: QuantizeUnder, buffers: Arrays) -> Arrays:
    second_pass = Quantize(problem.input, problem.shape, problem.rows, problem.columns, True)
    (name,) = second_pass.inputs.keys() - {"x"}
    peaks = jnp.broadcast_to(buffers["peak"], second_pass.inputs[name].shape)
    return call.run(second_pass, {"x": buffers["x"], name: peaks})


peak_p = define_primitive("mxmma_peak", _local_peak)
quantize_under_p = define_primitive("mxmma_quantize_under", _local_quantize)
