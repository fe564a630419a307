"""Runs generated kernels in the simulator, without JAX in between."""

import itertools

import numpy as np
from reference import assert_product, random_buffers

from jax_mxmma._core.formats import F32, FORMATS, I32
from jax_mxmma._core.problems import Problem
from jax_mxmma._rocm.kernels.gemm import generate
from jax_mxmma._rocm.simulator import simulate


def make_problem(a, b, m, n, k, out=None, **fields):
    a, b = FORMATS[a], FORMATS[b]
    is_integer = a.element.is_integer and not a.scale
    return Problem(a, b, out or (I32 if is_integer else F32), m, n, k, **fields)


def every_pair(m, n, k):
    """A problem of this shape for each pair of types that can meet, dense and sparse."""
    for a, b in itertools.product(FORMATS.values(), repeat=2):
        if a.is_plain_integer == b.is_plain_integer:
            for sparse in (False,) if a.scale or b.scale else (False, True):
                yield make_problem(a.name, b.name, m, n, k, sparse=sparse)


def product(problem, result):
    """The result's array, with any partial sums added up."""
    if result.output.size == problem.buffer_bytes[-1]:
        return result.output.view(problem.out.dtype).reshape(problem.out_shape)
    dtype = np.int32 if problem.out == I32 else np.float32
    parts = result.output.view(dtype).reshape(-1, *problem.out_shape)
    return parts.sum(axis=0, dtype=dtype).astype(problem.out.dtype)


def check_product(problem, chip, config=None, tolerance=1e-5):
    """Multiplies random operands and compares each element with float64."""
    buffers, a, b = random_buffers(np.random.default_rng(0), problem)
    result = simulate(generate(problem, chip, config), buffers)
    assert_product(product(problem, result), a, b, tolerance)
    return result
