"""Runs generated kernels in the simulator, without JAX in between."""

import itertools

import numpy as np
from reference import assert_product, random_buffers

from jax_mxmma._core.formats import F32, FORMATS, I32
from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.kernels.staged.candidates import make_plan
from jax_mxmma._rocm.simulator import simulate

# The other FP8 formats reach a kernel as fp8_1x128 or as plain E4M3.
KERNEL_FORMATS = [format for format in FORMATS.values() if format.block and format.block_rows == 1]


def make_problem(a, b, m, n, k, out=None, **fields):
    a, b = FORMATS[a], FORMATS[b]
    is_integer = a.element.is_integer and not a.scale
    return Matmul(a, b, out or (I32 if is_integer else F32), m, n, k, **fields)


def choose(problem, chip, config=None):
    """The staged kernel's configuration, with the fields that `config` leaves open filled in."""
    return make_plan(problem, chip, config).config


def generate(problem, chip, config=None):
    """The staged kernel, whichever route the problem would take."""
    return make_plan(problem, chip, config).kernel()


def every_pair(m, n, k):
    """A problem of this shape for each pair of types that can meet, dense and sparse."""
    for a, b in itertools.product(KERNEL_FORMATS, repeat=2):
        if a.is_plain_integer == b.is_plain_integer:
            for sparse in (False,) if a.scale or b.scale else (False, True):
                yield make_problem(a.name, b.name, m, n, k, sparse=sparse)


def product(problem, result):
    """The result's array, with any partial sums added up."""
    if "out" in result.outputs:
        return result.outputs["out"]
    parts = result.outputs["partial_sums"]
    return parts.sum(axis=0, dtype=parts.dtype).astype(problem.out.dtype)


def check_product(problem, chip, config=None, tolerance=1e-5):
    """Multiplies random operands and compares each element with float64."""
    buffers, a, b = random_buffers(np.random.default_rng(0), problem)
    result = simulate(generate(problem, chip, config), buffers)
    assert_product(product(problem, result), a, b, tolerance)
    return result
