"""The native CPU kernels, as custom calls. They learn each format from the call's attributes."""

import math
import os
from typing import Any

import numpy as np

from jax_mxmma._backends import extension
from jax_mxmma._backends.backend import Arrays, Lower, interleave
from jax_mxmma._backends.cpu_attributes import describe, describe_operand, describe_rounding
from jax_mxmma._backends.xla import segments
from jax_mxmma._core.formats import Scaling
from jax_mxmma._core.grouped import (
    IndexedMatmul,
    RaggedContraction,
    RaggedMatmul,
    RaggedTransposedMatmul,
    Stacked,
)
from jax_mxmma._core.problem import Problem, UnsupportedError
from jax_mxmma._core.products import Epilogue, Matmul, Product, TransposedMatmul, Unrounded

_VARIABLE = "JAX_MXMMA_CPU_ISA"
_SHORT_ROWS = 16


def instruction_sets() -> tuple[str, ...]:
    """The kernels that this machine can run, best first."""
    return tuple(extension.native.cpu_instruction_sets())


def instruction_set() -> str:
    """The kernels that a call lowered now will use."""
    available = instruction_sets()
    name = os.environ.get(_VARIABLE) or available[0]
    if name not in available:
        raise ValueError(f"{_VARIABLE} is {name!r}; this machine runs {', '.join(available)}")
    return name


def matmul(problem: Product, buffers: Arrays, config: object = None) -> Arrays:
    buffers = interleave(problem, buffers) if problem.interleaved > 1 else buffers
    return call(extension.MATMUL_TARGET, problem, buffers, matmul_attributes(problem))


def indexed(problem: IndexedMatmul, buffers: Arrays, config: object = None) -> Arrays:
    # Reading its matrix is most of a short product's cost, and many of them share matrices.
    if problem.m <= _SHORT_ROWS and math.prod(problem.batch) > max(problem.groups // 4, 8):
        return segments.by_sorting(problem, buffers, matmul)
    return matmul(problem, buffers)


def matmul_attributes(problem: Product) -> dict[str, Any]:
    epilogue, ones = getattr(problem, "epilogue", Epilogue()), (1,) * len(problem.a_batch)
    is_across = isinstance(problem, TransposedMatmul)
    b_batch, bias_batch = problem.b_batch, epilogue.bias_batch or ones
    if isinstance(problem, Stacked):
        b_batch, bias_batch = getattr(problem, "index_batch", ()), ones
    return {
        **describe_operand(
            "a", problem.a, (*problem.a_batch, problem.m, problem.n if is_across else problem.k)
        ),
        **describe_operand("b", problem.b, (*b_batch, problem.n, problem.k)),
        "bias_element": describe(epilogue.bias or problem.out),
        "bias_batch": np.array(bias_batch, np.int64),
        "biases": np.int64(math.prod(epilogue.bias_batch)),
        "groups": np.int64(getattr(problem, "groups", 1)),
        "segments": np.int64(getattr(problem, "segments", 1)),
        "out_element": describe(problem.out),
        "sparse": getattr(problem, "sparse", False),
        "across": is_across,
        "interleaved": np.int64(problem.interleaved),
        "instruction_set": instruction_set(),
    } | _source_attributes(getattr(problem, "a_source", None))


def _source_attributes(source: Unrounded | None) -> dict[str, Any]:
    if source is None:
        return {"rounds_a": False}
    if source.format.scaling != Scaling.POWER_OF_TWO:
        raise UnsupportedError(f"a product does not round its rows to {source.format}")
    rounding = describe_rounding("rows", source.rounding)
    return {"rounds_a": True, "input": describe(source.input), **rounding}


PRODUCTS: dict[type[Problem], Lower] = {
    Matmul: matmul,
    RaggedMatmul: matmul,
    IndexedMatmul: indexed,
    RaggedContraction: matmul,
    TransposedMatmul: matmul,
    RaggedTransposedMatmul: matmul,
}


def call(target: str, problem: Problem, buffers: Arrays, attributes: dict[str, Any]) -> Arrays:
    inputs, outputs = problem.inputs.values(), problem.outputs.values()
    return extension.call(target, inputs, outputs, buffers, attributes)
