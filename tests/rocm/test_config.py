import dataclasses
import math
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated import KERNEL_FORMATS, choose, make_problem

from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import CHIPS
from jax_mxmma._rocm.kernels import selecting
from jax_mxmma._rocm.kernels.staged.candidates import make_plan

FLOATS = [format.name for format in KERNEL_FORMATS if not format.is_plain_integer]
FEW_ROWS_ONLY = {"fold", "columns", "waves_k"}
LARGE = make_problem("mxfp4", "mxfp4", 8192, 8192, 8192)


def test_a_configuration_reads_back_from_both_of_its_printed_forms():
    for config in (KernelConfig(), KernelConfig(tile_m=64, clamp=True), choose(LARGE, "gfx950")):
        assert KernelConfig.parse(str(config)) == config
        assert eval(repr(config)) == config
    assert KernelConfig.parse(" stages = 3, reuse=false,") == KernelConfig(stages=3, reuse=False)


@pytest.mark.parametrize(
    "field, value",
    [
        ("tile_m", 40),
        ("tile_n", 8),
        ("tile_k", 2048),
        ("tile_m", 64.0),
        ("tile_m", "64"),
        ("waves_m", True),
        ("wave_size", 16),
        ("stages", 0),
        ("split_k", -1),
        ("clamp", 1),
        ("instruction", "16x16x128"),
        ("instruction", ["v_mfma_f32_16x16x16_f16"]),
    ],
)
def test_a_bad_field_is_named_with_its_value(field, value):
    with pytest.raises(ValueError, match="expected") as error:
        KernelConfig(**{field: value})
    assert f"{field} is {value!r}" in str(error.value)


@pytest.mark.parametrize("text", ["tile=64", "tile_m", "tile_m=", "stages=2,stages=3"])
def test_bad_text_lists_the_fields(text):
    with pytest.raises(ValueError, match=r"expected name=value.*tile_m, tile_n"):
        KernelConfig.parse(text)


@pytest.mark.parametrize(
    "chip, config, reason",
    [
        ("gfx90a", "", "no kernels for 'gfx90a', only for gfx942"),
        ("gfx950", "wave_size=32", "wave_size is 32"),
        ("gfx950", "instruction=v_mfma_f32_16x16x32_f16", "those that can: .*v_mfma_scale_f32_16"),
        ("gfx942", "instruction=v_mfma_scale_f32_16x16x128_f8f6f4", "cannot multiply mxfp4 by"),
        ("gfx950", "tile_k=64", "needs 128 or more"),
        ("gfx950", "tile_m=16,waves_m=2", "less than one v_mfma"),
        ("gfx950", "waves_m=8,waves_n=4", "2048 threads"),
        ("gfx950", "tile_m=512,tile_n=256", "accumulators take 512 registers"),
        ("gfx950", "tile_m=256,tile_n=256,stages=3", "208896 bytes of LDS"),
        ("gfx950", "stages=1", "two stages"),
        ("gfx950", "clamp=True", "cannot clamp"),
        ("gfx950", "reuse=True", "no reuse hints"),
    ],
)
def test_a_kernel_that_cannot_be_built_is_refused_with_the_reason(chip, config, reason):
    with pytest.raises(UnsupportedError, match=reason):
        choose(LARGE, chip, KernelConfig.parse(config))


def test_an_operand_that_changes_in_registers_takes_no_reuse_hint():
    problem = make_problem("bfloat16", "float32", 64, 64, 64, sparse=True)
    with pytest.raises(UnsupportedError, match="no reuse hints for these types"):
        choose(problem, "gfx1250", KernelConfig(reuse=True))


def test_saturating_sums_are_never_split():
    problem = make_problem("int8", "int8", 16, 16, 8192)
    assert choose(problem, "gfx1201").split_k > 1
    assert choose(problem, "gfx1201", KernelConfig(clamp=True)).split_k == 1
    with pytest.raises(UnsupportedError, match="split_k=1"):
        choose(problem, "gfx1201", KernelConfig(clamp=True, split_k=2))


@pytest.mark.parametrize(
    "shape, reason",
    [
        ((64, 64, 1 << 28), "2 GiB"),
        ((16, 1 << 25, 32), "2 GiB"),
        ((1 << 30, 1 << 20, 32), "launch"),
    ],
)
def test_shapes_past_the_limits_are_refused(shape, reason):
    with pytest.raises(UnsupportedError, match=reason):
        choose(make_problem("mxfp8_e4m3", "mxfp8_e4m3", *shape), "gfx950")


