"""The few-rows kernel rounds its rows to the quantiser's bits, so both ways give the same sums."""

import dataclasses
import random

import numpy as np
import pytest
from quantizing import on_xla, random_inputs
from simulated import any_buffers

from jax_mxmma._core.formats import BF16, F16, F32, FORMATS
from jax_mxmma._core.grouped import IndexedMatmul, RaggedMatmul
from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._core.products import Epilogue, Matmul, Unrounded
from jax_mxmma._core.rounding import SCALE_RULES
from jax_mxmma._rocm.kernels import selecting
from jax_mxmma._rocm.kernels.few_rows.candidates import list_plans
from jax_mxmma._rocm.simulator import simulate
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

CHIPS = ["gfx942", "gfx950", "gfx1201", "gfx1250"]
PAIRS = [
    ("mxfp8_e4m3", "mxfp4"),
    ("mxfp8_e5m2", "mxfp8_e4m3"),
    ("mxfp6_e2m3", "mxfp6_e3m2"),
    ("mxfp4", "mxfp4"),
    ("mxint8", "nvfp4"),
    ("nvfp4", "nvfp4"),
    ("fp8_1x128", "fp8_1x128"),
    ("fp8_row", "float8_e4m3fn"),
    ("fp8_tensor", "mxfp4"),
    ("int8_row", "int8_row"),
    ("int8_row", "int4_1x128_bf16"),
]


def rounding(pair, input, m, n, k, kind=Matmul, scale_rule="floor", **fields):
    source = Unrounded(input, FORMATS[pair[0]], scale_rule)
    a, epilogue = source.format.in_products, Epilogue(source.has_row_scales)
    return kind(a, FORMATS[pair[1]], F32, m, n, k, epilogue=epilogue, a_source=source, **fields)


def any_problem(draw, pair, kind):
    sizes = draw.choice([1, 2, 5, 8]), draw.randint(1, 20), 32 * draw.choice([1, 5, 12, 37])
    given = pair, draw.choice([BF16, F16, F32]), *sizes
    rule, stack = draw.choice(SCALE_RULES), {"b_batch": (3,)}
    if kind == "indexed":
        index = np.int32([[2], [-1]])
        fields = stack | {"a_batch": (2,), "index_batch": (2,)}
        return rounding(*given, IndexedMatmul, rule, **fields), {"index": index}
    if kind == "ragged" and not FORMATS[pair[0]].shares_scales:
        table = {"ends": np.int32([sizes[0] // 3, sizes[0]]), "matrices": np.int32([2, 0])}
        return rounding(*given, RaggedMatmul, rule, segments=2, **stack), table
    return rounding(*given, Matmul, rule, a_batch=(2,), b_batch=(2,)), {}


@pytest.mark.parametrize("kind", ["dense", "ragged", "indexed"])
@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
@pytest.mark.parametrize("chip", CHIPS)
def test_the_sums_are_those_of_quantised_rows(rng, chip, pair, kind):
    draw = random.Random(f"{chip} {pair} {kind}")
    problem, table = any_problem(draw, pair, kind)
    plans = [x for x in list_plans(problem.rounded, chip) if x.waves_k <= 4]
    apart = draw.choice([x for x in plans if x.fragments["b"] <= 2])
    both = dataclasses.replace(apart, a_source=problem.a_source)
    dense = Matmul(
        FORMATS["float32"], problem.b, F32, 1, problem.n, problem.k, (1,), problem.b_batch
    )
    weights = {name: x for name, x in any_buffers(rng, dense)[0].items() if name != "a"} | table
    extreme = random_inputs(rng, problem.quantizing)["x"]
    sizes = np.repeat(2.0 ** rng.integers(-6, 6, extreme.size // 16), 16).reshape(extreme.shape)
    for x in (extreme, (rng.normal(size=extreme.shape) * sizes).astype(extreme.dtype)):
        rounded = on_xla(problem.quantizing, {"x": x})
        parts = (x for x in problem.rounded.inputs.values() if x.operand == "a")
        rows = {
            part.name: np.array(rounded[name]).view(part.dtype)
            for part, name in zip(parts, problem.quantizing.outputs, strict=True)
        }
        expected = simulate(apart.kernel(), weights | rows).outputs["out"]
        actual = simulate(both.kernel(), weights | {"a": x}).outputs["out"]
        np.testing.assert_array_equal(actual, expected)
    assert np.isfinite(expected).all() and expected.any()


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
@pytest.mark.parametrize("chip", CHIPS)
def test_a_token_takes_one_kernel_that_does_not_spill(chip, pair):
    kernel = selecting.select(rounding(pair, BF16, 1, 5760, 2880), chip).kernel()
    text = compile_kernel(kernel).assembly
    assert kernel.inputs[0].dtype == BF16.dtype and assembly.resources(text).spills == 0


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [((12, 32768, 8192), "quicker"), ((16, 64, 32768), "LDS"), ((4096,) * 3, "only the few-rows")],
)
def test_many_rows_are_left_to_the_quantiser(sizes, reason):
    with pytest.raises(UnsupportedError, match=reason):
        selecting.select(rounding(PAIRS[0], BF16, *sizes), "gfx950")
