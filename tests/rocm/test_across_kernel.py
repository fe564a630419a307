"""The kernel that multiplies across blocks: in the simulator against float64, and its assembly."""

import dataclasses
import random

import hazards
import numpy as np
import pytest
from reference import INTEGERS, assert_by_rows, assert_product, decode, random_buffers
from simulated import interleaved

from jax_mxmma._core.formats import BF16, F16, F32, FORMATS, WIDE_FLOATS
from jax_mxmma._core.grouped import RaggedTransposedMatmul
from jax_mxmma._core.products import Matmul, TransposedMatmul
from jax_mxmma._rocm.kernels.across.candidates import list_plans, make_plan
from jax_mxmma._rocm.simulator import simulate
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

CHIPS = ["gfx942", "gfx950", "gfx1201", "gfx1250", "gfx1250-strict"]
FLOATS = [
    name
    for name, x in FORMATS.items()
    if x == x.in_products and x.element.bits <= 8 and not (x.is_plain_integer or name in INTEGERS)
]


def make_problem(a, b, m, n, k, out=F32, kind=TransposedMatmul, **fields):
    fields.setdefault("has_global_scale", b in ("nvfp4", "float8_e4m3fn"))
    return kind(FORMATS[a], FORMATS[b], out, m, n, k, **fields)


def random_inputs(rng, problem):
    """The buffers, and the float64 values of both operands."""
    weights = Matmul(problem.b, problem.b, F32, 0, problem.n, problem.k, *[problem.b_batch] * 2)
    buffers, _, b = random_buffers(rng, dataclasses.replace(weights, a=problem.a))
    a = problem.inputs["a"]
    buffers["a"] = rng.normal(size=a.shape).astype(a.dtype)
    if scale := problem.inputs.get("b_global_scale"):
        buffers[scale.name] = rng.uniform(0.1, 10, scale.shape).astype(scale.dtype)
        b = b * buffers[scale.name]
    return buffers, np.float64(buffers["a"]), b


def any_plan(problem, chip, seed):
    """Any that the chooser lists, but for those of many threads, which are slow to simulate."""
    return random.Random(seed).choice([x for x in list_plans(problem, chip) if x.waves <= 4])


def run(plan, buffers):
    result = simulate(plan.kernel(), interleaved(plan.across, buffers))
    assert result.bank_conflicts == 0
    return result.outputs["out"]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("b", [*FLOATS, *random.Random(0).sample([*INTEGERS], 12)])
def test_every_format_with_any_plan(chip, b):
    chance = random.Random(chip + b)
    a, out = (chance.choice(WIDE_FLOATS) for _ in range(2))
    sizes = chance.choice([1, 3, 11, 37, 70]), chance.randrange(1, 300), 32 * chance.randrange(1, 7)
    problem = make_problem(a.dtype.name, b, *sizes, out)
    buffers, a, b = random_inputs(np.random.default_rng(sizes), problem)
    assert_product(run(any_plan(problem, chip, chance.random()), buffers), a, b.mT)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("b, inner_axes", [("mxfp8_e4m3", 1), ("nvfp4", 2), ("uint4_1x64", 0)])
def test_batches_broadcast_and_heads_lie_behind_rows(chip, b, inner_axes, rng):
    batches = {"a_batch": (2, 1, 3), "b_batch": (2, 2, 3), "inner_axes": inner_axes}
    problem = make_problem("bfloat16", b, 2, 70, 96, BF16, **batches)
    buffers, a, b = random_inputs(rng, problem)
    assert_product(run(any_plan(problem, chip, b.size), buffers), a, b.mT)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("m, segments", [(9, 40), (150, 6)], ids=["by row", "by tile"])
