"""Runs generated kernels in the simulator, without JAX in between."""

import dataclasses
import itertools

import numpy as np
from reference import INTEGERS, assert_product, random_buffers, random_integers

from jax_mxmma._core.formats import F32, FORMATS, I32, buffer_name
from jax_mxmma._core.products import Matmul
from jax_mxmma._ops.mxarray import parts_of
from jax_mxmma._rocm.kernels.staged.candidates import make_plan
from jax_mxmma._rocm.simulator import simulate

# The other FP8 formats reach a kernel as fp8_1x128 or as plain E4M3. Integers have their own tests.
KERNEL_FORMATS = [x for x in FORMATS.values() if x == x.in_products and x.name not in INTEGERS]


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


def any_buffers(rng, problem):
    """As `random_buffers`, but either operand may be in an integer format too."""
    plain = {x: FORMATS["float32"] for x in "ab" if getattr(problem, x).name in INTEGERS}
    buffers, *values = random_buffers(rng, dataclasses.replace(problem, **plain))
    for name in plain:
        q, values[name == "b"] = random_integers(
            rng, getattr(problem, name).name, buffers[name].shape
        )
        for part, x in parts_of(q).items():
            buffer = problem.inputs[buffer_name(name, part)]
            buffers[buffer.name] = np.array(x).view(buffer.dtype)
    return buffers, *values


def product(problem, result):
    """The result's array, with any partial sums added up."""
    if "out" in result.outputs:
        return result.outputs["out"]
    parts = result.outputs["partial_sums"]
    return parts.sum(axis=0, dtype=parts.dtype).astype(problem.out.dtype)


def check_product(problem, chip, config=None, tolerance=1e-5):
    """Multiplies random operands and compares each element with float64."""
    buffers, a, b = any_buffers(np.random.default_rng(0), problem)
    result = simulate(generate(problem, chip, config), buffers)
    assert_product(product(problem, result), a, b, tolerance)
    return result


def interleaved(problem, buffers):
    """The buffers, with the last `inner_axes` batch axes of `b` behind its rows."""
    moved = (x.name for x in problem.inputs.values() if x.operand == "b")
    return buffers | {x: np.moveaxis(buffers[x], -2, -2 - problem.inner_axes).copy() for x in moved}