@pytest.mark.parametrize(
    "chip, a, b, mnemonic",
    [
        ("gfx950", "mxfp8_e5m2", "mxfp6_e2m3", "v_mfma_scale_f32_16x16x128_f8f6f4"),
        ("gfx950", "float8_e4m3fn", "float8_e4m3fn", "v_mfma_scale_f32_16x16x128_f8f6f4"),
        ("gfx950", "nvfp4", "nvfp4", "v_mfma_f32_16x16x32_f16"),
        ("gfx950", "float32", "float32", "v_mfma_f32_16x16x4_f32"),
        ("gfx950", "fp8_1x128", "mxfp4", "v_mfma_scale_f32_16x16x128_f8f6f4"),
        ("gfx942", "float8_e4m3fn", "float8_e4m3fn", "v_mfma_f32_16x16x32_fp8_fp8"),
        ("gfx942", "fp8_1x128", "float8_e4m3fn", "v_mfma_f32_16x16x32_fp8_fp8"),
        ("gfx942", "float8_e4m3fn", "float8_e5m2", "v_mfma_f32_16x16x16_bf16"),
        ("gfx942", "int8", "int8", "v_mfma_i32_16x16x32_i8"),
        ("gfx1201", "float8_e4m3fn", "float8_e5m2", "v_wmma_f32_16x16x16_bf8_fp8"),
        ("gfx1201", "int4", "uint4", "v_wmma_i32_16x16x32_iu4"),
        ("gfx1250", "nvfp4", "nvfp4", "v_wmma_scale16_f32_16x16x128_f8f6f4"),
        ("gfx1250", "float8_e4m3fn", "float8_e4m3fn", "v_wmma_f32_16x16x128_fp8_fp8"),
    ],
)
def test_the_fastest_exact_instruction_is_chosen(chip, a, b, mnemonic):
    assert choose(make_problem(a, b, 512, 512, 512), chip).instruction == mnemonic


def test_fp8_on_gfx942_is_decoded_if_only_that_fits():
    problem = make_problem("float8_e4m3fn", "float8_e4m3fn", 8192, 8192, 8192)
    chosen = choose(problem, "gfx942", KernelConfig(tile_m=128, tile_n=256, stages=2))
    assert (chosen.instruction, chosen.tile_k) == ("v_mfma_f32_16x16x16_bf16", 64)


@pytest.mark.parametrize(
    "config, reason",
    [("tile_k=64", "needs 128 or more"), ("instruction=v_wmma_f16_16x16x64_fp8_fp8", "cannot mul")],
)
def test_float_scales_need_whole_blocks_and_float32_sums(config, reason):
    problem = make_problem("fp8_1x128", "fp8_1x128", 64, 64, 256)
    with pytest.raises(UnsupportedError, match=reason):
        choose(problem, "gfx1250", KernelConfig.parse(config))


def test_given_fields_are_kept():
    given = KernelConfig(tile_m=32, waves_n=2, stages=3, split_k=5)
    chosen = choose(LARGE, "gfx950", given)
    assert (chosen.tile_m, chosen.waves_n, chosen.stages, chosen.split_k) == (32, 2, 3, 5)
    assert choose(dataclasses.replace(LARGE, k=512), "gfx950", given).split_k == 2


def test_released_configurations_are_accepted_and_override_every_choice():
    for line in (
        (Path(__file__).parents[1] / "data/released-c1815da/configs.txt").read_text().splitlines()
    ):
        chip, a, b, m, n, k, sparse, *texts = line.split()
        problem = make_problem(a, b, int(m), int(n), int(k), sparse=sparse == "True")
        for config in map(KernelConfig.parse, texts):
            chosen = selecting.select(problem, chip, config).config
            kept = {name: value for name, value in vars(config).items() if value is not None}
            if config.split_k:
                kept["split_k"] = min(config.split_k, -(-problem.k // chosen.tile_k))
            assert dataclasses.replace(chosen, few_rows=False, expand="neither", **kept) == chosen


@settings(max_examples=40)
@given(
    st.sampled_from(list(CHIPS)),
    st.sampled_from(FLOATS),
    st.sampled_from(FLOATS),
    st.tuples(st.integers(1, 70_000), st.integers(1, 70_000), st.integers(1, 2048)),
)
def test_every_problem_gets_a_complete_choice_that_chooses_itself(chip, a, b, shape):
    m, n, blocks = shape
    problem = make_problem(a, b, m, n, 32 * blocks)
    chosen = choose(problem, chip)
    assert {name for name, value in vars(chosen).items() if value is None} <= FEW_ROWS_ONLY
    assert choose(problem, chip, chosen) == chosen
    # Partial sums are only ever worth a few tiles for each unit.
    plan = make_plan(problem, chip)
    assert plan.split_k == 1 or math.prod(plan.tiles[:2]) < CHIPS[chip].units


def test_choosing_needs_no_toolchain():
    code = "import sys, jax_mxmma._rocm.kernels.selecting; sys.exit('flydsl' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
