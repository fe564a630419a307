"""Integers with float scales: in the simulator against float64, and what their assembly shows."""

import dataclasses
import itertools
import random
import warnings

import jax
import numpy as np
import pytest
from reference import INTEGERS, assert_by_rows, assert_product, random_integers
from simulated import any_buffers, check_product, choose, make_problem, product
from test_assembly_loop import RAGGED, assert_no_spills
from test_few_rows import CHIPS, any_plan

import jax_mxmma as mx
from jax_mxmma.__main__ import main
from jax_mxmma._backends import table
from jax_mxmma._commands.exact_inputs import exact_inputs
from jax_mxmma._core.formats import BF16, F32, FORMATS
from jax_mxmma._core.grouped import RaggedMatmul
from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._core.products import Epilogue
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.kernels import selecting
from jax_mxmma._rocm.kernels.staged.candidates import make_plan
from jax_mxmma._rocm.simulator import simulate
from jax_mxmma._rocm.toolchain import assembly
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

ACTIVATIONS = ("bfloat16", "float16", "float32", "float8_e4m3fn", "int8_row", "int4_row_bf16")
each_chip = pytest.mark.parametrize("chip", CHIPS)
each_route = pytest.mark.parametrize("route", ["few_rows=True", "few_rows=False"])


def multiply(problem, chip, config, buffers):
    kernel = selecting.select(problem, chip, KernelConfig.parse(config)).kernel()
    return product(problem, simulate(kernel, buffers))


def main_loop(problem, chip):
    choice = selecting.by_estimate(problem, chip)
    assert_no_spills(text := compile_kernel(choice.kernel()).assembly)
    return choice, assembly.main_loop(text)


@pytest.mark.parametrize("chip", [*CHIPS, "gfx1250-strict"])
@pytest.mark.parametrize("b", INTEGERS)
def test_every_row_with_any_plan_of_either_route(chip, b):
    pick = random.Random(f"{chip} {b}")
    for most in (20, 70):
        m, n, blocks = pick.randint(1, most), pick.randint(1, most), pick.randint(1, 30)
        problem = make_problem(pick.choice(ACTIVATIONS), b, m, n, 32 * blocks)
        plan = any_plan(problem, chip, m) if most == 20 else make_plan(problem, chip)
        buffers, *values = any_buffers(np.random.default_rng(m), problem)
        assert_product(product(problem, simulate(plan.kernel(), buffers)), *values)


@pytest.mark.parametrize(
    "chip, a, b, config",
    [
        ("gfx942", "bfloat16", "uint4_1x32_f16_offset", "instruction=v_mfma_f32_32x32x8_bf16"),
        ("gfx942", "mxfp4", "uint4_row", "split_k=3"),
        ("gfx942", "int8_row_f16", "int4_row", "split_k=2"),
        ("gfx950", "bfloat16", "uint8_row_offset", "waves_k=2,tile_m=32,tile_n=32"),
        ("gfx950", "fp8_1x128", "uint8_row_bf16", "tile_k=256"),
        ("gfx950", "int8_row", "nvfp4", "expand=b"),
        ("gfx950", "float8_e5m2", "uint4_1x64", "expand=a"),
        ("gfx1201", "bfloat16", "uint4_1x64_offset", "wave_size=64,fold=2"),
        ("gfx1201", "bfloat16", "uint4_1x32", "wave_size=64,tile_k=256"),
        ("gfx1250", "mxint8", "int8_row", "fold=4"),
    ],
)
def test_other_operands_and_configurations(chip, a, b, config, rng):
    problem = make_problem(a, b, 19, 37, 928)
    buffers, *values = any_buffers(rng, problem)
    options = None, f"simulate:{chip}", KernelConfig.parse(config)
    assert_product(jax.jit(lambda x: table.lower(problem, x, *options))(buffers)["out"], *values)


@pytest.mark.parametrize(
    "chip, b", [("gfx950", "uint4_1x64_f16"), ("gfx1250", "uint8_1x32_bf16_offset")]
)
def test_narrow_parts_loaded_several_tiles_at_a_time_stay_in_their_rows(chip, b, rng):
    problem = make_problem("bfloat16", b, 20, 253, 2144)
    config = "tile_m=32,tile_n=256,tile_k=64,stages=2,split_k=2"
    channel = make_plan(problem, chip, KernelConfig.parse(config)).channels["b_zero_point"]
    assert channel.span >= 4 and channel.part_rows < channel.rows
    buffers, a, b = any_buffers(rng, problem)
    buffers["b_scale"][3::5], b[3::5] = np.nan, np.nan
    assert_product(multiply(problem, chip, config, buffers), a, b)


