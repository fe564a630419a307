"""The native CPU kernels, as custom calls. They learn each format from the call's attributes."""

import functools
import math
import os
from typing import Any

import ml_dtypes
import numpy as np

from jax_mxmma._backends import extension
from jax_mxmma._backends.backend import Arrays, Lower, interleave
from jax_mxmma._backends.xla import segments
from jax_mxmma._core.formats import F32, Element, Format
from jax_mxmma._core.grouped import (
    IndexedMatmul,
    RaggedContraction,
    RaggedMatmul,
    RaggedTransposedMatmul,
    Stacked,
)
from jax_mxmma._core.problem import Problem, Shape
from jax_mxmma._core.products import Epilogue, Matmul, Product, TransposedMatmul

_VARIABLE = "JAX_MXMMA_CPU_ISA"
_SHORT_ROWS = 16
# What csrc/cpu/product.h takes for a whole row.
_ROW_BLOCK = 1 << 30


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
        **_operand(
            "a", problem.a, (*problem.a_batch, problem.m, problem.n if is_across else problem.k)
        ),
        **_operand("b", problem.b, (*b_batch, problem.n, problem.k)),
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
    }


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


def describe(element: Element | None) -> dict[str, np.int32]:
    """An `Element` of csrc/cpu/product.h. None has no bits."""
    if element is None:
        return dict.fromkeys(describe(F32), np.int32(0))
    counts = np.zeros(1)
    if element.bits <= 8:
        multiples = element.values() / element.values()[1]
        if np.ptp(multiples) <= 255:
            counts = multiples
    return {
        "bits": np.int32(element.bits),
        "exponent_bits": np.int32(0 if element.is_integer else ml_dtypes.finfo(element.dtype).nexp),
        "min_count": np.int32(counts.min()),
        "max_count": np.int32(counts.max()),
    }


def _operand(name: str, format: Format, shape: Shape) -> dict[str, Any]:
    return {
        f"{name}_element": describe(format.element),
        f"{name}_scale_element": describe(format.scale),
        f"{name}_block": np.int32((format.block or _ROW_BLOCK) if format.scale else 0),
        f"{name}_table": _table(format),
        f"{name}_shape": np.array(shape, np.int64),
    }


@functools.cache
def _table(format: Format) -> np.ndarray:
    """The value of each code, if elements are that narrow, and then of each scale byte."""
    none = np.zeros(0)
    values = format.element.values() * 2.0**format.shift if format.element.bits <= 8 else none
    scales = format.scale.values() if format.scale and format.scale.bits == 8 else none
    return np.concatenate([values, scales]).astype(np.float32)
