"""The routes across blocks, and the reading of a cache's heads, on every instruction set."""

import numpy as np
import pytest
from cpu.test_kernels import check, on_every_instruction_set
from reference import (
    INTEGERS,
    PLAIN,
    SCALED,
    assert_product,
    decode,
    named,
    random_buffers,
    random_operand,
    random_plain,
)

from jax_mxmma._backends import cpu
from jax_mxmma._core.formats import BF16, F16, F32, FORMATS
from jax_mxmma._core.grouped import RaggedTransposedMatmul
from jax_mxmma._core.products import Epilogue, Matmul, TransposedMatmul

WEIGHTS = [*SCALED, *PLAIN, "fp8_1x128", *[*INTEGERS][::5]]
FLOAT32 = FORMATS["float32"]


def random_problem(rng, a, b, m, n, k, out=F32, batch=(), **fields):
    """With its inputs, and the float64 values of `a` and of the columns of `b`."""
    problem = TransposedMatmul(FORMATS[a], FORMATS[b], out, m, n, k, batch, batch, **fields)
    buffers, _, rows = random_buffers(rng, Matmul(problem.a, problem.b, F32, 1, n, k, batch, batch))
    buffers["a"] = random_plain(rng, a, (*batch, m, n))
    if problem.has_global_scale:
        buffers["b_global_scale"] = rng.lognormal(0, 2, (*batch, n, 1)).astype(np.float32)
        rows = rows * buffers["b_global_scale"]
    return problem, buffers, np.float64(buffers["a"]), rows.mT


@pytest.mark.parametrize("b", WEIGHTS)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 45, 672), (7, 70, 288), (29, 131, 160)])
def test_every_format_on_every_route(rng, b, m, n, k):
    a, out = rng.choice(["float32", "bfloat16", "float16"]), rng.choice([F32, BF16])
    check(*random_problem(rng, a, b, m, n, k, out, has_global_scale=b == "nvfp4"))


@pytest.mark.parametrize(
    ("m", "n", "k", "out"),
    [(1, 2500, 64, F16), (2, 9000, 32, F32), (17, 2100, 32, F32), (270, 9, 640, BF16)],
)
def test_slices_bands_and_long_sums(rng, m, n, k, out):
    check(*random_problem(rng, "float32", "mxfp4", m, n, k, out))


@pytest.mark.parametrize("b", ["mxfp8_e4m3", "nvfp4", "uint4_1x32_f16", "int8_row", "fp8_1x128"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1100, 64), (3, 37, 160), (20, 37, 32)])
def test_heads_that_take_turns(rng, b, m, n, k):
    batch, is_scaled = (2, 3), b == "nvfp4"
    fields = {"batch": batch, "inner_axes": 1, "has_global_scale": is_scaled}
    across, buffers, a, columns = random_problem(rng, "float32", b, m, n, k, **fields)
    check(across, buffers, a, columns)
    epilogue = Epilogue(column_scales=is_scaled)
    along = Matmul(FLOAT32, across.b, F32, m, n, k, batch, batch, 1, epilogue=epilogue)
    x = random_plain(rng, "float32", (*batch, m, k))
    check(along, buffers | {"a": x}, np.float64(x), columns.mT)


@pytest.mark.parametrize("b", ["mxfp4", "mxfp8_e5m2", "nvfp4"])
@pytest.mark.parametrize("m", [2, 18])
def test_every_scale_byte_beside_extreme_factors(rng, b, m):
    """Each row of `b` has one byte, and each result one row that counts."""
    data, scale = random_operand(rng, b, (256, 64))
    scale.view(np.uint8)[:] = np.arange(256)[:, None]
    is_nan = np.isnan(decode(b, data, scale)).any(-1)
    scale.view(np.uint8)[is_nan, 1:] = 1
    x = np.zeros((256, 256), np.float32)
    np.fill_diagonal(x, np.exp2(rng.uniform(-100, 100, 256)))
    factors = np.exp2(rng.uniform(-120, 120, (256, 1))).astype(np.float32)
    problem = TransposedMatmul(FLOAT32, FORMATS[b], F32, m, 256, 64, has_global_scale=b == "nvfp4")
    values = decode(b, data, scale) * (factors if b == "nvfp4" else 1)
    buffers = named(x, None, data, scale) | ({"b_global_scale": factors} if b == "nvfp4" else {})
    for rows in ([0, 254, *rng.integers(0, 256, m - 2)], rng.integers(0, 256, m)):
        check(problem, buffers | {"a": x[rows]}, np.float64(x[rows]), values.T)


@pytest.mark.parametrize(("m", "n"), [(4, 45), (4, 2100), (19, 45)])
def test_infinities_and_overflow_that_cancels(rng, m, n):
    problem, buffers, _, _ = random_problem(rng, "float32", "float8_e5m2", m, n, 64)
    x, data = buffers["a"], buffers["b"]
    data[5], data[6], data[7, 40] = 64, -64, np.inf
    x[0, 3], x[1, 9], x[2, 5:7], x[3, 3], x[3, 5:7] = np.inf, np.nan, 3e38, -np.inf, 3e38
    with np.errstate(invalid="ignore"):
        check(problem, buffers, np.float64(x), np.float64(data).T)


def test_tables_of_any_values_stay_inside_the_buffers(rng):
    _, buffers, a, columns = random_problem(rng, "float32", "mxfp4", 40, 7, 96, batch=(3,))
    problem = RaggedTransposedMatmul(
        FLOAT32, FORMATS["mxfp4"], F32, 40, 7, 96, (), (3,), segments=5
    )
    tables = {"ends": [9, -4, 12, 1 << 30, 3], "matrices": [2, 0, 3, 1, -1]}
    buffers |= {"a": buffers["a"][0]} | {name: np.int32(x) for name, x in tables.items()}
    for out in on_every_instruction_set(lambda x: cpu.matmul(problem, x)["out"], buffers):
        assert_product(out[:9], a[0, :9], columns[2])
        np.testing.assert_array_equal(out[9:12], 0)
        assert_product(out[12:], a[0, 12:], columns[1])