@each_chip
@each_route
@pytest.mark.parametrize("bits", [4, 8])
def test_every_code_less_every_zero_point_is_exact(chip, route, bits):
    problem = make_problem("bfloat16", f"uint{bits}_1x32", 1, 256, 32)
    codes = np.arange(256, dtype=np.uint8)[:, None]
    ones, scale = np.ones((1, 32), BF16.dtype), np.ones((256, 1), np.float32)
    data = np.tile(codes, 4 * bits)
    buffers = {"a": ones, "b": data, "b_scale": scale, "b_zero_point": codes * np.uint8(77)}
    mean = codes if bits == 8 else (codes % 16 + codes // 16) / 2
    expected = 32 * (np.float64(mean) - buffers["b_zero_point"])
    np.testing.assert_array_equal(multiply(problem, chip, route, buffers), expected.T)


@each_chip
@each_route
def test_an_offset_that_cancels_its_element_loses_nothing_at_any_scale(chip, route, rng):
    """Each row holds one code. Its value is zero or nearly, unless the offset is out of reach."""
    scales = [0, 3 * 2.0**-149, -(2.0**-130), 1e-20, -0.3, 1.7, 1e25, 1.1 * 2.0**126]
    rows = np.float64([*itertools.product(scales, [0, 1, 3], [0, 1e-6, -0.4])])
    scale, code, miss = rows.T[..., None]
    with np.errstate(under="ignore"):
        scale = np.float32(scale)
        offset = np.float32(np.where(scale == 0, code, (miss - code) * scale))
    data = np.tile(np.uint8(code * 17), 16)
    for size in (2.0**-10, 2.0**100):
        a = (size * rng.uniform(1, 2, (3, 32))).astype(BF16.dtype)
        buffers = {"a": a, "b": data, "b_scale": scale, "b_offset": offset}
        out = multiply(
            make_problem("bfloat16", "uint4_1x32_offset", 3, 72, 32), chip, route, buffers
        )
        fits = size * np.abs(np.float64(scale[:, 0])) < 2.0**110
        values = np.tile(code * scale + offset, 32)
        assert_product(out[:, fits], np.float64(a), values[fits])


@each_chip
@each_route
@pytest.mark.parametrize(
    "a, b", [("bfloat16", "uint4_row_bf16"), ("int4_row", "uint8_1x32_offset"),
             ("int8_row", "int4_1x64_bf16"), ("int8_row", "uint4_row_offset")],
)  # fmt: skip
def test_a_row_scale_brings_back_sums_that_have_left_the_range(chip, route, a, b, rng):
    problem = make_problem(a, b, 3, 5, 160)
    buffers, *values = any_buffers(rng, problem)
    is_weight_only = a == "bfloat16"
    for name in buffers.keys() & {"a" if is_weight_only else "a_scale", "b_scale", "b_offset"}:
        is_large = name.startswith("a") == is_weight_only
        power = 2.0 ** ((125 if is_weight_only else 118) if is_large else -100)
        buffers[name] = (np.float64(buffers[name]) * power).astype(buffers[name].dtype)
    values[0] *= 2.0 ** (25 if is_weight_only else 18)
    assert_product(out := multiply(problem, chip, route, buffers), *values)
    assert np.isfinite(out).all()


@each_chip
@each_route
@pytest.mark.parametrize("b", ["int8_row_f16", "uint4_1x32_offset"])
def test_experts_with_a_bias_and_rows_of_no_group(chip, route, b, rng):
    types, epilogue = (FORMATS["int8_row"], FORMATS[b], BF16), Epilogue(False, False, F32, (2,))
    problem = RaggedMatmul(*types, 24, 9, 96, (), (2,), epilogue=epilogue, segments=4)
    buffers, a, b = any_buffers(rng, problem)
    bias = np.float32(rng.normal(size=(2, 1, 9)))
    ends, matrices = np.int32([1, 3, 22, 24]), np.int32([-1, 0, 1, 2])
    out = multiply(
        problem, chip, route, buffers | {"bias": bias, "ends": ends, "matrices": matrices}
    )
    assert_by_rows(out, a, b, matrices.repeat(np.diff(ends, prepend=0)), bias[:, 0])


def test_sums_that_could_leave_int32_are_taken_in_floats():
    def plan(k):
        return selecting.select(make_problem("int8_row", "int8_row", 1, 1, k), "gfx950")

    assert plan(2**17 - 32).feeding.instruction.mnemonic.endswith("_i8")
    least, ones = np.full((1, 2**17), -128, np.int8), np.ones((1, 1), np.float32)
    buffers = {"a": least, "a_scale": ones, "b": least, "b_scale": ones}
    assert simulate(plan(2**17).kernel(), buffers).outputs["out"] == 2.0**31


@each_chip
@pytest.mark.parametrize("b", ["uint4_1x128_f16", "int4_1x32", "uint8_1x32_offset", "int8_row"])
def test_the_kernel_of_a_large_product_is_right_and_has_no_bank_conflicts(chip, b):
    config = choose(make_problem("bfloat16", b, 8192, 8192, 8192), chip)
    problem = make_problem("bfloat16", b, config.tile_m - 3, config.tile_n - 8, 416)
    assert check_product(problem, chip, config).bank_conflicts == 0


@pytest.mark.parametrize("b", INTEGERS)
def test_generating_takes_few_vector_instructions_on_gfx942(b):
    plan, loop = main_loop(make_problem("bfloat16", b, 1, 8192, 28672, BF16), "gfx942")
    weights = plan.stages * plan.tile_n * plan.tile_k / plan.threads
    assert plan.route == "few rows" and 1 < assembly.mix(loop)["vector ALU"] / weights <= 2.62


@each_chip
@pytest.mark.parametrize("m", [1, 4096])
def test_int8_rows_meet_on_the_integer_instructions(chip, m):
    _, loop = main_loop(make_problem("int8_row", "int8_row", m, 8192, 28672), chip)
    (mnemonic,) = {each.mnemonic for each in loop if each.kind == "matrix"}
    assert "_i32_" in mnemonic and mnemonic.endswith(("_i8", "_iu8"))
    assert assembly.mix(loop)["vector ALU"] <= assembly.mix(loop)["matrix"] / 8


@each_chip
@pytest.mark.parametrize("shape", [(16, 8190, 28672 + 64), RAGGED], ids=["few", "many"])
@pytest.mark.parametrize(
    "a, b",
    [("bfloat16", "uint4_1x128_f16"), ("float16", "uint8_1x64_offset"), ("float32", "int4_1x32")],
)
def test_loops_do_not_spill_and_keep_loads_in_flight(chip, shape, a, b):
    assert assembly.least_overlap(main_loop(make_problem(a, b, *shape), chip)[1])


@pytest.mark.parametrize("a", ["uint4_1x32", "int8_1x64", "uint8_row", "mxfp8_e4m3"])
def test_other_formats_of_a_are_left_to_plain_operations_by_design(a, rng):
    q, values = random_integers(rng, "int4_1x32", (5, 96))
    x = np.float32(rng.normal(size=(3, 96)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out = mx.scaled_matmul(x, None, q, None, a_format=a, implementation="simulate:gfx942")
    assert caught and all("runs plain JAX operations here" in str(x.message) for x in caught)
    assert_product(out, np.float64(mx.dequantize(mx.quantize(x, a))), values)


def test_a_second_scale_for_a_row_is_refused():
    problem = make_problem("bfloat16", "int8_row", 1, 8, 64)
    with pytest.raises(UnsupportedError, match="an integer format has no global scale"):
        selecting.select(dataclasses.replace(problem, epilogue=Epilogue(False, True)), "gfx942")


@pytest.mark.parametrize("a, b", [("bfloat16", "uint4_1x32_f16_offset"), ("int8_row", "uint8_row")])
def test_the_commands_take_them(a, b, tmp_path):
    assert main(["kernel", "--shape", "8,8,200", "--a", a, "--b", b, "--out", str(tmp_path)]) == 0
    assert f"matmul_{a}_{b}(" in (tmp_path / "kernel.mlir").read_text()
    # `tune` keeps a kernel only if it gives every bit of this.
    inputs = exact_inputs(problem := make_problem(a, b, 8, 8, 224))
    expected = table.lower(problem, inputs, None, "xla", None)["out"]
    np.testing.assert_array_equal(multiply(problem, "gfx950", "", inputs), expected)
