"""Inputs that a main loop alone gets wrong, on both routes that have one."""

import numpy as np
import pytest
from reference import assert_product, decode
from simulated import KERNEL_FORMATS, any_buffers, make_problem, product
from test_gemm import CHIPS

from jax_mxmma._core.formats import E8M0
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.kernels.selecting import by_estimate
from jax_mxmma._rocm.simulator import simulate

FP8, BOUND = "fp8_1x128", 1e-4
FLOATS = [x.name for x in KERNEL_FORMATS if not x.is_plain_integer]
WIDE = ["float32", "bfloat16", FP8, "mxfp4", "mxfp8_e5m2", "mxint8"]
GROUPS = ["int4_1x32", "uint4_1x128_bf16", "uint8_1x64_offset", "uint4_row_offset", "int8_row"]
INFINITE = ["float32", "bfloat16", "float16", "float8_e5m2"]
every_kernel = pytest.mark.parametrize(
    ("chip", "few_rows"), [(chip, few_rows) for chip in CHIPS for few_rows in (False, True)]
)


def multiply(problem, chip, few_rows, buffers):
    config = KernelConfig(few_rows=few_rows, **{"waves_k" if few_rows else "split_k": 1})
    return product(problem, simulate(by_estimate(problem, chip, config).kernel(), buffers))


def move(buffers, values, name, format, exponents):
    """Multiplies each row by a power of two: through its scales, if it has any."""
    factors = np.exp2(exponents)[:, None]
    if not format.scale:
        buffers[name] = (values * factors).astype(format.element.dtype)
        moved = np.float64(buffers[name])
        buffers[name][abs(moved) < 2.0**-126] = 0
        return np.float64(buffers[name])
    if format.scale == E8M0:
        scale = buffers[f"{name}_scale"].view(np.uint8)
        scale[:] = np.clip(scale + exponents[:, None], 0, 254)
        return decode(format.name, buffers[name], scale)
    for part in {f"{name}_scale", f"{name}_offset"} & buffers.keys():
        buffers[part] = (np.float64(buffers[part]) * factors).astype(buffers[part].dtype)
    return values * factors


@every_kernel
@pytest.mark.parametrize(
    ("a", "b"), [(a, b) for a in WIDE for b in WIDE + GROUPS * (a in WIDE[:2])]
)
def test_rows_of_every_size(rng, chip, few_rows, a, b):
    problem = make_problem(a, b, 9, 11, 160)
    buffers, a, b = any_buffers(rng, problem)

    def sizes(format, count):
        least = -105 if format.has_float_scale else -124
        return np.int64([least, least + 6, 112, 106, -70, -60, 60, 70, 0, -20, 20][:count])

    a = move(buffers, a, "a", problem.a, sizes(problem.a, 9))
    b = move(buffers, b, "b", problem.b, sizes(problem.b, 11))
    # Terms that overflow together may cancel, but not in any float32 sum.
    fits = abs(a) @ abs(b).T < np.finfo(np.float32).max
    with np.errstate(over="ignore"):
        out = np.where(fits, multiply(problem, chip, few_rows, buffers), np.float32(a @ b.T))
    assert_product(out, a, b)


@every_kernel
@pytest.mark.parametrize(
    ("codes", "scales"),
    [((2**-9, 2**-9), (2.0**75, 2.0**60)), ((448, 448), (2.0**-75, 1.3 * 2.0**-74))],
)
def test_two_scales_whose_product_is_no_float32(chip, few_rows, codes, scales):
    problem, buffers = make_problem(FP8, FP8, 2, 3, 512), {}
    for name, code, scale in zip("ab", codes, scales, strict=True):
        for part, value in ((name, code), (f"{name}_scale", scale)):
            buffers[part] = np.full(problem.inputs[part].shape, value, problem.inputs[part].dtype)
    expected = 512 * np.prod(codes) * np.prod(scales)
    np.testing.assert_allclose(multiply(problem, chip, few_rows, buffers), expected, 1e-6)


@every_kernel
def test_a_block_whose_sum_underflows_before_its_scale(chip, few_rows):
    problem = make_problem("mxfp8_e5m2", FP8, 2, 3, 128)
    buffers = {name: np.zeros(x.shape, x.dtype) for name, x in problem.inputs.items()}
    buffers["a"][:, 0], buffers["b"][:], buffers["b_scale"][:] = 2.0**-16, 2.0**-9, 2.0**100
    buffers["a_scale"].view(np.uint8)[:] = 0
    assert (multiply(problem, chip, few_rows, buffers) == 2.0**-52).all()


@every_kernel
@pytest.mark.parametrize(
    ("a", "b", "sparse"),
    [(a, b, False) for a in INFINITE for b in [*FLOATS, *GROUPS]]
    + [(a, b, True) for a in INFINITE for b in INFINITE],
)
def test_infinity_keeps_its_sign(rng, chip, few_rows, a, b, sparse):
    problem = make_problem(a, b, 5, 19, 160, sparse=sparse)
    buffers, a, b = any_buffers(rng, problem)
    if sparse:  # An infinity in `a` would meet the zeros that are left out.
        buffers["b"][1, 0] = b[1, buffers["b_index"][1, 0] & 3] = -np.inf
    else:
        buffers["a"][1, 40] = a[1, 40] = np.inf
        buffers["a"][3, 150] = a[3, 150] = np.nan
    out = multiply(problem, chip, few_rows, buffers)
    assert np.isinf(out).any()
    assert_product(out, a, b)


@every_kernel
@pytest.mark.parametrize("b", ["float32", "float16"])
def test_terms_that_are_each_too_small_for_the_sum(chip, few_rows, b):
    """Four of them are just under half of its last bit."""
    problem = make_problem("float32", b, 2, 1, 8192)
    a = np.float32([[0.249], [0.312]]) * np.full(8192, 2.0**-24, np.float32)
    a[:, 0], ones = 1, np.ones((1, 8192), b)
    out = multiply(problem, chip, few_rows, {"a": a, "b": ones})
    assert_product(out, np.float64(a), np.float64(ones), BOUND)


def test_a_row_of_nan_costs_little(rng):
    problem = make_problem(FP8, FP8, 16, 32, 2048)
    buffers = any_buffers(rng, problem)[0]
    buffers["a_scale"][5] = np.nan
    kernel = by_estimate(problem, "gfx950", KernelConfig(tile_n=32, split_k=1)).kernel()
    assert simulate(kernel, buffers).bytes_read["b"] == 32 * (2048 + 16)