def test_ragged_groups_of_any_length(chip, m, segments, rng):
    fields = {"kind": RaggedTransposedMatmul, "b_batch": (segments - 2,), "segments": segments}
    problem = make_problem("float16", "nvfp4", m, 45, 64, F16, **fields)
    buffers, a, b = random_inputs(rng, problem)
    # A group longer than a tile, after rows that belong to none.
    cuts = np.sort(rng.integers(2 * m // 3, m + 1, segments - 2))
    ends, matrices = np.int32([1, *cuts, m]), np.arange(segments, dtype=np.int32) - 1
    out = run(any_plan(problem, chip, chip), buffers | {"ends": ends, "matrices": matrices})
    assert_by_rows(out, a, b.mT, matrices.repeat(np.diff(ends, prepend=0)))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize("b", ["mxfp4", "mxfp6_e3m2", "mxfp8_e5m2", "mxint8"])
def test_nan_stays_in_its_block_and_extreme_exponents_cancel(chip, m, b, rng):
    extremes = np.array([0, 1, 31, 127, 191, 192, 224, 254])
    problem = make_problem("float32", b, m, 8, 288)
    buffers, a, _ = random_inputs(rng, problem)
    # Each block of columns has one row that counts, and the others are zeros.
    scales = buffers["b_scale"].view(np.uint8)
    scales[:] = np.where(np.eye(8, 9), extremes[:, None], 0)
    buffers["b"].view(np.uint8).reshape(8, 9, -1)[np.eye(8, 9) == 0] = 0
    scales[3, 8] = 255
    buffers["a"] = np.float32(
        np.copysign(1 + abs(a) % 1, a) * 2.0 ** np.clip(127 - extremes, -126, 126)
    )
    out = run(any_plan(problem, chip, b), buffers)
    assert np.isfinite(out).sum() == m * 256
    assert_product(out, np.float64(buffers["a"]), decode(b, buffers["b"], scales).T)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("exponent", [-120, -60, 60, 110])
@pytest.mark.parametrize("b", ["nvfp4", "fp8_1x128", "int8_1x32", "uint4_1x32_offset", "uint8_row"])
def test_extreme_float_scales_cancel(chip, exponent, b, rng):
    problem = make_problem("float32", b, 5, 20, 160)
    buffers, a, b = random_inputs(rng, problem)
    names = ["b_global_scale"] if problem.has_global_scale else ["b_scale", "b_offset"]
    for name in buffers.keys() & names:
        buffers[name] = buffers[name] * np.float32(2.0**exponent)
    buffers["a"] = np.float32(a * 2.0**-exponent)
    out = run(any_plan(problem, chip, exponent), buffers)
    assert_product(out, np.float64(buffers["a"]), b.T * 2.0**exponent)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("odd_row", [None, 0, 1044])
@pytest.mark.parametrize("a, scale", [("bfloat16", 2.0**80), ("float32", 2.0**-80), ("float16", 3)])
def test_one_global_scale_waits_for_the_sums_unless_a_row_differs(chip, odd_row, a, scale, rng):
    problem = make_problem(a, "nvfp4", 20, 1045, 32)
    buffers, a, b = random_inputs(rng, problem)
    buffers["a"], scales = (a / scale).astype(buffers["a"].dtype), buffers["b_global_scale"]
    b, scales[:] = b / scales, 0.7 * scale
    if odd_row is not None:
        scales[odd_row] *= 100
    plan = max((x for x in list_plans(problem, chip) if x.uniform), key=lambda x: x.tile_k)
    assert_product(run(plan, buffers), np.float64(buffers["a"]), (b * scales).T)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("b", ["fp8_1x128", "uint8_1x32_offset"])
def test_no_kind_of_nan_is_rounded_away(chip, b, rng):
    problem = make_problem("bfloat16", b, 3, 9, 256)
    buffers = random_inputs(rng, problem)[0]
    buffers["b_scale"].view(np.int32)[4, 1] = -1
    is_nan = np.isnan(run(make_plan(problem, chip), buffers))
    assert (is_nan == (np.arange(256) // problem.b.block == 1)).all()


def test_equal_terms_do_not_drift():
    problem = make_problem("float32", "int8_1x32", 16, 1024, 32)
    plan = next(x for x in list_plans(problem, "gfx942") if x.shares == 1 and x.lane_rows == 8)
    values = {"a": 0.7, "b": 77, "b_scale": 0.3}
    buffers = {name: np.full(x.shape, values[name], x.dtype) for name, x in problem.inputs.items()}
    b = buffers["b"] * np.float64(buffers["b_scale"])
    assert_product(run(plan, buffers), np.float64(buffers["a"]), b.T, 1e-6)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("m, n", [(1, 8191), (8, 5760), (128, 4096), (4096, 4096)])
@pytest.mark.parametrize(
    "a, b",
    [
        ("bfloat16", "mxfp4"),
        ("bfloat16", "nvfp4"),
        ("float32", "mxfp8_e4m3"),
        ("float16", "mxfp6_e2m3"),
        ("bfloat16", "fp8_1x128"),
        ("float32", "uint4_1x64_f16_offset"),
    ],
)
def test_no_spill_and_no_hazard(chip, m, n, a, b):
    text = compile_kernel(make_plan(make_problem(a, b, m, n, 2880, BF16), chip).kernel()).assembly
    resources = assembly.resources(text)
    assert (resources.spills, resources.scratch_bytes) == (0, 0)
    assert not hazards.find(text, chip)
