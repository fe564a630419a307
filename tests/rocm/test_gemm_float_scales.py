"""FP8 with float32 scales along K, and gfx942's FNUZ instructions."""

import ml_dtypes
import numpy as np
import pytest
from reference import assert_product, decode, named, random_buffers
from simulated import check_product, choose, generate, make_problem, product
from test_assembly_loop import RAGGED, assert_no_spills, by_default
from test_gemm import CHIPS, multiply

from jax_mxmma.__main__ import main
from jax_mxmma._core.formats import F32, FORMATS
from jax_mxmma._core.grouped import RaggedContraction
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.kernels.staged.candidates import make_plan
from jax_mxmma._rocm.simulator import simulate
from jax_mxmma._rocm.toolchain import assembly

FP8, E4M3 = "fp8_1x128", "float8_e4m3fn"


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("a", [FP8, "bfloat16"])
def test_the_kernel_of_a_large_product_is_right_and_has_no_bank_conflicts(chip, a):
    config = choose(make_problem(a, FP8, 8192, 8192, 8192), chip)
    problem = make_problem(a, FP8, config.tile_m - 3, config.tile_n - 8, 416)
    assert check_product(problem, chip, config).bank_conflicts == 0


@pytest.mark.parametrize(
    "chip, a, b, config",
    [
        ("gfx950", FP8, FP8, "tile_k=512,split_k=2"),
        ("gfx950", FP8, "mxfp4", "tile_k=256,stages=3"),
        ("gfx950", "mxfp6_e2m3", FP8, "instruction=v_mfma_scale_f32_32x32x64_f8f6f4,tile_k=256"),
        ("gfx950", FP8, "float8_e5m2", "instruction=v_mfma_f32_16x16x32_bf8_fp8"),
        ("gfx950", "nvfp4", FP8, "split_k=3"),
        ("gfx942", FP8, FP8, "instruction=v_mfma_f32_32x32x16_fp8_fp8,tile_k=256"),
        ("gfx942", FP8, E4M3, "split_k=4"),
        ("gfx942", FP8, "mxfp8_e4m3", ""),
        ("gfx1200", "float32", FP8, ""),
        ("gfx1201", FP8, FP8, "wave_size=64,tile_k=256"),
        ("gfx1250", "mxfp4", FP8, "tile_k=256"),
        ("gfx1250", FP8, "float16", "split_k=2"),
    ],
)
def test_other_operands_and_configurations(chip, a, b, config):
    check_product(make_problem(a, b, 19, 37, 928), chip, KernelConfig.parse(config))


@pytest.mark.parametrize(
    "chip, config",
    [("gfx950", "tile_m=64,split_k=1"), ("gfx1250", "tile_m=128,split_k=2")],
)
def test_scales_loaded_several_tiles_at_a_time_stay_in_their_rows(chip, config, rng):
    problem = make_problem(FP8, FP8, 125, 62, 2144)
    config = KernelConfig.parse(f"tile_n=64,tile_k=128,waves_m=2,waves_n=2,stages=2,{config}")
    channel = make_plan(problem, chip, config).channels["a_scale"]
    assert channel.span >= 4 and channel.part_rows < channel.rows
    buffers, a, b = random_buffers(rng, problem)
    buffers["a_scale"][3::5], a[3::5] = np.nan, np.nan
    result = simulate(generate(problem, chip, config), buffers)
    assert_product(product(problem, result), a, b)
    assert result.bank_conflicts == 0


@pytest.mark.parametrize("chip", CHIPS)
def test_opposite_extremes_cancel_and_nan_stays_in_its_row(chip, rng):
    """The tile has room for four scales, so the next row's follow this one's two."""
    problem = make_problem(FP8, FP8, 6, 6, 160)
    a, a_scale, b, b_scale = random_buffers(rng, problem)[0].values()
    a_scale *= np.float32([2.0**120, 2.0**-120])
    b_scale *= np.float32([2.0**-120, 2.0**120])
    a_scale[1::2, 0] = b_scale[1::2, 1] = np.nan
    result = multiply(problem, chip, (a, a_scale, b, b_scale), KernelConfig(tile_k=512))
    assert np.isfinite(result).sum() == 9
    assert_product(result, decode(FP8, a, a_scale), decode(FP8, b, b_scale))


@pytest.mark.parametrize("chip", CHIPS)
def test_a_contraction_sums_only_its_span(chip, rng):
    spans = np.int32([[1, 2], [2, 2], [2, 7]]) * 128
    problem = RaggedContraction(FORMATS[FP8], FORMATS[FP8], F32, 19, 19, 1024, groups=3)
    buffers, a, b = random_buffers(rng, problem)
    buffers["a_scale"][:, [0, -1]] = buffers["b_scale"][:, [0, -1]] = np.nan
    result = simulate(generate(problem, chip, KernelConfig(tile_k=256)), buffers | {"spans": spans})
    for out, (start, end) in zip(result.outputs["out"], spans, strict=True):
        assert_product(out, a[:, start:end], b[:, start:end])


def test_every_code_keeps_its_value_in_every_byte_on_gfx942():
    rows = np.arange(1024)
    codes = np.zeros((1024, 32), np.uint8)
    codes[rows, rows % 32] = rows // 4
    codes, ones = codes.view(E4M3), np.ones((1, 32), ml_dtypes.float8_e4m3fn)
    for a, b in ((codes, ones), (ones, codes)):
        kernel = generate(make_problem(E4M3, E4M3, len(a), len(b), 32), "gfx942")
        assert "FNUZ" in kernel.source
        out = simulate(kernel, named(a, None, b, None)).outputs["out"]
        np.testing.assert_array_equal(out.ravel(), np.float64(codes).sum(axis=1))


@pytest.mark.parametrize("chip", CHIPS)
def test_scales_cost_two_operations_for_each_sum_and_block(chip):
    text = by_default(chip, FP8, FP8, RAGGED)
    assert_no_spills(text)
    loop = assembly.main_loop(text)
    (mnemonic,) = {each.mnemonic for each in loop if each.kind == "matrix"}
    assert "f8" in mnemonic or "fp8" in mnemonic
    mix, lanes = assembly.mix(loop), 64 if "mfma" in mnemonic else 32
    sums = mix["matrix"] * int(mnemonic.split("16x16x")[1].split("_")[0]) // 128 * 256 // lanes
    operations = sum(
        each.text.count("_f32") * (2 if "_pk_" in each.mnemonic else 1)
        for each in loop
        if each.kind == "vector ALU"
    )
    assert 2 * sums <= operations <= 2.07 * sums  # One more lifts each scale of `a`.
    assert not mix["accumulator move"] and assembly.least_overlap(loop)


def test_the_kernel_command_builds_what_a_call_would(tmp_path):
    options = ["--shape", "8,8,200", "--a", "fp8_row", "--b", "fp8_128x128"]
    assert main(["kernel", *options, "--out", str(tmp_path)]) == 0
    assert f"matmul_{E4M3}_{FP8}(" in (tmp_path / "kernel.mlir").read_text()


@pytest.mark.parametrize("chip", CHIPS)
def test_weight_only_kernels_do_not_spill(chip):
    assert_no_spills(by_default(chip, "bfloat16", FP8, RAGGED))
